"""Basic layers that several networks share. Tensors are (N, C, H, W)."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn


def build_conv(inputs: int, outputs: int, kernel_size: int = 3, bias: bool = True, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel_size, padding=kernel_size // 2, bias=bias, groups=groups)


def pack_planes(bayer: Tensor, white: Tensor) -> Tensor:
    """Return both frames as eight half-size planes, the Bayer ones first."""
    planes = [frame[:, 0, row::2, column::2] for frame in (bayer, white) for row in (0, 1) for column in (0, 1)]
    return torch.stack(planes, 3).permute(0, 3, 1, 2)  # channels-last in one pass


def stack_blocks(count: int, build_block: Callable[[int], nn.Module]) -> nn.Sequential:
    return nn.Sequential(*map(build_block, range(count)))


class ChannelNorm(nn.LayerNorm):
    """Layer normalization over each pixel's channels."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def build_residual_block(width: int) -> Residual:
    return Residual(build_conv(width, width), nn.LeakyReLU(0.2), build_conv(width, width))


class SkipMerge(nn.Module):
    """Upsample, then add the skip, or with `merge` concatenate it and pass both through that."""

    def __init__(self, up: nn.Module, merge: nn.Module | None = None) -> None:
        super().__init__()
        self.up, self.merge = up, merge

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return self.up(x) + skip if self.merge is None else self.merge(torch.cat([self.up(x), skip], 1))


Level = tuple[nn.Module, nn.Module, SkipMerge, nn.Module]


class EncoderDecoder(nn.Module):
    """Each level, finest first, is (encoder, down, join, decoder)."""

    def __init__(self, levels: Iterable[Level], middle: nn.Module) -> None:
        super().__init__()
        self.encoders, self.downs, self.joins, self.decoders = map(nn.ModuleList, zip(*levels, strict=True))
        self.middle = middle

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for encoder, down in zip(self.encoders, self.downs, strict=True):
            skips.append(encoder(x))
            x = down(skips[-1])
        x = self.middle(x)
        for level in reversed(range(len(skips))):
            x = self.decoders[level](self.joins[level](x, skips.pop()))
        return x
