"""Reading DNGs: levels, opcodes, crop, color and compression. Expected values follow the DNG specification."""

import logging
import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage.color import deltaE_ciede2000, xyz2lab

from rgbwfuse import RgbwError, read_raw
from rgbwfuse.progress import log
from rgbwfuse.sensor.color import SRGB_TO_XYZ
from rgbwfuse.storage.files import File
from tests.formats.dng_builder import (
    BAYER,
    BLACK,
    NEUTRAL,
    QUAD,
    WHITE,
    make_extra_tags,
    make_opcode,
    make_opcode_list,
    make_rationals,
    make_scene,
    tile_colors,
    write_test_dng,
)

SHAPE = (64, 96)
FLAT = np.full(SHAPE, BLACK + 200)
TUNGSTEN_MATRIX = np.array([[0.5309, -0.0229, -0.0336], [-0.6241, 1.3265, 0.3337], [-0.0817, 0.1215, 0.6664]])
DAYLIGHT_MATRIX = np.array([[0.4716, 0.0603, -0.083], [-0.7798, 1.5474, 0.248], [-0.1496, 0.1937, 0.6651]])
TUNGSTEN_WHITE = np.array([0.4476, 0.4074, 0.145]) / 0.4074
BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])
DUAL_ILLUMINANT_TAGS = {
    "ColorMatrix1": make_rationals(TUNGSTEN_MATRIX),
    "ColorMatrix2": make_rationals(DAYLIGHT_MATRIX),
    "CalibrationIlluminant1": ("H", 1, 17),
    "CalibrationIlluminant2": ("H", 1, 21),
}
WHOLE_AREA = struct.pack(">8I", 0, 0, *SHAPE, 0, 1, 1, 1)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.dng"


def read_signal(path, max_black=BLACK):
    """Return the mosaic in DN above black. The specification scales by white minus the highest black level."""
    return read_raw(path).mosaic * (WHITE - max_black)


def test_a_fractional_black_level_is_not_rounded(path):
    write_test_dng(path, np.full(SHAPE, 66), BlackLevel=make_rationals([63.9], "2I"))
    assert read_signal(path, 63.9) == pytest.approx(np.full(SHAPE, 2.1), abs=1e-3)


@pytest.mark.parametrize("cfa", [BAYER, QUAD])
@pytest.mark.parametrize("kind", ["rows", "columns", "pattern", "all"])
def test_black_levels_by_row_column_and_pattern_are_subtracted(path, cfa, kind):
    rng, black, tags = np.random.default_rng(0), np.full(SHAPE, BLACK), {}
    if kind in ("pattern", "all"):
        tile = rng.integers(60, 73, (4, 4))
        black = np.tile(tile, (16, 24))
        tags |= {"BlackLevelRepeatDim": ("H", 2, (4, 4)), "BlackLevel": ("H", 16, tile.ravel().tolist())}
    for axis, (name, tag) in enumerate({"rows": "BlackLevelDeltaV", "columns": "BlackLevelDeltaH"}.items()):
        if kind in (name, "all"):
            deltas = rng.integers(-8, 9, SHAPE[axis])
            black, tags[tag] = black + np.expand_dims(deltas, 1 - axis), make_rationals(deltas)
    write_test_dng(path, black + 36, cfa, **tags)
    assert read_signal(path, black.max()) == pytest.approx(np.full(SHAPE, 36), abs=1e-3)


def test_the_linearization_table_applies_before_the_black_level(path):
    write_test_dng(path, np.full(SHAPE, 20), LinearizationTable=("H", 32, (np.arange(32) ** 2).tolist()))
    assert read_signal(path) == pytest.approx(np.full(SHAPE, 400 - BLACK))


def test_the_radial_vignette_is_corrected(path):
    vignette = make_opcode(3, struct.pack(">7d", 1, 0, 0, 0, 0, 0.5, 0.5))
    signal = read_signal(write_test_dng(path, FLAT, OpcodeList3=make_opcode_list(vignette)))
    assert signal[0, 0] / signal[32, 48] == pytest.approx(1.98, abs=0.005)


def test_the_vignette_center_is_horizontal_then_vertical(path):
    vignette = make_opcode(3, struct.pack(">7d", 0, 1, 0, 0, 0, 1, 0))
    signal = read_signal(write_test_dng(path, FLAT, OpcodeList2=make_opcode_list(vignette)))
    assert [signal[0, -1], signal[-1, 0]] == pytest.approx([200, 395], abs=1)


