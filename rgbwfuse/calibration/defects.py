"""Detect defective pixels: hot ones in dark frames, and those with a wrong response in flat fields."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from rgbwfuse.arrays import Array
from rgbwfuse.calibration.dark_frames import DarkFrames
from rgbwfuse.calibration.pair import compute_neighbor_mean, estimate_robust_std
from rgbwfuse.calibration.series import SeriesStatistics
from rgbwfuse.progress import log
from rgbwfuse.sensor.layout import crop_to_period
from rgbwfuse.sensor.levels import RawLevels
from rgbwfuse.sensor.noise import NoiseModel

_BLOCK_PERIODS = 4  # the block size; neither noise nor a defect shifts the mean of a block much
_MAX_NONUNIFORMITY = 0.04  # of a block's signal, relative to adjacent blocks; lens shading is far smoother
_MAX_NONUNIFORM_FRACTION = 0.05  # of blocks may be nonuniform, because of dust or a dead column
_MAX_NEIGHBOR_SPREAD = 0.5  # of the tolerance; the neighbors of a defect agree, those of scene detail do not
_TARGET_SIGNAL = 0.4  # of the range: bright enough to show a dead pixel, with room to show a hot one
_MIN_SIGMAS = 6  # of noise and fixed pattern; no valid pixel of a large sensor reaches this
_MIN_ERROR = 0.005  # of the range; interpolation would add more error than a smaller defect
_MIN_RESPONSE_ERROR = 0.3  # of the signal: one dead pixel in a binned two gives 0.5, and dust and shading far less
_MAX_DEFECTIVE_COUNT = 2  # of the eight neighbors, that may be defective too, as in a dead column
_NEIGHBOR_OFFSETS = np.array([step for step in product((-1, 0, 1), repeat=2) if any(step)])
_ROWS_PER_BAND = 64  # so that the passes over them stay in the cache


def select_defect_series(
    measured: Sequence[SeriesStatistics], dark: DarkFrames | None, levels: RawLevels
) -> list[SeriesStatistics]:
    """Return one dark and one lit series of one gain for each plane. A single lit series is not selected."""
    selected, target_level = [], levels.black + _TARGET_SIGNAL * levels.span
    for plane in dict.fromkeys(series.series.plane for series in measured):
        candidates = [series for series in measured if series.series.plane == plane]
        selected += [series for series in (dark.series_list if dark else []) if series.series.plane == plane][:1]
        if len(candidates) > 1:
            selected.append(min(candidates, key=lambda series: abs(series.level - target_level)))
    return selected


def measure_defective_pixels(measured: SeriesStatistics, noise: NoiseModel, levels: RawLevels) -> Array:
    """Return the (N, 2) x and y of the pixels whose temporal mean is far from that of their neighbors."""
    period, count = measured.series.period, len(measured.series.files)
    mean = np.zeros(measured.shape, np.float32)
    for frame in measured.series.read_frames():
        mean += frame
    mean /= count
    if not _is_uniform(mean, _BLOCK_PERIODS * period, noise, levels):
        log.info("%s is too uneven to show defective pixels; capture a uniform surface out of focus.", measured.series)
        return np.zeros((0, 2), int)
    sample = mean[:: len(mean) // _ROWS_PER_BAND | 1]
    pattern_std = estimate_robust_std(sample - compute_neighbor_mean(sample, period))

    def compute_tolerance(level: Array) -> Array:
        signal = level - np.float32(levels.black)
        by_noise = _MIN_SIGMAS * np.sqrt(noise.variance(signal) / min(count, 2))
        minimum = max(_MIN_SIGMAS * pattern_std, _MIN_ERROR * levels.span)
        return np.maximum(np.maximum(by_noise, _MIN_RESPONSE_ERROR * signal), minimum)

    candidates = []
    for top in range(0, len(mean), _ROWS_PER_BAND):
        band = mean[top : top + _ROWS_PER_BAND]
        expected = compute_neighbor_mean(band, period)
        candidates.append(np.flatnonzero(abs(band - expected) > compute_tolerance(expected) / 2) + top * mean.shape[1])
    positions = np.stack(np.unravel_index(np.concatenate(candidates), mean.shape), 1)

    neighbors = positions[:, None] + period * _NEIGHBOR_OFFSETS
    is_outside = (neighbors < 0) | (neighbors >= mean.shape)
    neighbors = np.where(is_outside, positions[:, None] - 2 * period * _NEIGHBOR_OFFSETS, neighbors)
    neighbor_values = np.sort(mean[neighbors[..., 0], neighbors[..., 1]], 1)
    low, high = neighbor_values[:, _MAX_DEFECTIVE_COUNT], neighbor_values[:, -1 - _MAX_DEFECTIVE_COUNT]
    value = mean[tuple(positions.T)]
    is_outlier = (value > high + compute_tolerance(high)) | (value < low - compute_tolerance(low))
    return positions[is_outlier & (high - low < _MAX_NEIGHBOR_SPREAD * compute_tolerance(high)), ::-1]


def _is_uniform(mean: Array, size: int, noise: NoiseModel, levels: RawLevels) -> bool:
    """Return whether each block of `size` pixels is about as bright as its neighbors, as in a flat field."""
    cropped = crop_to_period(mean, size)
    blocks = cropped.reshape(-1, size, cropped.shape[1]).mean(1).reshape(len(cropped) // size, -1, size).mean(2)
    signal = blocks - levels.black
    limit = _MAX_NONUNIFORMITY * abs(signal) + np.sqrt(noise.variance(signal))
    horizontal, vertical = (abs(np.diff(blocks, 2, axis)) / 2 for axis in (1, 0))
    is_nonuniform = np.concatenate([(horizontal > limit[:, 1:-1]).ravel(), (vertical > limit[1:-1]).ravel()])
    return bool(is_nonuniform.sum() <= _MAX_NONUNIFORM_FRACTION * len(is_nonuniform))
