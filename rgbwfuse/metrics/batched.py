"""The challenge's metrics on batches of tensors, for custom training loops.

They compute in float32 on the tensors' device, even under autocast, and are differentiable. Unlike the scorer they do
not quantize the images to 8 bits, so their values differ slightly from its values.
"""

from functools import lru_cache

import torch
from torch import Tensor

from rgbwfuse.errors import RgbwError
from rgbwfuse.metrics.backbones import classify_backbone, load_lpips
from rgbwfuse.metrics.lpips import MIN_LPIPS_SIZE, Lpips
from rgbwfuse.metrics.psnr import compute_batch_psnr
from rgbwfuse.metrics.ssim import SSIM_WINDOW_SIZE, compute_batch_ssim
from rgbwfuse.progress import log
from rgbwfuse.runtime.device import use_full_precision
from rgbwfuse.storage.files import PathLike

_MAX_TARGET_VALUE = 2  # distinguishes images in 0..1 from images in 0..255


def validate_images(
    result: Tensor, truth: Tensor, min_size: int, channels: tuple[int, ...] = (3,)
) -> tuple[Tensor, Tensor]:
    """Return `result` and `truth` as float32, if they are matching batches in 0..1 with a count in `channels`."""
    if not all(isinstance(image, Tensor) and image.is_floating_point() for image in (result, truth)):
        raise RgbwError("result and truth must be float tensors in 0..1")
    if result.shape != truth.shape or truth.ndim != 4 or truth.shape[1] not in channels or not len(truth):
        shapes = f"{(*result.shape,)} and {(*truth.shape,)}"
        raise RgbwError(f"result and truth must both be (N, {max(channels)}, H, W), not {shapes}")
    if result.device != truth.device:
        raise RgbwError(f"the result is on {result.device}, but the truth on {truth.device}")
    if min(truth.shape[2:]) < min_size:
        raise RgbwError(f"{truth.shape[3]}x{truth.shape[2]} is too small; width and height must be at least {min_size}")
    if truth.max() > _MAX_TARGET_VALUE:
        raise RgbwError(f"the truth holds values up to {truth.max():.3g}; scale the images to 0..1")
    return result.float(), truth.float()


@lru_cache(maxsize=2)
def _warn_once_if_unofficial(network: Lpips) -> None:
    if classify_backbone(network) == "unofficial":
        log.warning("These are not the standard %s weights, so their distances are not LPIPS.", network.backbone)


def load_required_lpips(backbone: str, weights: PathLike | None, device: torch.device) -> Lpips:
    """Return the cached network of `backbone` on `device`, with one warning if its weights are not the standard."""
    network = load_lpips(backbone, weights, device)
    if network is None:
        raise RgbwError("LPIPS needs a backbone: alex or vgg")
    _warn_once_if_unofficial(network)
    return network


def batch_psnr(result: Tensor, truth: Tensor) -> Tensor:
    """Return the PSNR of each image, over all its channels. Higher is better.

    Args:
        result: (N, 3, H, W) in 0..1, as from `develop`; or (N, 1, H, W) raw frames.
        truth: The ground truth, of the same shape.

    Returns:
        (N) in dB. Identical images give 80.

    Example:
        >>> import torch
        >>> batch_psnr(torch.full((2, 3, 8, 8), 0.1), torch.zeros(2, 3, 8, 8)).round().tolist()
        [20.0, 20.0]
    """
    return compute_batch_psnr(*validate_images(result, truth, 1, channels=(1, 3)))


def batch_ssim(result: Tensor, truth: Tensor) -> Tensor:
    """Return the SSIM of each image's luma, in an 11x11 Gaussian window. Higher is better.

    Args:
        result: (N, 3, H, W) in 0..1, as from `develop`, with H and W at least 11.
        truth: The ground truth, of the same shape.

    Returns:
        (N) in 0..1.

    Example:
        >>> import torch
        >>> images = torch.rand(2, 3, 16, 16)
        >>> batch_ssim(images, images).round(decimals=3).tolist()
        [1.0, 1.0]
    """
    result, truth = validate_images(result, truth, SSIM_WINDOW_SIZE)
    with use_full_precision(truth.device):
        return compute_batch_ssim(result, truth)


def batch_lpips(result: Tensor, truth: Tensor, backbone: str = "alex", weights: PathLike | None = None) -> Tensor:
    """Return the LPIPS distance of each image. Lower is better. The network is loaded once and cached.

    Args:
        result: (N, 3, H, W) in 0..1, as from `develop`, with H and W at least 32.
        truth: The ground truth, of the same shape.
        backbone: "alex", which is official, or "vgg".
        weights: The backbone's file. By default `RGBWFUSE_ALEXNET`, or else a download.

    Returns:
        (N), 0 for identical images.

    Example:
        >>> import torch
        >>> images = torch.rand(2, 3, 32, 32)
        >>> batch_lpips(images, images).tolist()
        [0.0, 0.0]
    """
    result, truth = validate_images(result, truth, MIN_LPIPS_SIZE)
    network = load_required_lpips(backbone, weights, truth.device)
    with use_full_precision(truth.device):
        return network(result, truth)
