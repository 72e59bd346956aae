"""Convert frames, dumps and camera raws to PNG or DNG."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from rgbwfuse.challenge.overwrite import check_outside_splits
from rgbwfuse.datasets.color_profiles import ColorProfileLookup
from rgbwfuse.datasets.declared_gains import get_frame_gain, read_declared_gains
from rgbwfuse.datasets.gains import Gain
from rgbwfuse.datasets.naming import parse_name
from rgbwfuse.datasets.sensor_resolution import (
    SensorLike,
    SensorOptions,
    apply_skip_cfa_check,
    describe_sensor_origin,
    find_sensor_metadata,
    resolve_sensor,
)
from rgbwfuse.datasets.summary import log_skipped_files, log_summary
from rgbwfuse.errors import ErrorCollector, RgbwError
from rgbwfuse.formats.camera_raw import RAW_SUFFIXES
from rgbwfuse.formats.image import PHOTO_SUFFIXES, encode_image
from rgbwfuse.formats.raw import (
    PLANE_SUFFIXES,
    UNKNOWN_SUFFIX_REASON,
    find_unrecognized_dumps,
    read_raw_values,
    select_frame_files,
)
from rgbwfuse.inference.camera import encode_camera_view
from rgbwfuse.inference.display import encode_view, read_displayable
from rgbwfuse.isp.pipeline import check_demosaic, render_white
from rgbwfuse.progress import format_count, log, track_progress
from rgbwfuse.runtime.device import Device, resolve_device
from rgbwfuse.runtime.frame_scheduler import map_frames
from rgbwfuse.sensor.packing import DUMP_KEYS
from rgbwfuse.sensor.presets import infer_track
from rgbwfuse.sensor.sensor import Sensor
from rgbwfuse.storage.atomic_write import write_file
from rgbwfuse.storage.files import File, PathLike, is_directory_or_zip, list_files
from rgbwfuse.storage.inputs import track_inputs
from rgbwfuse.storage.output_directory import open_output_directory


def _select_dumps(path: PathLike, files: Sequence[File]) -> list[File]:
    """Return the `files` that hold raw frames. A file that is named alone is a dump whatever its suffix."""
    known_suffixes = (*RAW_SUFFIXES, *PHOTO_SUFFIXES, *PLANE_SUFFIXES)
    if is_directory_or_zip(path) or any(file.suffix in known_suffixes for file in files):
        return select_frame_files([file for file in files if file.written_by != "view"])
    return list(files)


def _check_options_apply(sensor: SensorLike, gain: float | None, resolved: Sensor, frame_gains: Sequence[Gain]) -> None:
    """Raise for an option that no frame would use. `frame_gains` has an item for each frame but the camera raws."""
    options = SensorOptions.from_value(sensor)
    has_options = any(getattr(options, key, None) is not None for key in (*DUMP_KEYS, "pattern", "black", "white"))
    if has_options and not frame_gains:
        raise RgbwError("camera raws state their own layout and levels, so the sensor options cannot apply to them")
    if gain is not None and not resolved.has_black_by_gain:
        raise RgbwError("`gain` selects a black level, so it needs a `sensor` with black levels at several gains")
    if gain is not None and None not in frame_gains:
        raise RgbwError("`gain` is for frames whose names state none and that have none in frames.csv")


def _get_output_names(files: Sequence[File], suffix: str) -> list[str]:
    """Return each file's stem with `suffix`. Files with equal stems keep their whole path in the name."""
    stems = Counter(file.stem.casefold() for file in files)
    return [(file.stem if stems[file.stem.casefold()] == 1 else "--".join(file.parts)) + suffix for file in files]


