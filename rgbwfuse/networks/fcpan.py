"""FCPAN (team BITSpectral): deep feature fusion, then U-shaped Swin modules with attention across patches."""

from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from rgbwfuse.networks.layers.attention import (
    TransformerBlock,
    build_feed_forward,
    build_linear,
    build_swin_layers,
    compute_attention,
    from_windows,
    to_windows,
)
from rgbwfuse.networks.layers.basic import (
    EncoderDecoder,
    Level,
    Residual,
    SkipMerge,
    build_conv,
    build_residual_block,
    stack_blocks,
)
from rgbwfuse.networks.layers.local import GlobalLayer
from rgbwfuse.networks.network import BlindConfig, Depth, Depths, PackedNetwork, Width, Window


class FcpanConfig(BlindConfig):
    width: Width = 96
    fusion_blocks: Depth = 3
    modules: Annotated[int, Field(ge=1, le=16)] = 4
    depths: Depths = (2, 2)
    middle: Depth = 2
    window: Window = 8


class _FeatureFusion(nn.Module):
    """Features of each input, with the white ones gated by both."""

    def __init__(self, width: int, blocks: int) -> None:
        super().__init__()
        self.bayer, self.white = (
            nn.Sequential(build_conv(4, width), stack_blocks(blocks, lambda _: build_residual_block(width)))
            for _ in range(2)
        )
        self.gate = nn.Sequential(build_conv(2 * width, width, 1), nn.Sigmoid())

    def forward(self, planes: Tensor) -> Tensor:
        bayer, white = self.bayer(planes[:, :4]), self.white(planes[:, 4:])
        return bayer + white * self.gate(torch.cat([bayer, white], 1))


class _CrossPatchAttention(GlobalLayer):
    """Each 2x2 patch's mean is one token. All tokens attend to each other, and each result goes to its whole patch."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.project, self.output = heads, build_linear(width, 3 * width), build_linear(width, width)

    def _compute_attention(self, x: Tensor) -> Tensor:
        query, key, value = x.flatten(2).mT.chunk(3, -1)
        return compute_attention(query, key, value, self.heads).mT.unflatten(2, x.shape[2:])

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.project(to_windows(x, 2).mean(2)).mT.unflatten(2, (x.shape[1] // 2, -1))
        mixed = self.output(self.apply_in_windows(self._compute_attention, tokens).flatten(2).mT)
        return from_windows(mixed[:, :, None].expand(-1, -1, 4, -1), 2, x.shape[1])


class Fcpan(PackedNetwork):
    SIZES: ClassVar = {
        "small": FcpanConfig(width=16, fusion_blocks=1, modules=1, depths=(1, 2), window=4, compand=True),
        "paper": FcpanConfig(),
    }
    halo = 96

    def __init__(self, config: FcpanConfig) -> None:
        super().__init__(config)
        window_size, level_count = config.window, len(config.depths)
        self.multiple = 2 * window_size << level_count

        def build_level(index: int, depth: int) -> Level:
            width = config.width << index
            encoder, decoder = (build_swin_layers(depth, width, 2 << index, window_size) for _ in range(2))
            down, up = nn.Conv2d(width, 2 * width, 2, 2), nn.ConvTranspose2d(2 * width, width, 2, 2)
            return encoder, down, SkipMerge(up), decoder

        def build_module(_: int) -> nn.Module:
            width, heads = config.width << level_count, 2 << level_count
            cross_patch = TransformerBlock(width, _CrossPatchAttention(width, heads), build_feed_forward(width))
            middle = nn.Sequential(build_swin_layers(config.middle, width, heads, window_size), cross_patch)
            levels = map(build_level, range(level_count), config.depths, strict=True)
            return Residual(EncoderDecoder(levels, middle), build_conv(config.width, config.width))

        self.head = _FeatureFusion(config.width, config.fusion_blocks)
        self.body = stack_blocks(config.modules, build_module)
        self.tail = build_conv(config.width, 4)
        self.start_as_identity()
