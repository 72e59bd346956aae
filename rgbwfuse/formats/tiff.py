"""TIFF directories (IFDs) as values that can be edited and written again.

tifffile decodes the pixels, but its writer drops the Exif and GPS directories, so tags are copied here.
"""

import struct
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, Literal

import numpy as np
from tifffile import DATATYPE, TIFF

from rgbwfuse.arrays import Array

type ByteOrder = Literal["<", ">"]

_RATIONAL_TYPES = (DATATYPE.RATIONAL, DATATYPE.SRATIONAL)
_NUMPY_TYPES = {data_type: np.dtype(text[-1].replace("s", "B")) for data_type, text in TIFF.DATA_FORMATS.items()}
_MAX_RATIONAL_TERM = 2**31 - 1
_MAX_DENOMINATOR = 10**6
_TIFF_MAGIC = 42
_PROFILE_MAGIC = 0x4352  # an extra camera profile is a TIFF stream with its own header and offsets

SUB_IFDS, EXIF_IFD, GPS_IFD, INTEROPERABILITY_IFD, EXTRA_PROFILES = 330, 34665, 34853, 40965, 50933
# The pointer tags that are followed in a directory, by the tag that points to that directory.
_POINTER_TAGS = {None: (EXIF_IFD, GPS_IFD, EXTRA_PROFILES), EXIF_IFD: (INTEROPERABILITY_IFD,)}


@dataclass(frozen=True, eq=False)
class Tag:
    """A tag's TIFF data type and its 1-D values. A rational takes two values: numerator, then denominator."""

    data_type: int
    values: Array

    @property
    def count(self) -> int:
        return len(self.values) // 2 if self.data_type in _RATIONAL_TYPES else len(self.values)

    def to_numbers(self) -> Array:
        """Return the values with rationals divided out. 0/0, which stands for an unknown value, gives 0."""
        if self.data_type in _RATIONAL_TYPES:
            return self.values[::2] / np.maximum(abs(self.values[1::2]), 1) * np.where(self.values[1::2] < 0, -1, 1)
        return self.values.astype(float if self.values.dtype.kind == "f" else int)


def _to_fraction(value: float) -> tuple[int, int]:
    max_denominator = min(_MAX_DENOMINATOR, int(_MAX_RATIONAL_TERM / (abs(value) + 1)))
    return Fraction(value).limit_denominator(max_denominator).as_integer_ratio()


@dataclass(eq=False)
class Directory:
    """An IFD. Its methods take tifffile's tag names, or tag codes."""

    tags: dict[int, Tag] = field(default_factory=dict)  # by code
    children: dict[int, list[Directory]] = field(default_factory=dict)  # by the code of the tag that points to them
    segments: list[bytes] = field(default_factory=list)  # the encoded strips or tiles of its image, if it has one

    def __contains__(self, name: str | int) -> bool:
        return get_tag_code(name) in self.tags

    def copy(self) -> Directory:
        children = {code: [child.copy() for child in directories] for code, directories in self.children.items()}
        return Directory(dict(self.tags), children, list(self.segments))

    def get_numbers(self, name: str | int, default: Any = ()) -> Array:
        """Return the tag's values as a 1-D array, or `default` if the tag is absent or empty."""
        tag = self.tags.get(get_tag_code(name))
        return tag.to_numbers() if tag and tag.count else np.ravel(default)

    def get_bytes(self, name: str | int) -> bytes:
        tag = self.tags.get(get_tag_code(name))
        return tag.values.tobytes() if tag else b""

    def set_tag(self, name: str | int, data_type: int, values: Any) -> None:
        """Set a tag from numbers, bytes or ASCII text."""
        if isinstance(values, str):
            values = values.encode("ascii") + b"\0"
        if isinstance(values, bytes):
            values = np.frombuffer(values, np.uint8)
        if data_type in _RATIONAL_TYPES:
            values = [_to_fraction(float(value)) for value in np.ravel(values)]
        self.tags[get_tag_code(name)] = Tag(data_type, np.ravel(values).astype(_NUMPY_TYPES[data_type]))

    def remove_tags(self, *names: str | int) -> None:
        for name in names:
            self.tags.pop(get_tag_code(name), None)


def get_tag_code(name: str | int) -> int:
    return name if isinstance(name, int) else TIFF.TAGS[name]


