"""Select the crops in which the submissions differ most."""

from collections.abc import Iterable, Sequence

import cv2
import numpy as np

from rgbwfuse.arrays import Array, RawImage
from rgbwfuse.report.regions import Box
from rgbwfuse.sensor.levels import RawLevels

_CROP_COUNT = 2
_GAMMA_OFFSET = 0.03  # of the signal range; keeps noise near black from outweighing lost text and texture
_EXCLUDED = -1  # below any variance


def _compute_variance_map(frames: Iterable[RawImage], levels: RawLevels) -> Array:
    """Return the variance across `frames` of each 2x2 CFA tile's mean, after a gamma of 2."""
    total: Array = np.zeros(1, np.float32)
    square_total = total
    frame_count = 0
    for frame in frames:
        normalized = levels.to_unit(frame, clip=True)
        tile_means: Array = cv2.resize(normalized, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        tile_means += _GAMMA_OFFSET
        total = total + np.sqrt(tile_means)
        square_total = square_total + tile_means
        frame_count += 1
    return square_total / frame_count - (total / frame_count) ** 2


def _find_peaks(variance: Array, row_count: int, column_count: int) -> list[tuple[int, int]]:
    """Return the (row, column) of the largest values whose windows of `row_count` x `column_count` do not overlap."""
    remaining = variance.copy()
    peaks: list[tuple[int, int]] = []
    while len(peaks) < _CROP_COUNT and remaining.max() > _EXCLUDED:
        row, column = map(int, np.unravel_index(remaining.argmax(), remaining.shape))
        peaks.append((row, column))
        rows = slice(max(row - row_count + 1, 0), row + row_count)
        columns = slice(max(column - column_count + 1, 0), column + column_count)
        remaining[rows, columns] = _EXCLUDED
    return peaks


def select_crops(
    frames: Iterable[RawImage], levels: RawLevels, crop_size: int, previous_boxes: Sequence[Box] = ()
) -> tuple[list[Box], float]:
    """Return the boxes in which the Bayer `frames` differ most, largest variance first, and the first box's variance.

    A box is `crop_size` pixels square, unless the frame is smaller. If there are `previous_boxes`, the boxes keep
    their centers, so that links to them stay valid.
    """
    tile_variance = _compute_variance_map(frames, levels)
    row_count, column_count = (min(crop_size // 2, length) for length in tile_variance.shape)
    last_row = tile_variance.shape[0] - row_count
    last_column = tile_variance.shape[1] - column_count
    variance: Array = cv2.blur(tile_variance, (column_count, row_count), anchor=(0, 0))
    variance = variance[: last_row + 1, : last_column + 1]

    def find_corner(box: Box) -> tuple[int, int]:
        row = (box.y + box.height // 2 - row_count) // 2
        column = (box.x + box.width // 2 - column_count) // 2
        return min(max(row, 0), last_row), min(max(column, 0), last_column)

    corners = list(map(find_corner, previous_boxes)) or _find_peaks(variance, row_count, column_count)
    corners.sort(key=lambda corner: -variance[corner])
    boxes = [Box(2 * column, 2 * row, 2 * column_count, 2 * row_count) for row, column in corners]
    return boxes, float(variance[corners[0]])
