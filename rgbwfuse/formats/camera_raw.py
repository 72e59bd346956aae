"""Read camera raw files, and develop them into a normalized mosaic for display and for training."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from rgbwfuse.arrays import Array
from rgbwfuse.errors import RgbwError, prefix_errors
from rgbwfuse.estimation.white_level import detect_highlight_clip_level
from rgbwfuse.formats.dng_color import compute_color_profile, has_color_matrix
from rgbwfuse.formats.dng_defects import correct_defects
from rgbwfuse.formats.dng_file import decode_dng, encode_dng_image
from rgbwfuse.formats.dng_image import DngImage, report_damaged_tags
from rgbwfuse.formats.dng_opcodes import GEOMETRY_OPCODES, MAPPING_OPCODES, Opcode, apply_opcode, read_opcodes
from rgbwfuse.formats.libraw import decode_with_libraw, demosaic_with_libraw
from rgbwfuse.progress import log
from rgbwfuse.sensor.cfa import Cell
from rgbwfuse.sensor.color import ColorProfile
from rgbwfuse.sensor.layout import crop_to_period
from rgbwfuse.sensor.levels import MAX_RAW_VALUE
from rgbwfuse.sensor.pattern import BayerPattern
from rgbwfuse.storage.files import MAX_MEMBER_BYTES, File, PathLike

RAW_SUFFIXES = (
    *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".iiq", ".kdc", ".mef", ".mos"),
    *(".mrw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".rw2", ".rwl", ".sr2", ".srf", ".srw"),
)
_XTRANS_SHAPE, _XTRANS_GREEN_COUNT = (6, 6), 20
_RESAMPLED_CFA = Cell.parse(BayerPattern.GBRG)  # of images that were demosaiced


@dataclass(frozen=True, eq=False)
class CameraRaw:
    """A camera's raw frame, upright, cropped, and corrected for lens shading and defective pixels as the file says.

    Attributes:
        mosaic: (H, W) float32, 0 at black and 1 where the sensor clips. Its size is a multiple of the CFA period.
        pattern: The Bayer pattern of `mosaic`; for Quad Bayer, that of `mosaic[::2, ::2]`.
        profile: The camera's white balance and color matrix.
        cell: The CFA pattern as rows from the top left, such as "GB/RG" or "RRGG/RRGG/GGBB/GGBB".
        exposure: The linear factor by which the file asks to be brightened for display. `mosaic` excludes it.

    Example:
        >>> rgbwfuse.write_dng("frame.dng", rgbwfuse.read_bin("B.bin"), rgbwfuse.read_profile("scene.xml"))
        >>> rgbwfuse.read_raw("frame.dng").cell
        'GB/RG'
    """

    mosaic: Array
    pattern: BayerPattern
    profile: ColorProfile
    cell: str
    exposure: float = 1.0


@contextmanager
def prefix_raw_errors(file: File) -> Iterator[None]:
    """Report errors inside the block, those of inconsistent tags included, with the name of `file`."""
    with prefix_errors(file), report_damaged_tags():
        yield


def read_raw_image(file: File) -> DngImage:
    """Return the stored pixels and the tags of a camera raw. Other formats are converted to DNG in memory."""
    content = file.read(MAX_MEMBER_BYTES)
    with prefix_errors(file):
        return decode_dng(content) if file.suffix == ".dng" else decode_with_libraw(content)


def get_cfa_pattern(image: DngImage) -> Cell | None:
    """Return the Bayer or Quad Bayer pattern of the active area, or None for an X-Trans or a linear image."""
    if not image.is_mosaic:
        return None
    cfa = image.cfa
    if cfa.shape == _XTRANS_SHAPE and np.count_nonzero(cfa == 1) == _XTRANS_GREEN_COUNT:
        return None
    cfa_pattern = Cell(tuple("".join("RGB"[color] for color in row) for row in cfa))
    if cfa.shape not in ((2, 2), (4, 4)) or cfa_pattern.binning is None:
        raise RgbwError(f"has a {len(cfa)}x{cfa.shape[1]} cell that is not Bayer, Quad Bayer or X-Trans")
    return cfa_pattern


def compute_signal(image: DngImage, plane: int = 0) -> tuple[Array, float]:
    """Return one plane of the active area in float32 DN above black, and the highest black level.

    Values below black are negative, and the pixels that the file marks as defective are corrected.
    """
    stored, black = image.pixels[image.active_area], image.compute_black_levels(plane)
    signal = np.subtract(image.linearize(stored if image.is_mosaic else stored[..., plane]), black, dtype=np.float32)
    if image.is_mosaic:
        correct_defects(image, signal)
    return signal, float(black.max())


def _normalize_plane(image: DngImage, plane: int = 0) -> Array:
    signal, black = compute_signal(image, plane)
    signal /= image.get_white_level(plane) - black
    return signal


def _normalize_mosaic(image: DngImage) -> tuple[Array, Cell]:
    """Return the active area as a mosaic with square pixels, 0 at black and 1 at white, and its CFA pattern."""
    cfa_pattern = get_cfa_pattern(image)
    if cfa_pattern and image.has_square_pixels:
        return _normalize_plane(image), cfa_pattern
    if image.is_mosaic:
        rgb = demosaic_with_libraw(encode_dng_image(image))
        return _RESAMPLED_CFA.sample(rgb) / np.float32(MAX_RAW_VALUE), _RESAMPLED_CFA
    planes = [_normalize_plane(image, plane) for plane in range(3)]
    return np.choose(_RESAMPLED_CFA.tiled(*image.active_shape), planes), _RESAMPLED_CFA


def _select_opcodes(image: DngImage, file: File) -> list[Opcode]:
    """Return the supported opcodes of lists 2 and 3. Raise for a mandatory opcode without which values are wrong."""
    opcodes = [opcode for list_number in (1, 2, 3) for opcode in read_opcodes(image.tags, list_number)]
    for opcode in opcodes:
        if opcode.is_mandatory and not opcode.is_supported:
            if opcode.id not in GEOMETRY_OPCODES:
                raise RgbwError(f"needs the mandatory {opcode}, which is not supported")
            log.info("%s: the mandatory %s is not supported, so the geometry is uncorrected", file, opcode)
    return [opcode for opcode in opcodes if opcode.is_supported and opcode.list_number > 1]


def _apply_opcodes(mosaic: Array, cfa: Array, opcodes: list[Opcode], is_linear: bool, profile: ColorProfile) -> None:
    """Apply `opcodes` in place, and scale `mosaic` so that the level at which the sensor clips is 1."""
    mappings = list(takewhile(lambda opcode: opcode.id in MAPPING_OPCODES, opcodes))  # these decode lossy files
    for opcode in mappings:
        apply_opcode(opcode, mosaic, cfa, is_linear or opcode.list_number == 3)
    mosaic /= detect_highlight_clip_level(_crop_to_period(mosaic, len(cfa)), cfa, profile)
    is_clipped = mosaic >= 1
    for opcode in opcodes[len(mappings) :]:
        apply_opcode(opcode, mosaic, cfa, is_linear or opcode.list_number == 3)
    mosaic[is_clipped] = 1
    np.minimum(mosaic, 1, out=mosaic)


def _crop_to_period(mosaic: Array, period: int) -> Array:
    if min(mosaic.shape) < period:
        height, width = mosaic.shape
        raise RgbwError(f"has {width}x{height} visible pixels, fewer than its {period}x{period} CFA pattern")
    return crop_to_period(mosaic, period)


def _apply_default_crop(mosaic: Array, cfa_pattern: Cell, image: DngImage) -> tuple[Array, Cell]:
    """Return the default crop in whole CFA tiles, and its pattern. `mosaic` may be stretched to square pixels."""
    rows, columns = (
        slice(lines.start * size // active_size, lines.stop * size // active_size)
        for lines, size, active_size in zip(image.default_crop, mosaic.shape, image.active_shape, strict=True)
    )
    period = cfa_pattern.side
    shifted_pattern = cfa_pattern.shifted(rows.start % period, columns.start % period)
    return _crop_to_period(mosaic[rows, columns], period), shifted_pattern


def _compute_profile(image: DngImage, file: File) -> ColorProfile:
    profile = compute_color_profile(image.tags)
    if not has_color_matrix(image.tags):
        log.info("%s: has no color matrix, so it is rendered in camera RGB, which looks desaturated", file)
    return profile


def read_raw_profile(file: File) -> ColorProfile:
    """Return the white balance and the color matrix of a camera raw."""
    image = read_raw_image(file)
    with prefix_raw_errors(file):
        return _compute_profile(image, file)


def develop_raw(image: DngImage, file: File) -> CameraRaw:
    """Return `image`, which was read from `file`, normalized, corrected, cropped and upright."""
    with prefix_raw_errors(file):
        opcodes, profile = _select_opcodes(image, file), _compute_profile(image, file)
        mosaic, cfa_pattern = _normalize_mosaic(image)
        _apply_opcodes(mosaic, cfa_pattern.colours, opcodes, not image.is_mosaic, profile)
        mosaic, cfa_pattern = _apply_default_crop(mosaic, cfa_pattern, image)
        mosaic, cfa_pattern = image.orientation.apply(mosaic), cfa_pattern.moved(image.orientation)
        step = cfa_pattern.side // 2
        pattern = BayerPattern("".join(row[::step] for row in cfa_pattern.rows[::step]))
        return CameraRaw(np.ascontiguousarray(mosaic), pattern, profile, str(cfa_pattern), image.exposure)


def read_raw(source: File | PathLike) -> CameraRaw:
    """Read a camera raw file.

    Args:
        source: A DNG, or any other raw file of an RGB sensor that LibRaw reads.

    Returns:
        A Bayer or Quad Bayer mosaic. X-Trans and linear files are developed, and sampled again as Bayer.

    Example:
        >>> rgbwfuse.write_dng("gray.dng", np.full((32, 48), 300, np.uint16), ColorProfile())
        >>> raw = read_raw("gray.dng")
        >>> raw.mosaic.shape, raw.cell
        ((32, 48), 'GB/RG')
    """
    file = File.of(source)
    return develop_raw(read_raw_image(file), file)
