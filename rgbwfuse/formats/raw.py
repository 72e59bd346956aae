"""Raw frames in files: `.bin`, dumps without a header, single-channel images and `.npy`.

A `.bin` file is little-endian uint16 width, height, then row-major pixels.
"""

import io
import math
import struct
from collections.abc import Sequence
from typing import IO

import numpy as np

from rgbwfuse.arrays import Array, RawImage, as_array
from rgbwfuse.errors import RgbwError, prefix_errors
from rgbwfuse.formats.decoding import convert_errors
from rgbwfuse.formats.raw_validation import check_byte_order, describe_length_mismatch, get_sample_length
from rgbwfuse.sensor.levels import MAX_RAW_VALUE, RawLevels, check_pixels, check_size
from rgbwfuse.sensor.packing import PACKINGS, DumpFormat
from rgbwfuse.sensor.sensor import Sensor
from rgbwfuse.storage.atomic_write import write_file
from rgbwfuse.storage.files import File, PathLike

HEADER = struct.Struct("<HH")
DUMP_SUFFIXES = (".bin", ".raw", ".raw8", ".raw10", ".raw12", ".raw14", ".raw16", ".mipi", ".dump", ".npy")
PLANE_SUFFIXES = (".png", ".tif", ".tiff", ".pgm")
UNKNOWN_SUFFIX_REASON = "the length of a dump, but not a suffix such as .raw"
_MAX_BYTES_PER_PIXEL = 2
Shape = tuple[int, ...]


def select_frame_files(files: Sequence[File]) -> list[File]:
    """Return the `files` that hold a raw frame: dumps, and single-channel images without a dump's stem (previews)."""
    dump_stems = {file.stem.casefold() for file in files if file.suffix in DUMP_SUFFIXES}

    def is_plane(file: File) -> bool:
        if file.suffix not in PLANE_SUFFIXES:
            return False
        from rgbwfuse.formats.image import is_single_channel

        return file.stem.casefold() not in dump_stems and is_single_channel(file)

    return [file for file in files if file.suffix in DUMP_SUFFIXES or is_plane(file)]


def find_unrecognized_dumps(files: Sequence[File], frames: Sequence[File], dump: DumpFormat | None) -> list[File]:
    """Return the `files` that are not among `frames` because of their suffix, but have the length of one `dump`."""
    if dump is None or dump.size is None:
        return []
    frame_set = set(frames)
    return [file for file in files if file not in frame_set and dump.is_valid_length(file.size)]


def _read_header(stream: IO[bytes], byte_count: int, is_optional: bool) -> tuple[int, int] | None:
    """Return the width and height in a `.bin` header, if it agrees with the file's `byte_count`."""
    header = stream.read(HEADER.size)
    if len(header) < HEADER.size:
        raise RgbwError("is empty" if not header else "is too short to hold the 4-byte header")
    width, height = HEADER.unpack(header)
    expected = HEADER.size + 2 * width * height
    if byte_count == expected:
        return width, height
    if not is_optional:
        cause = "truncated or has no header" if byte_count < expected else "too long or has no header"
        raise RgbwError(
            f"is {cause}: it starts with {width}x{height}, which needs {expected:,} bytes, not {byte_count:,}; "
            "for a dump without a header, give `size=WxH` and `packing`"
        )
    return None


def read_dump(stream: IO[bytes], byte_count: int, dump: DumpFormat, white: int) -> RawImage:
    """Return the active area of the one frame in `stream`, which has `byte_count` bytes and no header."""
    if not dump.is_valid_length(byte_count):
        stream.seek(min(dump.offset, byte_count))
        raise RgbwError(describe_length_mismatch(byte_count, stream.read(get_sample_length(dump)), dump))
    stream.seek(0)
    raw_values = dump.unpack(stream.read(byte_count))
    check_byte_order(raw_values, dump, white)
    return raw_values


def contains_dump_bytes(shape: Shape, dtype: np.dtype, dump: DumpFormat | None) -> bool:
    """Return whether an array of this `shape` and `dtype` contains the bytes of a `dump`, rather than its pixels.

    Bytes cannot be pixels of a deeper packing. Other arrays are a dump if they have its length but not its size.
    """
    if dump is None or dump.size is None or dtype.kind not in "iu":
        return False
    if dtype.itemsize == 1 and dump.packing != "u8":
        return True
    has_dump_length = dump.is_valid_length(math.prod(shape) * dtype.itemsize)
    return has_dump_length and dtype.itemsize == PACKINGS[dump.packing].group_bytes and shape != dump.size[::-1]


