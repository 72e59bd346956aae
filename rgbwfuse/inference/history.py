"""The recurrent state of a stateful network over a clip."""

from collections.abc import Hashable

import torch
from torch import Tensor

from rgbwfuse.inference.alignment import align_state
from rgbwfuse.kernels.pointwise import fuse_pointwise
from rgbwfuse.networks.layers.stabilized import BLOCK_SIZE, compute_total_noise, pack_noise_conditioning
from rgbwfuse.networks.live import RecurrentState
from rgbwfuse.networks.task_adapter import TaskAdapter
from rgbwfuse.onnx.runtime import OnnxModel
from rgbwfuse.sensor.noise import apply_anscombe, invert_anscombe

type Model = TaskAdapter | OnnxModel

_MAX_VARIANCE_RATIO = 1.3  # between consecutive frames; a larger change discards the state
_REFERENCE_SIGNAL = 0.1  # fraction of the white level at which the variances are compared


@fuse_pointwise(BLOCK_SIZE)
def _convert_stabilization(mean: Tensor, previous: Tensor, current: Tensor) -> Tensor:
    return apply_anscombe(invert_anscombe(mean, *compute_total_noise(previous)), *compute_total_noise(current))


class History:
    """One recurrent state for each tile of the frame, including its halo."""

    def __init__(self) -> None:
        self._tiles: dict[Hashable, tuple[RecurrentState, Tensor]] = {}

    def _pop_state(self, tile: Hashable, conditioning: Tensor) -> RecurrentState | None:
        """Return the state of `tile`, stabilized for the noise in `conditioning`, or None if it is unusable."""
        if tile not in self._tiles:
            return None
        state, previous = self._tiles.pop(tile)
        if torch.equal(previous, conditioning):
            return state
        variance = compute_total_noise(conditioning).compute_variance(_REFERENCE_SIGNAL)
        ratio = float(variance / compute_total_noise(previous).compute_variance(_REFERENCE_SIGNAL))
        if not 1 / _MAX_VARIANCE_RATIO < ratio < _MAX_VARIANCE_RATIO:
            return None
        return RecurrentState(_convert_stabilization(state.mean, previous, conditioning), state.frames)

    def step(self, tile: Hashable, model: Model, planes: list[Tensor], noise: Tensor, grain: Tensor) -> Tensor:
        """Return the output for one tile of the next frame, and store its new state."""
        conditioning = pack_noise_conditioning(noise, grain)
        output, state = model.step(planes, noise, grain, self._pop_state(tile, conditioning), align_state)
        self._tiles[tile] = state, conditioning
        return output
