"""Build a frame from a user's planes, checked against the CFA of the sensor."""

from collections.abc import Sequence

from rgbwfuse.arrays import ArrayOrTensor, as_array_or_device_tensor
from rgbwfuse.errors import RgbwError
from rgbwfuse.estimation.cfa_detection import check_cfa
from rgbwfuse.sensor.frame import Frame, make_frame
from rgbwfuse.sensor.noise import NoiseModel
from rgbwfuse.sensor.sensor import Sensor


def make_validated_frame(
    planes: Sequence[ArrayOrTensor], sensor: Sensor, noise: NoiseModel | None = None, validate_cfa: bool = True
) -> Frame:
    """Return `make_frame(planes, sensor, noise)`. With `validate_cfa`, reject planes that contradict the CFA."""
    if len(planes) == 2 and not sensor.binned:
        raise RgbwError("a Bayer and a white frame are a binned pair, but the sensor is in full mode")
    frame = make_frame(planes, sensor, noise)
    if validate_cfa and len(planes) == 2:
        check_cfa(frame.planes, sensor)
    elif validate_cfa:  # `frame` may hold the binned mosaic
        check_cfa([sensor.levels.check(as_array_or_device_tensor(planes[0]))], sensor)
    return frame
