"""A clip in NumPy's `.npz`: the arrays `bayer` and `white`, and optionally `gains` and `ccm` for rendering."""

import io
from collections.abc import Mapping

import numpy as np

from rgbwfuse.errors import ErrorCollector, RgbwError, prefix_errors
from rgbwfuse.sensor.color import ColorProfile
from rgbwfuse.storage.files import File, list_zip

_MAX_PROFILE_ARRAY_BYTES = 2**12  # a header and nine numbers take far less


def _read_color_profile(file: File, arrays: Mapping[str, File]) -> ColorProfile:
    contents = [arrays[name].read(_MAX_PROFILE_ARRAY_BYTES) for name in ("gains", "ccm")]
    with prefix_errors(file, ValueError, TypeError, EOFError, MemoryError, cause="has unusable 'gains' or 'ccm'"):
        gains, ccm = (np.load(io.BytesIO(content)) for content in contents)
        red, green, blue = map(float, gains)
        if green != 1:
            raise RgbwError(f"its 'gains' are red, green and blue, and green's must be 1, not {green:g}")
        return ColorProfile(red, blue, ccm)


def open_npz(file: File) -> tuple[list[File], ColorProfile | None]:
    """Return the `.npy` members with the Bayer and the white frames, and the color profile if there is one."""
    errors = ErrorCollector()
    arrays = {member.stem: member for member in list_zip(file, errors) if member.suffix == ".npy"}
    errors.raise_if_any()
    ErrorCollector(f"{file}: has no array {name!r}" for name in ("bayer", "white") if name not in arrays).raise_if_any()
    profile = _read_color_profile(file, arrays) if {"gains", "ccm"} <= arrays.keys() else None
    return [arrays["bayer"], arrays["white"]], profile
