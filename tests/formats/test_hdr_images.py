"""OpenEXR, Radiance and float TIFF images as sources of linear light."""

import io
import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
from skimage import data

import rgbwfuse
from rgbwfuse import RgbwError
from rgbwfuse.formats.image import encode_image, read_scene_image
from rgbwfuse.formats.linear_light import MAX_LIGHT, MIDDLE_GRAY
from rgbwfuse.simulation.sources import find_sources
from tests.support import FAST_TRAINING_SETTINGS, as_options, run_cli, run_cli_expecting_error

COLORS = np.float32([[0.125] * 3, [0.5] * 3, [2, 2, 2], [0.5, 0.25, 0.125]])
LIGHT = np.tile(COLORS.repeat(8, 0), (16, 1, 1))  # four vertical stripes
GRAY_LIGHT = LIGHT[..., 1:2].repeat(3, 2)
ALPHA = np.tile(np.float32([[0.25], [1]]).repeat(8, 0), (1, 32))
BT2020_XY = (0.708, 0.292, 0.17, 0.797, 0.131, 0.046, 0.3127, 0.329)
# The matrices of ITU-R BT.2087, and of ACES with Bradford adaptation.
BT2020_LIGHT = LIGHT @ np.float32([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]).T
ACESCG_LIGHT = LIGHT @ np.float32([[0.6131, 0.3395, 0.0474], [0.0702, 0.9164, 0.0135], [0.0206, 0.1096, 0.8698]]).T


def encode_tiff(pixels, **options):
    stream = io.BytesIO()
    tifffile.imwrite(stream, pixels, photometric="minisblack" if pixels.ndim == 2 else "rgb", **options)
    return stream.getvalue()


def encode_exr(channels, chromaticities=None):
    """Return an uncompressed float32 file with any `channels`, whose names imagecodecs cannot set."""
    names, (height, width) = sorted(channels), LIGHT.shape[:2]
    window = struct.pack("<4i", 0, 0, width - 1, height - 1)
    attributes = {
        "channels\0chlist": b"".join(name.encode() + struct.pack("<x4i", 2, 0, 1, 1) for name in names) + b"\0",
        "compression\0compression": b"\0",
        "dataWindow\0box2i": window,
        "displayWindow\0box2i": window,
        "lineOrder\0lineOrder": b"\0",
    }
    if chromaticities:
        attributes["chromaticities\0chromaticities"] = struct.pack("<8f", *chromaticities)
    fields = (key.encode() + struct.pack("<xi", len(value)) + value for key, value in attributes.items())
    header = b"\x76\x2f\x31\x01\2\0\0\0" + b"".join(fields) + b"\0"
    pixels = np.stack([channels[name] for name in names], 1).astype("<f4")
    rows = [struct.pack("<2i", index, row.nbytes) + row.tobytes() for index, row in enumerate(pixels)]
    offsets = len(header) + 8 * height + len(rows[0]) * np.arange(height, dtype="<u8")
    return header + offsets.tobytes() + b"".join(rows)


def split_channels(light, prefix=""):
    return {prefix + name: light[..., index] for index, name in enumerate("RGB")}


def encode_radiance(light, old=b"", new=b""):
    return imagecodecs.rgbe_encode(np.ascontiguousarray(light)).replace(old, new, 1)


def make_bt2020_profile(**tone):
    red, green, blue, white = ([*BT2020_XY[index : index + 2], 1] for index in range(0, 8, 2))
    return imagecodecs.cms_profile("rgb", whitepoint=white, primaries=red + green + blue, **tone)


