"""A raw image with its DNG tags, and what those tags say about its geometry, levels and noise (DNG 1.7)."""

import struct
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np
from tifffile import DATATYPE, PHOTOMETRIC

from rgbwfuse.arrays import Array
from rgbwfuse.errors import RgbwError
from rgbwfuse.formats.decoding import convert_errors
from rgbwfuse.formats.tiff import EXIF_IFD, ByteOrder, Directory
from rgbwfuse.sensor.cfa import repeat_tile
from rgbwfuse.sensor.noise import NoiseModel
from rgbwfuse.sensor.pattern import DihedralTransform

type Area = tuple[slice, slice]  # rows, columns

# The transform that makes an image upright, by the value of its Orientation tag.
ORIENTATIONS = {
    1: DihedralTransform(),
    2: DihedralTransform(flip_columns=True),
    3: DihedralTransform(flip_rows=True, flip_columns=True),
    4: DihedralTransform(flip_rows=True),
    5: DihedralTransform(transpose=True),
    6: DihedralTransform(flip_rows=True, transpose=True),
    7: DihedralTransform(flip_rows=True, flip_columns=True, transpose=True),
    8: DihedralTransform(flip_columns=True, transpose=True),
}
CFA_PATTERN = 33422  # the Exif tag 41730 has the same name
_MAX_EXPOSURE_STOPS = 16
_MAX_BLACK_PERIOD = 8
_QUANTIZATION_VARIANCE = 1 / 12  # DN squared


def report_damaged_tags() -> AbstractContextManager[None]:
    """Return a context that raises the errors from inconsistent tag values as an `RgbwError`."""
    return convert_errors("has damaged DNG tags", ValueError, TypeError, LookupError, ArithmeticError, struct.error)


