"""The real crops, and modifications of raw planes that real captures have."""

from functools import cache

import numpy as np

import rgbwfuse
from tests.support import CROPS, LEVELS, MOSAICS

NOISE = rgbwfuse.read_noise("mipi-binned")
CROP_NUMBERS = range(1, 70, 2)


@cache
def read_crop(number, gain=24):
    """Return the Bayer and white planes of a real crop at `gain` in dB, and its ground truth."""
    dataset = _read_dataset(CROPS)
    scene = dataset.scenes[number // 2]
    frame = read_mosaic(number, 0).binned() if gain == 0 else dataset.frame(scene, gain)
    return frame.planes, dataset.truth(scene)


def read_mosaic(number, gain=24):
    dataset = _read_dataset(MOSAICS)
    return dataset.frame(dataset.scenes[number // 2], gain)


@cache
def _read_dataset(path):
    return rgbwfuse.read_dataset(path)


def scale_signal(plane, factor):
    return LEVELS.quantize(LEVELS.black + (plane.astype(float) - LEVELS.black) * factor)


def append_band(planes, row_count, mean=LEVELS.black, std=1.0):
    rng = np.random.default_rng(0)
    return [np.vstack([plane, LEVELS.quantize(rng.normal(mean, std, (row_count, plane.shape[1])))]) for plane in planes]


def add_crosstalk(planes, fraction):
    """Return a GBRG pair whose white pixels in red and in blue blocks differ by `fraction`."""
    bayer, white = planes
    factors = np.tile([[1, 1 - fraction / 2], [1 + fraction / 2, 1]], np.array(white.shape) // 2)
    return [bayer, scale_signal(white, factors)]
