"""SG-SFCN (team BIVLab): Swin stems guide blocks that fuse the inputs in the image and Fourier domains."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rgbwfuse.networks.layers.attention import build_swin_layers
from rgbwfuse.networks.layers.basic import build_conv, build_residual_block
from rgbwfuse.networks.layers.local import GlobalLayer
from rgbwfuse.networks.network import BlindConfig, BlindNetwork, Depth, Width, Window


class SgSfcnConfig(BlindConfig):
    width: Width = 160
    stem_layers: Depth = 4
    blocks: Depth = 12
    window: Window = 8


class _Fourier(GlobalLayer):
    """1x1 convolutions on the real and imaginary parts of the spectrum, which is taken in float32."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = nn.Sequential(
            build_conv(2 * width, width, 1, bias=False), nn.LeakyReLU(0.2), build_conv(width, 2 * width, 1, bias=False)
        )

    def _filter_spectrum(self, x: Tensor) -> Tensor:
        spectrum = torch.fft.rfft2(x.float(), norm="forward")
        real, imaginary = self.mix(torch.cat([spectrum.real, spectrum.imag], 1).to(x.dtype)).float().chunk(2, 1)
        return torch.fft.irfft2(torch.complex(real, imaginary), x.shape[2:], norm="forward").to(x.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.apply_in_windows(self._filter_spectrum, x).contiguous(memory_format=torch.channels_last)


class _SpatialFrequencyBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.guide = build_conv(2 * width, 2 * width, 1)
        self.spatial, self.frequency = build_residual_block(width), _Fourier(width)
        self.merge = build_conv(2 * width, width, 1)

    def forward(self, x: Tensor, stems: Tensor) -> Tensor:
        scale, shift = self.guide(stems).chunk(2, 1)
        guided = x * (2 * scale.sigmoid()) + shift
        return x + self.merge(torch.cat([self.spatial(guided), self.frequency(guided)], 1))


class SgSfcn(BlindNetwork):
    SIZES: ClassVar = {
        "small": SgSfcnConfig(width=16, stem_layers=1, blocks=3, window=4, compand=True),
        "paper": SgSfcnConfig(),
    }
    halo = 96

    def __init__(self, config: SgSfcnConfig) -> None:
        super().__init__(config)
        width, window = config.width, config.window
        self.multiple = 2 * window
        depth, heads = config.stem_layers, max(width // 32, 1)
        self.bayer, self.white = (
            nn.Sequential(nn.PixelUnshuffle(2), build_conv(4, width), build_swin_layers(depth, width, heads, window))
            for _ in range(2)
        )
        self.join = build_conv(2 * width, width, 1)
        self.blocks = nn.ModuleList(_SpatialFrequencyBlock(width) for _ in range(config.blocks))
        self.tail = build_conv(width, 4)
        self.start_as_identity()

    def restore(self, bayer: Tensor, white: Tensor) -> Tensor:
        stems = torch.cat([self.bayer(bayer), self.white(white)], 1)
        x = self.join(stems)
        for block in self.blocks:
            x = block(x, stems)
        return bayer + F.pixel_shuffle(self.tail(x), 2)
