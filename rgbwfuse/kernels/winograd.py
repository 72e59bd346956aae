"""Zero-padded convolution and its gradients by Winograd's method: float32 tensors on the CPU."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.grad import conv2d_weight

from rgbwfuse.arrays import ceil_div
from rgbwfuse.kernels import winograd_kernels as kernels
from rgbwfuse.kernels.jit import Kernel, get_cpu_features
from rgbwfuse.kernels.non_temporal import should_bypass_cache
from rgbwfuse.kernels.projection import can_project, pack_projection
from rgbwfuse.kernels.registers import RegisterBlock, is_vectorizable, round_up_to_vectors
from rgbwfuse.kernels.verification import make_test_tensors, verify_kernel
from rgbwfuse.kernels.winograd_schemes import LARGE_3X3, SMALL_3X3, Scheme
from rgbwfuse.runtime.buffers import allocate_buffer
from rgbwfuse.runtime.scheduler import run_chunks, split_range

REGISTER_BLOCK = RegisterBlock(16, 12, 32) if "+avx512f" in get_cpu_features().split(",") else RegisterBlock(8, 6, 16)
OVERLAP_OFFSET_ROWS = LARGE_3X3.tile + 1  # a tile then overwrites only input that no later tile reads
_MIN_CHUNK_MULTIPLICATIONS = 2**26  # about 2 ms, 20 times the cost of dispatching to another thread
_MIN_ROWS_PER_STAGED_ROW = 4  # bounds the copying in `_fill_image`
_TEST_SIZE = 6, 7  # height and width: one complete and one partial tile


@dataclass(frozen=True)
class TransformedWeights:
    """A layer's weights in the Winograd domain, as `convolve` takes them."""

    values: Tensor
    scheme: Scheme
    inputs: int
    outputs: int


@cache
def _compile_kernel(build: Callable[..., Kernel], registers: RegisterBlock, *settings: object) -> Callable[..., None]:
    return build(registers, *settings).compile()


def _run_kernel(build: Callable[..., Kernel], settings: tuple[object, ...], *arguments: Tensor | int) -> None:
    _compile_kernel(build, REGISTER_BLOCK, *settings)(*arguments)


def to_nhwc(x: Tensor) -> Tensor:
    """Return (N, C, H, W) as contiguous (N, H, W, C), without a copy if `x` is channels-last."""
    return x.permute(0, 2, 3, 1).contiguous()


def _allocate_matrices(count: int, floats: int) -> Tensor:
    return allocate_buffer(count, kernels.get_position_stride(floats))


def transform_weights(weight: Tensor, backward: bool = False, scheme: Scheme = SMALL_3X3) -> TransformedWeights:
    """Return (outputs, inputs, K, K) `weight` transformed. With `backward`, `convolve` computes the input gradient."""
    if backward:
        weight = weight.transpose(0, 1)
    outputs, inputs = weight.shape[:2]
    if (padded_outputs := round_up_to_vectors(outputs)) > outputs:
        weight = torch.cat([weight, weight.new_zeros(padded_outputs - outputs, *weight.shape[1:])])
    output_stride, input_stride, row_stride, column_stride = weight.stride()
    if backward:  # read each filter from its last tap to its first
        weight, row_stride, column_stride = weight[:, :, -1, -1], -row_stride, -column_stride
    values = _allocate_matrices(scheme.position_count, inputs * padded_outputs)
    columns = REGISTER_BLOCK.get_column_count(padded_outputs)
    strides = output_stride, input_stride, row_stride, column_stride, values.stride(0)
    buffers = weight, values, allocate_buffer(kernels.SCRATCH_FLOATS)
    _run_kernel(kernels.build_filter_kernel, (scheme, columns), *buffers, padded_outputs, inputs, *strides)
    return TransformedWeights(values, scheme, inputs, outputs)


