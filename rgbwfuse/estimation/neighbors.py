"""The planes of a frame that carry a signal, and the nearest same-color neighbors in any CFA pattern."""

from functools import cache
from itertools import product
from math import hypot

import numpy as np

from rgbwfuse.arrays import Array, RawImage
from rgbwfuse.estimation.plateaus import is_constant
from rgbwfuse.sensor.frame import Frame, RgbwFrame
from rgbwfuse.sensor.layout import compute_mirror_indices

NEIGHBOR_COUNT = 8  # every color has at least this many within one period


def has_white_signal(frame: Frame) -> bool:
    """Return whether `frame` is a pair whose white frame varies. A constant one, at any level, counts as absent."""
    return isinstance(frame, RgbwFrame) and not is_constant(frame.white)


def get_signal_planes(frame: Frame) -> tuple[RawImage, ...]:
    """Return the planes of `frame` without a constant white frame."""
    return frame.planes if has_white_signal(frame) else frame.planes[:1]


def get_plane_colors(frame: Frame) -> list[Array]:
    """Return the channel indices of the CFA tile of each plane of `frame`."""
    return [frame.sensor.grid.cell.colours, np.zeros((1, 1), np.uint8)][: len(frame.planes)]


@cache
def _compute_neighbor_offsets(tile: tuple[tuple[int, ...], ...]) -> Array:
    """Return the (period, period, NEIGHBOR_COUNT, 2) row and column offsets from each site to its neighbors."""
    colors, period = np.array(tile), len(tile)
    offsets = np.array(sorted(product(range(-period, period + 1), repeat=2), key=lambda offset: hypot(*offset))[1:])
    nearest = np.empty((period, period, NEIGHBOR_COUNT, 2), int)
    for site, color in np.ndenumerate(colors):
        nearest[site] = offsets[colors[tuple(((site + offsets) % period).T)] == color][:NEIGHBOR_COUNT]
    return nearest


def find_same_color_neighbors(
    colors: Array, shape: tuple[int, ...], rows: Array, columns: Array
) -> tuple[Array, Array]:
    """Return the rows and columns of each pixel's same-color neighbors along a new last axis, the nearest first.

    Beyond the edge of a plane of `shape` they are mirrored.
    """
    period = len(colors)
    offsets = _compute_neighbor_offsets(tuple(map(tuple, colors.tolist())))[rows % period, columns % period]
    return (
        compute_mirror_indices(rows[..., None] + offsets[..., 0], shape[0], period),
        compute_mirror_indices(columns[..., None] + offsets[..., 1], shape[1], period),
    )
