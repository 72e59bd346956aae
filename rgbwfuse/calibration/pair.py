"""Measure temporal noise from two captures of one static scene.

Their difference has no fixed pattern. Flicker is a function of the level, or of the row and the level, and is fitted
and subtracted. Row noise is the remaining offset of each row.
"""

from typing import NamedTuple

import numpy as np

from rgbwfuse.arrays import Array, RawImage
from rgbwfuse.errors import RgbwError
from rgbwfuse.estimation.variance_fit import QUANTIZATION_VARIANCE
from rgbwfuse.sensor.levels import MAX_RAW_VALUE

_BINS_PER_ROOT = 4  # bins widen with the square root of the raw value, as shot noise does
BINS = int(MAX_RAW_VALUE**0.5 * _BINS_PER_ROOT) + 1
_MIN_BIN_COUNT = 64  # pixels, for a reliable mean
_MAD_TO_STD = 1.4826  # of the absolute values of a Gaussian
_OUTLIER_SIGMAS = 6  # from the neighbors: an edge or a defective pixel
_MAX_ROUGHNESS = 6  # typical difference between neighbors in fine texture, in sigmas; fixed patterns are weaker
_MAX_SQUARED_RATIO = 100  # times the 99th percentile of squared differences: a cosmic ray, not noise
_BANDING_PRIOR = 0.1  # the prior on the fraction by which light flickers from row to row
_MAX_FLICKER = 0.2  # of the light, in a row or a frame; beyond it the scene has changed
_MIN_CONTRAST = 2  # times the standard deviation between neighbors; a scene exceeds it, a flat field does not
_MAX_CORRELATION = 0.15  # of differences, with nearby ones or with the scene's gradient; noise has almost none
_SAMPLE_STEP = 7  # pixels, for quantiles; a prime visits every color
_MAX_LEVERAGE = 0.9  # a pixel that alone determines its row's fit has no information on noise
_SHADOW_QUANTILE = 0.05  # quantile of the levels
_LAG = 2  # pixels; a slow amplifier correlates the noise of adjacent ones


class FramePairStatistics(NamedTuple):
    """Sums over a pair's pixels."""

    bins: Array  # (3, BINS) pixel counts, and sums of level and of variance without row noise, by brightness
    row_offsets: Array  # each row's offset, with the variance of one frame's
    row_errors: Array  # the variance that pixel noise alone gives to those offsets
    values: RawImage  # the raw values of the pixels that were measured, in both frames


def measure_pair(first: RawImage, second: RawImage, period: int) -> FramePairStatistics:
    """Return the statistics of the same whole rows of two captures whose CFA repeats every `period` pixels."""
    level = np.add(first, second, dtype=np.float32) / 2
    difference = np.subtract(first, second, dtype=np.float32) * np.float32(0.5**0.5)
    flicker = _compute_mean_by_level(level, difference)
    difference -= flicker
    is_valid = difference**2 <= _MAX_SQUARED_RATIO * (np.quantile(difference.ravel()[::_SAMPLE_STEP] ** 2, 0.99) + 1)
    difference *= is_valid

    # Pixels are binned by their neighbors' level if possible. Their own level includes their noise, which would
    # attenuate the fitted slope.
    guide = compute_neighbor_mean(level, period)
    for edge in (slice(period), slice(-period, None)):  # where a single neighbor would be biased by a gradient
        guide[:, edge] = compute_neighbor_mean(level[:, edge].T, period).T
    expected = _compute_mean_by_level(guide, difference**2, is_monotonic=True) + np.float32(QUANTIZATION_VARIANCE)
    score = abs(level - guide) / np.sqrt(expected)
    local_std, roughness = estimate_robust_std(level - guide), max(estimate_robust_std(score), 1)
    if roughness > _MAX_ROUGHNESS:
        guide = level
        expected = _compute_mean_by_level(guide, difference**2, is_monotonic=True) + np.float32(QUANTIZATION_VARIANCE)
    else:
        is_valid &= score < _OUTLIER_SIGMAS * roughness

    weight = is_valid / expected
    rows = _fit_rows(guide, difference, weight)
    contrast = float(level[is_valid].std())
    if contrast > _MIN_CONTRAST * (local_std + 1):  # a flat field shows no motion
        _check_static(level, rows, weight, float(flicker.std()) / contrast, period)
    variance = rows.residual**2 / (1 - np.minimum(rows.leverage, _MAX_LEVERAGE))
    index = _get_bin_index(guide[is_valid])
    bins = np.stack([np.bincount(index, values, BINS) for values in (None, level[is_valid], variance[is_valid])])
    row_errors = rows.offset_errors * float((variance * weight).sum() / is_valid.sum())
    return FramePairStatistics(bins, rows.offsets, row_errors, np.concatenate([first[is_valid], second[is_valid]]))


