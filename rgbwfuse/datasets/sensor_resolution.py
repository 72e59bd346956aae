"""Resolve the sensor from the caller's arguments, a `sensor.toml` and the data. `resolve_sensor` is the resolver."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rgbwfuse.errors import ErrorCollector, RgbwError, prefix_errors
from rgbwfuse.formats.sensor_toml import MAX_SENSOR_BYTES, SENSOR_FILE, SensorConfig, read_sensor
from rgbwfuse.progress import log
from rgbwfuse.sensor.cfa import Cell
from rgbwfuse.sensor.levels import RawLevels
from rgbwfuse.sensor.noise import NO_NOISE
from rgbwfuse.sensor.packing import PACKINGS, apply_dump_options
from rgbwfuse.sensor.presets import FUSION, SENSORS
from rgbwfuse.sensor.sensor import Sensor
from rgbwfuse.storage.config import read_toml
from rgbwfuse.storage.files import METADATA_SUFFIXES, File, PathLike

# A frame is at most two directories below one of these.
_DATASET_SUBDIRECTORIES = ("input", "gt_bayer", "img", "bayer", "white")


@dataclass(frozen=True)
class DatasetMetadata:
    """The `sensor.toml` of a dataset, a submission or a directory of frames."""

    file: File
    sensor: Sensor
    gains: tuple[int | float, ...]
    may_bin: bool = False  # whether its mosaics may be read in binned mode, which requires that no ground truth is used
    is_binding: bool = True  # whether options that contradict it are an error; otherwise they override it
    problems: tuple[str, ...] = ()  # why `sensor` is unusable; raised unless the caller passes a sensor


@dataclass(frozen=True)
class SensorOptions:
    """Overrides for `sensor`, or for the sensor that the data declares or implies. None keeps a value."""

    sensor: Sensor | PathLike | None = None
    track: str | None = None
    pattern: str | None = None
    black: float | None = None
    white: int | None = None
    size: tuple[int, int] | None = None
    packing: str | None = None
    stride: int | None = None
    byte_order: str | None = None
    offset: int | None = None
    active_area: tuple[int, int, int, int] | None = None
    skip_cfa_check: bool | None = None
    cell: str | None = None

    @staticmethod
    def from_value(sensor: SensorLike) -> SensorOptions:
        return sensor if isinstance(sensor, SensorOptions) else SensorOptions(sensor)

    @property
    def selects_task(self) -> bool:
        return self.sensor is not None or self.track is not None or self.cell is not None


type SensorLike = Sensor | PathLike | SensorOptions | None


def resolve_sensor(
    sensor: SensorLike, inferred: Sensor | None = None, metadata: DatasetMetadata | None = None
) -> Sensor:
    """Return the first of `sensor`, `metadata.sensor`, `inferred` and the fusion preset, with the options applied.

    Options may add to `metadata`, but not contradict it if it is binding.
    """
    options = SensorOptions.from_value(sensor)
    if metadata and options.sensor is None:
        ErrorCollector(metadata.problems).raise_if_any()
    data_sensor = metadata.sensor if metadata else inferred or FUSION
    sensor = _apply_layout_options(data_sensor if options.sensor is None else read_sensor(options.sensor), options)
    sensor = _apply_level_options(sensor, options, metadata)
    if metadata and metadata.may_bin and sensor.binned and data_sensor.cell.has_white and data_sensor.cell.binning:
        data_sensor = data_sensor.in_mode("binned")
    if metadata and metadata.is_binding and (sensor.grid, sensor.levels) != (data_sensor.grid, data_sensor.levels):
        raise RgbwError(f"{metadata.file}: records {data_sensor}, but the options say {sensor}; leave them out")
    return replace(sensor, skip_cfa_check=True) if options.skip_cfa_check else sensor


def _apply_layout_options(sensor: Sensor, options: SensorOptions) -> Sensor:
    """Return `sensor` with the CFA pattern, track, Bayer pattern and dump format in `options`."""
    if options.cell is not None:
        cfa_pattern = Cell.parse(options.cell)
        if cfa_pattern.is_bayer:  # a Bayer sensor has no residual noise to keep
            sensor = replace(sensor.with_cell(cfa_pattern, "binned"), grain=NO_NOISE)
        else:
            can_bin = cfa_pattern.has_white and cfa_pattern.binning
            sensor = sensor.with_cell(cfa_pattern, sensor.mode if can_bin else "full")
    if options.track not in (None, *SENSORS):
        raise RgbwError(f"{options.track!r} is not a track; choose from {', '.join(SENSORS)}")
    if options.track and options.track != sensor.task:
        sensor = apply_track(sensor, SENSORS[options.track])
    if options.pattern is not None:
        sensor = sensor.with_pattern(options.pattern)
    return replace(sensor, dump=apply_dump_options(sensor.dump, options))


def _apply_level_options(sensor: Sensor, options: SensorOptions, metadata: DatasetMetadata | None) -> Sensor:
    """Return `sensor` with the levels in `options`, and the black levels by channel and gain that apply."""
    if options.black is not None:  # one declared level replaces them
        sensor = replace(sensor, black_levels=())
    elif metadata and metadata.is_binding and sensor.black_levels != metadata.sensor.black_levels:
        log.info("%s records the black levels of these frames, so the sensor's do not apply.", metadata.file)
        sensor = replace(sensor, black_levels=metadata.sensor.black_levels)
    bits = PACKINGS[sensor.dump.packing].bits if sensor.dump else 16
    uses_default_levels = not (metadata or options.sensor) and None in (options.black, options.white)
    if uses_default_levels and bits not in (16, sensor.white.bit_length()):
        raise RgbwError(f"{bits}-bit dumps need their own levels: give `black`, and `white` (at most {2**bits - 1})")
    black = sensor.black if options.black is None else options.black
    return sensor.with_levels(RawLevels(black, sensor.white if options.white is None else options.white))


def apply_track(sensor: Sensor, track: Sensor) -> Sensor:
    """Return `sensor` in the mode of `track`. It keeps its CFA pattern if that supports the track's task."""
    if sensor.cell.binning and not sensor.cell.is_bayer and sensor.cell.has_white == track.cell.has_white:
        return sensor.in_mode(track.mode)
    return sensor.with_cell(track.cell, track.mode)


