"""Read raw frames for display, and encode them as PNG or DNG."""

import re
from dataclasses import replace
from pathlib import Path

from rgbwfuse.arrays import RawImage
from rgbwfuse.datasets.naming import ParsedFilename
from rgbwfuse.errors import prefix_errors
from rgbwfuse.estimation.cfa_detection import check_cfa, is_mosaic
from rgbwfuse.formats.dng import encode_dng
from rgbwfuse.formats.image import encode_image
from rgbwfuse.formats.raw import read_raw_values
from rgbwfuse.inference.classical import interpolate_to_bayer
from rgbwfuse.isp.pipeline import render
from rgbwfuse.runtime.device import Device
from rgbwfuse.sensor.color import ColorProfile
from rgbwfuse.sensor.frame import convert_black_level, make_frame
from rgbwfuse.sensor.layout import crop_to_period
from rgbwfuse.sensor.sensor import Sensor
from rgbwfuse.storage.files import File

_INPUT_DIRECTORY = re.compile(
    r"input[^/]*/([^/]*/)?[^/]*[0-9]db[^/]*/[^/]*$|input[^/]*[0-9]db[^/]*/[^/]*$", re.IGNORECASE
)


def encode_view(
    bayer: RawImage, profile: ColorProfile, sensor: Sensor, format: str, demosaic: str, device: Device
) -> bytes:
    """Return `bayer` as a DNG if `format` is "dng", else rendered as a PNG."""
    if format == "dng":
        return encode_dng(bayer, profile, sensor)
    return encode_image(render(bayer, profile, sensor=sensor, demosaic=demosaic, device=device))


def _is_mosaic_file(file: File, raw_values: RawImage, sensor: Sensor) -> bool:
    is_in_input_directory = not sensor.binned and _INPUT_DIRECTORY.search(Path(file.label).absolute().as_posix())
    return bool(is_in_input_directory) or is_mosaic(raw_values, sensor.cell)


def read_displayable(file: File, name: ParsedFilename, sensor: Sensor, gain: float | None) -> tuple[RawImage, Sensor]:
    """Return a Bayer or white frame with one black level, and its sensor. A mosaic is binned or interpolated.

    `gain` is the frame's, in dB. Black levels by channel apply to raw frames, and not to ground truth or results.
    """
    raw_values = read_raw_values(file, sensor)
    if name.role == "truth" and not name.plane:
        return raw_values, replace(sensor, black_levels=())
    with prefix_errors(file):
        output_sensor = sensor.get_output_sensor(gain)
        if file.written_by == "fuse":
            return raw_values, output_sensor
        if name.plane is None and _is_mosaic_file(file, raw_values, sensor):
            mosaic = convert_black_level(raw_values, "mosaic", sensor, gain, output_sensor.black)
            check_cfa([mosaic], sensor)
            mosaic = crop_to_period(mosaic, sensor.cell.side) if sensor.binned else mosaic
            return interpolate_to_bayer(make_frame([mosaic], output_sensor)), output_sensor
        if name.plane or sensor.cell.is_bayer:
            raw_values = convert_black_level(raw_values, name.plane or "bayer", sensor, gain, output_sensor.black)
        return raw_values, output_sensor
