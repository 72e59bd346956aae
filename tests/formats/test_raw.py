import json
import struct

import cv2
import numpy as np
import pytest
import rawpy
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import rgbwfuse
from rgbwfuse import BayerPattern, RgbwError, read_bin, read_noise, read_profile, write_bin
from rgbwfuse.datasets.naming import match_scenes, parse_name
from rgbwfuse.formats.imginfo import encode_profile
from rgbwfuse.formats.libraw import get_cfa_layout
from rgbwfuse.formats.noise_json import encode_noise
from rgbwfuse.storage.files import File
from tests.support import LEVELS, PROFILE, make_sensor

XML = encode_profile(PROFILE).decode()


@pytest.fixture(scope="module")
def scratch_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("formats")


def write_input(directory, name, content):
    (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return directory / name


def test_write_bin_rounds_and_clips(tmp_path):
    write_bin(tmp_path / "a.bin", np.array([[-3.0, -0.6], [64.5, 2000]]))
    assert read_bin(tmp_path / "a.bin").tolist() == [[0, 0], [64, 1023]]


def test_write_bin_rejects_nan_and_keeps_the_existing_file(tmp_path):
    write_bin(tmp_path / "a.bin", np.full((2, 2), 1023))
    with pytest.raises(RgbwError, match=r"a\.bin.*NaN"):
        write_bin(tmp_path / "a.bin", np.full((2, 2), np.nan))
    assert read_bin(tmp_path / "a.bin").max() == 1023


def test_a_full_frame_does_not_overflow_the_size_check(tmp_path):
    path = write_input(tmp_path, "a.bin", struct.pack("<HH", 1800, 1200) + bytes(2 * 1800 * 1200))
    assert read_bin(path).shape == (1200, 1800)


@given(arrays(np.uint16, st.tuples(*[st.integers(1, 6).map(lambda half: 2 * half)] * 2)))
def test_frames_survive_a_round_trip(scratch_directory, frame):
    write_bin(scratch_directory / "round.bin", frame, make_sensor(black=0, white=65535))
    assert (read_bin(scratch_directory / "round.bin", make_sensor(black=0, white=65535)) == frame).all()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\4", "too short"),
        (struct.pack("<HH", 4, 4) + bytes(30), "truncated"),
        (np.full(64, 100, "<u2").tobytes(), "no header"),
        (struct.pack("<HH", 3, 2) + bytes(12), "even"),
        (struct.pack("<6H", 2, 2, 0, 0, 0, 1024), "1024, over the white level"),
        (struct.pack("<HH", 65535, 65535) + bytes(8), "65535x65535"),
    ],
)
def test_an_invalid_frame_error_names_the_file_and_cause(tmp_path, content, cause):
    with pytest.raises(RgbwError, match=rf"bad\.bin: .*{cause}"):
        read_bin(write_input(tmp_path, "bad.bin", content))


@given(st.integers(0, 4), st.integers(0, 4), st.binary(max_size=34))
def test_any_bytes_give_a_frame_or_an_error(scratch_directory, width, height, pixels):
    path = write_input(scratch_directory, "fuzz.bin", struct.pack("<HH", width, height) + pixels)
    try:
        assert read_bin(path).tobytes() == pixels
    except RgbwError as error:
        assert str(path) in str(error)


@pytest.mark.parametrize(
    "content",
    [
        XML.encode("utf-8-sig"),
        XML.encode("utf-16"),
        ('<?xml version="1.0" encoding="UTF-16"?>' + XML).encode("utf-16"),
        '\r\n<?xml version="1.0"?>\r\n' + XML.replace("><", ">\r\n\t<").replace("1.451", " 1.451\r\n"),
        XML.upper(),
        XML.replace("<r_gain>1.451</r_gain>", "<!-- note --><iso>50</iso>").replace(
            "</imgInfo>", "<r_gain>1451e-3</r_gain></imgInfo>"
        ),
    ],
)
def test_xml_encodings_and_formatting_are_accepted(tmp_path, content):
    assert read_profile(write_input(tmp_path, "a.xml", content)) == PROFILE


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (XML.replace("<ccm_11>1.516</ccm_11>", ""), "<ccm_11> is missing"),
        (XML.replace("<b_gain>", "<b_gain>2</b_gain><b_gain>"), "<b_gain> is repeated"),
        (XML.replace("1.451", "nan"), "<r_gain> holds 'nan'"),
        (XML.replace("1.451", "1,451"), "<r_gain> holds '1,451'"),
        (XML.replace("1.451", "-1"), "r_gain is -1"),
        (XML[:-12], "not valid XML"),
        ('<!DOCTYPE a [<!ENTITY b "c">]>' + XML, "DOCTYPE"),
        (XML + " " * 2**20, "over the limit"),
    ],
    ids=range(8),
)
def test_bad_xml_names_the_element(tmp_path, content, cause):
    with pytest.raises(RgbwError, match=rf"a\.xml: .*{cause}"):
        read_profile(write_input(tmp_path, "a.xml", content))


def parse_path(path):
    return parse_name(File(path, tuple(path.split("/")), 0))


@given(
    st.integers(0, 999),
    st.integers(0, 60),
    st.sampled_from(["db", "dB", "DB"]),
    st.sampled_from(["DbinB", "dbinc", "DBinC"]),
)
def test_scene_gain_and_plane_are_read_in_any_case(number, gain, unit, plane):
    scene = f"rgbw_{number:03d}_halfres"
    for path in (f"9db/{scene}_{gain}{unit}_{plane}.bin", f"input/x_{gain}{unit}/{scene}_{plane}.bin"):
        name = parse_path(path)
        assert (name.scene, name.gain, name.role) == (scene, gain, "input")
        assert name.plane == ("bayer" if plane[-1] == "B" else "white")


