"""Sample a frame in small blocks, and separate each block's noise from its texture.

After Ponomarenko et al. 2007: in an 8x8 DCT block, the low frequencies indicate whether the block is flat and the high
ones measure its noise. The two are independent under white noise, so selecting by one does not bias the other. Most
frames also have a *guide*: other pixels with the same texture and independent noise. Subtracting it cancels most
texture. A *window* is a square of the frame that holds one block for each site of the CFA tile.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from rgbwfuse.arrays import Array, ArrayOrTensor, as_array, is_tensor
from rgbwfuse.estimation.clipped_gaussian import estimate_clip_signal
from rgbwfuse.estimation.low_noise import MIN_CAPTURED_VARIANCE, detect_low_noise_windows
from rgbwfuse.estimation.plateaus import detect_saturation_threshold
from rgbwfuse.sensor.levels import RawLevels

MIN_LIT_SIGNAL = 0.002  # of the signal range
_BLOCK_SIZE = 8
_MAX_BLOCKS_PER_AXIS = 44  # of a frame, summed over the sites of its CFA tile
_MAX_DISJOINT_BLOCKS_PER_AXIS = 38  # in a frame so large that its blocks do not overlap, and are independent
_MIN_FINE_INDEX_SUM = 9  # of a frequency's two DCT indices
_DETAIL_BAND_START = 5 / 8  # of the Nyquist frequency of the unpacked guide
_HISTOGRAM_STRIDE = 13  # through the sampled pixels; coprime with the block size
_MAX_SATURATED_FRACTION = 0.04  # of a block's pixels
_FALLBACK_SATURATED_FRACTION = 0.7  # the limit in a frame that has few blocks below the first one
_MAX_WINDOW_SATURATED_FRACTION = 0.08  # of the pixels of a guide's window
_MAX_COLORLESS_CONTRAST = 0.03  # standard deviation over mean of the site means of a window
_SHARED_TEXTURE_WEIGHT = 0.3  # of the detail common to block and guide in the texture; low frequencies are the rest
# A guide collects at least as much light as its block, so it has at least as much variance unless it was scaled or
# replaced. The minimum ratios, for the median of a frame and for one block:
_MIN_FRAME_GUIDE_RATIO, _MIN_BLOCK_GUIDE_RATIO = 0.8, 0.15
_STRUCTURE_TOLERANCE = 1.4  # divides the measures of structure that have larger sampling errors
_COMMON_POWER_TOLERANCE = 4  # times the variance; the guide cancels most of the texture that it has in common
_HALF_NORMAL_QUARTILE = 0.319  # the lower quartile of the magnitude of a standard normal variable
_QUANTIZATION_MARGIN = 0.5  # DN squared; rounding makes the quartile of weaker noise 0
_TYPICAL_KNEE = 0.02  # of the signal range: about the signal at which shot noise exceeds read noise
_EPSILON = 1e-9


def build_dct_matrix(size: int) -> Array:
    """Return the orthonormal DCT-II matrix, with one basis vector per row."""
    index = np.arange(size)
    basis = np.cos(np.pi * index[:, None] * (index + 0.5) / size)
    return (basis / np.linalg.norm(basis, axis=1, keepdims=True)).astype(np.float32)


def _build_bands() -> list[Array]:
    """Return the coarse and the fine basis vectors, in columns, without those that row or column noise excites."""
    vertical, horizontal = np.divmod(np.arange(_BLOCK_SIZE**2), _BLOCK_SIZE)
    basis = np.kron(build_dct_matrix(_BLOCK_SIZE), build_dct_matrix(_BLOCK_SIZE))
    is_fine = vertical + horizontal >= _MIN_FINE_INDEX_SUM
    return [np.ascontiguousarray(basis[band & (vertical > 0) & (horizontal > 0)].T) for band in (~is_fine, is_fine)]


def _build_detail_band() -> Array:
    """Return the highest frequencies of a window whose 2x2 sites are interleaved, as columns that ignore site means."""
    rows = build_dct_matrix(2 * _BLOCK_SIZE)[round(_DETAIL_BAND_START * 2 * _BLOCK_SIZE) :]
    basis = np.kron(rows, rows).reshape(-1, _BLOCK_SIZE, 2, _BLOCK_SIZE, 2).transpose(2, 4, 1, 3, 0)
    return (basis - basis.mean((2, 3), keepdims=True)).reshape(4 * _BLOCK_SIZE**2, -1)


_COARSE_BAND, _FINE_BAND = _build_bands()
_DETAIL_BAND = _build_detail_band()
_MEAN_WEIGHTS = np.full(_BLOCK_SIZE**2, 1 / _BLOCK_SIZE**2, np.float32)  # a product is faster than a short reduction


class Blocks(NamedTuple):
    """The statistics of N blocks, in DN above black. Arrays are (N,) unless noted."""

    variance: Array  # in the fine band, after subtracting the guide
    texture: Array  # about `variance` in a flat block and higher in a textured one, with independent errors
    means: Array  # (2, N) of each block and of its guide
    weights: Array  # (2, N) with which their noise enters `variance`; the second is 0 for a block with no guide
    structure: Array  # of each block's window: about 1 for white Gaussian noise, and higher for scene content
    guide_detail: Array  # the variance at the highest frequencies of the guide's window
    guide_mean: Array  # the mean of that window
    floor: float  # the signal at which noise may have been clipped


class _Samples(NamedTuple):
    """Blocks on a (rows, columns, sites) grid. `pixels` and the two bands have one more axis."""

    pixels: Array
    coarse: Array
    fine: Array
    mean: Array
    saturated_fraction: Array
    min_value: float


def _extract_windows(plane: ArrayOrTensor, period: int, is_dense: bool) -> Array:
    """Return (rows, columns, period * period, 64) raw values: one block for each CFA site of each sampled window."""
    height, width = (size // period for size in plane.shape)
    is_large = min(height, width) * period >= _MAX_BLOCKS_PER_AXIS * _BLOCK_SIZE
    max_block_count = _MAX_DISJOINT_BLOCKS_PER_AXIS if is_large else _MAX_BLOCKS_PER_AXIS
    if is_dense:
        max_block_count = 2 * _MAX_BLOCKS_PER_AXIS
    strides = [max(_BLOCK_SIZE // 2, math.ceil(size * period / max_block_count)) for size in (height, width)]
    tiles = plane[: height * period, : width * period].reshape(height, period, width, period).swapaxes(1, 2)
    if is_tensor(tiles):
        windows = as_array(tiles.unfold(0, _BLOCK_SIZE, strides[0]).unfold(1, _BLOCK_SIZE, strides[1]))
    else:
        windows = np.lib.stride_tricks.sliding_window_view(tiles, (_BLOCK_SIZE, _BLOCK_SIZE), (0, 1))
        windows = windows[:: strides[0], :: strides[1]]
    return windows.reshape(*windows.shape[:2], period**2, _BLOCK_SIZE**2)


def _transform(pixels: Array, basis: Array) -> Array:
    """Return `pixels @ basis`, one row of windows at a time.

    A single large product would start BLAS threads, which then spin on the cores that the method needs.
    """
    return (pixels.reshape(len(pixels), -1, pixels.shape[-1]) @ basis).reshape(*pixels.shape[:-1], *basis.shape[1:])


def _sample_blocks(planes: Sequence[ArrayOrTensor], period: int, levels: RawLevels, is_dense: bool) -> _Samples:
    """Sample the mean of `planes`."""
    raw = np.stack([_extract_windows(plane, period, is_dense) for plane in planes])
    threshold = detect_saturation_threshold(raw.ravel()[::_HISTOGRAM_STRIDE], levels.black, levels.white)
    saturated_count = np.einsum("p...i->...", (raw >= threshold).view(np.uint8), dtype=np.uint16)
    saturated_fraction = saturated_count / (len(planes) * _BLOCK_SIZE**2)
    pixels = raw.mean(0, np.float32) if len(planes) > 1 else raw[0].astype(np.float32)
    coarse, fine, mean = (_transform(pixels, basis) for basis in (_COARSE_BAND, _FINE_BAND, _MEAN_WEIGHTS))
    return _Samples(pixels, coarse, fine, mean - np.float32(levels.black), saturated_fraction, float(raw.min()))


def _compute_dot(first: Array, second: Array) -> Array:
    return np.einsum("...i,...i->...", first, second)


def _compute_power(coefficients: Array) -> Array:
    return _compute_dot(coefficients, coefficients) / coefficients.shape[-1]


def _compute_residual_variance(values: Array, regressor: Array) -> Array:
    """Return the variance along the last axis of `values` that is left after fitting a multiple of `regressor`."""
    energy = _compute_dot(regressor, regressor)
    residual = values - (_compute_dot(values, regressor) / (energy + _EPSILON))[..., None] * regressor
    return _compute_dot(residual, residual) / (values.shape[-1] - (energy > _EPSILON))


def _find_guided_blocks(color: _Samples, guide: _Samples, knee: float) -> Array:
    """Return the mask of blocks whose guide is unsaturated and has the noise of a capture by the same sensor."""
    # Crosstalk can keep one site of a saturated window below the threshold.
    is_unsaturated = guide.saturated_fraction.mean(-1, keepdims=True) < _MAX_WINDOW_SATURATED_FRACTION
    is_unsaturated = is_unsaturated & (guide.saturated_fraction < _MAX_SATURATED_FRACTION)
    if not is_unsaturated.any():
        return is_unsaturated
    power_ratio = (_compute_power(guide.fine) + _EPSILON) / (_compute_power(color.fine) + _EPSILON)
    texture = (_compute_power(color.coarse) / (color.mean.clip(0) + knee))[is_unsaturated]
    is_smooth = texture <= np.sort(texture)[len(texture) // 4]
    has_noise = np.mean(power_ratio[is_unsaturated][is_smooth] >= _MIN_FRAME_GUIDE_RATIO) >= 0.5
    return is_unsaturated & has_noise & (power_ratio > _MIN_BLOCK_GUIDE_RATIO)


def _compute_structure(color: _Samples, variance: Array, texture: Array, detail: Array) -> Array:
    """Return (rows, columns) ratios that are about 1 in a window of white Gaussian noise and higher for scene content.

    `texture` and `detail` both equal `variance` on average in such a window.
    """
    # The annotations keep mypy from enumerating NumPy's overloads, which takes minutes here.
    window_variance: Array = variance.mean(-1) + _EPSILON
    window_detail: Array = detail.mean(-1) / _STRUCTURE_TOLERANCE
    spectral_ratio: Array = np.maximum(texture.mean(-1), window_detail) / window_variance
    site_correlation: Array = _compute_power(color.coarse.sum(2)) / (_compute_power(color.coarse).sum(-1) + _EPSILON)
    # Text and thin lines have a flat spectrum too, but unlike noise they leave many pixels unchanged.
    pixels: Array = color.pixels.reshape(*window_variance.shape, -1, 2, _BLOCK_SIZE)
    row_steps: Array = (pixels[..., 0, :] - pixels[..., 1, :]).reshape(*window_variance.shape, -1)
    haar_details: Array = np.sort(np.abs(row_steps[..., ::2] - row_steps[..., 1::2])) / 2
    quartile_std: Array = haar_details[..., haar_details.shape[-1] // 4] / _HALF_NORMAL_QUARTILE
    variance_ratio: Array = window_variance / (quartile_std**2 + _QUANTIZATION_MARGIN)
    sparsity: Array = cv2.medianBlur(variance_ratio.astype(np.float32), 3)
    ratios: list[Array] = [spectral_ratio, site_correlation, sparsity / _STRUCTURE_TOLERANCE]
    return np.max(ratios, 0)


def _compute_fine_structure(variance: Array, common_power: Array, detail: Array) -> Array:
    """Return (rows, columns) ratios that are about 1 where `variance` is noise, however strong the coarse texture.

    Noise gives the guide's `detail` the same power as `variance`. Texture does so only by coincidence, and then has a
    far larger `common_power` in block and guide.
    """
    variance, common_power, detail = (values.mean(-1) + _EPSILON for values in (variance, common_power, detail))
    ratios: list[Array] = [detail / variance, variance / detail, common_power / variance / _COMMON_POWER_TOLERANCE]
    return np.max(ratios, 0)


def _find_usable_blocks(color: _Samples, signal: Array, variance: Array, structure: Array, span: float) -> Array:
    """Return the mask of blocks that carry the frame's noise. Any other would be selected as the flattest."""
    saturated = color.saturated_fraction
    is_unsaturated = saturated.max(-1) <= _MAX_SATURATED_FRACTION
    window_mean = color.mean.mean(-1)
    is_colorless = (window_mean > MIN_LIT_SIGNAL * span) & (color.mean.std(-1) < _MAX_COLORLESS_CONTRAST * window_mean)
    is_low_noise = detect_low_noise_windows(signal.mean(-1), variance.mean(-1), structure, is_unsaturated, is_colorless)
    is_usable = ~is_low_noise[..., None] & (variance > MIN_CAPTURED_VARIANCE)
    is_usable &= saturated < _FALLBACK_SATURATED_FRACTION
    if not is_usable.any():
        return is_usable
    lowest_decile = np.sort(saturated[is_usable])[np.count_nonzero(is_usable) // 10]
    return is_usable & (saturated <= max(_MAX_SATURATED_FRACTION, lowest_decile))


def measure_blocks(
    color_planes: Sequence[Array], guide_planes: Sequence[Array], period: int, levels: RawLevels, is_dense: bool = False
) -> Blocks | None:
    """Return the blocks of the mean of `color_planes` that carry the frame's noise, or None if there is none.

    The guide is the mean of `guide_planes`, if any. The CFA repeats every `period` pixels, which must be 2 if there is
    a guide. `is_dense` samples more blocks, for a frame in which few are flat because no guide cancels their texture.
    """
    if min(color_planes[0].shape) < period * _BLOCK_SIZE:
        return None
    color = _sample_blocks(color_planes, period, levels, is_dense)
    knee = _TYPICAL_KNEE * levels.span
    if guide_planes:
        guide = _sample_blocks(guide_planes, period, levels, is_dense)
        is_guided = _find_guided_blocks(color, guide, knee)
        guide_detail = _compute_power(guide.pixels.reshape(*is_guided.shape[:2], -1) @ _DETAIL_BAND)
    else:
        guide, is_guided, guide_detail = color, np.zeros(color.mean.shape, bool), np.zeros(color.mean.shape[:2])
    means = np.stack([color.mean, guide.mean])
    signals = means.clip(0)
    ratio = np.minimum(signals[0] / (signals[1] + 1), 1) * is_guided
    weights = np.stack([np.ones_like(ratio), ratio**2]) / (1 + ratio**2)

    # Two mixes of a block and its guide with independent and equal noise: the difference cancels the texture.
    relative_variance = signals + np.float32(knee)
    difference_mix = np.stack([np.ones_like(ratio), -ratio]) * np.sqrt(weights[0])
    sum_mix = np.stack([ratio * relative_variance[1], relative_variance[0] * is_guided])
    sum_mix *= np.sqrt(weights[0] / relative_variance.prod(0))
    coarse, fine = (
        [mix[0, ..., None] * first + mix[1, ..., None] * second for mix in (difference_mix, sum_mix)]
        for first, second in ((color.coarse, guide.coarse), (color.fine, guide.fine))
    )
    variance, texture = _compute_residual_variance(*fine), _compute_residual_variance(*coarse)
    common_power = _compute_power(fine[1])
    texture += _SHARED_TEXTURE_WEIGHT * is_guided * (common_power - texture)

    scaled_detail = is_guided * guide_detail[..., None] * (relative_variance * weights).sum(0) / relative_variance[1]
    structure = _compute_structure(color, variance, texture, scaled_detail)
    fine_structure = _compute_fine_structure(variance, common_power, scaled_detail)
    structure_bound = np.where(is_guided.all(-1), np.minimum(structure, fine_structure), structure)
    is_usable = _find_usable_blocks(color, (signals * weights).sum(0), variance, structure_bound, levels.span)
    if not is_usable.any():
        return None
    window_index = np.nonzero(is_usable)[:2]
    return Blocks(
        variance[is_usable],
        texture[is_usable],
        means[:, is_usable],
        weights[:, is_usable],
        structure[window_index],
        guide_detail[window_index],
        guide.mean.mean(-1)[window_index],
        estimate_clip_signal(min(color.min_value, guide.min_value) if is_guided.any() else color.min_value, levels),
    )
