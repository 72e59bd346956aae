"""ICC profiles, through Little CMS."""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import cv2
import imagecodecs
import numpy as np

from rgbwfuse.arrays import Array
from rgbwfuse.errors import RgbwError
from rgbwfuse.formats.primaries import SRGB, Primaries


def _build_rgb_profile(primaries: Primaries, curve: Array | None = None) -> bytes:
    """Return the profile of `primaries`, with the tone `curve` sampled from 0 to 1, or else a linear one."""
    red, green, blue, white = ([x, y, 1.0] for x, y in primaries)
    tone = {"gamma": 1.0} if curve is None else {"transferfunction": curve.astype(np.float32)}
    return imagecodecs.cms_profile("rgb", whitepoint=white, primaries=red + green + blue, **tone)


_SRGB_PROFILE, _LINEAR_SRGB_PROFILE = imagecodecs.cms_profile("srgb"), _build_rgb_profile(SRGB)
_GRAY_LEVELS = np.arange(0, 256, 17, dtype=np.uint8)
# The many profiles called sRGB differ by rounding: in 8-bit values, and in the xyY of their primaries.
_TONE_TOLERANCE, _PRIMARY_TOLERANCE = 1, 2e-4
# Code points of ITU-T H.273: primaries that are sRGB's or unspecified; the PQ and HLG curves.
_SRGB_PRIMARIES, _HDR_CURVES = (1, 2), (16, 18)


def count_profile_channels(profile: bytes) -> int | None:
    """Return the channel count of a grayscale, RGB or CMYK `profile`, or None if it is damaged or of another kind."""
    with suppress(imagecodecs.CmsError):
        if (info := imagecodecs.cms_info(profile))["colorspace"] in ("gray", "rgb", "cmyk"):
            _compute_tone_curve(profile)  # raises if a required tag is missing
            return int(info["channels"])
    return None


def _apply_transform(samples: Array, profile: bytes, target_profile: bytes) -> Array:
    return imagecodecs.cms_transform(
        np.ascontiguousarray(samples[..., 0] if samples.shape[2] == 1 else samples),
        profile,
        target_profile,
        colorspace=imagecodecs.cms_info(profile)["colorspace"],
        outcolorspace="rgb",
        intent=imagecodecs.CMS.INTENT.RELATIVE_COLORIMETRIC,
        # The optimized 16-bit transform is a coarse table, with errors of up to 10/255 near the gamut boundary.
        flags=imagecodecs.CMS.FLAGS.NOOPTIMIZE if samples.dtype == np.uint16 else 0,
    )


def to_srgb(samples: Array, profile: bytes) -> Array:
    """Return the (H, W, channels) uint8 or uint16 `samples` of `profile` as (H, W, 3) sRGB, clipped to its gamut."""
    return _apply_transform(samples, profile, _SRGB_PROFILE)


def to_linear_srgb(samples: Array, profile: bytes) -> Array:
    """Return the (H, W, 3) float32 `samples` of a gray or RGB `profile` as linear light in sRGB's primaries.

    A linear profile is applied as a matrix, because Little CMS clips at 1 where a tone curve is stored as a table.
    """
    channel_count = imagecodecs.cms_info(profile)["channels"]
    if np.abs(_compute_tone_curve(profile) - _compute_tone_curve(_LINEAR_SRGB_PROFILE)).max() > _TONE_TOLERANCE:
        return _apply_transform(samples[..., :channel_count], profile, _LINEAR_SRGB_PROFILE)
    if channel_count == 1:
        return samples
    unit_colors = np.eye(3, dtype=np.float32)[None]
    return cv2.transform(samples, _apply_transform(unit_colors, profile, _LINEAR_SRGB_PROFILE)[0].T)


@lru_cache(maxsize=16)
def _compute_tone_curve(profile: bytes) -> Array:
    """Return the sRGB values of `_GRAY_LEVELS` in `profile`. `cms_info` describes only pure gamma curves."""
    return to_srgb(np.dstack([_GRAY_LEVELS] * imagecodecs.cms_info(profile)["channels"]), profile).astype(int)


def is_same_color_space(first: bytes | None, second: bytes | None) -> bool:
    """Return whether two valid profiles are equal, or have the same primaries and tone curve. None means sRGB."""
    if first == second:
        return True
    profiles = first or _SRGB_PROFILE, second or _SRGB_PROFILE
    if np.ptp([_compute_tone_curve(profile) for profile in profiles], 0).max() > _TONE_TOLERANCE:
        return False
    primaries = [info["primaries"] for info in map(imagecodecs.cms_info, profiles) if info["colorspace"] != "gray"]
    return all(primaries) and all(np.allclose(other, primaries[0], 0, _PRIMARY_TOLERANCE) for other in primaries)


def build_nclx_profile(nclx: Mapping[str, Any]) -> bytes | None:
    """Return the ICC profile for a HEIC file's `nclx` code points, or None for sRGB."""
    if nclx["transfer_characteristics"] in _HDR_CURVES:
        raise RgbwError("is an HDR image (PQ or HLG); export it in standard range")
    if nclx["color_primaries"] in _SRGB_PRIMARIES:
        return None
    chromaticities = ((nclx[f"color_primary_{name}_x"], nclx[f"color_primary_{name}_y"]) for name in Primaries._fields)
    encoded = np.linspace(0, 1, 1024)
    srgb_curve = np.where(encoded <= 0.04045, encoded / 12.92, ((encoded + 0.055) / 1.055) ** 2.4)
    return _build_rgb_profile(Primaries(*chromaticities), srgb_curve)
