"""Photographs, rendered images, and sensor dumps saved as images."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import cv2
import numpy as np

from rgbwfuse.arrays import Array
from rgbwfuse.errors import RgbwError, prefix_errors
from rgbwfuse.formats import icc, image_decoders
from rgbwfuse.formats.decoding import convert_errors
from rgbwfuse.formats.dng_image import ORIENTATIONS
from rgbwfuse.formats.hdr_decoders import HDR_SUFFIXES, open_hdr_image
from rgbwfuse.formats.image_decoders import CHANNELS, DECODING_ERRORS, ImageHeader, open_image
from rgbwfuse.formats.linear_light import decode_linear_light
from rgbwfuse.progress import log
from rgbwfuse.sensor.levels import check_pixels
from rgbwfuse.sensor.pattern import DihedralTransform
from rgbwfuse.storage.files import MAX_MEMBER_BYTES, File, PathLike

PHOTO_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".webp"),
    *(*image_decoders.NETPBM_SUFFIXES, *image_decoders.HEIF_SUFFIXES),
)
SCENE_IMAGE_SUFFIXES = (*PHOTO_SUFFIXES, *HDR_SUFFIXES)
_UNSUPPORTED_SUFFIXES = (
    *(".apng", ".avif", ".dds", ".dpx", ".exr", ".fits", ".gif", ".hdr", ".j2k", ".jp2", ".jxl", ".jxr"),
    *(".mpo", ".pam", ".pbm", ".pcx", ".pfm", ".psd", ".qoi", ".tga", ".xcf"),
)
_MAX_LOGGED_FILES = 5
_UINT16_MAX = 65535
_UINT8_TO_UINT16_SCALE = 257
# No photograph peaks below 16/255, the maximum of 12-bit data. A night scene may peak below 64/255, as 14 bits do.
_REJECTED_BITS, _LOGGED_BITS = 12, 14
_MAX_FLOAT_SAMPLE = 2.0  # a restored image may overshoot 1 slightly; higher values imply other units


@contextmanager
def _open_image_file(file: File) -> Iterator[ImageHeader]:
    """Yield the header of an image within the size limits. Errors inside the block are prefixed with `file`."""
    content = file.read(MAX_MEMBER_BYTES)
    with prefix_errors(file, *DECODING_ERRORS, cause="cannot be decoded"):
        header = open_hdr_image(content) or open_image(io.BytesIO(content), file.suffix)
        check_pixels(header.height, header.width)
        yield header


def _read_header(file: File) -> ImageHeader:
    """Return the header without decoding the pixels. Its stream is closed, so `decode` cannot be called."""
    with file.open() as stream, convert_errors("cannot be decoded", *DECODING_ERRORS):
        return open_image(stream, file.suffix)


def _resolve_white_level(samples: Array, header: ImageHeader, depth: int | None, file: File) -> int:
    """Return the white level of 16-bit `samples`. Undeclared 10- to 14-bit data would otherwise read as near black."""
    peak = int(samples.max())
    if depth is not None:
        if peak >= 2**depth:
            raise RgbwError(f"holds the value {peak}, which is more than `depth={depth}` allows")
        return 2**depth - 1
    if peak.bit_length() <= _LOGGED_BITS and not header.inverted and (samples % _UINT8_TO_UINT16_SCALE).any():
        cause = f"its 16-bit samples reach only {peak}, so they seem to hold fewer bits"
        advice = "give `depth` with their number, or `depth=16` if the image is that dark"
        # Alpha comes from an image editor, and editors use the full range.
        if peak.bit_length() <= _REJECTED_BITS and not header.has_alpha:
            raise RgbwError(f"{cause}; {advice}")
        log.info("%s: %s; %s", file, cause, advice)
    return _UINT16_MAX


def _decode_full_range(header: ImageHeader, depth: int | None, file: File) -> Array:
    """Return the (H, W, channels) color samples, scaled to the full range of uint8 or uint16."""
    stored, channel_count = np.atleast_3d(header.decode()), CHANNELS[header.color_space]
    samples, white = stored[..., :channel_count], header.white
    if samples.dtype.kind == "f":
        if not (np.abs(samples) <= _MAX_FLOAT_SAMPLE).all():
            raise RgbwError(f"holds floats from {samples.min():g} to {samples.max():g}; the expected range is 0 to 1")
        white = 1
    elif samples.dtype not in (np.uint8, np.uint16):
        raise RgbwError(f"holds {samples.dtype} samples; unsigned ones of up to 16 bits and floats are read")
    elif white == _UINT16_MAX:
        white = _resolve_white_level(samples, header, depth, file)
    limits = np.iinfo(np.uint8 if samples.dtype == np.uint8 else np.uint16)
    if header.premultiplied or white != limits.max:
        divisor = stored[..., channel_count : channel_count + 1] if header.premultiplied else np.array(white)
        scaled = samples * (np.float32(limits.max) / np.where(divisor > 0, divisor, white).astype(np.float32))
        samples = np.rint(scaled, out=scaled).clip(0, limits.max, out=scaled).astype(limits.dtype)
    return limits.max - samples if header.inverted else samples


def _get_valid_profile(header: ImageHeader) -> bytes | None:
    """Return the ICC profile if it is valid for the image. Editors also save grayscale with an RGB profile."""
    channel_counts = (1, 3) if header.color_space == "gray" else (CHANNELS[header.color_space],)
    return header.profile if header.profile and icc.count_profile_channels(header.profile) in channel_counts else None


def _resolve_profile(header: ImageHeader, file: File) -> bytes | None:
    profile = _get_valid_profile(header)
    if header.profile and not profile:
        log.info("%s: its color profile is damaged or does not fit it, so it is read as sRGB", file)
    return profile


def _decode_srgb(header: ImageHeader, depth: int | None, file: File) -> Array:
    samples, profile = _decode_full_range(header, depth, file), _resolve_profile(header, file)
    if profile and not icc.is_same_color_space(profile, None):
        repeats = icc.count_profile_channels(profile) if header.color_space == "gray" else 1
        return icc.to_srgb(samples.repeat(repeats or 1, 2), profile)
    if header.color_space == "cmyk":
        white = np.iinfo(samples.dtype).max
        return np.rint((white - samples[..., :3]) * (1 - samples[..., 3:] / np.float32(white))).astype(samples.dtype)
    return samples.repeat(3, 2) if header.color_space == "gray" else samples


def _apply_orientation(rgb: Array, header: ImageHeader) -> Array:
    return np.ascontiguousarray(ORIENTATIONS.get(header.orientation, DihedralTransform()).apply(rgb))


def check_depth(depth: int | None) -> None:
    """Raise unless `depth` is None or a bit depth from 8 to 16."""
    if depth is not None and depth not in range(8, 17):
        raise RgbwError(f"`depth` is {depth!r}; it is a number of bits from 8 to 16")


def read_photo(source: File | PathLike, depth: int | None = None) -> Array:
    """Return an image as upright (H, W, 3) sRGB, with its ICC profile applied, grayscale expanded and alpha dropped.

    The result is uint8, or uint16 with white at 65535 if the file has more than 8 bits. Floats range from 0 to 1.
    `depth` is the bit depth of a 16-bit file's samples. It is required if they evidently use fewer than 16 bits.
    """
    check_depth(depth)
    file = File.of(source)
    with _open_image_file(file) as header:
        return _apply_orientation(_decode_srgb(header, depth, file), header)


def read_scene_image(source: File | PathLike, depth: int | None = None) -> Array:
    """Return an image to simulate: as `decode_linear_light` does if its samples are floats, or else as `read_photo`."""
    check_depth(depth)
    file = File.of(source)
    with _open_image_file(file) as header:
        if header.is_float and header.color_space != "cmyk" and not header.inverted:
            return _apply_orientation(decode_linear_light(header, _resolve_profile(header, file)), header)
        return _apply_orientation(_decode_srgb(header, depth, file), header)


def has_same_profile(first: File, second: File) -> bool:
    """Return whether two images have the same color space. An image without an ICC profile is sRGB."""
    return icc.is_same_color_space(_get_valid_profile(_read_header(first)), _get_valid_profile(_read_header(second)))


def is_single_channel(file: File | PathLike) -> bool:
    """Return whether an image is grayscale without alpha, as a sensor dump is. A palette counts as color."""
    return _read_header(File.of(file)).is_single_channel


def has_float_samples(file: File) -> bool:
    return _read_header(file).is_float


def read_plane(source: File | PathLike) -> Array:
    """Return the (H, W) raw values of a single-channel image in its own dtype, without scaling, ICC or rotation."""
    with _open_image_file(File.of(source)) as header:
        if not header.is_single_channel:
            kind = "has an alpha channel" if header.color_space == "gray" else "is a color image"
            raise RgbwError(f"{kind}, and a sensor's frame has a single channel")
        if header.frames > 1:
            raise RgbwError(f"holds {header.frames} frames; save each in a file of its own")
        raw_values = header.decode().reshape(header.height, header.width)
        if raw_values.dtype.kind not in "iu":
            raise RgbwError(f"holds {raw_values.dtype} samples, and raw values are integers")
        return raw_values


def log_skipped_images(files: Iterable[File]) -> None:
    """Log one message that names the `files` with the suffix of an unsupported image format."""
    skipped = [str(file) for file in files if file.suffix in _UNSUPPORTED_SUFFIXES]
    if skipped:
        more = f" and {len(skipped) - _MAX_LOGGED_FILES} more" if len(skipped) > _MAX_LOGGED_FILES else ""
        log.info("Skipped %s%s: convert such images to PNG or TIFF", ", ".join(skipped[:_MAX_LOGGED_FILES]), more)


def encode_image(pixels: Array, suffix: str = ".png") -> bytes:
    """Return the `.png` or `.jpg` file of (H, W, 3) RGB or (H, W) grayscale `pixels`."""
    options = [cv2.IMWRITE_JPEG_QUALITY, 80] if suffix == ".jpg" else []
    bgr = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR) if pixels.ndim == 3 else pixels
    return cv2.imencode(suffix, bgr, options)[1].tobytes()
