"""Calibrate a sensor from the capture series of a light level sweep."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from rgbwfuse.calibration.black import BlackFit, fit_black_level, select_black_levels
from rgbwfuse.calibration.dark_frames import DarkFrames, find_dark_frames
from rgbwfuse.calibration.defects import measure_defective_pixels, select_defect_series
from rgbwfuse.calibration.photon_transfer import CAPTURE_DARKS, PhotonTransferFit, fit_photon_transfer
from rgbwfuse.calibration.series import CaptureSeries, MeanVarianceSamples, SeriesStatistics, measure_series
from rgbwfuse.errors import ErrorCollector, RgbwError, prefix_errors
from rgbwfuse.estimation.cfa_detection import check_cfa
from rgbwfuse.formats.raw import Shape
from rgbwfuse.progress import log, track_progress
from rgbwfuse.sensor.levels import RawLevels
from rgbwfuse.sensor.noise import NO_NOISE, MeasuredOn, NoiseProfile
from rgbwfuse.sensor.packing import PACKINGS, DumpFormat
from rgbwfuse.sensor.presets import FUSION
from rgbwfuse.sensor.sensor import Pixel, Plane, Sensor

_NOTABLE_OFFSET = 0.002  # of the range, between the dark frames and the black level in use
_MAX_OFFSET = 0.02  # more than black drifts with gain and temperature
_MAX_BLACK_VARIATION = 0.05  # of the range, between `black` and that of any one gain; more is a light leak
_MAX_SHADOW_SIGNAL = 0.1  # of the range: a scene whose darkest part is further from an assumed black contradicts it
_MAX_BLACK_FRACTION = 1 / 8  # of the maximum raw value; sensors use at most about half of this
_NOTABLE_ERROR = 0.05  # of shot or read
_MIN_EQUAL_FRACTION = 0.9  # of a row's pixels; embedded data holds a frame counter, so it is not quite constant
_MAX_EMBEDDED_FRACTION = 0.25  # of the rows; more are the result of clipping
_MIN_VARIANCE_RATIO = 0.5  # of the variance at lower levels: only saturation makes it fall so far
_MIN_SAMPLE_COUNT = 200  # for a variance that is within 10%, and so does not fall that far by sampling error
_COMMON_MAX_VALUES = [2**bits - 1 for bits in (8, 10, 12, 14, 16)]
Gains = Mapping[float, Sequence[SeriesStatistics]]
_Transfers = Mapping[float, PhotonTransferFit]  # by gain


class CalibrationOverrides(NamedTuple):
    """Values that the user declared. Those that are None are measured.

    `is_black_uniform` means that `black` was stated for all channels and gains, and not as a sensor file's default.
    """

    black: float | None
    white: int | None
    measured_on: MeasuredOn | None
    has_cell: bool
    is_black_uniform: bool


@dataclass(frozen=True)
class Calibration:
    """A sensor with its noise, the fit at each gain, and the shape of the frames searched for defects."""

    sensor: Sensor
    profile: NoiseProfile
    transfers: _Transfers
    defect_search_shape: Shape | None = None

    @staticmethod
    def from_fits(
        sensor: Sensor, transfers: _Transfers, measured_on: MeasuredOn, searched: Shape | None = None
    ) -> Calibration:
        models = {gain: replace(fit.model, levels=sensor.levels) for gain, fit in transfers.items()}
        noise = NoiseProfile(models, sensor.levels, measured_on)
        return Calibration(replace(sensor, noise=noise), noise, transfers, searched)


def calibrate_sweep(series_list: Sequence[CaptureSeries], overrides: CalibrationOverrides, name: object) -> Calibration:
    """Return the calibration from `series_list` in the directory `name`, with their CFA, mode and dump format."""
    with prefix_errors(name):
        _check_no_embedded_rows(series_list)
    sensor, gains = series_list[0].sensor, _measure_by_gain(series_list, "Measuring")
    unmarked = [measurement for measurement in chain(*gains.values()) if measurement.series.plane is None]
    has_mosaics = bool(unmarked) and (not sensor.binned or any(measurement.is_mosaic for measurement in unmarked))
    measured_on = overrides.measured_on or ("single" if has_mosaics else "binned")
    default_plane: Plane = "mosaic" if has_mosaics or measured_on == "single" else "bayer"
    with prefix_errors(name):
        darks = {gain: dark for gain, measured in gains.items() if (dark := find_dark_frames(measured))}
        fits = {gain: fit_black_level(dark, gain, sensor, default_plane) for gain, dark in darks.items()}
        sensor = _apply_levels(sensor, gains, fits, overrides)
    for gain, fit in fits.items():
        if fit.offsets:
            gains[gain], darks[gain] = _measure_without_offsets(gains[gain], darks[gain], fit, sensor.white)

    errors, transfers, is_black_assumed = ErrorCollector(), {}, overrides.black is None and not darks
    for gain, measured in gains.items():
        with errors.collect(), prefix_errors(f"{name} at {gain:g} dB"):
            levels = sensor.get_output_sensor(gain).levels
            transfers[gain] = _fit_gain(measured, darks.get(gain), levels, is_black_assumed)
    errors.raise_if_any()
    if has_mosaics:
        _check_cfa_pattern(max(unmarked, key=lambda measurement: measurement.contrast).series, overrides.has_cell)

    searched = [
        measurement
        for gain, measured in gains.items()
        for measurement in select_defect_series(measured, darks.get(gain), sensor.levels)
    ]
    if len({measurement.shape for measurement in searched}) > 1:
        log.info("The captures differ in size, so defective pixels are not detected.")
        searched = []
    defects: dict[Plane, set[Pixel]] = defaultdict(set)
    for measurement in track_progress(searched, "Detecting defective pixels"):
        gain = measurement.series.gain
        pixels = measure_defective_pixels(measurement, transfers[gain].model, sensor.get_output_sensor(gain).levels)
        defects[measurement.series.plane or default_plane] |= {(x, y) for x, y in pixels.tolist()}
    listed = dict(sensor.stuck) | {plane: tuple(sorted(pixels)) for plane, pixels in defects.items()}
    sensor = replace(sensor, grain=NO_NOISE, stuck=tuple(listed.items()))
    return Calibration.from_fits(sensor, transfers, measured_on, searched[0].shape if searched else None)


def _measure_by_gain(series_list: Sequence[CaptureSeries], description: str) -> dict[float, list[SeriesStatistics]]:
    """Return the measurements of `series_list` by gain, in ascending order."""
    errors = ErrorCollector()
    gains: dict[float, list[SeriesStatistics]] = {gain: [] for gain in sorted(series.gain for series in series_list)}
    for series in track_progress(series_list, description):
        with errors.collect():
            gains[series.gain].append(measure_series(series))
    errors.raise_if_any()
    return gains


def _measure_without_offsets(
    measured: Sequence[SeriesStatistics], dark: DarkFrames, fit: BlackFit, white: int
) -> tuple[list[SeriesStatistics], DarkFrames]:
    """Measure one gain again with one black level for all channels, which photon transfer needs."""
    series_list = [
        replace(series, sensor=replace(series.sensor, white=white), black_offsets=fit.offsets.get(series.plane))
        for series in (measurement.series for measurement in measured)
    ]
    (corrected,) = _measure_by_gain(series_list, "Measuring with black levels by channel").values()
    dark_files = [measurement.series.files for measurement in dark.series_list]
    dark_series = [measurement for measurement in corrected if measurement.series.files in dark_files]
    return corrected, dark._replace(series_list=dark_series, black=fit.level.reference)


def _apply_levels(
    sensor: Sensor, gains: Gains, fits: Mapping[float, BlackFit], overrides: CalibrationOverrides
) -> Sensor:
    """Return `sensor` with its black and white levels, and with black levels by channel and gain where they differ."""
    levels = _resolve_levels(gains, fits, overrides, sensor.dump)
    black_levels = select_black_levels(fits) if fits else sensor.black_levels
    if fits and black_levels and overrides.is_black_uniform:
        log.info("The black level differs by channel or gain, but `black` states one; without it they are stored.")
    if overrides.is_black_uniform:
        black_levels = ()
    for level in black_levels:
        if abs(level.reference - levels.black) > _MAX_BLACK_VARIATION * levels.span:
            raise RgbwError(_describe_black_mismatch(level.reference, levels) + f" at {level.gain or 0:g} dB")
    return replace(sensor, black=levels.black, white=levels.white, black_levels=black_levels)


def _describe_black_mismatch(dark_level: float, levels: RawLevels) -> str:
    return (
        f"the dark frames lie at {dark_level:.1f}, but black is {levels.black:g}; "
        "state the right black level, or capture them again with no light"
    )


def _resolve_levels(
    gains: Gains, fits: Mapping[float, BlackFit], overrides: CalibrationOverrides, dump: DumpFormat | None
) -> RawLevels:
    """Return the levels, with black from the lowest gain. The challenge's is assumed only for its bit depth."""
    black, max_value = overrides.black, max(measurement.max_value for measurement in chain(*gains.values()))
    if black is None and fits:
        black = round(fits[min(fits)].level.reference, 2)
    if black is None:
        if _infer_max_value(max(max_value, overrides.white or FUSION.white), dump) != FUSION.white:
            raise RgbwError(f"holds no dark frames, so the black level is unknown; {CAPTURE_DARKS}, or give `black`")
        black = FUSION.black
        log.info("There are no dark frames, so black is taken to be %g.", black)
    white = overrides.white or _detect_white_level(gains, max_value, black, dump)
    if white <= black:
        raise RgbwError(f"white, at {white}, is not above black, at {black:g}; {CAPTURE_DARKS}, and light ones")
    return RawLevels(black, white)


