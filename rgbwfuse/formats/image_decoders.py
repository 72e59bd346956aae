"""One library for each image format. The header is read first, and the samples are decoded on demand."""

import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import IO, Any, Literal

import imagecodecs
import numpy as np
import tifffile
from netpbmfile import NetpbmFile
from PIL import BmpImagePlugin, ExifTags, Image, ImageFile, PngImagePlugin, WebPImagePlugin

from rgbwfuse.arrays import Array
from rgbwfuse.errors import RgbwError, prefix_errors
from rgbwfuse.formats.icc import build_nclx_profile
from rgbwfuse.formats.primaries import SRGB, Primaries
from rgbwfuse.sensor.levels import check_pixels

type ColorSpace = Literal["gray", "rgb", "cmyk"]
CHANNELS: dict[ColorSpace, int] = {"gray": 1, "rgb": 3, "cmyk": 4}
# The decoders' errors for a damaged file. Pillow raises SyntaxError, and imagecodecs subclasses of RuntimeError.
DECODING_ERRORS = (
    *(OSError, EOFError, ValueError, RuntimeError, SyntaxError),
    *(LookupError, TypeError, ArithmeticError, struct.error, tifffile.TiffFileError, Image.DecompressionBombError),
)
NETPBM_SUFFIXES, HEIF_SUFFIXES = (".pgm", ".ppm", ".pnm"), (".heic", ".heif", ".hif")

_SIGNATURE_BYTES = 32
_MAX_JPEG_SEGMENT_BYTES = 2**16
# libjpeg fills a truncated image with gray, but raises at a second start-of-image marker. These follow the file's
# bytes, so only a file without its end-of-image marker reaches them.
_JPEG_SENTINEL = b"\xff\xd8" * _MAX_JPEG_SEGMENT_BYTES
_MAX_TIFF_SAMPLES = 5  # CMYK and alpha; with the limit on pixels, this bounds the memory that a header can claim
_TIFF_COLOR_SPACES: dict[int, ColorSpace] = {
    tifffile.PHOTOMETRIC.MINISWHITE: "gray",
    tifffile.PHOTOMETRIC.MINISBLACK: "gray",
    tifffile.PHOTOMETRIC.CFA: "gray",
    tifffile.PHOTOMETRIC.RGB: "rgb",
    tifffile.PHOTOMETRIC.PALETTE: "rgb",
    tifffile.PHOTOMETRIC.SEPARATED: "cmyk",
}


@dataclass(frozen=True)
class ImageHeader:
    """The properties of an image file. `decode` requires that its stream is still open."""

    height: int
    width: int
    color_space: ColorSpace
    decode: Callable[[], Array]  # returns the stored samples as (H, W) or (H, W, channels), with any alpha last
    white: int = 255  # the maximum sample value: full intensity, or black if the samples are `inverted`
    has_alpha: bool = False
    premultiplied: bool = False
    inverted: bool = False
    orientation: int = 1  # as in EXIF, 1 to 8
    profile: bytes | None = None
    frames: int = 1  # the number of images in the file; only the first is decoded
    is_float: bool = False
    primaries: Primaries = SRGB  # of float samples without a `profile`

    @property
    def is_single_channel(self) -> bool:
        return self.color_space == "gray" and not self.has_alpha


def open_image(stream: IO[bytes], suffix: str) -> ImageHeader:
    """Return the header of the image in `stream`. A file that its library accepts may have any `suffix`."""
    signature = stream.read(_SIGNATURE_BYTES)
    stream.seek(0)
    # Pillow's classes are used directly, because Image.open applies a global size limit that is below real sensors'.
    openers: list[tuple[bool | None, Callable[[IO[bytes]], ImageHeader]]] = [
        (imagecodecs.png_check(signature), _open_png),
        (imagecodecs.jpeg_check(signature), _open_jpeg),
        (imagecodecs.tiff_check(signature), _open_tiff),
        (imagecodecs.bmp_check(signature), lambda stream: _from_pillow(BmpImagePlugin.BmpImageFile(stream))),
        (imagecodecs.webp_check(signature), lambda stream: _from_pillow(WebPImagePlugin.WebPImageFile(stream))),
        (suffix in NETPBM_SUFFIXES, _open_netpbm),
        (suffix in HEIF_SUFFIXES, _open_heif),
    ]
    for is_accepted, open_format in openers:
        if is_accepted:
            return open_format(stream)
    raise RgbwError("is not an image in a known format, or is a HEIC, PGM or PPM file with the wrong suffix")


def _read_orientation(exif: bytes) -> int:
    """Return the EXIF orientation, or 1 if `exif` is damaged, which is common in files with valid pixels."""
    tags = Image.Exif()
    with suppress(*DECODING_ERRORS):
        tags.load(exif)
        return int(tags.get(ExifTags.Base.Orientation, 1))
    return 1


def _from_pillow(image: ImageFile.ImageFile) -> ImageHeader:
    """Return the header of an `image` whose samples have at most 8 bits."""
    mode = {"1": "L", "P": "RGBA"}.get(image.mode, image.mode)
    return ImageHeader(
        image.height,
        image.width,
        "gray" if mode in ("L", "LA") else "rgb",
        lambda: np.array(image if image.mode == mode else image.convert(mode)),
        has_alpha=image.mode in ("LA", "RGBA"),
        orientation=_read_orientation(image.info.get("exif", b"")),
        profile=image.info.get("icc_profile"),
    )


