"""Lite: the default network for stills, small enough for a camera.

It is conditioned on the noise level and takes details scaled to unit noise at three scales, so one set of weights
serves every gain and sensor. `encode` and `decode` have no weights; the backbone `core` between them is a U-Net.
"""

from typing import Annotated, ClassVar, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor
from torch.nn import functional as F

from rgbwfuse.kernels.pointwise import fuse_pointwise
from rgbwfuse.networks.layers import stabilized
from rgbwfuse.networks.layers.stabilized import BLOCK_SIZE, CONTEXT_PLANE_COUNT, PLANE_COUNT, StabilizedFrame
from rgbwfuse.networks.layers.unet import UNet
from rgbwfuse.networks.network import Depth, Network, Width
from rgbwfuse.storage.config import ConfigModel


class LiteConfig(ConfigModel):
    """The `UNet`'s shape. With three widths it starts at a quarter of the frame's size, and with four at a half."""

    widths: Annotated[tuple[Width, ...], Field(min_length=3, max_length=4)] = (32, 32, 64, 96)
    encoders: tuple[Depth, ...] = (0, 4, 4, 4)
    decoders: tuple[Depth, ...] = (2, 4, 4)
    gated: bool = True
    white: bool = True  # false zeroes the white input, for Bayer sensors and ablations
    remosaic: bool = False  # true lets it correct a frame that has no noise
    protect_detail: bool = False  # for fusion: true limits the correction at point lights and in aliased texture

    @model_validator(mode="after")
    def _check_level_count(self) -> Self:
        if not len(self.widths) == len(self.encoders) == len(self.decoders) + 1:
            raise ValueError("encoders needs a number for each of the widths, and decoders for all but the last")
        return self


def _subtract_local_mean(mean: Tensor, kernel_size: int) -> Tensor:
    return mean - F.avg_pool2d(mean, kernel_size, 1, kernel_size // 2, count_include_pad=False)


def compute_coarse_details(mean: Tensor, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return the block details and the backbone's coarsest input. `scale` normalizes each block to unit noise."""
    downsampled = F.avg_pool2d(mean, 2)
    # A mean of n samples has 1 / sqrt(n) of the noise. The gains offset half of that, since coarse detail is stronger.
    middle, coarse = _subtract_local_mean(mean, 3) * 2, _subtract_local_mean(downsampled, 5) * 4
    if scale is not None:
        middle, coarse = middle * scale, coarse * F.avg_pool2d(scale, 2)
    return middle, stabilized.compute_guided_detail(coarse, downsampled)


@fuse_pointwise(BLOCK_SIZE)
def _encode(
    level: Tensor, mean: Tensor, negative_mean: Tensor, middle: Tensor, conditioning: Tensor
) -> tuple[Tensor, Tensor]:
    smooth = stabilized.upsample_bilinear(mean)
    detail = stabilized.compute_guided_detail(middle, mean)
    blocks = torch.cat([detail, stabilized.compute_context_features(mean, negative_mean, conditioning)], 1)
    return stabilized.compute_guided_detail(level - smooth, smooth), blocks


@fuse_pointwise(BLOCK_SIZE)
def _decode(level: Tensor, mean: Tensor, output: Tensor, weights: Tensor, conditioning: Tensor) -> Tensor:
    estimate = stabilized.reconstruct_bayer(level, mean, output)
    texture_weight = weights[:, 1:] * stabilized.compute_low_noise_weight(conditioning)
    estimate = stabilized.attenuate_in_texture(level, mean, estimate, texture_weight)
    return stabilized.to_bayer(level, mean, estimate, weights, conditioning)


class StabilizedNetwork(Network):
    """The base of `lite` and `live`. `inputs` and `outputs` are the backbone's channel counts."""

    takes_grain = True

    def __init__(self, config: LiteConfig, inputs: tuple[int, int, int], outputs: int) -> None:
        super().__init__(config)
        self.core = UNet(inputs, outputs, config.widths, config.encoders, config.decoders, config.gated)

    def compute_stabilized_frame(self, bayer: Tensor, white: Tensor, conditioning: Tensor) -> StabilizedFrame:
        white = white if self.config.white else torch.zeros_like(white)
        return StabilizedFrame(*stabilized.compute_stabilized_planes(bayer, white, conditioning))

    def compute_blend_weights(self, conditioning: Tensor) -> Tensor:
        """Return the `weights` of `to_bayer`. The output's weight is 0 for a noise-free pair, and 1 for remosaic."""
        fraction, config = stabilized.compute_noise_fraction(conditioning), self.config
        output_weight = torch.ones_like(fraction) if config.remosaic else fraction.sqrt()
        is_bounded = config.protect_detail and not config.remosaic  # a mosaic's errors are not only noise
        return torch.cat([output_weight, torch.full_like(fraction, is_bounded)], 1)


class Lite(StabilizedNetwork):
    SIZES: ClassVar = {"small": LiteConfig()}
    tile = 1216
    halo = 96

    def __init__(self, config: LiteConfig) -> None:
        super().__init__(config, (PLANE_COUNT, PLANE_COUNT + CONTEXT_PLANE_COUNT, PLANE_COUNT), 12)

    def encode(self, frame: StabilizedFrame, conditioning: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the backbone's inputs, at a half, an eighth and a sixteenth of the frame's size."""
        middle, coarse = compute_coarse_details(frame.mean)
        return *_encode(*frame, middle, conditioning), coarse

    def decode(self, frame: StabilizedFrame, output: Tensor, conditioning: Tensor) -> Tensor:
        return _decode(frame.level, frame.mean, output.float(), self.compute_blend_weights(conditioning), conditioning)

    def forward(self, bayer: Tensor, white: Tensor, noise: Tensor, grain: Tensor) -> Tensor:
        conditioning = stabilized.pack_noise_conditioning(noise, grain)
        frame = self.compute_stabilized_frame(bayer, white, conditioning)
        return self.decode(frame, self.core(*self.encode(frame, conditioning)), conditioning)


class Large(Lite):
    """The design of `lite`, at the largest size that fits 160,000 MACs per pixel and 16 MB."""

    SIZES: ClassVar = {"small": LiteConfig(widths=(64, 96, 128, 128), encoders=(2, 6, 4, 6), decoders=(4, 6, 4))}
    tile = 912
