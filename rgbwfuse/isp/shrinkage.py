"""Denoising by shrinkage in a sliding DCT, across decorrelated planes."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rgbwfuse.arrays import Array, ceil_div
from rgbwfuse.estimation.blocks import build_dct_matrix
from rgbwfuse.estimation.clipped_gaussian import CLIPPING_RANGE, correct_clipping_bias
from rgbwfuse.runtime.scheduler import map_parallel
from rgbwfuse.sensor.noise import NoiseModel, apply_anscombe, invert_anscombe

_PATCH_STRIDE, _OVERLAP = 48, 16  # in packed pixels; each patch has its own principal components
_BLOCK_SIZE, _BLOCK_STRIDE = 8, 2
_THRESHOLD = 2.7
_WIENER_NOISE_VARIANCE = 1.4  # above 1, because errors in the pilot estimate inflate its energy
_PATCH_BATCH_SIZE = 2  # with more, malloc returns their spectra to the system after every step


@cache
def _build_matrices(size: int, device: torch.device) -> list[Tensor]:
    """Return 1-D operators: the block DCTs, their windowed inverses, the windows, 2x downsampling and upsampling."""
    starts = range(0, size - _BLOCK_SIZE + 1, _BLOCK_STRIDE)
    analysis, windows = np.zeros((_BLOCK_SIZE, len(starts), size)), np.zeros((len(starts), size))
    for index, start in enumerate(starts):
        analysis[:, index, start : start + _BLOCK_SIZE] = build_dct_matrix(_BLOCK_SIZE)
        windows[index, start : start + _BLOCK_SIZE] = np.kaiser(_BLOCK_SIZE, 2)
    fine, coarse = build_dct_matrix(size)[: size // 2], build_dct_matrix(size // 2)
    low_pass = np.clip(1 - np.arange(size // 2) / (size // 2) / 0.7, 0, 1)[:, None]
    matrices = (analysis, analysis * windows, windows, coarse.T @ fine, coarse.T @ (low_pass * fine))
    return [torch.tensor(matrix.reshape(-1, size), dtype=torch.float32, device=device) for matrix in matrices]


def _apply_shrinkage(planes: Tensor) -> Tensor:
    """Return (N, S, S) `planes` with unit noise variance, denoised by hard thresholding and then a Wiener filter.

    A block cannot remove noise at scales above its size, so the lowest frequencies come from half the resolution
    (Facciolo 2017).
    """
    analysis, synthesis, windows, downsample, upsample = _build_matrices(planes.shape[-1], planes.device)
    blocks = (len(planes), _BLOCK_SIZE, len(windows), _BLOCK_SIZE, len(windows))
    noisy = (analysis @ planes @ analysis.T).view(blocks)

    def invert_dct(gain: Tensor) -> Tensor:
        block_weight = 1 / gain.sum(1).sum(2).clamp_min(1)  # sparse blocks carry less noise
        coefficients = gain.mul_(noisy).mul_(block_weight[:, None, :, None]).flatten(3).flatten(1, 2)
        return synthesis.T @ coefficients @ synthesis / (windows.T @ block_weight @ windows)

    mask = noisy.abs().gt_(_THRESHOLD)
    mask[:, 0, :, 0] = 1
    energy = (analysis @ invert_dct(mask) @ analysis.T).view(blocks).square_()
    energy[:, 0, :, 0] = 1e6
    clean = invert_dct(energy.div_(energy + _WIENER_NOISE_VARIANCE))
    if planes.shape[-1] <= 2 * _BLOCK_SIZE:
        return clean
    coarse = _apply_shrinkage(downsample @ planes @ downsample.T)
    return clean + upsample.T @ (coarse - downsample @ clean @ downsample.T) @ upsample


def _denoise_patches(patches: Tensor) -> Tensor:
    """Return denoised (N, C, S, S) `patches`. PCA is per patch, so saturated or unusual colors stay local."""
    mean = patches.mean((2, 3), keepdim=True)
    centered = (patches - mean).flatten(2)
    differences = (patches[..., 4:, 4:] - patches[..., :-4, :-4]).flatten(2)
    brightness = F.normalize(mean[..., 0].clamp_min(0) + 0.1, dim=1)  # the first component if noise dominates
    covariance = differences @ differences.mT / differences.shape[-1]
    basis = torch.linalg.eigh(covariance + brightness @ brightness.mT).eigenvectors
    components = (basis.mT @ centered).view(-1, *patches.shape[2:])
    return (basis @ _apply_shrinkage(components).view_as(centered)).view_as(patches) + mean


def _correct_saturation_bias(mean: Tensor, std: float) -> Tensor:
    """Return `mean` plus a parabolic estimate of the bias from clipping noise at 1, which is at most 0.4 `std`."""
    return mean + 0.4 * std * ((mean - 1) / (1.3 * std) + 1.3).clamp(0, 1).square()


def _correct_shadow_bias(stabilized: Tensor, floor: float) -> None:
    """Remove, in place, the positive bias from clipping noise of unit variance at `floor`."""
    is_near_floor = stabilized < floor + CLIPPING_RANGE
    if is_near_floor.any():
        means = correct_clipping_bias(stabilized[is_near_floor].cpu().numpy(), np.ones(()), floor)[0]
        stabilized[is_near_floor] = torch.from_numpy(means).to(stabilized)


def denoise_planes(
    frames: Sequence[Array],
    noise: NoiseModel,
    device: torch.device | None = None,
    period: int = 2,
    floor: float | None = None,
) -> Array:
    """Return `frames[0]` denoised, with the other aligned (H, W) float32 `frames` as guides.

    Each frame is packed into planes by the CFA `period`. `floor` is the value at which the noise was clipped.
    """
    if noise.shot + noise.read == 0:
        return frames[0]
    shot, read = noise.shot, max(noise.read, noise.shot**2 / 2)
    size = _PATCH_STRIDE + _OVERLAP
    height, width = (length // period for length in frames[0].shape)
    row_count, column_count = (ceil_div(length + _OVERLAP, _PATCH_STRIDE) for length in (height, width))
    rows = np.pad(np.arange(height), (_OVERLAP, row_count * _PATCH_STRIDE - height), "reflect")
    reflected = np.pad(np.arange(width), (_OVERLAP, column_count * _PATCH_STRIDE - width), "reflect")
    column_indices = torch.from_numpy(reflected).to(device)
    angles = torch.linspace(0, torch.pi / 2, _OVERLAP + 2, device=device or "cpu", dtype=torch.float32)
    ramp = angles[1:-1].sin().square()
    taper = torch.cat([ramp, ramp.new_ones(_PATCH_STRIDE - _OVERLAP), ramp.flip(0)])

    def denoise_strip(index: int) -> Tensor:
        lines = (period * rows[index * _PATCH_STRIDE :][:size, None] + np.arange(period)).ravel()
        strip = torch.from_numpy(np.stack([frame[lines] for frame in frames]))[None].to(device)
        stabilized = apply_anscombe(F.pixel_unshuffle(strip, period), shot, read).index_select(3, column_indices)
        patches = stabilized[0].unfold(2, size, _PATCH_STRIDE).permute(2, 0, 1, 3)
        batches = patches.split(_PATCH_BATCH_SIZE)
        clean = torch.cat([_denoise_patches(batch.contiguous())[:, : period**2] for batch in batches])
        columns = (clean * taper * taper[:, None]).flatten(1).T
        return F.fold(columns, stabilized.shape[2:], size, stride=_PATCH_STRIDE)[..., _OVERLAP : _OVERLAP + width]

    total = ramp.new_zeros(period**2, row_count * _PATCH_STRIDE + _OVERLAP, width)
    for index, result in enumerate(map_parallel(denoise_strip, range(row_count), device)):
        total[:, index * _PATCH_STRIDE : index * _PATCH_STRIDE + size] += result

    def restore(stabilized: Tensor) -> Tensor:
        if floor is not None:
            _correct_shadow_bias(stabilized, float(apply_anscombe(np.array(floor), shot, read)))
        # The transform is concave above black, so the mean of stabilized values is low by up to shot / 4.
        clean = invert_anscombe(stabilized, shot, read) + shot / 4 * (stabilized / 2 + 0.5).clamp(0, 1)
        clean = clean if floor is None else clean.clamp_min_(floor)
        return F.pixel_shuffle(_correct_saturation_bias(clean, (shot + read) ** 0.5), period)[0]

    strips = total[:, _OVERLAP : _OVERLAP + height].split(_PATCH_STRIDE, 1)
    return torch.cat(map_parallel(restore, strips, device)).cpu().numpy()
