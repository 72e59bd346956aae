"""The first design of `lite`, which checkpoints and runs of formats 1 and 2 hold. It must keep giving their results."""

from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rgbwfuse.kernels.convolution import Conv3x3
from rgbwfuse.kernels.strided import StridedConv, TransposedConv2x2
from rgbwfuse.kernels.strips import apply_in_strips
from rgbwfuse.networks.layers.basic import pack_planes
from rgbwfuse.networks.layers.stabilized import NoiseParameters
from rgbwfuse.networks.layers.unet import ResidualPair
from rgbwfuse.networks.network import Network, Width
from rgbwfuse.sensor.noise import apply_anscombe, invert_anscombe
from rgbwfuse.sensor.presets import FUSION
from rgbwfuse.storage.config import ConfigModel

_CHALLENGE_GRAIN = FUSION.frame_grain.rescaled(1 / FUSION.levels.span)
_FIXED_GRAIN = NoiseParameters(_CHALLENGE_GRAIN.shot, _CHALLENGE_GRAIN.read)  # assumed without `config.grain`
_MIN_GRAIN = NoiseParameters(2e-5, 1e-7)  # keeps a noiseless frame's stabilized values finite
_TYPICAL_SIGNAL, _NEAR_SATURATION = 0.1, 0.85  # fractions of the white level


class LiteV1Config(ConfigModel):
    widths: tuple[Width, Width, Width, Width] = (32, 64, 96, 128)
    white: bool = True  # false zeroes the white input, for ablations
    grain: bool = False  # true conditions it on the residual noise too, and lets it correct a frame without noise


def _apply_box_filter(x: Tensor, kernel_size: int) -> Tensor:
    return F.avg_pool2d(x, kernel_size, 1, kernel_size // 2, count_include_pad=False)


class LiteV1(Network):
    SIZES: ClassVar = {"small": LiteV1Config()}
    tile = 1216
    halo = 96

    def __init__(self, config: LiteV1Config) -> None:
        super().__init__(config)
        widths, self.takes_grain = config.widths, config.grain
        self.head = Conv3x3(16, widths[0], relu=True)
        self.encoders = nn.ModuleList([Conv3x3(widths[0], widths[0]), *map(ResidualPair, widths[1:])])
        self.downs = nn.ModuleList(StridedConv(fine, coarse, 2) for fine, coarse in pairwise(widths))
        self.coarse = nn.Conv2d(16, widths[-1], 1)
        self.ups = nn.ModuleList(TransposedConv2x2(coarse, fine) for fine, coarse in pairwise(widths))
        self.decoders = nn.ModuleList(map(ResidualPair, widths[:-1]))
        self.tail = Conv3x3(widths[0], 4)
        for parameter in self.tail.parameters():
            nn.init.zeros_(parameter)

    def encode(
        self, bayer: Tensor, white: Tensor, total: NoiseParameters, residual: NoiseParameters
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the stabilized Bayer planes, and the backbone's inputs at 1/2 and 1/16 size, in about -2..2."""
        planes = pack_planes(bayer, white if self.config.white else torch.zeros_like(white))
        saturated = ((F.avg_pool2d(planes, 2)[:, 4:].mean(1, keepdim=True) - _NEAR_SATURATION) * 8).clamp_min(0)
        level = apply_in_strips(lambda strip: apply_anscombe(strip, *total), planes)
        del planes
        quarter = F.avg_pool2d(level, 2)
        mean = F.avg_pool2d(quarter, 4)
        detail = F.interpolate(mean, scale_factor=8.0, mode="bilinear").sub_(level).mul_(-0.5)
        coarse = torch.cat([mean - _apply_box_filter(mean, 3), mean - _apply_box_filter(mean, 5)], 1) / 2

        # At a quarter size: each color's ratio to white, brightness, the noise, and where white saturates.
        local_mean = _apply_box_filter(quarter, 3).clamp_min(0)
        bright = (local_mean[:, 4:] if self.config.white else local_mean[:, :4]).mean(1, keepdim=True)
        ratio = ((local_mean[:, :4] + 1) / (bright + 2)).clamp_max(2)
        signal = invert_anscombe(bright, *total)
        strength = (total.compute_variance(signal) / residual.compute_variance(signal)).log()
        context = [ratio * 2 - 1.4, (bright + 1).log() / 2 - 1, signal.sqrt() * 2 - 1, strength / 2 - 1.5, saturated]
        # Channels-last planes concatenate much faster along their last axis.
        features = torch.cat([plane.permute(0, 2, 3, 1) for plane in context], 3).permute(0, 3, 1, 2)
        return level[:, :4], torch.cat([detail, F.interpolate(features, scale_factor=2.0)], 1), coarse

    def core(self, fine: Tensor, coarse: Tensor) -> Tensor:
        """Return the correction of the four Bayer planes, using only convolutions and ReLUs."""
        x, skips = self.head(fine), []
        for encoder, down in zip(self.encoders, self.downs, strict=False):
            skips.append(encoder(x))
            x = down(skips[-1])
        x = self.encoders[-1](x + self.coarse(coarse))
        for level in reversed(range(len(skips))):
            x = self.ups[level](x, skips.pop())
            x = self.decoders[level](x)
        return self.tail(x)

    def decode(self, level: Tensor, correction: Tensor, total: NoiseParameters, residual: NoiseParameters) -> Tensor:
        """Return the Bayer frame for the four stabilized Bayer planes `level` and their `correction`."""
        # Without grain conditioning, a noise-free input is returned unchanged.
        weight = 1
        if not self.takes_grain:
            weight = 1 - residual.compute_variance(_TYPICAL_SIGNAL) / total.compute_variance(_TYPICAL_SIGNAL)
        corrected = (correction.float() * (2 * weight)).add_(level)
        return F.pixel_shuffle(apply_in_strips(lambda strip: invert_anscombe(strip, *total), corrected), 2)

    def forward(self, bayer: Tensor, white: Tensor, noise: Tensor, grain: Tensor | None = None) -> Tensor:
        residual = _FIXED_GRAIN
        if grain is not None:
            residual = NoiseParameters(*(grain[:, index, None, None, None] + _MIN_GRAIN[index] for index in range(2)))
        total = NoiseParameters(*(noise[:, index, None, None, None] + residual[index] for index in range(2)))
        level, fine, coarse = self.encode(bayer, white, total, residual)
        return self.decode(level, self.core(fine, coarse), total, residual)
