"""The public contract of a method, and the interface through which the library runs one."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Protocol

import torch

from rgbwfuse.arrays import ArrayOrTensor, RawImage, as_array
from rgbwfuse.errors import RgbwError, prefix_errors
from rgbwfuse.inference.cost import ModelCost
from rgbwfuse.inference.history import History
from rgbwfuse.networks.task_adapter import TaskAdapter
from rgbwfuse.runtime.device import CPU, resolve_device
from rgbwfuse.sensor.frame import Frame
from rgbwfuse.sensor.presets import FUSION
from rgbwfuse.sensor.sensor import Sensor


class Fuser(Protocol):
    """A method: any callable that maps a frame to (H, W) raw Bayer values with the frame's pattern and levels.

    Example:
        >>> frame = rgbwfuse.read_frame("B.bin", "C.bin")
        >>> bool((rgbwfuse.fuse(frame, method=lambda frame: frame.bayer) == frame.bayer).all())
        True
    """

    def __call__(self, frame: Any, /) -> RawImage: ...


class BaseFuser(ABC):
    """The interface of every fuser that `load_fuser` returns."""

    device: torch.device
    source: Path | None = None  # the file that it was loaded from
    default_sensor = FUSION  # the challenge's sensor, with the CFA layout that the method was trained for
    accepts_noise = True  # false for a blind network
    is_stateful = False  # whether `fuse_next` uses the history
    is_reentrant = False  # whether threads may call it concurrently
    needs_mean_correction = True

    @property
    def frame_device(self) -> torch.device:
        """The device to which callers move a frame before they fuse it."""
        return CPU

    @abstractmethod
    def __call__(self, frame: Frame, /) -> ArrayOrTensor:
        """Return the fused plane, on the device of `frame`."""

    def fuse_next(self, frame: Frame, history: History) -> ArrayOrTensor:
        """Return the next fused frame of a clip, and update `history` if the fuser is stateful."""
        return self(frame)

    def check_sensor(self, sensor: Sensor) -> None:  # noqa: B027
        """Raise `RgbwError` if the method cannot process the frames of `sensor`."""

    def select_for_sensor(self, sensor: Sensor) -> BaseFuser:
        return self

    def select_for_frame(self, frame: Frame) -> BaseFuser:
        return self

    def measure_cost(self, sensor: Sensor) -> ModelCost:
        """Return the cost on the frames of `sensor`, including every pass of test-time augmentation."""
        return ModelCost()

    def get_exportable_model(self, sensor: Sensor) -> TaskAdapter:
        """Return the torch model for the frames of `sensor`. The caller must not modify it."""
        raise RgbwError("is not a network, so it cannot be exported")


class CallableFuser(BaseFuser):
    """Adapts a user's callable, whose result is validated and quantized, but not corrected."""

    needs_mean_correction = False

    def __init__(self, function: Fuser) -> None:
        device = getattr(function, "device", None)
        self.device = device if isinstance(device, torch.device) else resolve_device(None)
        self._function = function

    def __call__(self, frame: Frame) -> RawImage:
        result = self._function(frame)
        with prefix_errors("the method's result"):
            fused = as_array(result)
            if fused.shape != frame.planes[0].shape:
                raise RgbwError(f"has the shape {fused.shape}, not {frame.planes[0].shape}")
            frame.levels.check_units(fused)
            return frame.levels.quantize(fused)
