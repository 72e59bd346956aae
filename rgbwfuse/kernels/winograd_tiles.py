"""The parts that the Winograd kernels share: the addresses of a tile's pixels, and its separable transform."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from rgbwfuse.kernels.jit import Kernel, Value
from rgbwfuse.kernels.registers import RegisterBlock
from rgbwfuse.kernels.winograd_schemes import Scheme, Transform

CHANNEL_GROUP_SIZE = 64  # this many channels of a tile fit in the L1 cache
_PointerFunction = Callable[[Value], list[Value]]  # from a row or column index to its pixels' addresses


@dataclass(frozen=True)
class Tiling:
    """The tiles of a batch, indexed in (image, row, column) order."""

    scheme: Scheme
    height: Value
    width: Value

    @property
    def column_count(self) -> Value:
        return (self.width + (self.scheme.tile - 1)) // self.scheme.tile

    @property
    def row_count(self) -> Value:
        return (self.height + (self.scheme.tile - 1)) // self.scheme.tile

    @property
    def input_offsets(self) -> range:
        """The offsets of a tile's input rows or columns from its first output pixel."""
        return range(-(self.scheme.kernel_size // 2), self.scheme.tile + self.scheme.kernel_size // 2)

    def locate_tile(self, tile: Value) -> tuple[Value, Value, Value]:
        """Return the top row and left column of `tile` in its image, and that pixel's index in the batch."""
        row = tile // self.column_count
        image = row // self.row_count
        top = (row - image * self.row_count) * self.scheme.tile
        left = (tile - row * self.column_count) * self.scheme.tile
        return top, left, (image * self.height + top) * self.width + left

    def make_column_pointers(
        self, tile: Value, offsets: range, base: Value, channels: int, padding: Value
    ) -> _PointerFunction:
        """Return a function from a column of `tile` to its pixels' addresses, or `padding` out of bounds."""
        top, left, index = self.locate_tile(tile)
        rows = [((top + y).is_less_than(self.height), base + (index + self.width * y) * channels) for y in offsets]

        def get_pointers(column: Value) -> list[Value]:
            x = column + offsets.start
            is_valid_column, step = (left + x).is_less_than(self.width), x * channels
            return [(is_valid_row & is_valid_column).select(row + step, padding) for is_valid_row, row in rows]

        return get_pointers

    def make_row_pointers(self, tile: Value) -> Callable[[Value, Value, int, Value], list[Value]]:
        """Return the same function for an output row of `tile`, in any tensor of this height and width."""
        top, left, index = self.locate_tile(tile)

        def get_pointers(row: Value, base: Value, channels: int, padding: Value) -> list[Value]:
            is_valid_row, start = (top + row).is_less_than(self.height), base + (index + self.width * row) * channels
            masks = [is_valid_row & (left + x).is_less_than(self.width) for x in range(self.scheme.tile)]
            return [mask.select(start + x * channels, padding) for x, mask in enumerate(masks)]

        return get_pointers


@dataclass(frozen=True)
class TileTransform:
    """A separable transform of a square tile: its columns into `scratch`, and from there its rows.

    Both passes are loops. Unrolling them is no faster, because registers spill, and compiles far more slowly.
    """

    kernel: Kernel
    scratch: Value
    size: int  # of the input tile
    channels: int
    registers: RegisterBlock

    @property
    def lanes(self) -> int:
        return self.registers.get_lane_count(self.channels)

    @property
    def group(self) -> int:
        """Channels that are transformed together."""
        return self.channels if self.channels <= CHANNEL_GROUP_SIZE else math.gcd(self.channels, CHANNEL_GROUP_SIZE)

    def transform_columns(self, transform: Transform, pointers: _PointerFunction, first: Value) -> int:
        """Transform the channel group that starts at `first` into `scratch`, and return the number of rows."""
        with self.kernel.loop(self.size) as column:
            pixels, address = pointers(column), self.scratch + column * self.group
            with self.kernel.loop(self.group, self.lanes) as lane:
                channel, address = first + lane, address + lane
                values = transform([(pixel + channel).load(self.lanes) for pixel in pixels])
                for row, value in enumerate(values):
                    (address + row * self.size * self.group).store(value)
        return len(values)

    def load_row(self, row: Value, lane: Value) -> list[Value]:
        """Return the vectors of `row` that `transform_columns` stored."""
        address = self.scratch + (row * (self.size * self.group) + lane)
        return [(address + column * self.group).load(self.lanes) for column in range(self.size)]

    def apply(self, transform: Transform, pointers: _PointerFunction, target: Value, stride: int) -> None:
        """Transform columns and rows, and store position `index` at `target + index * stride`."""
        with self.kernel.loop(self.channels, self.group) as first:
            input_size = self.transform_columns(transform, pointers, first)
            with self.kernel.loop(input_size) as row, self.kernel.loop(self.group, self.lanes) as lane:
                address = target + (row * (input_size * stride) + first + lane)
                for column, value in enumerate(transform(self.load_row(row, lane))):
                    (address + column * stride).store(value)