def compute_neighbor_mean(frame: Array, period: int) -> Array:
    """Return the mean of the pixels one `period` to the left and right; at an edge, the one that exists."""
    total = np.concatenate([frame[:, period : 2 * period], frame[:, :-period]], 1)
    total[:, :-period] += frame[:, period:]
    total[:, -period:] *= 2
    return total / 2


def estimate_robust_std(values: Array) -> float:
    """Return the standard deviation of zero-mean `values`, estimated from their median magnitude."""
    return _MAD_TO_STD * float(np.median(abs(values.ravel()[::_SAMPLE_STEP])))


def _get_bin_index(level: Array) -> Array:
    return (np.sqrt(level) * _BINS_PER_ROOT).astype(np.intp)


def _compute_mean_by_level(level: Array, values: Array, is_monotonic: bool = False) -> Array:
    """Return the mean of `values` at each pixel's `level`. If `is_monotonic`, it does not fall at saturation."""
    index = _get_bin_index(level).ravel()
    count, levels, sums = (np.bincount(index, weights) for weights in (None, level.ravel(), values.ravel()))
    is_reliable = count >= _MIN_BIN_COUNT
    if not is_reliable.any():
        return np.full_like(values, values.mean())
    averages = sums[is_reliable] / count[is_reliable]
    averages = np.maximum.accumulate(averages) if is_monotonic else averages
    table = np.interp(np.arange(int(level.max()) + 1), levels[is_reliable] / count[is_reliable], averages)
    return table.astype(np.float32)[level.astype(np.intp)]


class _RowFit(NamedTuple):
    """A linear fit of each row's differences to the level. The offsets are its values in the shadows."""

    residual: Array
    leverage: Array
    slopes: Array
    offsets: Array
    offset_errors: Array


def _fit_rows(level: Array, difference: Array, weight: Array) -> _RowFit:
    """Return the weighted least squares fit. The slope models flicker under a rolling shutter."""

    def sum_rows(values: Array) -> Array:
        return (weight * values).sum(1, keepdims=True)

    total = weight.sum(1, keepdims=True) + 1e-9
    center, mean = sum_rows(level) / total, sum_rows(difference) / total
    centered = level - center
    spread = sum_rows(centered**2)
    damped = spread + _BANDING_PRIOR**-2
    slopes = sum_rows(centered * difference) / damped
    to_shadows = float(np.quantile(level.ravel()[::_SAMPLE_STEP], _SHADOW_QUANTILE)) - center
    return _RowFit(
        residual=difference - mean - slopes * centered,
        leverage=weight * (1 / total + centered**2 / damped),
        slopes=slopes.ravel(),
        offsets=(mean + slopes * to_shadows).ravel().astype(float),
        offset_errors=(1 / total + (to_shadows / damped) ** 2 * spread).ravel().astype(float),
    )


def _check_static(level: Array, rows: _RowFit, weight: Array, flicker: float, period: int) -> None:
    """Raise if the scene moved: the difference then follows the gradient or, for large motion, is smooth."""
    scale = np.sqrt(weight)
    scaled = rows.residual * scale
    gradients = ((np.roll(level, period, axis) - np.roll(level, -period, axis)) * scale for axis in (0, 1))
    references = [np.roll(scaled, _LAG, 1), *(values.clip(-_OUTLIER_SIGMAS, _OUTLIER_SIGMAS) for values in gradients)]
    norm = np.linalg.norm(scaled)
    correlation = max(abs(np.vdot(scaled, other)) / (norm * np.linalg.norm(other) + 1e-9) for other in references)
    if correlation > _MAX_CORRELATION or max(flicker, float(np.median(abs(rows.slopes)))) > _MAX_FLICKER:
        raise RgbwError("differ by far more than their noise; capture a static scene, one directory per light level")
