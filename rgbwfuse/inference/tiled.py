"""Run a model on a frame of any size, and on any shift or reflection of the CFA layout that it was trained for."""

import math
from abc import abstractmethod

import numpy as np
import torch
from torch import Tensor

from rgbwfuse.arrays import ArrayOrTensor
from rgbwfuse.errors import RgbwError
from rgbwfuse.estimation.correction import correct_artifacts, correct_levels
from rgbwfuse.estimation.neighbors import get_signal_planes
from rgbwfuse.estimation.noise import get_or_estimate_noise
from rgbwfuse.estimation.row_noise import estimate_row_noise
from rgbwfuse.estimation.white_alignment import align_white
from rgbwfuse.inference.history import History, Model
from rgbwfuse.inference.planes import (
    apply_dihedral,
    as_tensor,
    get_frame_device,
    invert_dihedral,
    move_frame,
    move_plane,
    normalize_crop,
    quantize_crop,
)
from rgbwfuse.inference.protocol import BaseFuser
from rgbwfuse.networks.network import NetworkSpec
from rgbwfuse.runtime.buffers import enable_buffer_pool
from rgbwfuse.runtime.device import use_full_precision
from rgbwfuse.runtime.scheduler import map_parallel
from rgbwfuse.runtime.tiling import Tile, split_into_tiles
from rgbwfuse.runtime.transfer import upload_array
from rgbwfuse.sensor.frame import Frame
from rgbwfuse.sensor.layout import CfaLayout, LayoutTransform, pad_mosaic
from rgbwfuse.sensor.noise import NO_NOISE, NoiseModel
from rgbwfuse.sensor.pattern import BayerPattern
from rgbwfuse.sensor.presets import FUSION
from rgbwfuse.sensor.sensor import Sensor, get_task_name

TILE_BYTES = 300 * 2**20  # approximate peak memory of a network on a tile of its declared size
_INTERIOR_TILE_FRACTION = 5 / 6  # of that size, on large frames, whose tiles have a halo on all four edges