@track_inputs()
def view(
    path: PathLike,
    out: PathLike,
    *,
    info: PathLike | None = None,
    demosaic: str = "net",
    format: str = "png",
    sensor: SensorLike = None,
    gain: float | None = None,
    skip_cfa_check: bool = False,
    device: Device = None,
    force: bool = False,
) -> list[Path]:
    """Render raw frames through the ISP, or convert them to DNG.

    Args:
        path: A frame, dump or camera raw, or a directory or zip of them. A file named alone may have any suffix.
        out: The output directory. Earlier images of other frames stay.
        info: The color profiles: a dataset, one XML file, or "none" for no correction. By default the XML near the
            frames, or else a gray-world balance.
        demosaic: "net", which is the official one, "menon", "malvar" or "bilinear".
        format: "png", or "dng" for the Bayer frame with its color profile as tags.
        sensor: Of the frames and dumps. By default the one that `path` or `info` records, or else the challenge's.
        gain: In dB, to select from the sensor's `black_levels` for frames without one in `frames.csv` or their name.
        skip_cfa_check: Do not compare pixel statistics with the CFA pattern.
        device: By default CUDA if present, else the CPU.
        force: Replace images that an earlier `view` wrote.

    Returns:
        The files written.

    Example:
        >>> [path.name for path in view("truth.bin", "pictures", info="scene.xml")]
        ['truth.png']
    """
    if format not in ("png", "dng"):
        raise RgbwError(f"{format!r} is not a format; choose png or dng")
    check_outside_splits(Path(out))
    check_demosaic(demosaic)
    sensor = apply_skip_cfa_check(sensor, skip_cfa_check)
    torch_device, problems = resolve_device(device), ErrorCollector()
    all_files = list_files(path, problems)
    all_files = [file for file in all_files if not (file.written_by == "view" and file.lies_in(out))] or all_files
    dumps = _select_dumps(path, all_files)
    names = {file: name for file in dumps if (name := parse_name(file)).plane != "white" or format == "png"}
    camera_raws = [file for file in all_files if file.suffix in RAW_SUFFIXES]
    files = [*names, *camera_raws]
    if not files:
        raise RgbwError(*problems, f"{path}: holds no .bin frame, dump or camera raw to write as {format}")
    scenes = [name.scene for name in names.values() if name.plane != "white"]
    metadata = find_sensor_metadata(path, all_files, may_bin=True)
    if metadata is None and info not in (None, "none"):
        metadata = find_sensor_metadata(info, list_files(info, problems))
    implied = infer_track(scenes, any(name.plane for name in names.values()))
    resolved = resolve_sensor(sensor, implied, metadata)
    gains = {}
    if resolved.has_black_by_gain:
        declared_gains = read_declared_gains(path, all_files, must_exist=False)
        gains = {file: get_frame_gain(file, declared_gains) for file in names}
    _check_options_apply(sensor, gain, resolved, [gains.get(file) for file in names])
    with problems.collect():
        profiles = ColorProfileLookup(path, all_files, info, scenes)
    max_pixel_count = 1
    for file in names:
        with problems.collect():
            max_pixel_count = max(max_pixel_count, read_raw_values(file, resolved).size)
    problems.raise_if_any()
    if names:
        origin = describe_sensor_origin(sensor, implied, metadata)
        log_summary(resolved, origin, len(files), gains=[gain, *gains.values()])
    else:
        log.info("Sensor: from each camera raw's metadata; %s", format_count(len(camera_raws), "frame"))
    log_skipped_files([file for file in dumps if file not in names], "a white frame cannot be a DNG")
    log_skipped_files(find_unrecognized_dumps(all_files, files, resolved.dump), UNKNOWN_SUFFIX_REASON)

    def encode_file(file: File) -> bytes:
        if file not in names:
            return encode_camera_view(file, format, demosaic, torch_device)
        name, frame_gain = names[file], gains.get(file)
        raw_values, frame_sensor = read_displayable(file, name, resolved, gain if frame_gain is None else frame_gain)
        if name.plane == "white":
            return encode_image(render_white(raw_values, frame_sensor))
        profile = profiles.get_profile(name.scene, raw_values, frame_sensor)
        return encode_view(raw_values, profile, frame_sensor, format, demosaic, torch_device)

    outputs = dict(zip(files, _get_output_names(files, f".{format}"), strict=True))
    with open_output_directory(out, "view", force, list(outputs.values()), additive=True) as directory:

        def write_output(file: File) -> ErrorCollector:
            file_errors = ErrorCollector()
            with file_errors.collect():
                write_file(directory / outputs[file], encode_file(file))
            return file_errors

        errors = map_frames(write_output, list(names), max_pixel_count, torch_device, "Rendering")
        errors += map(write_output, track_progress(camera_raws, "Rendering"))  # serially: sizes are unknown until read
        ErrorCollector(chain.from_iterable(errors)).raise_if_any()
    return [Path(out, output) for output in outputs.values()]
