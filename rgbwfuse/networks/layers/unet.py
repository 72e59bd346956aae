"""The backbone of `lite` and `live`: a U-Net of convolutions, clips, products and sums, all of them quantizable."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from torch import Tensor, nn

from rgbwfuse.kernels.convolution import Conv3x3, GatedConv3x3
from rgbwfuse.kernels.strided import StridedConv, TransposedConv2x2


class ResidualPair(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = Conv3x3(width, width, relu=True, large_tiles=True)
        self.second = Conv3x3(width, width, large_tiles=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x), x)


class _ResidualSingle(Conv3x3):
    def __init__(self, width: int) -> None:
        super().__init__(width, width, relu=True)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x, x)


class _GatedBlock(nn.Module):
    """About the cost of a `ResidualPair`, with better denoising."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = GatedConv3x3(width, width), StridedConv(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x), x)


def _build_stage(gated: bool, width: int, layer_count: int) -> nn.Sequential:
    pairs = [(_GatedBlock if gated else ResidualPair)(width) for _ in range(layer_count // 2)]
    return nn.Sequential(*pairs, *[_ResidualSingle(width) for _ in range(layer_count % 2)])


class UNet(nn.Module):
    """Levels at a half, a quarter, an eighth and a sixteenth of the frame's size. The first may be left out.

    `inputs` are the channels that enter at a half, an eighth and a sixteenth; `outputs` leave at a half. `widths` and
    `encoders` have a number for each level, and `decoders` for all but the last. The two count 3x3 layers.
    With `gated`, each pair of layers runs in parallel and one gates the other; otherwise they run in sequence.
    """

    def __init__(
        self,
        inputs: Sequence[int],
        outputs: int,
        widths: Sequence[int],
        encoders: Sequence[int],
        decoders: Sequence[int],
        gated: bool,
    ) -> None:
        super().__init__()
        fine, middle, coarse = inputs
        starts_at_half = len(widths) == 4
        build_stage = partial(_build_stage, gated)
        self.head = Conv3x3(fine, widths[0], relu=True) if starts_at_half else StridedConv(fine, widths[0], 2)
        self.middle, self.coarse = StridedConv(middle, widths[-2]), StridedConv(coarse, widths[-1])
        self.encoders = nn.ModuleList(map(build_stage, widths, encoders, strict=True))
        self.downs = nn.ModuleList(StridedConv(upper, lower, 2) for upper, lower in pairwise(widths))
        self.ups = nn.ModuleList(TransposedConv2x2(lower, upper) for upper, lower in pairwise(widths))
        self.decoders = nn.ModuleList(map(build_stage, widths[:-1], decoders, strict=True))
        self.tail = Conv3x3(widths[0], outputs) if starts_at_half else TransposedConv2x2(widths[0], outputs)
        for parameter in self.tail.parameters():
            nn.init.zeros_(parameter)

    def forward(self, fine: Tensor, middle: Tensor, coarse: Tensor) -> Tensor:
        """The parameter names are the input names of the backbone in ONNX exports."""
        x, skips = self.head(fine), []
        for encoder, down in zip(self.encoders, self.downs, strict=False):
            skips.append(encoder(self.middle(middle, x) if down is self.downs[-1] else x))
            x = down(skips[-1])
        x = self.encoders[-1](self.coarse(coarse, x))
        for level in reversed(range(len(skips))):
            x = self.decoders[level](self.ups[level](x, skips.pop()))
        return self.tail(x)
