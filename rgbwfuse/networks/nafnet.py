"""NAFNet (Chen et al. 2022), as team HIT-IIL entered it, on the eight packed planes."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from rgbwfuse.networks.layers.basic import ChannelNorm, EncoderDecoder, Level, SkipMerge, build_conv, stack_blocks
from rgbwfuse.networks.layers.local import LocalMean
from rgbwfuse.networks.network import BlindConfig, Depth, Depths, PackedNetwork, Width


class NafConfig(BlindConfig):
    width: Width = 32
    encoder: Depths = (2, 2, 4, 8)
    middle: Depth = 24
    decoder: Depth = 2
    skip: bool = False  # add the input to the output


class _Gate(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, 1)
        return first * second


class NafBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        hidden_width = 2 * width
        expand = build_conv(width, hidden_width, 1)
        depthwise = build_conv(hidden_width, hidden_width, groups=hidden_width)
        self.spatial = nn.Sequential(ChannelNorm(width, 1e-6), expand, depthwise, _Gate())
        self.channel_weights = nn.Sequential(LocalMean(), build_conv(width, width, 1))
        self.project = build_conv(width, width, 1)
        self.feed = nn.Sequential(
            ChannelNorm(width, 1e-6), build_conv(width, hidden_width, 1), _Gate(), build_conv(width, width, 1)
        )
        self.beta, self.gamma = (nn.Parameter(torch.zeros(width, 1, 1)) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        y = self.spatial(x)
        x = x + self.project(y * self.channel_weights(y)) * self.beta
        return x + self.feed(x) * self.gamma


class NafNet(PackedNetwork):
    SIZES: ClassVar = {
        "small": NafConfig(width=24, encoder=(1, 1), middle=2, decoder=1, skip=True, compand=True),
        "paper": NafConfig(),
    }

    def __init__(self, config: NafConfig) -> None:
        super().__init__(config)
        self.multiple = 2 << len(config.encoder)
        self.halo = 96 if len(config.encoder) < 3 else 128

        def build_blocks(count: int, width: int) -> nn.Module:
            return stack_blocks(count, lambda _: NafBlock(width))

        def build_level(width: int, depth: int) -> Level:
            up = nn.Sequential(build_conv(2 * width, 4 * width, 1, bias=False), nn.PixelShuffle(2))
            encoder, down = build_blocks(depth, width), nn.Conv2d(width, 2 * width, 2, 2)
            return encoder, down, SkipMerge(up), build_blocks(config.decoder, width)

        self.head = build_conv(8, config.width)
        levels = [build_level(config.width << index, depth) for index, depth in enumerate(config.encoder)]
        self.body = EncoderDecoder(levels, build_blocks(config.middle, config.width << len(levels)))
        self.tail = build_conv(config.width, 4)
        if config.skip:
            self.start_as_identity()

    def restore(self, bayer: Tensor, white: Tensor) -> Tensor:
        return super().restore(bayer, white) if self.config.skip else self.predict(bayer, white)
