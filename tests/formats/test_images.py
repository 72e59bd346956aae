"""Image files as cameras, editors and scripts write them."""

import io
import json
import logging
import struct
import subprocess
import sys
import zipfile
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

import rgbwfuse
from rgbwfuse import RgbwError
from rgbwfuse.errors import ErrorCollector
from rgbwfuse.formats.image import PHOTO_SUFFIXES, is_single_channel, log_skipped_images, read_photo, read_plane
from rgbwfuse.progress import log
from rgbwfuse.simulation.sample_photos import locate_sample_photos
from rgbwfuse.storage.files import list_files
from tests.support import run_cli, run_cli_expecting_error

RGB = np.random.default_rng(0).integers(256, size=(32, 48, 3), dtype=np.uint8)
RGB16 = np.random.default_rng(1).integers(65536, size=(32, 48, 3), dtype=np.uint16)
GRAY, GRAY16 = RGB[..., :1].repeat(3, 2), RGB16[..., :1].repeat(3, 2)
ORANGE = np.full((32, 48, 3), (200, 90, 40), np.uint8)
SRGB_PRIMARIES = ([0.64, 0.33, 1], [0.3, 0.6, 1], [0.15, 0.06, 1])
P3_PRIMARIES = ([0.68, 0.32, 1], [0.265, 0.69, 1], [0.15, 0.06, 1])
ORANGE_OF_P3 = (216, 81, 13)  # by the matrix between the two spaces


@pytest.fixture
def log_capture(monkeypatch, caplog):
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    monkeypatch.setattr(log, "propagate", False)
    caplog.set_level(logging.INFO, log.name)
    return caplog


def make_icc_profile(red, green, blue):
    ramp = np.linspace(0, 1, 1024, dtype=np.float32)
    curve = np.where(ramp <= 0.04045, ramp / 12.92, ((ramp + 0.055) / 1.055) ** 2.4)
    return imagecodecs.cms_profile(
        "rgb", whitepoint=[0.3127, 0.329, 1], primaries=red + green + blue, transferfunction=curve
    )


BGR_PROFILE = make_icc_profile(*SRGB_PRIMARIES[::-1])


def make_png_chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def encode_png(pixels, profile=None):
    content = bytes(imagecodecs.png_encode(np.ascontiguousarray(pixels)))
    return (
        content[:33] + (make_png_chunk(b"iCCP", b"p\0\0" + zlib.compress(profile)) if profile else b"") + content[33:]
    )


def encode_tiff(pixels, **options):
    stream = io.BytesIO()
    tifffile.imwrite(stream, pixels, **options)
    return stream.getvalue()


def encode_with_pillow(image, kind, **options):
    stream = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(stream, kind, **options)
    return stream.getvalue()


def encode_heic(pixels, **options):
    stream, mode = io.BytesIO(), "RGB" if pixels.dtype == np.uint8 else "RGB;16"
    pytest.importorskip("pillow_heif").encode(
        mode, pixels.shape[1::-1], pixels.tobytes(), stream, quality=-1, **options
    )
    return stream.getvalue()


def encode_12_bit_tiff(raw_values):
    """Return a TIFF of packed bytes whose width and bit depth tags are overwritten afterwards."""
    first, second = raw_values[:, ::2], raw_values[:, 1::2]
    packed = np.stack([first >> 4, (first & 15) << 4 | second >> 8, second & 255], 2).astype(np.uint8)
    stream = io.BytesIO(encode_tiff(packed.reshape(len(raw_values), -1), metadata=None))
    with tifffile.TiffFile(stream) as file:
        file.pages[0].tags["ImageWidth"].overwrite(raw_values.shape[1])
        file.pages[0].tags["BitsPerSample"].overwrite(12)
    return stream.getvalue()


def add_alpha(pixels, alpha):
    return np.dstack([pixels, np.full(pixels.shape[:2], alpha, pixels.dtype)])


def scale_to_16_bits(raw_values, white):
    return np.rint(raw_values * (65535 / white)).astype(np.uint16)


@pytest.fixture
def write_image(tmp_path):
    def write_input(name, content):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return write_input


