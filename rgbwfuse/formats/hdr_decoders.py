"""The headers of OpenEXR and Radiance images, which imagecodecs decodes."""

import re
import struct
from collections.abc import Sequence

import imagecodecs
import numpy as np

from rgbwfuse.arrays import Array
from rgbwfuse.errors import RgbwError
from rgbwfuse.formats.image_decoders import ImageHeader
from rgbwfuse.formats.primaries import ACES_AP0, ACES_AP1, ADOBE_RGB, BT2020, CIE_XYZ, DISPLAY_P3, SRGB, Primaries

HDR_SUFFIXES = (".exr", ".hdr")
_MAX_HEADER_BYTES = 2**16
_MAX_EXR_SAMPLES = 2**30  # of all layers, which are decoded together
_EXR_CHROMATICITIES = re.compile(rb"chromaticities\0chromaticities\0\x20\0\0\0(.{32})", re.DOTALL)
_RADIANCE_PRIMARIES = re.compile(rb"^PRIMARIES=((?:\s*-?[\d.]+\b){8})", re.MULTILINE)
_PRIMARIES_BY_INTEROP_ID = {
    "lin_ap0_scene": ACES_AP0,
    "lin_ap1_scene": ACES_AP1,
    "lin_adobergb_scene": ADOBE_RGB,
    "lin_p3d65_scene": DISPLAY_P3,
    "lin_rec2020_scene": BT2020,
}
# imagecodecs reorders exactly these sets of channels, and returns any other in the file's alphabetical order.
_REORDERED_CHANNELS = {("B", "G", "R"): "RGB", ("A", "B", "G", "R"): "RGBA", ("A", "Y"): "YA"}


def _parse_primaries(coordinates: Sequence[float]) -> Primaries:
    """Return the primaries for eight xy `coordinates`, or sRGB's if they are placeholders, such as zeros."""
    primaries = Primaries(*zip(coordinates[::2], coordinates[1::2], strict=True))
    gamut_area = abs(np.linalg.det([(x, y, 1) for x, y in primaries[:3]])) / 2
    return primaries if gamut_area > 0 and primaries.white[1] > 0 else SRGB


def _select_color_channels(names: Sequence[str]) -> list[int]:
    """Return the indices of the main layer's R, G and B among the channel `names`, or that of a gray channel."""
    indices = {name.upper(): index for index, name in enumerate(names)}
    prefixes = [name[:-1] for name in indices if name == "R" or name.endswith(".R")]
    layers = [prefix for prefix in prefixes if f"{prefix}G" in indices and f"{prefix}B" in indices]
    # Blender names its main layer Combined.
    layers = [""] if "" in layers else [layer for layer in layers if layer.endswith("COMBINED.")] or layers
    if len(layers) == 1:
        return [indices[layers[0] + color] for color in "RGB"]
    if len(names) == 1 or ("Y" in indices and "RY" not in indices):
        return [indices.get("Y", 0)]
    raise RgbwError(f"has the channels {', '.join(names)}; save one layer with R, G and B, or with Y")


def _open_exr(content: bytes) -> ImageHeader:
    """Return the header of the first part. Its colors are premultiplied, so dropping alpha composites over black."""
    info = imagecodecs.exr_info(content)
    height, width = info["shape"][:2]
    if np.prod(info["shape"], dtype=float) > _MAX_EXR_SAMPLES:
        raise RgbwError(f"its shape {info['shape']} is over the limit of {_MAX_EXR_SAMPLES:,} samples")
    channels = _select_color_channels(_REORDERED_CHANNELS.get(info["channels"], info["channels"]))
    primaries = _PRIMARIES_BY_INTEROP_ID.get(info["colorinteropid"], SRGB)
    if match := _EXR_CHROMATICITIES.search(content, 0, _MAX_HEADER_BYTES):  # imagecodecs does not report them
        primaries = _parse_primaries(struct.unpack("<8f", match[1]))
    return ImageHeader(
        height,
        width,
        "gray" if len(channels) == 1 else "rgb",
        lambda: np.atleast_3d(imagecodecs.exr_decode(content))[..., channels],
        is_float=info["dtype"].kind == "f",
        primaries=primaries,
    )


def _open_radiance(content: bytes) -> ImageHeader:
    info, text = imagecodecs.rgbe_info(content), content[:_MAX_HEADER_BYTES].partition(b"\n\n")[0]
    primaries = SRGB
    if b"FORMAT=32-bit_rle_xyze" in text:
        primaries = CIE_XYZ
    elif match := _RADIANCE_PRIMARIES.search(text):
        primaries = _parse_primaries(list(map(float, match[1].split())))

    def decode() -> Array:
        samples, orientation, flags = imagecodecs.rgbe_decode(content), info["orientation"], imagecodecs.RGBE.ORIENT
        samples = samples.swapaxes(0, 1) if orientation & flags.TRANSPOSE else samples
        flipped_axes = tuple(axis for axis, flag in enumerate((flags.FLIP_Y, flags.FLIP_X)) if orientation & flag)
        return np.flip(samples, flipped_axes)

    return ImageHeader(info["height"], info["width"], "rgb", decode, is_float=True, primaries=primaries)


def open_hdr_image(content: bytes) -> ImageHeader | None:
    """Return the header of an OpenEXR or Radiance image, or None if `content` has another format."""
    if imagecodecs.exr_check(content):
        return _open_exr(content)
    return _open_radiance(content) if imagecodecs.rgbe_check(content) else None
