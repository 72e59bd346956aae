"""Operator fusion: run a chain of cheap torch operators as one compiled pass over an image."""

from collections.abc import Callable
from functools import cache, wraps
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rgbwfuse.kernels.jit import CACHE_LINE_FLOATS, Kernel, Value
from rgbwfuse.kernels.non_temporal import should_bypass_cache
from rgbwfuse.kernels.tracer import Traced
from rgbwfuse.kernels.verification import make_test_tensors, verify_kernel
from rgbwfuse.runtime.buffers import allocate_buffer
from rgbwfuse.runtime.eager import is_eager_inference
from rgbwfuse.runtime.scheduler import run_chunks, split_range

_MIN_JIT_BLOCKS = 2**10  # per image
_MIN_CHUNK_ROWS = 16  # of blocks; fewer take less time than dispatching to another thread
_PREFETCH_BLOCKS = 8
_MIN_NON_TEMPORAL_CHANNELS = 8  # narrower stores fill a cache line too slowly
_TEST_SHAPE = 2, 3, 4  # images, rows of blocks, columns of blocks

type _Function = Callable[..., Any]
type _Layouts = tuple[_Layout, ...]


class _Layout(NamedTuple):
    """A channels-last tensor's channel count, and its pixels per block edge, or 0 if it is (N, C, 1, 1)."""

    channels: int
    block_size: int

    def get_shape(self, count: int, row_count: int, column_count: int) -> tuple[int, int, int, int]:
        return count, max(row_count * self.block_size, 1), max(column_count * self.block_size, 1), self.channels


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


class _Block(NamedTuple):
    """The current block of a kernel's loops, in images of `row_count` x `column_count` blocks."""

    image: Value
    row: Value
    column: Value
    row_count: Value
    column_count: Value

    def make_address_function(self, start: Value, layout: _Layout) -> Callable[[int, int], Value]:
        """Return a function from (row, column) to an address in the tensor at `start`, clamped to the image."""
        channels, block_size = layout
        if not block_size:
            return lambda row, column: start + self.image * channels

        def index(block: Value, blocks: Value, offset: int) -> Value:
            requested = block * block_size + offset
            nearest = block * block_size + min(max(offset, 0), block_size - 1)
            if 0 <= offset < block_size:
                return requested
            return requested.is_less_than(blocks * block_size).select(requested, nearest)

        top, width = self.image * self.row_count * block_size, self.column_count * (block_size * channels)
        line = cache(lambda row: start + (top + index(self.row, self.row_count, row)) * width)
        column_offset = cache(lambda column: index(self.column, self.column_count, column) * channels)
        return lambda row, column: line(row) + column_offset(column)

    def prefetch(self, start: Value, layout: _Layout) -> None:
        """Prefetch a later block of the tensor at `start`. The hardware does not follow this many interleaved rows."""
        address, floats = self.make_address_function(start, layout), layout.channels * layout.block_size
        for row, offset in product(range(layout.block_size), range(0, floats, CACHE_LINE_FLOATS)):
            (address(row, 0) + (offset + _PREFETCH_BLOCKS * floats)).prefetch()

    def read(self, start: Value, layout: _Layout) -> Traced:
        address = self.make_address_function(start, layout)
        return Traced(*layout, lambda row, column: address(row, column).load(layout.channels))


