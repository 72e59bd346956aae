"""Detect the clip level of highlights, which in many cameras is below the white level that their files declare."""

import numpy as np

from rgbwfuse.arrays import Array
from rgbwfuse.sensor.color import ColorProfile

_MIN_CLIP_LEVEL = 0.5  # cameras fall short by a fifth or so; a plateau far below that is part of the scene
_PLATEAU_WIDTH = 0.005  # of the range: read noise and black subtraction spread the clipped value by this much
_MIN_TILE_COUNT, _MIN_TILE_FRACTION = 16, 1e-4  # fewer tiles than either may be hot pixels
_MAX_TILE_FRACTION = 0.9  # a frame that is one plateau is a flat field
_MIN_PEAK_RATIO = 4  # the histogram of a clipped frame peaks at its maximum; that of a scene decays


def detect_highlight_clip_level(mosaic: Array, cell: Array, profile: ColorProfile) -> float:
    """Return the level of clipped highlights that would render pink, or 1 if there are none.

    Those are a plateau at the maximum of green, in which white-balanced red and blue both exceed green. `mosaic` is
    (H, W) in whole CFA tiles, 0 at black and 1 at the stated white. `cell` is the square tile, with R, G, B as 0, 1, 2.
    """
    period = len(cell)
    sites = (np.argwhere(cell == channel)[0] for channel in range(3))
    red, green, blue = (mosaic[row::period, column::period] for row, column in sites)
    min_count = max(_MIN_TILE_COUNT, round(green.size * _MIN_TILE_FRACTION))
    if green.size < min_count:
        return 1.0
    peak = np.partition(green, -min_count, axis=None)[-min_count]
    if not _MIN_CLIP_LEVEL <= peak < 1:
        return 1.0
    plateau = green >= peak - _PLATEAU_WIDTH
    below_count = np.count_nonzero(green >= peak - 2 * _PLATEAU_WIDTH) - plateau.sum()
    if not _MIN_PEAK_RATIO * below_count < plateau.sum() < _MAX_TILE_FRACTION * green.size:
        return 1.0
    is_pink = np.minimum(red[plateau] * profile.r_gain, blue[plateau] * profile.b_gain) > peak + 2 * _PLATEAU_WIDTH
    return float(green[plateau].min()) if is_pink.sum() >= min_count else 1.0