def _open_png(stream: IO[bytes]) -> ImageHeader:
    """Return a PNG's header. libspng decodes 16-bit samples, of which Pillow drops the low byte in color."""
    image = PngImagePlugin.PngImageFile(stream)
    stored_mode, _, bit_depth = str(image.tile[0].args).partition(";")
    if not bit_depth.startswith("16"):
        return _from_pillow(image)

    def decode() -> Array:
        stream.seek(0)
        return imagecodecs.spng_decode(stream.read())

    color_space: ColorSpace = "rgb" if stored_mode.startswith("RGB") else "gray"
    return replace(_from_pillow(image), color_space=color_space, decode=decode, white=65535)


def _open_jpeg(stream: IO[bytes]) -> ImageHeader:
    """Return a JPEG's header by libjpeg-turbo. Pillow rejects 12 bits, and the 200 megapixels of some phones."""
    content = stream.read()
    info = imagecodecs.jpeg_info(content)
    color_space = {count: name for name, count in CHANNELS.items()}[info["num_components"]]

    def decode() -> Array:
        try:
            return imagecodecs.jpeg8_decode(content + _JPEG_SENTINEL, outcolorspace=color_space.upper())
        except imagecodecs.Jpeg8Error as error:
            raise RgbwError("is truncated, or has JPEG data that cannot be decoded") from error

    return ImageHeader(
        info["image_height"],
        info["image_width"],
        color_space,
        decode,
        white=2 ** info["bitspersample"] - 1,
        inverted=color_space == "cmyk",  # Adobe's convention, which all writers follow
        orientation=_read_orientation(content.partition(b"Exif\0\0")[2][:_MAX_JPEG_SEGMENT_BYTES]),
        profile=info["iccprofile"],
    )


def _open_tiff(stream: IO[bytes]) -> ImageHeader:
    tiff = tifffile.TiffFile(stream, name="image")
    page = tiff.pages.first
    is_jpeg = page.photometric == tifffile.PHOTOMETRIC.YCBCR and page.compression == tifffile.COMPRESSION.JPEG
    color_space = "rgb" if is_jpeg else _TIFF_COLOR_SPACES.get(page.photometric)
    if color_space is None:
        raise RgbwError(f"holds {tifffile.PHOTOMETRIC(page.photometric).name} colors; save it as RGB")
    if page.samplesperpixel > _MAX_TIFF_SAMPLES or page.imagedepth > 1:
        raise RgbwError(f"is an array of shape {page.shape}, not an image")
    check_pixels(page.tilelength, page.tilewidth)
    has_palette = page.photometric == tifffile.PHOTOMETRIC.PALETTE
    palette = page.colormap if has_palette else None

    def decode() -> Array:
        if max(np.add(page.dataoffsets, page.databytecounts)) > tiff.filehandle.size:
            raise RgbwError("is truncated")
        samples = page.asarray()
        samples = np.moveaxis(samples, 0, -1) if page.axes.startswith("S") else samples
        samples = samples.astype(np.uint8) if samples.dtype == bool else samples
        return samples if palette is None else palette.T[np.atleast_3d(samples)[..., 0]]

    return ImageHeader(
        page.imagelength,
        page.imagewidth,
        color_space,
        decode,
        white=65535 if has_palette else 2 ** int(np.max(page.bitspersample)) - 1,
        has_alpha=page.samplesperpixel > CHANNELS[color_space],
        premultiplied=page.extrasamples[:1] == (tifffile.EXTRASAMPLE.ASSOCALPHA,) and not has_palette,
        inverted=page.photometric == tifffile.PHOTOMETRIC.MINISWHITE,
        orientation=page.tags.valueof("Orientation", 1),
        profile=page.tags.valueof("InterColorProfile"),
        frames=sum(other.shape == page.shape for other in tiff.pages if other is not None),
        is_float=page.sampleformat == tifffile.SAMPLEFORMAT.IEEEFP,
    )


def _open_netpbm(stream: Any) -> ImageHeader:
    file = NetpbmFile(stream)

    def decode() -> Array:
        frames = file.asarray(copy=False).reshape(-1, file.height, file.width, file.depth)
        return frames[0].astype(frames.dtype.newbyteorder("="))

    color_space: ColorSpace = "gray" if file.depth == 1 else "rgb"
    return ImageHeader(file.height, file.width, color_space, decode, white=file.maxval, frames=file.frames)


def _open_heif(stream: IO[bytes]) -> ImageHeader:
    """Return a HEIF header. libheif applies the orientation itself, and shifts 10 or 12 bits to the top of 16."""
    with prefix_errors("HEIC", ImportError, cause="needs rgbwfuse's heic extra, or `pip install pillow-heif`"):
        import pillow_heif
    file = pillow_heif.open_heif(stream, convert_hdr_to_8bit=False)
    (width, height), bits, nclx = file.size, file.info["bit_depth"], file.info.get("nclx_profile")
    return ImageHeader(
        height,
        width,
        "rgb" if file.mode.startswith("RGB") else "gray",
        lambda: np.array(file),
        white=255 if bits == 8 else (2**bits - 1) << (16 - bits),
        has_alpha=file.has_alpha,
        premultiplied=file.premultiplied_alpha,
        profile=file.info.get("icc_profile") or (build_nclx_profile(nclx) if nclx else None),
    )
