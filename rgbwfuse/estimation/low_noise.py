"""Detect regions with less noise than the rest of a frame allows: padding, overlays and clipped plateaus.

Texture only adds variance, so a noise estimate follows the lowest variances in a frame, and one such region would
determine it. A region is excluded only on evidence that the higher variance elsewhere is noise rather than texture.

All arrays are (rows, columns) grids with one value per sampled window, in DN above black.
"""

import cv2
import numpy as np

from rgbwfuse.arrays import Array

MIN_CAPTURED_VARIANCE = 0.02  # DN squared; quantization alone gives a captured window more
MIN_DEFICIT = 2.5  # factor below a variance bound; the variance of one window has a relative error of about 16%
_MAX_EXCLUDED_FRACTION = 2 / 3  # of the windows; a larger region defines the noise of the frame
_MAX_REFERENCE_COUNT = 96  # windows that every window is compared with
_MAX_NOISE_STRUCTURE = 1.35  # of a window that counts as white noise
_MIN_NOISE_FRACTION = 0.08  # of the windows, that must be white noise and contradict a window to exclude it
# Weaker evidence, for a region that a gap in variance separates from the other windows. Texture has a continuous
# distribution, so the gap is evidence by itself, and the other windows may be partly texture.
_MAX_PARTLY_NOISE_STRUCTURE, _MIN_PARTLY_NOISE_FRACTION = 3.1, 0.15
_MIN_GAP_FRACTION = 0.95  # of the other windows, that must lie above the gap
_MIN_COLORLESS_FRACTION = 0.5  # of the windows below the gap


def _compute_variance_bound(signal: Array, reference_signal: Array, reference_variance: Array) -> Array:
    """Return the lowest noise variance at `signal` of a sensor that has `reference_variance` at `reference_signal`.

    Variance never decreases with the signal. Toward black it falls fastest for the largest shot coefficient, which is
    the one that leaves one electron of read noise: variance = shot * (signal + shot).
    """
    shot = (np.sqrt(reference_signal**2 + 4 * reference_variance) - reference_signal) / 2
    return np.minimum(reference_variance, shot * (signal + shot))


def is_partly_noise(structure: Array) -> bool:
    """Return whether noise is a large part of the variance in many of the windows that have this `structure`."""
    return bool(np.mean(structure < _MAX_PARTLY_NOISE_STRUCTURE) >= _MIN_PARTLY_NOISE_FRACTION)


def _expand_mask(mask: Array) -> Array:
    """Add the adjacent windows, which may straddle the border of a region."""
    return cv2.dilate(mask.astype(np.uint8), np.ones((3, 3), np.uint8)).astype(bool)


def _find_below_noise(signal: Array, variance: Array, structure: Array, is_valid: Array) -> Array:
    """Return the mask of windows whose variance is inconsistent with that of many windows of white noise."""
    stride = np.count_nonzero(is_valid) // _MAX_REFERENCE_COUNT + 1
    is_noise = structure[is_valid][::stride] < _MAX_NOISE_STRUCTURE
    reference_signal, reference_variance = (values[is_valid][::stride][is_noise] for values in (signal, variance))
    is_low = MIN_DEFICIT * variance < reference_variance.max(initial=0)  # no bound exceeds its reference
    bounds = _compute_variance_bound(signal[is_low, None], reference_signal, reference_variance)
    contradiction_counts = np.count_nonzero(bounds > MIN_DEFICIT * variance[is_low, None], axis=-1)
    is_low[is_low.copy()] = contradiction_counts > _MIN_NOISE_FRACTION * len(is_noise)
    return is_low


def _find_below_gap(signal: Array, variance: Array, structure: Array, is_valid: Array, is_colorless: Array) -> Array:
    """Return the mask of the windows of lowest variance if they are colorless and a gap separates them.

    A flat surface beside dense texture leaves such a gap too, but it shows the CFA or is unlit.
    """
    is_lowest = is_valid & (variance <= MIN_DEFICIT * variance[is_valid].min())
    is_other = is_valid & ~_expand_mask(is_lowest)
    if not is_other.any() or np.mean(is_colorless[is_lowest]) < _MIN_COLORLESS_FRACTION:
        return np.zeros_like(is_valid)
    bounds = _compute_variance_bound(signal[is_lowest].mean(), signal[is_other], variance[is_other])
    has_gap = np.mean(bounds > MIN_DEFICIT * np.median(variance[is_lowest])) >= _MIN_GAP_FRACTION
    return is_lowest & has_gap & is_partly_noise(structure[is_other])


def detect_low_noise_windows(
    signal: Array, variance: Array, structure: Array, is_unsaturated: Array, is_colorless: Array
) -> Array:
    """Return the mask of windows that do not carry the noise of the frame.

    `signal` is a window's mean and `variance` its variance at high spatial frequencies. `structure` is its texture
    relative to `variance`, about 1 for white noise. Windows outside `is_unsaturated` are neither evidence nor detected.
    `is_colorless` marks lit windows whose CFA sites all have one mean, which a captured surface rarely gives.
    """
    is_constant = is_unsaturated & (variance <= MIN_CAPTURED_VARIANCE)
    is_valid = is_unsaturated & ~is_constant
    if not is_valid.any():
        return is_constant
    statistics = signal.clip(0), variance, structure, is_valid
    is_low = is_valid & (_find_below_noise(*statistics) | _find_below_gap(*statistics, is_colorless))
    if np.count_nonzero(is_low) > _MAX_EXCLUDED_FRACTION * np.count_nonzero(is_valid):
        is_low = np.zeros_like(is_low)
    is_excluded = _expand_mask(is_low | is_constant)
    return is_excluded if (is_valid & ~is_excluded).any() else is_low | is_constant
