"""Detect row noise, and estimate the offset of each row.

Both use the *residual* of a row: the mean difference between its pixels and those of the same color in the rows above
and below it. The sums over a row are computed on the frame's device, and only they are read back.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rgbwfuse.arrays import Array, ArrayOrTensor, as_array, copy_as_float32, get_namespace
from rgbwfuse.estimation.neighbors import get_plane_colors, get_signal_planes
from rgbwfuse.sensor.cfa import WHITE
from rgbwfuse.sensor.frame import Frame
from rgbwfuse.sensor.layout import compute_mirror_indices
from rgbwfuse.sensor.levels import RawLevels
from rgbwfuse.sensor.noise import NoiseModel

_SEGMENT_COUNT = 8  # of a row; the scatter of their residuals measures the influence of the scene
_MAX_COLUMNS = 768  # more would cost time, and scene content would still limit the accuracy
_OUTLIER_SIGMAS = 3
_TAPS = (-0.5, 1.0, -0.5)  # the filter that gives a row's residual
_TAP_POWER = sum(tap**2 for tap in _TAPS)  # the factor by which they multiply a variance
_GRADIENT_PERIODS = 8  # the window that separates a gradient from an edge, whose step spans two periods
_EPSILON = 1e-9
_GREEN = 1
_SAMPLED_BANDS, _BAND_ROWS = 3, 48  # sampled from a large frame; the rows are a multiple of every CFA period
_ROW_FRACTIONS = np.geomspace(0.002, 1, 28)  # candidate row variances, as fractions of the read variance
_INDEX_TOLERANCE = 3  # candidates, or a factor of 2 in variance: the sampling error between residual types
_SCENE_ODDS, _SCENE_WIDTH = 0.2, 3  # prior odds that the scene causes a residual, and its scale in sigmas
_MIN_STRIPE_CORRELATION = 0.5  # correlation between distant rows
_MIN_LOG_RATIO = 10.0  # of the likelihoods with and without row noise


class _RowResiduals(NamedTuple):
    """Each inner row's residual to the rows `lag` away, and its inverse variance, which is 0 at scene edges.

    The rows of several bands are concatenated.
    """

    lag: int
    mean: Array
    precision: Array


def _sample_columns(bands: ArrayOrTensor) -> ArrayOrTensor:
    sample = bands[..., :: bands.shape[-1] // _MAX_COLUMNS | 1]  # an odd stride visits every color
    return copy_as_float32(sample[..., : sample.shape[-1] // _SEGMENT_COUNT * _SEGMENT_COUNT])


def _extract_guide(bands: ArrayOrTensor, colors: Array) -> ArrayOrTensor | None:
    """Return the white, or else green, pixels of `bands`, or None if some row of the CFA tile has none."""
    period, is_guide = len(colors), colors == (WHITE if WHITE in colors else _GREEN)
    if period == 1 or not is_guide.any(1).all():
        return None
    shape = *bands.shape[:2], bands.shape[2] // period, int(is_guide.sum(1).min())
    guide = get_namespace(bands).empty(shape, dtype=bands.dtype, device=bands.device)
    for row, is_guide_site in enumerate(is_guide):
        for index, column in enumerate(np.flatnonzero(is_guide_site)[: shape[3]].tolist()):
            guide[:, row::period, :, index] = bands[:, row::period, column : shape[2] * period : period]
    return guide.reshape(*shape[:2], -1)


def _sum_segments(bands: ArrayOrTensor, lag: int, noise: NoiseModel, levels: RawLevels) -> Array:
    """Return the (3, bands, rows, segments) sums of the weights, and of the weighted residuals and vertical steps."""
    sample, xp = _sample_columns(bands), get_namespace(bands)
    sample = sample.reshape(*sample.shape[:2], _SEGMENT_COUNT, -1)
    above, middle, below = sample[:, : -2 * lag], sample[:, lag:-lag], sample[:, 2 * lag :]
    # Operations are in place where possible, because allocating these arrays takes as long as computing them.
    variance = above + below
    residual = variance * -0.5
    residual += middle
    variance += middle
    xp.clip(variance, 3 * levels.black, None, out=variance)
    variance -= 3 * levels.black
    variance *= _TAP_POWER * noise.shot / 3
    variance += _TAP_POWER * noise.read
    is_inlier = (residual * residual < _OUTLIER_SIGMAS**2 * variance) & (middle < levels.white)
    weights = copy_as_float32(is_inlier)
    weights /= variance
    sums = [xp.einsum("brsi->brs", weights), *(xp.linalg.vecdot(weights, x) for x in (residual, below - above))]
    return as_array(xp.stack(sums)).astype(float)


def _compute_running_median(values: Array, radius: int) -> Array:
    """Return the median of each row of `values` in a sliding window, with reflection at the ends."""
    windows = np.arange(values.shape[1])[:, None] + np.arange(-radius, radius + 1)
    return np.sort(values[:, compute_mirror_indices(windows, values.shape[1], 1)])[..., radius]


def _compute_residuals(bands: ArrayOrTensor, lag: int, noise: NoiseModel, levels: RawLevels) -> _RowResiduals:
    """Return the row residuals of the (count, H, W) `bands`, with low weights for scene edges.

    An edge causes a large residual, one that varies along the row, or a step between the rows above and below.
    """
    precisions, sums, steps = _sum_segments(bands, lag, noise, levels)
    precisions += _EPSILON
    total = precisions.sum(2)
    mean, step = sums.sum(2) / total, steps.sum(2) / total
    step -= _compute_running_median(step, _GRADIENT_PERIODS * lag // 2)
    deviations = sums / precisions - mean[..., None]
    scatter = (precisions * deviations**2).sum(2) / (_SEGMENT_COUNT - 1)  # 1 for noise alone
    limit = _OUTLIER_SIGMAS**2 * (noise.row + 1 / (_TAP_POWER * total))  # of one row's squared offset
    is_inlier = (mean**2 < _TAP_POWER * limit) & (step**2 < 2 * limit)
    return _RowResiduals(lag, mean.ravel(), (is_inlier * total / np.maximum(scatter, 1)).ravel())


def _iterate_residuals(
    bands: ArrayOrTensor, colors: Array, noise: NoiseModel, levels: RawLevels
) -> Iterator[_RowResiduals]:
    """Yield the residuals to the rows one period away and then, if the CFA has a guide, to the adjacent rows."""
    period = len(colors)
    yield _compute_residuals(bands, period, noise, levels)
    if (guide := _extract_guide(bands, colors)) is not None:
        adjacent = _compute_residuals(guide, 1, noise, levels)
        for row in range(period):  # the sites of the guide may differ in sensitivity
            means = adjacent.mean.reshape(len(bands), -1)[:, row::period]
            means -= np.median(means, 1, keepdims=True)
        yield adjacent


def _is_too_small(frame: Frame) -> bool:
    period, (height, width) = frame.sensor.grid.period, frame.planes[0].shape
    return height < 3 * period or width < _SEGMENT_COUNT * period


def _compute_offsets(residuals: Sequence[_RowResiduals], height: int, row_variance: float) -> Array:
    """Return the MAP row offsets: solve the normal equations of the residuals with an independent Gaussian prior."""
    from scipy.linalg import solveh_banded

    bands, target = np.zeros((2 * max(part.lag for part in residuals) + 1, height)), np.zeros(height)
    bands[0] = 1 / row_variance
    for lag, residual, precision in residuals:
        for first, tap in enumerate(_TAPS):
            lines = slice(first * lag, first * lag + len(residual))
            target[lines] += tap * precision * residual
            for second in range(first, len(_TAPS)):
                bands[(second - first) * lag, lines] += tap * _TAPS[second] * precision
    return solveh_banded(bands, target, lower=True).astype(np.float32)


def _has_common_offsets(first: _RowResiduals, second: _RowResiduals, row_variance: float) -> bool:
    """Return whether common row offsets explain the residuals of two planes better than independent ones."""
    is_valid = (first.precision > 0) & (second.precision > 0)
    errors = 1 / first.precision[is_valid] + 1 / second.precision[is_valid]
    spreads = np.array([[0], [2 * _TAP_POWER * row_variance]])
    common, independent = _compute_log_likelihood((first.mean - second.mean)[is_valid], errors, spreads)
    return bool(common > independent)


def _compute_log_likelihood(values: Array, errors: Array, spread: Array) -> Array:
    """Return the log likelihood of `values` with variance `errors` plus `spread`, robust to scene outliers."""
    noise = np.exp(-(values**2) / (2 * (errors + spread))) / np.sqrt(2 * np.pi * (errors + spread))
    width = _SCENE_WIDTH * np.sqrt(errors)
    scene = width / (np.pi * (values**2 + width**2))  # Cauchy
    return np.log(noise + _SCENE_ODDS * scene).sum(-1)


def estimate_row_offsets(planes: Sequence[ArrayOrTensor], frame: Frame) -> list[Array]:
    """Return the most likely offset of each row of `planes`. The offsets have the variance `frame.noise.row`.

    If the two planes of a pair have the same offsets, they are estimated jointly.
    """
    assert frame.noise
    height, row_variance = len(planes[0]), frame.noise.row
    if _is_too_small(frame):
        return [np.zeros(height, np.float32) for _ in planes]
    noise = frame.noise + frame.sensor.frame_grain
    residuals = [
        list(_iterate_residuals(plane[None], plane_colors, noise, frame.levels))
        for plane, plane_colors in zip(planes, get_plane_colors(frame), strict=True)
    ]
    if len(planes) == 2 and _has_common_offsets(residuals[0][-1], residuals[1][-1], row_variance):
        return [_compute_offsets(residuals[0] + residuals[1], height, row_variance)] * 2
    return [_compute_offsets(plane_residuals, height, row_variance) for plane_residuals in residuals]


def _is_periodic(residual: Array, lag: int) -> bool:
    """Return whether `residual` is periodic, as for blinds. Under noise, those that share no row are independent."""
    correlation = np.correlate(residual, residual, "full")[len(residual) - 1 :]
    return bool((correlation[2 * lag + 1 : _BAND_ROWS // 2] > _MIN_STRIPE_CORRELATION * correlation[0]).any())


def _compute_log_ratios(residuals: _RowResiduals, variances: Array) -> Array:
    """Return the log likelihood ratio of each of the row `variances` against zero row variance."""
    lag, mean, precision = residuals
    if _is_periodic(mean * (precision > 0), lag):
        return np.full(len(variances), -np.inf)
    mean, errors = mean[precision > 0], 1 / precision[precision > 0]
    likelihood = _compute_log_likelihood(mean, errors, _TAP_POWER * np.r_[0, variances][:, None])
    return likelihood[1:] - likelihood[0]


def _sample_bands(plane: ArrayOrTensor) -> ArrayOrTensor:
    """Return (bands, rows, W): a few bands that are spread over `plane`, or all of a small one."""
    if len(plane) <= _SAMPLED_BANDS * _BAND_ROWS:
        return plane[None]
    indices = (np.arange(_SAMPLED_BANDS) + 0.5) / _SAMPLED_BANDS * (len(plane) // _BAND_ROWS)
    return get_namespace(plane).stack([plane[int(index) * _BAND_ROWS :][:_BAND_ROWS] for index in indices])


def estimate_row_noise(frame: Frame, noise: NoiseModel) -> NoiseModel:
    """Return `noise` with its `row` variance estimated from `frame`, to at most `read`. A large frame is only sampled.

    `noise` is in the frame's DN and excludes the grain. It is returned unchanged if it has a `row` variance already, or
    if the frame shows no significant row noise.
    """
    if noise.row or not noise.read or _is_too_small(frame):
        return noise
    max_noise, variances = replace(noise, row=noise.read) + frame.sensor.frame_grain, _ROW_FRACTIONS * noise.read
    # Scene content affects some residual types more than others, whereas row noise appears in all.
    log_ratios = []
    for plane, colors in zip(get_signal_planes(frame), get_plane_colors(frame), strict=False):
        for residuals in _iterate_residuals(_sample_bands(plane), colors, max_noise, frame.levels):
            log_ratios.append(_compute_log_ratios(residuals, variances))
            if log_ratios[-1].max() <= 0:  # this residual type shows no row noise
                return noise
    min_index = min(ratios.argmax() for ratios in log_ratios)
    total = np.sum(log_ratios, 0)[: min_index + _INDEX_TOLERANCE + 1]
    return replace(noise, row=float(variances[total.argmax()])) if total[min_index] > _MIN_LOG_RATIO else noise
