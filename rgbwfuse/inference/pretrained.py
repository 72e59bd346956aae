"""Methods with shipped weights, which are selected for each frame and loaded on first use."""

from functools import lru_cache
from pathlib import Path

import torch

from rgbwfuse.arrays import ArrayOrTensor
from rgbwfuse.errors import RgbwError
from rgbwfuse.estimation.neighbors import has_white_signal
from rgbwfuse.inference.classical import ClassicalFuser
from rgbwfuse.inference.cost import ModelCost
from rgbwfuse.inference.history import History
from rgbwfuse.inference.network_fuser import NetworkFuser, load_network_fuser
from rgbwfuse.inference.protocol import BaseFuser
from rgbwfuse.networks.pretrained import BAYER_TASK, find_pretrained_weights
from rgbwfuse.networks.registry import get_network_class
from rgbwfuse.networks.task_adapter import TaskAdapter
from rgbwfuse.progress import log
from rgbwfuse.runtime.device import Device, resolve_device
from rgbwfuse.sensor.frame import Frame
from rgbwfuse.sensor.sensor import Sensor

DEFAULT_METHOD = "lite"


@lru_cache(maxsize=6)
def _load_cached_fuser(weights: Path, device: torch.device, tta: bool) -> NetworkFuser:
    """Return a fuser that all callers share, so public functions never return it."""
    return load_network_fuser(weights, None, device, tta)


class PretrainedFuser(BaseFuser):
    """A network with the shipped weights for each frame's task.

    A frame without a white signal goes to `lite`: to its Bayer weights for a Bayer sensor, and otherwise to its fusion
    weights. If `method` is None it is `lite`, with `classical` as the fallback for tasks that have no weights.
    """

    is_reentrant = True

    def __init__(self, method: str | None, device: Device, tta: bool) -> None:
        self.device, self._tta = resolve_device(device), tta
        self._method = method or DEFAULT_METHOD
        self._has_fallback = method is None and not tta
        self._reported_tasks: set[str] = set()
        self._weights = find_pretrained_weights(self._method)
        self._lite_weights = find_pretrained_weights(DEFAULT_METHOD)
        self.is_stateful = getattr(get_network_class(self._method), "takes_state", False)

    @property
    def frame_device(self) -> torch.device:
        return self.device

    def check_sensor(self, sensor: Sensor) -> None:
        if sensor.task not in self._weights and not self._has_fallback:
            tasks = " and ".join(task for task in self._weights if task != BAYER_TASK)
            raise RgbwError(
                f"{self._method} was trained for {tasks}, and has no shipped weights for {sensor.task}; "
                "use `method=classical`, or train a network"
            )

    def select_for_sensor(self, sensor: Sensor) -> BaseFuser:
        self.check_sensor(sensor)
        if sensor.task in self._weights:
            return self
        if sensor.task not in self._reported_tasks:
            self._reported_tasks.add(sensor.task)
            log.info("There are no shipped weights for %s, so the method is classical.", sensor.task)
        return ClassicalFuser(self.device)

    def _load_task_fuser(self, sensor: Sensor) -> BaseFuser:
        if (fallback := self.select_for_sensor(sensor)) is not self:
            return fallback
        return _load_cached_fuser(self._weights[sensor.task], self.device, self._tta)

    def select_for_frame(self, frame: Frame) -> BaseFuser:
        if frame.sensor.binned and not has_white_signal(frame):
            task = BAYER_TASK if frame.sensor.cell.is_bayer else frame.sensor.task
            return _load_cached_fuser(self._lite_weights[task], self.device, self._tta)
        return self._load_task_fuser(frame.sensor)

    def __call__(self, frame: Frame) -> ArrayOrTensor:
        return self.select_for_frame(frame)(frame)

    def fuse_next(self, frame: Frame, history: History) -> ArrayOrTensor:
        return self.select_for_frame(frame).fuse_next(frame, history)

    def measure_cost(self, sensor: Sensor) -> ModelCost:
        return self._load_task_fuser(sensor).measure_cost(sensor)

    def get_exportable_model(self, sensor: Sensor) -> TaskAdapter:
        return self._load_task_fuser(sensor).get_exportable_model(sensor)
