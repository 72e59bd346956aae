"""Fit shot and read variance to noisy frames whose clean signal is known."""

import numpy as np

from rgbwfuse.arrays import Array
from rgbwfuse.errors import RgbwError
from rgbwfuse.estimation.clipped_gaussian import CLIPPING_RANGE, compute_clipped_moments
from rgbwfuse.sensor.levels import RawLevels
from rgbwfuse.sensor.noise import NO_NOISE, NoiseModel

QUANTIZATION_VARIANCE = 1 / 12  # the variance that quantization adds; a noise model describes the signal before it


class VarianceCurve:
    """The squared error summed by clean raw value, so that memory does not grow with the number of frames."""

    def __init__(self, levels: RawLevels) -> None:
        self.levels = levels
        self._count, self._squares = np.zeros((2, levels.white + 1))

    def add_pair(self, clean: Array, noisy: Array) -> None:
        raw, squared_error = self.levels.quantize(clean).ravel(), np.subtract(noisy, clean, dtype=np.float32) ** 2
        self._count += np.bincount(raw, minlength=len(self._count))
        self._squares += np.bincount(raw, squared_error.ravel(), len(self._count))

    def compute_points(self) -> tuple[Array, Array, Array]:
        """Return the signal above black, the measured variance and the pixel count of every raw value that occurred."""
        raw = np.flatnonzero(self._count)
        return raw - self.levels.black, self._squares[raw] / self._count[raw], self._count[raw]

    def find_unclipped_points(self, model: NoiseModel) -> Array:
        """Return the mask of points that clipping does not affect under `model`."""
        variance = model.variance(self.compute_points()[0]) + QUANTIZATION_VARIANCE
        return np.minimum(*self._compute_headroom(variance)) > CLIPPING_RANGE

    def _compute_headroom(self, variance: Array) -> tuple[Array, Array]:
        """Return the distances of each point to 0 and to white, in standard deviations."""
        raw, std = np.flatnonzero(self._count), np.sqrt(variance)
        return raw / std, (self.levels.white - raw) / std

    def fit(self) -> NoiseModel:
        """Return the weighted least squares fit to the points at least three standard deviations from clipping.

        If those have too few pixels, all unsaturated points are used, corrected for clipping.
        """
        from scipy.optimize import nnls

        signal, variance, count = self.compute_points()
        raw = signal + self.levels.black
        is_inside = (raw > 0) & (raw < self.levels.white)
        if not is_inside.any():
            raise RgbwError("every pixel is clipped, so there is no noise to measure")
        design = np.stack([signal.clip(0), np.ones(len(signal))], 1)
        expected = np.full(len(signal), np.average(variance, weights=count) + 1e-9)
        for _ in range(8):
            below, above = self._compute_headroom(expected)
            is_unclipped = np.minimum(below, above) > CLIPPING_RANGE
            used = is_unclipped if count[is_unclipped].sum() > 0.3 * count[is_inside].sum() else is_inside
            weight = np.sqrt(count) / expected * used
            unclipped = variance / (_compute_half_moment(below) + _compute_half_moment(above))
            solution = nnls(design * weight[:, None], unclipped * weight)[0]
            expected = design @ solution + 1e-3
        return NoiseModel(float(solution[0]), max(float(solution[1]) - QUANTIZATION_VARIANCE, 0), levels=self.levels)


def _compute_half_moment(distance: Array) -> Array:
    """Return the second moment of one half of a unit Gaussian that is clipped at `distance` from its mean."""
    distance = np.minimum(distance, 8)  # larger distances give 0.5 too, but with cancellation errors
    _, mean, variance = compute_clipped_moments(distance)
    return variance + (mean - distance) ** 2 - 0.5


def fit_pair(clean: Array, noisy: Array, levels: RawLevels) -> NoiseModel:
    """Return the noise of `noisy` relative to `clean`, fitted to a sample of their rows."""
    curve = VarianceCurve(levels)
    step = clean.size // 200_000 | 1
    curve.add_pair(clean[::step], noisy[::step])
    return curve.fit() if (clean[::step] % levels.white).any() else NO_NOISE