PALETTE = np.random.default_rng(2).integers(65536, size=(3, 256), dtype=np.uint16)
LOSSLESS_CASES = {
    "planar.tif": (encode_tiff(RGB16.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"), RGB16),
    "big-endian.tif": (encode_tiff(RGB16, byteorder=">", bigtiff=True), RGB16),
    "alpha.tif": (encode_tiff(add_alpha(RGB, 128), extrasamples=["unassalpha"]), RGB),
    "premultiplied.tif": (encode_tiff(add_alpha(ORANGE // 5, 51), extrasamples=["assocalpha"]), ORANGE),
    "white-is-zero.tif": (encode_tiff(65535 - RGB16[..., 0], photometric="miniswhite"), GRAY16),
    "bilevel.tif": (encode_tiff(RGB[..., 0] > 99, photometric="minisblack"), (GRAY > 99).astype(np.uint8) * 255),
    "float.tif": (encode_tiff(RGB16 / np.float32(65535), photometric="rgb"), RGB16),
    "grey-alpha.tif": (encode_tiff(add_alpha(RGB16[..., 0], 9), photometric="minisblack", extrasamples=[2]), GRAY16),
    "tiles.tif": (encode_tiff(RGB, tile=(80, 80)), RGB),
    "zstd.tif": (encode_tiff(RGB16, compression="zstd", predictor=True), RGB16),
    "twelve.tif": (encode_12_bit_tiff(RGB16[..., 0] >> 4), scale_to_16_bits(GRAY16 >> 4, 4095)),
    "palette.tif": (encode_tiff(RGB[..., 0], photometric="palette", colormap=PALETTE), PALETTE.T[RGB[..., 0]]),
    "cmyk.tif": (encode_tiff(add_alpha(255 - RGB, 0), photometric="separated"), RGB),
    "alpha.png": (encode_png(add_alpha(RGB, 255)), RGB),
    "gray.png": (encode_png(RGB[..., 0]), GRAY),
    "deep.png": (encode_png(RGB16), RGB16),
    "grey-alpha.png": (encode_png(add_alpha(RGB16[..., 0], 9)), GRAY16),
    "palette.png": (
        encode_with_pillow(Image.fromarray(RGB[..., 0]).convert("P"), "png", transparency=bytes(range(256))),
        GRAY,
    ),
    "tagged-srgb.png": (encode_png(RGB16, make_icc_profile(*SRGB_PRIMARIES)), RGB16),
    "broken-exif.png": (encode_with_pillow(RGB, "png", exif=b"Exif\0\0junk"), RGB),
    "misnamed.jpg": (encode_png(RGB), RGB),
    "a.bmp": (encode_with_pillow(RGB, "bmp"), RGB),
    "a.webp": (encode_with_pillow(RGB, "webp", lossless=True), RGB),
    "a.ppm": (encode_with_pillow(RGB, "ppm"), RGB),
    "ten.ppm": (b"P6 48 32 1023\n" + (RGB16 >> 6).astype(">u2").tobytes(), scale_to_16_bits(RGB16 >> 6, 1023)),
}
ORANGE_ENCODERS = {
    "a.jfif": lambda: encode_with_pillow(ORANGE, "jpeg"),
    "progressive.jpg": lambda: encode_with_pillow(ORANGE, "jpeg", progressive=True) + b"a motion photo's video",
    "twelve.jpg": lambda: imagecodecs.jpeg8_encode(ORANGE.astype(np.uint16) * 16 + 8, 98, bitspersample=12),
    "long-icc.jpg": lambda: encode_with_pillow(ORANGE[..., ::-1], "jpeg", icc_profile=BGR_PROFILE + bytes(70000)),
    "cmyk.jpg": lambda: encode_with_pillow(Image.fromarray(ORANGE).convert("CMYK"), "jpeg"),
    "jpeg.tif": lambda: encode_tiff(ORANGE, compression="jpeg"),
    "a.heic": lambda: encode_heic(ORANGE),
    "ten.heic": lambda: encode_heic(ORANGE.astype(np.uint16) * 257),
    "icc.png": lambda: encode_png(ORANGE[..., ::-1], BGR_PROFILE),
    "deep-icc.png": lambda: encode_png(ORANGE[..., ::-1].astype(np.uint16) * 257, BGR_PROFILE),
    "icc.jpg": lambda: encode_with_pillow(ORANGE[..., ::-1], "jpeg", icc_profile=BGR_PROFILE),
    "icc.webp": lambda: encode_with_pillow(ORANGE[..., ::-1], "webp", lossless=True, icc_profile=BGR_PROFILE),
    "icc.tif": lambda: encode_with_pillow(ORANGE[..., ::-1], "tiff", icc_profile=BGR_PROFILE),
    "icc.heic": lambda: encode_heic(ORANGE[..., ::-1], icc_profile=BGR_PROFILE),
}


def assert_color(image, color, tolerance=2):
    assert np.abs(image * (255 / np.iinfo(image.dtype).max) - color).max() <= tolerance


@pytest.mark.parametrize("name", LOSSLESS_CASES)
def test_lossless_images_are_read_exactly(write_image, name):
    content, expected = LOSSLESS_CASES[name]
    actual = read_photo(path := write_image(name, content))
    assert path.suffix in PHOTO_SUFFIXES and actual.dtype == expected.dtype and actual.shape == expected.shape
    assert np.abs(actual.astype(int) - expected).max() <= name.startswith(("ten", "twelve"))


@pytest.mark.parametrize("name", ORANGE_ENCODERS)
def test_lossy_images_and_icc_profiles_give_the_srgb_color(write_image, name):
    path = write_image(name, ORANGE_ENCODERS[name]())
    assert path.suffix in PHOTO_SUFFIXES
    assert_color(read_photo(path), ORANGE)


def test_display_p3_by_profile_or_by_code_points(write_image):
    assert_color(read_photo(write_image("a.png", encode_png(ORANGE, make_icc_profile(*P3_PRIMARIES)))), ORANGE_OF_P3, 1)
    nclx = {"save_nclx_profile": True, "color_primaries": 12, "matrix_coefficients": 0, "chroma": 444}
    assert_color(
        read_photo(write_image("a.heic", encode_heic(ORANGE, transfer_characteristics=13, **nclx))), ORANGE_OF_P3, 1
    )
    with pytest.raises(RgbwError, match=r"b\.heic: is an HDR image"):
        read_photo(write_image("b.heic", encode_heic(ORANGE, transfer_characteristics=16, **nclx)))


def test_a_gray_profile_is_applied_and_a_damaged_one_is_logged(write_image, log_capture):
    linear = imagecodecs.cms_profile("gray", gamma=1.0, whitepoint=[0.3457, 0.3585, 1])
    assert_color(read_photo(write_image("a.png", encode_png(np.full((8, 8), 55, np.uint8), linear))), 128, 1)
    assert (read_photo(write_image("b.png", encode_png(RGB, BGR_PROFILE[:150]))) == RGB).all()
    assert len(log_capture.messages) == 1 and "b.png: its color profile is damaged" in log_capture.text


def test_heic_names_its_extra(write_image, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(RgbwError, match=r"a\.heic: .*heic extra"):
        read_photo(write_image("a.heic", b"\0\0\0\x18ftypheic" + bytes(40)))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_applies_to_photos_but_not_to_planes(write_image, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    as_png = write_image("a.png", encode_with_pillow(RGB[..., 0], "png", exif=exif))
    as_tiff = write_image("a.tif", encode_tiff(RGB[..., 0], extratags=[(274, "H", 1, orientation)]))
    as_jpeg = write_image("a.jpg", encode_with_pillow(RGB[..., 0], "jpeg", exif=exif, quality=100))
    with Image.open(as_png) as image:
        upright = np.array(ImageOps.exif_transpose(image))
    assert_color(read_photo(as_jpeg)[..., 0], upright)
    for path in (as_png, as_tiff):
        assert np.array_equal(read_photo(path)[..., 0], upright) and np.array_equal(read_plane(path), RGB[..., 0])


@pytest.mark.parametrize("name", ["zstd.tif", "planar.tif", "deep.png", "a.bmp", "a.webp", "a.ppm"])
@pytest.mark.parametrize("byte_count", [5, 20, 1500])
def test_a_truncated_image_is_rejected(write_image, name, byte_count):
    with pytest.raises(RgbwError, match=f"{name}: "):
        read_photo(write_image(name, LOSSLESS_CASES[name][0][:byte_count]))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}], ids=str)
def test_a_jpeg_truncated_at_any_byte_is_rejected(write_image, options):
    exif = b"Exif\0\0" + encode_with_pillow(RGB[:8, :8], "jpeg")  # a thumbnail has its own end-of-image marker
    content = encode_with_pillow(RGB[:16, :24], "jpeg", exif=exif, **options)
    for byte_count in range(len(content)):
        with pytest.raises(RgbwError, match=r"a\.jpg: "):
            read_photo(write_image("a.jpg", content[:byte_count]))


def test_an_oversized_jpeg_is_rejected_before_decoding(write_image):
    content = encode_with_pillow(RGB, "jpeg").replace(struct.pack(">BHH", 8, 32, 48), b"\x08\xea\x60\xea\x60", 1)
    with pytest.raises(RgbwError, match="60000x60000 is over the limit"):
        read_photo(write_image("a.jpg", content))


def test_a_wrong_suffix_is_named_for_formats_that_require_theirs(write_image):
    with pytest.raises(RgbwError, match=r"a\.jpg: .*wrong suffix"):
        read_photo(write_image("a.jpg", encode_with_pillow(RGB, "ppm")))


def test_a_profile_with_srgb_primaries_and_another_tone_curve_is_applied(write_image):
    primaries = [value for primary in SRGB_PRIMARIES for value in primary]
    linear = imagecodecs.cms_profile("rgb", whitepoint=[0.3127, 0.329, 1], primaries=primaries, gamma=1.0)
    assert_color(read_photo(write_image("a.png", encode_png(np.full_like(RGB, 55), linear))), 128, 1)


def test_a_profile_without_its_tags_is_ignored(write_image):
    assert np.array_equal(read_photo(write_image("a.png", encode_png(RGB, BGR_PROFILE[:350]))), RGB)


@pytest.mark.parametrize("kind", ["png", "jpeg"])
def test_a_truncated_8_bit_image_is_rejected(write_image, kind):
    with pytest.raises(RgbwError, match=f"cut.{kind}: "):
        read_photo(write_image(f"cut.{kind}", encode_with_pillow(RGB, kind)[:1000]))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (encode_tiff(RGB.astype(np.float32), photometric="rgb"), "floats from 0 to 255"),
        (encode_tiff(np.full((8, 8), np.nan, np.float32)), "floats from nan"),
        (encode_tiff(np.zeros((8, 8), np.int32)), "int32"),
        (encode_tiff(RGB, photometric="cielab"), "CIELAB"),
    ],
    ids=["units", "nan", "signed", "lab"],
)
def test_unsupported_sample_types_are_rejected(write_image, content, cause):
    with pytest.raises(RgbwError, match=rf"a\.tif: holds {cause}"):
        read_photo(write_image("a.tif", content))


@pytest.mark.parametrize("read", [read_photo, read_plane])
def test_the_size_limit_comes_before_decoding(write_image, read):
    small = encode_png(RGB[..., 0])
    huge = small[:8] + make_png_chunk(b"IHDR", struct.pack(">II", 60000, 60000) + small[24:29]) + small[33:]
    for path in (write_image("a.png", huge), write_image("a.pgm", b"P5 60000 60000 255\n" + bytes(9))):
        assert is_single_channel(path)
        with pytest.raises(RgbwError, match="60000x60000 is over the limit"):
            read(path)


def test_fewer_bits_in_sixteen_need_their_depth(write_image, log_capture):
    clean = (RGB16 >> 7) + 256
    noisy = clean + np.where(RGB % 2, 20, -20)
    paths = write_image("noisy.png", encode_png(noisy.astype(np.uint16))), write_image("clean.png", encode_png(clean))
    assert (
        run_cli_expecting_error("compare", *paths, "--lpips", "none").count(
            "noisy.png: its 16-bit samples reach only 787"
        )
        == 1
    )
    scores = json.loads(run_cli("compare", *paths, "--depth", 10, "--lpips", "none", "--json"))
    assert scores["PSNR"] == pytest.approx(20 * np.log10(1023 / 20), abs=0.002)
    assert np.array_equal(read_photo(paths[1], 16), clean)
    for depth, cause in ((9, "more than `depth=9`"), (0, "from 8 to 16"), (None, "give `depth`")):
        with pytest.raises(RgbwError, match=cause):
            read_photo(paths[1], depth)


def test_dark_images_are_read_and_an_ambiguous_depth_is_logged(write_image, log_capture):
    for dark in (np.zeros_like(RGB16), (RGB >> 5).astype(np.uint16) * 257):
        assert np.array_equal(read_photo(write_image("dark.png", encode_png(dark))), dark) and not log_capture.messages
    assert (
        np.array_equal(read_photo(write_image("night.png", encode_png(RGB16 >> 2))), RGB16 >> 2)
        and "`depth`" in log_capture.text
    )


def test_compare_names_a_pair_whose_profiles_differ(write_image, tmp_path, log_capture):
    profiles = {
        "lost": (None, BGR_PROFILE),
        "kept": (BGR_PROFILE, BGR_PROFILE),
        "srgb": (None, make_icc_profile(*SRGB_PRIMARIES)),
    }
    for name, pair in profiles.items():
        for directory, profile in zip("ab", pair, strict=True):
            write_image(f"{directory}/{name}.png", encode_png(RGB, profile))
    write_image("a/extra.avif", b"")
    rgbwfuse.compare(tmp_path / "a", tmp_path / "b", scorer=rgbwfuse.Scorer("none"))
    (warning,) = [message for message in log_capture.messages if "profile" in message]
    assert warning.count("lost.png") == 2 and "extra.avif" in log_capture.text


def test_skipped_images_are_logged_once(write_image, tmp_path, log_capture):
    for name in ("a.png", "notes.txt", "b.dng"):
        write_image(name, b"")
    log_skipped_images(list_files(tmp_path, ErrorCollector()))
    assert not log_capture.messages
    for index in range(7):
        write_image(f"{index}.JXL", b"")
    log_skipped_images(list_files(tmp_path, ErrorCollector()))
    assert len(log_capture.messages) == 1 and "4.JXL and 2 more" in log_capture.text


def test_planes_in_a_zip_keep_their_raw_values(tmp_path):
    raw_values = RGB16[..., 0] >> 6
    members = {
        "a.png": encode_png(raw_values, BGR_PROFILE),
        "b.tif": encode_tiff(raw_values, photometric="miniswhite", byteorder=">"),
        "c.tif": encode_12_bit_tiff(raw_values),
        "d.pgm": b"P5\n# a comment\n48 32\n1023\n" + raw_values.astype(">u2").tobytes(),
    }
    with zipfile.ZipFile(tmp_path / "dumps.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    for file in list_files(tmp_path / "dumps.zip", ErrorCollector()):
        assert (
            is_single_channel(file) and read_plane(file).dtype == np.uint16 and (read_plane(file) == raw_values).all()
        )


@pytest.mark.parametrize("name", ["planar.tif", "palette.tif", "palette.png", "deep.png", "grey-alpha.png", "a.ppm"])
def test_read_plane_rejects_color(write_image, name):
    path = write_image(name, LOSSLESS_CASES[name][0])
    assert not is_single_channel(path)
    with pytest.raises(RgbwError, match=f"{name}: (is a color image|has an alpha channel)"):
        read_plane(path)


def test_read_plane_rejects_multiple_frames_and_floats(write_image):
    with pytest.raises(RgbwError, match="holds 5 frames"):
        read_plane(write_image("a.tif", encode_tiff(np.zeros((5, 8, 8), np.uint16))))
    with pytest.raises(RgbwError, match="holds float32"):
        read_plane(write_image("b.tif", encode_tiff(np.zeros((8, 8), np.float32))))


GLOBAL_STATE_SCRIPT = """
import sys, warnings
from PIL import Image
from rgbwfuse.formats.image import read_photo

Image.MAX_IMAGE_PIXELS = 100
warnings.simplefilter("error")
before = list(warnings.filters)
for path in sys.argv[1:]:
    read_photo(path)
assert Image.MAX_IMAGE_PIXELS == 100 and warnings.filters == before and "HEIF" not in Image.OPEN
"""


def test_reading_prints_nothing_and_changes_no_global_state(write_image):
    paths = write_image("a.heic", encode_heic(ORANGE)), write_image("a.png", encode_png(RGB16, BGR_PROFILE[:150]))
    paths += tuple(locate_sample_photos("chelsea.png", "page.png", "rocket.jpg"))
    process = subprocess.run([sys.executable, "-c", GLOBAL_STATE_SCRIPT, *paths], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")


def test_the_awkward_images(shared):
    directory, scorer = shared / "awkward", rgbwfuse.Scorer("none")
    colors = {"alpha.tif": (200, 100, 50), "white-is-zero.tif": 200, "icc.png": (200, 90, 40)}
    for name, color in colors.items():
        assert_color(read_photo(directory / name), color, 0.01)
    tiles = read_photo(directory / "tiles-of-80.tif")
    assert_color(read_photo(directory / "float.tif"), tiles, 0.01)
    assert (read_photo(directory / "grey-alpha-16.tif")[..., 0] == tiles[..., 0]).all()
    assert rgbwfuse.compare(directory / "planar-16.tif", directory / "planar-16.png", scorer=scorer).mean["PSNR"] == 80
    pair = directory / "ten-bit-noisy.png", directory / "ten-bit-clean.png"
    assert round(rgbwfuse.compare(*pair, scorer=scorer, depth=10).mean["PSNR"], 1) == 34.2
    with pytest.raises(RgbwError, match="`depth`"):
        rgbwfuse.compare(*pair, scorer=scorer)
