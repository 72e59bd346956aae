"""Flicker: the change of a prediction's error between consecutive frames."""

from collections.abc import Iterable
from itertools import pairwise, zip_longest
from statistics import fmean

import numpy as np

from rgbwfuse.arrays import Array, RawImage, as_array
from rgbwfuse.errors import RgbwError, prefix_errors
from rgbwfuse.sensor.color import GAMMA, ColorProfile
from rgbwfuse.sensor.sensor import Sensor

_BLOCK_SIZE = 8  # about the size of the low-frequency artifacts that denoising leaves
_NOISE_TOLERANCE = 2  # of 255: exceeds the effect of the target's residual noise on a block's luma
_TOE = 0.001  # added before the gamma curve, whose infinite slope at black would amplify noise
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])  # ITU-R BT.601


def compute_block_luma(bayer: RawImage, profile: ColorProfile, sensor: Sensor) -> Array:
    """Return the display luma in 0..255 of the mean color of each complete block of `bayer`."""
    rows, columns = (length // _BLOCK_SIZE for length in bayer.shape)
    if not (rows and columns):
        height, width = bayer.shape
        raise RgbwError(f"{width}x{height} is too small; width and height must be at least {_BLOCK_SIZE}")
    tile_count = _BLOCK_SIZE // 2
    cropped = bayer[: rows * _BLOCK_SIZE, : columns * _BLOCK_SIZE]
    lines = cropped.reshape(rows, tile_count, 2, -1).sum(1, dtype=np.uint32)
    sums = sum(lines.reshape(rows, 2, columns, tile_count, 2)[:, :, :, index] for index in range(tile_count))
    means, sites = sensor.levels.to_unit(np.divide(sums, tile_count**2)), sensor.pattern.sites
    camera = [np.mean([means[:, y, :, x] for y, x, site in sites if site == color], 0) for color in range(3)]
    balanced = (np.stack(camera, -1) * profile.gains).clip(0, 1)
    return 255 * ((balanced @ profile.ccm.T).clip(0, 1) + _TOE) ** (1 / GAMMA) @ _LUMA_WEIGHTS


def compute_pair_flicker(prediction_change: Array, target_change: Array) -> float:
    """Return the RMS change of the error, from the changes of `compute_block_luma` between two frames.

    The target's residual noise is unpredictable, so each block may match `target_change` either exactly or reduced by
    `_NOISE_TOLERANCE`. The target itself then scores 0, and so does a constant prediction of a static scene.
    """
    denoised_change = target_change - target_change.clip(-_NOISE_TOLERANCE, _NOISE_TOLERANCE)
    squared_errors = np.minimum((prediction_change - target_change) ** 2, (prediction_change - denoised_change) ** 2)
    return float(np.sqrt(squared_errors.mean()))


def compute_flicker(
    predictions: Iterable[RawImage], targets: Iterable[RawImage], profile: ColorProfile, sensor: Sensor
) -> float:
    """Return the mean of `compute_pair_flicker` over the consecutive frames of a clip."""
    sizes: set[str] = set()

    def compute_lumas(frame_number: int, pair: tuple[RawImage | None, RawImage | None]) -> Array:
        with prefix_errors(f"frame {frame_number}"):
            if any(frame is None for frame in pair):
                raise RgbwError(f"has no {'result' if pair[0] is None else 'truth'}")
            frames = [sensor.levels.check(as_array(frame)) for frame in pair]
            sizes.update(f"{frame.shape[1]}x{frame.shape[0]}" for frame in frames)
            if len(sizes) > 1:
                raise RgbwError(f"the sizes differ: {', '.join(sorted(sizes))}")
            return np.stack([compute_block_luma(frame, profile, sensor) for frame in frames])

    lumas = (compute_lumas(number, pair) for number, pair in enumerate(zip_longest(predictions, targets), 1))
    values = [compute_pair_flicker(*(current - previous)) for previous, current in pairwise(lumas)]
    if not values:
        raise RgbwError("flicker needs at least two frames")
    return fmean(values)
