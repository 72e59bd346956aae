"""Convert between video frames and RGB by their color tags, which are code points of ITU-T H.273."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from rgbwfuse.arrays import Array
from rgbwfuse.formats.primaries import BT2020, DISPLAY_P3, SRGB, convert_primaries
from rgbwfuse.sensor.color import GAMMA

if TYPE_CHECKING:
    from av import VideoCodecContext, VideoFrame

_BT709, _UNSPECIFIED = 1, 2
_PREVIEW_FORMAT, _LIMITED_RANGE = "yuv420p", 1  # Firefox can ignore a full-range tag
_PRIMARIES = {9: BT2020, 12: DISPLAY_P3}  # the others in use are sRGB's or close to them
_MAX_SD_HEIGHT, _MIN_HD_WIDTH = 576, 1280
_RGB48_WHITE = 255 * 256  # FFmpeg's scaler shifts 8-bit white to 16 bits
_REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408
_PQ_PEAK_NITS, _HLG_PEAK_NITS = 10_000, 1000
_PQ_M1, _PQ_M2, _PQ_C1, _PQ_C2, _PQ_C3 = 2610 / 16384, 2523 / 32, 107 / 128, 2413 / 128, 2392 / 128
_HLG_A, _HLG_B, _HLG_C, _HLG_SYSTEM_GAMMA = 0.17883277, 0.28466892, 0.55991073, 1.2
_BT2020_LUMINANCE = BT2020.compute_xyz_matrix()[1].astype(np.float32)


def _decode_pq(signal: Array) -> Array:
    """Return the light of an (H, W, 3) `signal` in 0..1 by the PQ EOTF of ITU-R BT.2100, with reference white at 1."""
    power: Array = signal ** (1 / _PQ_M2)
    fraction: Array = ((power - _PQ_C1).clip(0) / (_PQ_C2 - _PQ_C3 * power)) ** (1 / _PQ_M1)
    return fraction * (_PQ_PEAK_NITS / _REFERENCE_WHITE_NITS)


def _decode_hlg(signal: Array) -> Array:
    """Return the light of an (H, W, 3) `signal` in 0..1 by the HLG EOTF of ITU-R BT.2100, with reference white at 1."""
    scene: Array = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - _HLG_C) / _HLG_A) + _HLG_B) / 12)
    gain: Array = (scene @ _BT2020_LUMINANCE) ** (_HLG_SYSTEM_GAMMA - 1) * (_HLG_PEAK_NITS / _REFERENCE_WHITE_NITS)
    return scene * gain[..., None]


_HDR_DECODERS: dict[int, Callable[[Array], Array]] = {16: _decode_pq, 18: _decode_hlg}


def _get_interpolation() -> int:
    """Return the scaler's flags. Its default, faster rounding makes 8-bit values up to 3 too low."""
    from av.video.reformatter import Interpolation

    return Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


def convert_frame(frame: VideoFrame) -> Array:
    """Return `frame` as (H, W, 3) uint8 sRGB, or as float32 linear light if it is HDR or has a wide gamut."""
    is_hd = frame.width >= _MIN_HD_WIDTH or frame.height > _MAX_SD_HEIGHT
    if frame.colorspace == _UNSPECIFIED and is_hd:  # as players assume; FFmpeg's default is BT.601
        frame.colorspace = _BT709
    decode_hdr = _HDR_DECODERS.get(frame.color_trc)
    primaries = _PRIMARIES.get(frame.color_primaries, SRGB)
    if not decode_hdr and primaries == SRGB:
        return frame.to_ndarray(format="rgb24", interpolation=_get_interpolation())
    samples = frame.to_ndarray(format="rgb48le", interpolation=_get_interpolation())
    signal: Array = samples.clip(0, _RGB48_WHITE) / np.float32(_RGB48_WHITE)
    return convert_primaries(decode_hdr(signal) if decode_hdr else signal**GAMMA, primaries)


def convert_to_bt709(image: Array) -> VideoFrame:
    """Return the (H, W, 3) uint8 BGR `image` as a frame in the format that `set_bt709_tags` declares."""
    from av import VideoFrame

    return VideoFrame.from_ndarray(image, "bgr24").reformat(
        format=_PREVIEW_FORMAT,
        dst_colorspace=_BT709,
        dst_color_range=_LIMITED_RANGE,
        interpolation=_get_interpolation(),
    )


def set_bt709_tags(encoder: VideoCodecContext) -> None:
    encoder.pix_fmt, encoder.color_range = _PREVIEW_FORMAT, _LIMITED_RANGE
    encoder.colorspace = encoder.color_primaries = encoder.color_trc = _BT709
