"""Build DNG files with tifffile, independently of rgbwfuse's own writer."""

import struct

import numpy as np
import tifffile

from rgbwfuse.sensor.color import SRGB_TO_XYZ

BLACK, WHITE = 64, 1023
NEUTRAL = np.array([0.5, 1, 0.65])
BAYER, QUAD = "RG/GB", "RRGG/RRGG/GGBB/GGBB"
ENCODING_TAGS = {"StripOffsets", "StripByteCounts", "RowsPerStrip", "PlanarConfiguration", "Orientation"}


def tile_colors(cfa, shape):
    indices = np.array([["RGB".index(letter) for letter in row] for row in cfa.split("/")])
    return np.tile(indices, [size // len(indices) + 1 for size in shape])[: shape[0], : shape[1]]


def make_rationals(values, data_type="2i"):
    values = np.ravel(values)
    return data_type, len(values), [part for value in values for part in (round(value * 10000), 10000)]


def make_opcode(opcode_id, parameters, is_optional=False):
    return struct.pack(">4I", opcode_id, 0x01030000, is_optional, len(parameters)) + parameters


def make_opcode_list(*opcodes):
    content = struct.pack(">I", len(opcodes)) + b"".join(opcodes)
    return 7, len(content), content


def make_gain_map(gains, shape, corner=(0, 0), pitch=1, plane_count=1):
    gains = np.atleast_3d(np.array(gains, ">f4"))
    spacing = [1 / max(point_count - 1, 1) for point_count in gains.shape[:2]]
    area = (*corner, *shape, 0, plane_count, pitch, pitch)
    grid = struct.pack(">10I4dI", *area, *gains.shape[:2], *spacing, 0, 0, gains.shape[2])
    return make_opcode(9, grid + gains.tobytes(), is_optional=True)


def make_extra_tags(cfa=BAYER, **changed_tags):
    """Return tifffile's `extratags` of a DNG. A tag is (type, count, value), or None to omit it."""
    period = cfa.count("/") + 1
    tags = {
        "CFARepeatPatternDim": ("H", 2, (period, period)),
        "CFAPattern": ("B", period**2, tile_colors(cfa, (period, period)).ravel().tolist()),
        "DNGVersion": ("B", 4, (1, 4, 0, 0)),
        "UniqueCameraModel": ("s", 0, "Test"),
        "BlackLevel": ("H", 1, BLACK),
        "WhiteLevel": ("H", 1, WHITE),
        "ColorMatrix1": make_rationals(NEUTRAL[:, None] * np.linalg.inv(SRGB_TO_XYZ)),
        "AsShotNeutral": make_rationals(NEUTRAL, "2I"),
    } | changed_tags
    return [
        (int(name) if name.isdigit() else tifffile.TIFF.TAGS[name], *tag, True) for name, tag in tags.items() if tag
    ]


def write_test_dng(path, values, cfa=BAYER, options=None, **changed_tags):
    """Write `values`, rounded to DN, and return `path`. `options` go to `tifffile.imwrite`."""
    options = {"photometric": "cfa", "metadata": None, "subfiletype": 0} | (options or {})
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.rint(values).astype(np.uint16)
    tifffile.imwrite(path, pixels, extratags=make_extra_tags(cfa, **changed_tags), **options)
    return path


def read_tags(path):
    """Return the values of the first IFD by tag name and code, without the tags that lay out its pixels."""
    with tifffile.TiffFile(path) as tiff:
        tags = [tag for tag in tiff.pages.first.tags if tag.name not in ENCODING_TAGS]
        return {tag.name if tag.code != 41730 else "ExifCFAPattern": tag.value for tag in tags}


def make_scene(shape=(128, 160), cfa=BAYER, peak=300):
    """Return a noise-free gray scene with a gradient and an edge, in DN above black."""
    rows, columns = np.indices(shape)
    brightness = 0.1 + 0.5 * columns / shape[1] + 0.4 * (rows > shape[0] / 2)
    return peak * brightness * NEUTRAL[tile_colors(cfa, shape)]


def add_noise(signal, black=BLACK, shot=2.0, read=30.0, seed=0):
    noise = np.random.default_rng(seed).normal(size=signal.shape) * np.sqrt(shot * signal + read)
    return np.rint(signal + noise + black).clip(0, WHITE)


def compute_rms(difference):
    return float(np.sqrt(np.mean(np.square(difference))))
