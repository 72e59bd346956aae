"""DNG opcode lists, and the opcodes that map or scale pixel values (DNG 1.7, "Opcode List Processing").

List 1 applies to the stored values, list 2 to the normalized mosaic, and list 3 to the demosaiced image. Opcodes of
list 3 are applied here to the one color that each pixel of the mosaic has.
"""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
from tifffile import DATATYPE

from rgbwfuse.arrays import Array
from rgbwfuse.formats.tiff import Directory

_HEADER = struct.Struct(">4I")  # ID, DNG version, flags, parameter bytes
_AREA = struct.Struct(">4i4I")  # top, left, bottom, right, first plane, plane count, row pitch, column pitch
_GAIN_GRID = struct.Struct(">2I4dI")  # point counts, spacings and origins (vertical, horizontal), plane count
_OPTIONAL_FLAG = 1
_MAX_OPCODE_COUNT = 64  # in a list; cameras write one for each CFA site, and each costs a pass over the image
_MAX_POLYNOMIAL_DEGREE = 8
_TABLE_WHITE = 65535


class OpcodeId(IntEnum):
    """The members have the specification's names, which messages print."""

    WarpRectilinear = 1
    WarpFisheye = 2
    FixVignetteRadial = 3
    FixBadPixelsConstant = 4
    FixBadPixelsList = 5
    TrimBounds = 6
    MapTable = 7
    MapPolynomial = 8
    GainMap = 9
    DeltaPerRow = 10
    DeltaPerColumn = 11
    ScalePerRow = 12
    ScalePerColumn = 13
    WarpRectilinear2 = 14


DEFECT_OPCODES = (OpcodeId.FixBadPixelsConstant, OpcodeId.FixBadPixelsList)
GEOMETRY_OPCODES = (OpcodeId.WarpRectilinear, OpcodeId.WarpFisheye, OpcodeId.WarpRectilinear2, OpcodeId.TrimBounds)
MAPPING_OPCODES = (OpcodeId.MapTable, OpcodeId.MapPolynomial)
_ROW_OPCODES = (OpcodeId.DeltaPerRow, OpcodeId.ScalePerRow)
_DELTA_OPCODES = (OpcodeId.DeltaPerRow, OpcodeId.DeltaPerColumn)
_AREA_OPCODES = (*MAPPING_OPCODES, OpcodeId.GainMap, *_DELTA_OPCODES, OpcodeId.ScalePerRow, OpcodeId.ScalePerColumn)


@dataclass(frozen=True)
class Opcode:
    """An entry of OpcodeList1, 2 or 3, as `list_number` says. `parameters` are big-endian."""

    list_number: int
    id: int
    version: int
    flags: int
    parameters: bytes

    def __str__(self) -> str:
        name = OpcodeId(self.id).name if self.id in OpcodeId else f"with ID {self.id}"
        return f"opcode {name} in OpcodeList{self.list_number}"

    @property
    def is_mandatory(self) -> bool:
        return not self.flags & _OPTIONAL_FLAG

    @property
    def is_supported(self) -> bool:
        return self.id in (DEFECT_OPCODES if self.list_number == 1 else (*_AREA_OPCODES, OpcodeId.FixVignetteRadial))


def read_opcodes(tags: Directory, list_number: int) -> list[Opcode]:
    content = tags.get_bytes(f"OpcodeList{list_number}")
    opcodes, offset, count = [], 4, int.from_bytes(content[:4])
    if count > _MAX_OPCODE_COUNT:
        raise ValueError(f"OpcodeList{list_number} has {count} opcodes, over the limit of {_MAX_OPCODE_COUNT}")
    for _ in range(count):
        opcode_id, version, flags, size = _HEADER.unpack_from(content, offset)
        offset += _HEADER.size + size
        if offset > len(content):
            raise ValueError(f"OpcodeList{list_number} is truncated")
        opcodes.append(Opcode(list_number, opcode_id, version, flags, content[offset - size : offset]))
    return opcodes


def write_opcodes(tags: Directory, list_number: int, opcodes: Sequence[Opcode]) -> None:
    """Replace an opcode list. An empty one is removed."""
    parts = [len(opcodes).to_bytes(4)]
    for opcode in opcodes:
        parts += _HEADER.pack(opcode.id, opcode.version, opcode.flags, len(opcode.parameters)), opcode.parameters
    tags.remove_tags(f"OpcodeList{list_number}")
    if opcodes:
        tags.set_tag(f"OpcodeList{list_number}", DATATYPE.UNDEFINED, b"".join(parts))


def _read_area(opcode: Opcode) -> tuple[tuple[range, range], range]:
    """Return the rows and the columns that `opcode` applies to, and its planes."""
    top, left, bottom, right, plane, plane_count, row_pitch, column_pitch = _AREA.unpack_from(opcode.parameters)
    if bottom <= top or right <= left:  # an empty area stands for the whole image
        top, left, bottom, right = 0, 0, 2**31 - 1, 2**31 - 1
    return (range(top, bottom, row_pitch), range(left, right, column_pitch)), range(plane, plane + plane_count)


def _read_array(opcode: Opcode, dtype: str, offset: int, count: int) -> Array:
    values = np.frombuffer(opcode.parameters, dtype, min(count, len(opcode.parameters)), offset)
    if not (count and np.isfinite(values).all()):
        raise ValueError(f"the values of {opcode} are empty or not finite")
    return values.astype(np.float32)


