"""Estimate the noise of a frame from the frame alone, by fitting shot and read noise to its flattest blocks."""

from typing import NamedTuple

import numpy as np

from rgbwfuse.arrays import Array
from rgbwfuse.estimation.blocks import MIN_LIT_SIGNAL, Blocks, measure_blocks
from rgbwfuse.estimation.clipped_gaussian import correct_clipping_bias
from rgbwfuse.estimation.leakage import estimate_leakage
from rgbwfuse.estimation.low_noise import MIN_DEFICIT, is_partly_noise
from rgbwfuse.estimation.neighbors import get_signal_planes
from rgbwfuse.sensor.binning import split_block_sites
from rgbwfuse.sensor.frame import Frame, RgbwFrame
from rgbwfuse.sensor.layout import crop_to_period
from rgbwfuse.sensor.levels import RawLevels
from rgbwfuse.sensor.noise import NO_NOISE, NoiseModel

_MIN_FLAT_COUNT = 16  # blocks that are fitted, however textured
_MAX_FLAT_TEXTURE = 1.2  # times the noise variance
_MAX_VARIANCE_RATIO = 2.3  # to the median flat block; noise alone exceeds it in one block in a thousand
_MIN_LIT_FRACTION = 0.25  # of the blocks; fewer lit blocks are not selected separately
_MAX_LIT_UNCERTAINTY = 1.8  # of a fit to the lit blocks; see `Leakage`
_MAX_ITERATIONS = 6  # of selecting flat blocks and fitting them; each halves the error that clipping causes
_TOLERANCE = 0.01  # relative change of the fitted variance at which the iteration stops
_GROUP_COUNT = 12  # of blocks of about the same brightness
_SAMPLES_PER_BLOCK, _MAX_GROUP_WEIGHT = 3, 120  # a group's weight: its blocks overlap and share their texture
# Grain varies between captures. Noise up to the first multiple of it counts as none, and from the second in full.
_GRAIN_RAMP = (1.3, 2.0)

# The fit works in thousandths of white, so that one list of candidates serves every bit depth.
_THOUSANDTHS = RawLevels(0, 1000)
_KNEES = np.geomspace(0.1, 3000, 104)  # read over shot


class NoiseMeasurement(NamedTuple):
    """The total noise of one pixel, the signals at which it was measured, and its possible overestimate as a factor."""

    model: NoiseModel
    signal: Array
    uncertainty: float


def _compute_typical_read(shot: Array) -> Array:
    """Return the typical read variance of a phone sensor with this `shot`, in thousandths of white."""
    return 3 * shot + 5 * shot**2 + 0.3


def _fit_model(signal: Array, variance: Array, levels: RawLevels) -> NoiseModel:
    """Return the maximum likelihood model. A weak prior determines the ratio of shot to read in flat frames."""
    scale, order = _THOUSANDTHS.span / levels.span, np.argsort(signal)
    edges = np.linspace(0, len(signal), min(_GROUP_COUNT, len(signal)) + 1).astype(int)
    count = np.diff(edges)
    sums = (np.add.reduceat(values[order], edges[:-1]) for values in (signal * scale, variance * scale**2))
    level, measured = (total / count for total in sums)
    weight, shape = np.minimum(count * _SAMPLES_PER_BLOCK, _MAX_GROUP_WEIGHT), level.clip(0) + _KNEES[:, None]
    shots = (measured / shape) @ weight / weight.sum()
    prior = np.log(shots * _KNEES / _compute_typical_read(shots)) ** 2
    best = np.argmin(np.log(shots[:, None] * shape) @ weight + prior)
    return NoiseModel(float(shots[best]), float(shots[best] * _KNEES[best]), levels=_THOUSANDTHS).in_codes_of(levels)


def select_rank(values: Array, rank: int) -> float:
    return float(np.partition(values, rank)[rank])


