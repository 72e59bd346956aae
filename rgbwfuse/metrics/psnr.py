"""PSNR of display values."""

from torch import Tensor

from rgbwfuse.arrays import Array
from rgbwfuse.metrics.reduction import convert_to_float64, split_for_device, sum_over_tiles
from rgbwfuse.runtime.device import CPU
from rgbwfuse.runtime.tiling import Tile
from rgbwfuse.runtime.transfer import upload_image

_MSE_FLOOR = 1e-8  # the challenge's, which gives identical images 80 dB
_BYTES_PER_PIXEL = 48  # of a tile: four RGB images of float32


def _sum_squared_errors(prediction: Tensor, target: Tensor) -> Tensor:
    return (prediction.float() - target.float()).square().sum((1, 2, 3))


def _convert_to_psnr(mse: Tensor) -> Tensor:
    return -10 * (mse + _MSE_FLOOR).log10()


def compute_batch_psnr(prediction: Tensor, target: Tensor) -> Tensor:
    """Return the (N) differentiable PSNR in dB of (N, C, H, W) images in 0..1, over all channels."""
    return _convert_to_psnr(_sum_squared_errors(prediction, target) / target.shape[1:].numel())


def compute_render_psnr(prediction: Tensor, target: Tensor) -> Tensor:
    """Return the (N) float64 PSNR in dB of (N, C, H, W) images in 0..255, of any size."""

    def sum_tile(tile: Tile) -> Tensor:
        return convert_to_float64(_sum_squared_errors(prediction[..., *tile.core], target[..., *tile.core]))

    total = sum_over_tiles(sum_tile, split_for_device(target), target.device, len(target) * _BYTES_PER_PIXEL)
    return _convert_to_psnr(total / target.shape[1:].numel() / 255**2)


def compute_psnr(prediction: Array, target: Array) -> float:
    """Return `compute_render_psnr` of two (H, W, 3) arrays."""
    return compute_render_psnr(upload_image(prediction, CPU), upload_image(target, CPU)).item()