@pytest.mark.parametrize(
    "opcode",
    [
        make_opcode(4, struct.pack(">2I", 0, 0)),
        make_opcode(5, struct.pack(">3I2i4i", 0, 1, 1, 34, 52, 10, 20, 15, 26)),
    ],
    ids=["constant", "list"],
)
def test_marked_pixels_are_interpolated_from_their_color(path, opcode):
    expected = 200 * NEUTRAL[tile_colors(BAYER, SHAPE)]
    stored = np.pad(expected + BLACK, ((2, 0), (4, 0)))
    stored[34, 52] = stored[10:15, 20:26] = 0
    write_test_dng(path, stored, OpcodeList1=make_opcode_list(opcode), ActiveArea=("I", 4, (2, 4, 66, 100)))
    assert read_signal(path) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("opcode_id", "parameters", "expected"),
    [
        (7, struct.pack(">I", 65536) + (np.arange(65536) // 2).astype(">u2").tobytes(), 100),
        (8, struct.pack(">I3d", 2, 0, 0, 1), 200**2 / 959),
        (10, struct.pack(">I64f", 64, *np.arange(64) / 959), 200 + np.arange(64)[:, None]),
        (11, struct.pack(">I96f", 96, *np.arange(96) / 959), 200 + np.arange(96)),
        (12, struct.pack(">I64f", 64, *np.arange(64) / 100), 2 * np.arange(64)[:, None]),
        (13, struct.pack(">I96f", 96, *np.arange(96) / 100), 2 * np.arange(96)),
    ],
    ids=["table", "polynomial", "row delta", "column delta", "row scale", "column scale"],
)
def test_value_opcodes_are_applied(path, opcode_id, parameters, expected):
    write_test_dng(path, FLAT, OpcodeList2=make_opcode_list(make_opcode(opcode_id, WHOLE_AREA + parameters)))
    assert np.abs(read_signal(path) - expected).max() < 0.02


def test_an_unknown_mandatory_opcode_is_an_error_that_names_it(path):
    write_test_dng(path, FLAT, OpcodeList2=make_opcode_list(make_opcode(99, b"")))
    with pytest.raises(RgbwError, match=r"a\.dng: needs the mandatory opcode with ID 99 in OpcodeList2"):
        read_raw(path)


@pytest.mark.parametrize("is_optional", [False, True])
def test_only_a_mandatory_warp_is_named_in_the_log(path, monkeypatch, caplog, is_optional):
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, log.name)
    read_raw(write_test_dng(path, FLAT, OpcodeList3=make_opcode_list(make_opcode(1, bytes(68), is_optional))))
    assert ("WarpRectilinear in OpcodeList3" in caplog.text) != is_optional


@pytest.mark.parametrize(("left", "top", "cfa"), [(8, 8, "RG/GB"), (3, 8, "GR/BG"), (5, 1, "BG/GR")])
def test_the_default_crop_is_applied_with_its_cfa_phase(path, left, top, cfa):
    scene = np.rint(make_scene(SHAPE))
    write_test_dng(path, scene + BLACK, DefaultCropOrigin=("H", 2, (left, top)), DefaultCropSize=("H", 2, (80, 48)))
    assert read_raw(path).cell == cfa
    assert read_signal(path) == pytest.approx(scene[top : top + 48, left : left + 80], abs=1e-3)


def test_the_white_point_selects_the_matrix_for_the_gains(path):
    white_point = make_rationals([0.4476, 0.4074], "2I")
    write_test_dng(path, FLAT, AsShotNeutral=None, AsShotWhiteXY=white_point, **DUAL_ILLUMINANT_TAGS)
    assert read_raw(path).profile.gains == pytest.approx([1.39, 1, 2.82], abs=0.01)


@pytest.mark.parametrize(
    ("white", "tungsten_weight"),
    [(TUNGSTEN_WHITE, 1), (np.array([0.9642, 1, 0.8252]), (1 / 5003 - 1 / 6500) / (1 / 2850 - 1 / 6500))],
    ids=["A", "D50"],
)
def test_colors_are_right_between_two_illuminants(path, white, tungsten_weight):
    xyz_to_camera = tungsten_weight * TUNGSTEN_MATRIX + (1 - tungsten_weight) * DAYLIGHT_MATRIX
    expected_xyz = np.random.default_rng(0).uniform(0.05, 0.8, (24, 3)) @ SRGB_TO_XYZ.T
    adaptation = np.linalg.inv(BRADFORD) @ np.diag(BRADFORD @ white / (BRADFORD @ SRGB_TO_XYZ.sum(1))) @ BRADFORD
    neutral = xyz_to_camera @ white
    camera_rgb = expected_xyz @ (xyz_to_camera @ adaptation).T / neutral[1]
    write_test_dng(path, FLAT, AsShotNeutral=make_rationals(neutral / neutral[1], "2I"), **DUAL_ILLUMINANT_TAGS)
    profile = read_raw(path).profile
    actual_xyz = camera_rgb * profile.gains @ profile.ccm.T @ SRGB_TO_XYZ.T
    assert deltaE_ciede2000(xyz2lab(actual_xyz), xyz2lab(expected_xyz)).max() < 0.1


