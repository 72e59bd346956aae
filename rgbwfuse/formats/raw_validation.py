"""Check a dump's bytes against its declared format, and name the setting that would fit.

Nothing here changes how a dump is read. The checks of pixel statistics test only settings that were left at their
default, so declaring the stride or the byte order disables its check.
"""

from collections.abc import Iterable

import numpy as np

from rgbwfuse.arrays import Array, RawImage
from rgbwfuse.errors import RgbwError
from rgbwfuse.sensor.packing import PACKINGS, DumpFormat

MAX_ROW_PADDING = 4096  # bytes; buffers are aligned to one memory page at most
_ROW_LAG = 4  # rows this far apart have the same colors in Bayer, Quad Bayer and RGBW frames
_MIN_SAMPLE_ROWS = 16
_SAMPLE_ROWS = 64
_SAMPLE_COLUMNS = 256
_MIN_STRIDE_RATIO = 3  # of the roughness at the declared stride to that at another
_MIN_BYTE_ORDER_RATIO = 8  # likewise for the byte order
_MIN_SWAPPED_ROUGHNESS = 4096  # DN; noise of 16 DN or more in the low byte gives this once the bytes are swapped
_MIN_HIGH_BYTE_VALUES = 3  # with fewer, the frame may be 8-bit data shifted to 16 bits


def get_sample_length(dump: DumpFormat) -> int:
    """Return how many bytes after `dump.offset` the functions here need as their `sample`."""
    return (dump.row_bytes + MAX_ROW_PADDING) * _SAMPLE_ROWS


def _compute_roughness(pixels: Array) -> float:
    """Return the mean absolute difference between pixels of the same color in nearby rows."""
    return float(np.abs(np.subtract(pixels[_ROW_LAG:], pixels[:-_ROW_LAG], dtype=np.float32)).mean())


def _split_rows(sample: bytes, stride: int) -> Array:
    row_count = min(len(sample) // stride, _SAMPLE_ROWS)
    return np.frombuffer(sample, np.uint8, row_count * stride).reshape(row_count, stride)


def _compute_stride_roughness(sample: bytes, dump: DumpFormat, stride: int) -> float:
    """Return the roughness of the first rows and columns at `stride`, without any embedded rows above the image."""
    rows = _split_rows(sample, stride)[_ROW_LAG:]
    rows = rows[: len(rows) // 2 * 2]
    width = min(dump.stored_size[0] + dump.stored_size[0] % 2, _SAMPLE_COLUMNS)
    window = DumpFormat((width, len(rows)), dump.packing, byte_order=dump.byte_order)
    return _compute_roughness(window.unpack(np.pad(rows, ((0, 0), (0, 2)))[:, : window.row_bytes].tobytes()))


def _has_constant_padding(sample: bytes, dump: DumpFormat, stride: int) -> bool:
    """Return whether at `stride` the padding is the same in all rows, and the pixels before it mostly differ."""
    rows = _split_rows(sample, stride)
    padding, last_pixels = rows[:, dump.row_bytes :], rows[:, max(dump.row_bytes - 8, 0) : dump.row_bytes]
    return bool((padding == padding[0]).all() and (last_pixels[1:] != last_pixels[:-1]).any(1).mean() > 0.5)


def detect_stride(sample: bytes, dump: DumpFormat, candidates: Iterable[int]) -> int | None:
    """Return the one of `candidates` at which the rows of `sample` certainly start, rather than at `dump`'s stride."""
    strides = [stride for stride in candidates if len(sample) // stride >= _MIN_SAMPLE_ROWS]
    if len(sample) // dump.row_stride < _MIN_SAMPLE_ROWS:
        return None
    if padded_stride := next((stride for stride in strides if _has_constant_padding(sample, dump, stride)), None):
        return padded_stride
    limit = _compute_stride_roughness(sample, dump, dump.row_stride) / _MIN_STRIDE_RATIO
    unaligned = (stride for stride in strides if stride % dump.row_stride)  # horizontal stripes can favor a multiple
    return next((stride for stride in unaligned if _compute_stride_roughness(sample, dump, stride) < limit), None)


def list_padded_strides(dump: DumpFormat) -> list[int]:
    """Return the strides of padded rows other than `dump`'s own, in ascending order."""
    strides = range(dump.row_bytes + 1, dump.row_bytes + MAX_ROW_PADDING + 1)
    return [stride for stride in strides if stride != dump.row_stride]


def describe_length_mismatch(byte_count: int, sample: bytes, dump: DumpFormat) -> str:
    """Return the error for a file of `byte_count` bytes that is not one frame of `dump`, with the options that fit."""
    (width, height), pixel_bytes = dump.stored_size, byte_count - dump.offset
    packings = [name for name, packing in PACKINGS.items() if packing.count_row_bytes(width) * height == pixel_bytes]
    suggestions = [f"`packing={name}`" for name in packings]
    surplus = pixel_bytes - dump.frame_bytes
    extra_rows, remainder = divmod(surplus, dump.row_stride)
    has_extra_rows = 0 < extra_rows < height and not remainder
    stride = pixel_bytes // height
    stride_fits = pixel_bytes % height == 0 and stride > dump.row_bytes
    if stride_fits and detect_stride(sample, dump, [stride]):
        suggestions.append(f"`stride={stride}`")
    elif has_extra_rows:
        suggestions.append(
            f"it has {extra_rows} more rows: `size={width}x{height + extra_rows}` with "
            f"`active_area=0,Y,{width},{height}`, where Y is the number of rows above the image,"
        )
        suggestions.append(f"`offset={dump.offset + surplus}` if all of them are above it,")
    elif stride_fits:
        suggestions.append(f"`stride={stride}`")
    elif 0 < surplus < dump.frame_bytes:
        suggestions.append(f"`offset={dump.offset + surplus}`")
    if surplus > 0 and surplus % dump.frame_bytes == 0:
        suggestions.append(f"`video=True`, for {pixel_bytes // dump.frame_bytes} frames,")
    return dump.describe_length(byte_count) + (f"; {' or '.join(suggestions)} would fit" if suggestions else "")


def check_byte_order(raw_values: RawImage, dump: DumpFormat, white: int) -> None:
    """Raise if the 16-bit `raw_values` that `dump` unpacked certainly have the other byte order."""
    if dump.packing != "u16":
        return
    other_order = "little" if dump.byte_order == "big" else "big"
    advice = f"with its bytes swapped; give `byte_order={other_order}`"
    if (maximum := raw_values.max()) > white >= raw_values.byteswap().max():
        raise RgbwError(f"holds the value {maximum}, but none over {white} {advice}, or else a higher `white`")
    if dump.byte_order is None and _is_smoother_when_swapped(raw_values):
        raise RgbwError(f"is noise as little-endian pixels, but an image {advice}")


def _is_smoother_when_swapped(raw_values: RawImage) -> bool:
    row_step, left = max(len(raw_values) // _SAMPLE_ROWS, 1), max(raw_values.shape[1] - _SAMPLE_COLUMNS, 0) // 2
    columns = raw_values[::row_step, left : left + _SAMPLE_COLUMNS].T
    if len(columns) < _MIN_SAMPLE_ROWS or (roughness := _compute_roughness(columns)) < _MIN_SWAPPED_ROUGHNESS:
        return False
    has_high_bytes = len(np.unique(columns % 256)) >= _MIN_HIGH_BYTE_VALUES
    return has_high_bytes and roughness > _MIN_BYTE_ORDER_RATIO * _compute_roughness(columns.byteswap())
