"""Apply a function to each pixel of a crop of a plane, in one compiled pass that also converts from or to uint16."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from rgbwfuse.kernels.jit import Kernel, Value
from rgbwfuse.kernels.tracer import Traced
from rgbwfuse.kernels.verification import make_test_tensors, verify_kernel
from rgbwfuse.runtime.eager import is_eager_inference

_LANES = 16
_PREFETCH_ROWS = 2
_MIN_JIT_PIXELS = 2**16
_TEST_SHAPE, _TEST_MAXIMUM = (3, 2 * _LANES + 5), 50

type _Function = Callable[..., Any]


def _trace(vector: Value) -> Traced:
    return Traced(vector.lanes, 0, lambda row, column: vector)


@cache
def _compile_kernel(function: _Function, parameter_count: int, is_source_raw: bool, is_out_raw: bool) -> _Function:
    kernel = Kernel(3, 4)
    source, out, parameters = kernel.pointers
    height, width, source_stride, out_stride = kernel.integers
    arguments = [_trace((parameters + index).broadcast(_LANES)) for index in range(parameter_count)]
    with kernel.loop(height) as row, kernel.loop(width, _LANES) as start:
        column = (start + _LANES).is_less_than(width).select(start, width - _LANES)  # the last two vectors may overlap
        source_index, out_index = row * source_stride + column, row * out_stride + column
        # The hardware prefetcher does not follow the short rows of a crop.
        (source + (source_index + source_stride * _PREFETCH_ROWS) // (2 if is_source_raw else 1)).prefetch()
        (out + (out_index + out_stride * _PREFETCH_ROWS) // (2 if is_out_raw else 1)).prefetch()
        values = source.load_uint16(source_index, _LANES) if is_source_raw else (source + source_index).load(_LANES)
        result = function(_trace(values), *arguments).emit(0, 0)
        if is_out_raw:
            out.store_uint16(out_index, result)
        else:
            (out + out_index).store(result)
    return kernel.compile()


def _run_kernel(function: _Function, source: Tensor, out: Tensor, parameters: Tensor) -> None:
    kernel = _compile_kernel(function, len(parameters), source.dtype == torch.uint16, out.dtype == torch.uint16)
    kernel(source, out, parameters, *source.shape, source.stride(0), out.stride(0))


def _run_self_test(
    function: _Function, parameter_count: int, source_dtype: torch.dtype, out_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    source = ((make_test_tensors(_TEST_SHAPE)[0] + 0.5) * _TEST_MAXIMUM).to(source_dtype)
    parameters = torch.arange(1, parameter_count + 1, dtype=torch.float32, device="cpu") ** 5
    out = torch.empty_like(source, dtype=out_dtype)
    _run_kernel(function, source, out, parameters)
    return out.float(), function(source.float(), *parameters.tolist())


def map_pixels(function: _Function, source: Tensor, out: Tensor, *parameters: float) -> Tensor:
    """Write `function(source as float32, *parameters)` to `out`, and return `out`. Both are (H, W) and do not overlap.

    `function` may modify its first argument, and may use the arithmetic of `Traced`. It is compiled for large uint16
    and float32 tensors with contiguous rows, for inference on the CPU only.
    """
    values = torch.tensor(parameters, dtype=torch.float32, device="cpu")
    if (
        all(x.is_cpu and x.dtype in (torch.uint16, torch.float32) and x.stride(1) == 1 for x in (source, out))
        and source.shape == out.shape
        and source.numel() >= _MIN_JIT_PIXELS
        and source.shape[1] >= _LANES
        and is_eager_inference(values, *(x for x in (source, out) if x.is_floating_point()))
        and verify_kernel(_run_self_test, function, len(parameters), source.dtype, out.dtype)
    ):
        _run_kernel(function, source, out, values)
        return out
    return out.copy_(function(source.to(torch.float32, copy=True), *parameters))
