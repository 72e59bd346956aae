"""The repeating pattern of a color filter array (CFA)."""

import re
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from rgbwfuse.arrays import Array, ceil_div
from rgbwfuse.errors import RgbwError
from rgbwfuse.sensor.pattern import BAYER_SITES, BayerPattern, DihedralTransform

COLORS = "RGBW"
WHITE = COLORS.index("W")
_PERIODS = (2, 4, 6, 8)


def repeat_tile(tile: Array, height: int, width: int) -> Array:
    """Return the (height, width) array in which `tile` repeats from the top left."""
    return np.tile(tile, (ceil_div(height, tile.shape[0]), ceil_div(width, tile.shape[1])))[:height, :width]


class Binning(NamedTuple):
    """The row and column at which the first 2x2 block of a CFA pattern starts, and the binned Bayer pattern."""

    offset: tuple[int, int]
    pattern: BayerPattern


@dataclass(frozen=True)
class Cell:
    """A CFA pattern: the color of each site of the square tile that repeats across a sensor, as rows.

    Example:
        >>> str(Cell.parse("WGWB/GWBW/WRWG/RWGW").shifted(0, 2))
        'WBWG/BWGW/WGWR/GWRW'
    """

    rows: tuple[str, ...]

    @staticmethod
    def parse(text: str | Cell) -> Cell:
        """Return the pattern in `text`: rows of R, G, B and W separated by `/`, or a Bayer pattern such as RGGB."""
        if isinstance(text, Cell):
            return text
        rows = re.split(r"[/\s]+", str(text).strip().upper())
        if len(rows) == 1 and len(rows[0]) == 4:
            rows = [rows[0][:2], rows[0][2:]]
        is_square = len(rows) in _PERIODS and all(len(row) == len(rows) for row in rows)
        if not is_square or not set("RGB") <= set("".join(rows)) <= set(COLORS):
            raise RgbwError(
                f"{str(text)[:80]!r} is not a cell: give 2, 4, 6 or 8 rows of as many letters, with R, G, B and "
                "perhaps W among them, such as WBWG/BWGW/WGWR/GWRW"
            )
        return Cell(tuple(rows))

    @staticmethod
    def _from_indices(indices: Array) -> Cell:
        return Cell(tuple("".join(COLORS[channel] for channel in row) for row in indices))

    def __str__(self) -> str:
        return "/".join(self.rows)

    @property
    def side(self) -> int:
        return len(self.rows)

    @property
    def has_white(self) -> bool:
        return any("W" in row for row in self.rows)

    @property
    def is_bayer(self) -> bool:
        return "".join(self.rows) in BayerPattern.__members__

    @cached_property
    def colours(self) -> Array:
        """The (side, side) channel indices into "RGBW"."""
        return np.array([[COLORS.index(letter) for letter in row] for row in self.rows], np.uint8)

    def tiled(self, height: int, width: int) -> Array:
        """Return the (height, width) channel index of every pixel of a frame."""
        return repeat_tile(self.colours, height, width)

    def sample(self, light: Array) -> Array:
        """Return the (H, W) mosaic of the (H, W, channels) image `light`."""
        mosaic = np.empty(light.shape[:2], light.dtype)
        for (row, column), channel in np.ndenumerate(self.colours):
            mosaic[row :: self.side, column :: self.side] = light[row :: self.side, column :: self.side, channel]
        return mosaic

    @cache  # noqa: B019  (there are few instances, and they are small)
    def shifted(self, rows: int, columns: int) -> Cell:
        """Return the CFA pattern of a crop that starts at the offset (`rows`, `columns`)."""
        return self._from_indices(np.roll(self.colours, (-rows, -columns), (0, 1)))

    @cache  # noqa: B019
    def moved(self, move: DihedralTransform) -> Cell:
        """Return the CFA pattern after the flip or transpose `move` of a frame of whole tiles."""
        return self._from_indices(move.apply(self.colours))

    @cached_property
    def binning(self) -> Binning | None:
        """None unless the 2x2 blocks form a Bayer pattern, each of one color with white on a diagonal or absent."""
        if self.is_bayer:
            return Binning((0, 0), BayerPattern("".join(self.rows)))
        for offset in BAYER_SITES if self.side == 4 else ():
            rows = self.shifted(*offset).rows
            blocks = [rows[2 * y][2 * x : 2 * x + 2] + rows[2 * y + 1][2 * x : 2 * x + 2] for y, x in BAYER_SITES]
            pattern = "".join(block.replace("W", "")[:1] for block in blocks)
            for layout in ("W??W", "?WW?", "????"):
                if pattern in BayerPattern.__members__ and blocks == [layout.replace("?", color) for color in pattern]:
                    return Binning(offset, BayerPattern(pattern))
        return None
