"""SSIM (Wang et al. 2004) on luma, as the challenge computes it."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from rgbwfuse.arrays import RgbImage
from rgbwfuse.metrics.reduction import convert_to_float64, split_for_device, sum_over_tiles
from rgbwfuse.runtime.device import CPU
from rgbwfuse.runtime.tiling import Tile
from rgbwfuse.runtime.transfer import upload_image

SSIM_WINDOW_SIZE = 11
_RADIUS = SSIM_WINDOW_SIZE // 2
_SIGMA = 1.5
_GAUSSIAN = [math.exp(offset**2 / (-2 * _SIGMA**2)) for offset in range(-_RADIUS, _RADIUS + 1)]
_TAPS = [value / sum(_GAUSSIAN) for value in _GAUSSIAN]
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_C1, _C2 = 2.55**2, 7.65**2
_BYTES_PER_PIXEL = 80  # of a tile: ten planes of float64


def _compute_ssim_map(x: Tensor, y: Tensor, blur: Callable[[Tensor], Tensor]) -> Tensor:
    """Return the SSIM map of (N, H, W) luma in 0..255, with the contrast-structure term clamped at 0."""
    mean_x, mean_y = blur(x), blur(y)
    product, squares = mean_x * mean_y, mean_x * mean_x + mean_y * mean_y
    structure = (2 * (blur(x * y) - product) + _C2) / (blur(x * x + y * y) - squares + _C2)
    return (2 * product + _C1) / (squares + _C1) * structure.clip(0, None)


def _compute_rounded_luma(images: Tensor) -> Tensor:
    """Return the (N, H, W) float64 rounded luma of (N, 3, H, W) `images` in 0..255.

    Ties round as in the official scorer only with these float32 operations. In particular the divisor is a tensor,
    because CUDA multiplies by the reciprocal of a number.
    """
    planes = images.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    planes /= planes.new_full((), 255)
    red, green, blue = (planes[:, channel].mul_(weight) for channel, weight in enumerate(_LUMA_WEIGHTS))
    return convert_to_float64(red.add_(green).add_(blue).mul_(255).round_())


def _blur_by_shifts(planes: Tensor) -> Tensor:
    """Return the valid region of (N, H, W) `planes` under the Gaussian window, in time linear in their size."""
    for axis in (1, 2):
        shifted = planes.unfold(axis, SSIM_WINDOW_SIZE, 1).unbind(3)
        planes = shifted[0] * _TAPS[0]
        for neighbors, tap in zip(shifted[1:], _TAPS[1:], strict=True):
            planes.add_(neighbors, alpha=tap)
    return planes


def compute_render_ssim(prediction: Tensor, target: Tensor) -> Tensor:
    """Return the (N) float64 SSIM of (N, 3, H, W) images in 0..255: its mean over the rounded luma's valid region."""
    count, _, height, width = target.shape

    def sum_tile(tile: Tile) -> Tensor:
        x, y = (_compute_rounded_luma(images[..., *tile.outer]) for images in (prediction, target))
        return _compute_ssim_map(x, y, _blur_by_shifts).sum((1, 2))

    total = sum_over_tiles(sum_tile, split_for_device(target, _RADIUS), target.device, count * _BYTES_PER_PIXEL)
    return (total / ((height - 2 * _RADIUS) * (width - 2 * _RADIUS))).clamp_max(1)


def compute_ssim(prediction: RgbImage, target: RgbImage) -> float:
    """Return `compute_render_ssim` of two (H, W, 3) arrays."""
    return compute_render_ssim(upload_image(prediction, CPU), upload_image(target, CPU)).item()


def _make_blur_matrix(length: int, reference: Tensor) -> Tensor:
    """Return the (length, length - 10) matrix that applies the Gaussian window, on the device of `reference`."""
    positions = torch.arange(length, dtype=torch.float32, device=reference.device)
    squared_offsets = (positions[:, None] - positions[_RADIUS:-_RADIUS]).square()
    taps = (squared_offsets / (-2 * _SIGMA**2)).exp() * (squared_offsets <= _RADIUS**2)
    return (taps / taps.sum(0)).to(reference.dtype)


def _compute_luma(image: Tensor) -> Tensor:
    """Return (N, H, W) luma in 0..255 from (N, 3, H, W) in 0..1."""
    red, green, blue = image.unbind(1)
    red_weight, green_weight, blue_weight = (255 * weight for weight in _LUMA_WEIGHTS)
    return (red * red_weight).add(green, alpha=green_weight).add(blue, alpha=blue_weight)


def compute_batch_ssim(prediction: Tensor, target: Tensor) -> Tensor:
    """Return the (N) differentiable SSIM of (N, 3, H, W) images in 0..1, without rounding the luma.

    It blurs by matrix products, which on training patches need far fewer operator calls than `_blur_by_shifts`.
    """
    count, _, height, width = target.shape
    vertical = _make_blur_matrix(height, target).T.expand(count, -1, -1)
    horizontal = _make_blur_matrix(width, target).expand(count, -1, -1)
    x, y = _compute_luma(prediction), _compute_luma(target)
    return _compute_ssim_map(x, y, lambda plane: vertical.bmm(plane.bmm(horizontal))).mean((1, 2))


def compute_skimage_ssim(prediction: RgbImage, target: RgbImage) -> float:
    """Return the SSIM with scikit-image's defaults: a 7x7 box window on each color channel."""
    from skimage.metrics import structural_similarity

    return float(structural_similarity(prediction, target, channel_axis=2, data_range=255))
