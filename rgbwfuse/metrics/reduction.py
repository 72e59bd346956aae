"""Sums over whole frames that stay on the frames' device."""

from collections.abc import Callable

import torch
from torch import Tensor

from rgbwfuse.runtime.device import use_full_precision
from rgbwfuse.runtime.scheduler import map_parallel
from rgbwfuse.runtime.tiling import Tile, split_into_tiles

_CPU_TILE_SIZE = 256  # smaller tiles spend more time in Python, and larger ones exceed the cache
_ACCELERATOR_TILE_SIZE = 2048  # only bounds the memory


def convert_to_float64(x: Tensor) -> Tensor:
    """Return `x` as float64 on its device. MPS has no float64, so its tensors move to the CPU."""
    return (x.cpu() if x.is_mps else x).double()


def split_for_device(images: Tensor, halo: int = 0) -> list[Tile]:
    """Return the tiles in which a chain of cheap operators on (N, C, H, W) `images` is fastest on their device."""
    return split_into_tiles(images.shape[2:], _CPU_TILE_SIZE if images.is_cpu else _ACCELERATOR_TILE_SIZE, halo, 1)


def sum_over_tiles(
    function: Callable[[Tile], Tensor], tiles: list[Tile], device: torch.device, bytes_per_pixel: int
) -> Tensor:
    """Return the sum of `function` over `tiles`, computed on `device` in full precision and without gradients."""
    with use_full_precision(device):
        return torch.stack(map_parallel(function, tiles, device, lambda tile: tile.pixels * bytes_per_pixel)).sum(0)