@cache
def _compile_kernel(function: _Function, inputs: _Layouts) -> tuple[Callable[..., None], list[_Layout]]:
    """Return the kernel of `function`, and the layouts of its results."""
    placeholder: Any = None
    symbols = [Traced(*layout, lambda row, column: placeholder) for layout in inputs]
    outputs = [_Layout(result.channels, result.block_size) for result in _as_tuple(function(*symbols))]
    kernel = Kernel(len(inputs) + len(outputs), 5 + len(outputs))
    count, row_count, column_count, first_row, rows, *non_temporal_flags = kernel.integers
    sources, destinations = kernel.pointers[: len(inputs)], kernel.pointers[len(inputs) :]
    bypass_cache = [
        flag.is_nonzero() if layout.channels >= _MIN_NON_TEMPORAL_CHANNELS else kernel.make_condition(False)
        for flag, layout in zip(non_temporal_flags, outputs, strict=True)
    ]
    with kernel.loop(count) as image, kernel.loop(rows) as row, kernel.loop(column_count) as column:
        block = _Block(image, first_row + row, column, row_count, column_count)
        for pointer, layout in zip(sources, inputs, strict=True):
            block.prefetch(pointer, layout)
        for pointer, layout, is_bypassed in zip(destinations, outputs, bypass_cache, strict=True):
            with kernel.skip_if(is_bypassed):
                block.prefetch(pointer, layout)
        results = _as_tuple(function(*map(block.read, sources, inputs, strict=True)))
        targets = list(map(block.make_address_function, destinations, outputs, strict=True))
        # Interleave the results by position, so that their common subexpressions are still in registers.
        stores = [
            ((y + 1) / result.block_size, (x + 1) / result.block_size, index, y, x)
            for index, result in enumerate(results)
            for y, x in product(range(result.block_size), repeat=2)
        ]
        for *_, index, y, x in sorted(stores):
            targets[index](y, x).store_result(results[index].emit(y, x), bypass_cache[index])
    return kernel.compile(), outputs


def _run_kernel(
    function: _Function, inputs: _Layouts, tensors: tuple[Tensor, ...], blocks: tuple[int, int, int]
) -> list[Tensor]:
    kernel, outputs = _compile_kernel(function, inputs)
    results = [allocate_buffer(*layout.get_shape(*blocks)) for layout in outputs]
    buffers = *(tensor.permute(0, 2, 3, 1).contiguous() for tensor in tensors), *results
    run_lengths = (layout.channels * layout.block_size for layout in outputs)
    flags = list(map(should_bypass_cache, results, run_lengths, strict=True))
    chunks = split_range(blocks[1], _MIN_CHUNK_ROWS)
    run_chunks(lambda rows: kernel(*buffers, *blocks, rows.start, len(rows), *flags), chunks)
    return [result.permute(0, 3, 1, 2) for result in results]


def _run_self_test(function: _Function, inputs: _Layouts) -> tuple[Tensor, Tensor]:
    samples = make_test_tensors(*(layout.get_shape(*_TEST_SHAPE) for layout in inputs))
    positive = tuple(x.permute(0, 3, 1, 2) + 1 for x in samples)
    actual, expected = _run_kernel(function, inputs, positive, _TEST_SHAPE), _as_tuple(function(*positive))
    return torch.cat([tensor.flatten() for tensor in actual]), torch.cat([tensor.flatten() for tensor in expected])


def fuse_pointwise[**P, R: Tensor | tuple[Tensor, ...]](block_size: int) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Return a decorator that compiles a function of (N, C, H, W) tensors, for large float32 inference on the CPU only.

    The first argument consists of blocks of `block_size` x `block_size` pixels. The others have the same number of
    blocks at any size, or are (N, C, 1, 1). The function may use the operations of `Traced`: arithmetic, channel
    slices, pooling, `get_neighbor` and upsampling, which can be bilinear only from one pixel per block.
    """

    def decorate(function: _Function) -> Any:
        @wraps(function)
        def run(*tensors: Tensor) -> Any:
            if not is_eager_inference(*tensors):
                return function(*tensors)
            blocks = len(tensors[0]), tensors[0].shape[2] // block_size, tensors[0].shape[3] // block_size
            if blocks[1] * blocks[2] < _MIN_JIT_BLOCKS:
                return function(*tensors)
            inputs = tuple(_Layout(x.shape[1], min(x.shape[2] // blocks[1], x.shape[3] // blocks[2])) for x in tensors)
            shapes_match = [x.permute(0, 2, 3, 1).shape for x in tensors] == [x.get_shape(*blocks) for x in inputs]
            if not shapes_match or not verify_kernel(_run_self_test, function, inputs):
                return function(*tensors)
            results = _run_kernel(function, inputs, tensors, blocks)
            return tuple(results) if results[1:] else results[0]

        return run

    return decorate
