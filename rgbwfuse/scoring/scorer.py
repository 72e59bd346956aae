"""Score frames as the challenge does."""

import zlib
from collections.abc import Sequence
from itertools import pairwise

from rgbwfuse.arrays import RawImage, RgbImage, as_array
from rgbwfuse.errors import RgbwError
from rgbwfuse.isp.pipeline import render_batch, upload_profile
from rgbwfuse.metrics.backbones import BackboneUnavailable, classify_backbone, load_lpips
from rgbwfuse.metrics.lpips import MIN_LPIPS_SIZE
from rgbwfuse.metrics.protocol import RenderedBatch, compute_metrics
from rgbwfuse.metrics.scores import Scores
from rgbwfuse.metrics.ssim import SSIM_WINDOW_SIZE
from rgbwfuse.progress import log
from rgbwfuse.runtime.device import Device, resolve_device
from rgbwfuse.runtime.transfer import upload_image
from rgbwfuse.sensor.color import ColorProfile
from rgbwfuse.sensor.levels import RawLevels
from rgbwfuse.sensor.sensor import Sensor
from rgbwfuse.storage.files import PathLike


class Scorer:
    """The LPIPS network and the device that frames are scored with. `rgbwfuse.Scorer` documents the arguments."""

    def __init__(self, lpips: str = "alex", lpips_weights: PathLike | None = None, device: Device = None) -> None:
        if lpips == "none" and lpips_weights:
            raise RgbwError("`lpips=none` has no use for `lpips_weights`")
        self.device = resolve_device(device)
        self._network = load_lpips(lpips, lpips_weights, self.device)
        self.backbone = classify_backbone(self._network) if self._network else lpips
        if self.backbone == "unofficial":
            log.info("These are not the standard %s weights, so LPIPS and M4 are marked unofficial.", lpips)

    def compute_key(self) -> tuple[object, ...]:
        """Return the backbone's name and weight checksums, which stored rankings hash into their frame keys."""
        weights = self._network.parameters() if self._network else ()
        return self.backbone, *(zlib.crc32(weight.cpu().numpy().tobytes()) for weight in weights)

    def check_shapes(self, prediction: tuple[int, ...], target: tuple[int, ...]) -> None:
        """Raise if the shapes differ, or if they are too small for the metrics."""
        min_size = MIN_LPIPS_SIZE if self._network else SSIM_WINDOW_SIZE
        if prediction != target:
            raise RgbwError(f"is {prediction[1]}x{prediction[0]}, but its reference is {target[1]}x{target[0]}")
        if min(target[:2]) < min_size:
            raise RgbwError(
                f"{target[1]}x{target[0]} is too small to score; width and height must be at least {min_size}"
            )

    def compute_distances(self, predictions: Sequence[RgbImage], target: RgbImage) -> Sequence[float | None]:
        """Return each prediction's LPIPS distance from `target`, or None for each if there is no network."""
        return self._network.compute_distances(predictions, target) if self._network else [None] * len(predictions)

    def render_frame(self, frame: RawImage, profile: ColorProfile, sensor: Sensor) -> RenderedBatch:
        """Return the validated (H, W) Bayer `frame` and its render as a batch of one, on the device."""
        raw = upload_image(frame, self.device)
        gains, ccm = upload_profile(profile, self.device)
        return RenderedBatch(raw, render_batch(raw, gains, ccm, sensor.pattern, sensor.levels))

    def measure(self, predictions: Sequence[RenderedBatch], target: RenderedBatch, levels: RawLevels) -> list[Scores]:
        """Return the scores of each prediction, a batch of one. They are read from the device in a single copy."""
        if not predictions:
            return []
        rows = compute_metrics(predictions, target, levels, self._network)[:, :, 0].tolist()
        return [
            Scores(psnr, ssim, lpips if self._network else None, kld, self.backbone) for psnr, ssim, lpips, kld in rows
        ]

    def score_frame(self, prediction: RawImage, target: RawImage, profile: ColorProfile, sensor: Sensor) -> Scores:
        """Return the scores of one (H, W) Bayer `prediction`, after validating and rendering both frames."""
        frames = [sensor.levels.check(as_array(frame)) for frame in (prediction, target)]
        self.check_shapes(frames[0].shape, frames[1].shape)
        rendered = [self.render_frame(frame, profile, sensor) for frame in frames]
        return self.measure(rendered[:1], rendered[1], sensor.levels)[0]


def create_available_scorer(backbones: Sequence[str], device: Device) -> Scorer:
    """Return a scorer with the first of the LPIPS `backbones` whose weights are available, or else without LPIPS."""
    for backbone, next_backbone in pairwise([*backbones, "none"]):
        try:
            return Scorer(backbone, device=device)
        except BackboneUnavailable:
            fallback = "PSNR alone" if next_backbone == "none" else "LPIPS-VGG, which is not the official metric"
            log.info("The %s weights for LPIPS are unavailable; continuing with %s.", backbone, fallback)
    return Scorer("none", device=device)
