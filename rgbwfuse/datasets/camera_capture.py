"""Convert a camera raw into a method's input frame, and the method's result back into the raw.

The frame is the active area in the file's own linear DN, before lens shading, cropping and rotation, with values below
black kept. All of its pixels have one black level: the others are shifted to it, and shifted back in the result.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from tifffile import DATATYPE

from rgbwfuse.arrays import Array, RawImage
from rgbwfuse.datasets.sensor_resolution import (
    DatasetMetadata,
    SensorLike,
    SensorOptions,
    describe_sensor_origin,
    resolve_sensor,
)
from rgbwfuse.errors import RgbwError
from rgbwfuse.formats.camera_raw import RAW_SUFFIXES, compute_signal, get_cfa_pattern, prefix_raw_errors, read_raw_image
from rgbwfuse.formats.dng_image import DngImage, set_black_level, set_cfa
from rgbwfuse.formats.dng_opcodes import DEFECT_OPCODES, read_opcodes, remap_opcodes, write_opcodes
from rgbwfuse.formats.raw import select_frame_files
from rgbwfuse.sensor.cfa import Cell
from rgbwfuse.sensor.frame import Frame, make_frame
from rgbwfuse.sensor.layout import pad_mosaic
from rgbwfuse.sensor.noise import NO_NOISE, NoiseModel
from rgbwfuse.sensor.packing import DUMP_KEYS
from rgbwfuse.sensor.sensor import Sensor
from rgbwfuse.storage.files import File


@dataclass(frozen=True, eq=False)
class CameraCapture:
    """A Bayer or Quad Bayer camera raw. `image` and `declared_sensor` include the caller's overrides of its tags."""

    file: File
    image: DngImage
    declared_sensor: Sensor
    sensor_origin: str
    gain: float | None

    @cached_property
    def sensor(self) -> Sensor:
        """The sensor of its frame: one black level, and no residual noise to keep."""
        return replace(self.declared_sensor.get_output_sensor(self.gain), grain=NO_NOISE, dump=None)

    def get_declared_noise(self) -> NoiseModel | None:
        """Return the file's NoiseProfile in DN, or None if it has none that holds."""
        with prefix_raw_errors(self.file):
            return self.image.get_noise_model(self.sensor.levels.span)

    def shift_black_level(self, black: float) -> CameraCapture:
        """Return the capture whose frame is shifted to the level `black`. The image keeps its own levels."""
        return replace(self, declared_sensor=replace(self.sensor, black=black))

    def _compute_offsets(self) -> Array:
        """Return the whole DN that shift each pixel of the active area to the black level of `sensor`."""
        return np.rint(self.sensor.black - self.image.compute_black_levels())

    def compute_raw_values(self) -> RawImage:
        """Return the active area in the levels of `sensor`, mirrored outward to whole CFA tiles."""
        with prefix_raw_errors(self.file):
            values, _ = compute_signal(self.image)
            values += self.image.compute_black_levels()
            values += np.where(values < self.sensor.white, self._compute_offsets(), 0)  # saturation has no offset
            period, (height, width) = self.sensor.cell.side, values.shape
            if min(height, width) < period:
                raise RgbwError(f"has {width}x{height} active pixels, fewer than its {period}x{period} CFA pattern")
            return pad_mosaic(self.sensor.levels.quantize(values), (0, -height % period), (0, -width % period), period)

    def build_frame(self) -> Frame:
        """Return the input of a method. A Bayer frame has a constant white frame, which stands for none."""
        return make_frame([self.compute_raw_values()], self.sensor, self.get_declared_noise())

    def build_image(self, bayer: RawImage) -> DngImage:
        """Return the image with `bayer`, a method's result for `build_frame()`, in its active area."""
        with prefix_raw_errors(self.file):
            height, width = self.image.active_shape
            bayer, white = bayer[:height, :width], self.sensor.white
            image = self.image.replace_linear_values(np.where(bayer < white, bayer - self._compute_offsets(), white))
            if not self.sensor.cell.is_bayer:
                _update_tags_to_bayer(image, Cell.parse(self.sensor.pattern).colours)
            return image


