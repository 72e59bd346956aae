"""The layout of headerless raw files: 8 or 16 bits per pixel, or MIPI CSI-2 packing."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import NamedTuple

import numpy as np

from rgbwfuse.arrays import Array, RawImage, ceil_div
from rgbwfuse.errors import RgbwError, prefix_errors
from rgbwfuse.sensor.levels import check_pixels, check_size


class Packing(NamedTuple):
    """`pixels` of `bits` each make a group: their high bytes, then their low bits with the first pixel's lowest."""

    bits: int
    pixels: int

    @property
    def group_bytes(self) -> int:
        return self.bits * self.pixels // 8

    def count_row_bytes(self, width: int) -> int:
        return ceil_div(width, self.pixels) * self.group_bytes


PACKINGS = {
    "u8": Packing(8, 1),
    "u16": Packing(16, 1),
    "raw10": Packing(10, 4),
    "raw12": Packing(12, 2),
    "raw14": Packing(14, 4),
}
BYTE_ORDERS = ("little", "big")
DUMP_KEYS = ("size", "packing", "stride", "byte_order", "offset", "active_area")
_SIZE_ERROR = "`packing`, `stride`, `byte_order` and `offset` describe headerless files, so they need `size=WxH` too"
_PIXELS_PER_BAND = 2**17  # so that the passes over a band of rows stay in the cache


