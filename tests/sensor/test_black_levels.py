"""Black levels by channel, position and gain: what `calibrate` measures, and what `fuse` and `view` apply."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import rgbwfuse
from rgbwfuse import Cell, MosaicFrame, NoiseModel, RgbwError, Sensor
from rgbwfuse.sensor.black import BlackLevel, repeat_tile, subtract_offsets
from tests.formats.dump_support import (
    BLACK,
    CELL,
    CHANNEL_BLACK,
    HEIGHT,
    NOISE,
    RAW12,
    RAW12_OPTIONS,
    SWEEP_LIGHTS,
    WHITE,
    WIDTH,
    compute_channel_errors,
    read_result,
    simulate_capture,
    tile_channels,
    write_camera_file,
    write_sweep,
)
from tests.support import run_cli as run_cli
from tests.support import run_cli_expecting_error as run_cli_expecting_error

UNIFORM_SENSOR = Sensor(CELL, BLACK, WHITE, dump=RAW12)
HIGH_GAIN_BLACK = {name: value + 32 for name, value in CHANNEL_BLACK.items()}
SENSOR = replace(UNIFORM_SENSOR, black_levels=[BlackLevel(CHANNEL_BLACK, 24), BlackLevel(HIGH_GAIN_BLACK, 30)])
HIGH_GAIN_MOSAIC = simulate_capture(black=tile_channels(HIGH_GAIN_BLACK))
MAX_MEAN_ERROR = 1.5  # DN; the offsets are 8 DN or more
GRAY_LIGHTS = {"dark_grey": 110, "mid_grey": 600, "light_grey": 1500, "white": 2800, "saturated": 9000}


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rgbwfuse.write_sensor("black.toml", SENSOR)


def calibrate_sweep(*options):
    run_cli("calibrate", "--repeats", "sweep", *RAW12_OPTIONS, *options, "--out", "fit")
    return rgbwfuse.read_sensor("fit/sensor.toml")


def assert_has_black(fused, black):
    assert abs(compute_channel_errors(fused, black)).max() < MAX_MEAN_ERROR


@pytest.mark.parametrize("options", [["--cell", CELL], ["--sensor", "camera.toml"]])
@pytest.mark.parametrize("channels", [CHANNEL_BLACK, {"R": 300.5, "G": 256, "B": 220.25, "W": 310}])
def test_calibrate_measures_each_channel_and_the_noise(channels, options):
    write_camera_file()
    write_sweep("sweep", black=tile_channels(channels))
    sensor = calibrate_sweep(*options)
    assert dict(sensor.black_levels[0].channels) == pytest.approx(channels, abs=0.4)
    assert (sensor.noise.gains[24].shot, sensor.noise.gains[24].read) == pytest.approx((2, 40), rel=0.05)
    assert sensor.white == WHITE


def test_calibrate_measures_the_channels_of_binned_pairs():
    write_sweep("sweep", name="{index}_DbinB.raw", cell="BGGR", black=tile_channels(CHANNEL_BLACK, "BGGR"))
    white_lights = {level: 2 * light for level, light in SWEEP_LIGHTS.items()}
    write_sweep("sweep", white_lights, name="{index}_DbinC.raw", gain=1, black=248, is_white=True)
    assert dict(calibrate_sweep("--cell", CELL).black_levels[0].channels) == pytest.approx(CHANNEL_BLACK, abs=0.4)


def test_calibrate_measures_a_pattern_where_pixels_of_one_channel_differ():
    pattern = np.array([[250, 256], [262, 270]])
    write_sweep("sweep", cell="RGGB", black=repeat_tile(pattern, HEIGHT, WIDTH))
    np.testing.assert_allclose(
        calibrate_sweep("--cell", "RGGB").black_levels[0].pattern, np.tile(pattern, (2, 2)), atol=0.6
    )


@pytest.mark.parametrize("high_black", [288, 380])
def test_calibrate_measures_each_gain_and_fuse_applies_it(high_black):
    write_sweep("sweep")
    write_sweep("sweep", gain=30, black=high_black)
    references = {level.gain: level.reference for level in calibrate_sweep("--cell", CELL).black_levels}
    assert references == pytest.approx({24: BLACK, 30: high_black}, abs=0.2)
    Path("scene_30db.raw").write_bytes(RAW12.pack(simulate_capture(black=high_black)))
    run_cli("fuse", "scene_30db.raw", "--sensor", "fit/sensor.toml", "--out", "fused.dng")
    assert rgbwfuse.read_raw("fused.dng").mosaic.mean() * (WHITE - high_black) == pytest.approx(150 * 0.3875, abs=1)


@pytest.mark.parametrize("noise", [NOISE, NoiseModel(2, 40, 16)], ids=["no row noise", "row noise"])
def test_a_uniform_black_level_stays_one_number(noise):
    def pack_with_hot_pixels(codes):
        codes[40, 100] = codes[8, 20] = WHITE
        return RAW12.pack(codes)

    for gain in (24, 30):
        write_sweep("sweep", gain=gain, noise=noise, encode=pack_with_hot_pixels)
    assert calibrate_sweep("--cell", CELL).black_levels == ()


def test_the_black_option_of_calibrate_states_one_level():
    write_sweep("sweep", black=tile_channels(CHANNEL_BLACK))
    assert calibrate_sweep("--cell", CELL, "--black", BLACK).black_levels == ()


def test_calibrate_uses_the_sensor_file_beside_the_captures_and_says_so():
    write_sweep("sweep")
    rgbwfuse.write_sensor("sweep/sensor.toml", UNIFORM_SENSOR)
    summary = run_cli("calibrate", "--repeats", "sweep", stream="stderr")
    assert f"Sensor: {UNIFORM_SENSOR} (from sweep/sensor.toml); 12 frames at 24 dB" in summary


@pytest.mark.parametrize("name", ["dark_grey", "black_patch", "dark", "dark_end"])
def test_lit_captures_are_not_dark_frames_whatever_their_name(name):
    write_sweep("sweep", {name if level == "dark_grey" else level: light for level, light in GRAY_LIGHTS.items()})
    assert "no dark frames" in run_cli_expecting_error(
        "calibrate", "--repeats", "sweep", *RAW12_OPTIONS, "--cell", CELL
    )


def test_a_monochrome_dark_gray_is_not_dark():
    write_sweep("sweep", GRAY_LIGHTS, is_white=True)
    assert "no dark frames" in run_cli_expecting_error("calibrate", "--repeats", "sweep", *RAW12_OPTIONS)


def test_dark_gray_beside_dark_frames_is_a_light_level():
    write_sweep("sweep", GRAY_LIGHTS | {"dark_iso100": 0})
    assert calibrate_sweep("--cell", CELL).black == pytest.approx(BLACK, abs=0.2)


@pytest.mark.parametrize("method", ["lite", "classical"])
def test_the_fuse_function_applies_the_levels(method):
    assert_has_black(rgbwfuse.fuse(HIGH_GAIN_MOSAIC, method=method, sensor=SENSOR, gain=30), 288)


@pytest.mark.parametrize("method", ["lite", "classical"])
def test_a_fuser_called_directly_applies_the_levels(method):
    sensor = replace(SENSOR, black_levels=[BlackLevel(HIGH_GAIN_BLACK)])
    assert_has_black(rgbwfuse.load_fuser(method)(MosaicFrame(HIGH_GAIN_MOSAIC, sensor).binned()), 288)


def test_remosaic_applies_the_levels():
    sensor = SENSOR.in_mode("full").with_pattern("BGGR")
    assert_has_black(rgbwfuse.fuse(HIGH_GAIN_MOSAIC, method="classical", sensor=sensor, gain=30), 288)


def test_a_stream_follows_the_gain():
    stream = rgbwfuse.Stream(sensor=SENSOR)
    assert_has_black(stream.fuse(simulate_capture(black=tile_channels(CHANNEL_BLACK), seed=1), gain=24), 256)
    assert_has_black(stream.fuse(HIGH_GAIN_MOSAIC, gain=30), 288)


@pytest.mark.parametrize("options", [[], ["--video"]], ids=["stills", "video"])
def test_a_directory_is_fused_at_each_gain_and_records_the_levels(options):
    Path("frames").mkdir()
    for gain, channels in {24: CHANNEL_BLACK, 30: HIGH_GAIN_BLACK}.items():
        Path(f"frames/clip_1_{gain}db.raw").write_bytes(RAW12.pack(simulate_capture(black=tile_channels(channels))))
    run_cli("fuse", "frames", "--sensor", "black.toml", *options, "--out", "fused")
    assert_has_black(read_result("fused/clip_1_24db.bin"), 256)
    assert_has_black(read_result("fused/clip_1_30db.bin"), 288)
    assert rgbwfuse.read_sensor("fused/sensor.toml").black_levels == (BlackLevel(256, 24), BlackLevel(288, 30))


@pytest.mark.parametrize("command", [["fuse", "--out", "fused.bin"], ["view", "--out", "images"]])
def test_an_unknown_gain_is_an_error_until_it_is_given(command):
    Path("scene.raw").write_bytes(RAW12.pack(HIGH_GAIN_MOSAIC))
    assert "--gain" in run_cli_expecting_error(*command, "scene.raw", "--sensor", "black.toml")
    assert "Wrote" in run_cli(*command, "scene.raw", "--sensor", "black.toml", "--gain", 30)


def test_the_black_option_of_fuse_replaces_the_levels():
    Path("scene.raw").write_bytes(RAW12.pack(simulate_capture()))
    run_cli("fuse", "scene.raw", "--sensor", "black.toml", "--black", BLACK, "--out", "fused.bin")
    assert_has_black(read_result("fused.bin"), BLACK)


@pytest.mark.parametrize("name", ["scene_30db", "scene_30db_DbinB", "scene_30db_DbinC"])
def test_view_applies_the_levels(name):
    images = []
    for sensor, black in ((SENSOR, tile_channels(HIGH_GAIN_BLACK)), (replace(UNIFORM_SENSOR, black=288), 288)):
        frame = MosaicFrame(simulate_capture(black=black), sensor)
        np.save(f"{name}.npy", {"B": frame.binned().bayer, "C": frame.binned().white}.get(name[-1], frame.mosaic))
        (path,) = rgbwfuse.view(f"{name}.npy", "images", info="none", demosaic="bilinear", sensor=sensor, force=True)
        images.append(np.array(Image.open(path)))
    np.testing.assert_array_equal(*images)


def test_view_does_not_correct_a_result_again():
    np.save("fused_30db.npy", rgbwfuse.fuse(HIGH_GAIN_MOSAIC, method="classical", sensor=SENSOR, gain=30))
    (actual,) = rgbwfuse.view("fused_30db.npy", "actual", format="dng", sensor=SENSOR)
    (expected,) = rgbwfuse.view("fused_30db.npy", "expected", format="dng", sensor=replace(UNIFORM_SENSOR, black=288))
    assert actual.read_bytes() == expected.read_bytes()


@pytest.mark.parametrize(("gain", "expected"), [(0, 256), (24, 256), (27, 269.26), (30, 288), (42, 288)])
def test_levels_are_interpolated_in_linear_gain(gain, expected):
    assert SENSOR.get_output_sensor(gain).black == pytest.approx(expected, abs=0.01)


PATTERNS = st.tuples(st.integers(1, 8), st.integers(1, 8), st.integers(0, 2**32 - 1)).map(
    lambda drawn: np.random.default_rng(drawn[2]).uniform(200, 300, drawn[:2])
)


@given(PATTERNS)
def test_fractional_offsets_are_exact_on_average_at_each_site(pattern):
    (row_count, column_count), offsets = pattern.shape, pattern - pattern.mean()
    corrected = subtract_offsets(np.full((8 * row_count, 8 * column_count), 1000, np.uint16), offsets, WHITE)
    np.testing.assert_allclose(corrected.reshape(8, row_count, 8, -1).mean((0, 2)), 1000 - offsets, atol=1 / 64)


@given(PATTERNS, st.integers(0, 3), st.integers(0, 3))
def test_a_pattern_is_binned_like_the_mosaic(pattern, row_shift, column_shift):
    pattern = 2 * pattern.round()
    sensor = Sensor(Cell.parse(CELL).shifted(row_shift, column_shift), BLACK, WHITE, black_levels=[BlackLevel(pattern)])
    corrected = MosaicFrame(repeat_tile(pattern, 64, 64).astype(np.uint16), sensor).binned().correct_black_level()
    interior = np.array(corrected.planes)[:, :-1, :-1]  # the last block of a shifted cell is completed by mirroring
    assert abs(interior - corrected.sensor.black).max() < 1


def test_saturated_pixels_stay_saturated():
    frame = MosaicFrame(np.full((8, 8), WHITE), SENSOR).correct_black_level(24)
    assert (frame.mosaic == WHITE).all()


def test_correction_keeps_the_noise_in_dn():
    assert MosaicFrame(HIGH_GAIN_MOSAIC, SENSOR, NOISE).correct_black_level(30).noise == NOISE


@pytest.mark.parametrize("value", [14.5, CHANNEL_BLACK, [[14, 14.5, 15], [13.25, 14, 14]]])
def test_a_sensor_file_keeps_the_levels(value):
    sensor = replace(SENSOR, black_levels=[BlackLevel(value, 6.5), BlackLevel(20, 30)])
    rgbwfuse.write_sensor("saved.toml", sensor)
    assert rgbwfuse.read_sensor("saved.toml") == sensor


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ("{value = {R = 1, G = 1, B = 1}}", "channel W is missing"),
        ("{value = {R = 1, Gr = 1, B = 1}}", "need R, G, B"),
        ("{value = [264, 256, 272, 248]}", "rows of equal length"),
        ("{value = [[1, 2], [3]]}", "rows of equal length"),
        ('{value = "256"}', "must be a number"),
        ("{value = nan}", "must be a number"),
        ("{value = 5000}", "not below the white level"),
        ("{gain = 6}", "value: Field required"),
        ("{value = 1, gain = 6}, {value = 2, gain = 6}", "different gain"),
        ("{value = 1}, {value = 2, gain = 6}", "different gain"),
    ],
)
def test_invalid_levels_name_the_key_and_the_cause(entries, cause):
    with pytest.raises(RgbwError, match=f"camera.toml: black_levels.*{cause}"):
        rgbwfuse.read_sensor(write_camera_file(extra=f"black_levels = [{entries}]"))


def test_a_dump_as_a_source_loses_its_black_offsets():
    Path("dumps").mkdir()
    Path("dumps/scene_0db.raw").write_bytes(RAW12.pack(simulate_capture(black=tile_channels(CHANNEL_BLACK))))
    rgbwfuse.synth("dumps", "dataset", sensor=SENSOR, gains=[24])
    dataset = rgbwfuse.read_dataset("dataset")
    assert_has_black(dataset.truth(dataset.scenes[0]), BLACK)
