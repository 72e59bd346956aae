"""Denoise a Bayer frame without shifting the mean of any CFA site.

The methods invert the Anscombe transform algebraically, which is biased by up to a quarter of the shot noise, and a
network adds a bias of its own. Without a white frame that reaches 1 DN, which tints the shadows. The noise has a mean
of zero, so the mean difference between input and result measures the bias, by CFA site and signal level.
"""

from collections.abc import Callable

import numpy as np

from rgbwfuse.arrays import Array, ArrayOrTensor, as_array, copy_to_device_of, get_namespace
from rgbwfuse.estimation.noise import get_or_estimate_noise
from rgbwfuse.sensor.frame import Frame, RgbwFrame
from rgbwfuse.sensor.levels import MAX_RAW_VALUE, RawLevels
from rgbwfuse.sensor.noise import NoiseModel

_BLOCK_SIZE = 8  # pixels of one site; the level of a block is nearly independent of the noise in any one pixel
_MIN_BLOCKS_PER_BIN = 128  # measures the bias to 1% of the noise's standard deviation
_MAX_BIN_COUNT = 16
_CLIPPING_SIGMAS = 2  # closer than this to a clipping level, the input's mean is itself biased
_MAX_BIAS_SIGMAS = 0.25


def _compute_block_means(plane: ArrayOrTensor) -> Array:
    row_count, column_count = (size // _BLOCK_SIZE for size in plane.shape)
    rows = plane[: row_count * _BLOCK_SIZE, : column_count * _BLOCK_SIZE].reshape(row_count, _BLOCK_SIZE, -1)
    column_sums = rows.sum(1, dtype=get_namespace(plane).float32)
    return as_array(column_sums.reshape(-1, _BLOCK_SIZE).sum(1)) / _BLOCK_SIZE**2


def _fit_bias(noisy: ArrayOrTensor, denoised: ArrayOrTensor, noise: NoiseModel, levels: RawLevels) -> Array:
    """Return the value to add to each raw value 0..white of `denoised`. Both planes hold one CFA site."""

    def compute_sigma(values: Array | float) -> Array:
        return np.sqrt(noise.variance(np.asarray(values) - levels.black))

    if min(noisy.shape) < _BLOCK_SIZE:
        return np.zeros(levels.white + 1)
    floor = float(noisy.min())
    low = floor + _CLIPPING_SIGMAS * compute_sigma(floor)
    high = levels.white - _CLIPPING_SIGMAS * compute_sigma(levels.white)
    block_levels = _compute_block_means(denoised)
    residuals = _compute_block_means(noisy) - block_levels
    order = np.argsort(block_levels)
    order = order[(low < block_levels[order]) & (block_levels[order] < high)]
    if not len(order):
        return np.zeros(levels.white + 1)
    bins = np.array_split(order, np.clip(len(order) // _MIN_BLOCKS_PER_BIN, 1, _MAX_BIN_COUNT))
    bin_levels = np.array([block_levels[indices].mean() for indices in bins])
    max_biases = _MAX_BIAS_SIGMAS * compute_sigma(bin_levels)
    biases = np.clip([residuals[indices].mean() for indices in bins], -max_biases, max_biases)
    knots = np.r_[floor, low, bin_levels, high, levels.white]
    return np.interp(np.arange(levels.white + 1), knots, np.r_[0, biases[0], biases, biases[-1], 0])


def denoise_unbiased(denoise: Callable[[Frame], ArrayOrTensor], frame: Frame) -> ArrayOrTensor:
    """Return `denoise(frame)`, with its bias removed if `frame` is from a Bayer sensor and has no white frame.

    `denoise` then gets the frame scaled to 16 bits, so that its result is rounded to DN once, after the
    correction. Saturated pixels whose result is within one standard deviation of white stay saturated.
    """
    if not (isinstance(frame, RgbwFrame) and frame.sensor.cell.is_bayer and frame.white.min() == frame.white.max()):
        return denoise(frame)
    levels, scale = frame.levels, MAX_RAW_VALUE // frame.levels.white
    sensor = frame.sensor.with_levels(levels.deepened())
    noise = get_or_estimate_noise(frame).in_codes_of(levels)
    scaled = frame.replace_planes([plane * scale for plane in frame.planes], sensor).with_noise(noise)
    denoised, result = denoise(scaled), get_namespace(frame.bayer).empty_like(frame.bayer)
    for row, column, _ in frame.pattern.sites:
        site = np.s_[row::2, column::2]
        biases = _fit_bias(scaled.bayer[site], denoised[site], noise.in_codes_of(sensor.levels), sensor.levels)
        table = levels.quantize((np.arange(len(biases)) + biases) / scale).astype(np.int32)
        result[site] = copy_to_device_of(result, table)[denoised[site]]
    near_white = levels.white - float(noise.variance(np.asarray(levels.span))) ** 0.5
    result[(frame.bayer == levels.white) & (result >= near_white)] = levels.white
    return result
