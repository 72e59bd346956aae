"""Detect defective pixels from a single frame.

The *residual* of a pixel is its difference from the median of its same-color neighbors. A defect has an isolated one.
A light source, however small, also causes a residual in adjacent pixels or in the other frame of a pair.
"""

from typing import NamedTuple

import cv2
import numpy as np

from rgbwfuse.arrays import Array
from rgbwfuse.estimation.neighbors import NEIGHBOR_COUNT, find_same_color_neighbors, get_plane_colors, get_signal_planes
from rgbwfuse.sensor.frame import Frame
from rgbwfuse.sensor.layout import compute_mirror_indices
from rgbwfuse.sensor.noise import PIXELS_PER_BIN, NoiseModel

# In noise standard deviations: a defect's residual, its distance from the hot or dead value, and an adjacent residual.
_MIN_SIGMAS, _TOLERANCE_SIGMAS, _NEIGHBOR_SIGMAS = 4.5, 3, 2.5
_MIN_RESIDUAL = 0.02  # of the signal range; a smaller residual is more often texture
# (min_texture_ratio, max_neighbor_fraction) of the residual for each defect type. Values that match a hot (white
# level) or dead (0) pixel use lower thresholds than other outliers.
_HOT, _DEAD, _OUTLIER = (2, 0.2), (4, 0.2), (10, 0.05)
_SATURATION_MARGIN = 2  # noise standard deviations below white, from which a neighborhood counts as saturated
_BAND_ROWS = 192  # a multiple of every CFA period
_ADJACENT = np.array([(row, column) for row in (-1, 0, 1) for column in (-1, 0, 1) if row or column])
_CROSS = np.array([(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)])  # binned pixels whose sensor pixels touch this one's


class _LocalResidual(NamedTuple):
    """Each pixel's `residual` from the `median` of its neighbors, and their second largest absolute residual."""

    residual: Array
    median: Array
    texture: Array


def _compute_local_residual(plane: Array, colors: Array, rows: Array, columns: Array) -> _LocalResidual:
    neighbors = plane[find_same_color_neighbors(colors, plane.shape, rows, columns)].astype(np.float32)
    median = np.sort(neighbors)[..., NEIGHBOR_COUNT // 2 - 1 : NEIGHBOR_COUNT // 2 + 1].mean(-1)
    texture = np.sort(np.abs(neighbors - median[..., None]))[..., -2]
    return _LocalResidual(plane[rows, columns] - median, median, texture)


class _DefectDetector:
    def __init__(self, frame: Frame, noise: NoiseModel) -> None:
        self.frame, self.noise, self.colors = frame, noise + frame.sensor.frame_grain, get_plane_colors(frame)
        self.planes = get_signal_planes(frame)

    def compute_std(self, median: Array) -> Array:
        return np.sqrt(self.noise.variance(median.astype(np.float32) - self.frame.levels.black))

    def compute_threshold(self, median: Array) -> Array:
        return np.maximum(_MIN_SIGMAS * self.compute_std(median), _MIN_RESIDUAL * self.frame.levels.span)

    def find_peaks(self, plane: Array, period: int, top: int) -> Array:
        """Return the (N, 2) pixels of a band whose residual exceeds the noise and those of adjacent pixels."""
        start = max(top - 2 * period, 0)
        band = plane[start : top + _BAND_ROWS + 2 * period]
        medians = np.empty_like(band)
        for row, column in np.ndindex(period, period):
            medians[row::period, column::period] = cv2.medianBlur(band[row::period, column::period], 3)
        residual, dark_threshold = cv2.absdiff(band, medians), int(self.compute_threshold(np.zeros(())))
        is_local_maximum = residual == cv2.dilate(residual, np.ones((3, 3), np.uint8))
        indices = np.flatnonzero(is_local_maximum & (residual > dark_threshold))
        indices = indices[residual.flat[indices] > self.compute_threshold(medians.flat[indices])]
        rows, columns = np.divmod(indices, band.shape[1])
        return np.stack([rows + start, columns], 1)[(rows + start) // _BAND_ROWS == top // _BAND_ROWS]

    def find_confirmed(self, index: int, pixels: Array, residual: Array, min_fraction: Array) -> Array:
        """Return the (N,) mask of `pixels` of the plane `index` whose `residual` a nearby pixel shows too.

        That pixel's residual must exceed its noise and `min_fraction` of `residual`.
        """
        sources = [(index, _ADJACENT), *([(1 - index, _CROSS)] if len(self.planes) == 2 else [])]
        is_confirmed, min_residual = np.zeros(len(pixels), bool), (min_fraction * np.abs(residual))[:, None]
        for source_index, steps in sources:
            plane, targets = self.planes[source_index], pixels[:, None] + steps
            positions = (compute_mirror_indices(targets[..., axis], plane.shape[axis], 1) for axis in (0, 1))
            nearby = _compute_local_residual(plane, self.colors[source_index], *positions)
            threshold = np.maximum(min_residual, _NEIGHBOR_SIGMAS * self.compute_std(nearby.median))
            is_confirmed |= (nearby.residual * np.sign(residual)[:, None] > threshold).any(1)
        return is_confirmed

    def detect_in_band(self, index: int, top: int) -> Array:
        """Return the (N, 2) defective pixels of the plane `index` in the band that starts at row `top`."""
        if index >= len(self.planes):
            return np.zeros((0, 2), int)
        plane, colors = self.planes[index], self.colors[index]
        pixels = self.find_peaks(plane, len(colors), top)
        residual, median, texture = _compute_local_residual(plane, colors, *pixels.T)
        # A binned value is the mean of a defective pixel and a valid one, which has its noise and texture.
        bin_size = PIXELS_PER_BIN if self.frame.sensor.binned else 1
        expected = ((residual > 0) * self.frame.levels.white - median) / bin_size
        tolerance = (_TOLERANCE_SIGMAS * self.compute_std(median) + texture / 2) * (bin_size - 1)
        is_hot_or_dead = np.abs(residual - expected) <= tolerance
        texture_ratio, fraction = np.array([_HOT, _DEAD, _OUTLIER])[np.where(is_hot_or_dead, residual < 0, 2)].T
        is_isolated = np.abs(residual) > np.maximum(self.compute_threshold(median) + texture, texture_ratio * texture)
        # Clipping hides the texture that would explain a residual, and the adjacent residuals that would confirm it.
        is_isolated &= median + _SATURATION_MARGIN * self.compute_std(median) < self.frame.levels.white
        pixels = pixels[is_isolated]
        return pixels[~self.find_confirmed(index, pixels, residual[is_isolated], fraction[is_isolated])]


def detect_defective_pixels(frame: Frame, noise: NoiseModel) -> list[Array]:
    """Return the (N, 2) rows and columns of the defective pixels in each plane. `noise` excludes the grain."""
    detector, shape = _DefectDetector(frame, noise), frame.planes[0].shape
    if min(shape) < 3 * frame.sensor.grid.period:  # no pixel has neighbors on all sides
        return [np.zeros((0, 2), int) for _ in frame.planes]
    tops = range(0, shape[0], _BAND_ROWS)
    return [np.concatenate([detector.detect_in_band(index, top) for top in tops]) for index in range(len(frame.planes))]
