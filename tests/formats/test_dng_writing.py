"""The DNGs that rgbwfuse writes: required tags, and what a DNG from a DNG keeps and drops."""

import shutil
import struct
import subprocess

import numpy as np
import pytest
import rawpy
import tifffile
from PIL import Image

import rgbwfuse
from rgbwfuse.formats.dng_file import decode_dng, encode_dng_image
from rgbwfuse.formats.tiff import EXIF_IFD, EXTRA_PROFILES, GPS_IFD, Directory
from tests.formats.dng_builder import (
    BLACK,
    QUAD,
    add_noise,
    make_extra_tags,
    make_gain_map,
    make_opcode,
    make_opcode_list,
    make_rationals,
    make_scene,
    read_tags,
    tile_colors,
    write_test_dng,
)
from tests.support import PROFILE, make_sensor, run_cli

SHAPE = (128, 160)
NOISY = add_noise(make_scene(SHAPE))
REQUIRED_TAGS = {
    *("NewSubfileType", "ImageWidth", "ImageLength", "BitsPerSample", "Compression", "PhotometricInterpretation"),
    *("Orientation", "SamplesPerPixel", "StripOffsets", "StripByteCounts", "RowsPerStrip", "CFARepeatPatternDim"),
    *("CFAPattern", "DNGVersion", "UniqueCameraModel", "ColorMatrix1"),
}
CAMERA_TAGS = {
    "Make": ("s", 0, "Maker"),
    "ExposureTime": ("2I", 1, (297140608, 4294967295)),
    "ISOSpeedRatings": ("H", 1, 1143),
    "BlackLevelRepeatDim": ("H", 2, (2, 2)),
    "BlackLevel": make_rationals([63.9, 64, 64.2, 66], "2I"),
    "ForwardMatrix1": make_rationals([0.7, 0.1, 0.2, 0.3, 0.7, 0, 0, -0.5, 1.3]),
    "NoiseProfile": ("d", 2, (2e-3, 3e-5)),
    "DefaultCropOrigin": ("H", 2, (8, 8)),
    "OpcodeList2": make_opcode_list(make_gain_map([[1, 2]], SHAPE)),
    "OpcodeList3": make_opcode_list(make_opcode(99, b"unknown!")),
    "65000": ("B", 5, b"other"),
}


def write_output(kind, directory):
    """Return the path of a DNG from one of the ways to write one."""
    path, minimal_tags = directory / "out/a.dng", {"UniqueCameraModel": None, "ColorMatrix1": None}
    if kind == "write_dng":
        rgbwfuse.write_dng(path, NOISY.astype(np.uint16), PROFILE, make_sensor("RGGB"))
    elif kind == "view":
        rgbwfuse.view(write_test_dng(directory / "a.dng", NOISY, **minimal_tags), path.parent, format="dng")
    elif kind == "quad":
        source = write_test_dng(directory / "a.dng", add_noise(make_scene(SHAPE, QUAD)), QUAD)
        rgbwfuse.fuse_files(source, path, "classical")
    else:
        options = {"compression": 52546, "compressionargs": {"lossless": True}}
        rgbwfuse.fuse_files(write_test_dng(directory / "a.dng", NOISY, options=options), path, "classical")
    return path


@pytest.mark.parametrize("kind", ["write_dng", "view", "quad", "JPEG XL"])
def test_every_output_has_the_required_tags_and_opens_in_libraw(tmp_path, kind):
    path = write_output(kind, tmp_path)
    with tifffile.TiffFile(path) as tiff, rawpy.imread(str(path)) as raw:
        tags = tiff.pages.first.tags
        assert {tag.name for tag in tags} >= REQUIRED_TAGS
        assert tags["NewSubfileType"].value == 0
        assert [tag.code for tag in tags] == sorted(tag.code for tag in tags)
        assert np.array_equal(raw.raw_image_visible, tiff.asarray())
        assert raw.raw_pattern.tolist() == [[0, 1], [3, 2]]


@pytest.mark.skipif(not shutil.which("rawtherapee-cli"), reason="RawTherapee is not installed")
def test_rawtherapee_renders_a_gray_scene_as_gray(tmp_path):
    source = write_test_dng(tmp_path / "a.dng", add_noise(make_scene((512, 512))))
    rgbwfuse.fuse_files(source, tmp_path / "b.dng", "classical")
    subprocess.run(
        ["rawtherapee-cli", "-q", "-o", tmp_path / "b.jpg", "-c", tmp_path / "b.dng"], check=True, timeout=60
    )
    channel_means = np.asarray(Image.open(tmp_path / "b.jpg")).mean((0, 1))
    assert np.ptp(channel_means) < 0.05 * channel_means.mean()


def test_a_fractional_black_level_is_written(tmp_path):
    rgbwfuse.write_dng(tmp_path / "a.dng", np.full(SHAPE, 100), PROFILE, make_sensor(black=14.5))
    assert read_tags(tmp_path / "a.dng")["BlackLevel"] == (29, 2)


@pytest.mark.parametrize("byte_order", "<>")
def test_view_keeps_the_pixels_and_every_tag(tmp_path, byte_order):
    source = write_test_dng(tmp_path / "a.dng", NOISY, options={"byteorder": byte_order}, **CAMERA_TAGS)
    run_cli("view", source, "--format", "dng", "--out", tmp_path / "out")
    assert (NOISY < BLACK).any()
    assert np.array_equal(tifffile.imread(tmp_path / "out/a.dng"), NOISY)
    assert read_tags(tmp_path / "out/a.dng") == read_tags(source) | {"NewSubfileType": 0}


