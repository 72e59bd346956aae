"""The challenge's four metrics of rendered frames, computed on the frames' device with no read-back."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rgbwfuse.metrics.kld import compute_kld
from rgbwfuse.metrics.lpips import Lpips
from rgbwfuse.metrics.psnr import compute_render_psnr
from rgbwfuse.metrics.reduction import convert_to_float64
from rgbwfuse.metrics.ssim import compute_render_ssim
from rgbwfuse.sensor.levels import RawLevels


class RenderedBatch(NamedTuple):
    """(N, 1, H, W) raw values in DN and their (N, 3, H, W) uint8 renders, on one device."""

    raw: Tensor
    rgb: Tensor


def compute_metrics(
    predictions: Sequence[RenderedBatch], target: RenderedBatch, levels: RawLevels, network: Lpips | None
) -> Tensor:
    """Return (len(predictions), 4, N) in float64: PSNR, SSIM, LPIPS and KLD. LPIPS is NaN without a `network`."""
    renders = [prediction.rgb for prediction in predictions]
    psnr = torch.stack([compute_render_psnr(render, target.rgb) for render in renders])
    ssim = torch.stack([compute_render_ssim(render, target.rgb) for render in renders])
    lpips = network.compute_render_distances(renders, target.rgb) if network else torch.full_like(psnr, torch.nan)
    kld = torch.stack([compute_kld(prediction.raw, target.raw, levels) for prediction in predictions])
    return torch.stack([psnr, ssim, convert_to_float64(lpips), kld], 1)
