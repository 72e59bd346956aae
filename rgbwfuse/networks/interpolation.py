"""Turn a mosaic into the pair that every network takes, so that one network design serves fusion and remosaic.

Detail comes from the guide, the most frequent color of the CFA: white, or else green. Each color's ratio to the guide
changes slowly, so it can be interpolated from few pixels.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rgbwfuse.runtime.device import disable_autocast, use_full_precision
from rgbwfuse.runtime.padding import pad_reflect
from rgbwfuse.sensor.cfa import COLORS, WHITE, Cell
from rgbwfuse.sensor.layout import CfaLayout

_GREEN = COLORS.index("G")
# Ratios are taken after adding a pedestal, which keeps them stable in the noise around black.
_BLIND_PEDESTAL = 0.05  # fraction of the white level; twice the read noise at 42 dB
_PEDESTAL_SIGMAS, _MIN_PEDESTAL = 3, 0.003
_HOT_PIXEL_RATIO = 2  # to the brightest neighbor; a lens's point spread function cannot reach it
RADIUS_IN_PERIODS = 3
_CROSS_EDGE_PENALTY = 15  # added to the weight of squared distances across the direction of interpolation
# Cubic interpolation on a checkerboard, from the 4 nearest and the 8 next samples.
_CHECKERBOARD_TAPS = {1: 10 / 32, 5: -1 / 32}  # by squared distance


def _pack_filter(period: int, weights: np.ndarray) -> Tensor:
    """Return a filter that is periodic in the CFA tile, as a 3x3 convolution of the packed planes.

    `weights` is (outputs, 3 * period, 3 * period): each output's taps on a CFA tile and its eight neighbors.
    """
    packed = weights.reshape(-1, 3, period, 3, period).transpose(0, 2, 4, 1, 3).reshape(-1, period * period, 3, 3)
    return torch.from_numpy(packed.astype(np.float32)).contiguous(memory_format=torch.channels_last)


def _compute_mean_taps(cell: Cell, color: int, centers: np.ndarray, along: int | None) -> np.ndarray:
    """Return the taps of a tent-weighted mean of the pixels of `color` around each (row, column) of `centers`."""
    coordinates = np.arange(-cell.side, 2 * cell.side)
    radii = [cell.side + 0.5 if along in (None, axis) else cell.side / 2 + 0.75 for axis in (0, 1)]
    vertical, horizontal = ((radii[axis] - abs(coordinates - centers[:, axis, None])).clip(0) for axis in (0, 1))
    taps = vertical[:, :, None] * horizontal[:, None, :] * (cell.tiled(len(coordinates), len(coordinates)) == color)
    return taps / taps.sum((1, 2), keepdims=True)


def _compute_guide_taps(cell: Cell, guide: int, along: int | None) -> np.ndarray:
    """Return the taps that interpolate the guide at every CFA site, and leave its own pixels unchanged."""
    sites = np.array(list(np.ndindex(cell.side, cell.side)))
    coordinates = np.arange(-cell.side, 2 * cell.side)
    vertical, horizontal = (coordinates[:, None] - sites[:, :1, None]) ** 2, (coordinates - sites[:, 1:, None]) ** 2
    squares = vertical + horizontal
    is_guide = cell.tiled(len(coordinates), len(coordinates)) == guide
    if along is None and (is_guide[1:] != is_guide[:-1]).all() and (is_guide[:, 1:] != is_guide[:, :-1]).all():
        taps = sum(weight * (squares == square) for square, weight in _CHECKERBOARD_TAPS.items())
    else:
        stretched = squares + (0 if along is None else _CROSS_EDGE_PENALTY * (horizontal, vertical)[along])
        taps = is_guide * (squares <= 2 * (cell.side - 1) ** 2) / np.maximum(stretched, 1) ** 2
        taps = taps / taps.sum((1, 2), keepdims=True)
    return np.where((cell.colours.ravel() == guide)[:, None, None], squares == 0, taps)


def _remove_hot_pixels(mosaic: Tensor, period: int) -> Tensor:
    """Replace each pixel that is far brighter than all eight neighbors, and crop one period at every edge.

    A hot pixel would otherwise bias the ratios around it. It stays in the white frame, for the network to classify.
    """
    height, width = mosaic.shape[2] - 2 * period, mosaic.shape[3] - 2 * period

    def shift_columns(x: Tensor, shift: int) -> Tensor:
        return x[..., period + shift : period + shift + width]

    def shift_rows(x: Tensor, shift: int) -> Tensor:
        return x[..., period + shift : period + shift + height, :]

    horizontal_max = torch.maximum(shift_columns(mosaic, -1), shift_columns(mosaic, 1))
    row_max = torch.maximum(horizontal_max, shift_columns(mosaic, 0))
    vertical_max = torch.maximum(shift_rows(row_max, -1), shift_rows(row_max, 1))
    neighbor_max = torch.maximum(shift_rows(horizontal_max, 0), vertical_max)
    middle = shift_rows(mosaic, 0)
    same_color = torch.minimum(shift_columns(middle, -period), shift_columns(middle, period))
    return torch.where(shift_columns(middle, 0) > _HOT_PIXEL_RATIO * neighbor_max, same_color, shift_columns(middle, 0))


class GuidedInterpolation(nn.Module):
    """Maps (N, 1, H, W) of whole CFA tiles to a Bayer estimate and a white frame of that size. It has no weights.

    The white frame holds every sample, each scaled to the guide's brightness, so nothing is lost. `along` is 0 to
    interpolate mostly vertically, and 1 horizontally.
    """

    guide_filter: Tensor
    mean_filter: Tensor
    output_selector: Tensor
    input_selector: Tensor
    is_sampled: Tensor

    def __init__(self, grid: CfaLayout, along: int | None = None) -> None:
        super().__init__()
        cell, self.period = grid.cell, grid.period
        guide = WHITE if cell.has_white else _GREEN
        input_colors = cell.colours.ravel()
        output_colors = Cell.parse(grid.pattern).tiled(self.period, self.period).ravel()
        # Ratios are computed once for each 2x2 block and color.
        blocks = np.array(list(np.ndindex(self.period // 2, self.period // 2))) * 2 + 0.5
        colors = [color for color in range(WHITE) if color != guide]
        means = np.concatenate([_compute_mean_taps(cell, color, blocks, along) for color in colors])
        block_rows, block_columns = np.indices((self.period, self.period)) // 2
        block_indices = (block_rows * (self.period // 2) + block_columns).ravel()

        def build_selector(site_colors: np.ndarray) -> Tensor:
            """Return the one-hot matrix that selects each CFA site's ratio. The guide's ratio, 1, is last."""
            pairs = zip(site_colors.tolist(), block_indices.tolist(), strict=True)
            indices = [
                len(means) if color == guide else colors.index(color) * len(blocks) + block for color, block in pairs
            ]
            return torch.from_numpy(np.eye(len(means) + 1, dtype=np.float32)[indices].T.copy())

        buffers = {
            "guide_filter": _pack_filter(self.period, _compute_guide_taps(cell, guide, along)),
            "mean_filter": _pack_filter(self.period, means),
            "output_selector": build_selector(output_colors),
            "input_selector": build_selector(input_colors),
            "is_sampled": torch.from_numpy(output_colors == input_colors)[:, None, None],
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, mosaic: Tensor, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """`noise` is (N, 2) shot and read variance, where it is known."""
        pedestal: Tensor | float = _BLIND_PEDESTAL
        if noise is not None:
            pedestal = _PEDESTAL_SIGMAS * noise[:, 1:, None, None].sqrt() + _MIN_PEDESTAL
        # The filters compute pixel values, so they need IEEE float32. A compiler cannot trace the TF32 flags.
        with (disable_autocast if torch.compiler.is_compiling() else use_full_precision)(mosaic.device):
            radius = RADIUS_IN_PERIODS * self.period
            padded = pad_reflect(mosaic + pedestal, radius, radius, radius, radius, self.period)
            samples, filtered = self._pack(padded), self._pack(_remove_hot_pixels(padded, self.period))
            guide, filtered = F.conv2d(filtered, self.guide_filter), filtered[..., 1:-1, 1:-1]
            color_mean, brightness = (
                F.conv2d(x, self.mean_filter).clamp_min(_MIN_PEDESTAL / 3) for x in (filtered, guide)
            )
            ratios = F.pad((color_mean / brightness).permute(0, 2, 3, 1), (0, 1), value=1)
            output_ratios, input_ratios = (
                (ratios @ selector).permute(0, 3, 1, 2) for selector in (self.output_selector, self.input_selector)
            )
            bayer = torch.where(self.is_sampled, filtered[..., 1:-1, 1:-1], guide[..., 1:-1, 1:-1] * output_ratios)
            white = samples[..., 3:-3, 3:-3] / input_ratios
            return F.pixel_shuffle(bayer - pedestal, self.period), F.pixel_shuffle(white - pedestal, self.period)

    def _pack(self, mosaic: Tensor) -> Tensor:
        return F.pixel_unshuffle(mosaic, self.period).contiguous(memory_format=torch.channels_last)