def select_source_options(sensor: SensorLike, source_sensor: Sensor) -> SensorOptions:
    """Return the options that also describe a source with `source_sensor`. The others select the task to simulate."""
    options = SensorOptions.from_value(sensor)
    declared = None if options.sensor is None else read_sensor(options.sensor)
    if declared is None or declared in SENSORS.values():
        declared = None
    elif not declared.cell.is_bayer:
        is_compatible = declared.cell.has_white or not source_sensor.binned
        declared = declared.in_mode(source_sensor.mode) if is_compatible else None
    return replace(options, sensor=declared, track=None)


def apply_skip_cfa_check(sensor: SensorLike, skip_cfa_check: bool) -> SensorLike:
    """Return `sensor` with the statistical CFA checks disabled if `skip_cfa_check` is set."""
    return replace(SensorOptions.from_value(sensor), skip_cfa_check=True) if skip_cfa_check else sensor


def describe_sensor_origin(
    sensor: SensorLike, inferred: Sensor | None = None, metadata: DatasetMetadata | None = None
) -> str:
    """Return where the sensor that `resolve_sensor` resolves from the same arguments comes from."""
    options = SensorOptions.from_value(sensor)
    if isinstance(options.sensor, Sensor):
        origin = "from the sensor argument"
    elif options.sensor is not None:
        origin = f"preset {options.sensor}" if options.sensor in SENSORS else f"from {options.sensor}"
    elif metadata:
        origin = f"from {metadata.file}"
    elif inferred and inferred in SENSORS.values():
        origin = f"preset {inferred.task}, inferred from the input files"
    else:
        origin = "from the input files" if inferred else f"default preset {FUSION.task}"
    overrides = [name for name, value in vars(options).items() if value is not None and name != "sensor"]
    return f"{origin}, with options {', '.join(overrides)}" if overrides else origin