@dataclass(frozen=True, eq=False)
class DngImage:
    """The main image of a DNG."""

    pixels: Array  # the stored values, margins included: (H, W) for a mosaic and (H, W, 3) for a linear DNG
    tags: Directory  # of the first IFD and the raw IFD, without those of previews or of the pixel encoding
    byte_order: ByteOrder = "<"  # maker notes depend on it, so a rewritten file keeps it

    @property
    def is_mosaic(self) -> bool:
        return bool(self.tags.get_numbers("PhotometricInterpretation")[0] == PHOTOMETRIC.CFA)

    @property
    def active_area(self) -> Area:
        height, width = self.pixels.shape[:2]
        top, left, bottom, right = map(int, self.tags.get_numbers("ActiveArea", (0, 0, height, width)))
        if not (0 <= top < bottom <= height and 0 <= left < right <= width):
            raise ValueError(f"ActiveArea {top, left, bottom, right} is not within the {width}x{height} image")
        return slice(top, bottom), slice(left, right)

    @property
    def active_shape(self) -> tuple[int, ...]:
        return self.pixels[self.active_area].shape[:2]

    @property
    def default_crop(self) -> Area:
        """The area to display, relative to the active area."""
        height, width = self.active_shape
        left, top = map(round, self.tags.get_numbers("DefaultCropOrigin", (0, 0)))
        crop_width, crop_height = map(round, self.tags.get_numbers("DefaultCropSize", (width, height)))
        if not (0 <= top < height and 0 <= left < width and crop_height > 0 and crop_width > 0):
            raise ValueError(f"the default crop {crop_width}x{crop_height} at {left, top} is outside the active area")
        return slice(top, min(top + crop_height, height)), slice(left, min(left + crop_width, width))

    @property
    def cfa(self) -> Array:
        """The smallest CFA tile at the active area's corner, with R, G, B as 0, 1, 2."""
        plane_colors = self.tags.get_numbers("CFAPlaneColor", (0, 1, 2)).tolist()
        tile: Array = self.tags.get_numbers(CFA_PATTERN).reshape(self.tags.get_numbers("CFARepeatPatternDim", (2, 2)))
        if plane_colors != [0, 1, 2] or np.unique(tile).tolist() != [0, 1, 2]:
            raise RgbwError(f"has the CFA colors {np.unique(tile).tolist()}; only RGB sensors (0, 1, 2) are read")
        return tile[:2, :2] if np.array_equal(tile, repeat_tile(tile[:2, :2], len(tile), tile.shape[1])) else tile

    @property
    def has_square_pixels(self) -> bool:
        horizontal, vertical = self.tags.get_numbers("DefaultScale", (1, 1))
        return bool(np.isclose(horizontal, vertical, rtol=0.005))

    @property
    def orientation(self) -> DihedralTransform:
        return ORIENTATIONS.get(int(self.tags.get_numbers("Orientation", 1)[0]), DihedralTransform())

    @property
    def exposure(self) -> float:
        """The baseline exposure as a linear factor."""
        stops = sum(self.tags.get_numbers(name, 0)[0] for name in ("BaselineExposure", "BaselineExposureOffset"))
        if not abs(stops) <= _MAX_EXPOSURE_STOPS:
            raise ValueError(f"BaselineExposure is {stops:g} stops, beyond {_MAX_EXPOSURE_STOPS}")
        return float(2.0**stops)

    @property
    def iso(self) -> int | None:
        directories = (self.tags, *self.tags.children.get(EXIF_IFD, ()))
        return max(int(directory.get_numbers("ISOSpeedRatings", 0)[0]) for directory in directories) or None

    def get_white_level(self, plane: int = 0) -> float:
        return float(np.resize(self.tags.get_numbers("WhiteLevel"), plane + 1)[plane])

    def compute_black_levels(self, plane: int = 0) -> Array:
        """Return the float32 black level in DN of every pixel of the active area. It may be a read-only view."""
        period = self.tags.get_numbers("BlackLevelRepeatDim", (1, 1)).clip(1, _MAX_BLACK_PERIOD)
        plane_count = 1 if self.is_mosaic else 3
        tile = np.resize(self.tags.get_numbers("BlackLevel", 0), (*period, plane_count))[..., plane].astype(np.float32)
        shape = self.active_shape
        black = repeat_tile(tile, shape[0], shape[1]) if np.ptp(tile) else tile[:1, :1]
        for axis, name in enumerate(("BlackLevelDeltaV", "BlackLevelDeltaH")):
            deltas = self.tags.get_numbers(name).astype(np.float32)
            if len(deltas) not in (0, shape[axis]):
                raise ValueError(f"{name} has {len(deltas)} values, not the active area's {shape[axis]}")
            if deltas.any():
                black = black + np.expand_dims(deltas, 1 - axis)
        if not black.max() < self.get_white_level(plane):
            raise ValueError(f"BlackLevel {black.max():g} is not below WhiteLevel {self.get_white_level(plane):g}")
        return np.broadcast_to(black, shape)

    def get_noise_model(self, signal_range: float) -> NoiseModel | None:
        """Return the NoiseProfile in DN, averaged over the CFA, where white is `signal_range` DN above black.

        Returns None if the tag is absent or invalid, or if noise reduction has been applied since it was measured.
        """
        profile = self.tags.get_numbers("NoiseProfile")
        if len(profile) not in (2, 6, 8) or self.tags.get_numbers("NoiseReductionApplied", 0)[0] > 0:
            return None
        pairs = profile.reshape(-1, 2)
        scale, offset = (pairs[self.cfa.ravel()] if len(pairs) == 3 else pairs).mean(0)
        if not (0 < scale < 1 and abs(offset) < 1):
            return None
        return NoiseModel(float(scale * signal_range), float(max(offset * signal_range**2, _QUANTIZATION_VARIANCE)))

    def linearize(self, stored: Array) -> Array:
        """Return the linear DN of the `stored` values."""
        table = self.tags.get_numbers("LinearizationTable")
        return table.astype(np.uint16).take(stored, mode="clip") if len(table) else stored

    def replace_linear_values(self, values: Array) -> DngImage:
        """Return a copy whose active area holds the stored values nearest to the float `values`, in linear DN."""
        table = self.tags.get_numbers("LinearizationTable")
        if len(table):
            table_values, indices = np.unique(table, return_index=True)
            stored = indices[np.searchsorted((table_values[:-1] + table_values[1:]) / 2, values)]
        else:
            stored = np.rint(values).clip(0, np.iinfo(np.uint16).max)
        pixels = self.pixels.astype(np.uint16)
        pixels[self.active_area] = stored
        return replace(self, pixels=pixels, tags=self.tags.copy())


def set_black_level(tags: Directory, tile: Array) -> None:
    """Replace every black level tag by the repeating 2-D `tile`, in DN."""
    tile = tile if np.ptp(tile) else tile[:1, :1]
    tags.remove_tags("BlackLevelDeltaH", "BlackLevelDeltaV")
    tags.set_tag("BlackLevelRepeatDim", DATATYPE.SHORT, tile.shape)
    tags.set_tag("BlackLevel", DATATYPE.RATIONAL if (tile % 1).any() else DATATYPE.SHORT, tile)


def set_cfa(tags: Directory, tile: Array) -> None:
    """Replace the CFA pattern by `tile`, which has R, G, B as 0, 1, 2."""
    tags.set_tag("CFARepeatPatternDim", DATATYPE.SHORT, tile.shape)
    tags.set_tag(CFA_PATTERN, DATATYPE.BYTE, tile)
    for directory in (tags, *tags.children.get(EXIF_IFD, ())):
        directory.remove_tags(41730)  # Exif's optional copy of the pattern