def select_active_area(pixels: Array, file: File, dump: DumpFormat | None) -> Array:
    """Return the active area of `pixels` from a `file` that states its own size and type.

    A frame with the size of the active area, or half of it as after binning, has been cropped already.
    """
    if dump is None or file.written_by:
        return pixels
    size = width, height = pixels.shape[::-1]
    is_cropped = (dump.size or dump.active_area) and dump.active_size in (size, (2 * width, 2 * height))
    is_stored = size == dump.size or (dump.size is None and not is_cropped)
    is_dataset_frame = file.suffix == ".bin" and len(file.parts) > 1  # which may lie beside dumps
    if dump.is_from_options and not is_dataset_frame:
        if dump.offset or dump.byte_order == "big":
            raise RgbwError("states its own layout, so `offset` and `byte_order` cannot apply to it")
        if not (is_stored or is_cropped):
            raise RgbwError(f"states its own size of {width}x{height}, but the options say {dump}")
    return np.ascontiguousarray(dump.crop(pixels)) if is_stored else pixels


def decode_array(array: Array, file: File, dump: DumpFormat | None, white: int) -> Array:
    """Return the frame in an `array` that was read from `file`: its pixels, or the bytes of a `dump`."""
    if dump and contains_dump_bytes(array.shape, array.dtype, dump):
        return read_dump(io.BytesIO(array.tobytes()), array.nbytes, dump, white)
    return select_active_area(array, file, dump)


def read_npy_header(stream: IO[bytes]) -> tuple[Shape, bool, np.dtype]:
    """Return the shape, whether the order is Fortran's, and the dtype. `stream` is left at the first value."""
    with convert_errors("is not a whole .npy file", ValueError, SyntaxError):
        if np.lib.format.read_magic(stream) == (1, 0):
            return np.lib.format.read_array_header_1_0(stream)
        return np.lib.format.read_array_header_2_0(stream)


def _read_npy(stream: IO[bytes], dump: DumpFormat | None) -> Array:
    stored_shape, _, dtype = read_npy_header(stream)
    shape = tuple(length for length in stored_shape if length != 1)
    if contains_dump_bytes(shape, dtype, dump):
        check_pixels(1, math.prod(shape) * dtype.itemsize // _MAX_BYTES_PER_PIXEL)
    elif len(shape) == 2 and dtype.kind in "iu":
        check_pixels(*shape)
    else:
        raise RgbwError(f"holds {dtype} of shape {stored_shape}, not a 2-D array of integer raw values")
    stream.seek(0)
    with convert_errors("is not a whole .npy file", ValueError, SyntaxError):
        return np.ascontiguousarray(np.lib.format.read_array(stream).reshape(shape))


def _read_pixels(file: File, sensor: Sensor) -> Array:
    dump = sensor.dump
    if file.suffix in PLANE_SUFFIXES:
        from rgbwfuse.formats.image import read_plane

        plane = read_plane(file)
        with prefix_errors(file):
            return decode_array(plane, file, dump, sensor.white)
    with file.open() as stream:
        if file.suffix == ".npy":
            return decode_array(_read_npy(stream, dump), file, dump, sensor.white)
        if size := _read_header(stream, file.size, is_optional=bool(dump and dump.size)):
            return select_active_area(read_bin_pixels(stream, size), file, dump)
        assert dump
        return read_dump(stream, file.size, dump, sensor.white)


def read_bin_pixels(stream: IO[bytes], size: tuple[int, int]) -> RawImage:
    """Return the pixels that follow a `.bin` header with this width and height."""
    check_pixels(*size[::-1])
    byte_count = 2 * math.prod(size)
    if len(content := stream.read(byte_count)) < byte_count:
        raise RgbwError("was cut off while the file was being read")
    return np.frombuffer(content, "<u2").reshape(size[::-1]).astype(np.uint16)


def read_raw_values(file: File, sensor: Sensor, shape: Shape | None = None) -> RawImage:
    """Return the (H, W) raw values of the active area. If `shape` is given, any other shape is an error."""
    pixels = _read_pixels(file, sensor)
    with prefix_errors(file):
        check_size(*pixels.shape)
        if shape is not None and pixels.shape != shape:
            raise RgbwError(f"is {pixels.shape[1]}x{pixels.shape[0]}, but the scene is {shape[1]}x{shape[0]}")
        return sensor.levels.check(pixels)


def encode_bin(frame: Array, levels: RawLevels) -> bytes:
    """Return the `.bin` file of `frame`, rounded and clipped to the range from 0 to `levels.white`."""
    levels.check_units(frame)
    raw_values = levels.check(levels.quantize(frame))
    if max(raw_values.shape) > MAX_RAW_VALUE:
        raise RgbwError(f"the .bin header cannot hold a width or height over {MAX_RAW_VALUE}")
    return HEADER.pack(*raw_values.shape[::-1]) + raw_values.astype("<u2", copy=False).tobytes()


def write_bin(path: PathLike, frame: Array, sensor: Sensor) -> None:
    """Write the raw values `frame` of `sensor` as a `.bin` file, replacing any file at `path`."""
    with prefix_errors(path):
        content = encode_bin(as_array(frame), sensor.levels)
    write_file(path, content)
