"""Menon, Andriani and Calvagno 2007: directional filtering with a posteriori decision and refining. Does not clip."""

import torch
from torch import Tensor

from rgbwfuse.runtime.padding import pad_reflect
from rgbwfuse.sensor.pattern import BayerPattern

_MARGIN = 12
_HORIZONTAL, _VERTICAL = -1, -2
_SITES = {pattern.value: pattern.sites for pattern in BayerPattern}


def _compute_neighbor_mean(plane: Tensor, axis: int, distance: int = 1) -> Tensor:
    """Return the mean of the two neighbors at `distance` along `axis`. Wraparound affects only the margin."""
    return (plane.roll(distance, axis) + plane.roll(-distance, axis)) / 2


def _sum_gradients(chroma: Tensor, axis: int) -> Tensor:
    """Return the chroma gradients along `axis`, summed over a 5x5 window whose center line has weight 3."""
    gradient = (chroma - chroma.roll(-2, axis)).abs()
    other_axis = _HORIZONTAL if axis == _VERTICAL else _VERTICAL
    line = gradient + gradient.roll(2, axis)
    outer_lines = _compute_neighbor_mean(line, other_axis, 2)
    return 3 * line + 2 * outer_lines + 2 * _compute_neighbor_mean(gradient.roll(1, axis), other_axis)


def demosaic_menon(mosaic: Tensor, pattern: BayerPattern) -> Tensor:
    """Return (N, 3, H, W) from the (N, 1, H, W) `mosaic`."""
    raw = pad_reflect(mosaic, _MARGIN, _MARGIN, _MARGIN, _MARGIN)
    sites = torch.zeros(3, *raw.shape[-2:], dtype=torch.bool, device=raw.device)
    for row, column, color in _SITES[pattern.value]:
        sites[color, row::2, column::2].fill_(True)
    is_red, is_green, is_blue = sites
    axes = _HORIZONTAL, _VERTICAL
    greens = {
        axis: _compute_neighbor_mean(raw, axis) + (raw - _compute_neighbor_mean(raw, axis, 2)) / 2 for axis in axes
    }
    gradients = {axis: _sum_gradients(raw - greens[axis], axis) for axis in axes}
    is_horizontal = gradients[_HORIZONTAL] <= gradients[_VERTICAL]

    def interpolate_along_edge(plane: Tensor) -> Tensor:
        horizontal, vertical = (_compute_neighbor_mean(plane, axis) for axis in axes)
        return torch.where(is_horizontal, horizontal, vertical)

    def interpolate_at_green(plane: Tensor, green: Tensor, site_mask: Tensor) -> Tensor:
        chroma = (plane - green) * site_mask
        estimate = green + _compute_neighbor_mean(chroma, _HORIZONTAL) + _compute_neighbor_mean(chroma, _VERTICAL)
        return torch.where(is_green, estimate, plane)

    def filter_along_edge(plane: Tensor) -> Tensor:
        return (plane + 2 * interpolate_along_edge(plane)) / 3

    green = torch.where(is_green, raw, torch.where(is_horizontal, greens[_HORIZONTAL], greens[_VERTICAL]))
    red, blue = interpolate_at_green(raw, green, is_red), interpolate_at_green(raw, green, is_blue)
    difference = interpolate_along_edge(red - blue)
    red, blue = torch.where(is_blue, raw + difference, red), torch.where(is_red, raw - difference, blue)
    chroma = torch.where(is_red, filter_along_edge(red - green), filter_along_edge(blue - green))
    green = torch.where(is_green, raw, raw - chroma)
    red, blue = interpolate_at_green(red, green, is_red), interpolate_at_green(blue, green, is_blue)
    difference = filter_along_edge(red - blue)
    red, blue = torch.where(is_blue, raw + difference, red), torch.where(is_red, raw - difference, blue)
    return torch.cat([red, green, blue], 1)[..., _MARGIN:-_MARGIN, _MARGIN:-_MARGIN]
