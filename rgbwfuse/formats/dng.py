"""Encode a Bayer frame as an uncompressed DNG 1.4."""

import numpy as np

from rgbwfuse.arrays import RawImage
from rgbwfuse.formats.dng_file import create_dng_image, encode_dng_image
from rgbwfuse.sensor.cfa import Cell
from rgbwfuse.sensor.color import ColorProfile
from rgbwfuse.sensor.sensor import Sensor


def encode_dng(bayer: RawImage, profile: ColorProfile, sensor: Sensor) -> bytes:
    """Return the DNG file of `bayer`, with the pattern and levels of `sensor`."""
    cfa, black_tile = Cell.parse(sensor.pattern).colours, np.array([[sensor.black]])
    return encode_dng_image(create_dng_image(sensor.levels.check(bayer), cfa, black_tile, sensor.white, profile))
