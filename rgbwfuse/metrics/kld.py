"""The challenge's divergence between raw histograms."""

import torch
from torch import Tensor

from rgbwfuse.arrays import Array, RawImage
from rgbwfuse.metrics.reduction import convert_to_float64
from rgbwfuse.runtime.device import CPU
from rgbwfuse.runtime.transfer import upload_image
from rgbwfuse.sensor.levels import RawLevels
from rgbwfuse.sensor.pattern import BAYER_SITES


def _count_raw_values(frames: Tensor, levels: RawLevels) -> Tensor:
    """Return the (N, 4, white level + 1) counts of the raw values in (N, 1, H, W) `frames` at each Bayer site.

    `torch.bincount` would read the maximum back from the device.
    """
    counts = torch.zeros(len(frames), len(BAYER_SITES), levels.white + 1, dtype=torch.int64, device=frames.device)
    for index, (row, column) in enumerate(BAYER_SITES):
        values = frames[:, 0, row::2, column::2].long().flatten(1)
        counts[:, index].scatter_add_(1, values, counts.new_ones(()).expand_as(values))
    return counts


def compute_histograms(frame: RawImage, levels: RawLevels) -> Array:
    """Return the (4, white level + 1) counts of raw values, with one row per Bayer site."""
    return _count_raw_values(upload_image(frame, CPU), levels)[0].numpy()


def compute_kld(prediction: Tensor, target: Tensor, levels: RawLevels) -> Tensor:
    """Return the (N) float64 symmetric KL divergence in nats of (N, 1, H, W) raw values, averaged over Bayer sites.

    An empty bin counts as one pixel, and the histograms are not renormalized.
    """
    site_pixel_count = target.shape[1:].numel() / len(BAYER_SITES)
    p, q = (
        convert_to_float64(_count_raw_values(frames, levels).clamp_min(1)) / site_pixel_count
        for frames in (prediction, target)
    )
    return ((p - q) * (p / q).log()).sum(2).mean(1) / 2
