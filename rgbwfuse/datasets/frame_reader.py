"""Read a method's input from files."""

from collections.abc import Sequence
from dataclasses import replace

from rgbwfuse.datasets.camera import read_camera_file
from rgbwfuse.datasets.gains import Gain
from rgbwfuse.datasets.manifest import find_manifest_row
from rgbwfuse.datasets.naming import add_parent_directory, parse_name
from rgbwfuse.datasets.records import FrameRecord
from rgbwfuse.datasets.sensor_resolution import (
    SensorLike,
    SensorOptions,
    apply_skip_cfa_check,
    describe_sensor_origin,
    find_sensor_metadata,
    resolve_sensor,
)
from rgbwfuse.errors import RgbwError, prefix_errors
from rgbwfuse.estimation.cfa_detection import has_cfa_pattern, is_mosaic
from rgbwfuse.estimation.validation import make_validated_frame
from rgbwfuse.formats.camera_raw import RAW_SUFFIXES
from rgbwfuse.formats.raw import read_raw_values
from rgbwfuse.sensor.frame import Frame
from rgbwfuse.sensor.presets import infer_track
from rgbwfuse.sensor.sensor import Sensor
from rgbwfuse.storage.files import File, PathLike


def _check_plane_names(files: Sequence[File]) -> None:
    """Raise if the names state half a pair, or a pair in the wrong order."""
    planes = [parse_name(file).plane for file in files]
    if len(files) == 1 and planes[0]:
        raise RgbwError(f"{files[0]}: is named as one half of a binned pair; give DbinB, then DbinC")
    for file, plane, wrong_plane in zip(files, planes, ("white", "bayer"), strict=False):
        if plane == wrong_plane:
            raise RgbwError(f"{file}: is named as a {wrong_plane} frame; give DbinB first, then DbinC")


def read_planes(files: Sequence[File], sensor: Sensor) -> Frame:
    """Read a Bayer and a white file, or one mosaic."""
    planes = [read_raw_values(files[0], sensor)]
    planes += [read_raw_values(file, sensor, planes[0].shape) for file in files[1:]]
    with prefix_errors(" and ".join(map(str, files))):
        return make_validated_frame(planes, sensor)


def _infer_bayer_sensor(file: File, sensor: SensorLike) -> Sensor | None:
    """Return a Bayer sensor if the options state a pattern but no CFA, and `file` certainly is no mosaic."""
    options = SensorOptions.from_value(sensor)
    if options.pattern is None or options.selects_task or options.skip_cfa_check:
        return None
    bayer_sensor = resolve_sensor(replace(options, cell=options.pattern))
    raw_values = read_raw_values(file, bayer_sensor)
    return bayer_sensor if has_cfa_pattern(raw_values) and not is_mosaic(raw_values) else None


def resolve_file_sensor(files: Sequence[File], sensor: SensorLike) -> tuple[Sensor, str]:
    """Return the sensor of a pair or a mosaic that was passed by path, and where it came from."""
    inferred = infer_track([parse_name(files[0]).scene], has_white=len(files) > 1)
    metadata = None if files[0].member else find_sensor_metadata(files[0].label, may_bin=True)
    if len(files) == 1 and metadata is None and (bayer_sensor := _infer_bayer_sensor(files[0], sensor)):
        return bayer_sensor, "a Bayer frame without a white frame, inferred from its pixels; `cell` declares that"
    return resolve_sensor(sensor, inferred, metadata), describe_sensor_origin(sensor, inferred, metadata)


def build_record(files: Sequence[File], gain: Gain = None, needs_gain: bool = True) -> FrameRecord:
    """Return the record of a pair or a mosaic that was passed by path.

    Its gain is `gain`, else the one in a manifest beside the file, else the one in the file's name. Without
    `needs_gain` the name's gain is not parsed.
    """
    path, white_path = files[0], files[1] if len(files) > 1 else None
    name = parse_name(add_parent_directory(path))
    row = find_manifest_row(path)
    if row and row.white_path:
        white_path = white_path or row.white_path
    else:
        _check_plane_names(files)
    if gain is None and row:
        gain = row.gain
    if gain is None and needs_gain:
        gain = name.gain
    return FrameRecord(path, white_path, name.scene, gain, is_pair=white_path is not None)


def read_frame(
    first: File | PathLike,
    white: File | PathLike | None = None,
    sensor: SensorLike = None,
    *,
    skip_cfa_check: bool = False,
) -> Frame:
    """Read what `fuse` takes.

    Args:
        first: The Bayer frame (DbinB) of a binned pair, or an unbinned mosaic, in any format that `read_bin` takes.
            Or a camera raw, which gives its active area in its own DN, with its NoiseProfile as `noise`.
        white: The pair's white frame (DbinC).
        sensor: By default that of a `sensor.toml` beside the files or in their dataset, or else the challenge's.
        skip_cfa_check: Do not compare pixel statistics with the sensor's CFA pattern.

    Returns:
        An `RgbwFrame` for a pair or for a mosaic in binned mode, and a `MosaicFrame` in full mode.

    Example:
        >>> frame = read_frame("B.bin", "C.bin")
        >>> frame.bayer.shape == frame.white.shape
        True
    """
    files = [File.of(source) for source in (first, white) if source is not None]
    if white is None and files[0].suffix in RAW_SUFFIXES:
        return read_camera_file(files[0], sensor).build_frame()
    record = build_record(files, needs_gain=False)
    resolved_sensor, _ = resolve_file_sensor(record.files, apply_skip_cfa_check(sensor, skip_cfa_check))
    return read_planes(record.files, resolved_sensor)
