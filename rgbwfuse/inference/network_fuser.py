"""Run a torch network as a method."""

import copy
from typing import Any

import torch
from torch import nn

from rgbwfuse.arrays import ceil_div
from rgbwfuse.errors import prefix_errors
from rgbwfuse.inference.cost import ModelCost, count_macs, count_parameters
from rgbwfuse.inference.tiled import TILE_BYTES, TiledFuser
from rgbwfuse.networks.checkpoint import load_model, resolve_checkpoint_path
from rgbwfuse.networks.layers.local import GlobalLayer, convert_to_local_windows
from rgbwfuse.networks.network import Network
from rgbwfuse.networks.task_adapter import TaskAdapter
from rgbwfuse.progress import log
from rgbwfuse.runtime.device import (
    Device,
    disable_inference_mode,
    get_accelerator_memory,
    resolve_device,
    use_full_precision,
)
from rgbwfuse.sensor.layout import CfaLayout
from rgbwfuse.sensor.sensor import FUSION_LAYOUT, Sensor
from rgbwfuse.storage.files import PathLike

# Of a GPU's memory. Without the CPU's fused kernels, a tile takes 2 or 3 times `TILE_BYTES`.
_TILE_MEMORY_FRACTION = 1 / 8


class NetworkFuser(TiledFuser):
    """A method that runs a network. It pads to the network's CFA layout, and tiles the frame to bound memory.

    Args:
        network: Any `torch.nn.Module` from Bayer and white to Bayer, or from packed planes to four planes. The fuser
            runs a copy, in float32.
        patch: The size of its training patches. Layers with a global receptive field then use windows of 1.5 patches.
        device: By default CUDA if present, else the CPU.
        tta: Average over the flips and transposes that preserve the CFA layout.
        tile: The tile size in pixels, instead of the one that the network declares.
        grid: The CFA layout that it was trained for, from `sensor.network_grid`. By default that of each frame.

    Example:
        >>> fuser = NetworkFuser(rgbwfuse.build_network("nafnet"), patch=64)
        >>> frame = rgbwfuse.read_frame("B.bin", "C.bin")
        >>> fuser(frame).shape == frame.bayer.shape
        True
    """

    def __init__(
        self,
        network: nn.Module,
        patch: int | None = None,
        device: Device = None,
        tta: bool = False,
        tile: int | None = None,
        grid: CfaLayout | None = None,
    ) -> None:
        self.device, name = resolve_device(device), type(network).__name__
        self.is_reentrant = isinstance(network, Network)  # a user's network may keep state between calls
        with disable_inference_mode(), prefix_errors(name, RuntimeError, TypeError, cause="cannot be copied"):
            self.network = copy.deepcopy(network).eval().to(self.device, torch.float32)
            if isinstance(network, Network):
                self.network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._models: dict[CfaLayout, TaskAdapter] = {}
        probe = self._get_model(FUSION_LAYOUT)
        super().__init__(name, probe.spec, grid, self.device, tta, tile)
        if patch:
            with torch.no_grad(), use_full_precision(self.device):
                ratio = ceil_div(patch, probe.multiple)
                convert_to_local_windows(self.network, lambda: probe(*probe.make_zero_inputs(1, self.device)), ratio)

    def _get_model(self, grid: CfaLayout) -> TaskAdapter:
        if grid not in self._models:
            with disable_inference_mode():
                self._models[grid] = TaskAdapter(self.network, grid).to(self.device)
        return self._models[grid]

    def _get_tile_scale(self) -> float:
        """Tiles grow with a GPU's memory, except for users' networks and global layers, which may depend on them."""
        if not isinstance(self.network, Network) or any(isinstance(x, GlobalLayer) for x in self.network.modules()):
            return 1
        return max(get_accelerator_memory(self.device) * _TILE_MEMORY_FRACTION / TILE_BYTES, 1) ** 0.5

    def get_exportable_model(self, sensor: Sensor) -> TaskAdapter:
        return self._get_model(self.grid_for(sensor))

    def measure_cost(self, sensor: Sensor) -> ModelCost:
        parameter_count, pass_count = count_parameters(self.network), len(self._select_transforms(sensor))
        try:
            with disable_inference_mode():
                model = copy.deepcopy(self.get_exportable_model(sensor))
                for layer in model.modules():
                    if isinstance(layer, GlobalLayer):
                        layer.window = None  # count as on a training patch
                return ModelCost(parameter_count, pass_count * count_macs(model, self.device))
        except Exception as error:  # a user's network may raise anything on a zero patch; its results remain valid
            log.info("The MACs of %s could not be counted (%s).", self._name, error)
            return ModelCost(parameter_count)


def load_network_fuser(
    path: PathLike, method: str | None, device: Device, tta: bool, config_overrides: dict[str, Any] | None = None
) -> NetworkFuser:
    """Return a fuser for the checkpoint or run directory `path`, or for a plain state dict of `method`."""
    network, info = load_model(path, method, config_overrides)
    fuser = NetworkFuser(network, info.patch, device, tta, grid=info.grid)
    fuser.source = resolve_checkpoint_path(path)
    return fuser
