"""`measure_method`, which also accepts a sensor as a preset's name or a path."""

from collections.abc import Mapping
from typing import Any

from rgbwfuse.datasets.sensor_resolution import SensorLike, resolve_sensor
from rgbwfuse.inference.loading import Method, resolve_fuser
from rgbwfuse.inference.profiling import load_fuser_to_profile, measure_seconds
from rgbwfuse.runtime.device import Device
from rgbwfuse.storage.files import PathLike

_DEFAULT_FRAME_SIZE = (1800, 1200)


def measure_method(
    method: Method = None,
    weights: PathLike | None = None,
    *,
    size: str | None = None,
    settings: Mapping[str, Any] | None = None,
    frame: tuple[int, int] | None = None,
    sensor: SensorLike = None,
    tta: bool = False,
    device: Device = None,
) -> dict[str, object]:
    """Return the cost of a method, and its run time on a simulated frame.

    Args:
        method: As for `load_fuser`, but a network's name or `package.module:Class` needs no weights.
        weights: The checkpoint or state dict of a network that is given by name.
        size: "small", the default, or "paper", for a baseline without weights.
        settings: The network's arguments by dotted key, as for `load_fuser`.
        frame: The result's width and height in pixels. By default the challenge's 1800x1200.
        sensor: Selects the task. By default the one that a checkpoint was trained for, or else fusion.
        tta: Average over flips and transposes, which multiplies the work.
        device: By default CUDA if present, else the CPU.

    Returns:
        "parameters" and "multiply-adds per pixel" as in `list_methods`, which are None for a method that is no
        network; "seconds", the best of up to three runs, noise estimation included; and the "frame" and "device".

    Example:
        >>> measure_method("nafnet", frame=(64, 64))["parameters"]
        229276
    """
    fuser = load_fuser_to_profile(method, weights, size, device, tta, settings)
    sensor = resolve_sensor(sensor, fuser.default_sensor)
    fuser = resolve_fuser(fuser, sensor)
    width, height = frame or _DEFAULT_FRAME_SIZE
    seconds = measure_seconds(fuser, sensor, width, height)
    timing = {"seconds": seconds, "frame": f"{width}x{height}", "device": str(fuser.device)}
    return fuser.measure_cost(sensor).as_columns() | timing
