"""HAUformer (team MegNR): Uformer (Wang et al. 2022) with HAT's blocks (Chen et al. 2023), on the packed planes."""

from typing import ClassVar

from torch import Tensor, nn

from rgbwfuse.networks.layers.attention import TransformerBlock, WindowAttention, build_linear, build_overlapping_block
from rgbwfuse.networks.layers.basic import EncoderDecoder, Level, SkipMerge, build_conv, stack_blocks
from rgbwfuse.networks.layers.local import LocalMean
from rgbwfuse.networks.network import BlindConfig, Depth, Depths, PackedNetwork, Width, Window


class HauConfig(BlindConfig):
    width: Width = 32
    depths: Depths = (2, 2, 2, 2)
    middle: Depth = 2
    window: Window = 8


class _ChannelsFirst(nn.Sequential):
    """Runs convolutions on (N, H, W, C)."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def build_local_feed_forward(width: int) -> nn.Sequential:
    hidden_width = 4 * width
    depthwise = _ChannelsFirst(build_conv(hidden_width, hidden_width, groups=hidden_width))
    return nn.Sequential(
        build_linear(width, hidden_width), nn.GELU(), depthwise, nn.GELU(), build_linear(hidden_width, width)
    )


class HybridAttention(nn.Module):
    """Window attention, plus a hundredth of a convolutional branch with channel attention."""

    def __init__(self, width: int, attention: WindowAttention) -> None:
        super().__init__()
        squeeze_width = max(width // 30, 2)
        self.attention = attention
        self.branch = _ChannelsFirst(build_conv(width, width // 3), nn.GELU(), build_conv(width // 3, width))
        squeeze, excite = build_conv(width, squeeze_width, 1), build_conv(squeeze_width, width, 1)
        self.weights = _ChannelsFirst(LocalMean(), squeeze, nn.ReLU(), excite, nn.Sigmoid())

    def forward(self, x: Tensor) -> Tensor:
        y = self.branch(x)
        return self.attention(x) + y * (0.01 * self.weights(y))


class HauFormer(PackedNetwork):
    SIZES: ClassVar = {
        "small": HauConfig(width=16, depths=(1,), middle=1, window=4, compand=True),
        "paper": HauConfig(),
    }
    halo = 96

    def __init__(self, config: HauConfig) -> None:
        super().__init__(config)
        window_size, level_count = config.window, len(config.depths)
        self.multiple = 2 * window_size << level_count

        def build_stage(count: int, width: int, is_decoder: bool = False) -> nn.Module:
            heads = width // config.width

            def build_block_pair(index: int) -> nn.Module:
                attention = WindowAttention(width, heads, window_size, index % 2 == 1, modulated=is_decoder)
                hybrid = TransformerBlock(width, HybridAttention(width, attention), build_local_feed_forward(width))
                return nn.Sequential(hybrid, build_overlapping_block(width, heads, window_size))

            return stack_blocks(count, build_block_pair)

        def build_level(index: int, depth: int) -> Level:
            width = config.width << index
            up = nn.ConvTranspose2d(width * (2 if index + 1 == level_count else 4), width, 2, 2)
            down = nn.Conv2d(width, 2 * width, 4, 2, 1)
            encoder, decoder = build_stage(depth, width), build_stage(depth, 2 * width, is_decoder=True)
            return encoder, down, SkipMerge(up, nn.Identity()), decoder

        self.head = nn.Sequential(build_conv(8, config.width), nn.LeakyReLU(0.01))
        levels = map(build_level, range(level_count), config.depths, strict=True)
        self.body = EncoderDecoder(levels, build_stage(config.middle, config.width << level_count))
        self.tail = build_conv(2 * config.width, 4)
        self.start_as_identity()
