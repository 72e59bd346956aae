"""Flips, crops and padding that preserve the CFA phase of a mosaic."""

from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

import numpy as np

from rgbwfuse.arrays import Array, ArrayOrTensor, copy_to_device_of, get_namespace
from rgbwfuse.sensor.cfa import Cell
from rgbwfuse.sensor.pattern import DIHEDRAL_TRANSFORMS, BayerPattern, DihedralTransform

Margins = tuple[int, int]  # lines before and after


@dataclass(frozen=True)
class LayoutTransform:
    """Maps one CFA layout to another: apply `dihedral` to whole tiles, then start at the row and column `shift`."""

    dihedral: DihedralTransform
    shift: tuple[int, int]
    period: int

    def crop(self, frame: Array) -> Array:
        """Return the transformed `frame`, cropped to whole tiles. Only the first two axes change."""
        transformed = self.dihedral.apply(crop_to_period(frame, self.period))
        return crop_to_period(transformed[self.shift[0] :, self.shift[1] :], self.period)

    @property
    def leading_padding(self) -> tuple[int, int]:
        """The rows and columns to prepend after `dihedral`, to reach the target phase without cropping."""
        return -self.shift[0] % self.period, -self.shift[1] % self.period


@dataclass(frozen=True)
class CfaLayout:
    """The CFA pattern `cell` of a method's input, and the Bayer `pattern` of its output of the same size."""

    cell: Cell
    pattern: BayerPattern

    @staticmethod
    @cache
    def from_bayer_pattern(pattern: BayerPattern) -> CfaLayout:
        return CfaLayout(Cell.parse(pattern.value), pattern)

    @property
    def period(self) -> int:
        return self.cell.side

    def apply_transform(self, dihedral: DihedralTransform, shift: tuple[int, int]) -> CfaLayout:
        cell, pattern = self.cell.moved(dihedral), dihedral.transform_pattern(self.pattern)
        return CfaLayout(cell.shifted(*shift), pattern.shifted(*shift))

    @cache  # noqa: B019  (there are few instances, and they are small)
    def find_transforms_to(self, other: CfaLayout) -> tuple[LayoutTransform, ...]:
        """Return one transform for each flip or transpose that can map to `other`, the identity first."""
        transforms: dict[DihedralTransform, LayoutTransform] = {}
        for dihedral, row, column in product(DIHEDRAL_TRANSFORMS, range(self.period), range(self.period)):
            if dihedral not in transforms and self.apply_transform(dihedral, (row, column)) == other:
                transforms[dihedral] = LayoutTransform(dihedral, (row, column), self.period)
        return tuple(transforms.values())


def crop_to_period(frame: Array, period: int) -> Array:
    return frame[: frame.shape[0] // period * period, : frame.shape[1] // period * period]


def compute_mirror_indices(positions: Any, length: Any, period: int) -> Any:
    """Return the indices in 0..`length` that reflect `positions`, an array or tensor, and preserve their CFA phase.

    The edge is not repeated, so for a Bayer frame this is ordinary reflection.
    """
    last = length - 1
    mirrored = abs((positions + last) % (2 * last) - last)
    line = mirrored + (positions - mirrored) % period
    return line - period * (line > last)


def fill_margins(padded: ArrayOrTensor, rows: Margins, columns: Margins, period: int) -> None:
    """Set the margins of the (H, W, ...) `padded` by reflection of its interior. Each pixel copies one of its color."""
    for lines, (before, after) in ((padded, rows), (padded.swapaxes(0, 1), columns)):
        if before or after:
            length = len(lines) - before - after
            targets = np.r_[:before, before + length : len(lines)]
            sources = before + compute_mirror_indices(targets - before, length, period)
            lines[copy_to_device_of(padded, targets)] = lines[copy_to_device_of(padded, sources)]


def pad_mosaic(frame: ArrayOrTensor, rows: Margins, columns: Margins, period: int) -> ArrayOrTensor:
    """Return the (H, W, ...) `frame`, padded by any amount with `fill_margins`."""
    if not any(rows + columns):
        return frame
    (top, bottom), (left, right), (height, width) = rows, columns, frame.shape[:2]
    shape = top + height + bottom, left + width + right, *frame.shape[2:]
    padded = get_namespace(frame).empty(shape, dtype=frame.dtype, device=frame.device)
    padded[top : top + height, left : left + width] = frame
    fill_margins(padded, rows, columns, period)
    return padded
