"""Datasets: the frame records, ground truth and color profile of each scene."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from rgbwfuse.arrays import RawImage
from rgbwfuse.datasets.discovery import Listing, classify_files, exclude_outputs
from rgbwfuse.datasets.frame_reader import read_planes
from rgbwfuse.datasets.gains import Gain, format_gain, sort_gains
from rgbwfuse.datasets.naming import Plane, match_scenes
from rgbwfuse.datasets.records import FrameRecord
from rgbwfuse.datasets.sensor_resolution import (
    DatasetMetadata,
    SensorLike,
    apply_skip_cfa_check,
    describe_sensor_origin,
    find_sensor_metadata,
    resolve_sensor,
    select_source_options,
)
from rgbwfuse.errors import ErrorCollector, RgbwError, prefix_errors
from rgbwfuse.formats.imginfo import read_profile
from rgbwfuse.formats.raw import Shape, read_raw_values
from rgbwfuse.sensor.color import ColorProfile
from rgbwfuse.sensor.frame import Frame
from rgbwfuse.sensor.noise import check_gain
from rgbwfuse.sensor.presets import FUSION, TRACK_GAINS, infer_track
from rgbwfuse.sensor.sensor import Sensor
from rgbwfuse.storage.files import File, PathLike, list_files

NO_FRAMES = "holds no .bin frames or other dumps"


@dataclass(frozen=True)
class Scene:
    """One scene's files, as `read_dataset` lists them.

    Args:
        name: The stem that its files share.
        truth: The ground truth Bayer frame.
        info: The XML with its color profile.
        records: Its input frames by gain in dB. The gain is None where it is unknown.

    Example:
        >>> sorted(rgbwfuse.read_dataset("DATASET").scenes[0].white)
        [24, 42]
    """

    name: str
    truth: File | None = None
    info: File | None = None
    records: Mapping[Gain, FrameRecord] = field(default_factory=dict)

    @property
    def colour(self) -> dict[Gain, File]:
        """By gain, the Bayer frame (DbinB) or the mosaic."""
        return {gain: record.path for gain, record in self.records.items() if record.path}

    @property
    def white(self) -> dict[Gain, File]:
        """By gain, the white frame (DbinC)."""
        return {gain: record.white_path for gain, record in self.records.items() if record.white_path}

    def profile(self) -> ColorProfile:
        """Read the scene's white balance gains and color correction matrix."""
        if self.info is None:
            raise RgbwError(f"scene {self.name} has no XML")
        return read_profile(self.info)


@dataclass(frozen=True)
class Dataset:
    """A listed dataset, from `read_dataset`. Frames are read on demand.

    Args:
        root: Its directory or zip.
        scenes: In name order.
        sensor: The sensor of all its frames.
        gains: The gains to score, in dB. `get_gains` returns those of one scene.
        problems: The errors found while listing.
        sensor_origin: Where `sensor` came from, for messages.

    Example:
        >>> dataset = rgbwfuse.read_dataset("DATASET")
        >>> dataset.frame(dataset.scenes[0], 42).bayer.shape == dataset.truth(dataset.scenes[0]).shape
        True
    """

    root: Path
    scenes: list[Scene]
    sensor: Sensor
    gains: tuple[Gain, ...]
    problems: tuple[str, ...]
    sensor_origin: str = ""

    @cached_property
    def records(self) -> list[FrameRecord]:
        """Every input frame, by scene and then by gain."""
        return [record for scene in self.scenes for record in scene.records.values()]

    @cached_property
    def input_gains(self) -> list[Gain]:
        return sort_gains(record.gain for record in self.records)

    @cached_property
    def has_pairs(self) -> bool:
        """Whether the inputs are binned pairs rather than mosaics."""
        return any(record.is_pair for record in self.records)

    def get_gains(self, scene: Scene, gains: Sequence[Gain] | None = None) -> list[Gain]:
        """Return the subset of `gains` that applies to `scene`. By default `gains` are the gains to score.

        A gain applies unless the inputs exclude it: the scene has inputs, and only other scenes have that gain.
        """
        gains = self.gains if gains is None else gains
        return [gain for gain in gains if gain in scene.records or not scene.records or gain not in self.input_gains]

    def truth(self, scene: Scene) -> RawImage:
        """Return the scene's (H, W) ground truth Bayer frame in DN."""
        if scene.truth is None:
            raise RgbwError(f"{self.root}: scene {scene.name} has no ground truth frame")
        return read_raw_values(scene.truth, self.sensor)

    def input_files(self, scene: Scene, gain: Gain) -> list[File]:
        """Return the scene's Bayer and white file at `gain`, or its mosaic."""
        with prefix_errors(self.root):
            if gain not in scene.records:
                kind = "DbinB frame" if self.has_pairs else "mosaic"
                raise RgbwError(f"scene {scene.name} has no {kind}{format_gain(gain)}")
            scene.records[gain].check_complete()
        return scene.records[gain].files

    def frame(self, scene: Scene, gain: Gain) -> Frame:
        """Return the scene's input frame at `gain`, as a method takes it."""
        return read_planes(self.input_files(scene, gain), self.sensor)

    def check(
        self, problems: ErrorCollector, truth: bool = False, info: bool = False, inputs: Sequence[Gain] = ()
    ) -> dict[str, Shape]:
        """Read every file of the requested kinds, add each error to `problems`, and return the results' shapes.

        Of the gains in `inputs`, each scene is read at those that apply to it.
        """
        problems.extend(self.problems)
        if truth and not any(scene.truth for scene in self.scenes):
            raise RgbwError(*problems, f"{self.root}: holds no ground truth frames (GT_bayer/ or img/)")
        shapes: dict[str, Shape] = {}
        for scene in self.scenes:
            if truth:
                with problems.collect():
                    shapes[scene.name] = self.truth(scene).shape
            for gain in self.get_gains(scene, inputs):
                with problems.collect():
                    height, width = self.frame(scene, gain).planes[0].shape
                    rows, columns = shapes.setdefault(scene.name, (height, width))
                    if (height, width) != (rows, columns):
                        file = scene.colour[gain]
                        raise RgbwError(f"{file}: gives {width}x{height}, but the scene is {columns}x{rows}")
            if info and scene.info is None:
                problems.append(f"{self.root}: scene {scene.name} has no XML")
            elif info:
                with problems.collect():
                    scene.profile()
        return shapes