def _detect_white_level(gains: Gains, max_value: int, black: float, dump: DumpFormat | None) -> int:
    """Return the clip level. It is never below a captured value, since frames that exceed it are rejected."""
    if any(statistics.ceiling == max_value for measured in gains.values() for statistics in measured):
        return max_value
    if saturation := max(_detect_saturation_level(measured) or 0 for measured in gains.values()):
        white = _infer_max_value(max_value, dump)
        log.info("Pixels saturate near %.0f, but some lie above that, so white is %d.", saturation, white)
    else:
        white = _infer_max_value(max(max_value, black / _MAX_BLACK_FRACTION), dump)
        log.info("No capture is saturated, so white is taken to be %d; if it is not, give `white`.", white)
    return white


def _fit_gain(
    measured: Sequence[SeriesStatistics], dark: DarkFrames | None, levels: RawLevels, is_assumed: bool
) -> PhotonTransferFit:
    """Return the fit at one gain. The signal is relative to that gain's dark frames, if it has any."""
    gain, black = measured[0].series.gain, dark.black if dark else levels.black
    offset = abs(max(black, 0) - levels.black) / levels.span
    if offset > _MAX_OFFSET:
        raise RgbwError(_describe_black_mismatch(black, levels))
    if offset > _NOTABLE_OFFSET:
        log.info("At %g dB the dark frames lie at %.1f, but black is %g.", gain, black, levels.black)
    transfer = fit_photon_transfer(measured, dark, black, _detect_saturation_level(measured) or levels.white)
    if not dark:
        _check_shadows(transfer, levels, is_assumed)
    if transfer.error > _NOTABLE_ERROR:
        log.info("At %g dB the fit is uncertain by %.0f%%; capture more, and dark frames.", gain, 100 * transfer.error)
    return transfer


