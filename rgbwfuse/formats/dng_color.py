"""Convert between a DNG's color tags and a `ColorProfile` (DNG 1.7, "Mapping Camera Color Space to CIE XYZ Space")."""

from typing import NamedTuple

import numpy as np
from tifffile import DATATYPE

from rgbwfuse.arrays import Array
from rgbwfuse.formats.tiff import Directory
from rgbwfuse.sensor.color import SRGB_TO_XYZ, ColorProfile

_D65_ILLUMINANT = 21
_D65_WHITE = SRGB_TO_XYZ.sum(1)
_D50_WHITE = np.array([0.96422, 1, 0.82521])
_BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])
# Correlated color temperature in kelvin, by the Exif LightSource code.
_ILLUMINANT_TEMPERATURES = {
    **{1: 5500, 2: 4150, 3: 2850, 4: 5500, 9: 5500, 10: 6500, 11: 7500, 12: 6400, 13: 5050, 14: 4150},
    **{15: 3525, 16: 2925, 17: 2850, 18: 5500, 19: 6500, 20: 5500, 21: 6500, 22: 7500, 23: 5000, 24: 3200},
}
_WHITE_POINT_ITERATIONS = 30


class _Calibration(NamedTuple):
    """The 3x3 matrices for one illuminant. `forward_matrix` is zero if the file has none."""

    xyz_to_camera: Array
    reference_to_camera: Array
    forward_matrix: Array


def _read_calibration(tags: Directory, index: int) -> _Calibration:
    def get_matrix(name: str, default: Array) -> Array:
        return tags.get_numbers(f"{name}{index}", default).reshape(3, 3)

    reference_to_camera = np.diag(tags.get_numbers("AnalogBalance", (1, 1, 1)))
    if tags.get_bytes("CameraCalibrationSignature") == tags.get_bytes("ProfileCalibrationSignature"):
        reference_to_camera = reference_to_camera @ get_matrix("CameraCalibration", np.eye(3))
    xyz_to_camera = reference_to_camera @ get_matrix("ColorMatrix", np.zeros(9))
    return _Calibration(xyz_to_camera, reference_to_camera, get_matrix("ForwardMatrix", np.zeros(9)))


def _compute_temperature(white: Array) -> float:
    """Return the correlated color temperature in kelvin of the XYZ `white`, by McCamy's cubic approximation."""
    x, y = white[:2] / white.sum()
    slope = np.clip((x - 0.3320) / min(0.1858 - y, -1e-3), -1.2, 2)  # the range in which the cubic is monotonic
    return float(np.polyval([449, 3525, 6823.3, 5520.33], slope))


def _interpolate_calibration(tags: Directory, white: Array) -> _Calibration:
    """Return the matrices for the XYZ `white`, which are linear in inverse temperature between two illuminants."""
    first, second = _read_calibration(tags, 1), _read_calibration(tags, 2)
    illuminants = [int(tags.get_numbers(f"CalibrationIlluminant{index}", 0)[0]) for index in (1, 2)]
    first_kelvin, second_kelvin = map(_ILLUMINANT_TEMPERATURES.get, illuminants)
    if not (second.xyz_to_camera.any() and first_kelvin and second_kelvin) or first_kelvin == second_kelvin:
        return first
    kelvin = _compute_temperature(white)
    weight = np.clip((1 / kelvin - 1 / second_kelvin) / (1 / first_kelvin - 1 / second_kelvin), 0, 1)
    blended = _Calibration(*(weight * np.array(first) + (1 - weight) * np.array(second)))
    if first.forward_matrix.any() and second.forward_matrix.any():
        return blended
    return blended._replace(forward_matrix=first.forward_matrix + second.forward_matrix)


def _get_as_shot_neutral(tags: Directory) -> Array | None:
    neutral = tags.get_numbers("AsShotNeutral")
    return neutral if len(neutral) == 3 and neutral.min() > 0 else None


def _find_white_point(tags: Directory) -> Array:
    """Return the XYZ of the as-shot white, or of D65 if the file states none."""
    neutral, white = _get_as_shot_neutral(tags), _D65_WHITE
    if neutral is None:
        x, y = tags.get_numbers("AsShotWhiteXY", (0, 0))
        return np.array([x, y, 1 - x - y]) / y if x > 0 and y > 0 else white
    for _ in range(_WHITE_POINT_ITERATIONS):  # the matrix depends on the white point, and the white point on it
        white = np.linalg.solve(_interpolate_calibration(tags, white).xyz_to_camera, neutral)
    return white


def compute_adaptation(source_white: Array, target_white: Array) -> Array:
    """Return the Bradford matrix that maps the XYZ `source_white` to `target_white`."""
    cone_gains = (_BRADFORD @ target_white) / (_BRADFORD @ source_white)
    return np.linalg.inv(_BRADFORD) @ np.diag(cone_gains) @ _BRADFORD


def has_color_matrix(tags: Directory) -> bool:
    return bool(tags.get_numbers("ColorMatrix1").any())


def compute_color_profile(tags: Directory) -> ColorProfile:
    """Return the as-shot white balance, and the matrix from balanced camera RGB to linear sRGB at that white point."""
    if not has_color_matrix(tags):
        neutral = _get_as_shot_neutral(tags)
        return ColorProfile() if neutral is None else ColorProfile(neutral[1] / neutral[0], neutral[1] / neutral[2])
    white = _find_white_point(tags)
    calibration = _interpolate_calibration(tags, white)
    neutral = calibration.xyz_to_camera @ white
    if calibration.forward_matrix.any():
        camera_to_reference = np.linalg.inv(calibration.reference_to_camera)
        forward_matrix = calibration.forward_matrix * (_D50_WHITE / calibration.forward_matrix.sum(1))[:, None]
        camera_to_d50 = (forward_matrix / (camera_to_reference @ neutral)) @ camera_to_reference
        camera_to_d65 = compute_adaptation(_D50_WHITE, _D65_WHITE) @ camera_to_d50
    else:
        camera_to_d65 = compute_adaptation(white, _D65_WHITE) @ np.linalg.inv(calibration.xyz_to_camera)
    matrix = np.linalg.inv(SRGB_TO_XYZ) @ camera_to_d65 * neutral
    return ColorProfile(neutral[1] / neutral[0], neutral[1] / neutral[2], matrix.tolist())


def set_color_profile(tags: Directory, profile: ColorProfile) -> None:
    """Write `profile` as a D65 matrix and a white balance.

    Converters normalize each row of the matrix to a sum of 1, so the row sums go into the white balance instead.
    """
    neutral = profile.display_to_camera.sum(1).astype(float)
    xyz_to_camera = profile.display_to_camera @ np.linalg.inv(SRGB_TO_XYZ) / neutral[1]
    tags.set_tag("ColorMatrix1", DATATYPE.SRATIONAL, xyz_to_camera)
    tags.set_tag("AsShotNeutral", DATATYPE.RATIONAL, abs(neutral / neutral[1]))
    tags.set_tag("CalibrationIlluminant1", DATATYPE.SHORT, _D65_ILLUMINANT)
