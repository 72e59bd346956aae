"""KLD and M4 on batches of raw frames. They quantize as the scorer does, so they give its values but no gradients."""

import torch
from torch import Tensor

from rgbwfuse.datasets.sensor_resolution import SensorLike, resolve_sensor
from rgbwfuse.errors import RgbwError
from rgbwfuse.isp.pipeline import render_batch
from rgbwfuse.metrics.batched import load_required_lpips, validate_images
from rgbwfuse.metrics.kld import compute_kld
from rgbwfuse.metrics.lpips import MIN_LPIPS_SIZE
from rgbwfuse.metrics.protocol import RenderedBatch, compute_metrics
from rgbwfuse.metrics.scores import compute_m4
from rgbwfuse.sensor.levels import RawLevels, check_size
from rgbwfuse.sensor.pattern import BayerPattern
from rgbwfuse.storage.files import PathLike


def _quantize_frames(result: Tensor, truth: Tensor, min_size: int, levels: RawLevels) -> list[Tensor]:
    """Return the raw values of the normalized `result` and `truth`, after validating them. NaN becomes black."""
    batches = validate_images(result, truth, min_size, channels=(1,))
    check_size(*truth.shape[2:])
    return [levels.to_codes(batch.detach().nan_to_num()) for batch in batches]


def _mask_non_finite(scores: Tensor, result: Tensor, truth: Tensor) -> Tensor:
    """Return the (N) `scores` as float32 on the frames' device, with NaN for each pair that is not finite."""
    is_finite = (result.isfinite() & truth.isfinite()).flatten(1).all(1)
    return scores.float().to(truth.device).where(is_finite, torch.nan)


def _convert_profile_tensor(name: str, values: Tensor, shape: tuple[int, ...], frames: Tensor) -> Tensor:
    """Return `values` as float32 on the device of `frames`, if they have `shape` for all frames or for each."""
    tensor = torch.as_tensor(values, dtype=torch.float32, device=frames.device)
    if tensor.shape not in (shape, (1, *shape), (len(frames), *shape)):
        raise RgbwError(f"`{name}` must have the shape {shape} or {(len(frames), *shape)}, not {(*tensor.shape,)}")
    return tensor


def batch_kld(result: Tensor, truth: Tensor, sensor: SensorLike = None) -> Tensor:
    """Return the scorer's KLD of each raw frame, rounded to DN. Lower is better. It is not differentiable.

    Args:
        result: (N, 1, H, W) Bayer frames, with black at 0 and white at 1.
        truth: The ground truth, of the same shape.
        sensor: Provides the black and white levels. By default the challenge's sensor.

    Returns:
        (N) in nats: 0 for identical frames, and NaN for a frame that is not finite.

    Example:
        >>> frames = torch.rand(2, 1, 16, 16)
        >>> batch_kld(frames, frames).tolist()
        [0.0, 0.0]
    """
    levels = resolve_sensor(sensor).levels
    prediction, target = _quantize_frames(result, truth, 2, levels)
    return _mask_non_finite(compute_kld(prediction, target, levels), result, truth)


def batch_m4(
    result: Tensor,
    truth: Tensor,
    gains: Tensor,
    ccm: Tensor,
    sensor: SensorLike = None,
    backbone: str = "alex",
    weights: PathLike | None = None,
    *,
    pattern: BayerPattern | str = BayerPattern.GBRG,
) -> Tensor:
    """Return the scorer's M4 of each raw frame, rounded to DN and rendered. Higher is better. It is not differentiable.

    Args:
        result: (N, 1, H, W) Bayer frames, with black at 0 and white at 1, and H and W at least 32.
        truth: The ground truth, of the same shape.
        gains: (3) or (N, 3) white balance gains.
        ccm: (3, 3) or (N, 3, 3) color correction matrix.
        sensor: Provides the black and white levels. By default the challenge's sensor.
        backbone: Of LPIPS: "alex", which is official, or "vgg".
        weights: The backbone's file. By default `RGBWFUSE_ALEXNET`, or else a download.
        pattern: The frames' Bayer pattern. `PatchDataset` and `FrameDataset` give GBRG for every sensor.

    Returns:
        (N): 160 for identical frames, and NaN for a frame that is not finite.

    Example:
        >>> frames = torch.rand(2, 1, 32, 32)
        >>> batch_m4(frames, frames, torch.ones(3), torch.eye(3)).tolist()
        [160.0, 160.0]
    """
    pattern, levels = BayerPattern(pattern), resolve_sensor(sensor).levels
    batches = _quantize_frames(result, truth, MIN_LPIPS_SIZE, levels)
    gains = _convert_profile_tensor("gains", gains, (3,), truth)
    ccm = _convert_profile_tensor("ccm", ccm, (3, 3), truth)
    network = load_required_lpips(backbone, weights, truth.device)
    prediction, target = (RenderedBatch(raw, render_batch(raw, gains, ccm, pattern, levels)) for raw in batches)
    (metrics,) = compute_metrics([prediction], target, levels, network)
    return _mask_non_finite(compute_m4(*metrics), result, truth)
