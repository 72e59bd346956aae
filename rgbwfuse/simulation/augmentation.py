"""Augmentations of training patches."""

from typing import Annotated

import cv2
import numpy as np
from pydantic import Field

from rgbwfuse.arrays import Array
from rgbwfuse.simulation.capture import to_linear
from rgbwfuse.simulation.motion import sample_log_uniform
from rgbwfuse.simulation.readout import Flaws, Probability

_POINT_LIGHT_RADIUS = 4  # sensor pixels
_POINT_LIGHT_STDS = 0.3, 1.3  # standard deviations in sensor pixels
_POINT_LIGHT_PEAKS = 0.05, 8  # of a photograph's white
_MAX_DIMMING_STOPS = 10
_DECODING_GAMMAS = 1.9, 2.5
_SATURATIONS = 0.55, 1.1
_HIGHLIGHT_GAINS = 0.5, 30  # added to the gain of a photograph's white
_HIGHLIGHT_EXPONENT = 6  # confines that gain to the brightest values
_ROTATION_STDS = 0.003, 0.6  # radians
_MAX_CHIRP_FREQUENCY = 0.28  # cycles per sensor pixel, a little above the binned Nyquist frequency
_CHIRP_RATES = 1e-4, 3e-3  # cycles per sensor pixel squared
_CHIRP_PEAKS = 0.1, 1
_DIM_WHITE_SCALES = 0.15, 0.8
_WHITE_SHIFTS = [(y, x) for y in (-1, 0, 1) for x in (-1, 0, 1) if y or x]


class Augmentation(Flaws):
    """The augmentations of training patches. It takes the settings of `Flaws` too.

    Args:
        flips: Use the flips and transposes that keep the phase of the CFA pattern and of the result.
        mixup: The probability of blending a patch's noisy frames at two gains.
        cutmix: The probability of pasting in a rectangle of another patch.
        exposure: Darken recorded scenes by up to this many stops.
        no_grain: The probability that a photograph is captured without residual noise.
        swap_colours: The probability of permuting a photograph's color channels.
        glints: The probability of adding point lights, which a network must distinguish from defective pixels.
        darkness: The probability of dimming a photograph by up to ten stops, or to black, before `glints` applies.
        cuts: The probability that a clip cuts to another scene.
        tone: The probability of decoding a photograph with a random gamma and saturation.
        highlights: The probability of expanding a photograph's highlights by up to 30 times.
        rotation: The probability of a small rotation and a sub-pixel shift of a photograph.
        chirps: The probability of replacing a photograph with stripes whose frequency and direction vary.
        dim_white: The probability that the white frame is scaled by 0.15 to 0.8, before or after its noise.
        shifted_white: The probability that the white frame is misaligned by one pixel.
        missing_white: The probability that the white frame is constant at the black level.

    Example:
        >>> Augmentation(cutmix=0.5, row_noise=(0, 0.3)).flips
        True
    """

    flips: bool = True
    mixup: Probability = 0
    cutmix: Probability = 0
    exposure: Annotated[float, Field(ge=0, le=8)] = 0
    no_grain: Probability = 0
    swap_colours: Probability = 0
    glints: Probability = 0
    darkness: Probability = 0
    cuts: Probability = 0.1
    tone: Probability = 0
    highlights: Probability = 0
    rotation: Probability = 0
    chirps: Probability = 0
    dim_white: Probability = 0
    shifted_white: Probability = 0
    missing_white: Probability = 0


def sample_event(probability: float, rng: np.random.Generator) -> bool:
    """Return True with `probability`. A probability of 0 consumes no random number."""
    return bool(probability) and rng.random() < probability


