"""Score an RGB image against its reference."""

import numpy as np

from rgbwfuse.arrays import Array, RgbImage
from rgbwfuse.errors import RgbwError
from rgbwfuse.metrics.psnr import compute_psnr
from rgbwfuse.metrics.scores import get_metric_suffix
from rgbwfuse.metrics.ssim import compute_skimage_ssim, compute_ssim
from rgbwfuse.scoring.scorer import Scorer

_UINT16_SCALE = np.float32(65535 / 255)
_SSIMS = {"challenge": ("SSIM", compute_ssim), "skimage": ("SSIM-skimage", compute_skimage_ssim)}


def _convert_to_uint8(image: Array) -> RgbImage:
    if image.ndim != 3 or image.shape[2] != 3 or image.dtype not in (np.uint8, np.uint16):
        raise RgbwError(f"an image must be (H, W, 3) of uint8 or uint16, not {image.dtype} of shape {image.shape}")
    return np.ascontiguousarray(image) if image.dtype == np.uint8 else np.rint(image / _UINT16_SCALE).astype(np.uint8)


def compare_pictures(
    result: Array, reference: Array, *, scorer: Scorer | None = None, ssim: str = "challenge", lpips_star: bool = False
) -> dict[str, float]:
    """Return the scores of an image against its reference at 8 bits; the PSNR of two 16-bit images uses all bits.

    Args:
        result: (H, W, 3) RGB over the whole range of uint8 or uint16.
        reference: The same, of equal size.
        scorer: Holds the LPIPS network. The default is the official one.
        ssim: "challenge" or "skimage".
        lpips_star: Report LPIPS times 1000.

    Returns:
        PSNR in dB, SSIM and LPIPS. Conventions other than the challenge's get their own names.

    Example:
        >>> gray = np.full((32, 32, 3), 100, np.uint8)
        >>> round(compare_pictures(gray + 10, gray, scorer=Scorer("none"))["PSNR"], 2)
        28.13
    """
    if ssim not in _SSIMS:
        raise RgbwError(f"{ssim!r} is not an SSIM; choose from {', '.join(_SSIMS)}")
    scorer = scorer or Scorer()
    prediction, target = _convert_to_uint8(result), _convert_to_uint8(reference)
    scorer.check_shapes(prediction.shape, target.shape)
    ssim_name, ssim_function = _SSIMS[ssim]
    is_16_bit = result.dtype == reference.dtype == np.uint16
    psnr_inputs = (result / _UINT16_SCALE, reference / _UINT16_SCALE) if is_16_bit else (prediction, target)
    scores = {"PSNR": compute_psnr(*psnr_inputs), ssim_name: ssim_function(prediction, target)}
    if (distance := scorer.compute_distances([prediction], target)[0]) is not None:
        lpips_name = f"LPIPS{get_metric_suffix(scorer.backbone)}"
        scores |= {f"{lpips_name}*": distance * 1000} if lpips_star else {lpips_name: distance}
    return scores
