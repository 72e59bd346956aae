"""Machine code for Winograd's convolution.

A square tile of outputs equals A' [(G w G') * (B' x B)] A, so a layer is one matrix product over channels for each
position of the transformed tile. Blocks of tiles pass through all stages while they stay in the cache. Every buffer is
float32, and images are (N, H, W, C).
"""

import math
from dataclasses import replace

from rgbwfuse.arrays import ceil_div
from rgbwfuse.kernels.jit import CACHE_LINE_FLOATS, Kernel, Value
from rgbwfuse.kernels.projection import emit_projection
from rgbwfuse.kernels.registers import RegisterBlock, add_outer_product, round_up_to_vectors
from rgbwfuse.kernels.winograd_schemes import Scheme, apply_separable
from rgbwfuse.kernels.winograd_tiles import CHANNEL_GROUP_SIZE, TileTransform, Tiling

GRADIENT_BLOCK_TILES = 64  # large, because each block reads and writes all the sums
_UNROLL_FACTOR = 4  # of a matrix product; the branch predictor then predicts the end of the short loop
_TILE_FLOATS = 8 * 8 * CHANNEL_GROUP_SIZE  # the largest tile between its two transforms
SCRATCH_FLOATS = 3 * _TILE_FLOATS  # one tile each of values, gates and the projection's inputs
_Region = tuple[Value, int, int]  # the address of its first pixel, its height and its channel count


def get_block_tile_count(registers: RegisterBlock, inputs: int, outputs: int) -> int:
    """Return the tiles per block. Small blocks stay in the cache, but every block reads all the weights."""
    if inputs * outputs >= 256 * 256:  # the transformed weights are far larger than the L2 cache
        return 96
    return 2 * registers.rows if inputs * outputs <= 64 * 128 else 24


def get_position_stride(floats: int) -> int:
    """Return the stride between the positions' matrices. One extra cache line avoids cache set conflicts."""
    return floats + CACHE_LINE_FLOATS


def build_filter_kernel(registers: RegisterBlock, scheme: Scheme, columns: int) -> Kernel:
    """Return a kernel that transforms strided weights to (positions, outputs / columns, inputs, columns)."""
    kernel, lanes = Kernel(3, 7), registers.get_lane_count(columns)
    weight, target, scratch = kernel.pointers
    outputs, inputs, output_stride, input_stride, row_stride, column_stride, stride = kernel.integers
    with kernel.loop(outputs, columns) as first, kernel.loop(inputs) as channel, kernel.loop(columns, lanes) as lane:
        origin = weight + ((first + lane) * output_stride + channel * input_stride)
        with kernel.loop(scheme.kernel_size) as x:
            addresses = [origin + (row_stride * y + column_stride * x) for y in range(scheme.kernel_size)]
            values = [address.gather(lanes, output_stride) for address in addresses]
            for row, value in enumerate(scheme.transform_filter(values)):
                (scratch + (x + row * scheme.kernel_size) * lanes).store(value)
        with kernel.loop(scheme.input_size) as y:
            values = [(scratch + (y * scheme.kernel_size + x) * lanes).load(lanes) for x in range(scheme.kernel_size)]
            address = target + (y * scheme.input_size * stride + first * inputs + channel * columns + lane)
            for column, value in enumerate(scheme.transform_filter(values)):
                (address + stride * column).store(value)
    return kernel


def _get_prefetch_range(tiling: Tiling, region: _Region, block: int, position: Value) -> tuple[Value, int]:
    """Return the address and length in floats of the part of a block's pixels to prefetch at `position`."""
    origin, height, channels = region
    ranges_per_row = tiling.scheme.position_count // height
    row, floats = position // ranges_per_row, ceil_div(block * tiling.scheme.tile * channels, ranges_per_row)
    start = row.minimum(height - 1) * tiling.width * channels + (position - row * ranges_per_row) * floats
    return origin + start, floats


