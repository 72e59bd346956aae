"""Fit the photon transfer curve of one gain: temporal variance as a linear function of the signal."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from rgbwfuse.arrays import Array
from rgbwfuse.calibration.dark_frames import (
    MIN_UNCLIPPED_FRACTION,
    DarkFrames,
    estimate_clip_level,
    estimate_row_variance,
)
from rgbwfuse.calibration.series import MeanVarianceSamples, SeriesStatistics
from rgbwfuse.errors import RgbwError
from rgbwfuse.estimation.clipped_gaussian import CLIPPING_RANGE
from rgbwfuse.estimation.variance_fit import QUANTIZATION_VARIANCE
from rgbwfuse.sensor.noise import NoiseModel

_LINEAR_FRACTION = 0.8  # of the range up to saturation; real sensors bend above it
_MIN_SAMPLE_COUNT = 50  # in a point, for a variance within 20%
_MODEL_ERROR = 0.005  # of a variance: no sensor follows a line more closely, however many pixels are measured
_MIN_TERM_FRACTION = 0.2  # of the variance at its end of the line, for a term to be measured and not extrapolated
_MAX_ERROR = 0.1  # the standard error of shot or read, relative to its value
_MAX_RESIDUAL = 0.1  # the relative residual that is allowed in addition to the sampling error
_MIN_VARIANCE = 0.3  # DN squared; below it, quantization noise depends on the fractional part of the level
_ERROR_FLOOR = 0.03  # points that are measured better than this have equal weights in the residual
_ITERATION_COUNT = 4
CAPTURE_DARKS = "capture dark frames into a directory named dark"
_CAPTURE_LEVELS = "capture pairs at several light levels between dark and saturation, a directory for each"


@dataclass(frozen=True)
class PhotonTransferFit:
    """One gain's fit, with the measured points."""

    model: NoiseModel
    signal: Array  # of each point, in DN above black
    variance: Array  # of each point, in DN squared
    samples: Array  # the sample count of each point
    used: Array  # the mask of the points that were fitted
    error: float = 0.0  # the larger standard error of shot and read, relative to its value
    row_offsets: Array = field(default_factory=lambda: np.zeros(0))  # a sample of the rows' offsets, in DN


def fit_photon_transfer(
    measured: Sequence[SeriesStatistics], dark: DarkFrames | None, black: float, saturation: float
) -> PhotonTransferFit:
    """Return the fit to the series of one gain, whose raw values range from `black` to `saturation`."""
    darks, floor = dark.series_list if dark else [], estimate_clip_level(measured)
    darkest = darks or [min(measured, key=lambda series: series.level)]
    row_variance = estimate_row_variance(darkest, floor)
    dark_ids = set(map(id, darks))
    parts = [series.points.merge_samples() if id(series) in dark_ids else series.points for series in measured]
    points = MeanVarianceSamples.concatenate(parts)
    points = MeanVarianceSamples(*(values[points.samples >= _MIN_SAMPLE_COUNT] for values in points))
    _, unclipped = points.correct_clipping(floor)
    points = points._replace(variance=points.variance + row_variance * unclipped**2)
    (level, variance, samples), unclipped = points.correct_clipping(floor)

    signal, span = level - black, saturation - black
    used = (signal < _LINEAR_FRACTION * span) & (signal + CLIPPING_RANGE * np.sqrt(variance) < span)
    used &= (unclipped >= MIN_UNCLIPPED_FRACTION) & (variance > 0)
    if not used.any():
        raise RgbwError(f"too few pixels are neither saturated nor clipped; {_CAPTURE_LEVELS}")
    line, error = _fit_line(signal[used], variance[used], samples[used])
    read = max(float(line[1]) - QUANTIZATION_VARIANCE, 0)
    model = NoiseModel(float(line[0]), read, min(row_variance, read))
    return PhotonTransferFit(model, signal, variance, samples, used, error, darkest[0].row_offsets)


def _fit_line(signal: Array, variance: Array, samples: Array) -> tuple[Array, float]:
    """Return shot and read by weighted least squares, and their larger relative error. Raise if it is unreliable."""
    design = np.stack([signal, np.ones(len(signal))], 1)
    sampling_variance = 2 / samples  # the relative variance of a measured variance
    sampling_variance += (variance < _MIN_VARIANCE) * (QUANTIZATION_VARIANCE / variance) ** 2
    expected = variance
    for _ in range(_ITERATION_COUNT):
        weight = 1 / (expected**2 * (sampling_variance + _MODEL_ERROR**2))
        covariance = np.linalg.inv(design.T @ (design * weight[:, None]) + 1e-12 * weight.sum() * np.eye(2))
        line = covariance @ design.T @ (weight * variance)
        expected = np.maximum(design @ line, variance / 2)
    errors = np.sqrt(covariance.diagonal()) / np.maximum(line, [1e-12, _MIN_VARIANCE])
    (shot, read), darkest, brightest = line, signal.min(), signal.max()

    if shot * (brightest - darkest) < _MIN_TERM_FRACTION * expected.max() or errors[0] > _MAX_ERROR:
        raise RgbwError(
            f"the unsaturated signal spans only {brightest - darkest:.0f} DN, too little to separate shot from "
            f"read noise; {CAPTURE_DARKS}, and {_CAPTURE_LEVELS}"
        )
    if read < _MIN_TERM_FRACTION * expected.min() or errors[1] > _MAX_ERROR:
        raise RgbwError(
            f"too little of the captures is dark enough to show read noise (the darkest part is {darkest:.0f} DN "
            f"above black), or the black level is wrong; {CAPTURE_DARKS}, or give `black`"
        )
    excess_variance = (variance / expected - 1) ** 2 - sampling_variance
    residual = np.average(excess_variance, weights=1 / (sampling_variance + _ERROR_FLOOR**2))
    if residual > _MAX_RESIDUAL**2:
        raise RgbwError(
            f"the variance misses a straight line by {residual**0.5:.0%}; capture a still scene as linear raw frames, "
            "with denoising off, and put each gain in its files' names, as 24db"
        )
    return line, float(errors.max())
