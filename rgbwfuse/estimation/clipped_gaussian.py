"""Gaussian noise that is clipped from below, as where a camera subtracts black: its mean rises, its variance falls."""

import math

import numpy as np

from rgbwfuse.arrays import Array
from rgbwfuse.sensor.levels import RawLevels

CLIPPING_RANGE = 3  # standard deviations above the floor, from which clipping shifts a mean by under 0.001 of one


def compute_clipped_moments(heights: Array) -> tuple[Array, Array, Array]:
    """Return the unclipped fraction, mean and variance of unit Gaussians with means `heights`, clipped at zero."""
    fractions = (1 + np.vectorize(math.erf, [float])(heights / math.sqrt(2))) / 2
    density = np.exp(-(heights**2) / 2) / math.sqrt(2 * math.pi)
    means = heights * fractions + density
    return fractions, means, (heights**2 + 1) * fractions + heights * density - means**2


# The signal is never negative, so the negative heights only allow for the error of a measured mean.
_HEIGHTS = np.linspace(-1, 4, 101)
_, _MEANS, _VARIANCES = compute_clipped_moments(_HEIGHTS)


def estimate_clip_signal(min_value: float, levels: RawLevels) -> float:
    """Return the signal, zero or less, at which a frame with the minimum `min_value` may have been clipped.

    If nothing was clipped, `min_value` lies so far in the tail of the noise that a floor there has no effect.
    """
    return (min_value if min_value <= levels.black else 0) - levels.black


def correct_clipping_bias(mean: Array, std: Array, floor: float) -> tuple[Array, Array]:
    """Return the mean of noise with a known `std` before clipping at `floor`, and the retained fraction of variance."""
    score = (mean - floor) / std
    return mean - std * np.interp(score, _MEANS, _MEANS - _HEIGHTS, right=0), np.interp(score, _MEANS, _VARIANCES)


def estimate_unclipped_moments(mean: Array, variance: Array, floor: float) -> tuple[Array, Array, Array]:
    """Return the mean and variance before clipping at `floor` from those after it, and the unclipped fraction."""
    heights = np.linspace(-2, 6, 401)
    fractions, means, variances = compute_clipped_moments(heights)
    score, scores = (mean - floor) / np.sqrt(variance + 1e-9), means / np.sqrt(variances)
    retained, bias, fraction = (np.interp(score, scores, table) for table in (variances, means - heights, fractions))
    return mean - bias * np.sqrt(variance / retained), variance / retained, fraction