def build_convolution_kernel(
    registers: RegisterBlock,
    scheme: Scheme,
    inputs: int,
    outputs: int,
    relu: bool,
    skip: bool,
    gated: bool,
    projected_channels: int,
) -> Kernel:
    """Return a kernel that convolves, adds the bias and an optional skip connection, and optionally applies ReLU.

    If `gated`, the result is the first half of the outputs times the second half, which is clipped to 0..1, or
    with `relu` only at 0. Unless `projected_channels` is 0, the kernel stores a 1x1 convolution to that many channels.
    The kernel computes `count` tiles from tile `begin`, whose first pixel is stored at `result`.
    """
    kernel = Kernel(10, 5)
    source, weights, bias, addend, result, product, scratch, zeros, discard, projection = kernel.pointers
    height, width, begin, count, is_non_temporal = kernel.integers
    bypass_cache = kernel.make_condition(False) if projected_channels else is_non_temporal.is_nonzero()
    result_channels = outputs // 2 if gated else outputs
    stored_channels = projected_channels or result_channels
    outputs = round_up_to_vectors(outputs)
    tiling, block = Tiling(scheme, height, width), get_block_tile_count(registers, inputs, outputs)
    target = result + tiling.locate_tile(begin)[2] * -stored_channels
    rows, columns, steps = registers.rows, registers.get_column_count(outputs), math.gcd(inputs, _UNROLL_FACTOR)
    stride = get_position_stride(block * max(inputs, outputs))
    # Each position's product overwrites the previous position's input, which halves the cache footprint.
    input_tiles = product + stride

    def read_tile(tile: Value, slot: Value) -> None:
        tile_transform = TileTransform(kernel, scratch, scheme.input_size, inputs, registers)
        pixels = tiling.make_column_pointers(tile, tiling.input_offsets, source, inputs, zeros)
        tile_transform.apply(scheme.transform_input, pixels, input_tiles + slot * inputs, stride)

    def multiply(position: Value, tiles: Value, prefetch_ranges: list[tuple[Value, int]]) -> None:
        """Emit the matrix product. Each inner iteration also prefetches an equal part of `prefetch_ranges`."""
        iteration_count = inputs // steps
        total_iterations = (outputs // columns) * (block // rows) * iteration_count
        ranges = [(start, ceil_div(floats, total_iterations)) for start, floats in prefetch_ranges]
        with kernel.loop(outputs, columns) as column, kernel.loop(tiles, rows) as slot:
            left = input_tiles + (position * stride + slot * inputs)
            right = weights + (position * get_position_stride(inputs * outputs) + column * inputs)
            register_block = column // columns * (block // rows) + slot // rows
            block_ranges = [(start + register_block * (iteration_count * floats), floats) for start, floats in ranges]
            sums = [kernel.make_zeros(columns)] * rows
            with kernel.loop(iteration_count, 1, sums) as iteration:
                for start, floats in block_ranges:
                    for line in range(0, floats, CACHE_LINE_FLOATS):
                        (start + iteration * floats + line).prefetch()
                factors, vectors = left + iteration * steps, right + iteration * (steps * columns)
                for step in range(steps):
                    add_outer_product(sums, factors + step, inputs, vectors + step * columns, columns)
            address = product + (position * stride + slot * outputs + column)
            for row, total in enumerate(sums):
                (address + row * outputs).store(total)

    def write_tile(tile: Value, slot: Value) -> None:
        tile_transform = TileTransform(kernel, scratch, scheme.input_size, result_channels, registers)
        gates = replace(tile_transform, scratch=scratch + _TILE_FLOATS)
        get_row_pointers = tiling.make_row_pointers(tile)
        projection_inputs = [scratch + (2 * _TILE_FLOATS + column * result_channels) for column in range(scheme.tile)]

        def get_product_pointers(column: Value) -> list[Value]:
            top = product + (slot * outputs + column * stride)
            return [top + row * scheme.input_size * stride for row in range(scheme.input_size)]

        def compute_outputs(half: TileTransform, row: Value, lane: Value, channel: Value) -> list[Value]:
            values = half.load_row(row, lane)
            values[1] += (bias + channel).load(half.lanes)  # the point 1 has weight 1 in every output
            return scheme.transform_output(values)

        with kernel.loop(result_channels, tile_transform.group) as first:
            tile_transform.transform_columns(scheme.transform_output, get_product_pointers, first)
            if gated:
                gates.transform_columns(scheme.transform_output, get_product_pointers, first + result_channels)
            with kernel.loop(scheme.tile) as row:
                stored_pixels = get_row_pointers(row, target, stored_channels, discard)
                pixels = projection_inputs if projected_channels else stored_pixels
                skip_pixels = get_row_pointers(row, addend, result_channels, zeros) if skip else []
                with kernel.loop(tile_transform.group, tile_transform.lanes) as lane:
                    channel = first + lane
                    values = compute_outputs(tile_transform, row, lane, channel)
                    if gated:
                        logits = compute_outputs(gates, row, lane, channel + result_channels)
                        values = [
                            x * gate.clamp(0, None if relu else 1) for x, gate in zip(values, logits, strict=True)
                        ]
                    for column, value in enumerate(values):
                        value = value + (skip_pixels[column] + channel).load(tile_transform.lanes) if skip else value
                        (pixels[column] + channel).store_result(value.clamp(0, None) if relu else value, bypass_cache)
                if projected_channels:
                    projected = emit_projection(kernel, pixels, projection, result_channels, projected_channels)
                    for pixel, value in zip(stored_pixels, projected, strict=True):
                        pixel.store(value)

    with kernel.loop(count, block) as tile_offset:
        first, tiles = begin + tile_offset, (count - tile_offset).minimum(block)
        with kernel.loop(tiles) as slot:
            read_tile(first + slot, slot)
        read_next = source + (tiling.locate_tile(first + block)[2] + width * tiling.input_offsets.start) * inputs
        first_pixel = tiling.locate_tile(first)[2]
        regions = [(read_next, scheme.input_size, inputs)]
        write_next = bypass_cache.select(source, target + first_pixel * stored_channels)  # or lines that stay cached
        regions += [(write_next, scheme.tile, stored_channels)]
        regions += [(addend + first_pixel * result_channels, scheme.tile, result_channels)] if skip else []
        with kernel.loop(scheme.position_count) as position:
            multiply(position, tiles, [_get_prefetch_range(tiling, region, block, position) for region in regions])
        with kernel.loop(tiles) as slot:
            write_tile(first + slot, slot)
    return kernel


def build_weight_gradient_kernel(registers: RegisterBlock, scheme: Scheme, inputs: int, outputs: int) -> Kernel:
    """Return a kernel for G' [sum over `count` tiles of (A dy A') * (B' x B)] G, as (outputs, K, K, inputs)."""
    kernel = Kernel(8, 3)
    source, gradient, target, input_tiles, gradient_tiles, totals, scratch, zeros = kernel.pointers
    height, width, count = kernel.integers
    tiling = Tiling(scheme, height, width)
    lanes, columns = registers.get_lane_count(inputs), registers.get_column_count(inputs)
    rows = next(rows for rows in range(registers.rows, 0, -1) if outputs % rows == 0)
    source_stride = get_position_stride(GRADIENT_BLOCK_TILES * inputs)
    gradient_stride = get_position_stride(GRADIENT_BLOCK_TILES * outputs)
    totals_stride = get_position_stride(outputs * inputs)

    with kernel.loop(count, GRADIENT_BLOCK_TILES) as first:
        tiles = (count - first).minimum(GRADIENT_BLOCK_TILES)

        with kernel.loop(tiles) as tile:
            for transform, offsets, image, channels, matrices, stride in (
                (scheme.transform_input, tiling.input_offsets, source, inputs, input_tiles, source_stride),
                (scheme.evaluate, range(scheme.tile), gradient, outputs, gradient_tiles, gradient_stride),
            ):
                tile_transform = TileTransform(kernel, scratch, len(offsets), channels, registers)
                pixels = tiling.make_column_pointers(first + tile, offsets, image, channels, zeros)
                tile_transform.apply(transform, pixels, matrices + tile * channels, stride)

        with (
            kernel.loop(scheme.position_count) as position,
            kernel.loop(outputs, rows) as output,
            kernel.loop(inputs, columns) as column,
        ):
            left = gradient_tiles + (position * gradient_stride + output)
            right = input_tiles + (position * source_stride + column)
            address = totals + (position * totals_stride + output * inputs + column)
            sums = [kernel.make_zeros(columns)] * rows
            with kernel.loop(tiles, 1, sums) as tile:
                add_outer_product(sums, left + tile * outputs, 1, right + tile * inputs, columns)
            for row, total in enumerate(sums):
                partial_sum = first.is_less_than(1).select(zeros, address + row * inputs)
                (address + row * inputs).store(total + partial_sum.load(columns))

    with kernel.loop(outputs) as output, kernel.loop(inputs, lanes) as channel:
        address = totals + (output * inputs + channel)
        grid = [(address + position * totals_stride).load(lanes) for position in range(scheme.position_count)]
        for tap, value in enumerate(apply_separable(scheme.transform_filter_gradient, grid)):
            (target + ((output * scheme.kernel_size**2 + tap) * inputs + channel)).store(value)
    return kernel