class TiledFuser(BaseFuser):
    """Padding, tiling and test-time augmentation around the model that a subclass supplies."""

    def __init__(
        self,
        name: str,
        spec: NetworkSpec,
        grid: CfaLayout | None,
        device: torch.device,
        tta: bool,
        tile_size: int | None = None,
    ) -> None:
        self.spec, self.grid, self.device, self.tta = spec, grid, device, tta
        self._name, self._tile_size = name, tile_size
        self.accepts_noise, self.is_stateful = spec.takes_noise, spec.takes_state
        self.default_sensor = FUSION.on_grid(grid) if grid else FUSION

    @property
    def frame_device(self) -> torch.device:
        return self.device

    @abstractmethod
    def _get_model(self, grid: CfaLayout) -> Model:
        """Return the model for inputs with the CFA layout `grid`."""

    def _select_transforms(self, sensor: Sensor) -> list[LayoutTransform]:
        """Return the transform from the sensor's layout to the model's for each pass."""
        return sensor.routes_to(self.grid_for(sensor))[: None if self.tta else 1]

    def check_sensor(self, sensor: Sensor) -> None:
        self.grid_for(sensor)

    def grid_for(self, sensor: Sensor) -> CfaLayout:
        """Return the CFA layout to run in, or raise `RgbwError` if `sensor` needs another task."""
        grid = self.grid or sensor.network_grid
        if sensor.grid.find_transforms_to(grid):
            return grid
        cell, name = sensor.grid.cell, self.source or self._name
        patterns = [pattern for pattern in BayerPattern if CfaLayout(cell, pattern).find_transforms_to(grid)]
        hint = f"; with this cell it gives {' or '.join(patterns)}" if patterns else ""
        raise RgbwError(f"{name}: was trained for {get_task_name(grid)}, but these frames need {sensor.task}{hint}")

    def __call__(self, frame: Frame) -> ArrayOrTensor:
        """Return the fused frame. A constant white frame, at any level, is passed to the network as zeros."""
        self.check_sensor(frame.sensor)
        frame = correct_levels(frame)
        if self.spec.takes_noise:  # a whole frame determines these better than the network's receptive field
            frame = align_white(frame)
            with use_full_precision(self.device):
                frame = frame.with_noise(estimate_row_noise(frame, get_or_estimate_noise(frame)))
        return self._fuse(frame, None)

    def fuse_next(self, frame: Frame, history: History) -> ArrayOrTensor:
        """The caller corrects the levels, on which the state depends. Row noise estimation is too slow for video."""
        if not self.is_stateful:
            return self(frame)
        return self._fuse(frame.with_noise(get_or_estimate_noise(frame)), history)

    def _fuse(self, frame: Frame, history: History | None) -> ArrayOrTensor:
        with torch.no_grad(), use_full_precision(self.device), enable_buffer_pool():
            fused = self._run_passes(move_frame(frame, self.device), history)
        return move_plane(fused, get_frame_device(frame))

    def _run_passes(self, frame: Frame, history: History | None) -> Tensor:
        """Return the uint16 mean of the model's outputs under each transform."""
        grid, transforms = self.grid_for(frame.sensor), self._select_transforms(frame.sensor)
        height, width = frame.planes[0].shape
        padding = (0, -height % grid.period), (0, -width % grid.period)
        signal_count = len(get_signal_planes(frame))
        planes = [as_tensor(pad_mosaic(x, *padding, grid.period)) for x in correct_artifacts(frame)[:signal_count]]
        is_averaged = len(transforms) > 1
        if is_averaged:
            total = planes[0].new_zeros(planes[0].shape, dtype=torch.float32)
        else:
            total = planes[0].new_empty(planes[0].shape, dtype=torch.uint16)
        for transform in transforms:
            total = apply_dihedral(total, transform.dihedral)
            self._run_pass(self._get_model(grid), frame, planes, transform, total, history)
            total = invert_dihedral(total, transform.dihedral)
        del planes
        fused = total[:height, :width]
        if not is_averaged:
            return fused.contiguous()
        raw = fused.new_empty(fused.shape, dtype=torch.uint16)
        return quantize_crop(fused.div_(len(transforms)), raw, frame.levels)

    def _make_noise_tensor(self, noise: NoiseModel | None, frame: Frame) -> Tensor:
        normalized = (noise or NO_NOISE).rescaled(1 / frame.levels.span)
        return upload_array(np.array([[normalized.shot, normalized.read]], np.float32), self.device)

    def _get_tile_scale(self) -> float:
        """Return the factor by which tiles may exceed the size that the model declares."""
        return 1

    def _split_frame(self, shape: tuple[int, ...], leading_padding: tuple[int, int], model: Model) -> list[Tile]:
        """Return the tiles of a frame of `shape` that is padded to the model's multiple, in unpadded coordinates."""
        top, left = leading_padding
        padded_shape = tuple(size + -size % model.multiple for size in (top + shape[0], left + shape[1]))
        tile_size = self.spec.tile * self._get_tile_scale()
        if max(padded_shape) > 2 * tile_size:
            tile_size *= _INTERIOR_TILE_FRACTION
        halo = max(model.halo, model.multiple)  # so that a tile holds the pixels that its padding reflects
        tiles = split_into_tiles(padded_shape, self._tile_size or int(tile_size), halo, model.multiple)
        return [tile.shift((-top, -left)) for tile in tiles]

    def _run_pass(
        self,
        model: Model,
        frame: Frame,
        planes: list[Tensor],
        transform: LayoutTransform,
        total: Tensor,
        history: History | None,
    ) -> None:
        """Add the model's output for one `transform` to the float32 `total`, which has the transform's orientation.

        A uint16 `total`, which takes half the memory, is set to the raw values. `planes` may lack the white frame.
        """
        planes = [apply_dihedral(plane, transform.dihedral) for plane in planes]
        levels = frame.levels
        noise = self._make_noise_tensor(frame.noise, frame)
        grain = self._make_noise_tensor(frame.sensor.frame_grain, frame)

        def run_tile(tile: Tile) -> Tensor:
            """Return the sum of the tile's output, which is finite only if all its values are."""
            crops = [normalize_crop(plane, tile.outer, levels, transform.period) for plane in planes]
            inputs = crops + [torch.zeros_like(crops[0]) for _ in frame.planes[len(crops) :]], noise, grain
            corner = tuple(span.start for span in tile.core)
            output = model(*inputs) if history is None else history.step((transform, corner), model, *inputs)
            rows, columns = (
                slice(max(span.start, 0), min(span.stop, size))
                for span, size in zip(tile.core, total.shape, strict=True)
            )
            top, left = (span.start for span in tile.outer)
            interior = output[0, 0, rows.start - top : rows.stop - top, columns.start - left : columns.stop - left]
            if total.dtype == torch.uint16:
                quantize_crop(interior, total[rows, columns], levels)
            else:
                total[rows, columns] += interior
            return interior.sum()

        tiles = self._split_frame(total.shape, transform.leading_padding, model)
        if self.is_reentrant:
            bytes_per_pixel = TILE_BYTES / self.spec.tile**2
            sums = map_parallel(run_tile, tiles, self.device, lambda tile: math.ceil(tile.pixels * bytes_per_pixel))
        else:  # sequentially, so that each layer uses all of torch's threads
            sums = list(map(run_tile, tiles))
        if not torch.stack(sums).isfinite().all():
            raise RgbwError(f"{self.source or self._name}: its result holds NaN or infinite values")
