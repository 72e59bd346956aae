"""Separate noise from the texture that leaks into its measurement in a frame with no flat region.

The model is `variance = noise + slope * (other - noise)`, where `other` is a second measurement with the same noise
and more texture. Two such measurements each limit the leakage, and the smaller limit applies.
"""

from typing import NamedTuple

import numpy as np

from rgbwfuse.arrays import Array

_MAX_TEXTURE_SLOPE = 0.28  # about that of the sharpest photographs; blurred and periodic textures leak far less
_MAX_DETAIL_SLOPE = 0.6
_SLOPE_MARGIN = 1.4  # errors in the grouping of the blocks attenuate a measured slope
_STEP_REGULARIZER = 0.2  # times the fitted variance; a smaller step between the groups is mostly sampling error
_MAX_FLAT_RATIO = 1.3  # within the sampling error of the few blocks that a textured frame is fitted to
_TEXTURE_TAIL_RAMP = 3, 6  # of the median variance: from the estimate to its lower bound
_MIN_BLOCK_COUNT = 16


class Leakage(NamedTuple):
    """The effect of texture on the variance of the flattest blocks. Both values are 1 if those are flat."""

    noise_fraction: float = 1.0  # the estimated fraction of that variance that is noise
    uncertainty: float = 1.0  # the factor by which the remaining noise may still be overestimated


def _estimate_slope(variance: Array, detail: Array, texture: Array) -> float:
    """Return the Wald estimate of the slope of `variance` over `detail`.

    The blocks are grouped by `texture`, since the errors of `detail` would attenuate a regression on it.
    """
    order = np.argsort(texture)
    smooth, textured = order[: len(order) // 4], order[len(order) // 2 :]
    variance_step, detail_step = (
        float(np.median(values[textured]) - np.median(values[smooth])) for values in (variance, detail)
    )
    if variance_step <= 0 or detail_step <= 0:
        return 0.0
    return min(_SLOPE_MARGIN * variance_step / (detail_step + _STEP_REGULARIZER), _MAX_DETAIL_SLOPE)


def _compute_noise_fraction(ratio: float, slope: float) -> float:
    """Return noise / variance for `ratio` = other / variance."""
    return max(1 - slope * ratio, 0) / (1 - slope)


def estimate_leakage(variance: Array, detail: Array, texture: Array, is_flattest: Array) -> Leakage:
    """Estimate how much of the variance that was fitted to the blocks `is_flattest` is texture.

    Each block's measured noise `variance`, its power `detail` at the highest spatial frequencies and its power
    `texture` at low ones are (N,) arrays, divided by the fitted variance.
    """
    if len(variance) < _MIN_BLOCK_COUNT:
        return Leakage()
    texture_ratio = float(np.mean(texture[is_flattest]))
    detail_ratio = min(float(np.median(detail[is_flattest])), texture_ratio)
    if detail_ratio <= _MAX_FLAT_RATIO:
        return Leakage()
    noise_fraction = max(
        _compute_noise_fraction(texture_ratio, _MAX_TEXTURE_SLOPE),
        _compute_noise_fraction(detail_ratio, _estimate_slope(variance, detail, texture)),
    )
    # If the typical block has many times the variance of the flattest, those are merely the tail of the texture.
    tail_weight = float(np.interp(np.median(variance), _TEXTURE_TAIL_RAMP, (0, 1)))
    return Leakage(noise_fraction / detail_ratio**tail_weight, detail_ratio)
