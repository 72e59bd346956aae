"""Identify the dark frames of a sweep, and measure their black level and row noise."""

import re
from collections.abc import Sequence
from functools import cache
from itertools import pairwise, product
from statistics import median
from typing import NamedTuple

import numpy as np

from rgbwfuse.arrays import Array
from rgbwfuse.calibration.pair import estimate_robust_std
from rgbwfuse.calibration.series import CaptureSeries, MeanVarianceSamples, SeriesStatistics
from rgbwfuse.errors import RgbwError
from rgbwfuse.estimation.clipped_gaussian import estimate_unclipped_moments
from rgbwfuse.progress import log

_DARK_NAME = re.compile(
    r"dark(?!er|est)|^d_|(?<![a-z])(black|bias|(lens)?cap(ped)?|closed|off|no.?light)(?![a-z])", re.IGNORECASE
)
_SURFACE_NAME = re.compile(r"gr[ae]y|patch|card|chart|target|skin|scene", re.IGNORECASE)  # as in dark_grey
_MAX_SHADING_SIGMAS = 2  # noise standard deviations by which a dark frame's level may vary
_MAX_SHADING_FRACTION = 0.005  # of the brightest level, allowed on top of that for sensors with very little noise
_MIN_STANDARD_ERRORS = 3
MIN_UNCLIPPED_FRACTION = 0.2  # of the pixels; fewer do not determine the clipped part of the distribution
_MAX_ROWS = 1024  # from the center of the frame; more would not lower the standard errors enough to matter
_OUTLIER_SIGMAS = 6  # a pixel further from its site's median is defective


class SiteStatistics(NamedTuple):
    """(period, period) arrays, corrected for clipping at the lowest raw value and without defective pixels."""

    mean: Array  # in DN
    variance: Array  # over time, in DN squared
    mean_error: Array  # the standard error of `mean`, including row noise and fixed patterns
    unclipped_fraction: Array  # of the pixels, above the clip level


class DarkFrames(NamedTuple):
    """One gain's dark series, their mean raw value before any clipping, and the statistics of each by CFA site."""

    series_list: list[SeriesStatistics]
    black: float
    sites: list[SiteStatistics]


def find_dark_frames(measured: Sequence[SeriesStatistics]) -> DarkFrames | None:
    """Return the darkest series of one gain, if they are uniform and their names or statistics show no light.

    Pixels alone cannot distinguish dim uniform light from a higher black level.
    """

    @cache
    def get_sites(index: int) -> SiteStatistics:
        return _measure_sites(measured[index].series, measured[index].shape[0], estimate_clip_level(measured))

    candidates = [index for index, measurement in enumerate(measured) if _is_darkest(measurement, measured)]
    named = [index for index in candidates if _is_named_dark(measured[index])]
    if all(map(_is_named_dark, measured)):
        named = []
    indices = [index for index in named if _is_unlit(measured[index], get_sites(index), measured)]
    for index in sorted(set(named) - set(indices)):
        log.info("%s shows light, so it is not used as dark frames.", measured[index].series)
    if not indices:
        unnamed = (index for index in candidates if _is_implicitly_dark(measured[index], measured))
        indices = [index for index in unnamed if _is_unlit(measured[index], get_sites(index), measured)]
        for directory in dict.fromkeys(str(measured[index].series) for index in indices):
            log.info("%s is taken to hold dark frames.", directory)
    if not indices:
        return None
    darks = [measured[index] for index in indices]
    merged, row_variance = _merge_samples(darks), max(darks[0].row_variance, 0)
    total = merged._replace(variance=merged.variance + row_variance)
    unclipped, fraction = total.correct_clipping(estimate_clip_level(measured))
    if fraction[0] < MIN_UNCLIPPED_FRACTION or not merged.variance[0]:
        raise RgbwError(
            f"the dark frames in {darks[0].series} are clipped, and show no noise; "
            "raise the sensor's black level and capture them again"
        )
    return DarkFrames(darks, float(unclipped.level[0]), list(map(get_sites, indices)))


def _merge_samples(measured: Sequence[SeriesStatistics]) -> MeanVarianceSamples:
    return MeanVarianceSamples.concatenate([measurement.points for measurement in measured]).merge_samples()


def estimate_clip_level(measured: Sequence[SeriesStatistics]) -> int:
    """Return the raw value at which the sensor clips from below."""
    return min(measured, key=lambda measurement: measurement.level).floor


def _is_named_dark(measurement: SeriesStatistics) -> bool:
    return any(_DARK_NAME.search(part) and not _SURFACE_NAME.search(part) for part in measurement.series.files[0].parts)


def _select_same_plane(measurement: SeriesStatistics, measured: Sequence[SeriesStatistics]) -> list[SeriesStatistics]:
    return [other for other in measured if other.series.plane == measurement.series.plane]


