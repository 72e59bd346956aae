"""Linear demosaics: bilinear, and Malvar, He and Cutler 2004. Neither clips."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rgbwfuse.runtime.padding import pad_reflect
from rgbwfuse.sensor.pattern import BayerPattern

# The lower right quadrant of each symmetric 5x5 filter, in sixteenths: green at red or blue; a color whose samples
# are horizontal neighbors; a color whose samples are diagonal neighbors.
_FILTER_QUADRANTS = {
    "bilinear": (
        [[0, 4, 0], [4, 0, 0], [0, 0, 0]],
        [[0, 8, 0], [0, 0, 0], [0, 0, 0]],
        [[0, 0, 0], [0, 4, 0], [0, 0, 0]],
    ),
    "malvar": (
        [[8, 4, -2], [4, 0, 0], [-2, 0, 0]],
        [[10, 8, -2], [0, -2, 0], [1, 0, 0]],
        [[12, 0, -3], [0, 4, 0], [-3, 0, 0]],
    ),
}


@cache
def _make_kernel(name: str, pattern: BayerPattern) -> np.ndarray:
    """Return the (12, 4, 3, 3) filters from the four packed planes to each color at each CFA site."""
    green, horizontal, diagonal = (np.pad(quadrant, (2, 0), "reflect") / 16 for quadrant in _FILTER_QUADRANTS[name])
    kernel = np.zeros((3, 2, 2, 6, 6), np.float32)
    for row, column, site_color in pattern.sites:
        adjacent_color = "RGB".index(pattern.shifted(row, column + 1)[0])
        for color in range(3):
            if color == site_color:
                taps = np.pad(np.ones((1, 1)), 2)
            elif site_color == 1:
                taps = horizontal if color == adjacent_color else horizontal.T
            else:
                taps = green if color == 1 else diagonal
            kernel[color, row, column, row : row + 5, column : column + 5] = taps
    return kernel.reshape(12, 3, 2, 3, 2).transpose(0, 2, 4, 1, 3).reshape(12, 4, 3, 3)


def _apply_kernel(mosaic: Tensor, kernel: Tensor) -> Tensor:
    packed = F.pixel_unshuffle(pad_reflect(mosaic, 2, 2, 2, 2), 2)
    return F.pixel_shuffle(F.conv2d(packed, kernel.to(mosaic.dtype)), 2)


def build_linear_demosaic(name: str, pattern: BayerPattern, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Return the demosaic `name` as a function from (N, 1, H, W) to (N, 3, H, W), with its kernel on `device`."""
    return partial(_apply_kernel, kernel=torch.from_numpy(_make_kernel(name, pattern)).to(device))
