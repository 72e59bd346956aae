"""Convert linear light from other RGB primaries to those of sRGB, which are BT.709's."""

from typing import NamedTuple

import cv2
import numpy as np

from rgbwfuse.arrays import Array
from rgbwfuse.formats.dng_color import compute_adaptation

type Chromaticity = tuple[float, float]
_D65, _ACES_WHITE = (0.3127, 0.329), (0.32168, 0.33767)


class Primaries(NamedTuple):
    """The CIE xy chromaticities of an RGB color space."""

    red: Chromaticity
    green: Chromaticity
    blue: Chromaticity
    white: Chromaticity = _D65

    def compute_xyz_matrix(self) -> Array:
        """Return the matrix from linear RGB to XYZ, with white at Y = 1."""
        coordinates = np.array([(x, y, 1 - x - y) for x, y in self]).T
        colors, white = coordinates[:, :3], coordinates[:, 3] / coordinates[1, 3]
        return colors * np.linalg.solve(colors, white)


SRGB = Primaries((0.64, 0.33), (0.3, 0.6), (0.15, 0.06))
ADOBE_RGB = Primaries((0.64, 0.33), (0.21, 0.71), (0.15, 0.06))
DISPLAY_P3 = Primaries((0.68, 0.32), (0.265, 0.69), (0.15, 0.06))
BT2020 = Primaries((0.708, 0.292), (0.17, 0.797), (0.131, 0.046))
ACES_AP0 = Primaries((0.7347, 0.2653), (0, 1), (0.0001, -0.077), _ACES_WHITE)
ACES_AP1 = Primaries((0.713, 0.293), (0.165, 0.83), (0.128, 0.044), _ACES_WHITE)
CIE_XYZ = Primaries((1, 0), (0, 1), (0, 0), (1 / 3, 1 / 3))


def convert_primaries(light: Array, primaries: Primaries) -> Array:
    """Return (H, W, 3) float32 `light` in sRGB's primaries and white. Negative values, out of gamut, become 0."""
    if primaries != SRGB:
        source, target = primaries.compute_xyz_matrix(), SRGB.compute_xyz_matrix()
        matrix = np.linalg.inv(target) @ compute_adaptation(source.sum(1), target.sum(1)) @ source
        light = cv2.transform(light, matrix)
    return light.clip(0)
