"""Find the sources of scenes: photographs, camera raws, Bayer frames, mosaics and datasets."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import cv2
import numpy as np

from rgbwfuse.arrays import Array
from rgbwfuse.datasets.color_profiles import find_color_profiles
from rgbwfuse.datasets.dataset import build_dataset
from rgbwfuse.datasets.discovery import exclude_outputs
from rgbwfuse.datasets.held_out import exclude_bundles, exclude_held_out_files, list_source_keys
from rgbwfuse.datasets.manifest import read_manifests
from rgbwfuse.datasets.naming import parse_name
from rgbwfuse.datasets.sensor_resolution import SensorLike, SensorOptions
from rgbwfuse.datasets.summary import log_skipped_files
from rgbwfuse.errors import ErrorCollector, RgbwError
from rgbwfuse.estimation.cfa_detection import has_cfa_pattern
from rgbwfuse.formats.camera_raw import RAW_SUFFIXES, read_raw
from rgbwfuse.formats.image import (
    SCENE_IMAGE_SUFFIXES,
    has_float_samples,
    log_skipped_images,
    read_plane,
    read_scene_image,
)
from rgbwfuse.formats.raw import DUMP_SUFFIXES, read_raw_values, select_frame_files
from rgbwfuse.progress import log
from rgbwfuse.sensor.binning import bin_values
from rgbwfuse.sensor.cfa import Cell
from rgbwfuse.sensor.color import GAMMA
from rgbwfuse.sensor.layout import crop_to_period
from rgbwfuse.sensor.presets import FUSION
from rgbwfuse.sensor.sensor import Sensor
from rgbwfuse.simulation.capture import Capture
from rgbwfuse.simulation.conversion import SimulationSettings, check_min_size, convert_bayer, convert_scene
from rgbwfuse.simulation.test_charts import generate_test_chart
from rgbwfuse.storage.files import File, PathLike, list_files
from rgbwfuse.storage.split_roles import HELD_OUT_ROLES, RoleResolver


@dataclass(frozen=True)
class Source:
    """`load` returns a capture, or an (H, W, 3) image: integer display values, or float linear light.

    `file` is its main file. `sensor` is its dataset's, and `has_inputs` is set if it has inputs and ground truth.
    `read_luminance` returns an (H, W) gamma-encoded image for comparing sources. `clip` identifies the clip that it is
    declared to be a frame of. `is_held_out` is set for a scene of a challenge's valid or test split.
    """

    file: File | None
    load: Callable[[SimulationSettings, np.random.Generator], Array | Capture]
    read_luminance: Callable[[], Array]
    scene: str | None = None
    sensor: Sensor | None = None
    has_inputs: bool = False
    clip: str | None = None
    is_held_out: bool = False

    @property
    def label(self) -> str:
        return str(self.file or "generated")

    @cached_property
    def digest(self) -> int:
        """A hash of the main file's content, so that different sources get different random streams from one seed."""
        if self.file is None:
            return 0
        with self.file.open() as stream:
            return int.from_bytes(hashlib.file_digest(stream, "sha256").digest()[:16])  # type: ignore[call-overload]


GENERATED = Source(None, lambda _, rng: generate_test_chart(rng), lambda: np.zeros((1, 1), np.float32))


def _compute_mosaic_luminance(mosaic: Array, cfa_period: int) -> Array:
    """Return the gamma-encoded mean of each CFA tile of `mosaic`, which is linear with black at 0."""
    mosaic = crop_to_period(mosaic, cfa_period).astype(np.float32, copy=False)
    means = cv2.resize(mosaic, None, fx=1 / cfa_period, fy=1 / cfa_period, interpolation=cv2.INTER_AREA)
    return means.clip(0) ** (1 / GAMMA)


def read_frame_luminance(file: File, sensor: Sensor, is_bayer: bool) -> Array:
    """Return the luminance of a raw frame: a Bayer frame, or else one that may have the sensor's CFA pattern."""
    mosaic = check_min_size(sensor.levels.to_unit(read_raw_values(file, sensor)), file)
    return _compute_mosaic_luminance(mosaic, 2 if is_bayer else sensor.cell.side)


def _compute_image_luminance(pixels: Array) -> Array:
    display_values = pixels.clip(0, 1) ** (1 / GAMMA) if pixels.dtype.kind == "f" else pixels
    return cv2.cvtColor(display_values, cv2.COLOR_RGB2GRAY)


def _build_photo_source(file: File, depth: int | None) -> Source:
    def read_pixels() -> Array:
        return check_min_size(read_scene_image(file, depth), file)

    return Source(file, lambda *_: read_pixels(), lambda: _compute_image_luminance(read_pixels()))


def _read_camera_luminance(file: File) -> Array:
    raw = read_raw(file)
    return _compute_mosaic_luminance(check_min_size(raw.mosaic, file), Cell.parse(raw.cell).side)


def _load_camera_raw(file: File, settings: SimulationSettings, rng: np.random.Generator) -> Capture:
    raw = read_raw(file)
    cfa_pattern, mosaic = Cell.parse(raw.cell), check_min_size(raw.mosaic, file)
    assert cfa_pattern.binning  # LibRaw demosaics every other kind of mosaic
    bayer = mosaic if cfa_pattern.is_bayer else bin_values(mosaic, cfa_pattern)[0]
    sensor = settings.get_sensor(settings.sensor.levels.deepened())
    return convert_bayer(bayer, cfa_pattern.binning.pattern, raw.profile, sensor, settings.sample_grain_scale(rng), rng)


