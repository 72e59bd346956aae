"""Noise parameters and noise sampling for tensors with black at 0 and white at 1."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rgbwfuse.datasets.sensor_resolution import SensorLike, resolve_sensor
from rgbwfuse.errors import RgbwError
from rgbwfuse.formats.noise_json import read_noise
from rgbwfuse.sensor.noise import NoiseProfile, scale_normal_noise
from rgbwfuse.sensor.presets import DEFAULT_NOISE
from rgbwfuse.storage.files import PathLike

_MAX_NORMALIZED_VALUE = 2  # frames in 0..1 stay below this, and frames in DN do not


def noise_tensor(
    gains: float | Sequence[float] | Tensor, noise: NoiseProfile | PathLike | None = None, sensor: SensorLike = None
) -> Tensor:
    """Return a sensor's noise in the loader's units, as `add_noise` and a network's `noise` argument take it.

    Args:
        gains: One gain in dB, or N of them.
        noise: A profile as `read_noise` takes it. By default the sensor's, or else "mipi".
        sensor: Determines whether frames are binned. By default the fusion preset.

    Returns:
        (N, 2) float32 shot and read, such that the variance is shot * signal + read for a signal in 0..1.

    Example:
        >>> tuple(noise_tensor([24, 30, 42]).shape)
        (3, 2)
    """
    sensor = resolve_sensor(sensor)
    profile = read_noise(noise or sensor.noise or DEFAULT_NOISE)
    gain_list = np.ravel(gains.tolist() if isinstance(gains, Tensor) else gains).tolist()
    models = [profile.added_at(gain, sensor.binned).rescaled(1 / profile.levels.span) for gain in gain_list]
    return torch.tensor([[model.shot, model.read] for model in models], dtype=torch.float32)


def add_noise(
    clean: Tensor, noise: Tensor, generator: torch.Generator | None = None, sensor: SensorLike = None
) -> Tensor:
    """Add Gaussian shot and read noise to a batch, then round and clip it as the sensor's readout does.

    Args:
        clean: (N, C, H, W) floats on any device, with black at 0 and white at 1, such as the loader's `truth`.
        noise: (N, 2) or (1, 2) shot and read in those units, from `noise_tensor` or the loader.
        generator: On the device of `clean`. By default torch's global one.
        sensor: Supplies the levels to round and clip to. By default the fusion preset.

    Returns:
        float32 in the shape and units of `clean`. Noise below black stays negative, down to 0 DN.

    Example:
        >>> import torch
        >>> noisy = add_noise(torch.zeros(2, 1, 64, 64), noise_tensor([24, 42]))
        >>> bool(noisy[0].std() < noisy[1].std())
        True
    """
    if not (isinstance(clean, Tensor) and clean.is_floating_point() and clean.ndim == 4 and clean.numel()):
        raise RgbwError("the clean frames must be an (N, C, H, W) float tensor")
    if not (isinstance(noise, Tensor) and noise.shape in ((1, 2), (len(clean), 2)) and (noise >= 0).all()):
        raise RgbwError(f"the noise must be a ({len(clean)}, 2) or (1, 2) tensor of shot and read, neither negative")
    if clean.max() > _MAX_NORMALIZED_VALUE:
        raise RgbwError(f"the clean frames hold values up to {clean.max():.4g}; scale them to black at 0, white at 1")
    clean, levels = clean.float(), resolve_sensor(sensor).levels
    shot, read = noise.to(clean)[:, :, None, None, None].unbind(1)
    normal = torch.randn(clean.shape, generator=generator, device=clean.device, dtype=clean.dtype)
    noisy = clean + scale_normal_noise(normal, clean.clamp_min(0), shot, read)
    return ((noisy * levels.span + levels.black).round().clamp(0, levels.white) - levels.black) / levels.span
