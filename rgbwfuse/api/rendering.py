"""Render raw frames and measure their flicker, for a sensor given as a `Sensor`, a preset name or a file."""

from collections.abc import Iterable

from rgbwfuse.arrays import Array, RawImage, RgbImage
from rgbwfuse.datasets.sensor_resolution import SensorLike, resolve_sensor
from rgbwfuse.errors import RgbwError
from rgbwfuse.isp import pipeline
from rgbwfuse.metrics.flicker import compute_flicker
from rgbwfuse.runtime.device import Device
from rgbwfuse.sensor.color import ColorProfile
from rgbwfuse.sensor.pattern import BayerPattern


def _check_profile(profile: object) -> None:
    if not isinstance(profile, ColorProfile):
        raise RgbwError(f"`profile` must be a ColorProfile, as `read_profile` returns, not {type(profile).__name__}")


def render(
    bayer: RawImage,
    profile: ColorProfile,
    pattern: BayerPattern | str | None = None,
    sensor: SensorLike = None,
    demosaic: str = "net",
    device: Device = None,
) -> RgbImage:
    """Return the RGB image that the challenge's ISP computes from a Bayer frame.

    Args:
        bayer: (H, W) raw values in DN.
        profile: The scene's white balance gains and color correction matrix.
        pattern: The Bayer pattern of `bayer`. By default the output pattern of `sensor`.
        sensor: Provides the black and white levels. By default the challenge's sensor.
        demosaic: "net", which is the official algorithm, "menon", "malvar" or "bilinear".
        device: By default CUDA if available, otherwise the CPU.

    Returns:
        (H, W, 3) uint8 RGB, truncated as in the official ISP.

    Example:
        >>> render(rgbwfuse.read_bin("B.bin"), rgbwfuse.read_profile("scene.xml")).shape[2]
        3
    """
    _check_profile(profile)
    return pipeline.render(bayer, profile, pattern, resolve_sensor(sensor), demosaic, device)


def render_white(white: RawImage, sensor: SensorLike = None) -> Array:
    """Return a white frame as a grayscale image, with the ISP's gamma curve.

    Args:
        white: (H, W) raw values in DN.
        sensor: Provides the black and white levels. By default the challenge's sensor.

    Returns:
        (H, W) uint8.

    Example:
        >>> render_white([[64, 1023]] * 2).tolist()
        [[0, 255], [0, 255]]
    """
    return pipeline.render_white(white, resolve_sensor(sensor))


def flicker(
    results: Iterable[RawImage], truths: Iterable[RawImage], profile: ColorProfile, sensor: SensorLike = None
) -> float:
    """Return a clip's flicker, as `score` does. Two frames are in memory at a time, so generators may be of any length.

    Args:
        results: Two or more (H, W) Bayer frames in DN, in temporal order, or one (T, H, W) array.
        truths: The ground truth frames.
        profile: The clip's white balance gains and color correction matrix.
        sensor: Provides the Bayer pattern and the levels. By default the challenge's sensor.

    Returns:
        The mean over consecutive frame pairs, in 8-bit luma levels. 0 means that the error is constant over time.

    Example:
        >>> truth, profile = rgbwfuse.read_bin("truth.bin"), rgbwfuse.read_profile("scene.xml")
        >>> flicker([truth // 2] * 2, [truth] * 2, profile)  # a constant error
        0.0
        >>> flicker([truth, truth // 2], [truth] * 2, profile) > 1
        True
    """
    _check_profile(profile)
    return compute_flicker(results, truths, profile, resolve_sensor(sensor))
