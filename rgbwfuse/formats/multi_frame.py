"""Files that hold many raw frames, one after another: dumps without a header, joined `.bin` files and `.npy`."""

import io
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import IO

import numpy as np

from rgbwfuse.arrays import Array, RawImage
from rgbwfuse.errors import RgbwError, prefix_errors
from rgbwfuse.formats import raw
from rgbwfuse.formats.raw import HEADER
from rgbwfuse.formats.raw_validation import detect_stride, get_sample_length, list_padded_strides
from rgbwfuse.progress import format_count
from rgbwfuse.sensor.levels import RawLevels, check_pixels
from rgbwfuse.sensor.packing import DumpFormat
from rgbwfuse.storage.files import File

_HEADERLESS_ADVICE = "for a dump without headers, give `size=WxH` and `packing`"


@dataclass(frozen=True)
class MultiFrameFile:
    """A file whose frames begin at byte `start` and take `frame_bytes` each.

    `decode` takes the bytes of one frame and the white level, and returns the (H, W) raw values of the active area.
    """

    file: File
    start: int
    frame_bytes: int
    decode: Callable[[bytes, int], Array]

    def __len__(self) -> int:
        return (self.file.size - self.start) // self.frame_bytes

    def read_frames(self, levels: RawLevels) -> Iterator[RawImage]:
        """Yield the (H, W) raw values of each frame, checked against `levels`."""
        with self.file.open() as stream:
            stream.seek(self.start)
            for number in range(1, len(self) + 1):
                with prefix_errors(f"frame {number}"):
                    if len(content := stream.read(self.frame_bytes)) < self.frame_bytes:
                        raise RgbwError("was cut off while the file was being read")
                    raw_values = levels.check(self.decode(content, levels.white))
                yield raw_values


def _read_size(stream: IO[bytes], offset: int) -> tuple[int, int]:
    stream.seek(offset)
    width, height = HEADER.unpack(stream.read(HEADER.size).ljust(HEADER.size, b"\0"))
    return width, height


def _count_bin_bytes(size: tuple[int, int]) -> int:
    return HEADER.size + 2 * size[0] * size[1]


def _has_headers(stream: IO[bytes], file_size: int, dump: DumpFormat) -> bool:
    """Return whether the frames have `.bin` headers. If `dump` fits `file_size`, the header must state its size.

    The first pixels of a dark frame, such as 4 and 4, would otherwise pass for the header of many small frames.
    """
    size = _read_size(stream, 0)
    frame_bytes = _count_bin_bytes(size)
    is_multiple = all(size) and file_size % frame_bytes == 0
    headers_fit = is_multiple and (file_size == frame_bytes or _read_size(stream, frame_bytes) == size)
    if (file_size - dump.offset) % dump.frame_bytes == 0:
        return headers_fit and size == dump.size
    return headers_fit or (size == dump.size and not dump.offset)


def _open_joined_bins(file: File, stream: IO[bytes], dump: DumpFormat | None) -> MultiFrameFile:
    width, height = size = _read_size(stream, 0)
    frame_bytes = _count_bin_bytes(size)
    is_odd = (width % 2 or height % 2) and not (dump and dump.active_area)
    if not all(size) or is_odd or frame_bytes > file.size:
        raise RgbwError(
            f"is truncated or has no header: it starts with {width}x{height}, and has {file.size:,} bytes; "
            + _HEADERLESS_ADVICE
        )
    for number, offset in enumerate(range(frame_bytes, file.size - HEADER.size + 1, frame_bytes), 2):
        if (actual_size := _read_size(stream, offset)) != size:
            raise RgbwError(
                f"frame {number} is {actual_size[0]}x{actual_size[1]} by its header, but frame 1 is {width}x{height}; "
                + _HEADERLESS_ADVICE
            )

    def decode_frame(content: bytes, white: int) -> Array:
        return raw.select_active_area(raw.read_bin_pixels(io.BytesIO(content[HEADER.size :]), size), file, dump)

    return MultiFrameFile(file, 0, frame_bytes, decode_frame)


def _open_npy_frames(file: File, stream: IO[bytes], dump: DumpFormat | None) -> MultiFrameFile:
    shape, is_fortran_order, dtype = raw.read_npy_header(stream)
    frame_shape = shape[1:]
    is_flat_dump = len(shape) == 2 and raw.contains_dump_bytes(frame_shape, dtype, dump)
    if not (len(shape) == 3 or is_flat_dump) or dtype.kind not in "iu" or not all(frame_shape):
        raise RgbwError(f"holds {dtype} of shape {shape}, not integer raw values of shape (frames, height, width)")
    if is_fortran_order:
        raise RgbwError("is in Fortran order, which scatters each frame; save `np.ascontiguousarray` of it")
    if not raw.contains_dump_bytes(frame_shape, dtype, dump):
        check_pixels(*frame_shape)

    def decode_frame(content: bytes, white: int) -> Array:
        return raw.decode_array(np.frombuffer(content, dtype).reshape(frame_shape).copy(), file, dump, white)

    frames = MultiFrameFile(file, stream.tell(), math.prod(frame_shape) * dtype.itemsize, decode_frame)
    if len(frames) != shape[0] or not shape[0]:
        raise RgbwError(f"holds {format_count(len(frames), 'whole frame')}, and its header says {shape[0]:,}")
    return frames


def _check_stride(stream: IO[bytes], pixel_bytes: int, dump: DumpFormat) -> None:
    """Raise if the rows certainly have another stride. The length cannot show it: 6 x 224 bytes are also 7 x 192."""
    height, strides = dump.stored_size[1], list_padded_strides(dump)
    if pixel_bytes % dump.frame_bytes == 0:
        strides = [] if dump.stride else [stride for stride in strides if pixel_bytes % (stride * height) == 0]
    stream.seek(dump.offset)
    if strides and (stride := detect_stride(stream.read(get_sample_length(dump)), dump, strides)):
        raise RgbwError(f"has rows of {stride:,} bytes, not the {dump.row_stride:,} of {dump}; give `stride={stride}`")


def _open_headerless_frames(file: File, stream: IO[bytes], dump: DumpFormat) -> MultiFrameFile:
    if file.size <= dump.offset:
        raise RgbwError(dump.describe_length(file.size))
    _check_stride(stream, file.size - dump.offset, dump)
    frame_format = replace(dump, offset=0)

    def decode_frame(content: bytes, white: int) -> Array:
        return raw.read_dump(io.BytesIO(content), len(content), frame_format, white)

    return MultiFrameFile(file, dump.offset, dump.frame_bytes, decode_frame)


def open_multi_frame_file(file: File, dump: DumpFormat | None) -> MultiFrameFile:
    """Return the frames of `file`, not yet decoded. `dump` is the layout of headerless frames, after one offset."""
    with file.open() as stream:
        if not file.size:
            raise RgbwError("is empty")
        if file.suffix == ".npy":
            frames = _open_npy_frames(file, stream, dump)
        elif dump is None or dump.size is None or _has_headers(stream, file.size, dump):
            frames = _open_joined_bins(file, stream, dump)
        else:
            frames = _open_headerless_frames(file, stream, dump)
        if remainder := (file.size - frames.start) % frames.frame_bytes:
            raise RgbwError(
                f"ends in part of a frame: frame {len(frames) + 1:,} has {remainder:,} of its "
                f"{frames.frame_bytes:,} bytes; check `size`, which includes embedded rows, `stride` and `offset`; "
                f"if they are right, cut the file to {file.size - remainder:,} bytes"
            )
    return frames