def find_sensor_metadata(path: PathLike, files: Sequence[File] = (), may_bin: bool = False) -> DatasetMetadata | None:
    """Return the `sensor.toml` of the frames at `path`: a dataset's record, else a sensor file beside the frames.

    `files` is the listing of `path`, if it is a directory or a zip.
    """
    metadata = find_dataset_metadata(path, files)
    return replace(metadata, may_bin=may_bin) if metadata else _find_adjacent_sensor(path, files)


def find_dataset_metadata(path: PathLike, files: Sequence[File] = ()) -> DatasetMetadata | None:
    """Return the `sensor.toml` with a `gains` key among `files`, else that of the dataset which contains `path`."""
    sensor_files = (file for file in files if file.parts[-1] == SENSOR_FILE)
    candidates = list(filter(None, map(_read_dataset_metadata, sensor_files)))
    if any((metadata.sensor, metadata.gains) != (candidates[0].sensor, candidates[0].gains) for metadata in candidates):
        raise RgbwError(f"{path}: holds datasets that record different sensors or gains; give one at a time")
    enclosing = filter(None, map(_read_dataset_metadata, _find_enclosing_sensor_files(path)))
    return candidates[0] if candidates else next(enclosing, None)


def _find_enclosing_sensor_files(path: PathLike) -> list[File]:
    """Return the sensor files beside the file `path`, or in the root of the dataset that contains `path`."""
    path = Path(path).absolute()
    directories = (path, *path.parents[:2])
    roots = [directory.parent for directory in directories if directory.name.lower() in _DATASET_SUBDIRECTORIES]
    if path.is_file() and path.suffix.lower() != ".zip":
        roots.insert(0, path.parent)
    return [File.of(root / SENSOR_FILE) for root in roots if (root / SENSOR_FILE).is_file()]


def _find_adjacent_sensor(path: PathLike, files: Sequence[File]) -> DatasetMetadata | None:
    """Return the sensor file in the directory of the frames, or above them. All frames must have the same sensor."""
    sensor_file_by_directory = {file.parts[:-1]: file for file in files if file.parts[-1] == SENSOR_FILE}
    fallback = next(iter(_find_enclosing_sensor_files(path)), None)
    frame_by_sensor_file: dict[File | None, PathLike | File] = {} if files else {fallback: path}
    for file in files:
        if file.suffix not in METADATA_SUFFIXES and file.written_by in (None, "synth"):
            directories = (file.parts[:depth] for depth in reversed(range(len(file.parts))))
            nearest = next(filter(None, map(sensor_file_by_directory.get, directories)), fallback)
            frame_by_sensor_file.setdefault(nearest, file)
    sensor_files = [file for file in frame_by_sensor_file if file is not None]
    if not sensor_files:
        return None
    problems, sensor = ErrorCollector(), FUSION
    with problems.collect():
        sensor = read_sensor(sensor_files[0])
        for sensor_file, frame in frame_by_sensor_file.items():
            if sensor_file is None or read_sensor(sensor_file) != sensor:
                raise RgbwError(
                    f"{sensor_files[0]}: does not describe {frame}, which has {sensor_file or 'no sensor file'}; "
                    "give one directory at a time, or pass `sensor`"
                )
    return DatasetMetadata(sensor_files[0], sensor, (), is_binding=False, problems=tuple(problems))


def _read_dataset_metadata(file: File) -> DatasetMetadata | None:
    """Return the record in `file`, or None if it has no `gains` key and so describes only a sensor."""
    table = read_toml(file, MAX_SENSOR_BYTES)
    if "gains" not in table:
        return None
    with prefix_errors(file):
        config = SensorConfig.parse(table)
        return DatasetMetadata(file, config.build_sensor(), config.gains or ())
