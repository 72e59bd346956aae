"""Measure a sensor from repeated captures, or its noise from a dataset's clean and noisy frames."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Literal

from rgbwfuse.calibration.clean_reference import calibrate_dataset
from rgbwfuse.calibration.discovery import find_series
from rgbwfuse.calibration.plots import plot_page, plot_variance
from rgbwfuse.calibration.sweep import Calibration, CalibrationOverrides, calibrate_sweep
from rgbwfuse.datasets.camera_capture import read_capture, select_camera_raws
from rgbwfuse.datasets.dataset import read_dataset
from rgbwfuse.datasets.sensor_resolution import (
    SensorLike,
    SensorOptions,
    apply_skip_cfa_check,
    describe_sensor_origin,
    resolve_sensor,
)
from rgbwfuse.datasets.summary import log_summary
from rgbwfuse.errors import ErrorCollector, RgbwError
from rgbwfuse.formats.noise_json import encode_noise
from rgbwfuse.formats.sensor_toml import SENSOR_FILE, encode_sensor, read_sensor
from rgbwfuse.progress import format_count, log
from rgbwfuse.sensor.cfa import Cell
from rgbwfuse.sensor.levels import MAX_RAW_VALUE
from rgbwfuse.sensor.noise import MeasuredOn, NoiseProfile, check_gain
from rgbwfuse.sensor.presets import FUSION
from rgbwfuse.sensor.sensor import Sensor
from rgbwfuse.storage.atomic_write import write_file
from rgbwfuse.storage.files import PathLike, list_files
from rgbwfuse.storage.inputs import track_inputs
from rgbwfuse.storage.output_directory import open_output_directory

_OUTPUT_NAMES = (SENSOR_FILE, "noise.json", "variance.png", "calibration.png")


def _resolve_capture_sensor(
    options: SensorOptions, cell: str | None, measured_on: MeasuredOn | None
) -> tuple[Sensor, CalibrationOverrides]:
    """Return the captures' sensor, whose levels admit any raw value unless white is stated, and the stated values."""
    black, white = options.black, options.white
    implied = declared = None
    if options.sensor is not None:
        if cell is not None:
            raise RgbwError("`sensor` states the CFA pattern already; give either it or `cell`")
        declared = read_sensor(options.sensor)
        black = declared.black if black is None else black
        white = declared.white if white is None else white
    elif cell is not None:
        cfa_pattern = Cell.parse(cell)
        is_binned = cfa_pattern.is_bayer or (cfa_pattern.binning and cfa_pattern.has_white)
        implied = FUSION.with_cell(cfa_pattern, "binned" if is_binned else "full")
    max_value = MAX_RAW_VALUE if white is None else white
    sensor = resolve_sensor(replace(options, black=black or 0, white=max_value), implied)
    has_cfa = declared is not None or cell is not None
    overrides = CalibrationOverrides(black, white, measured_on, has_cfa, is_black_uniform=options.black is not None)
    return replace(sensor, black_levels=declared.black_levels if declared else ()), overrides


def _calibrate_repeats(
    path: PathLike,
    options: SensorOptions,
    cell: str | None,
    measured_on: MeasuredOn | None,
    default_gain: float | None,
    requested_gains: Sequence[float] | None,
) -> Calibration:
    problems = ErrorCollector()
    files = list_files(path, problems)
    problems.raise_if_any()
    sensor_file = next((file for file in files if file.parts == (SENSOR_FILE,) and not file.written_by), None)
    origin = "from the cell option" if cell else describe_sensor_origin(options)
    if sensor_file and options.sensor is None and cell is None:
        options, origin = replace(options, sensor=read_sensor(sensor_file)), f"from {sensor_file}"
    if camera_raws := select_camera_raws(files):
        capture = read_capture(camera_raws[0], replace(options, cell=cell), gain=0)
        options, origin = SensorOptions(capture.sensor, black=capture.sensor.black), capture.sensor_origin
        cell = None
    sensor, overrides = _resolve_capture_sensor(options, cell, measured_on)
    files = [file for file in files if file.parts[-1] not in _OUTPUT_NAMES]
    all_series = find_series(path, files, sensor, default_gain, requested_gains)
    calibration = calibrate_sweep(all_series, overrides, path)

    sensor = calibration.sensor
    frame_count = sum(len(series.files) for series in all_series)
    log_summary(sensor, origin, frame_count, gains=calibration.transfers, noise="measured from repeated captures")
    defect_count = format_count(sum(len(pixels) for _, pixels in sensor.stuck), "stuck pixel")
    defect_text = f", {defect_count}" if calibration.defect_search_shape else ""
    log.info("Black %g, white %d%s.", sensor.black, sensor.white, defect_text)
    for level in sensor.black_levels:
        log.info("Black level: %s", level)
    return calibration


@track_inputs()
def calibrate(
    path: PathLike,
    out: PathLike | None = None,
    *,
    repeats: bool = False,
    measured_on: Literal["binned", "single"] | None = None,
    sensor: SensorLike = None,
    cell: str | None = None,
    gains: Sequence[float] | None = None,
    gain: float | None = None,
    skip_cfa_check: bool = False,
    force: bool = False,
) -> NoiseProfile:
    """Measure a sensor's noise at each gain and, from repeated captures, its levels and defective pixels.

    Args:
        path: A dataset with clean and noisy frames, or with `repeats` a directory or zip of captures.
        out: A directory for `sensor.toml`, `noise.json`, `variance.png` and `calibration.png`.
        repeats: `path` holds dark frames and two or more captures at each of several light levels, a directory for
            each. Captures of one still scene with both shadows and highlights will do for shot and read noise.
        measured_on: By default "single" pixels for mosaics, and "binned" ones for other frames.
        sensor: Its CFA pattern, mode, dump format and levels are kept. Without it the levels of repeats are measured.
            Black levels by channel and gain are measured either way.
        cell: The CFA pattern of repeats, such as "WBWG/BWGW/WGWR/GWRW", where there is no `sensor`.
        gains: The gains to measure, in dB. By default all.
        gain: In dB, of repeats without one in `frames.csv` or their name. By default 0.
        skip_cfa_check: Do not compare pixel statistics with the CFA pattern.
        force: Replace an earlier calibration in `out`.

    Returns:
        The noise in DN at each gain, with the sensor's levels. `read_sensor` gives the rest from `sensor.toml`.

    Example:
        >>> list(calibrate("DATASET", "calibration").gains)
        [24, 42]
        >>> rgbwfuse.read_sensor("calibration/sensor.toml").noise.measured_on
        'binned'
    """
    repeats = repeats or bool(select_camera_raws(list_files(path, ErrorCollector())))  # they have no clean frames
    if not repeats and (gain is not None or cell is not None):
        raise RgbwError("`gain` and `cell` describe repeated captures, so they need `repeats`")
    check_gain(gain or 0)
    sensor = apply_skip_cfa_check(sensor, skip_cfa_check)
    with open_output_directory(out, "calibrate", force, _OUTPUT_NAMES) if out else nullcontext() as staging_directory:
        if repeats:
            calibration = _calibrate_repeats(path, SensorOptions.from_value(sensor), cell, measured_on, gain, gains)
        else:
            calibration = calibrate_dataset(read_dataset(path, sensor, gains), gains, measured_on)
        if staging_directory:
            texts = encode_sensor(calibration.sensor), encode_noise(calibration.profile)
            contents: list[str | bytes] = [*texts, plot_variance(calibration), plot_page(calibration)]
            for name, content in zip(_OUTPUT_NAMES, contents, strict=True):
                write_file(staging_directory / name, content)
    return calibration.profile
