"""Detect the CFA pattern from pixel statistics, to reject frames that contradict their sensor.

Averaged over a frame, sites of one color have equal means and sites of different colors do not.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np

from rgbwfuse.arrays import Array, ArrayOrTensor, RawImage, as_array, ceil_div, copy_as_float32, get_namespace
from rgbwfuse.errors import RgbwError
from rgbwfuse.estimation.plateaus import is_constant
from rgbwfuse.sensor.cfa import Cell
from rgbwfuse.sensor.layout import crop_to_period
from rgbwfuse.sensor.pattern import DIHEDRAL_TRANSFORMS
from rgbwfuse.sensor.sensor import FUSION_LAYOUT, QUAD_LAYOUT, RGBW_LAYOUT, Sensor

_PERIOD = 4
_MAX_TILE_ROWS = 64  # spread over the frame; more would only cost time
_MAX_VARIANCE_PIXELS = 2**16  # of those rows, for the standard error
_MIN_STANDARD_ERRORS = 4
_MIN_ERROR_RATIO = 3  # by which one hypothesis must fit better than another
_MIN_CONTRAST = 0.01  # of the mean raw value: fixed-pattern noise and crosstalk stay below it
_MAX_CROSSTALK = 0.15  # the range of the site means of a white frame, relative to its mean
_MAX_PATTERN_ERROR = 0.06  # the RMS difference between sites of one color, relative to the mean signal
_MAX_GREEN_IMBALANCE = 0.05  # the difference between the two green sites, relative to the mean signal
_MIN_WHITE_GAIN = 1.05  # the signal of a white frame over that of its Bayer frame; it is typically 2
_OVERRIDE_HINT = " (`skip_cfa_check` disables this check)"


def _compute_band_mean(bands: ArrayOrTensor) -> Array:
    """Return the mean over the first axis. Integer sums are exact, and faster."""
    return as_array(bands.sum(0, dtype=get_namespace(bands).int32)).astype(np.float32) / len(bands)


@dataclass(frozen=True)
class _SiteMeans:
    """The mean raw value at each site of a 4x4 tile, and the smallest significant difference between them."""

    table: Array
    threshold: float

    @staticmethod
    def measure(raw: ArrayOrTensor) -> _SiteMeans:
        if min(raw.shape) < 2 * _PERIOD:
            return _SiteMeans(np.zeros((_PERIOD, _PERIOD)), np.inf)
        frame = crop_to_period(raw, _PERIOD)
        bands = frame.reshape(-1, _PERIOD, frame.shape[1])
        stride = ceil_div(len(bands), _MAX_TILE_ROWS)
        sampled_bands, next_bands = bands[:-1:stride], bands[1::stride]
        tile_means = _compute_band_mean(sampled_bands).reshape(_PERIOD, -1, _PERIOD)
        # A brightness gradient would shift the means of the sites against each other.
        vertical_step = _compute_band_mean(next_bands).mean() - tile_means.mean()
        horizontal_step = np.diff(tile_means, axis=1).mean()
        offsets = np.arange(_PERIOD) / _PERIOD
        table = tile_means.mean(1) - vertical_step * offsets[:, None] - horizontal_step * offsets
        rows = copy_as_float32(sampled_bands[:: ceil_div(math.prod(sampled_bands.shape), _MAX_VARIANCE_PIXELS)])
        variance = float(((rows[..., _PERIOD:] - rows[..., :-_PERIOD]) ** 2).mean()) / 2
        error = np.sqrt(variance / (len(sampled_bands) * tile_means.shape[1]))
        return _SiteMeans(table, float(max(_MIN_STANDARD_ERRORS * error, _MIN_CONTRAST * table.mean())))

    @property
    def diagonal_differences(self) -> Array:
        """The absolute difference between the two sites of the main diagonal of a Bayer tile, then of the other."""
        top, bottom = self.table.reshape(2, 2, 2, 2).mean((0, 2))
        return np.abs(top - bottom[::-1])

    def compute_error(self, cell: Cell | None) -> float:
        """Return the RMS difference between the means within each color of `cell`, or between all for None."""
        channels = cell.tiled(_PERIOD, _PERIOD).ravel() if cell else np.zeros(_PERIOD**2, int)
        means = np.bincount(channels, self.table.ravel()) / np.bincount(channels)
        return float(np.sqrt(np.mean((self.table.ravel() - means[channels]) ** 2)))

    def find_better_pattern(self, cell: Cell | None, *others: Cell) -> Cell | None:
        """Return the common CFA pattern, or one of `others`, that fits much better than `cell`, if any does."""
        error = self.compute_error(cell)
        if error <= self.threshold:
            return None
        best = min((*_list_common_patterns(), *others), key=self.compute_error)
        return best if _MIN_ERROR_RATIO * self.compute_error(best) < error else None


@cache
def _list_common_patterns() -> tuple[Cell, ...]:
    layouts, offsets = (FUSION_LAYOUT, RGBW_LAYOUT, QUAD_LAYOUT), product(range(_PERIOD), repeat=2)
    variants = product(layouts, DIHEDRAL_TRANSFORMS[:2], offsets)
    return tuple(dict.fromkeys(layout.cell.moved(flip).shifted(*offset) for layout, flip, offset in variants))


def _describe_pattern(cell: Cell) -> str:
    """Return a description of a detected pattern. Site means do not distinguish red from blue."""
    kind = "an RGBW mosaic" if cell.has_white else "a Quad Bayer mosaic"
    return "a Bayer frame" if cell.is_bayer else f"{kind} whose cell is {cell}, or that with R and B exchanged"


def has_cfa_pattern(raw: RawImage) -> bool:
    """Return whether `raw` shows a CFA pattern, which a white frame or a grayscale image does not."""
    return _SiteMeans.measure(raw).find_better_pattern(None) is not None


def is_mosaic(raw: RawImage, cell: Cell | None = None) -> bool:
    """Return whether `raw` is evidently not a Bayer frame, but a mosaic of a common CFA pattern or of `cell`."""
    means = _SiteMeans.measure(raw)
    if cell and _PERIOD % cell.side:  # its colors average out over a 4x4 tile, unlike those of a Bayer frame
        detected = means.find_better_pattern(None)
        return detected is None or not detected.is_bayer
    bayer = min(FUSION_LAYOUT.cell, FUSION_LAYOUT.cell.shifted(0, 1), key=means.compute_error)
    detected = means.find_better_pattern(bayer, *filter(None, [cell]))
    return detected is not None and not detected.is_bayer


def _check_mosaic(mosaic: RawImage, sensor: Sensor) -> None:
    """Raise `RgbwError` if another common pattern fits `mosaic` up to crosstalk, and far better than `sensor.cell`."""
    if _PERIOD % sensor.cell.side:
        return
    means = _SiteMeans.measure(mosaic)
    detected = means.find_better_pattern(sensor.cell)
    # A scene pattern that is aligned with the CFA fits no CFA pattern, though it may fit another one better.
    max_error = max(means.threshold, _MAX_PATTERN_ERROR * (means.table.mean() - sensor.black))
    if detected and means.compute_error(detected) <= max_error:
        raise RgbwError(
            f"does not fit the cell {sensor.cell}: its pixels show {_describe_pattern(detected)}; "
            f"see `sensor`{_OVERRIDE_HINT}"
        )


def _check_white_frame(bayer: _SiteMeans, white: _SiteMeans, black: float) -> None:
    """Raise `RgbwError` if the white frame has the statistics of a Bayer frame.

    Crosstalk and scene patterns also make the sites of a white frame differ. But crosstalk is a few percent, a scene
    pattern shows in both frames, and a white frame is the brighter one unless it was scaled.
    """
    detected, signal = white.find_better_pattern(None), white.table.mean() - black
    is_brighter = signal > _MIN_WHITE_GAIN * (bayer.table.mean() - black)
    max_crosstalk = _MAX_CROSSTALK * (white.table.mean() if is_brighter else signal)
    if detected is None or np.ptp(white.table) <= max_crosstalk:
        return
    if not is_brighter and _MIN_ERROR_RATIO * bayer.compute_error(None) < white.compute_error(None):
        raise RgbwError(
            f"the Bayer and white frames are swapped: only the white one shows a color filter{_OVERRIDE_HINT}"
        )
    # In a Bayer tile the greens are equal and red differs from blue. No checkerboard or stripe pattern does that.
    smaller, larger = np.sort(white.diagonal_differences)
    if larger > max(max_crosstalk, white.threshold, _MIN_ERROR_RATIO * smaller):
        raise RgbwError(f"the white frame shows a color filter, so it is not a white frame{_OVERRIDE_HINT}")


def _split_halves(plane: RawImage) -> list[RawImage]:
    """Return the top, bottom, left and right half of `plane`, each starting at a whole tile."""
    row, column = (size // (2 * _PERIOD) * _PERIOD for size in plane.shape)
    return [plane[:row], plane[row:], plane[:, :column], plane[:, column:]]


def _check_green_diagonal(bayer: RawImage, means: _SiteMeans, sensor: Sensor, white: _SiteMeans | None = None) -> None:
    """Raise `RgbwError` if the sites that `sensor` declares green differ while the other two are equal.

    A difference that `white` shows too, or that one half of `bayer` lacks, is part of the scene. Where red and blue
    have equal means, nothing is certain.
    """
    declared_index = 0 if sensor.pattern.startswith("G") else 1
    order = [declared_index, 1 - declared_index]
    declared, other = means.diagonal_differences[order]
    max_imbalance = _MAX_GREEN_IMBALANCE * (means.table.mean() - sensor.black)
    scene_difference = white.diagonal_differences[declared_index] if white else 0
    if declared <= max(max_imbalance, means.threshold, _MIN_ERROR_RATIO * other, _MIN_ERROR_RATIO * scene_difference):
        return
    if all(np.greater(*_SiteMeans.measure(half).diagonal_differences[order]) for half in _split_halves(bayer)):
        candidates = "RGGB or BGGR" if declared_index == 0 else "GBRG or GRBG"
        raise RgbwError(
            f"the Bayer pattern is not {sensor.pattern}: the means of its two green sites differ by {declared:.1f} DN "
            f"and those of the other two by {other:.1f} DN, so it is {candidates}; see `pattern`{_OVERRIDE_HINT}"
        )


def check_pair(bayer: RawImage, white: RawImage, sensor: Sensor) -> None:
    """Raise `RgbwError` if the frames are swapped or identical, or if the Bayer frame has another pattern."""
    bayer_means, white_means = _SiteMeans.measure(bayer), _SiteMeans.measure(white)
    if np.array_equal(bayer_means.table, white_means.table) and (bayer == white).all() and not is_constant(white):
        raise RgbwError(
            "the Bayer and white frames are identical, so the first is not a Bayer frame or the second is not a white "
            f"frame{_OVERRIDE_HINT}"
        )
    _check_white_frame(bayer_means, white_means, sensor.black)
    _check_green_diagonal(bayer, bayer_means, sensor, white_means)


def check_cfa(planes: Sequence[RawImage], sensor: Sensor) -> None:
    """Raise `RgbwError` if `planes` contradict the CFA of `sensor`, unless `sensor.skip_cfa_check` is set.

    `planes` are a Bayer and a white frame, a Bayer frame alone, or one mosaic.
    """
    if sensor.skip_cfa_check:
        return
    if len(planes) == 2:
        check_pair(planes[0], planes[1], sensor)
        return
    if sensor.cell.is_bayer:
        _check_green_diagonal(planes[0], _SiteMeans.measure(planes[0]), sensor)
    _check_mosaic(planes[0], sensor)
