"""Decode a DNG file into a `DngImage`, and encode one as an uncompressed DNG without previews."""

import io
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, DATATYPE, PHOTOMETRIC

from rgbwfuse.arrays import Array
from rgbwfuse.errors import RgbwError
from rgbwfuse.formats.decoding import convert_errors
from rgbwfuse.formats.dng_color import set_color_profile
from rgbwfuse.formats.dng_image import DngImage, report_damaged_tags, set_black_level, set_cfa
from rgbwfuse.formats.tiff import SUB_IFDS, Directory, encode_tiff, read_directory
from rgbwfuse.sensor.color import ColorProfile
from rgbwfuse.sensor.levels import MAX_RAW_VALUE, check_pixels

_SOFTWARE = "rgbwfuse"
_RAW_PHOTOMETRICS = (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW)
# NewSubfileType of images that do not depend on the raw values: transparency mask, depth map and semantic mask.
_AUXILIARY_SUBFILE_TYPES = (4, 8, 0x10004)
_INTERLEAVE_TAGS = (50975, 52547)  # RowInterleaveFactor, ColumnInterleaveFactor
_JPEG_XL_TAGS = (52553, 52554, 52555)  # JXLDistance, JXLEffort, JXLDecodeSpeed
_ENCODING_TAGS = (
    *("Compression", "Predictor", "FillOrder", "SampleFormat", "ExtraSamples", "JPEGTables", "SubTileBlockSize"),
    *("StripOffsets", "StripByteCounts", "TileWidth", "TileLength", "TileOffsets", "TileByteCounts"),
    *(SUB_IFDS, *_INTERLEAVE_TAGS, *_JPEG_XL_TAGS),
)
_PREVIEW_TAGS = (
    *("JPEGInterchangeFormat", "JPEGInterchangeFormatLength", "ReferenceBlackWhite", "RawToPreviewGain"),
    *("YCbCrCoefficients", "YCbCrSubSampling", "YCbCrPositioning", "PreviewColorSpace", "PreviewDateTime"),
    *("PreviewApplicationName", "PreviewApplicationVersion", "PreviewSettingsName", "PreviewSettingsDigest"),
)
# Converters verify the digests, and key their caches by the ID.
_DIGEST_TAGS = ("RawImageDigest", "NewRawImageDigest", "RawDataUniqueID")


def _deinterleave(pixels: Array, tags: Directory) -> Array:
    """Return the image whose rows and columns `pixels` stores field by field, as JPEG XL mosaics are stored."""
    for axis, code in enumerate(_INTERLEAVE_TAGS):
        factor = int(tags.get_numbers(code, 1)[0])
        if factor > 1:
            stored_order = np.argsort(np.arange(pixels.shape[axis]) % factor, kind="stable")
            pixels = pixels.take(np.argsort(stored_order), axis)
    return pixels


def _decode_pixels(page: Any, tags: Directory, file_size: int) -> Array:
    check_pixels(page.imagelength, page.imagewidth)
    if page.samplesperpixel != (1 if page.photometric == PHOTOMETRIC.CFA else 3):
        raise RgbwError(f"has {page.samplesperpixel} samples per pixel; only RGB sensors are read")
    for name in ("SubTileBlockSize", "CFALayout"):
        if (tags.get_numbers(name, 1) != 1).any():
            raise RgbwError(f"has {name} {tags.get_numbers(name).tolist()}; only 1 is supported")
    end = max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)))
    if end > file_size:
        raise RgbwError(f"is truncated: its pixels end at byte {end:,}, but it has {file_size:,} bytes")
    with convert_errors("has pixels that cannot be decoded", RuntimeError, ValueError):  # of imagecodecs
        pixels = page.asarray(maxworkers=1)
    return _deinterleave(np.moveaxis(pixels, 0, -1) if page.axes == "SYX" else pixels, tags)


