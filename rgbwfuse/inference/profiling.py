"""Measure the run time of a method on a simulated frame."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rgbwfuse.errors import RgbwError, prefix_errors
from rgbwfuse.inference.fuser import run_fuser
from rgbwfuse.inference.loading import Method, is_network_name, load_fuser, parse_network_settings
from rgbwfuse.inference.network_fuser import NetworkFuser
from rgbwfuse.inference.protocol import BaseFuser
from rgbwfuse.networks.pretrained import find_pretrained_weights
from rgbwfuse.networks.registry import NETWORKS, build_network
from rgbwfuse.runtime.device import Device, disable_inference_mode
from rgbwfuse.sensor.frame import make_frame
from rgbwfuse.sensor.levels import check_size
from rgbwfuse.sensor.presets import DEFAULT_NOISE, MEDIAN_GREEN
from rgbwfuse.sensor.sensor import Sensor
from rgbwfuse.storage.files import PathLike

_MAX_RUN_COUNT, _TIME_BUDGET_SECONDS = 3, 10  # the first run compiles kernels, which matters only for a fast method
_DEFAULT_PATCH_SIZE = 128  # assumed for an untrained network, as for a plain state dict


def load_fuser_to_profile(
    method: Method,
    weights: PathLike | None,
    size: str | None,
    device: Device,
    tta: bool,
    settings: Mapping[str, Any] | None,
) -> BaseFuser:
    """Return the fuser of `method`. A network without weights is built untrained, which has the same cost."""
    name = method if isinstance(method, str) and not weights else ""
    is_untrained = is_network_name(name) and (settings or not find_pretrained_weights(name))
    if size and not (is_untrained and name in NETWORKS):
        raise RgbwError("`size` is for one of the six baselines, named without `weights`")
    if not is_untrained:
        return load_fuser(method, weights, device, tta, settings=settings)
    with disable_inference_mode(), torch.random.fork_rng([]):
        network = build_network(name, size or "small", parse_network_settings(settings))
        return NetworkFuser(network, _DEFAULT_PATCH_SIZE, device, tta)


def measure_seconds(fuser: BaseFuser, sensor: Sensor, width: int, height: int) -> float:
    """Return the minimum run time of `fuser` on a noisy gray frame."""
    with prefix_errors("`frame`"):
        check_size(height, width)
    levels, rng = sensor.levels, np.random.default_rng(0)
    noise = DEFAULT_NOISE.at(min(DEFAULT_NOISE.gains), sensor.binned)
    gray = levels.to_codes(np.full((height, width), MEDIAN_GREEN, np.float32))
    frame = make_frame([noise.sample(gray, rng, levels) for _ in range(2 if sensor.binned else 1)], sensor)
    fuser = fuser.select_for_frame(frame)  # loads shipped weights outside the timed runs
    durations: list[float] = []
    while len(durations) < _MAX_RUN_COUNT and sum(durations) < _TIME_BUDGET_SECONDS:
        start = time.perf_counter()
        run_fuser(fuser, frame)
        durations.append(time.perf_counter() - start)
    return min(durations)