def _select_flattest(texture: Array, variance: Array) -> Array:
    """Return the mask of blocks to fit. `texture` and `variance` are multiples of the expected noise variance."""
    is_flat = texture <= max(_MAX_FLAT_TEXTURE, select_rank(texture, min(_MIN_FLAT_COUNT, len(texture) // 2)))
    median_variance = select_rank(variance[is_flat], int(is_flat.sum()) // 2)
    return is_flat & (variance <= _MAX_VARIANCE_RATIO * max(median_variance, 1))


def _is_read_noise_too_low(lit_model: NoiseModel, min_signal: float, read: float) -> bool:
    """Return whether `read` is too low for `lit_model`, which was fitted to signals from `min_signal` up.

    The model bounds the read noise if that was a large part of what it was fitted to. Otherwise the bound is one
    electron.
    """
    is_read_measured = lit_model.shot * min_signal < 2 * lit_model.read
    return MIN_DEFICIT * read < (lit_model.read if is_read_measured else lit_model.shot**2)


def _fit_blocks(blocks: Blocks, is_lit: Array, levels: RawLevels, binned_count: int) -> NoiseMeasurement:
    """Fit the flattest blocks, among which are always some of the mask `is_lit`."""
    means = blocks.means
    model = _fit_model((means * blocks.weights).sum(0), blocks.variance * binned_count, levels)
    for _ in range(_MAX_ITERATIONS):
        means, retained = correct_clipping_bias(blocks.means, np.sqrt(model.variance(means)), blocks.floor)
        weights = retained * blocks.weights
        signal, scale = (weights * means).sum(0) / weights.sum(0), weights.sum(0) / binned_count
        expected = model.variance(signal) * scale
        texture, variance = blocks.texture / expected, blocks.variance / expected
        is_flat = _select_flattest(texture, variance)
        if not is_lit.all():
            is_flat[is_lit] = _select_flattest(texture[is_lit], variance[is_lit])
        model = _fit_model(signal[is_flat], (blocks.variance / scale)[is_flat], levels)
        if np.allclose(model.variance(signal) * scale, expected, _TOLERANCE, 0):
            break
    if not is_lit.all():
        is_lit_flat = is_flat & is_lit
        lit_model = _fit_model(signal[is_lit_flat], (blocks.variance / scale)[is_lit_flat], levels)
        if _is_read_noise_too_low(lit_model, float(signal[is_lit_flat].min()), model.read):
            model, is_flat = lit_model, is_lit_flat
    guide_detail = blocks.guide_detail * binned_count / model.variance(blocks.guide_mean)
    detail = np.where(blocks.weights[1] > 0, guide_detail, texture)
    leakage = estimate_leakage(variance[is_lit], detail[is_lit], texture[is_lit], is_flat[is_lit])
    return NoiseMeasurement(model.times(leakage.noise_fraction), signal[is_flat], leakage.uncertainty)


def _measure_noise(blocks: Blocks | None, levels: RawLevels, binned_count: int = 1) -> NoiseMeasurement:
    """Fit the noise of one pixel to `blocks`, in which each value is the mean of `binned_count` pixels."""
    if blocks is None:
        return NoiseMeasurement(NO_NOISE.in_codes_of(levels), np.zeros(1), 1)
    # Unlit blocks, such as a masked border, carry no information on shot noise. They must not displace the lit ones
    # from the selection, unless those are too textured to measure.
    is_lit = (blocks.means * blocks.weights).sum(0) > MIN_LIT_SIGNAL * levels.span
    if _MIN_LIT_FRACTION <= is_lit.mean() < 1 and is_partly_noise(blocks.structure[is_lit]):
        measurement = _fit_blocks(blocks, is_lit, levels, binned_count)
        if measurement.uncertainty < _MAX_LIT_UNCERTAINTY:
            return measurement
    return _fit_blocks(blocks, np.ones_like(is_lit), levels, binned_count)


def measure_plane(raw: Array, levels: RawLevels, period: int = 2) -> NoiseMeasurement:
    """Measure the total noise of one plane whose CFA repeats every `period` pixels."""
    return _measure_noise(measure_blocks([raw], [], period, levels), levels)


def _measure_frame(frame: Frame) -> NoiseMeasurement:
    levels, cell = frame.levels, frame.sensor.cell
    if isinstance(frame, RgbwFrame):
        guides = get_signal_planes(frame)[1:]
        return _measure_noise(measure_blocks([frame.bayer], guides, 2, levels, is_dense=not guides), levels)
    if cell.binning is None:
        return measure_plane(frame.mosaic, levels, cell.side)
    color, *white = split_block_sites(crop_to_period(frame.mosaic, cell.side), cell)
    # Without white, the two diagonals of a Quad Bayer block guide each other.
    color, guide = (color, white[0]) if white else (color[::3], color[1:3])
    return _measure_noise(measure_blocks(color, guide, 2, levels), levels, len(color))


def estimate_noise(frame: Frame) -> NoiseModel:
    """Return the noise that a method should remove, in the frame's DN: the total noise minus the sensor's grain.

    Defective pixels, row and column offsets, clipped highlights and regions with less noise than the rest of the frame
    are ignored. Noise that was clipped at black is given as it was before clipping. Where the white frame is constant
    or has less noise than the Bayer frame, the estimate is that of the Bayer frame.
    """
    frame = frame.correct_black_level()
    model, signal, uncertainty = _measure_frame(frame)
    total, grain = (float(part.variance(signal).mean()) for part in (model, frame.sensor.frame_grain))
    if not (total and grain):
        return model
    # A frame counts as clean unless the lower bound of its noise exceeds the grain.
    confidence = float(np.interp(total / uncertainty / grain, _GRAIN_RAMP, (0, 1)))
    return model.times(max(1 - grain / total, 0) * confidence)


def get_or_estimate_noise(frame: Frame) -> NoiseModel:
    """Return `frame.noise`, or an estimate if that is None."""
    return estimate_noise(frame) if frame.noise is None else frame.noise
