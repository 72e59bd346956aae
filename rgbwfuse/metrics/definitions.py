"""The name, direction, precision and unit of each metric. This module does not import torch."""

import re
from typing import NamedTuple


class Metric(NamedTuple):
    """How a metric is named, ranked and printed. `decimals` is the number of digits after the decimal point."""

    name: str
    higher_is_better: bool
    decimals: int
    unit: str = ""


M4 = Metric("M4", higher_is_better=True, decimals=2)
PSNR = Metric("PSNR", higher_is_better=True, decimals=2, unit="dB")
SSIM = Metric("SSIM", higher_is_better=True, decimals=4)
LPIPS = Metric("LPIPS", higher_is_better=False, decimals=4)
KLD = Metric("KLD", higher_is_better=False, decimals=4)
FLICKER = Metric("Flicker", higher_is_better=False, decimals=4)
CHALLENGE_METRICS = (M4, PSNR, SSIM, LPIPS, KLD)  # in the order of the challenge's leaderboard
_METRICS = {metric.name: metric for metric in (*CHALLENGE_METRICS, FLICKER)}


def find_metric(column: str) -> Metric | None:
    """Return the metric of a column such as "PSNR", "PSNR 24 dB", "M4-VGG low" or "LPIPS*", or None if it has none."""
    return _METRICS.get(re.split(r"\W", column)[0])