def test_fuse_keeps_every_tag_and_marks_the_noise_as_reduced(tmp_path):
    source = write_test_dng(tmp_path / "a.dng", NOISY, **CAMERA_TAGS)
    rgbwfuse.fuse_files(source, tmp_path / "b.dng", "classical")
    assert read_tags(tmp_path / "b.dng") == read_tags(source) | {"NewSubfileType": 0, "NoiseReductionApplied": (1, 1)}
    assert rgbwfuse.read_frame(source).noise.shot == pytest.approx(2e-3 * (1023 - 66))
    assert rgbwfuse.read_frame(tmp_path / "b.dng").noise is None


def test_previews_and_digests_are_dropped_and_masks_are_kept(tmp_path):
    raw_tag_names = ("CFARepeatPatternDim", "CFAPattern", "BlackLevel", "WhiteLevel")
    tags = make_extra_tags(NewRawImageDigest=("B", 16, bytes(16)), PreviewColorSpace=("I", 1, 2))
    raw_tags = [tag for tag in tags if tifffile.TIFF.TAGS[tag[0]] in raw_tag_names]
    preview, depth_map = np.full((32, 40, 3), 0xAB, np.uint8), np.arange(1280, dtype=np.uint16).reshape(32, 40)
    with tifffile.TiffWriter(tmp_path / "a.dng") as tiff:
        tiff.write(preview, subfiletype=1, subifds=3, extratags=[tag for tag in tags if tag not in raw_tags])
        tiff.write(NOISY.astype(np.uint16), photometric="cfa", extratags=raw_tags, metadata=None)
        tiff.write(preview, subfiletype=1, metadata=None)
        tiff.write(depth_map, subfiletype=8, compression="zlib", metadata=None)
    rgbwfuse.fuse_files(tmp_path / "a.dng", tmp_path / "b.dng", "classical")
    assert b"\xab" * 16 not in (tmp_path / "b.dng").read_bytes()
    assert not read_tags(tmp_path / "b.dng").keys() & {"NewRawImageDigest", "PreviewColorSpace"}
    assert read_tags(tmp_path / "b.dng")["UniqueCameraModel"] == "Test"
    with tifffile.TiffFile(tmp_path / "b.dng") as tiff:
        assert [page.shape for page in tiff.pages] == [SHAPE]
        assert [page.asarray().tolist() for page in tiff.pages.first.pages] == [depth_map.tolist()]


@pytest.mark.parametrize("byte_order", "<>")
def test_exif_gps_and_extra_profiles_are_kept(tmp_path, byte_order):
    source = write_test_dng(tmp_path / "a.dng", NOISY, options={"byteorder": byte_order})
    image, exif, gps, profile = decode_dng(source.read_bytes()), Directory(), Directory(), Directory()
    exif.set_tag("FNumber", tifffile.DATATYPE.RATIONAL, 1.8)
    gps.set_tag(6, tifffile.DATATYPE.RATIONAL, 408)
    profile.set_tag("ProfileName", tifffile.DATATYPE.ASCII, "Portrait")
    image.tags.children |= {EXIF_IFD: [exif], GPS_IFD: [gps], EXTRA_PROFILES: [profile]}
    source.write_bytes(encode_dng_image(image))
    rgbwfuse.fuse_files(source, tmp_path / "b.dng", "classical")
    tags = read_tags(tmp_path / "b.dng")
    assert (tags["ExifTag"], tags["GPSTag"]) == ({"FNumber": (9, 5)}, {"GPSAltitude": (408, 1)})
    profile_stream = (tmp_path / "b.dng").read_bytes()[int(np.ravel(tags["ExtraCameraProfiles"])[0]) :]
    assert struct.unpack_from(f"{byte_order}H", profile_stream, 2) == (0x4352,)
    assert profile_stream[8:16] == b"Portrait"


def test_gain_maps_follow_their_color_through_a_remosaic(tmp_path):
    color_gains = np.array([2, 1, 3])
    site_gains = color_gains[tile_colors(QUAD, (4, 4))]
    gain_maps = [make_gain_map([[gain]], SHAPE, site, pitch=4) for site, gain in np.ndenumerate(site_gains)]
    stored = BLACK + 240 / color_gains[tile_colors(QUAD, SHAPE)]
    source = write_test_dng(tmp_path / "a.dng", stored, QUAD, OpcodeList2=make_opcode_list(*gain_maps))
    rgbwfuse.fuse_files(source, tmp_path / "b.dng", "classical")
    assert np.abs(rgbwfuse.read_raw(tmp_path / "b.dng").mosaic * 959 - 240).max() <= 3


def test_other_raw_formats_keep_their_pixels_and_colors_as_dng(shared, tmp_path):
    source = shared / "raw/Canon_PowerShot_G2_CRW_0304.CRW"
    (path,) = rgbwfuse.view(source, tmp_path, format="dng")
    with rawpy.imread(str(source)) as expected, rawpy.imread(str(path)) as actual:
        assert np.array_equal(actual.raw_image_visible, expected.raw_image_visible)
        assert actual.black_level_per_channel == expected.black_level_per_channel
        assert actual.other.iso_speed == expected.other.iso_speed
    assert rgbwfuse.read_raw(path).profile.ccm == pytest.approx(rgbwfuse.read_raw(source).profile.ccm, abs=1e-4)