def _compute_map_gains(opcode: Opcode, lines: Sequence[Array], plane: int, shape: tuple[int, ...]) -> Array:
    """Return a GainMap's bilinear gains at the rows and columns `lines`. Beyond its grid the edge value holds."""
    row_count, column_count, *placement, plane_count = _GAIN_GRID.unpack_from(opcode.parameters, _AREA.size)
    if not np.isfinite(placement).all():
        raise ValueError(f"the spacing or origin of {opcode} is not finite")
    gains = _read_array(opcode, ">f4", _AREA.size + _GAIN_GRID.size, row_count * column_count * plane_count)
    gains = gains.reshape(row_count, column_count, plane_count)[..., min(plane, plane_count - 1)]
    for axis in (0, 1):
        spacing, origin, last_index = placement[axis] or 1, placement[2 + axis], gains.shape[axis] - 1
        position = (((lines[axis] + 0.5) / shape[axis] - origin) / spacing).clip(0, last_index)
        index = position.astype(int)
        weight = np.expand_dims(position - index, 1 - axis).astype(np.float32)
        gains = gains.take(index, axis) * (1 - weight) + gains.take(np.minimum(index + 1, last_index), axis) * weight
    return gains


def _transform_values(opcode: Opcode, values: Array, lines: Sequence[Array]) -> Array:
    """Return `values`, which lie at the rows and columns `lines`, after a table, polynomial, delta or scale."""
    (count,), offset = struct.unpack_from(">I", opcode.parameters, _AREA.size), _AREA.size + 4
    if opcode.id == OpcodeId.MapTable:
        table = _read_array(opcode, ">u2", offset, count) / _TABLE_WHITE
        return table.take(np.rint(values * _TABLE_WHITE).astype(int), mode="clip")
    if opcode.id == OpcodeId.MapPolynomial:
        if count > _MAX_POLYNOMIAL_DEGREE:
            raise ValueError(f"{opcode} has degree {count}, over the limit of {_MAX_POLYNOMIAL_DEGREE}")
        return np.polyval(_read_array(opcode, ">f8", offset, count + 1)[::-1], values)
    axis = 0 if opcode.id in _ROW_OPCODES else 1
    area_lines = _read_area(opcode)[0][axis]
    operands = _read_array(opcode, ">f4", offset, count)[(lines[axis] - area_lines.start) // area_lines.step]
    operands = np.expand_dims(operands, 1 - axis)
    return values + operands if opcode.id in _DELTA_OPCODES else values * operands


def _correct_vignette(opcode: Opcode, mosaic: Array) -> None:
    *coefficients, center_x, center_y = _read_array(opcode, ">f8", 0, 7)
    squared_offsets, max_squared_radius = [], 0.0
    for size, center in zip(mosaic.shape, (center_y, center_x), strict=True):
        squared_offsets.append((np.arange(size, dtype=np.float32) + 0.5 - center * size) ** 2)
        max_squared_radius += (size * max(center, 1 - center)) ** 2
    mosaic *= np.polyval(np.float32([*coefficients[::-1], 1]), np.add.outer(*squared_offsets) / max_squared_radius)


def apply_opcode(opcode: Opcode, mosaic: Array, cfa: Array, has_color_planes: bool) -> None:
    """Apply a supported opcode of list 2 or 3 in place to the active area `mosaic`, 0 at black and 1 at white.

    `cfa` is its square tile. The opcode's planes are R, G and B if `has_color_planes`, and otherwise the mosaic alone.
    """
    if opcode.id == OpcodeId.FixVignetteRadial:
        _correct_vignette(opcode, mosaic)
        return
    area, planes = _read_area(opcode)
    for site, color in np.ndenumerate(cfa):
        plane = int(color) if has_color_planes else 0
        if plane not in planes:
            continue
        lines = [
            np.array([line for line in range(start, size, len(cfa)) if line in area_lines], int)
            for start, size, area_lines in zip(site, mosaic.shape, area, strict=True)
        ]
        selection = np.ix_(*lines)
        if opcode.id == OpcodeId.GainMap:
            mosaic[selection] *= _compute_map_gains(opcode, lines, plane - planes.start, mosaic.shape)
        else:
            mosaic[selection] = _transform_values(opcode, mosaic[selection], lines)


def remap_opcodes(opcodes: Sequence[Opcode], source_cfa: Array, bayer_cfa: Array) -> Iterator[Opcode]:
    """Yield the opcodes of list 2 for a mosaic that was remosaiced from `source_cfa` to `bayer_cfa`.

    An opcode that selects CFA sites by its pitch moves to the Bayer sites of the same color.
    """
    for opcode in opcodes:
        if opcode.id not in (OpcodeId.GainMap, *MAPPING_OPCODES):
            yield opcode
            continue
        (rows, columns), planes = _read_area(opcode)
        if rows.step == columns.step == 1:
            yield opcode
            continue
        period = len(source_cfa)
        top, left = rows.start - rows.start % period, columns.start - columns.start % period
        for (row, column), color in np.ndenumerate(bayer_cfa):
            source_row, source_column = np.argwhere(source_cfa == color)[-row].tolist()  # each green gets its own
            if top + source_row in rows and left + source_column in columns:
                area = _AREA.pack(top + row, left + column, rows.stop, columns.stop, planes.start, len(planes), 2, 2)
                yield replace(opcode, parameters=area + opcode.parameters[_AREA.size :])
