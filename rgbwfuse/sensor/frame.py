"""The input of every method: raw planes together with their sensor.

The constructors copy tensors to the host, so users' frames hold arrays. `make_frame` leaves them on their accelerator.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from rgbwfuse.arrays import ArrayOrTensor, RawImage, as_array, as_array_or_device_tensor, get_namespace
from rgbwfuse.errors import RgbwError, prefix_errors
from rgbwfuse.sensor.binning import bin_values
from rgbwfuse.sensor.black import subtract_offsets
from rgbwfuse.sensor.levels import RawLevels
from rgbwfuse.sensor.noise import PIXELS_PER_BIN, NoiseModel
from rgbwfuse.sensor.pattern import BayerPattern
from rgbwfuse.sensor.presets import FUSION, SENSORS
from rgbwfuse.sensor.sensor import Mode, Plane, Sensor


class _BaseFrame:
    _PLANE_NAMES: ClassVar[tuple[str, ...]]
    _MODE: ClassVar[Mode]
    sensor: Sensor
    noise: NoiseModel | None

    def __post_init__(self) -> None:
        self._validate(as_array)

    @classmethod
    def _from_planes(cls, planes: Sequence[ArrayOrTensor], sensor: Sensor, noise: NoiseModel | None) -> Self:
        frame = cls.__new__(cls)
        vars(frame).update(zip(cls._PLANE_NAMES, planes, strict=True), sensor=sensor, noise=noise)
        frame._validate(as_array_or_device_tensor)
        return frame

    @property
    def levels(self) -> RawLevels:
        return self.sensor.levels

    @property
    def pattern(self) -> BayerPattern:
        """The Bayer pattern of the output."""
        return self.sensor.pattern

    def with_noise(self, noise: NoiseModel | None) -> Self:
        """Return a copy with `noise` as the noise to remove. The planes are shared and not validated again."""
        frame = copy(self)
        vars(frame)["noise"] = None if noise is None else noise.in_codes_of(self.levels)
        return frame

    def replace_planes(self, planes: Sequence[ArrayOrTensor], sensor: Sensor | None = None) -> Self:
        """Return a copy with `planes`, which are not validated, and with `sensor`. `noise` keeps its size in DN."""
        frame, sensor = copy(self), sensor or self.sensor
        noise = self.noise and replace(self.noise, levels=sensor.levels)
        vars(frame).update(zip(self._PLANE_NAMES, planes, strict=True), sensor=sensor, noise=noise)
        return frame

    def correct_black_level(self, gain: float | None = None) -> Self:
        """Return the frame with the one black level of `sensor.get_output_sensor(gain)`, where `gain` is in dB.

        `noise` keeps its size in DN. A frame whose sensor has no `black_levels`, as after this call, is returned as is.
        """
        if not self.sensor.black_levels:
            return self
        planes, sensor = [], self.sensor.get_output_sensor(gain)
        for name, offsets in zip(self._PLANE_NAMES, self.sensor.compute_black_offsets(gain), strict=True):
            plane = getattr(self, name)
            if name == "white" and plane.min() == plane.max():  # constant means absent, so it must stay constant
                offsets = offsets.mean(keepdims=True).round()
            planes.append(subtract_offsets(plane, offsets, sensor.white))
        return self.replace_planes(planes, sensor)

    def _validate(self, convert: Callable[[Any], ArrayOrTensor]) -> None:
        """`convert` and validate the planes, set the sensor's mode, and convert `noise` to the sensor's levels."""
        if not isinstance(self.sensor, Sensor) or not isinstance(self.noise, NoiseModel | None):
            raise RgbwError("a frame takes a Sensor, from `read_sensor`, and its noise as a NoiseModel or None")
        vars(self)["sensor"] = self.sensor.in_mode(self._MODE)
        for name in self._PLANE_NAMES:
            with prefix_errors(name):
                vars(self)[name] = self.levels.check(convert(getattr(self, name)))
        vars(self)["noise"] = self.noise and self.noise.in_codes_of(self.levels)


@dataclass(frozen=True, eq=False)
class RgbwFrame(_BaseFrame):
    """The Bayer frame and the white frame that a sensor outputs in binned mode.

    Args:
        bayer: (H, W) raw values (DN) of the color pixels.
        white: (H, W) raw values of the white pixels.
        sensor: By default the challenge's.
        noise: The noise to remove. Methods estimate it where it is None.

    Example:
        >>> RgbwFrame([[200, 300], [400, 200]], [[500, 500], [500, 500]]).levels
        RawLevels(black=64, white=1023)
    """

    _PLANE_NAMES = ("bayer", "white")
    _MODE = "binned"
    bayer: RawImage
    white: RawImage
    sensor: Sensor = FUSION
    noise: NoiseModel | None = None

    def _validate(self, convert: Callable[[Any], ArrayOrTensor]) -> None:
        super()._validate(convert)
        if str(self.bayer.device) != str(self.white.device):
            raise RgbwError(f"the Bayer frame is on {self.bayer.device} but the white frame is on {self.white.device}")
        if self.bayer.shape != self.white.shape:
            sizes = [f"{plane.shape[1]}x{plane.shape[0]}" for plane in self.planes]
            raise RgbwError(f"the Bayer frame is {sizes[0]} but the white frame is {sizes[1]}")

    @property
    def planes(self) -> tuple[RawImage, ...]:
        return self.bayer, self.white


@dataclass(frozen=True, eq=False)
class MosaicFrame(_BaseFrame):
    """The mosaic that a sensor outputs in full mode.

    Args:
        mosaic: (H, W) raw values (DN), one for each sensor pixel.
        sensor: By default the challenge's RGBW sensor.
        noise: The noise to remove. Methods estimate it where it is None.

    Example:
        >>> MosaicFrame([[500, 200, 500, 300]] * 4).binned().bayer.shape
        (2, 2)
    """

    _PLANE_NAMES = ("mosaic",)
    _MODE = "full"
    mosaic: RawImage
    sensor: Sensor = SENSORS["rgbw-remosaic"]
    noise: NoiseModel | None = None

    def _validate(self, convert: Callable[[Any], ArrayOrTensor]) -> None:
        super()._validate(convert)
        if min(self.mosaic.shape) < self.sensor.cell.side:
            raise RgbwError(f"the mosaic is smaller than its cell, {self.sensor.cell}")

    @property
    def planes(self) -> tuple[RawImage, ...]:
        return (self.mosaic,)

    def binned(self) -> RgbwFrame:
        """Return the frame that binned mode would output, with halves rounded to even."""
        sensor = self.sensor.in_mode("binned")
        planes = [self.levels.quantize(plane) for plane in bin_values(self.mosaic, sensor.cell)]
        return RgbwFrame._from_planes(planes, sensor, self.noise and self.noise.times(1 / PIXELS_PER_BIN))


Frame = RgbwFrame | MosaicFrame


def convert_black_level(codes: RawImage, plane: Plane, sensor: Sensor, gain: float | None, black: float) -> RawImage:
    """Return one raw `plane` of `sensor`, captured at `gain` in dB, with `black` as the black level of every pixel."""
    offsets = np.full((1, 1), sensor.get_output_sensor(gain).black - black)
    if sensor.black_levels:
        mode: Mode = "full" if plane == "mosaic" and not sensor.cell.is_bayer else "binned"
        offsets = offsets + sensor.in_mode(mode).compute_black_offsets(gain)[1 if plane == "white" else 0]
    return subtract_offsets(codes, offsets, sensor.white)


def make_frame(planes: Sequence[ArrayOrTensor], sensor: Sensor, noise: NoiseModel | None = None) -> Frame:
    """Return the frame of a pair or of one mosaic, binned if `sensor.binned`. `noise` describes the returned frame."""
    if len(planes) == 2:
        return RgbwFrame._from_planes(planes, sensor, noise)
    if sensor.cell.is_bayer:
        with prefix_errors("bayer"):
            bayer = sensor.levels.check(as_array_or_device_tensor(planes[0]))
        # Methods treat a constant white frame as absent, and denoise the Bayer frame alone.
        return make_frame([bayer, get_namespace(bayer).full_like(bayer, round(sensor.black))], sensor, noise)
    if sensor.binned:
        return MosaicFrame._from_planes(planes, sensor, None).binned().with_noise(noise)
    return MosaicFrame._from_planes(planes, sensor, noise)
