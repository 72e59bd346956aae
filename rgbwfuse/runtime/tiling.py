"""Split a frame into overlapping tiles."""

from dataclasses import dataclass
from itertools import pairwise, product

from rgbwfuse.arrays import ceil_div

Slices = tuple[slice, slice]


@dataclass(frozen=True)
class Tile:
    """A tile reads the region `outer` of the frame and produces `core`. `inner` is `core` relative to `outer`."""

    core: Slices
    outer: Slices

    @property
    def pixels(self) -> int:
        """The pixel count of `outer`."""
        rows, columns = self.outer
        return (rows.stop - rows.start) * (columns.stop - columns.start)

    @property
    def inner(self) -> Slices:
        axes = zip(self.core, self.outer, strict=True)
        rows, columns = (slice(core.start - outer.start, core.stop - outer.start) for core, outer in axes)
        return rows, columns

    def shift(self, offsets: tuple[int, int]) -> Tile:
        """Return the tile moved by the row and column `offsets`. Its slices may start below 0."""

        def shift_region(region: Slices) -> Slices:
            rows, columns = (slice(span.start + x, span.stop + x) for span, x in zip(region, offsets, strict=True))
            return rows, columns

        return Tile(shift_region(self.core), shift_region(self.outer))


def split_into_tiles(shape: tuple[int, ...], tile_size: int, halo: int, multiple: int) -> list[Tile]:
    """Return tiles of near-equal size, up to about `tile_size` plus `halo`, that start on multiples of `multiple`."""
    halo = ceil_div(halo, multiple) * multiple

    def split_axis(length: int) -> list[tuple[slice, slice]]:
        count = ceil_div(length, max(tile_size, multiple))
        boundaries = sorted({index * length // count // multiple * multiple for index in range(count)} | {length})
        cores = [slice(begin, end) for begin, end in pairwise(boundaries)]
        return [(core, slice(max(core.start - halo, 0), min(core.stop + halo, length))) for core in cores]

    return [Tile((row[0], column[0]), (row[1], column[1])) for row, column in product(*map(split_axis, shape[:2]))]
