"""Adapt a network to fusion or remosaic. Training, inference and export all call networks through this."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rgbwfuse.networks.interpolation import RADIUS_IN_PERIODS, GuidedInterpolation
from rgbwfuse.networks.network import Network, NetworkSpec
from rgbwfuse.networks.user_network import run_user_network
from rgbwfuse.sensor.layout import CfaLayout


def compute_multiple_and_halo(spec: NetworkSpec, grid: CfaLayout) -> tuple[int, int]:
    """Return the size multiple and the halo of a network on `grid`, including the interpolation of a mosaic."""
    interpolation_radius = 0 if grid.cell.is_bayer else RADIUS_IN_PERIODS * grid.period
    return math.lcm(spec.multiple, grid.period), spec.halo + interpolation_radius


class TaskAdapter(nn.Module):
    """Maps the planes of a frame with the layout `grid`, a Bayer and white pair or one mosaic, to clean GBRG."""

    def __init__(self, network: nn.Module, grid: CfaLayout) -> None:
        super().__init__()
        self.network, self.grid, self.spec = network, grid, NetworkSpec.from_module(network)
        self.unmosaic = None if grid.cell.is_bayer else GuidedInterpolation(grid)
        self.multiple, self.halo = compute_multiple_and_halo(self.spec, grid)

    @property
    def plane_names(self) -> tuple[str, ...]:
        return ("mosaic",) if self.unmosaic else ("bayer", "white")

    def make_zero_inputs(self, size: int, device: torch.device) -> tuple[list[Tensor], Tensor, Tensor]:
        """Return zero planes of `size`, rounded up to the multiple, and zero noise and grain."""
        size += -size % self.multiple
        shapes = [(1, 2)] * 2 + [(1, 1, size, size)] * len(self.plane_names)
        noise, grain, *planes = (torch.zeros(shape, dtype=torch.float32, device=device) for shape in shapes)
        return planes, noise, grain

    def check_network(self, size: int, device: torch.device) -> None:
        """Run a copy of a user's network on a gray patch of `size`, and raise if its input or output does not match."""
        if isinstance(self.network, Network):
            return
        planes, noise, grain = self.make_zero_inputs(size, device)
        with torch.no_grad():
            copy.deepcopy(self).to(device).eval()([plane + 0.5 for plane in planes], noise, grain)

    def _interpolate_pair(self, planes: Sequence[Tensor], noise: Tensor, grain: Tensor) -> Sequence[Tensor]:
        if self.unmosaic is None:
            return planes
        variance = noise + grain if self.spec.takes_noise else None
        if planes[0].shape[1] == 1:
            return self.unmosaic(planes[0], variance)
        pairs = [self.unmosaic(frame, variance) for frame in planes[0].split(1, 1)]
        return [torch.cat(frames, 1) for frames in zip(*pairs, strict=True)]

    def step(self, planes: Sequence[Tensor], noise: Tensor, grain: Tensor, *past: Any) -> tuple[Tensor, Any]:
        """Return a stateful network's output for one frame, and its next state. See `Live.step`."""
        return self.network.step(*self._interpolate_pair(planes, noise, grain), noise, grain, *past)  # type: ignore[operator]

    def forward(
        self, planes: Sequence[Tensor], noise: Tensor, grain: Tensor, frame_indices: Sequence[int] = (0,)
    ) -> Tensor:
        """Planes are (N, 1, H, W) in 0..1; `noise` and `grain` are (N, 2) shot and read variance in those units.

        A stateful network also takes (N, T, H, W) clips, and returns their frames at `frame_indices`.
        """
        spec, planes = self.spec, self._interpolate_pair(planes, noise, grain)
        if spec.takes_state:
            return self.network(*planes, noise, grain, frame_indices)
        conditioning = {"noise": noise} if spec.takes_noise else {}
        if spec.takes_grain:
            conditioning["grain"] = grain
        if isinstance(self.network, Network):
            return self.network(*planes, *conditioning.values()).float()
        return run_user_network(self.network, spec, planes, conditioning).float()
