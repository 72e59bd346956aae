"""Detect constant values in raw planes: a clipping level below the white level, and a plane with no signal."""

import math
from collections.abc import Sequence

import numpy as np

from rgbwfuse.arrays import Array, ArrayOrTensor, as_array

_SAMPLE_ROW_COUNT = 24  # per plane; whole rows are faster to read than scattered pixels
_MIN_SAMPLE_COUNT = 16_384  # per plane, so that a small frame is read whole
_MIN_CLIPPED_COUNT = 8  # samples at the maximum; fewer may be hot pixels
_MIN_HISTOGRAM_PEAK_RATIO = 4  # samples at the maximum over samples at the next lower value
_MIN_CLIP_FRACTION = 0.25  # of the signal range; dark frames have so few distinct values that their maximum is frequent
_PLATEAU_WIDTH = 0.01  # of the signal range: fixed-pattern and read noise spread saturated values by up to this
_PLATEAU_QUANTILE = 0.995  # of the samples, taken as the top of a plateau; hot pixels may lie above it
_MAX_PLATEAU_FRACTION = 0.9  # of the samples; a plane that is one plateau is a flat field
_WHITE_LEVEL_MARGIN = 0.002  # of the signal range: saturated values may be this far below the stated white level


def _sample_rows(plane: ArrayOrTensor, row_count: int) -> ArrayOrTensor:
    """Return a view of about `row_count` rows of `plane`. The stride is odd, so it visits every row of a CFA tile."""
    return plane[:: len(plane) // row_count | 1]


def is_constant(plane: ArrayOrTensor) -> bool:
    """Return whether all pixels of `plane` are equal. The whole plane is read only if a sample of it is constant."""
    return all(pixels.min() == pixels.max() for pixels in (_sample_rows(plane, 2), plane))


def _detect_clip_level(samples: Array, black: float, white: int) -> int:
    """Return the raw value at which `samples` are clipped, or `white` if they are not clipped below it.

    The histogram of unclipped values decays toward its maximum. Clipping moves the whole tail into the last bin.
    """
    maximum = int(samples.max(initial=0))
    if not black + _MIN_CLIP_FRACTION * (white - black) <= maximum < white:
        return white
    is_clipped = samples == maximum
    clipped_count = np.count_nonzero(is_clipped)
    if not _MIN_CLIPPED_COUNT <= clipped_count < samples.size:
        return white
    next_value_count = np.count_nonzero(samples == samples[~is_clipped].max())
    return maximum if clipped_count > _MIN_HISTOGRAM_PEAK_RATIO * next_value_count else white


def detect_white_level(planes: Sequence[ArrayOrTensor], black: float, white: int) -> int:
    """Return the level at which `planes` are clipped and which none of their pixels exceeds, by default `white`.

    The whole planes are read only if a sample of them is clipped below `white`.
    """
    row_count = max(_SAMPLE_ROW_COUNT, _MIN_SAMPLE_COUNT // planes[0].shape[1])
    samples = np.concatenate([as_array(_sample_rows(plane, row_count)) for plane in planes])
    clip_level = _detect_clip_level(samples, black, white)
    return clip_level if clip_level < white and all(plane.max() <= clip_level for plane in planes) else white


def detect_saturation_threshold(samples: Array, black: float, white: int) -> int:
    """Return the lowest raw value that counts as saturated in `samples`. Their plateau may be noisy."""
    threshold, width = white - int(_WHITE_LEVEL_MARGIN * (white - black)), math.ceil(_PLATEAU_WIDTH * (white - black))
    rank = int(_PLATEAU_QUANTILE * samples.size)
    top = int(np.partition(samples, rank)[rank])
    if not black + _MIN_CLIP_FRACTION * (white - black) <= top < threshold:
        return threshold
    plateau_count = np.count_nonzero(samples > top - width)
    below_count = np.count_nonzero(samples > top - 2 * width) - plateau_count
    if _MIN_HISTOGRAM_PEAK_RATIO * below_count < plateau_count < _MAX_PLATEAU_FRACTION * samples.size:
        return top - width + 1
    return min(threshold, _detect_clip_level(samples, black, white))
