"""Track the noise of a stream of frames without a full estimate on every frame."""

import math

import numpy as np

from rgbwfuse.arrays import as_array, get_namespace
from rgbwfuse.estimation.neighbors import get_signal_planes
from rgbwfuse.estimation.noise import estimate_noise, select_rank
from rgbwfuse.estimation.variance_fit import QUANTIZATION_VARIANCE
from rgbwfuse.sensor.frame import Frame
from rgbwfuse.sensor.noise import NoiseModel

_SAMPLE_COUNT = 6000  # positions; their median has a relative error below 2%
_MAX_STD_RATIO = 1.07  # the change in standard deviation that triggers an estimate; about 1 dB of gain
_REFRESH_FRAMES = 16
_MAX_VARIANCE_RATIO = 1.25  # the factor within which two estimates of one variance lie
_MAX_AVERAGED_COUNT = 4


def _sample_differences(frame: Frame) -> tuple[np.ndarray, np.ndarray]:
    """Return the signal and the absolute mixed second difference, which cancels gradients, at unsaturated positions."""
    plane, period = get_signal_planes(frame)[-1], frame.sensor.grid.period
    step = math.isqrt(math.prod(plane.shape) // _SAMPLE_COUNT) | 1
    near, far = slice(None, -period, step), slice(period, None, step)
    samples = [plane[rows, columns] for rows in (near, far) for columns in (near, far)]
    corners = as_array(get_namespace(plane).stack(samples)).reshape(4, -1)
    first, second, third, fourth = corners.compress(corners.max(0) < frame.levels.white, 1).astype(np.float32)
    return (first + second + third + fourth) / 4 - frame.levels.black, np.abs(first - second - third + fourth)


class NoiseTracker:
    """Returns the noise of each frame in turn, estimated periodically and whenever a sampled statistic changes."""

    def __init__(self) -> None:
        self._noise: NoiseModel | None = None
        self._median, self._age, self._count = 0.0, 0, 0

    def __call__(self, frame: Frame) -> NoiseModel:
        signal, differences = _sample_differences(frame)

        def compute_variance(noise: NoiseModel) -> np.ndarray:
            return (noise + frame.sensor.frame_grain).variance(signal) + QUANTIZATION_VARIANCE

        def compute_median(noise: NoiseModel) -> float:
            return select_rank(differences / np.sqrt(compute_variance(noise)), len(signal) // 2) if len(signal) else 0.0

        self._age += 1
        if self._noise and self._age < _REFRESH_FRAMES:
            median = compute_median(self._noise)
            if median <= self._median * _MAX_STD_RATIO and self._median <= median * _MAX_STD_RATIO:
                return self._noise
        estimate, count = estimate_noise(frame), 1
        if self._noise and len(signal):
            ratio = np.mean(compute_variance(estimate) / compute_variance(self._noise))
            if 1 / _MAX_VARIANCE_RATIO < ratio < _MAX_VARIANCE_RATIO:
                count = min(self._count + 1, _MAX_AVERAGED_COUNT)
        self._count, weight = count, 1 / count
        self._noise = estimate.times(weight) + (self._noise or estimate).times(1 - weight)
        self._median, self._age = compute_median(self._noise), 0
        return self._noise