def _check_shadows(transfer: PhotonTransferFit, levels: RawLevels, is_assumed: bool) -> None:
    """Raise if the scene lies below the black level, or far above one that `is_assumed`."""
    signal, samples = transfer.signal[transfer.used], transfer.samples[transfer.used]
    shadows = signal <= max(signal.min(), 0)
    darkest = float(np.average(signal[shadows], weights=samples[shadows]))
    if darkest < -((transfer.model.read + 1) ** 0.5) or (is_assumed and darkest > _MAX_SHADOW_SIGNAL * levels.span):
        raise RgbwError(
            f"the minimum mean signal ({levels.black + darkest:.0f} DN) is inconsistent with black level "
            f"{levels.black:g} DN; {CAPTURE_DARKS}, or give `black`"
        )


def _check_cfa_pattern(series: CaptureSeries, is_declared: bool) -> None:
    """Check the CFA pattern. Noise does not depend on it, so a mismatch is only logged unless `is_declared`."""
    try:
        with prefix_errors(series.files[0]):
            check_cfa([next(series.read_frames())], series.sensor)
    except RgbwError as error:
        if is_declared:
            raise
        log.info("%s or `cell`. The cell in sensor.toml needs correcting.", error)


def _check_no_embedded_rows(series_list: Sequence[CaptureSeries]) -> None:
    """Raise if the same top or bottom rows have no noise at every light level, as saturated rows would at only some."""
    repeated = [series for series in series_list if len(series.files) > 1]
    if len(repeated) < 2:
        return
    edge_counts = []
    for series in repeated:
        first, second = islice(series.read_frames(), 2)
        (height, width), noisy_rows = first.shape, np.flatnonzero((first == second).mean(1) < _MIN_EQUAL_FRACTION)
        edge_counts.append((noisy_rows[0], height - 1 - noisy_rows[-1]) if len(noisy_rows) else (height, height))
        top, bottom = np.min(edge_counts, axis=0)
        if top + bottom == 0:
            return
    if top + bottom <= _MAX_EMBEDDED_FRACTION * height:
        dump = repeated[0].sensor.dump
        x, y = dump.active_area[:2] if dump and dump.active_area else (0, 0)
        raise RgbwError(
            f"the first {top} and the last {bottom} rows are equal in successive captures, so they hold embedded data "
            f"or padding; give `active_area={x},{y + top},{width},{height - top - bottom}`"
        )


def _detect_saturation_level(measured: Sequence[SeriesStatistics]) -> float | None:
    """Return the lowest raw value at which the captures of one gain clip or lose their noise, if any."""
    level, variance, samples = MeanVarianceSamples.concatenate([statistics.points for statistics in measured])
    order = np.argsort(level)
    order = order[samples[order] >= _MIN_SAMPLE_COUNT]
    saturated = order[variance[order] < _MIN_VARIANCE_RATIO * np.maximum.accumulate(variance[order])]
    min_ceiling = level[order].max(initial=0) - 1
    ceilings = [series.ceiling for series in measured if series.ceiling and series.ceiling >= min_ceiling]
    return min([*level[saturated[:1]].tolist(), *ceilings], default=None)


def _infer_max_value(max_value: float, dump: DumpFormat | None) -> int:
    """Return the maximum of the packing of `dump`, or else of the lowest common bit depth that holds `max_value`."""
    if dump and dump.packing != "u16":
        return (1 << PACKINGS[dump.packing].bits) - 1
    return next((limit for limit in _COMMON_MAX_VALUES if limit >= max_value), _COMMON_MAX_VALUES[-1])
