"""A 1x1 convolution to a few channels, which a kernel applies to its outputs while they are in the L1 cache.

One vector holds the partial sums of one pixel: for each output, one lane for each of a group of adjacent inputs.
"""

import operator
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional as F

from rgbwfuse.kernels.jit import Kernel, Value
from rgbwfuse.kernels.winograd_tiles import CHANNEL_GROUP_SIZE

_LANE_COUNT = 16


def _get_group_size(outputs: int) -> int:
    """Return the number of inputs that share a vector: the largest power of two that leaves lanes for `outputs`."""
    return _LANE_COUNT >> (outputs - 1).bit_length()


def can_project(inputs: int, outputs: int) -> bool:
    """Return whether `emit_projection` supports these channel counts. The inputs must be computed in one group."""
    return inputs <= CHANNEL_GROUP_SIZE and outputs <= _LANE_COUNT and inputs % _get_group_size(outputs) == 0


def pack_projection(weight: Tensor, bias: Tensor) -> Tensor:
    """Return (outputs, inputs, 1, 1) `weight` as one vector for each group of inputs, followed by `bias`."""
    group_size = _get_group_size(len(weight))
    padded = F.pad(weight.flatten(1), (0, 0, 0, _LANE_COUNT // group_size - len(weight)))
    return torch.cat([padded.unflatten(1, (-1, group_size)).transpose(0, 1).flatten(), bias])


def emit_projection(kernel: Kernel, pixels: Sequence[Value], packed: Value, inputs: int, outputs: int) -> list[Value]:
    """Return the `outputs` channels of the pixel at each address in `pixels`. `packed` is from `pack_projection`."""
    group_size = _get_group_size(outputs)
    padded_outputs = _LANE_COUNT // group_size
    repeated_lanes = list(range(group_size)) * padded_outputs
    sums = [kernel.make_zeros(_LANE_COUNT)] * len(pixels)
    with kernel.loop(inputs, group_size, sums) as channel:
        weights = (packed + channel * padded_outputs).load(_LANE_COUNT)
        groups = [(pixel + channel).load(group_size).shuffle(repeated_lanes) for pixel in pixels]
        sums[:] = [group * weights + total for group, total in zip(groups, sums, strict=True)]
    bias = (packed + inputs * padded_outputs).load(outputs)
    lanes_by_input = [range(index, outputs * group_size, group_size) for index in range(group_size)]
    return [reduce(operator.add, map(total.shuffle, lanes_by_input), bias) for total in sums]