COLOR_FILES = {
    "float.tif": encode_tiff(LIGHT),
    "half.tif": encode_tiff(LIGHT.astype(np.float16)),
    "double.tif": encode_tiff(LIGHT.astype(float), byteorder=">"),
    "tiny.tif": encode_tiff(LIGHT * 1e-12),
    "nits.tif": encode_tiff(LIGHT * 1e6),
    "alpha.tif": encode_tiff(np.dstack([LIGHT, ALPHA]), extrasamples=["unassalpha"]),
    "premultiplied.tif": encode_tiff(np.dstack([LIGHT * ALPHA[..., None], ALPHA]), extrasamples=["assocalpha"]),
    "mirrored.tif": encode_tiff(LIGHT[:, ::-1], extratags=[(274, "H", 1, 2)]),
    "linear-profile.tif": encode_tiff(BT2020_LIGHT, iccprofile=make_bt2020_profile(gamma=1.0)),
    "table-profile.tif": encode_tiff(
        BT2020_LIGHT, iccprofile=make_bt2020_profile(transferfunction=np.linspace(0, 65535, 256).astype(np.uint16))
    ),
    "gamma-profile.tif": encode_tiff(BT2020_LIGHT ** (1 / 2.2), iccprofile=make_bt2020_profile(gamma=2.2)),
    "half.exr": imagecodecs.exr_encode(LIGHT.astype(np.float16), compression="piz"),
    "alpha.exr": imagecodecs.exr_encode(np.dstack([LIGHT, ALPHA])),
    "depth.exr": encode_exr(split_channels(LIGHT) | {"A": ALPHA, "Z": ALPHA * 99}),
    "passes.exr": encode_exr(split_channels(LIGHT) | split_channels(GRAY_LIGHT, "diffuse.")),
    "blender.exr": encode_exr(split_channels(LIGHT, "Layer.Combined.") | split_channels(GRAY_LIGHT, "Layer.AO.")),
    "bt2020.exr": encode_exr(split_channels(BT2020_LIGHT), BT2020_XY),
    "acescg.exr": imagecodecs.exr_encode(ACESCG_LIGHT, colorinteropid="lin_ap1_scene"),
    "plain.hdr": encode_radiance(LIGHT),
    "mirrored.hdr": encode_radiance(LIGHT[:, ::-1], b"+X", b"-X"),
    "columns.hdr": encode_radiance(LIGHT.swapaxes(0, 1)[::-1], b"-Y 32 +X 16", b"-X 32 -Y 16"),
    "zero-primaries.hdr": encode_radiance(LIGHT, b"FORMAT", b"PRIMARIES=0 0 0 0 0 0 0 0\nFORMAT"),
    "bt2020.hdr": encode_radiance(BT2020_LIGHT, b"FORMAT", b"PRIMARIES=" + b" %g" * 8 % BT2020_XY + b"\nFORMAT"),
}
GRAY_FILES = {
    "gray.tif": encode_tiff(LIGHT[..., 1]),
    "gray-profile.tif": encode_tiff(
        LIGHT[..., 1], iccprofile=imagecodecs.cms_profile("gray", gamma=1.0, whitepoint=[0.3457, 0.3585, 1])
    ),
    "gray.exr": imagecodecs.exr_encode(LIGHT[..., 1].copy()),
    "gray-alpha.exr": encode_exr({"Y": LIGHT[..., 1], "A": ALPHA}),
    "xyz.hdr": encode_radiance(GRAY_LIGHT, b"rgbe", b"xyze"),
}


