"""Dual branch (team jzsherlock): a branch for each input, then residual-in-residual dense blocks (Wang et al. 2018)."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rgbwfuse.networks.layers.basic import build_conv, build_residual_block, stack_blocks
from rgbwfuse.networks.network import BlindConfig, BlindNetwork, Depth, Width


class DualBranchConfig(BlindConfig):
    width: Width = 64
    growth: Width = 32
    branch_blocks: Depth = 3
    dense_groups: Depth = 16
    clip: bool = False  # clamp the inputs to 0..1, as the team's loader does


class DenseBlock(nn.Module):
    def __init__(self, width: int, growth: int) -> None:
        super().__init__()
        layers = [build_conv(width + index * growth, growth if index < 4 else width) for index in range(5)]
        for layer in layers:
            nn.init.normal_(layer.weight, std=0.1 * (2 / (9 * layer.in_channels)) ** 0.5)
            nn.init.zeros_(layer.get_parameter("bias"))
        self.layers, self.last = nn.ModuleList(layers[:4]), layers[4]

    def forward(self, x: Tensor) -> Tensor:
        features = x
        for layer in self.layers:
            features = torch.cat([features, F.leaky_relu(layer(features), 0.2)], 1)
        return x + 0.2 * self.last(features)


class Rrdb(nn.Module):
    def __init__(self, width: int, growth: int) -> None:
        super().__init__()
        self.blocks = stack_blocks(3, lambda _: DenseBlock(width, growth))

    def forward(self, x: Tensor) -> Tensor:
        return x + 0.2 * self.blocks(x)


class DualBranch(BlindNetwork):
    SIZES: ClassVar = {
        "small": DualBranchConfig(width=16, growth=8, branch_blocks=1, dense_groups=1, compand=True),
        "paper": DualBranchConfig(),
    }
    multiple = 2

    def __init__(self, config: DualBranchConfig) -> None:
        super().__init__(config)
        width = config.width
        self.halo = min(4 * config.branch_blocks + 30 * config.dense_groups + 10, 128)
        first, second = (stack_blocks(config.branch_blocks, lambda _: build_residual_block(width)) for _ in range(2))
        self.bayer = nn.Sequential(nn.PixelUnshuffle(2), build_conv(4, width), first)
        self.white = nn.Sequential(build_conv(1, width), second, nn.AvgPool2d(2))
        self.trunk = nn.Sequential(
            build_conv(2 * width, width), stack_blocks(config.dense_groups, lambda _: Rrdb(width, config.growth))
        )
        self.up = nn.Sequential(
            build_conv(width, width), nn.LeakyReLU(0.2), build_conv(width, 4 * width), nn.PixelShuffle(2)
        )
        self.tail = build_conv(width, 4)
        self.start_as_identity()

    def forward(self, bayer: Tensor, white: Tensor) -> Tensor:
        if self.config.clip:
            bayer, white = bayer.clamp(0, 1), white.clamp(0, 1)
        return super().forward(bayer, white)

    def restore(self, bayer: Tensor, white: Tensor) -> Tensor:
        planes = self.tail(self.up(self.trunk(torch.cat([self.bayer(bayer), self.white(white)], 1))))
        return bayer + F.pixel_shuffle(F.pixel_unshuffle(planes, 2)[:, ::5], 2)  # channel n at CFA site n