def _update_tags_to_bayer(image: DngImage, bayer_cfa: Array) -> None:
    """Update, in place, the tags of a remosaiced `image` that depend on the position of its colors."""
    tags = image.tags
    write_opcodes(tags, 1, [opcode for opcode in read_opcodes(tags, 1) if opcode.id not in DEFECT_OPCODES])
    write_opcodes(tags, 2, list(remap_opcodes(read_opcodes(tags, 2), image.cfa, bayer_cfa)))
    set_cfa(tags, bayer_cfa)


def describe_sensor(image: DngImage) -> Sensor:
    """Return the sensor that the tags of `image` describe, with the highest of its black levels."""
    cfa_pattern = get_cfa_pattern(image)
    if cfa_pattern is None:
        kind = "has an X-Trans CFA" if image.is_mosaic else "is demosaiced already (a linear DNG)"
        raise RgbwError(f"{kind}; only a Bayer or Quad Bayer mosaic can be denoised or measured")
    if image.pixels.dtype.kind == "f":
        raise RgbwError("holds floating-point values; only a sensor's integer DN can be denoised or measured")
    black = round(float(image.compute_black_levels().max()), 4)  # without the error of float32
    white = round(image.get_white_level())
    return Sensor(cfa_pattern, max(black, 0), white, "binned" if cfa_pattern.is_bayer else "full")


def _apply_sensor_levels(image: DngImage, file_sensor: Sensor, sensor: Sensor, gain: float | None) -> DngImage:
    """Return `image` with the levels of `sensor` in its tags, where they differ from those of `file_sensor`."""
    tags = image.tags.copy()
    if sensor.black_levels or sensor.black != file_sensor.black:
        set_black_level(tags, sensor.get_output_sensor(gain).black + sensor.compute_black_offsets(gain)[0])
    if sensor.white != file_sensor.white:
        tags.set_tag("WhiteLevel", DATATYPE.SHORT, sensor.white)
    return replace(image, tags=tags)


def read_capture(
    file: File, sensor: SensorLike = None, metadata: DatasetMetadata | None = None, gain: float | None = None
) -> CameraCapture:
    """Read a Bayer or Quad Bayer camera raw. `gain` selects from the sensor's black levels and noise profile.

    `sensor`, or else `metadata`, overrides the file's levels, and adds a noise profile and defective pixels. Its CFA
    must be the file's.
    """
    image, options = read_raw_image(file), SensorOptions.from_value(sensor)
    with prefix_raw_errors(file):
        if dump_keys := [key for key in DUMP_KEYS if getattr(options, key) is not None]:
            raise RgbwError(f"is a camera raw, which states its own layout, so {', '.join(dump_keys)} cannot apply")
        file_sensor = describe_sensor(image)
        resolved = resolve_sensor(options, file_sensor, metadata)
        if resolved.cell != file_sensor.cell:
            origin = metadata.file if metadata and resolved.cell == metadata.sensor.cell else "the sensor option"
            raise RgbwError(f"has the CFA pattern {file_sensor.cell}, but {origin} states {resolved.cell}")
        image = _apply_sensor_levels(image, file_sensor, resolved, gain)
        return CameraCapture(file, image, resolved, describe_sensor_origin(options, file_sensor, metadata), gain)


def read_camera_values(file: File, sensor: Sensor, shape: tuple[int, ...] | None = None) -> RawImage:
    """Return the active area of a camera raw, shifted from the file's black levels to that of `sensor`."""
    capture = read_capture(file, SensorOptions(cell=str(sensor.cell), white=sensor.white))
    raw_values = capture.shift_black_level(sensor.black).compute_raw_values()
    if shape not in (None, raw_values.shape):
        height, width = raw_values.shape
        raise RgbwError(f"{file}: is {width}x{height}, which is not the size of the other captures")
    return raw_values


def select_camera_raws(files: Sequence[File]) -> list[File]:
    """Return the camera raws among `files`, or none if `files` also has frames in another format."""
    camera_raws = [file for file in files if file.suffix in RAW_SUFFIXES]
    return [] if not camera_raws or select_frame_files(files) else camera_raws
