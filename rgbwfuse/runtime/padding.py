"""Padding and tiling that preserve the CFA phase."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rgbwfuse.arrays import Array, RawImage
from rgbwfuse.runtime.scheduler import map_parallel
from rgbwfuse.runtime.tiling import Tile, split_into_tiles
from rgbwfuse.sensor.layout import compute_mirror_indices, pad_mosaic


def pad_reflect(x: Tensor, top: int, bottom: int, left: int, right: int, period: int = 2) -> Tensor:
    """Return (N, C, H, W) `x` with reflection padding of any size, as `pad_mosaic` does for arrays."""
    height, width = x.shape[-2:]
    # An exported graph must serve every size, whereas `torch.compile` guards on the size comparison.
    is_exporting = torch.compiler.is_compiling() and not torch.compiler.is_dynamo_compiling()
    if period == 2 and not is_exporting and max(top, bottom) < height and max(left, right) < width:
        return F.pad(x, (left, right, top, bottom), "reflect") if top or bottom or left or right else x
    for axis, before, length, after in ((-2, top, height, bottom), (-1, left, width, right)):
        positions = torch.arange(-before, length + after, device=x.device)
        x = x.index_select(axis, compute_mirror_indices(positions, positions.new_full((), length), period))
    return x


def map_tiles(function: Callable[[Array], RawImage], mosaic: Array, period: int, tile_size: int, halo: int) -> RawImage:
    """Return `function` applied in parallel to overlapping tiles of `mosaic` that are aligned to the CFA `period`."""
    height, width = mosaic.shape
    padded = pad_mosaic(mosaic, (0, -height % period), (0, -width % period), period)
    result = np.empty(padded.shape, np.uint16)

    def process_tile(tile: Tile) -> None:
        result[tile.core] = function(padded[tile.outer])[tile.inner]

    map_parallel(process_tile, split_into_tiles(padded.shape, tile_size, halo, period))
    return result[:height, :width]
