"""Black levels that depend on the channel, on the position in a repeating pattern, or on the gain."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np

from rgbwfuse.arrays import Array, ArrayOrTensor, copy_to_device_of, get_namespace
from rgbwfuse.errors import RgbwError
from rgbwfuse.sensor.binning import bin_values
from rgbwfuse.sensor.cfa import COLORS, Cell, repeat_tile
from rgbwfuse.sensor.levels import MAX_RAW_VALUE
from rgbwfuse.sensor.noise import check_gain

MAX_PATTERN_SIZE = 8  # rows or columns; the limit of DNG's BlackLevelRepeatDim
_DITHER_ORDER = 3  # an 8x8 threshold matrix, which resolves 1/64 DN
_ROWS_PER_BAND = 256


@dataclass(frozen=True, init=False)
class BlackLevel:
    """The black level of raw frames at one gain, in DN. Values may be fractional.

    Args:
        value: One number; a mapping from "R", "G", "B" and "W" to numbers; or up to 8 rows of up to 8 numbers, which
            repeat from the top left pixel of the mosaic's active area.
        gain: In dB. A sensor's only black level needs none.

    Example:
        >>> BlackLevel({"R": 264, "G": 256, "B": 272, "W": 248}, gain=24).reference
        256.0
        >>> BlackLevel([[14, 14.5], [14.5, 15]]).reference
        14.5
    """

    channels: tuple[tuple[str, float], ...]  # empty if `pattern` is set
    pattern: tuple[tuple[float, ...], ...]  # 1x1 for one number; empty if `channels` is set
    gain: float | None

    def __init__(
        self, value: float | Mapping[str, float] | Sequence[Sequence[float]], gain: float | None = None
    ) -> None:
        if gain is not None:
            check_gain(gain)
        channels, pattern = (_parse_channels(value), ()) if isinstance(value, Mapping) else ((), _parse_pattern(value))
        vars(self).update(channels=channels, pattern=pattern, gain=gain)

    @property
    def values(self) -> list[float]:
        return [value for _, value in self.channels] + [value for row in self.pattern for value in row]

    @property
    def is_uniform(self) -> bool:
        return len(set(self.values)) == 1

    @property
    def reference(self) -> float:
        """The one black level that a frame has after correction: that of green, or the mean of the pattern."""
        return dict(self.channels)["G"] if self.channels else math.fsum(self.values) / len(self.values)

    def __str__(self) -> str:
        if self.channels:
            text = ", ".join(f"{name} {value:g}" for name, value in self.channels)
        else:
            text = " / ".join(" ".join(f"{value:g}" for value in row) for row in self.pattern)
        return text if self.gain is None else f"{text} at {self.gain:g} dB"

    def compute_offsets(self, cell: Cell, binned: bool) -> list[Array]:
        """Return the black level minus `reference` as a repeating tile for each plane.

        The planes are the Bayer and the white frame if `binned`, and otherwise the mosaic of `cell`.
        """
        if self.channels:
            by_channel = np.array([dict(self.channels).get(name, self.reference) for name in COLORS]) - self.reference
            mosaic, white = by_channel[cell.colours], by_channel[-1:, None]
        else:
            mosaic, white = np.array(self.pattern) - self.reference, np.zeros((1, 1))
        if not binned:
            return [mosaic]
        if cell.is_bayer:
            return [mosaic, white]
        assert cell.binning
        top, left = cell.binning.offset
        height, width = (math.lcm(size, cell.side) for size in mosaic.shape)
        aligned = np.roll(repeat_tile(mosaic, height, width), (-top, -left), (0, 1))
        return bin_values(aligned, cell.shifted(top, left))


def _parse_value(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < MAX_RAW_VALUE:
        raise RgbwError(f"a black level must be a number from 0 to {MAX_RAW_VALUE - 1}, not {value!r}")
    return float(value)


def _parse_channels(channels: Mapping[str, float]) -> tuple[tuple[str, float], ...]:
    by_name = {str(name).upper(): value for name, value in channels.items()}
    if len(by_name) < len(channels) or not set("RGB") <= by_name.keys() <= set(COLORS):
        raise RgbwError(f"black levels by channel need R, G, B and optionally W, not {', '.join(map(str, channels))}")
    return tuple((name, _parse_value(by_name[name])) for name in COLORS if name in by_name)


def _parse_pattern(value: object) -> tuple[tuple[float, ...], ...]:
    pattern = np.array(value, object)
    if pattern.ndim not in (0, 2) or not pattern.size or max(pattern.shape, default=1) > MAX_PATTERN_SIZE:
        raise RgbwError(
            f"a black level pattern needs 1 to {MAX_PATTERN_SIZE} rows of equal length, "
            f"with 1 to {MAX_PATTERN_SIZE} numbers each"
        )
    return tuple(tuple(map(_parse_value, row)) for row in np.atleast_2d(pattern))


def sort_black_levels(black_levels: Sequence[BlackLevel], cell: Cell, white: int) -> tuple[BlackLevel, ...]:
    """Return `black_levels` in order of gain, after checking them against the sensor's `cell` and `white` level."""
    if not all(isinstance(level, BlackLevel) for level in black_levels):
        raise RgbwError("black_levels must be a list of BlackLevel values")
    gains = [level.gain for level in black_levels]
    if len(gains) > 1 and (None in gains or len(set(gains)) < len(gains)):
        raise RgbwError("black_levels: each entry needs a different gain")
    for level in black_levels:
        if max(level.values) >= white:
            raise RgbwError(f"black_levels: {max(level.values):g} is not below the white level {white}")
        if level.channels and cell.has_white and "W" not in dict(level.channels):
            raise RgbwError(f"black_levels: channel W is missing, but the cell {cell} has white pixels")
    return tuple(sorted(black_levels, key=lambda level: level.gain or 0))