def decode_dng(content: bytes) -> DngImage:
    """Return the main image of a DNG file, in any compression."""
    if content[:2] not in (b"II", b"MM"):
        raise RgbwError("is not a camera raw: it does not start with the TIFF header of a DNG")
    with report_damaged_tags(), tifffile.TiffFile(io.BytesIO(content), name="DNG") as tiff:

        def read_tags(page: Any) -> Directory:
            return read_directory(memoryview(content), page.offset, tiff.byteorder, tiff.is_bigtiff)

        def read_auxiliary_image(page: Any) -> Directory:
            directory = read_tags(page)
            directory.remove_tags(SUB_IFDS)
            spans = zip(page.dataoffsets, page.databytecounts, strict=True)
            directory.segments = [content[offset : offset + size] for offset, size in spans]
            return directory

        first = tiff.pages.first
        pages: list[Any] = [first, *(first.pages or ()), *tiff.pages[1:]]
        raw_pages = [page for page in pages if page.photometric in _RAW_PHOTOMETRICS and page.subfiletype == 0]
        if not raw_pages:
            raise RgbwError("is not a camera raw: it is a TIFF file without a CFA or LinearRaw image")
        page, tags = raw_pages[0], read_tags(first)
        if page is not first:
            tags.remove_tags("InterColorProfile")  # describes the preview
            tags.tags |= read_tags(page).tags
        pixels = _decode_pixels(page, tags, len(content))
        if auxiliary := [read_auxiliary_image(page) for page in pages if page.subfiletype in _AUXILIARY_SUBFILE_TYPES]:
            tags.children[SUB_IFDS] = auxiliary
        tags.remove_tags(*_ENCODING_TAGS, *_PREVIEW_TAGS, *_DIGEST_TAGS)
        if "WhiteLevel" not in tags:  # its default depends on BitsPerSample, which `encode_dng_image` changes
            white = 1 if pixels.dtype.kind == "f" else 2**page.bitspersample - 1
            tags.set_tag("WhiteLevel", DATATYPE.LONG, [white] * page.samplesperpixel)
        return DngImage(pixels, tags, tiff.byteorder)


def create_dng_image(pixels: Array, cfa: Array, black_tile: Array, white: int, profile: ColorProfile) -> DngImage:
    """Return a DNG 1.4 image of the (H, W) mosaic `pixels`. `cfa` and `black_tile` repeat from its top left."""
    tags = Directory()
    tags.set_tag("PhotometricInterpretation", DATATYPE.SHORT, PHOTOMETRIC.CFA)
    tags.set_tag("Software", DATATYPE.ASCII, _SOFTWARE)
    tags.set_tag("DNGBackwardVersion", DATATYPE.BYTE, (1, 1, 0, 0))
    tags.set_tag("WhiteLevel", DATATYPE.SHORT, white)
    set_cfa(tags, cfa)
    set_black_level(tags, black_tile)
    set_color_profile(tags, profile)
    return DngImage(pixels, tags)


def create_linear_image(rgb: Array) -> DngImage:
    """Return a linear DNG image of the (H, W, 3) uint16 `rgb`, which is 0 at black and 65535 at white."""
    tags = Directory()
    tags.set_tag("PhotometricInterpretation", DATATYPE.SHORT, PHOTOMETRIC.LINEAR_RAW)
    tags.set_tag("Software", DATATYPE.ASCII, _SOFTWARE)
    tags.set_tag("WhiteLevel", DATATYPE.SHORT, [MAX_RAW_VALUE] * 3)
    return DngImage(rgb, tags)


def encode_dng_image(image: DngImage) -> bytes:
    """Return a DNG file whose first IFD holds the image. Required tags that the image lacks get defaults."""
    is_float = image.pixels.dtype.kind == "f"
    pixels = image.pixels.astype(image.byte_order + ("f4" if is_float else "u2"), copy=False)
    (height, width), sample_count = pixels.shape[:2], 1 if image.is_mosaic else 3
    defaults = Directory()
    defaults.set_tag("Orientation", DATATYPE.SHORT, 1)
    defaults.set_tag("DNGVersion", DATATYPE.BYTE, (1, 4, 0, 0))
    defaults.set_tag("UniqueCameraModel", DATATYPE.ASCII, _SOFTWARE)
    if "ColorMatrix1" not in image.tags:
        set_color_profile(defaults, ColorProfile())
    if "AsShotWhiteXY" in image.tags:
        defaults.remove_tags("AsShotNeutral")
    tags = Directory(defaults.tags | image.tags.tags, image.tags.children, [pixels.tobytes()])
    tags.set_tag("NewSubfileType", DATATYPE.LONG, 0)
    tags.set_tag("ImageWidth", DATATYPE.LONG, width)
    tags.set_tag("ImageLength", DATATYPE.LONG, height)
    tags.set_tag("RowsPerStrip", DATATYPE.LONG, height)
    tags.set_tag("SamplesPerPixel", DATATYPE.SHORT, sample_count)
    tags.set_tag("BitsPerSample", DATATYPE.SHORT, [8 * pixels.itemsize] * sample_count)
    tags.set_tag("Compression", DATATYPE.SHORT, COMPRESSION.NONE)
    tags.set_tag("PlanarConfiguration", DATATYPE.SHORT, tifffile.PLANARCONFIG.CONTIG)
    if is_float:
        tags.set_tag("SampleFormat", DATATYPE.SHORT, [tifffile.SAMPLEFORMAT.IEEEFP] * sample_count)
    return encode_tiff(tags, image.byte_order)
