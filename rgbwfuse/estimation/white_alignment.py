"""Detect and undo a misalignment of the white frame by one pixel, as from a wrong crop of one of the two frames."""

import numpy as np

from rgbwfuse.arrays import Array, ArrayOrTensor, as_array, copy_to_device_of
from rgbwfuse.sensor.frame import Frame, RgbwFrame
from rgbwfuse.sensor.layout import pad_mosaic

_WINDOW_SIZE, _MAX_WINDOWS_PER_AXIS = 16, 8
_MIN_WINDOW_COUNT = 32
_SHIFTS = [(y, x) for y in (-1, 0, 1) for x in (-1, 0, 1)]
_MIN_STANDARD_ERRORS = 4  # by which a shift must raise the windows' mean correlation


def _count_windows(length: int) -> int:
    return min(length // _WINDOW_SIZE, _MAX_WINDOWS_PER_AXIS)


def _sample_gradients(plane: ArrayOrTensor) -> Array:
    """Return the (windows, 2, size, size) differences between pixels of one Bayer site, along each axis."""
    rows, columns = (
        np.linspace(0, length - _WINDOW_SIZE, _count_windows(length)).astype(int)[:, None] + np.arange(_WINDOW_SIZE)
        for length in plane.shape
    )
    indices = (copy_to_device_of(plane, index) for index in (rows[:, None, :, None], columns[None, :, None, :]))
    windows = as_array(plane[tuple(indices)]).astype(np.float32).reshape(-1, _WINDOW_SIZE, _WINDOW_SIZE)
    return np.stack([windows[:, 2:, 1:-1] - windows[:, :-2, 1:-1], windows[:, 1:-1, 2:] - windows[:, 1:-1, :-2]], 1)


def _compute_correlations(bayer: Array, white: Array) -> Array:
    """Return (shifts, windows): the correlation of the Bayer gradients with those of white at each of `_SHIFTS`."""
    size = bayer.shape[-1] - 2
    inner = bayer[..., 1:-1, 1:-1].reshape(len(bayer), -1)
    shifted = np.stack([white[..., 1 + y :, 1 + x :][..., :size, :size] for y, x in _SHIFTS])
    shifted = shifted.reshape(len(_SHIFTS), *inner.shape)
    return np.vecdot(inner, shifted) / np.sqrt((np.vecdot(inner, inner) + 1) * (np.vecdot(shifted, shifted) + 1))


def estimate_white_shift(frame: RgbwFrame) -> tuple[int, int]:
    """Return the rows and columns by which the white frame's content is displaced. Without clear evidence it is 0."""
    height, width = frame.bayer.shape
    if _count_windows(height) * _count_windows(width) < _MIN_WINDOW_COUNT:
        return 0, 0
    correlations = _compute_correlations(_sample_gradients(frame.bayer), _sample_gradients(frame.white))
    best = int(correlations.mean(1).argmax())
    gains = correlations[best] - correlations[_SHIFTS.index((0, 0))]
    standard_error = gains.std(ddof=1) / len(gains) ** 0.5
    return _SHIFTS[best] if gains.mean() > _MIN_STANDARD_ERRORS * standard_error else (0, 0)


def align_white(frame: Frame) -> Frame:
    """Return `frame` with its white frame registered to Bayer, unless its sensor lists defects at fixed positions."""
    if not isinstance(frame, RgbwFrame) or frame.sensor.stuck:
        return frame
    row, column = estimate_white_shift(frame)
    if not (row or column):
        return frame
    height, width = frame.bayer.shape
    padded = pad_mosaic(frame.white, (1, 1), (1, 1), 1)
    return frame.replace_planes([frame.bayer, padded[1 + row :][:height, 1 + column :][:, :width]])