def read_directory(
    content: memoryview, offset: int, byte_order: ByteOrder, is_bigtiff: bool = False, pointer_tag: int | None = None
) -> Directory:
    """Return the IFD at `offset`, with its Exif, GPS and profile directories, but without SubIFDs or segments.

    `pointer_tag` is the tag that refers to this IFD, or None for an image's IFD. The values are views of `content`.
    Raises `ValueError` or `struct.error` if an offset lies outside `content`.
    """
    count_format, offset_format = ("Q", "Q") if is_bigtiff else ("H", "I")
    entry = struct.Struct(f"{byte_order}HH{2 * offset_format}")
    inline_size = struct.calcsize(offset_format)
    (entry_count,) = struct.unpack_from(byte_order + count_format, content, offset)
    directory, total_size = Directory(), 0
    for index in range(entry_count):
        position = offset + struct.calcsize(count_format) + index * entry.size
        code, data_type, count, value_offset = entry.unpack_from(content, position)
        if data_type not in _NUMPY_TYPES:  # TIFF 6.0 tells readers to skip unknown types
            continue
        dtype = _NUMPY_TYPES[data_type].newbyteorder(byte_order)
        count *= 2 if data_type in _RATIONAL_TYPES else 1
        if count * dtype.itemsize <= inline_size:
            value_offset = position + entry.size - inline_size
        total_size += count * dtype.itemsize
        if value_offset + count * dtype.itemsize > len(content) or total_size > 2 * len(content):
            raise ValueError(f"tag {code} extends past the end of the file")
        directory.tags[code] = Tag(data_type, np.frombuffer(content, dtype, count, value_offset))
    for code in _POINTER_TAGS.get(pointer_tag, ()):
        offsets = dict.fromkeys(int(offset) for offset in directory.get_numbers(code) if offset)
        directory.remove_tags(code)
        if offsets:
            directory.children[code] = [
                _read_profile(content[offset:])
                if code == EXTRA_PROFILES
                else read_directory(content, offset, byte_order, is_bigtiff, code)
                for offset in offsets
            ]
    return directory


def _read_profile(content: memoryview) -> Directory:
    byte_order: ByteOrder = "<" if content[:2] == b"II" else ">"
    (offset,) = struct.unpack_from(f"{byte_order}I", content, 4)
    return read_directory(content, offset, byte_order, pointer_tag=EXTRA_PROFILES)


def _append_aligned(output: bytearray, content: bytes) -> int:
    """Append `content` at an even offset, as TIFF requires, and return that offset."""
    output += bytes(len(output) % 2)
    output += content
    return len(output) - len(content)


def _append_directory(output: bytearray, directory: Directory, byte_order: ByteOrder) -> int:
    """Append the IFD after everything that it refers to, and return its offset."""
    directory = directory.copy()
    for code, children in directory.children.items():
        offsets = [
            _append_aligned(output, encode_tiff(child, byte_order, _PROFILE_MAGIC))
            if code == EXTRA_PROFILES
            else _append_directory(output, child, byte_order)
            for child in children
        ]
        directory.set_tag(code, DATATYPE.LONG, offsets)
    if directory.segments:
        kind = "Tile" if "TileWidth" in directory else "Strip"
        offsets = [_append_aligned(output, segment) for segment in directory.segments]
        directory.set_tag(f"{kind}Offsets", DATATYPE.LONG, offsets)
        directory.set_tag(f"{kind}ByteCounts", DATATYPE.LONG, list(map(len, directory.segments)))
    entries = [struct.pack(f"{byte_order}H", len(directory.tags))]
    for code, tag in sorted(directory.tags.items()):
        value = tag.values.astype(tag.values.dtype.newbyteorder(byte_order)).tobytes()
        if len(value) > 4:
            value = struct.pack(f"{byte_order}I", _append_aligned(output, value))
        entries.append(struct.pack(f"{byte_order}HHI4s", code, tag.data_type, tag.count, value))
    return _append_aligned(output, b"".join(entries) + bytes(4))


def encode_tiff(directory: Directory, byte_order: ByteOrder, magic: int = _TIFF_MAGIC) -> bytes:
    """Return a classic TIFF stream whose first IFD is `directory`."""
    output = bytearray(8)
    offset = _append_directory(output, directory, byte_order)
    struct.pack_into(f"{byte_order}2sHI", output, 0, b"II" if byte_order == "<" else b"MM", magic, offset)
    return bytes(output)
