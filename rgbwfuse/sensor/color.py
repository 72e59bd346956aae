"""The white balance gains and color correction matrix (CCM) of a scene."""

from dataclasses import dataclass

import numpy as np

from rgbwfuse.arrays import Array, RawImage, ceil_div
from rgbwfuse.errors import RgbwError
from rgbwfuse.sensor.levels import RawLevels
from rgbwfuse.sensor.pattern import BayerPattern

GAMMA = 2.2
_MAX_GAIN, _MAX_SAMPLED_LINES = 8, 1024
_MAX_SIGNAL = 0.95  # of the signal range; brighter tiles may be saturated
_MEAN_OFFSET = 0.002  # of the signal range; prevents balancing a black frame on its noise
SRGB_TO_XYZ = np.array([[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]])


@dataclass(frozen=True)
class ColorProfile:
    """The white balance gains and color correction matrix of a scene. The defaults are the identity.

    Args:
        r_gain: The white balance gain of red.
        b_gain: The white balance gain of blue.
        matrix: 3x3, by rows, from balanced camera RGB to linear display RGB.

    Example:
        >>> ColorProfile(r_gain=2, b_gain=1.5).gains.tolist()
        [2.0, 1.0, 1.5]
    """

    r_gain: float = 1.0
    b_gain: float = 1.0
    matrix: tuple[tuple[float, ...], ...] = ((1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0))

    def __post_init__(self) -> None:
        matrix = np.asarray(self.matrix, float)
        for name in ("r_gain", "b_gain"):
            if not 0 < getattr(self, name) < 1000:
                raise RgbwError(f"{name} is {getattr(self, name)}; it must lie between 0 and 1000")
            object.__setattr__(self, name, float(getattr(self, name)))
        if matrix.shape != (3, 3) or not (abs(matrix) < 1000).all() or abs(np.linalg.det(matrix)) < 1e-9:
            raise RgbwError("the color matrix (ccm_00 to ccm_22) must be 3x3, invertible and within +-1000")
        object.__setattr__(self, "matrix", tuple(map(tuple, matrix.tolist())))

    @property
    def gains(self) -> Array:
        return np.array([self.r_gain, 1, self.b_gain], np.float32)

    @property
    def ccm(self) -> Array:
        return np.array(self.matrix, np.float32)

    @property
    def display_to_camera(self) -> Array:
        """The 3x3 inverse of the white balance followed by the color matrix."""
        return np.linalg.inv(self.ccm * self.gains)


def estimate_gray_world(bayer: RawImage, pattern: BayerPattern, levels: RawLevels) -> ColorProfile:
    """Return the white balance that makes the unsaturated tiles of `bayer` gray on average."""
    step = 2 * ceil_div(max(bayer.shape), _MAX_SAMPLED_LINES)
    tiles = np.stack([levels.to_unit(bayer[row::step, column::step]).ravel() for row, column, _ in pattern.sites])
    unsaturated = tiles[:, tiles.max(0) < _MAX_SIGNAL]
    channels = [channel for _, _, channel in pattern.sites]
    means = np.bincount(channels, unsaturated.sum(1)) / np.bincount(channels) / max(unsaturated.shape[1], 1)
    red, green, blue = means.clip(0) + _MEAN_OFFSET
    return ColorProfile(*np.clip([green / red, green / blue], 1 / _MAX_GAIN, _MAX_GAIN))