def _group_scenes(listing: Listing, problems: ErrorCollector) -> list[Scene]:
    """Return the scenes in `listing`. Ground truth frames name the scenes; XML files and then inputs add the rest."""
    scene_names: set[str] = set()

    def index_by_scene[T](items: Sequence[tuple[T, str, Gain]]) -> dict[str, dict[Gain, T]]:
        matches = match_scenes((name for _, name, _ in items), scene_names)
        name_by_casefold: dict[str, str] = {}
        index: dict[str, dict[Gain, T]] = defaultdict(dict)
        for item, name, gain in items:
            scene = matches.get(name) or name_by_casefold.setdefault(name.casefold(), name)
            if index[scene].setdefault(gain, item) is not item:
                problems.append(f"{item}: is a duplicate of {index[scene][gain]}")
        scene_names.update(index)
        return index

    ground_truth = index_by_scene([(file, name, None) for file, name in listing.ground_truth.items()])
    color_profiles = index_by_scene([(file, name, None) for file, name in listing.color_profiles.items()])
    inputs = index_by_scene([(record, record.scene, record.gain) for record in listing.records])
    scenes = []
    for name in sorted(scene_names):
        records = {gain: replace(inputs[name][gain], scene=name) for gain in sort_gains(inputs[name])}
        scenes.append(Scene(name, ground_truth[name].get(None), color_profiles[name].get(None), records))
    return scenes


def _get_default_gains(scenes: Sequence[Scene], sensor: Sensor, metadata: DatasetMetadata | None) -> Sequence[Gain]:
    """Return the gains to score: those in `metadata`, else those of the inputs, else those of the track."""
    recorded_gains = metadata.gains if metadata else ()
    gains: Sequence[Gain] = recorded_gains or sort_gains(gain for scene in scenes for gain in scene.records)
    # In the challenge's binned datasets and in synthetic ones, the 0 dB Bayer frame is the ground truth.
    if sensor.binned and (recorded_gains or sensor == FUSION):
        gains = [gain for gain in gains if gain != 0] or gains
    return gains or TRACK_GAINS[sensor.mode]


def read_dataset(
    root: PathLike,
    sensor: SensorLike = None,
    gains: Sequence[float] | None = None,
    inputs_only: bool = False,
    *,
    skip_cfa_check: bool = False,
) -> Dataset:
    """Return the listing of a dataset.

    Args:
        root: A directory or zip, with inner directories zipped or not, or a platform's `ref/` directory.
        sensor: By default that of its `sensor.toml`, or else the challenge's track that its names point to.
        gains: The gains to score, in dB. By default the recorded ones, else those of the inputs, else the track's.
        inputs_only: No ground truth is needed. Frames whose paths state no gain, plane or role then count as inputs,
            and a remosaic dataset may be read in binned mode.
        skip_cfa_check: Do not compare pixel statistics with the sensor's CFA pattern.

    Example:
        >>> read_dataset("DATASET").gains
        (24, 42)
    """
    sensor, problems = apply_skip_cfa_check(sensor, skip_cfa_check), ErrorCollector()
    return build_dataset(root, exclude_outputs(list_files(root, problems)), problems, sensor, gains, inputs_only)


def build_dataset(
    root: PathLike,
    files: Sequence[File],
    problems: ErrorCollector,
    sensor: SensorLike,
    gains: Sequence[float] | None = None,
    inputs_only: bool = False,
    planes: Mapping[File, Plane] | None = None,
    is_source: bool = False,
) -> Dataset:
    """Return what `read_dataset` does, for `files` that were listed from `root`.

    With `is_source` the dataset is an input of the simulator, and the task of `sensor` is not its own.
    """
    scenes = _group_scenes(classify_files(files, problems, inputs_only, planes), problems)
    has_pairs = any(record.is_pair for scene in scenes for record in scene.records.values())
    inferred_sensor = infer_track([scene.name for scene in scenes], has_pairs)
    metadata = find_sensor_metadata(root, files, inputs_only)
    if is_source and (source_sensor := metadata.sensor if metadata else inferred_sensor):
        sensor = select_source_options(sensor, source_sensor)
    sensor_origin = describe_sensor_origin(sensor, inferred_sensor, metadata)
    sensor = resolve_sensor(sensor, inferred_sensor, metadata)
    if not any(scene.truth or scene.records for scene in scenes):
        raise RgbwError(*problems, f"{Path(root)}: {NO_FRAMES}")
    with prefix_errors("`gains`"):
        for gain in gains or ():
            check_gain(gain)
            if metadata and metadata.gains and gain not in metadata.gains:
                raise RgbwError(f"{metadata.file} records {', '.join(map(str, metadata.gains))} dB, not {gain}")
    scored_gains = sort_gains(gains or _get_default_gains(scenes, sensor, metadata))
    return Dataset(Path(root), scenes, sensor, tuple(scored_gains), tuple(problems), sensor_origin)
