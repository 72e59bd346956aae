"""Run an ONNX export with the same padding, tiling, noise estimation and history as a checkpoint."""

from pathlib import Path

import numpy as np

from rgbwfuse.errors import RgbwError
from rgbwfuse.inference.cost import ModelCost
from rgbwfuse.inference.tiled import TiledFuser
from rgbwfuse.networks.task_adapter import TaskAdapter
from rgbwfuse.onnx.runtime import OnnxModel, get_normalized_grain
from rgbwfuse.progress import log
from rgbwfuse.runtime.device import CPU, Device, resolve_device
from rgbwfuse.sensor.layout import CfaLayout
from rgbwfuse.sensor.sensor import Sensor
from rgbwfuse.storage.files import PathLike

_GRAIN_RELATIVE_TOLERANCE = 0.05  # a smaller difference is not visible


class OnnxFuser(TiledFuser):
    """A file that `export` wrote. It runs on the CPU, with torch's thread count."""

    def __init__(self, path: PathLike, device: Device = None, tta: bool = False) -> None:
        if device is not None and resolve_device(device) != CPU:
            raise RgbwError(f"{path}: an ONNX file runs on the CPU only; leave out `device`")
        self._model, self.source = OnnxModel(path), Path(path)
        self._has_warned = False
        super().__init__(str(path), self._model.spec, self._model.grid, CPU, tta)

    def _get_model(self, grid: CfaLayout) -> OnnxModel:
        return self._model

    def check_sensor(self, sensor: Sensor) -> None:
        super().check_sensor(sensor)
        grain = self._model.metadata.grain
        if not grain or self._has_warned:
            return
        if not np.allclose(get_normalized_grain(sensor), grain, _GRAIN_RELATIVE_TOLERANCE, 0):
            self._has_warned = True
            log.warning("%s has another sensor's grain built in; export it with this `sensor`.", self.source)

    def measure_cost(self, sensor: Sensor) -> ModelCost:
        metadata, pass_count = self._model.metadata, len(self._select_transforms(sensor))
        return ModelCost(metadata.parameters, metadata.multiply_adds and pass_count * metadata.multiply_adds)

    def get_exportable_model(self, sensor: Sensor) -> TaskAdapter:
        raise RgbwError("is an export already; give the checkpoint that it was made from")
