"""Prepare camera raws for a fuser, and encode them and their results."""

from dataclasses import replace

from tifffile import DATATYPE

from rgbwfuse.arrays import RawImage
from rgbwfuse.datasets.camera_capture import CameraCapture, read_capture
from rgbwfuse.datasets.summary import describe_noise
from rgbwfuse.formats.camera_raw import CameraRaw, develop_raw, get_cfa_pattern, prefix_raw_errors, read_raw_image
from rgbwfuse.formats.dng_file import encode_dng_image
from rgbwfuse.formats.dng_image import DngImage
from rgbwfuse.formats.image import encode_image
from rgbwfuse.formats.raw import encode_bin
from rgbwfuse.inference.classical import interpolate_to_bayer
from rgbwfuse.inference.fuser import Noise, resolve_noise_model
from rgbwfuse.inference.protocol import BaseFuser
from rgbwfuse.isp.pipeline import render
from rgbwfuse.runtime.device import Device
from rgbwfuse.sensor.cfa import Cell
from rgbwfuse.sensor.color import ColorProfile
from rgbwfuse.sensor.frame import Frame, MosaicFrame
from rgbwfuse.sensor.levels import MAX_RAW_VALUE
from rgbwfuse.sensor.sensor import Sensor
from rgbwfuse.storage.files import File


def prepare_display(raw: CameraRaw) -> tuple[RawImage, ColorProfile, Sensor]:
    """Return the 16-bit Bayer frame, the profile and the sensor with which the ISP renders `raw`."""
    cfa_pattern = Cell.parse(raw.cell)
    sensor = Sensor(cfa_pattern, 0, MAX_RAW_VALUE, "binned" if cfa_pattern.is_bayer else "full")
    raw_values = sensor.levels.to_codes(raw.mosaic)
    # In the matrix, exposure comes after the white balance's clipping, so that highlights stay white.
    profile = replace(raw.profile, matrix=(raw.profile.ccm * raw.exposure).tolist())
    bayer = raw_values if cfa_pattern.is_bayer else interpolate_to_bayer(MosaicFrame(raw_values, sensor))
    return bayer, profile, sensor


def _encode_png(image: DngImage, file: File, demosaic: str, device: Device) -> bytes:
    bayer, profile, sensor = prepare_display(develop_raw(image, file))
    return encode_image(render(bayer, profile, sensor=sensor, demosaic=demosaic, device=device))


def encode_camera_view(file: File, format: str, demosaic: str, device: Device) -> bytes:
    """Return a camera raw as a PNG, or as a DNG with the same pixels and tags. Quad Bayer is interpolated to Bayer."""
    image = read_raw_image(file)
    if format == "png":
        return _encode_png(image, file, demosaic, device)
    with prefix_raw_errors(file):
        cfa_pattern = get_cfa_pattern(image)
    if cfa_pattern and not cfa_pattern.is_bayer:
        capture = read_capture(file)
        image = capture.build_image(interpolate_to_bayer(capture.build_frame()))
    return encode_dng_image(image)


def build_noisy_frame(capture: CameraCapture, noise: Noise, fuser: BaseFuser) -> Frame:
    """Return the frame with `noise`, else the sensor's noise profile, else the file's NoiseProfile, if any."""
    frame = capture.build_frame()
    return frame.with_noise(resolve_noise_model(noise, capture.gain, capture.sensor, fuser) or frame.noise)


def describe_camera_noise(capture: CameraCapture, noise: Noise) -> str:
    """Return the source of the noise model that `build_noisy_frame` gives."""
    declared_noise = capture.get_declared_noise()
    if noise is None and capture.sensor.noise is None and declared_noise:
        return f"the file's NoiseProfile, shot {declared_noise.shot:.3g}, read {declared_noise.read:.3g}"
    return describe_noise(noise, capture.sensor)


def encode_camera_result(capture: CameraCapture, bayer: RawImage, format: str, device: Device) -> bytes:
    """Return `bayer`, the denoised pixels of `capture`, as a "dng", "png" or "bin" file."""
    if format == "bin":
        return encode_bin(bayer, capture.sensor.levels)
    image = capture.build_image(bayer)
    if format == "png":
        return _encode_png(image, capture.file, "net", device)
    image.tags.set_tag("NoiseReductionApplied", DATATYPE.RATIONAL, 1)  # so that its NoiseProfile no longer applies
    return encode_dng_image(image)
