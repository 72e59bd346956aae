"""Register blocking: how a kernel's channels map to the CPU's vector registers."""

import math
from dataclasses import dataclass

from rgbwfuse.arrays import ceil_div
from rgbwfuse.kernels.jit import Value

_MIN_SPLIT_CHANNELS = 8  # fewer channels than this form a single vector, of whatever length
_MIN_REGISTER_FLOATS = 4


def is_vectorizable(channels: int) -> bool:
    """Return whether the kernels support this number of channels."""
    return channels < _MIN_SPLIT_CHANNELS or channels % _MIN_REGISTER_FLOATS == 0


def round_up_to_vectors(channels: int) -> int:
    """Return `channels` padded for a matrix product: 16 columns are faster than 12, which need narrow registers."""
    return channels if channels < _MIN_SPLIT_CHANNELS else ceil_div(channels, _MIN_SPLIT_CHANNELS) * _MIN_SPLIT_CHANNELS


@dataclass(frozen=True)
class RegisterBlock:
    """The floats per vector register, and the size of the matrix product's block that fills the register file."""

    lanes: int
    rows: int
    columns: int

    def get_lane_count(self, channels: int) -> int:
        return channels if channels < _MIN_SPLIT_CHANNELS else math.gcd(channels, self.lanes)

    def get_column_count(self, channels: int) -> int:
        return channels if channels < _MIN_SPLIT_CHANNELS else math.gcd(channels, self.columns)


def add_outer_product(sums: list[Value], left: Value, stride: int, right: Value, columns: int) -> None:
    """Add the vector at `right` times `left[row * stride]` to each `sums[row]`: one step of a matrix product."""
    factors = right.load(columns)
    sums[:] = [(left + row * stride).broadcast(columns) * factors + total for row, total in enumerate(sums)]