def apply_cutmix(planes: Array, other: Array, period: int, rng: np.random.Generator) -> Array:
    """Return (..., H, W) `planes` with a random rectangle of whole CFA tiles taken from `other`."""
    rows, columns = (
        slice(*np.sort(rng.choice(size // period + 1, 2, replace=False)) * period) for size in planes.shape[-2:]
    )
    mixed = planes.copy()
    mixed[..., rows, columns] = other[..., rows, columns]
    return mixed


def _add_point_lights(linear: Array, rng: np.random.Generator) -> None:
    """Add Gaussian spots in place. Half are near the center of a 2x2 block, where they cover one binned pixel."""
    offsets, color_std = np.arange(-_POINT_LIGHT_RADIUS, _POINT_LIGHT_RADIUS), rng.choice([0.1, 0.7])
    for _ in range(rng.integers(1, len(linear) // 8 + 2)):
        row, column = rng.integers(_POINT_LIGHT_RADIUS // 2, (len(linear) - _POINT_LIGHT_RADIUS) // 2, 2) * 2
        center = rng.uniform(-0.5, 1.5, 2) if rng.random() < 0.5 else rng.uniform(0.3, 0.7, 2)
        std = sample_log_uniform(_POINT_LIGHT_STDS, rng)
        vertical, horizontal = (np.exp(-0.5 * ((offsets - position) / std) ** 2) for position in center)
        color = sample_log_uniform(_POINT_LIGHT_PEAKS, rng) * np.exp(rng.normal(0, color_std, 3))
        spot = np.outer(vertical / vertical.max(), horizontal / horizontal.max())
        linear[row + offsets[:, None], column + offsets] += np.multiply.outer(spot, color)


def _generate_chirp(size: int, rng: np.random.Generator) -> Array:
    """Return the (size, size, 3) linear light of stripes with a quadratic phase, as in a part of a zone plate.

    Half of them are uniform in each 2x2 block, so that the binned Bayer and white frames sample the same points.
    """
    block_size = int(rng.integers(1, 3))
    coordinates = (np.arange(size) - size // 2) // block_size * block_size
    direction = rng.uniform(0, 2 * np.pi)
    frequencies = rng.uniform(0, _MAX_CHIRP_FREQUENCY) * np.array([np.sin(direction), np.cos(direction)])
    rates = sample_log_uniform(_CHIRP_RATES, rng) * rng.normal(1, 0.5, 2) * rng.choice([0, 1, 1, 1])
    phases = np.outer(frequencies, coordinates) + np.outer(rates / 2, coordinates**2)
    wave = np.cos(2 * np.pi * np.add.outer(*phases), dtype=np.float32)
    color = sample_log_uniform(_CHIRP_PEAKS, rng) * np.exp(rng.normal(0, rng.choice([0, 0.4]), 3))
    contrast = np.float32(1 - rng.random() ** 2)
    return np.multiply.outer(1 + contrast * wave, (color / 2).astype(np.float32))


def decode_photo(pixels: Array, settings: Augmentation, rng: np.random.Generator) -> Array:
    """Return the linear light of a photograph's (H, W, 3) `pixels`, varied by `tone` and `highlights`."""
    if sample_event(settings.tone, rng):
        saturation = rng.uniform(*_SATURATIONS)
        linear = to_linear(pixels, rng.uniform(*_DECODING_GAMMAS))
        linear = cv2.transform(linear, saturation * np.eye(3) + (1 - saturation) / 3)
    else:
        linear = to_linear(pixels)
    if sample_event(settings.highlights, rng):
        red, green, blue = cv2.split(linear)
        peak = np.maximum(np.maximum(red, green), blue).clip(0, 1)
        gain = 1 + sample_log_uniform(_HIGHLIGHT_GAINS, rng) * cv2.pow(peak, _HIGHLIGHT_EXPONENT)
        linear = linear * cv2.merge([gain] * 3)
    return linear


def resize_photo(linear: Array, size: int, settings: Augmentation, rng: np.random.Generator) -> Array:
    """Return square `linear` at `size` pixels. Only an enlargement is rotated, since a warp does not antialias."""
    source_size = len(linear)
    if source_size > size:
        return cv2.resize(linear, (size, size), interpolation=cv2.INTER_AREA)
    if not sample_event(settings.rotation, rng):
        return cv2.resize(linear, (size, size), interpolation=cv2.INTER_CUBIC)
    angle = rng.normal(0, sample_log_uniform(_ROTATION_STDS, rng))
    matrix: Array = cv2.getRotationMatrix2D((source_size / 2,) * 2, np.degrees(angle), size / source_size)
    matrix[:, 2] += (size - source_size) / 2 + rng.uniform(-1, 1, 2)
    return cv2.warpAffine(linear, matrix, (size, size), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)


def scale_white(white: Array, black: float, settings: Augmentation, rng: np.random.Generator) -> Array:
    """Return `white`, scaled about `black` with probability `dim_white` / 2. It applies before and after the noise."""
    if not sample_event(settings.dim_white / 2, rng):
        return white
    return (white.astype(np.float32) - black) * np.float32(sample_log_uniform(_DIM_WHITE_SCALES, rng)) + black


def augment_white(white: Array, black: float, settings: Augmentation, rng: np.random.Generator) -> Array:
    """Return the noisy (T, H, W) DN `white`, removed, misaligned or dimmed with the probabilities in `settings`."""
    if sample_event(settings.missing_white, rng):
        return np.full(white.shape, black, np.float32)
    if sample_event(settings.shifted_white, rng):
        y, x = _WHITE_SHIFTS[rng.integers(len(_WHITE_SHIFTS))]
        height, width = white.shape[1:]
        white = np.pad(white, ((0, 0), (1, 1), (1, 1)), "edge")[:, 1 + y : 1 + y + height, 1 + x : 1 + x + width]
    return scale_white(white, black, settings, rng)


def augment_image(linear: Array, settings: Augmentation, rng: np.random.Generator) -> Array:
    """Return the square image `linear` after the `chirps`, `swap_colours`, `darkness` and `glints` augmentations."""
    if sample_event(settings.chirps, rng):
        linear = _generate_chirp(len(linear), rng)
    if sample_event(settings.swap_colours, rng):
        linear = cv2.transform(linear, rng.permutation(np.eye(3)))
    if sample_event(settings.darkness, rng):
        linear = linear * np.float32(2 ** -rng.uniform(0, _MAX_DIMMING_STOPS) * rng.integers(2))
    if sample_event(settings.glints, rng):
        _add_point_lights(linear, rng)
    return linear
