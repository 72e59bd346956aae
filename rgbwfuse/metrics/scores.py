"""The scores of one frame, and their means."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from rgbwfuse.metrics.definitions import KLD, LPIPS, M4, PSNR, SSIM


def compute_m4(psnr: Any, ssim: Any, lpips: Any, kld: Any) -> Any:
    """Return the challenge's combined score, of numbers or of tensors."""
    return psnr * ssim * 2 ** (1 - lpips - kld)


@dataclass(frozen=True)
class Scores:
    """The scores of one frame. `m4` combines them.

    Args:
        psnr: In dB.
        ssim: At most 1.
        lpips: None where it was not measured.
        kld: In nats.
        backbone: The LPIPS backbone: "alex", "vgg" or "unofficial".

    Example:
        >>> Scores(psnr=30, ssim=1, lpips=0, kld=0).m4
        60
    """

    psnr: float
    ssim: float
    lpips: float | None
    kld: float
    backbone: str = "alex"

    @property
    def m4(self) -> float | None:
        return None if self.lpips is None else compute_m4(self.psnr, self.ssim, self.lpips, self.kld)

    def as_dict(self) -> dict[str, float]:
        suffix = get_metric_suffix(self.backbone)
        names = PSNR.name, SSIM.name, LPIPS.name + suffix, KLD.name, M4.name + suffix
        values = self.psnr, self.ssim, self.lpips, self.kld, self.m4
        return {name: value for name, value in zip(names, values, strict=True) if value is not None}


def get_metric_suffix(backbone: str) -> str:
    """Return the suffix of the names LPIPS and M4 for a result of `classify_backbone`: empty for the official one."""
    return {"vgg": "-VGG", "unofficial": "-unofficial"}.get(backbone, "")


def compute_mean_scores(frames: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Return the mean of each metric over `frames`. M4 is averaged too, not recomputed."""
    frames = list(frames)
    return {name: fmean(frame[name] for frame in frames) for name in frames[0]}


def select_ranking_metric(names: Iterable[str]) -> str:
    """Return the M4 metric among `names`, or PSNR if there is none."""
    return next((name for name in names if name.startswith(M4.name)), PSNR.name)