@pytest.fixture
def write_file(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return write


@pytest.mark.parametrize("name", [*COLOR_FILES, *GRAY_FILES])
def test_each_encoding_gives_the_same_linear_light(name, write_file):
    expected = LIGHT if name in COLOR_FILES else GRAY_LIGHT
    actual = read_scene_image(write_file(name, (COLOR_FILES | GRAY_FILES)[name]))
    np.testing.assert_allclose(actual, expected * (MIDDLE_GRAY / expected.mean()), 0.02)


def test_invalid_and_extreme_samples_affect_only_their_own_pixels(write_file):
    light = LIGHT.copy()
    light[2:12:2, 3] = np.float32([np.nan, -np.inf, -0.01, np.inf, 1e30])[:, None]
    actual = read_scene_image(write_file("a.exr", imagecodecs.exr_encode(light)))
    background = actual[0, 0, 0]
    assert actual[2:12:2, 3, 0].tolist() == [background, background, 0, MAX_LIGHT, MAX_LIGHT]
    np.testing.assert_allclose(actual[0], LIGHT[0] * (MIDDLE_GRAY / LIGHT.mean()), 0.03)


def test_highlights_above_1_are_kept(write_file):
    light = np.full((16, 16, 3), 0.2, np.float32)
    light[3, 3] = 100
    actual = read_scene_image(write_file("a.tif", encode_tiff(light)))
    assert actual.max() == pytest.approx(500 * MIDDLE_GRAY)


def test_a_black_image_stays_black(write_file):
    assert not read_scene_image(write_file("a.hdr", encode_radiance(LIGHT * 0))).any()


INVALID_FILES = {
    "nan.exr": (imagecodecs.exr_encode(LIGHT * np.nan), "only NaN"),
    "chroma.exr": (encode_exr(dict.fromkeys(["Y", "RY", "BY"], ALPHA)), "has the channels BY, RY, Y"),
    "stereo.exr": (encode_exr(split_channels(LIGHT, "left.") | split_channels(LIGHT, "right.")), "save one layer"),
    "ids.exr": (imagecodecs.exr_encode(LIGHT.astype(np.uint32)), "holds uint32"),
    "truncated.exr": (COLOR_FILES["depth.exr"][:-99], "cannot be decoded"),
    "truncated.hdr": (COLOR_FILES["plain.hdr"][:-9], "cannot be decoded"),
    "huge.hdr": (encode_radiance(LIGHT, b"-Y 16 +X 32", b"-Y 20000 +X 20000"), "over the limit"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_an_invalid_file_is_rejected_with_its_cause(name, write_file, capfd):
    content, cause = INVALID_FILES[name]
    with pytest.raises(RgbwError, match=f"{name}: .*{cause}"):
        read_scene_image(write_file(name, content))
    assert not capfd.readouterr().err


@pytest.mark.parametrize("name", ["a.tif", "gray.tif", "a.exr", "a.hdr"])
def test_synth_keeps_a_ratio_of_4_above_1(name, write_file, tmp_path):
    light = np.tile(np.float32([1.5, 6]).repeat(64)[:, None], (128, 1, 3))
    encode = {"tif": encode_tiff, "exr": imagecodecs.exr_encode, "hdr": encode_radiance}[name[-3:]]
    source = write_file(name, encode(light[..., 0] if name == "gray.tif" else light))
    assert "Skipped" not in run_cli("synth", source, "--out", tmp_path / "out", "--gains", 24, stream="stderr")
    dataset = rgbwfuse.read_dataset(tmp_path / "out")
    dark, bright = (np.mean(half) - 64 for half in np.hsplit(dataset.truth(dataset.scenes[0]), 2))
    assert 3.35 < bright / dark < 4.1  # the simulator adds a flare of up to a tenth of the mean


def test_patches_and_training_take_a_directory_of_hdr_images(write_file, tmp_path):
    light = np.tile(np.float32([2000, 8000]).repeat(16)[:, None], (64, 2, 3))
    write_file("a.exr", imagecodecs.exr_encode(light.astype(np.float16)))
    patches = rgbwfuse.PatchDataset(tmp_path, rgbwfuse.Sampling(patch=32, zoom=(1, 1), prefer_detail=True), length=9)
    greens = [patches[index]["truth"][0, ::2, ::2] for index in range(len(patches))]
    assert 3.35 < np.median([green.quantile(0.75) / green.quantile(0.25) for green in greens]) < 4.1
    run_cli("train", "lite", "--data", tmp_path, "--out", tmp_path / "run", *as_options(FAST_TRAINING_SETTINGS))
    assert (tmp_path / "run/model.safetensors").is_file()


def test_a_float_mosaic_is_not_taken_for_a_gray_photograph(write_file, tmp_path):
    source = write_file("a.tif", encode_tiff(np.tile(np.float32([[0.5, 0.2], [0.3, 0.5]]), (32, 32))))
    assert "raw values are integers" in run_cli_expecting_error("synth", source, "--out", tmp_path / "out")


def test_an_hdr_image_and_its_display_copy_have_the_same_luminance(write_file, tmp_path):
    photo = data.coffee()[100:164, 200:264].copy()
    write_file("a.png", encode_image(photo))
    write_file("b.exr", imagecodecs.exr_encode(np.float32(photo / 255) ** 2.2 * 300))
    first, second = (source.read_luminance().ravel() for source in find_sources([tmp_path], None))
    assert np.corrcoef(first, second)[0, 1] > 0.999
