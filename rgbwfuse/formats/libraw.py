"""Decode camera raws through rawpy: every format but DNG, and the demosaicing of X-Trans and oblong pixels."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from tifffile import DATATYPE

from rgbwfuse.arrays import Array
from rgbwfuse.errors import RgbwError
from rgbwfuse.formats.dng_color import set_color_profile
from rgbwfuse.formats.dng_file import create_dng_image, create_linear_image
from rgbwfuse.formats.dng_image import ORIENTATIONS, DngImage
from rgbwfuse.formats.tiff import EXIF_IFD, Directory
from rgbwfuse.sensor.cfa import Cell
from rgbwfuse.sensor.color import SRGB_TO_XYZ, ColorProfile
from rgbwfuse.sensor.levels import MAX_RAW_VALUE, check_pixels
from rgbwfuse.sensor.pattern import BayerPattern, DihedralTransform


def get_cfa_layout(
    color_indices: Array, color_names: str, black_levels: list[int]
) -> tuple[BayerPattern, Array] | None:
    """Return the pattern and 2x2 black levels for LibRaw's `color_indices`, or None if the CFA is not Bayer."""
    tile, corner = color_indices[:2, :2], color_indices[:12, :12]
    names = np.array(list(color_names))
    repeated = np.tile(tile, (6, 6))[: corner.shape[0], : corner.shape[1]]
    pattern_name = "".join(names[tile].ravel())
    if pattern_name not in BayerPattern.__members__ or (names[corner] != names[repeated]).any():
        return None
    return BayerPattern(pattern_name), np.array(black_levels)[tile]


@contextmanager
def _open_raw(content: bytes) -> Iterator[Any]:
    import rawpy

    with rawpy.RawPy() as raw:
        try:
            raw.open_buffer(io.BytesIO(content))
            check_pixels(raw.sizes.raw_height, raw.sizes.raw_width)
            raw.unpack()
            if raw.num_colors != 3:
                raise RgbwError(f"has {raw.num_colors} colors; only RGB sensors are read")
            yield raw
        except rawpy.LibRawError as error:
            raise RgbwError(f"is not a camera raw that LibRaw can read ({type(error).__name__})") from error


def _demosaic(raw: Any, color_space: str = "raw", half_size: bool = False) -> Array:
    """Return LibRaw's linear uint16 RGB with square pixels, and no white balance, brightening or rotation."""
    import rawpy

    linear = {"output_bps": 16, "gamma": (1, 1), "no_auto_bright": True, "adjust_maximum_thr": 0}
    output_color = getattr(rawpy.ColorSpace, color_space)
    return raw.postprocess(output_color=output_color, user_wb=[1, 1, 1, 1], user_flip=0, half_size=half_size, **linear)


def _fit_color_matrix(raw: Any) -> Array:
    """Return the matrix fitted to LibRaw's unclipped pixels. For some cameras rawpy does not expose it."""
    camera, display = (_demosaic(raw, space, True)[::4, ::4].reshape(-1, 3) for space in ("raw", "sRGB"))
    unclipped = ((display > 0) & (display < MAX_RAW_VALUE)).all(1)
    correction = np.linalg.lstsq(camera[unclipped], np.subtract(display, camera, dtype=float)[unclipped], rcond=1e-4)[0]
    return np.eye(3) + correction.T


def _read_color_profile(raw: Any) -> ColorProfile:
    """Return the camera's profile. This may demosaic at half size, after which `raw` describes that size."""
    balances = (raw.camera_whitebalance[:3], raw.daylight_whitebalance[:3], [1, 1, 1])
    red, green, blue = next(balance for balance in balances if min(balance) > 0)
    matrix = np.array(raw.color_matrix[:3, :3], float)
    to_camera = raw.rgb_xyz_matrix[:3] @ SRGB_TO_XYZ
    if not matrix.any() and to_camera.any():
        matrix = np.linalg.inv(to_camera / to_camera.sum(1, keepdims=True))
    if not matrix.any():
        matrix = _fit_color_matrix(raw)
    return ColorProfile(red / green, blue / green, tuple(map(tuple, matrix)))


def _read_exif(raw: Any) -> Directory:
    exif, info = Directory(), raw.other
    exif.set_tag("ExifVersion", DATATYPE.UNDEFINED, b"0230")
    rationals = {"ExposureTime": info.shutter_speed, "FNumber": info.aperture, "FocalLength": info.focal_length}
    for name, value in rationals.items():
        if 0 < value < MAX_RAW_VALUE:
            exif.set_tag(name, DATATYPE.RATIONAL, value)
    if info.iso_speed > 0:
        exif.set_tag("ISOSpeedRatings", DATATYPE.SHORT, round(min(info.iso_speed, MAX_RAW_VALUE)))
    if info.timestamp and info.timestamp.timestamp() > 0:
        exif.set_tag("DateTimeOriginal", DATATYPE.ASCII, f"{info.timestamp:%Y:%m:%d %H:%M:%S}")
    return exif


def _read_pixels(raw: Any) -> DngImage:
    """Return the visible area: a Bayer mosaic in the camera's DN, or else LibRaw's demosaiced image as a linear DNG."""
    import rawpy

    layout = None
    if raw.raw_type == rawpy.RawType.Flat:
        layout = get_cfa_layout(raw.raw_colors_visible, raw.color_desc.decode(), raw.black_level_per_channel)
    if layout is None:
        return create_linear_image(_demosaic(raw))
    pattern, black_tile = layout
    pixels = raw.raw_image_visible.copy()  # LibRaw frees its buffer on closing
    image = create_dng_image(pixels, Cell.parse(pattern).colours, black_tile, raw.white_level, ColorProfile())
    if (aspect := raw.sizes.pixel_aspect) != 1:
        image.tags.set_tag("DefaultScale", DATATYPE.RATIONAL, (aspect, 1) if aspect > 1 else (1, 1 / aspect))
    return image


def decode_with_libraw(content: bytes) -> DngImage:
    """Return a camera raw of any format as a DNG image, with its color profile, orientation and exposure tags."""
    with _open_raw(content) as raw:
        flip = raw.sizes.flip
        upright = DihedralTransform(flip_rows=bool(flip & 2), flip_columns=bool(flip & 1), transpose=bool(flip & 4))
        image = _read_pixels(raw)
        orientation = next(code for code, transform in ORIENTATIONS.items() if transform == upright)
        image.tags.set_tag("Orientation", DATATYPE.SHORT, orientation)
        image.tags.children[EXIF_IFD] = [_read_exif(raw)]
        set_color_profile(image.tags, _read_color_profile(raw))
    return image


def demosaic_with_libraw(content: bytes) -> Array:
    """Return the (H, W, 3) uint16 camera RGB of a camera raw, with square pixels, 0 at black and 65535 at white."""
    with _open_raw(content) as raw:
        return _demosaic(raw)