def select_black_levels_at(black_levels: Sequence[BlackLevel], gain: float | None) -> list[tuple[float, BlackLevel]]:
    """Return the entries of the sorted `black_levels` that apply at `gain` in dB, each with its weight.

    Interpolation is linear in linear gain. Outside the stated gains the nearest entry applies.
    """
    if len(black_levels) == 1:
        return [(1.0, black_levels[0])]
    if gain is None:
        raise RgbwError(
            "the sensor's black level depends on the frame's gain: put it in the file's name, as 24db, or give `gain`"
        )
    check_gain(gain)
    linear_gains = [10 ** ((level.gain or 0) / 20) for level in black_levels]
    index, fraction = divmod(float(np.interp(10 ** (gain / 20), linear_gains, range(len(black_levels)))), 1)
    neighbors = zip((1 - fraction, fraction), black_levels[int(index) :], strict=False)
    return [(weight, level) for weight, level in neighbors if weight]


def add_tiles(tiles: Sequence[Array]) -> Array:
    """Return one period of the sum of repeating `tiles`."""
    height, width = (math.lcm(*(tile.shape[axis] for tile in tiles)) for axis in (0, 1))
    return np.sum([repeat_tile(tile, height, width) for tile in tiles], axis=0)


def subtract_offsets(raw: ArrayOrTensor, offsets: Array, white: int) -> ArrayOrTensor:
    """Return `raw` minus the repeating tile `offsets`, clipped to 0..`white`. Saturated pixels stay at `white`.

    Fractional offsets are rounded with an ordered dither, so that the local mean of each channel is exact.
    """
    if not offsets.any():
        return raw
    thresholds = np.kron(_make_dither_matrix(), np.ones(offsets.shape))
    rounded = np.floor(add_tiles([offsets, thresholds])).astype(np.int32)
    band_height = len(rounded) * math.ceil(_ROWS_PER_BAND / len(rounded))
    band_offsets = copy_to_device_of(raw, repeat_tile(rounded, band_height, raw.shape[1]))
    xp = get_namespace(raw)
    corrected = xp.empty_like(raw)
    for top in range(0, len(raw), band_height):
        band = raw[top : top + band_height]
        shifted = (band - band_offsets[: len(band)]).clip(0, white)
        corrected[top : top + band_height] = xp.where(band >= white, band, shifted)
    return corrected


def _make_dither_matrix() -> Array:
    """Return the Bayer ordered-dither thresholds, evenly spaced in (0, 1)."""
    matrix = np.zeros((1, 1))
    for _ in range(_DITHER_ORDER):
        matrix = np.block([[4 * matrix, 4 * matrix + 2], [4 * matrix + 3, 4 * matrix + 1]])
    return (matrix + 0.5) / matrix.size
