"""A fast ISP for video previews. Its images approximate the official ISP's, and are not for scoring."""

import cv2
import numpy as np

from rgbwfuse.arrays import Array, RawImage
from rgbwfuse.sensor.color import GAMMA, ColorProfile
from rgbwfuse.sensor.levels import MAX_RAW_VALUE
from rgbwfuse.sensor.pattern import BayerPattern
from rgbwfuse.sensor.sensor import Sensor

_TO_BGR = {pattern: getattr(cv2, f"COLOR_Bayer{pattern.value}2BGR") for pattern in BayerPattern}
_GAMMA_TABLE = (255 * np.linspace(0, 1, MAX_RAW_VALUE + 1) ** (1 / GAMMA)).astype(np.uint8)
_STRIP_PIXELS = 2**15  # so that a strip's intermediate results stay in the cache


def render_preview(bayer: RawImage, profile: ColorProfile, sensor: Sensor) -> Array:
    """Return (H, W, 3) uint8 in OpenCV's BGR order from the raw frame `bayer`, with a bilinear demosaic.

    Colors are computed in 16 bits with the white level at 65535, so each step saturates where the official ISP clips.
    """
    scales = profile.gains[::-1] * (MAX_RAW_VALUE / sensor.levels.span)
    balance, matrix = np.column_stack([np.diag(scales), -sensor.black * scales]), profile.ccm[::-1, ::-1].copy()
    camera = cv2.demosaicing(bayer, _TO_BGR[sensor.pattern])
    image = np.empty(camera.shape, np.uint8)
    strip_height = max(_STRIP_PIXELS // bayer.shape[1], 1)
    for top in range(0, len(bayer), strip_height):
        linear: Array = cv2.transform(cv2.transform(camera[top : top + strip_height], balance), matrix)
        _GAMMA_TABLE.take(linear, out=image[top : top + strip_height], mode="wrap")  # the fastest mode
    return image