def test_a_forward_matrix_replaces_the_inverse_color_matrix(path):
    srgb_to_d50 = np.array([[0.4361, 0.3851, 0.1431], [0.2225, 0.7169, 0.0606], [0.0139, 0.0971, 0.7142]])
    expected = np.array([[1.6, -0.4, -0.2], [-0.2, 1.5, -0.3], [0, -0.5, 1.5]])
    write_test_dng(path, FLAT, ForwardMatrix1=make_rationals(srgb_to_d50 @ expected))
    assert read_raw(path).profile.ccm == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"compression": 52546, "compressionargs": {"lossless": True}},
        {"compression": "zlib", "tile": (32, 48)},
        {"byteorder": ">"},
        {"bigtiff": True},
    ],
    ids=["JPEG XL", "deflate tiles", "big-endian", "BigTIFF"],
)
def test_every_encoding_gives_the_same_pixels(path, options):
    scene = np.rint(make_scene(SHAPE))
    assert read_signal(write_test_dng(path, scene + BLACK, options=options)) == pytest.approx(scene, abs=1e-3)


def test_interleaved_jpeg_xl_fields_are_merged(path):
    scene = np.rint(make_scene(SHAPE))
    fields = np.block([[scene[row::2, column::2] for column in (0, 1)] for row in (0, 1)])
    options = {"compression": 52546, "compressionargs": {"lossless": True}}
    write_test_dng(path, fields + BLACK, options=options, **{"50975": ("H", 1, 2), "52547": ("H", 1, 2)})
    assert read_signal(path) == pytest.approx(scene, abs=1e-3)


def test_lossless_jpeg_tiles_with_two_components_are_decoded(path):
    stored = np.rint(make_scene(SHAPE) + BLACK).astype(np.uint16)
    tiles = [stored[:, left : left + 48].reshape(64, 24, 2).copy() for left in (0, 48)]
    segments = (imagecodecs.jpeg8_encode(tile, lossless=True, bitspersample=16) for tile in tiles)
    layout = {"shape": SHAPE, "dtype": "u2", "tile": (64, 48), "bitspersample": 16, "photometric": "cfa"}
    tifffile.imwrite(path, segments, compression="zlib", extratags=make_extra_tags(), metadata=None, **layout)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages.first.tags["Compression"].overwrite(7)
    assert read_signal(path) + BLACK == pytest.approx(stored, abs=1e-3)


def test_a_linear_jpeg_xl_dng_is_sampled_as_bayer(path):
    options = {"photometric": "linear_raw", "compression": 52546, "compressionargs": {"lossless": True}}
    levels = {"BlackLevel": ("H", 3, (10, 20, 30)), "WhiteLevel": ("H", 3, (1010, 1020, 1030))}
    write_test_dng(path, np.full((*SHAPE, 3), (110, 220, 330)), options=options | {"planarconfig": "contig"}, **levels)
    raw = read_raw(path)
    assert raw.mosaic == pytest.approx(np.array([0.1, 0.2, 0.3])[tile_colors(raw.cell, SHAPE)])


def test_an_xtrans_dng_is_demosaiced_and_sampled_as_bayer(path):
    xtrans, shape = "GGRGGB/GGBGGR/BRGRBG/GGBGGR/GGRGGB/RBGBRG", (516, 516)
    raw = read_raw(write_test_dng(path, BLACK + 400 * NEUTRAL[tile_colors(xtrans, shape)], xtrans))
    expected = 400 / 959 * NEUTRAL[tile_colors(raw.cell, shape)]
    assert np.abs(raw.mosaic - expected)[8:-8, 8:-8].max() < 2e-3


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ({"BlackLevelDeltaV": make_rationals([1, 2])}, "BlackLevelDeltaV has 2 values"),
        ({"ActiveArea": ("I", 4, (0, 0, 65, 96))}, "ActiveArea"),
        ({"BlackLevel": ("H", 1, 2000)}, "BlackLevel 2000 is not below WhiteLevel 1023"),
        ({"DefaultCropOrigin": ("H", 2, (96, 0))}, "default crop"),
        ({"CFAPattern": ("B", 4, (3, 4, 5, 1))}, "only RGB sensors"),
    ],
)
def test_inconsistent_tags_are_named(path, tags, message):
    with pytest.raises(RgbwError, match=rf"a\.dng: .*{message}"):
        read_raw(write_test_dng(path, FLAT, **tags))


def test_a_truncated_file_is_named(path):
    path.write_bytes(write_test_dng(path, FLAT).read_bytes()[:-100])
    with pytest.raises(RgbwError, match=r"a\.dng: is truncated"):
        read_raw(path)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(0, 480), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_corrupt_header_gives_a_mosaic_or_an_error_with_the_file_name(tmp_path_factory, changes):
    path = write_test_dng(tmp_path_factory.getbasetemp() / "corrupt.dng", FLAT[:16, :16])
    content = bytearray(path.read_bytes())
    for offset, value in changes:
        content[offset] = value
    path.write_bytes(content)
    try:
        assert read_raw(File.of(path)).mosaic.ndim == 2
    except RgbwError as error:
        assert str(error).startswith(str(path))
