"""Window attention: Swin layers (Liu et al. 2021) and HAT's overlapping cross-attention (Chen et al. 2023).

Blocks take and return (N, C, H, W); inside them, channels come last.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rgbwfuse.errors import RgbwError


def build_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.trunc_normal_(layer.weight, std=0.02)
    nn.init.zeros_(layer.bias)
    return layer


def build_feed_forward(width: int) -> nn.Sequential:
    return nn.Sequential(build_linear(width, 2 * width), nn.GELU(), build_linear(2 * width, width))


def to_windows(x: Tensor, window_size: int) -> Tensor:
    """(N, H, W, C) to (N, windows, window_size**2, C)."""
    return x.unflatten(2, (-1, window_size)).unflatten(1, (-1, window_size)).transpose(2, 3).flatten(3, 4).flatten(1, 2)


def from_windows(windows: Tensor, window_size: int, height: int) -> Tensor:
    blocks = windows.unflatten(2, (window_size, window_size)).unflatten(1, (height // window_size, -1))
    return blocks.transpose(2, 3).flatten(3, 4).flatten(1, 2)


def check_heads(width: int, heads: int) -> None:
    if width % heads:
        raise RgbwError(f"a width of {width} cannot be split among {heads} heads")


def compute_attention(query: Tensor, key: Tensor, value: Tensor, heads: int, bias: Tensor | None = None) -> Tensor:
    """Multi-head attention among the tokens of (..., tokens, C)."""
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(-2, -3) for x in (query, key, value))
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    weights = (scores if bias is None else scores + bias).softmax(-1)
    return (weights.to(v.dtype) @ v).transpose(-2, -3).flatten(-2)


class WindowAttention(nn.Module):
    """Queries from windows of `window_size`; keys from concentric windows that extend `overlap` beyond each edge."""

    def __init__(
        self, width: int, heads: int, window_size: int, shifted: bool = False, overlap: int = 0, modulated: bool = False
    ) -> None:
        super().__init__()
        check_heads(width, heads)
        self.heads, self.window_size, self.shift, self.overlap = heads, window_size, window_size // 2 * shifted, overlap
        self.project, self.output = build_linear(width, 3 * width), build_linear(width, width)
        offsets = 2 * (window_size + overlap) - 1
        self.position_bias = nn.Parameter(nn.init.trunc_normal_(torch.empty(heads, offsets, offsets), std=0.02))
        self.modulator = nn.Parameter(torch.randn(window_size * window_size, width)) if modulated else None

    def _compute_bias(self, x: Tensor) -> Tensor:
        keys = torch.arange(self.window_size + 2 * self.overlap, device=x.device)
        offset = keys - keys[: self.window_size, None] + self.window_size - 1
        bias = self.position_bias[:, offset[:, None, :, None], offset[None, :, None, :]].flatten(3).flatten(1, 2)
        if not self.shift:
            return bias
        rows, columns = (torch.arange(length, device=x.device) >= length - self.shift for length in x.shape[1:3])
        region = to_windows((2 * rows[:, None] + columns)[None, ..., None], self.window_size)[0]
        return bias - 100 * (region != region.mT)[:, None]  # mask token pairs that only the cyclic shift made adjacent

    def forward(self, x: Tensor) -> Tensor:
        size, height = self.window_size, x.shape[1]
        windows = to_windows(x.roll((-self.shift, -self.shift), (1, 2)) if self.shift else x, size)
        modulated = windows if self.modulator is None else windows + self.modulator
        query, key_value = self.project(modulated).tensor_split([x.shape[-1]], -1)
        if self.overlap:
            key_size = size + 2 * self.overlap
            padded = F.pad(from_windows(key_value, size, height), (0, 0, *[self.overlap] * 4))
            key_value = padded.unfold(1, key_size, size).unfold(2, key_size, size).flatten(4).flatten(1, 2).mT
        key, value = key_value.chunk(2, -1)
        y = self.output(compute_attention(query, key, value, self.heads, self._compute_bias(x)))
        y = from_windows(y, size, height)
        return y.roll((self.shift, self.shift), (1, 2)) if self.shift else y


class TransformerBlock(nn.Module):
    """A pre-norm transformer block: a residual token mixer, then a residual feed-forward network."""

    def __init__(self, width: int, mixer: nn.Module, feed: nn.Module) -> None:
        super().__init__()
        self.first, self.second = nn.Sequential(nn.LayerNorm(width), mixer), nn.Sequential(nn.LayerNorm(width), feed)

    def forward(self, x: Tensor) -> Tensor:
        x = x.permute(0, 2, 3, 1)
        x = x + self.first(x)
        return (x + self.second(x)).permute(0, 3, 1, 2)


def build_swin_layers(count: int, width: int, heads: int, window_size: int) -> nn.Sequential:
    mixers = (WindowAttention(width, heads, window_size, shifted=index % 2 == 1) for index in range(count))
    return nn.Sequential(*(TransformerBlock(width, mixer, build_feed_forward(width)) for mixer in mixers))


def build_overlapping_block(width: int, heads: int, window_size: int) -> TransformerBlock:
    attention = WindowAttention(width, heads, window_size, overlap=window_size // 4)
    return TransformerBlock(width, attention, build_feed_forward(width))
