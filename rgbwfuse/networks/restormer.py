"""Restormer (Zamir et al. 2022), team LLCKP's network, on the eight packed planes. Attention is across channels."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rgbwfuse.networks.layers.attention import check_heads
from rgbwfuse.networks.layers.basic import EncoderDecoder, Level, Residual, SkipMerge, build_conv, stack_blocks
from rgbwfuse.networks.layers.local import GlobalLayer
from rgbwfuse.networks.network import BlindConfig, Depth, Depths, PackedNetwork, Width


class RestormerConfig(BlindConfig):
    width: Width = 48
    depths: Depths = (4, 6, 6)
    middle: Depth = 8
    refinement: Depth = 4


class _ScaleNorm(nn.Module):
    """Divides by the standard deviation over channels, without subtracting the mean."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        x_float = x.float()
        variance = (x_float - x_float.mean(1, keepdim=True)).square().mean(1, keepdim=True)
        return (x_float * (variance + 1e-5).rsqrt()).to(x.dtype) * self.weight


def _build_expansion(inputs: int, outputs: int) -> nn.Sequential:
    pointwise = build_conv(inputs, outputs, 1, bias=False)
    return nn.Sequential(pointwise, build_conv(outputs, outputs, bias=False, groups=outputs))


class _ChannelAttention(GlobalLayer):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        check_heads(width, heads)
        self.temperature = nn.Parameter(torch.ones(heads, 1, 1))

    def _compute_attention(self, x: Tensor) -> Tensor:
        query, key, value = x.flatten(2).unflatten(1, (3, len(self.temperature), -1)).unbind(1)
        # Scaled to unit length first, and in float32, so that sums over many pixels fit half precision.
        query, key = (F.normalize(part.float(), dim=-1).to(x.dtype) for part in (query, key))
        weights = (query @ key.mT * self.temperature).softmax(-1)
        mixed = value.mT @ weights.mT.to(value.dtype)
        return mixed.transpose(1, 2).flatten(2).unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.apply_in_windows(self._compute_attention, x)


class _GeluGate(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, 1)
        return F.gelu(first.contiguous(memory_format=torch.channels_last)) * second


def build_restormer_block(width: int, heads: int) -> nn.Sequential:
    hidden = int(2.66 * width)
    expansion = _build_expansion(width, 3 * width)
    attention = (expansion, _ChannelAttention(width, heads), build_conv(width, width, 1, bias=False))
    feed = (_build_expansion(width, 2 * hidden), _GeluGate(), build_conv(hidden, width, 1, bias=False))
    return nn.Sequential(Residual(_ScaleNorm(width), *attention), Residual(_ScaleNorm(width), *feed))


class Restormer(PackedNetwork):
    SIZES: ClassVar = {
        "small": RestormerConfig(width=16, depths=(1, 1), middle=2, refinement=0, compand=True),
        "paper": RestormerConfig(),
    }
    halo = 96

    def __init__(self, config: RestormerConfig) -> None:
        super().__init__(config)
        self.multiple = 2 << len(config.depths)

        def build_blocks(count: int, width: int, heads: int) -> nn.Module:
            return stack_blocks(count, lambda _: build_restormer_block(width, heads))

        def build_level(index: int, depth: int) -> Level:
            width, heads = config.width << index, 1 << index
            down = nn.Sequential(build_conv(width, width // 2, bias=False), nn.PixelUnshuffle(2))
            up = nn.Sequential(build_conv(2 * width, 4 * width, bias=False), nn.PixelShuffle(2))
            join = SkipMerge(up, build_conv(2 * width, width, 1, bias=False) if index else nn.Identity())
            decoder_depth, decoder_width = (depth, width) if index else (depth + config.refinement, 2 * width)
            decoder = build_blocks(decoder_depth, decoder_width, heads)
            return build_blocks(depth, width, heads), down, join, decoder

        level_count = len(config.depths)
        self.head = build_conv(8, config.width, bias=False)
        levels = map(build_level, range(level_count), config.depths, strict=True)
        self.body = EncoderDecoder(levels, build_blocks(config.middle, config.width << level_count, 1 << level_count))
        self.tail = build_conv(2 * config.width, 4, bias=False)
        self.start_as_identity()