@given(st.text(st.characters(exclude_characters="/"), min_size=1, max_size=30))
def test_any_name_matches_itself(text):
    name = parse_path(text + ".bin")
    assert match_scenes([name.scene], [name.scene, name.scene + "x"])[name.scene] == name.scene


def test_numbers_pair_scenes_only_where_they_are_unambiguous():
    assert match_scenes(["RGBW_7_half", "rgbw_9"], ["rgbw_007_halfres", "rgbw_008_halfres"]) == {
        "RGBW_7_half": "rgbw_007_halfres"
    }
    assert match_scenes(["x_1"], ["a_1", "b_1"]) == {}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_noise_profile_encodings_are_accepted(tmp_path, encoding):
    profile = read_noise("mipi-binned")
    text = encode_noise(profile).replace("\n", "\r\n").replace('"24"', '"24 dB"')
    assert read_noise(write_input(tmp_path, "n.json", text.encode(encoding))) == profile


def test_a_version_1_noise_profile_opens(tmp_path):
    stored = {
        "format": 1,
        "measured_on": "single",
        "black": 256,
        "white": 4092,
        "gains": {"24": {"shot": 8, "read": 160}},
    }
    assert read_noise(write_input(tmp_path, "n.json", json.dumps(stored))).at(24).in_codes_of(
        LEVELS
    ) == rgbwfuse.NoiseModel(1, 5)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"24": {"shot": 1}}', "read"),
        ('{"24": {"shot": -1, "read": 1}}', "negative"),
        ('{"24": {"shot": NaN, "read": 1}}', "finite"),
        ('{"24": {"shot": 1, "read": 1, "read": 2}}', "repeated"),
        ('{"format": 3, "gains": {}}', "format"),
        ('{"24": {"shot": 1,5}}', "not valid JSON"),
    ],
)
def test_a_bad_noise_profile_is_named(tmp_path, text, cause):
    with pytest.raises(RgbwError, match=rf"n\.json: .*{cause}"):
        read_noise(write_input(tmp_path, "n.json", text))


def test_libraw_indices_give_the_pattern_and_black_levels():
    pattern, black_levels = get_cfa_layout(np.tile([[3, 2], [0, 1]], (8, 8)), "RGBG", [60, 62, 64, 66])
    assert pattern == "GBRG" and black_levels.tolist() == [[66, 64], [60, 62]]
    xtrans = [
        [1, 0, 1, 1, 2, 1],
        [2, 1, 2, 0, 1, 0],
        [1, 0, 1, 1, 2, 1],
        [1, 2, 1, 1, 0, 1],
        [0, 1, 0, 2, 1, 2],
        [1, 2, 1, 1, 0, 1],
    ]
    assert get_cfa_layout(np.tile(xtrans, (3, 3)), "RGBG", [0] * 4) is None


@pytest.mark.parametrize("pattern", list(BayerPattern))
def test_rawpy_reads_a_written_dng_with_equal_pixels_and_colors(tmp_path, pattern):
    patches = np.array([[[120, 200, 90], [200, 260, 250]], [[230, 280, 150], [90, 160, 170]]])
    sensor, path = make_sensor(pattern, 128, 2047), tmp_path / "a.dng"
    bayer = pattern.mosaic(patches.repeat(48, 0).repeat(48, 1) * 2 + 128).astype(np.uint16)
    rgbwfuse.write_dng(path, bayer, PROFILE, sensor=sensor)
    with rawpy.imread(str(path)) as raw:
        assert (raw.raw_image_visible == bayer).all()
        assert "".join(raw.color_desc.decode()[index] for index in raw.raw_pattern.ravel()) == pattern
        assert (raw.black_level_per_channel, raw.white_level) == ([128] * 4, 2047)
        expected = raw.postprocess(
            use_camera_wb=True, no_auto_bright=True, gamma=(1, 1), output_bps=16, adjust_maximum_thr=0
        )
    actual = rgbwfuse.render(bayer, PROFILE, sensor=sensor)[24::48, 24::48]
    assert np.abs((expected[24::48, 24::48] / 65535) ** (1 / 2.2) * 255 - actual).max() < 2.5
    camera_raw = rgbwfuse.read_raw(path)
    assert camera_raw.pattern == pattern and (sensor.levels.to_codes(camera_raw.mosaic) == bayer).all()


def test_every_camera_file_renders_as_libraw_develops_it(shared):
    for path in sorted((shared / "raw").iterdir()):
        raw = rgbwfuse.read_raw(path)
        actual = rgbwfuse.render(LEVELS.to_codes(raw.mosaic), raw.profile, raw.pattern, demosaic="bilinear")
        with rawpy.imread(str(path)) as libraw_file:
            expected = libraw_file.postprocess(
                use_camera_wb=path.suffix != ".KDC",
                no_auto_bright=True,
                gamma=(2.2, 0),
                half_size=True,
                adjust_maximum_thr=0,
            )
        assert actual.shape[0] / actual.shape[1] == pytest.approx(expected.shape[0] / expected.shape[1], rel=0.02)
        thumbnails = [
            cv2.resize(image, (16, 16), interpolation=cv2.INTER_AREA).astype(float) for image in (actual, expected)
        ]
        assert np.abs(thumbnails[0] - thumbnails[1]).mean() < 3, path.name
