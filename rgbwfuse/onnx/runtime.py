"""An exported ONNX file, with the calling convention of `TaskAdapter`."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import torch
from torch import Tensor

from rgbwfuse.errors import RgbwError, prefix_errors
from rgbwfuse.networks.interpolation import GuidedInterpolation
from rgbwfuse.networks.layers.stabilized import StabilizedFrame, compute_stabilized_planes, pack_noise_conditioning
from rgbwfuse.networks.live import AlignFunction, RecurrentState
from rgbwfuse.networks.network import NetworkSpec
from rgbwfuse.networks.task_adapter import compute_multiple_and_halo
from rgbwfuse.onnx.metadata import NOISE, get_fixed_size, read_export_metadata
from rgbwfuse.onnx.session import read_onnx, start_session
from rgbwfuse.runtime.padding import pad_reflect
from rgbwfuse.sensor.levels import check_size
from rgbwfuse.sensor.sensor import Sensor
from rgbwfuse.storage.files import PathLike

MAX_FIXED_PIXELS = 2**24  # of a fixed-size export, which runs without tiling


def get_normalized_grain(sensor: Sensor) -> tuple[float, float]:
    """Return the shot and read variance of the residual noise of `sensor`, for values in 0..1."""
    grain = sensor.frame_grain.rescaled(1 / sensor.levels.span)
    return grain.shot, grain.read


class OnnxModel:
    """An ONNX Runtime session. The graph interpolates a mosaic itself, and ignores `grain`, which is built in."""

    def __init__(self, path: PathLike) -> None:
        self._path, model = path, read_onnx(path)
        with prefix_errors(path, Exception, cause="is damaged"):  # the runtime's errors have no other common base
            self.metadata = metadata = read_export_metadata(model)
            self._fixed_size = get_fixed_size(model)
            if self._fixed_size:
                check_size(*self._fixed_size)
                if self._fixed_size[0] * self._fixed_size[1] > MAX_FIXED_PIXELS:
                    raise RgbwError(f"takes frames of more than {MAX_FIXED_PIXELS:,} pixels")
            self._session = start_session(model, torch.get_num_threads())
        self.grid = metadata.grid
        self.spec = NetworkSpec(
            metadata.multiple, metadata.halo, metadata.tile, NOISE in metadata.inputs, takes_state=metadata.takes_state
        )
        if self._fixed_size:  # the graph pads internally, and a frame that fits it must not be tiled
            self.spec = replace(self.spec, multiple=1, tile=MAX_FIXED_PIXELS)
        self.multiple, self.halo = compute_multiple_and_halo(self.spec, self.grid)
        self._interpolation = None if self.grid.cell.is_bayer else GuidedInterpolation(self.grid)

    def _run_session(self, planes: Sequence[Tensor], noise: Tensor, state: Sequence[Tensor] = ()) -> list[Tensor]:
        tensors = [*planes, noise, *state] if self.spec.takes_noise else planes
        feed = {name: tensor.contiguous().numpy() for name, tensor in zip(self.metadata.inputs, tensors, strict=True)}
        with prefix_errors(self._path, Exception, cause="cannot be run"):
            outputs = self._session.run(None, feed)
            expected_shapes = [tensor.shape for tensor in (planes[0], *state)]
            if [output.shape for output in outputs] != expected_shapes or not np.isfinite(outputs[0]).all():
                raise RgbwError("is damaged: its result has the wrong shape, or is not finite")
            return list(map(torch.from_numpy, outputs))

    def _pad_planes(self, planes: Sequence[Tensor], size: Sequence[int]) -> list[Tensor]:
        height, width = planes[0].shape[2:]
        return [pad_reflect(plane, 0, size[0] - height, 0, size[1] - width, self.grid.period) for plane in planes]

    def _split_axis(self, length: int, window_size: int) -> list[tuple[int, int]]:
        """Return the start of each window, and the length of its leading overlap, which is discarded."""
        halo, multiple = min(self.halo, window_size // 4), self.metadata.multiple
        unit = multiple if window_size - 2 * halo >= multiple else self.grid.period
        stride = max((window_size - 2 * halo) // unit, 1) * unit
        return [(0, 0), *((start, halo) for start in range(stride, length - window_size + stride, stride))]

    def __call__(self, planes: Sequence[Tensor], noise: Tensor, grain: Tensor) -> Tensor:
        if self.spec.takes_state:
            return self.step(planes, noise, grain, None, None)[0]
        if not (size := self._fixed_size):
            return self._run_session(planes, noise)[0]
        fused = torch.empty_like(planes[0])
        windows = product(*map(self._split_axis, fused.shape[2:], size, strict=True))
        for (top, top_overlap), (left, left_overlap) in windows:
            window = ..., slice(top, top + size[0]), slice(left, left + size[1])
            output = self._run_session(self._pad_planes([plane[window] for plane in planes], size), noise)[0]
            height, width = fused[window].shape[2:]
            fused[window][..., top_overlap:, left_overlap:] = output[..., top_overlap:height, left_overlap:width]
        return fused

    def _compute_stabilized_frame(self, planes: Sequence[Tensor], noise: Tensor) -> StabilizedFrame:
        grain = noise.new_tensor([self.metadata.grain])
        bayer, white = self._interpolation(planes[0], noise + grain) if self._interpolation else planes
        conditioning = pack_noise_conditioning(noise, grain)
        return StabilizedFrame(*compute_stabilized_planes(bayer, white * self.metadata.sees_white, conditioning))

    def step(
        self,
        planes: Sequence[Tensor],
        noise: Tensor,
        grain: Tensor,
        state: RecurrentState | None,
        align: AlignFunction | None,
    ) -> tuple[Tensor, RecurrentState]:
        """Return the output for one frame, and the next state. See `Live.step`."""
        height, width = planes[0].shape[2:]
        size = self._fixed_size or (height, width)
        if height > size[0] or width > size[1]:
            raise RgbwError(
                f"{self._path}: keeps a state for {size[1]}x{size[0]} pixels, but these frames need "
                f"{width}x{height}; export it without `size`"
            )
        planes = self._pad_planes(planes, size)
        state_size = [length + -length % self.metadata.multiple for length in size]
        if state is None:
            state = RecurrentState.create_empty(*state_size)
        elif align:
            state = align(self._compute_stabilized_frame(self._pad_planes(planes, state_size), noise), state)
        fused, mean, frames = self._run_session(planes, noise, state)
        return fused[..., :height, :width], RecurrentState(mean.contiguous(memory_format=torch.channels_last), frames)
