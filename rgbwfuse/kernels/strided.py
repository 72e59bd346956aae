"""Layers whose patches do not overlap: 1x1, and 2x2 with stride 2 down or up. Each is one matrix product.

They are torch's layers with the same weights, and a compiled kernel for large float32 inference on the CPU.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn

from rgbwfuse.arrays import ceil_div
from rgbwfuse.kernels import winograd
from rgbwfuse.kernels.jit import CACHE_LINE_FLOATS, Kernel
from rgbwfuse.kernels.non_temporal import should_bypass_cache
from rgbwfuse.kernels.registers import RegisterBlock, add_outer_product, is_vectorizable
from rgbwfuse.kernels.verification import make_test_tensors, verify_kernel
from rgbwfuse.kernels.winograd import to_nhwc
from rgbwfuse.runtime.buffers import allocate_buffer
from rgbwfuse.runtime.eager import is_eager_inference
from rgbwfuse.runtime.scheduler import run_chunks, split_range

_MIN_JIT_PIXELS = 2**12  # input pixels per image
_PREFETCH_DISTANCE = 2  # in groups of patches
_MIN_CHUNK_FLOATS = 2**21  # read and written: about 2 ms, enough to dispatch to another thread


@cache
def _compile_kernel(
    registers: RegisterBlock, input_rows: int, inputs: int, output_rows: int, outputs: int
) -> Callable[..., None]:
    """Return the kernel of `_multiply`. Each line must have at least `registers.rows` patches."""
    kernel, rows, columns = Kernel(5, 4), registers.rows, registers.get_column_count(outputs)
    source, weights, bias, addend, target = kernel.pointers
    lines, patches, has_addend, is_non_temporal = kernel.integers
    bypass_cache = is_non_temporal.is_nonzero()
    with kernel.loop(lines) as line, kernel.loop(patches, rows) as start:
        first = (start + rows).is_less_than(patches).select(start, patches - rows)  # the last two groups may overlap
        with kernel.loop(output_rows) as output_row, kernel.loop(outputs, columns) as column:
            sums = [(bias + column).load(columns)] * rows
            for input_row in range(input_rows):
                left = source + ((line * input_rows + input_row) * patches + first) * inputs
                right = weights + ((output_row * outputs + column) * input_rows + input_row * columns) * inputs
                with kernel.loop(inputs, 1, sums) as channel:
                    (left + (channel + _PREFETCH_DISTANCE * inputs) * rows).prefetch()
                    add_outer_product(sums, left + channel, inputs, right + channel * columns, columns)
            offset = ((line * output_rows + output_row) * patches + first) * outputs + column
            for row, total in enumerate(sums):
                index = offset + row * outputs
                lookahead = _PREFETCH_DISTANCE * rows * outputs
                for distance in range(lookahead, lookahead + columns, CACHE_LINE_FLOATS):
                    bypass_cache.select(bias, target + index + distance).prefetch()
                    (addend + (index + distance) * has_addend).prefetch()
                (target + index).store_result(total + (addend + index * has_addend).load(columns), bypass_cache)
    return kernel.compile()


def _multiply(source: Tensor, weights: Tensor, bias: Tensor, addend: Tensor | None) -> Tensor:
    """Return (lines, output_rows, patches, outputs): `source` times `weights`, plus `bias` and `addend`.

    `source` is (lines, input_rows, patches, inputs) and `weights` is (output_rows, outputs, input_rows, inputs).
    """
    lines, input_rows, patches, inputs = source.shape
    output_rows, outputs = weights.shape[:2]
    columns = winograd.REGISTER_BLOCK.get_column_count(outputs)
    panels = weights.unflatten(1, (-1, columns)).permute(0, 1, 3, 4, 2).contiguous()
    target = allocate_buffer(lines, output_rows, patches, outputs)
    addend_or_zeros = bias.new_zeros(outputs) if addend is None else addend.contiguous()
    kernel = _compile_kernel(winograd.REGISTER_BLOCK, input_rows, inputs, output_rows, outputs)
    source, bias = source.contiguous(), bias.contiguous()
    flags = addend is not None, should_bypass_cache(target, columns)

    def fill(chunk: range) -> None:
        start = chunk.start
        chunk_addend = addend_or_zeros if addend is None else addend_or_zeros.view_as(target)[start:]
        kernel(source[start:], panels, bias, chunk_addend, target[start:], len(chunk), patches, *flags)

    floats_per_line = patches * (input_rows * inputs + output_rows * outputs)
    run_chunks(fill, split_range(lines, ceil_div(_MIN_CHUNK_FLOATS, floats_per_line)))
    return target


def _run_self_test(input_rows: int, inputs: int, output_rows: int, outputs: int) -> tuple[Tensor, Tensor]:
    patches = winograd.REGISTER_BLOCK.rows + 1
    source, addend = make_test_tensors((2, input_rows, patches, inputs), (2, output_rows, patches, outputs))
    weights, bias = make_test_tensors((output_rows, outputs, input_rows, inputs), (outputs,))
    expected = torch.einsum("lgpi,sogi->lspo", source.double(), weights.double()) + bias + addend
    return _multiply(source, weights, bias, addend), expected


def _can_use_kernel(layer: nn.Conv2d | nn.ConvTranspose2d, x: Tensor, skip: Tensor | None, down: int, up: int) -> bool:
    """Return whether the kernel supports `layer`, which downsamples by the factor `down` and upsamples by `up`."""
    if not is_eager_inference(x, layer.weight, layer.bias, skip) or x.ndim != 4:
        return False
    count, inputs, height, width = x.shape
    return (
        (inputs, height % down, width % down) == (layer.in_channels, 0, 0)
        and (skip is None or skip.shape == (count, layer.out_channels, height * up // down, width * up // down))
        and height * width >= _MIN_JIT_PIXELS
        and width // down >= winograd.REGISTER_BLOCK.rows
        and is_vectorizable(up * layer.out_channels)
        and verify_kernel(_run_self_test, down, down * inputs, up, up * layer.out_channels)
    )


class StridedConv(nn.Conv2d):
    """`nn.Conv2d(inputs, outputs, size, stride=size)`, plus `skip`."""

    def __init__(self, inputs: int, outputs: int, size: int = 1) -> None:
        super().__init__(inputs, outputs, size, size)

    def forward(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        size = self.stride[0]
        if self.bias is None or not _can_use_kernel(self, x, skip, size, 1):
            return super().forward(x) if skip is None else super().forward(x) + skip
        count, inputs, height, width = x.shape
        source = to_nhwc(x).view(-1, size, width // size, size * inputs)
        addend = None if skip is None else to_nhwc(skip)
        y = _multiply(source, self.weight.permute(0, 2, 3, 1).flatten(2)[None], self.bias, addend)
        return y.view(count, height // size, width // size, -1).permute(0, 3, 1, 2)


class TransposedConv2x2(nn.ConvTranspose2d):
    """`nn.ConvTranspose2d(inputs, outputs, 2, stride=2)`, plus `skip`."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 2, 2)

    def forward(self, x: Tensor, skip: Tensor | None = None) -> Tensor:  # type: ignore[override]
        if self.bias is None or not _can_use_kernel(self, x, skip, 1, 2):
            return super().forward(x) if skip is None else super().forward(x) + skip
        count, inputs, height, width = x.shape
        weights = self.weight.permute(2, 3, 1, 0).reshape(2, -1, 1, inputs)
        addend = None if skip is None else to_nhwc(skip)
        y = _multiply(to_nhwc(x).view(-1, 1, width, inputs), weights, self.bias.repeat(2), addend)
        return y.view(count, 2 * height, 2 * width, -1).permute(0, 3, 1, 2)