def _is_darkest(measurement: SeriesStatistics, measured: Sequence[SeriesStatistics]) -> bool:
    """Each plane is compared alone, because the white frames may have another black level than the Bayer frames."""
    darkest = min(_select_same_plane(measurement, measured), key=lambda other: other.level)
    return measurement.level <= darkest.level + darkest.noise_std


def _is_unlit(measurement: SeriesStatistics, sites: SiteStatistics, measured: Sequence[SeriesStatistics]) -> bool:
    """Return whether the series is uniform, and any difference between its channels is an offset rather than light."""
    max_level = max(other.level for other in measured)
    max_contrast = _MAX_SHADING_SIGMAS * measurement.noise_std + _MAX_SHADING_FRACTION * max_level
    if measurement.contrast**2 - sites.mean.var() > max_contrast**2:
        return False
    return not (measurement.has_cfa and _has_shot_noise(sites, measured))


def _has_shot_noise(sites: SiteStatistics, measured: Sequence[SeriesStatistics]) -> bool:
    """Return whether the variance of the sites rises with their mean as in the brighter series of `measured`."""
    level, variance, _ = MeanVarianceSamples.concatenate([measurement.points for measurement in measured])
    is_brighter = level > sites.mean.max() + sites.variance.max() ** 0.5
    if not is_brighter.any():
        return False
    shot = np.median((variance[is_brighter] - sites.variance.mean()) / (level[is_brighter] - sites.mean.mean()))
    (slope, _), covariance = np.polyfit(sites.mean.ravel(), sites.variance.ravel(), 1, cov=True)
    return bool(slope > max(shot / 2, _MIN_STANDARD_ERRORS * covariance[0, 0] ** 0.5))


def _is_implicitly_dark(measurement: SeriesStatistics, measured: Sequence[SeriesStatistics]) -> bool:
    """Return whether a series looks dark: it lacks the CFA pattern of brighter ones, or has more captures."""
    brighter = [other for other in _select_same_plane(measurement, measured) if other.level > measurement.level]
    if not brighter or measurement.has_cfa:
        return False
    has_more_files = len(measurement.series.files) > median(len(other.series.files) for other in brighter)
    return has_more_files or any(other.has_cfa for other in brighter)


def estimate_row_variance(sources: Sequence[SeriesStatistics], floor: int) -> float:
    """Return the variance of the row noise in `sources`, or 0 if it is not significant."""
    weights = np.array([measurement.row_error**-2 for measurement in sources])
    variance = float(np.average([measurement.row_variance for measurement in sources], weights=weights))
    if variance < _MIN_STANDARD_ERRORS * weights.sum() ** -0.5:
        return 0.0
    _, fraction = _merge_samples(sources).correct_clipping(floor)
    return variance / float(fraction[0]) ** 2  # clipped pixels do not follow their row


def _measure_sites(series: CaptureSeries, height: int, clip_level: int) -> SiteStatistics:
    """Measure `series`, whose frames have `height` rows and are clipped from below at `clip_level`."""
    period, frame_count = series.period, len(series.files)
    top = max(height - _MAX_ROWS, 0) // (2 * period) * period
    windows = (frame[top : top + _MAX_ROWS].astype(np.float32) for frame in series.read_frames())
    for index, (previous, window) in enumerate(pairwise(windows)):
        if index == 0:
            total, squared_differences = previous.copy(), np.zeros_like(previous)
        total += window
        squared_differences += (window - previous) ** 2
    means, variances = total / frame_count, squared_differences / (2 * (frame_count - 1))
    sites = (np.s_[row::period, column::period] for row, column in product(range(period), repeat=2))
    mean, variance, mean_error = np.transpose([_summarize_site(means[site], variances[site]) for site in sites])
    mean, variance, unclipped_fraction = estimate_unclipped_moments(mean, variance, clip_level)
    columns = mean, variance, mean_error / unclipped_fraction, unclipped_fraction
    return SiteStatistics(*(values.reshape(period, period) for values in columns))


def _summarize_site(means: Array, variances: Array) -> tuple[float, float, float]:
    """Return the mean, temporal variance and standard error of one site, from the statistics of its pixels."""
    median = float(np.median(means))
    sigma = estimate_robust_std(means - median) + float(np.quantile(variances, 0.9)) ** 0.5 + 1
    is_valid = abs(means - median) <= _OUTLIER_SIGMAS * sigma
    mean = float(means[is_valid].mean(dtype=float))
    residuals = np.where(is_valid, means - mean, 0)
    squared_error = sum(residuals.mean(axis).var() / residuals.shape[1 - axis] for axis in (0, 1))
    return mean, float(variances[is_valid].mean(dtype=float)), float(squared_error) ** 0.5
