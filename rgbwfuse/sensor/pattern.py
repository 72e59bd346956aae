"""Bayer patterns, and the flips and transposes that change them."""

from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from itertools import product

import numpy as np

from rgbwfuse.arrays import Array
from rgbwfuse.errors import RgbwError

BAYER_SITES = ((0, 0), (0, 1), (1, 0), (1, 1))


class BayerPattern(StrEnum):
    """A Bayer frame's top-left 2x2 pixels, in reading order. Parsing ignores case.

    Example:
        >>> BayerPattern("gbrg").shifted(1, 0)
        <BayerPattern.RGGB: 'RGGB'>
    """

    GBRG = "GBRG"
    GRBG = "GRBG"
    RGGB = "RGGB"
    BGGR = "BGGR"

    @classmethod
    def _missing_(cls, value: object) -> BayerPattern:
        if str(value).upper() not in cls.__members__:
            raise RgbwError(f"{value!r} is not a Bayer pattern; choose from {', '.join(cls)}")
        return cls[str(value).upper()]

    @property
    def sites(self) -> list[tuple[int, int, int]]:
        """The (row, column, channel) of the four sites, where R, G, B are 0, 1, 2."""
        return [(y, x, "RGB".index(letter)) for (y, x), letter in zip(BAYER_SITES, self.value, strict=True)]

    @cache
    def shifted(self, rows: int, columns: int) -> BayerPattern:
        """Return the pattern of a crop that starts at the offset (`rows`, `columns`)."""
        return BayerPattern("".join(self.value[(y + rows) % 2 * 2 + (x + columns) % 2] for y, x in BAYER_SITES))

    def offset_to(self, other: BayerPattern) -> tuple[int, int]:
        """Return the rows and columns to drop from, or add to, the top left to get `other`."""
        return next(offset for offset in BAYER_SITES if self.shifted(*offset) == other)

    def mosaic(self, rgb: Array) -> Array:
        """Return the (H, W) Bayer mosaic of the (H, W, 3) image `rgb`."""
        bayer = np.empty(rgb.shape[:2], rgb.dtype)
        for row, column, channel in self.sites:
            bayer[row::2, column::2] = rgb[row::2, column::2, channel]
        return bayer


@dataclass(frozen=True)
class DihedralTransform:
    """One of the eight flips and transposes of an array's first two axes. Flips come first."""

    flip_rows: bool = False
    flip_columns: bool = False
    transpose: bool = False

    def apply(self, array: Array) -> Array:
        array = array[:: -1 if self.flip_rows else 1, :: -1 if self.flip_columns else 1]
        return array.swapaxes(0, 1) if self.transpose else array

    def transform_pattern(self, pattern: BayerPattern) -> BayerPattern:
        """Return the pattern of an even-sized mosaic after this transform."""
        flipped = pattern.shifted(self.flip_rows, self.flip_columns)
        return BayerPattern("".join(flipped[2 * x + y] for y, x in BAYER_SITES)) if self.transpose else flipped


DIHEDRAL_TRANSFORMS = tuple(
    DihedralTransform(rows, columns, transpose) for transpose, rows, columns in product((False, True), repeat=3)
)