@dataclass(frozen=True)
class DumpFormat:
    """The layout of files that have no header.

    Args:
        size: Width and height of the stored frame in pixels, including any outside `active_area`. None is for
            files that state their own size, and allows only `active_area`.
        packing: "u8", "u16", "raw10", "raw12" or "raw14".
        stride: Bytes from the start of one row to the next. By default rows have no padding.
        byte_order: Of "u16" pixels: "little" or "big". By default little-endian.
        offset: Bytes to skip at the start of the file.
        active_area: (x, y, width, height) of the image within the stored frame. By default all of it.

    Example:
        >>> DumpFormat((4, 2), "raw10").unpack(bytes([1, 2, 3, 4, 0b11100100] * 2))[0].tolist()
        [4, 9, 14, 19]
        >>> DumpFormat((2, 3), byte_order="big", offset=1, active_area=(0, 1, 2, 2)).unpack(bytes(range(13))).shape
        (2, 2)
    """

    size: tuple[int, int] | None
    packing: str = "u16"
    stride: int | None = None
    byte_order: str | None = None
    offset: int = 0
    active_area: tuple[int, int, int, int] | None = None
    # Options describe the files of one command, so a file that contradicts them is an error. A sensor file's do not.
    is_from_options: bool = field(default=False, compare=False, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        vars(self).update(
            size=_parse_integers(self.size, "size", ("width", "height")),
            active_area=_parse_integers(self.active_area, "active_area", ("x", "y", "width", "height")),
            packing=self.packing.lower(),
            byte_order=None if self.byte_order is None else self.byte_order.lower(),
        )
        if self.packing not in PACKINGS:
            raise RgbwError(f"{self.packing!r} is not a packing; choose from {', '.join(PACKINGS)}")
        if self.byte_order not in (None, *BYTE_ORDERS):
            raise RgbwError(f"{self.byte_order!r} is not a byte order; choose {' or '.join(BYTE_ORDERS)}")
        if self.byte_order == "big" and self.packing != "u16":
            raise RgbwError(f"byte order big applies only to packing u16, not to {self.packing}")
        if self.offset < 0:
            raise RgbwError(f"offset must be 0 or more bytes, not {self.offset}")
        if self.active_area is not None:
            with prefix_errors("active area"):
                if min(self.active_area[:2]) < 0:
                    raise RgbwError(f"x and y must be 0 or more, not {self.active_area[0]} and {self.active_area[1]}")
                check_size(self.active_area[3], self.active_area[2])
        if self.size is None:
            if self.packing != "u16" or self.stride is not None or self.byte_order or self.offset:
                raise RgbwError(_SIZE_ERROR)
            return
        width, height = self.size
        if self.active_area is None:
            check_size(height, width)
        else:
            check_pixels(height, width)
            self._check_active_area(width, height)
        if self.stride is not None and self.stride < self.row_bytes:
            raise RgbwError(
                f"a stride of {self.stride:,} bytes is shorter than a row: "
                f"{width} pixels of {self.packing} take {self.row_bytes:,}"
            )

    def __str__(self) -> str:
        terms = ["{}x{} in {}".format(*self.size, self.packing)] if self.size else []
        if self.byte_order == "big":
            terms.append("big-endian")
        if self.stride:
            terms.append(f"with a stride of {self.stride:,}")
        if self.offset:
            terms.append(f"at offset {self.offset:,}")
        if self.active_area:
            terms.append("with active area {},{},{},{}".format(*self.active_area))
        return " ".join(terms)

    @property
    def stored_size(self) -> tuple[int, int]:
        if self.size is None:
            raise RgbwError(_SIZE_ERROR)
        return self.size

    @property
    def active_size(self) -> tuple[int, int]:
        """Width and height of the frames that `unpack` returns."""
        return self.active_area[2:] if self.active_area else self.stored_size

    @property
    def row_bytes(self) -> int:
        """The length of a row without its padding."""
        return PACKINGS[self.packing].count_row_bytes(self.stored_size[0])

    @property
    def row_stride(self) -> int:
        return self.stride or self.row_bytes

    @property
    def frame_bytes(self) -> int:
        """The length of one frame, without `offset`."""
        return self.row_stride * self.stored_size[1]

    @property
    def _pixel_dtype(self) -> str:
        return f"{'>' if self.byte_order == 'big' else '<'}u{PACKINGS[self.packing].group_bytes}"

    def is_valid_length(self, byte_count: int) -> bool:
        """Whether a file of `byte_count` bytes holds exactly one frame. The last row's padding may be missing."""
        return byte_count - self.offset in (self.frame_bytes, self.frame_bytes - self.row_stride + self.row_bytes)

    def describe_length(self, byte_count: int) -> str:
        return f"has {byte_count:,} bytes, but {self} takes {self.offset + self.frame_bytes:,}"

    def _check_active_area(self, width: int, height: int) -> None:
        assert self.active_area
        x, y, active_width, active_height = self.active_area
        if x + active_width > width or y + active_height > height:
            raise RgbwError(
                f"the active area {x},{y},{active_width},{active_height} (x, y, width, height) exceeds the stored "
                f"size {width}x{height}, which must include the rows and columns outside it"
            )

    def crop(self, stored: Array) -> Array:
        """Return the active area of a `stored` frame, as a view."""
        if self.active_area is None:
            return stored
        self._check_active_area(*stored.shape[::-1])
        x, y, width, height = self.active_area
        return stored[y : y + height, x : x + width]

    def unpack(self, content: bytes) -> RawImage:
        """Return the (H, W) raw values of the active area, from the `content` of a file of one frame."""
        if not self.is_valid_length(len(content)):
            raise RgbwError(self.describe_length(len(content)))
        (width, height), packing = self.stored_size, PACKINGS[self.packing]
        if packing.pixels == 1:
            strides = self.row_stride, packing.group_bytes
            pixels: Array = np.ndarray((height, width), self._pixel_dtype, content, self.offset, strides)
            return self.crop(pixels).astype(np.uint16)
        group_count = self.row_bytes // packing.group_bytes
        shape = packing.group_bytes, height, group_count
        stored: Array = np.ndarray(shape, np.uint8, content, self.offset, (1, self.row_stride, packing.group_bytes))
        raw = np.empty((height, group_count, packing.pixels), np.uint16)
        band_height = max(_PIXELS_PER_BAND // width, 1)
        for top in range(0, height, band_height):
            rows = slice(top, top + band_height)
            _unpack_groups(stored[:, rows].astype(np.uint16, order="C"), packing, raw[rows])
        return np.ascontiguousarray(self.crop(raw.reshape(height, -1)[:, :width]))

    def pack(self, codes: RawImage) -> bytes:
        """Return the file of one frame with the (H, W) `codes` as its active area, and zeros in all other bytes."""
        (width, height), packing = self.stored_size, PACKINGS[self.packing]
        if codes.shape != self.active_size[::-1] or int(codes.max()) >> packing.bits:
            active_size = "{}x{}".format(*self.active_size)
            raise RgbwError(f"only {active_size} raw values of at most {packing.bits} bits fit this dump format")
        pixels = np.zeros((height, width + -width % packing.pixels), np.uint16)
        self.crop(pixels[:, :width])[:] = codes
        grouped = pixels.reshape(height, -1, packing.pixels)
        if packing.pixels == 1:
            stored = grouped.astype(self._pixel_dtype).view(np.uint8)
        else:
            low_bits = packing.bits - 8
            low = ((grouped % 2**low_bits) << (low_bits * np.arange(packing.pixels))).sum(2, keepdims=True)
            low_bytes = low.astype("<u4").view(np.uint8)[..., : packing.group_bytes - packing.pixels]
            stored = np.concatenate([(grouped >> low_bits).astype(np.uint8), low_bytes], 2)
        rows = np.pad(stored.reshape(height, -1), ((0, 0), (0, self.row_stride - self.row_bytes)))
        return bytes(self.offset) + rows.tobytes()


def apply_dump_options(dump: DumpFormat | None, options: object) -> DumpFormat | None:
    """Return `dump` with each of the `DUMP_KEYS` attributes of `options` that is not None in place of its own."""
    changes = {key: value for key in DUMP_KEYS if (value := getattr(options, key)) is not None}
    if not changes:
        return dump
    dump = replace(dump or DumpFormat(None), is_from_options=True, **changes)
    if dump.size is None and changes.keys() != {"active_area"}:
        raise RgbwError(_SIZE_ERROR)
    return dump


def _parse_integers(values: Sequence[int] | None, name: str, components: Sequence[str]) -> tuple[int, ...] | None:
    if values is None:
        return None
    if np.shape(values) != (len(components),) or not all(isinstance(value, Integral) for value in values):
        raise RgbwError(f"{name} must be the integers ({', '.join(components)}), not {values!r}")
    return tuple(map(int, values))


def _unpack_groups(stored: Array, packing: Packing, out: Array) -> None:
    """Unpack `stored` (bytes per group, rows, groups) into `out` (rows, groups, pixels per group)."""
    low_bits = packing.bits - 8
    for pixel in range(packing.pixels):
        byte, bit = divmod(pixel * low_bits, 8)
        low = stored[packing.pixels + byte] >> bit
        if bit + low_bits > 8:
            low |= stored[packing.pixels + byte + 1] << (8 - bit)
        low &= 2**low_bits - 1
        out[..., pixel] = low | (stored[pixel] << low_bits)