def convolve(
    x: Tensor,
    weights: TransformedWeights,
    bias: Tensor | None = None,
    relu: bool = False,
    skip: Tensor | None = None,
    out: Tensor | None = None,
    gated: bool = False,
    projection: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Return the channels-last (N, outputs, H, W) convolution of `x`, plus `bias` and `skip`, with optional ReLU.

    `out` is contiguous memory for the result. It may overlap a channels-last `x` if it starts `OVERLAP_OFFSET_ROWS`
    rows earlier. With `gated` the result is the first half of the outputs times the second half, which is clipped to
    0..1, or with `relu` only at 0. `projection` is the weight and bias of a 1x1 convolution to apply last.
    """
    count, inputs, height, width = x.shape
    outputs, scheme = weights.outputs, weights.scheme
    result_channels = outputs // 2 if gated else outputs
    if inputs != weights.inputs or (skip is not None and skip.shape != (count, result_channels, height, width)):
        raise ValueError(f"`x` of shape {tuple(x.shape)} does not match `weights` or `skip`")
    projected_channels = len(projection[0]) if projection else 0
    shape = count, height, width, projected_channels or result_channels
    target, zeros = allocate_buffer(*shape) if out is None else out.view(shape), x.new_zeros(max(inputs, outputs))
    addend = target if skip is None else to_nhwc(skip.float())
    operands = to_nhwc(x), weights.values, zeros if bias is None else bias.contiguous(), addend
    packed_projection = pack_projection(*projection) if projection else zeros
    padded_outputs = round_up_to_vectors(outputs)
    block = kernels.get_block_tile_count(REGISTER_BLOCK, inputs, padded_outputs)
    tiles_per_row = scheme.count_tiles(1, width)
    is_non_temporal = out is None and should_bypass_cache(target, shape[3])  # `out` may be input that is in the cache

    def fill(rows: range, result: Tensor) -> None:
        """Compute the tile rows `rows`, which are indexed consecutively over the batch."""
        matrices = _allocate_matrices(scheme.position_count + 1, block * max(inputs, padded_outputs))
        if (tile_count := len(rows) * tiles_per_row) < block:
            # The product includes some unused rows, where subnormal values would slow it.
            matrices[:, : (tile_count + REGISTER_BLOCK.rows) * max(inputs, padded_outputs)].zero_()
        scratch = matrices, allocate_buffer(kernels.SCRATCH_FLOATS), zeros, allocate_buffer(max(outputs, shape[3]))
        extent = height, width, rows.start * tiles_per_row, tile_count, is_non_temporal
        settings = scheme, inputs, outputs, relu, skip is not None, gated, projected_channels
        _run_kernel(kernels.build_convolution_kernel, settings, *operands, result, *scratch, packed_projection, *extent)

    if count == 1 and target.numel():
        min_rows = ceil_div(_MIN_CHUNK_MULTIPLICATIONS, tiles_per_row * scheme.position_count * inputs * outputs)
        _fill_image(fill, target[0], scheme.tile, min_rows, may_overlap=out is not None)
    elif target.numel():
        fill(range(count * scheme.count_tiles(height, 1)), target)
    return target.permute(0, 3, 1, 2).detach()  # autograd forbids changing a function's result in place if it is a view


def _fill_image(
    fill: Callable[[range, Tensor], None], image: Tensor, tile: int, min_rows: int, may_overlap: bool
) -> None:
    """Compute `image` in parallel chunks of at least `min_rows` tile rows. The result is independent of the chunks.

    If `image` overlaps the input, a chunk's first rows would overwrite input that the previous chunk has yet to read.
    They are staged in a separate buffer until all chunks are complete.
    """
    staged_row_count = OVERLAP_OFFSET_ROWS // tile + 1 if may_overlap else 0
    chunks = split_range(ceil_div(len(image), tile), max(min_rows, _MIN_ROWS_PER_STAGED_ROW * staged_row_count))
    staged: dict[int, Tensor] = {}

    def fill_chunk(rows: range) -> None:
        if rows.start and staged_row_count:
            staged[rows.start] = allocate_buffer(staged_row_count * tile, *image.shape[1:])
            fill(rows[:staged_row_count], staged[rows.start])
            rows = rows[staged_row_count:]
        fill(rows, image[rows.start * tile :])

    def copy_staged_rows(rows: range) -> None:
        image[rows.start * tile :][: staged_row_count * tile] = staged[rows.start]

    run_chunks(fill_chunk, chunks)
    if staged:
        run_chunks(copy_staged_rows, chunks[1:])


def compute_weight_gradient(x: Tensor, gradient: Tensor) -> Tensor:
    """Return channels-last (outputs, inputs, 3, 3), from a non-empty (N, inputs, H, W) `x` and the output gradient."""
    (count, inputs, height, width), outputs = x.shape, gradient.shape[1]
    target = allocate_buffer(outputs, 3, 3, inputs)
    sizes = kernels.GRADIENT_BLOCK_TILES * inputs, kernels.GRADIENT_BLOCK_TILES * outputs, outputs * inputs
    matrices = [_allocate_matrices(SMALL_3X3.position_count, floats) for floats in sizes]
    buffers = to_nhwc(x), to_nhwc(gradient), target, *matrices, allocate_buffer(kernels.SCRATCH_FLOATS)
    zeros = x.new_zeros(max(inputs, outputs))
    extent = height, width, count * SMALL_3X3.count_tiles(height, width)
    _run_kernel(kernels.build_weight_gradient_kernel, (SMALL_3X3, inputs, outputs), *buffers, zeros, *extent)
    return target.permute(0, 3, 1, 2)


def _run_convolution_test(
    inputs: int, outputs: int, relu: bool, skip: bool, scheme: Scheme, gated: bool, projected_channels: int
) -> tuple[Tensor, Tensor]:
    x, addend = make_test_tensors((1, inputs, *_TEST_SIZE), (1, outputs, *_TEST_SIZE))
    weight, bias = make_test_tensors((outputs, inputs, scheme.kernel_size, scheme.kernel_size), (outputs,))
    expected = F.conv2d(x.double(), weight.double(), bias.double(), padding="same") + addend * skip
    if gated:
        values, gates = expected.chunk(2, 1)
        expected = values * gates.clip(0, None if relu else 1)
    expected, projection = expected.relu() if relu else expected, None
    if projected_channels:
        matrix, offset = make_test_tensors((projected_channels, expected.shape[1], 1, 1), (projected_channels,))
        expected, projection = F.conv2d(expected, matrix.double(), offset.double()), (matrix, offset)
    weights = transform_weights(weight, scheme=scheme)
    return convolve(x, weights, bias, relu, addend if skip else None, gated=gated, projection=projection), expected


def _run_weight_gradient_test(inputs: int, outputs: int) -> tuple[Tensor, Tensor]:
    x, gradient = make_test_tensors((1, inputs, *_TEST_SIZE), (1, outputs, *_TEST_SIZE))
    expected = conv2d_weight(x.double(), (outputs, inputs, 3, 3), gradient.double(), padding=1)
    return compute_weight_gradient(x, gradient), expected


def can_convolve(
    inputs: int,
    outputs: int,
    relu: bool = False,
    skip: bool = False,
    scheme: Scheme = SMALL_3X3,
    gated: bool = False,
    projected_channels: int = 0,
) -> bool:
    """Return whether `convolve` supports weights with these channel counts and passes its self-test."""
    result_channels = outputs // 2 if gated else outputs
    return (
        all(map(is_vectorizable, (inputs, outputs, result_channels)))
        and (not projected_channels or can_project(result_channels, projected_channels))
        and verify_kernel(_run_convolution_test, inputs, outputs, relu, skip, scheme, gated, projected_channels)
    )


def can_compute_weight_gradient(inputs: int, outputs: int) -> bool:
    """Return the same as `can_convolve` for `compute_weight_gradient`."""
    is_supported = is_vectorizable(inputs) and is_vectorizable(outputs)
    return is_supported and verify_kernel(_run_weight_gradient_test, inputs, outputs)
