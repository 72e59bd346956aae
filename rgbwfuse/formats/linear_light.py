"""Convert the samples of a floating-point image to linear light on the scale of a photograph."""

import cv2
import numpy as np

from rgbwfuse.arrays import Array, ceil_div
from rgbwfuse.errors import RgbwError
from rgbwfuse.formats import icc
from rgbwfuse.formats.image_decoders import CHANNELS, ImageHeader
from rgbwfuse.formats.primaries import convert_primaries

MIDDLE_GRAY = 0.18
MAX_LIGHT = 1024  # far past a sensor's saturation; a brighter sun would dominate the simulator's exposure metering
_METERING_PERCENTILE, _MAX_METERED_PIXELS = 99, 2**20


def _decode_finite(header: ImageHeader) -> tuple[Array, Array]:
    """Return the (H, W, channels) float32 color samples, all finite, and the mask of those that were +infinity."""
    channel_count = CHANNELS[header.color_space]
    with np.errstate(over="ignore"):
        stored = np.atleast_3d(header.decode()).astype(np.float32, copy=False)
        samples = np.ascontiguousarray(stored[..., :channel_count])
        if header.premultiplied:
            alpha = stored[..., channel_count : channel_count + 1]
            samples = samples / np.where((alpha > 0) & (alpha < 1), alpha, 1)
    is_finite, is_overflow = np.isfinite(samples), samples == np.inf
    if not is_finite.any():
        raise RgbwError("holds only NaN or infinite samples")
    if not is_finite.all():  # a zero would look like a dead pixel in the ground truth
        samples = np.where(is_finite, samples, 0)
        samples = np.where(is_finite, samples, np.atleast_3d(cv2.medianBlur(samples, 3)))
    return samples, is_overflow


def _measure_mean_light(light: Array) -> float:
    """Return the mean of the pixels that are not black, with the brightest ones clipped, or 0 if all are black."""
    brightness: Array = cv2.transform(light, np.full((1, 3), 1 / 3))
    brightness = brightness[brightness > 0]
    if not brightness.size:
        return 0
    brightness = brightness[:: ceil_div(brightness.size, _MAX_METERED_PIXELS)]
    return float(brightness.clip(None, np.percentile(brightness, _METERING_PERCENTILE)).mean(dtype=float))


def decode_linear_light(header: ImageHeader, profile: bytes | None) -> Array:
    """Return a gray or RGB float image as (H, W, 3) float32 linear light in sRGB's primaries, from 0 to `MAX_LIGHT`.

    Files have arbitrary units, so the mean is scaled to `MIDDLE_GRAY`. The samples are linear unless the ICC `profile`
    has a tone curve. NaN takes the median of its neighbors, and +infinity becomes `MAX_LIGHT`.
    """
    samples, is_overflow = _decode_finite(header)
    light = samples.repeat(3, 2) if header.color_space == "gray" else samples
    light = icc.to_linear_srgb(light, profile).clip(0) if profile else convert_primaries(light, header.primaries)
    if mean := _measure_mean_light(light):
        with np.errstate(over="ignore"):
            light /= mean / MIDDLE_GRAY
    np.copyto(light, MAX_LIGHT, where=is_overflow)
    return light.clip(None, MAX_LIGHT, out=light)
