"""A symbolic (N, C, H, W) tensor, which translates the torch operations applied to it into vector instructions.

It represents one block of the image, and its channels are the lanes of a vector. Instructions are emitted lazily for
each pixel, so a pixel stays in a register through a whole chain of operations.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial, reduce
from itertools import product
from typing import Any

import torch
from torch.nn import functional as F

from rgbwfuse.kernels.jit import Value

type Operand = Traced | float


class Traced:
    """A block of `block_size` x `block_size` pixels. `emit(row, column)` returns a pixel of it or of an adjacent block.

    A `block_size` of 0 denotes a value that is constant over the image.
    """

    def __init__(self, channels: int, block_size: int, emit: Callable[[int, int], Value]) -> None:
        cached = cache(emit)
        self.channels, self.block_size = channels, block_size
        self.emit = cached if block_size else lambda row, column: cached(0, 0)

    def _map(self, function: Callable[[Value], Value], channels: int | None = None) -> Traced:
        return Traced(channels or self.channels, self.block_size, lambda *position: function(self.emit(*position)))

    def _combine(self, other: Operand, combine: Callable[[Value, Value], Value]) -> Traced:
        if not isinstance(other, Traced):
            return self._map(lambda value: combine(value, value.splat(other)))
        channels = max(self.channels, other.channels)
        left, right = self._broadcast(channels), other._broadcast(channels)
        block_size = max(self.block_size, other.block_size)
        return Traced(channels, block_size, lambda *position: combine(left.emit(*position), right.emit(*position)))

    def _broadcast(self, channels: int) -> Traced:
        return self if self.channels == channels else self._map(lambda value: value.shuffle([0] * channels), channels)

    def __add__(self, other: Operand) -> Traced:
        return self._combine(other, operator.add)

    def __mul__(self, other: Operand) -> Traced:
        return self._combine(other, operator.mul)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Operand) -> Traced:
        return self._combine(other, operator.sub)

    def __rsub__(self, other: float) -> Traced:
        return self._combine(other, lambda left, right: right - left)

    def __truediv__(self, other: Operand) -> Traced:
        return self._combine(other, operator.truediv) if isinstance(other, Traced) else self * (1 / other)

    def __rtruediv__(self, other: float) -> Traced:
        return self._combine(other, lambda left, right: right / left)

    def __neg__(self) -> Traced:
        return self * -1

    def __pow__(self, exponent: float) -> Traced:
        return {0.5: self.sqrt, 2: self.square}[exponent]()

    def square(self) -> Traced:
        return self * self

    def sqrt(self) -> Traced:
        return self._map(lambda value: value.apply("sqrt"))

    def log(self) -> Traced:
        return self._map(lambda value: value.apply("log"))

    def abs(self) -> Traced:
        return self._map(lambda value: value.apply("fabs"))

    def round(self) -> Traced:
        return self._map(lambda value: value.apply("rint"))

    def clip(self, low: float | None, high: Operand | None) -> Traced:
        if isinstance(high, Traced):
            return self._combine(high, lambda value, limit: value.clamp(low, limit))
        return self._map(lambda value: value.clamp(low, high))

    def __getitem__(self, index: tuple[slice, slice]) -> Traced:
        """Return `self[:, channels]`."""
        lanes = range(self.channels)[index[1]]
        return self._map(lambda value: value.shuffle(lanes), len(lanes))

    def mean(self, dim: int, keepdim: bool) -> Traced:
        """Return the mean over the channels."""
        return reduce(operator.add, (self[:, lane : lane + 1] for lane in range(self.channels))) / self.channels

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Traced:
        return _FUNCTIONS[function](*args, **kwargs or {})


def get_neighbor(x: Any, y_offset: int, x_offset: int) -> Any:
    """Return the tensor or `Traced` `x` sampled at offsets of -1, 0 or 1 pixels, with replicate padding."""
    if isinstance(x, Traced):
        return Traced(x.channels, x.block_size, lambda row, column: x.emit(row + y_offset, column + x_offset))
    return F.pad(x, (1, 1, 1, 1), "replicate")[..., 1 + y_offset :, 1 + x_offset :][..., : x.shape[2], : x.shape[3]]


def _concatenate(parts: Sequence[Traced], dim: int) -> Traced:
    def emit(row: int, column: int) -> Value:
        return reduce(Value.concatenate, (part.emit(row, column) for part in parts))

    return Traced(sum(part.channels for part in parts), parts[0].block_size, emit)


def _reduce_windows(x: Traced, factor: int, combine: Callable[[Value, Value], Value], channels: int) -> Traced:
    """Return `x` downsampled by `factor`, with the pixels of each window reduced by `combine` in row-major order."""

    def emit(row: int, column: int) -> Value:
        offsets = product(range(factor), repeat=2)
        return reduce(combine, (x.emit(row * factor + dy, column * factor + dx) for dy, dx in offsets))

    return Traced(channels, x.block_size // factor, emit)


def _apply_pixel_shuffle(x: Traced, factor: int) -> Traced:
    def emit(row: int, column: int) -> Value:
        return x.emit(row // factor, column // factor).shuffle([row % factor * factor + column % factor])

    return Traced(1, x.block_size * factor, emit)


def _upsample(x: Traced, scale_factor: float, mode: str, **unused_options: object) -> Traced:
    factor = int(scale_factor)

    def interpolate(get_value: Callable[[int], Value], position: int) -> Value:
        if mode == "nearest":
            return get_value(position // factor)
        source = (position + 0.5) / factor - 0.5
        left_index = math.floor(source)
        return get_value(left_index) + (get_value(left_index + 1) - get_value(left_index)) * (source - left_index)

    emit_row = cache(lambda row, column: interpolate(partial(x.emit, row), column))
    block_size = x.block_size * factor
    return Traced(x.channels, block_size, lambda row, column: interpolate(lambda y: emit_row(y, column), row))


_FUNCTIONS: dict[Any, Callable[..., Traced]] = {
    torch.cat: _concatenate,
    F.avg_pool2d: lambda x, factor: _reduce_windows(x, factor, operator.add, x.channels) / factor**2,
    F.pixel_unshuffle: lambda x, factor: _reduce_windows(x, factor, Value.concatenate, factor**2),
    F.pixel_shuffle: _apply_pixel_shuffle,
    F.interpolate: _upsample,
}
