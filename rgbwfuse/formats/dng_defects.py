"""Correct the defective pixels that a DNG's FixBadPixelsConstant and FixBadPixelsList opcodes mark."""

import struct

import numpy as np

from rgbwfuse.arrays import Array
from rgbwfuse.formats.dng_image import DngImage
from rgbwfuse.formats.dng_opcodes import OpcodeId, read_opcodes

_LIST_HEADER = struct.Struct(">3I")  # Bayer phase, point count, rectangle count
_MAX_SEARCH_RADIUS = 4  # CFA tiles


def _find_defects(image: DngImage) -> Array:
    """Return a mask of the active area. The opcodes' coordinates include the margins."""
    mask = np.zeros(image.pixels.shape, bool)
    for opcode in read_opcodes(image.tags, 1):
        if opcode.id == OpcodeId.FixBadPixelsConstant:
            mask |= image.pixels == struct.unpack_from(">I", opcode.parameters)[0]
        elif opcode.id == OpcodeId.FixBadPixelsList:
            _, point_count, rectangle_count = _LIST_HEADER.unpack_from(opcode.parameters)
            values = np.frombuffer(opcode.parameters, ">i4", 2 * point_count + 4 * rectangle_count, _LIST_HEADER.size)
            points = values[: 2 * point_count].reshape(-1, 2)
            mask[tuple(points[((points >= 0) & (points < mask.shape)).all(1)].T)] = True
            for top, left, bottom, right in values[2 * point_count :].reshape(-1, 4).clip(0):
                mask[top:bottom, left:right] = True
    return mask[image.active_area]


def correct_defects(image: DngImage, signal: Array) -> None:
    """Replace each marked pixel of `signal`, in place, by the mean of the nearest valid pixels at its CFA site.

    `signal` is the active area of the mosaic `image` minus its black levels.
    """
    if "OpcodeList1" not in image.tags:
        return
    mask, period = _find_defects(image), len(image.cfa)
    defects = np.argwhere(mask)
    for radius in range(1, _MAX_SEARCH_RADIUS + 1):
        total, count = np.zeros(len(defects)), np.zeros(len(defects))
        for direction in ((-1, 0), (1, 0), (0, -1), (0, 1)):
            neighbors = defects + np.multiply(direction, radius * period)
            is_inside = ((neighbors >= 0) & (neighbors < mask.shape)).all(1)
            index = tuple(np.where(is_inside[:, None], neighbors, defects).T)
            total += np.where(mask[index], 0, signal[index])
            count += ~mask[index]
        signal[tuple(defects[count > 0].T)] = total[count > 0] / count[count > 0]
        defects = defects[count == 0]