def _build_scene_sources(
    root: PathLike, files: list[File], sensor: SensorLike, clips: Mapping[str, str], problems: ErrorCollector
) -> list[Source]:
    dataset = build_dataset(root, files, ErrorCollector(), sensor, is_source=True)
    for problem in dataset.problems:
        log.warning("Skipped %s", problem)
    dataset = replace(dataset, problems=())
    has_pairs = any(scene.white for scene in dataset.scenes)
    dataset.check(problems, truth=has_pairs, inputs=dataset.input_gains if has_pairs else ())
    color_profiles = find_color_profiles(dataset.root, [scene.name for scene in dataset.scenes if not scene.info])
    sources = []
    for scene in dataset.scenes:
        if file := scene.truth or next(iter(scene.colour.values()), None):
            load = partial(convert_scene, dataset, replace(scene, info=scene.info or color_profiles.get(scene.name)))
            read_luminance = partial(read_frame_luminance, file, dataset.sensor, is_bayer=bool(scene.truth))
            has_inputs = bool(scene.truth and scene.colour)
            clip = next((clips[path.label] for path in scene.colour.values() if path.label in clips), None)
            sources.append(Source(file, load, read_luminance, scene.name, dataset.sensor, has_inputs, clip))
    return sources


def _is_dump(file: File) -> bool:
    """Return whether `file` is a raw frame, by its suffix, name or pixels, rather than a grayscale photograph."""
    name = parse_name(file)
    has_frame_name = name.plane or name.gain is not None or name.role == "truth"
    if file.suffix in DUMP_SUFFIXES or has_frame_name:
        return True
    if has_float_samples(file):
        return has_cfa_pattern(FUSION.levels.to_codes(read_scene_image(file)[..., 0]))
    return has_cfa_pattern(read_plane(file))


def _build_sources(
    path: PathLike, files: list[File], sensor: SensorLike, depth: int | None, problems: ErrorCollector
) -> list[Source]:
    """Return the sources among `files`, which were listed from `path`."""
    rows = read_manifests(files, must_exist=False)
    clips = {row.path.label: str(Path(path, *row.directory).absolute() / row.clip) for row in rows if row.clip}
    frames = list(filter(_is_dump, select_frame_files(exclude_outputs(files))))
    frame_scenes = {parse_name(file).scene for file in frames}
    images = [file for file in files if file.suffix in SCENE_IMAGE_SUFFIXES]
    photos = [file for file in images if parse_name(file).scene not in frame_scenes]
    raws = (file for file in files if file.suffix in RAW_SUFFIXES)
    sources = [Source(file, partial(_load_camera_raw, file), partial(_read_camera_luminance, file)) for file in raws]
    sources += [_build_photo_source(file, depth) for file in photos if file.written_by in (None, "view")]
    sources = [replace(source, clip=clips.get(source.label)) for source in sources]
    if frames:
        metadata_files = [file for file in files if file.suffix in (".xml", ".toml", ".csv")]
        sources += _build_scene_sources(path, frames + metadata_files, sensor, clips, problems)
    log_skipped_images(file for file in files if file.suffix not in SCENE_IMAGE_SUFFIXES)
    return sources


def _find_path_sources(
    path: PathLike, sensor: SensorLike, depth: int | None, out: PathLike | None, problems: ErrorCollector
) -> list[Source]:
    files = list_files(path, problems)
    if out is not None:  # an earlier run of this command
        files = [file for file in files if not (file.written_by and file.lies_in(out))] or files
    files = exclude_bundles(files)
    is_held_out = RoleResolver(files).find_role(path) in HELD_OUT_ROLES
    files, held_out_keys = (files, set()) if is_held_out else exclude_held_out_files(path, files)
    sources = _build_sources(path, files, sensor, depth, problems)
    if held_out_keys:
        skipped = {source.file for source in sources if held_out_keys & list_source_keys(source.label, source.digest)}
        log_skipped_files(sorted(filter(None, skipped), key=str), "sources of held-out scenes")
        sources = [source for source in sources if source.file not in skipped]
    if is_held_out:
        sources = [replace(source, is_held_out=True) for source in sources]
    if not sources:
        raise RgbwError(f"{path}: holds no photograph, camera raw or .bin frame")
    return sorted(sources, key=lambda source: source.label)


def find_sources(
    paths: Sequence[PathLike], sensor: SensorLike, depth: int | None = None, out: PathLike | None = None
) -> list[Source]:
    """Return the sources under `paths`, in name order. An image named like a frame is its preview, and is skipped.

    `depth` is the effective bit depth of 16-bit photographs. Earlier outputs in the directory `out` are skipped.
    A challenge's held-out splits, and their sources, are skipped unless a path is such a split or lies in one.
    """
    problems = ErrorCollector()
    source_by_path: dict[Path, Source] = {}
    for path in paths:
        with problems.collect():
            sources = _find_path_sources(path, sensor, depth, out, problems)
            source_by_path |= {Path(source.label).resolve(): source for source in sources}
    problems.raise_if_any()
    return list(source_by_path.values())


def infer_source_sensor(sources: Sequence[Source], sensor: SensorLike) -> Sensor | None:
    """Return the sensor of the datasets among `sources`. If their tasks differ, `sensor` must select one."""
    paired_sources = [source for source in sources if source.has_inputs]
    tasks = {source.sensor.task: source for source in paired_sources if source.sensor}
    if len(tasks) > 1 and not SensorOptions.from_value(sensor).selects_task:
        examples = "; ".join(f"{source.label} is for {task}" for task, source in tasks.items())
        raise RgbwError(f"the data poses different tasks ({examples}); choose one with `track`")
    return next((source.sensor for source in (*paired_sources, *sources) if source.sensor), None)
