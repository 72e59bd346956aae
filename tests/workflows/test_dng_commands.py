"""`fuse`, `calibrate`, `estimate_noise` and `--info` on camera raws and on Bayer frames without a white frame."""

import zipfile

import numpy as np
import pytest
import tifffile

import rgbwfuse
from rgbwfuse.formats.image import read_photo
from rgbwfuse.formats.video import read_frame_count
from tests.formats.dng_builder import (
    BLACK,
    NEUTRAL,
    QUAD,
    WHITE,
    add_noise,
    compute_rms,
    make_gain_map,
    make_opcode_list,
    make_rationals,
    make_scene,
    read_tags,
    write_test_dng,
)
from tests.support import run_cli, run_cli_expecting_error

SHAPE = (128, 160)
SCENE = make_scene(SHAPE)
NOISY = add_noise(SCENE)
INPUT_ERROR = compute_rms(NOISY - BLACK - SCENE)
BAYER_SENSOR = rgbwfuse.Sensor("RGGB", BLACK, WHITE)
BM3D_PSNR = {"glass": 47.00, "table": 47.59}


@pytest.fixture(autouse=True)
def _enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def compute_site_means(values):
    return np.array([values[row::2, column::2].mean() for row, column in np.ndindex(2, 2)])


def get_input_frame(frame):
    return frame.bayer


@pytest.mark.parametrize("method", ["lite", "classical", "live"])
def test_fuse_denoises_a_dng_and_keeps_each_sites_mean(tmp_path, method):
    summary = run_cli(
        "fuse", write_test_dng(tmp_path / "a.dng", NOISY), "--out", "b.dng", "--method", method, stream="stderr"
    )
    actual = tifffile.imread("b.dng")
    assert "black 64, white 1023 (from the input files); 1 frame; noise: estimated" in summary
    assert compute_rms(actual - SCENE - BLACK) < 0.6 * INPUT_ERROR
    assert np.abs(compute_site_means(actual - NOISY)).max() < 0.1


def test_noise_that_is_clipped_at_zero_does_not_brighten_the_result():
    noisy = add_noise(np.full(SHAPE, 3.0), black=0).astype(np.uint16)
    actual = rgbwfuse.fuse(
        noisy, method="classical", sensor=rgbwfuse.Sensor("RGGB", 0, WHITE), noise=rgbwfuse.NoiseModel(2, 30)
    )
    assert noisy.mean() > 4
    assert actual.mean() == pytest.approx(3, abs=0.5)


def test_saturated_areas_stay_saturated():
    noisy = NOISY.astype(np.uint16)
    noisy[32:96, 32:96] = WHITE
    assert (rgbwfuse.fuse(noisy, sensor=BAYER_SENSOR)[36:92, 36:92] == WHITE).all()


def test_the_method_gets_the_files_own_values_before_shading_crop_and_rotation(tmp_path):
    tags = {"OpcodeList2": make_opcode_list(make_gain_map([[1, 3]], SHAPE)), "Orientation": ("H", 1, 6)}
    frame = rgbwfuse.read_frame(write_test_dng(tmp_path / "a.dng", NOISY, DefaultCropOrigin=("H", 2, (8, 8)), **tags))
    assert np.array_equal(frame.bayer, NOISY)
    assert frame.sensor == BAYER_SENSOR


@pytest.mark.parametrize(
    "tags",
    [
        {"ActiveArea": ("I", 4, (3, 5, 126, 160))},
        {"BlackLevelDeltaV": make_rationals(np.linspace(-7.5, 7.5, 128))},
        {"LinearizationTable": ("H", 512, (2 * np.arange(512)).tolist())},
    ],
    ids=["odd active area", "black by row", "linearization"],
)
def test_a_method_that_changes_nothing_gives_the_same_pixels(tmp_path, tags):
    rgbwfuse.fuse_files(write_test_dng(tmp_path / "a.dng", NOISY, **tags), "b.dng", get_input_frame)
    assert np.array_equal(tifffile.imread("b.dng"), NOISY)


def test_black_levels_by_row_are_not_smoothed_away(tmp_path):
    deltas = np.random.default_rng(1).integers(-20, 21, SHAPE[0])
    source = write_test_dng(tmp_path / "a.dng", NOISY + deltas[:, None], BlackLevelDeltaV=make_rationals(deltas))
    rgbwfuse.fuse_files(source, "b.dng", "classical")
    assert compute_rms(tifffile.imread("b.dng") - deltas[:, None] - SCENE - BLACK) < 0.4 * INPUT_ERROR


def test_the_noise_comes_from_the_argument_else_from_the_tag(tmp_path):
    source = write_test_dng(tmp_path / "a.dng", NOISY, NoiseProfile=("d", 6, (1e-3, 1e-5, 2e-3, 2e-5, 3e-3, 3e-5)))
    models = []
    for noise in (None, rgbwfuse.NoiseModel(5, 7)):
        rgbwfuse.fuse_files(
            source, "b.dng", lambda frame: models.append(frame.noise) or frame.bayer, noise=noise, force=True
        )
    assert [(model.shot, model.read) for model in models] == [pytest.approx((2e-3 * 959, 2e-5 * 959**2)), (5, 7)]


def test_levels_from_options_replace_the_tags(tmp_path):
    run_cli("fuse", write_test_dng(tmp_path / "a.dng", NOISY), "--out", "b.dng", "--black", 60, "--white", 1000)
    assert (read_tags("b.dng")["BlackLevel"], read_tags("b.dng")["WhiteLevel"]) == (60, 1000)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--pattern", "GBRG"], "a.dng: has the CFA pattern RG/GB, but the sensor option states GB/RG"),
        (["--size", "160x128"], "states its own layout, so size cannot apply"),
        (["--info", "none"], "states its own colors"),
        (["a.dng"], "a camera raw has no white frame"),
    ],
)
def test_contradicting_options_are_errors(tmp_path, arguments, message):
    write_test_dng(tmp_path / "a.dng", NOISY)
    assert message in run_cli_expecting_error("fuse", "a.dng", *arguments, "--out", "b.dng")
    assert not (tmp_path / "b.dng").exists()


def test_the_input_is_never_replaced(tmp_path):
    write_test_dng(tmp_path / "a.dng", NOISY)
    assert "is an input" in run_cli_expecting_error("fuse", "a.dng", "--out", "a.dng", "--force")


def test_png_output_is_the_view_of_the_dng_output(tmp_path):
    write_test_dng(tmp_path / "a.dng", NOISY, Orientation=("H", 1, 6))
    for name in ("b.dng", "b.png"):
        rgbwfuse.fuse_files("a.dng", name, "classical")
    assert np.array_equal(read_photo("b.png"), read_photo(rgbwfuse.view("b.dng", "views")[0]))


def test_a_quad_bayer_dng_is_remosaiced(tmp_path):
    run_cli("fuse", write_test_dng(tmp_path / "a.dng", add_noise(make_scene(SHAPE, QUAD)), QUAD), "--out", "b.dng")
    assert rgbwfuse.read_raw("b.dng").cell == "RG/GB"
    assert compute_rms(tifffile.imread("b.dng") - SCENE - BLACK) < 0.6 * INPUT_ERROR


def test_a_directory_gives_one_dng_for_each_raw(tmp_path):
    write_test_dng(tmp_path / "raws/a.dng", NOISY)
    write_test_dng(tmp_path / "raws/day 2/a.DNG", NOISY[:64] + 36, "GR/BG", BlackLevel=("H", 1, 100))
    (tmp_path / "raws/a.jpg").write_bytes(b"")
    for _ in range(2):  # the second run must not take the results of the first as inputs
        summary = run_cli("fuse", "raws", "--out", "raws/out", "--method", "classical", "--force", stream="stderr")
    assert "Skipped 1 file (not a camera raw): a.jpg" in summary
    assert "2 frames" in summary
    assert read_tags("raws/out/day 2/a.dng")["BlackLevel"] == 100
    assert compute_rms(tifffile.imread("raws/out/a.dng") - SCENE - BLACK) < 0.4 * INPUT_ERROR


def test_every_bad_file_of_a_directory_is_named_and_nothing_is_written(tmp_path):
    content = write_test_dng(tmp_path / "raws/a.dng", NOISY).read_bytes()
    (tmp_path / "raws/b.dng").write_bytes(content[:2000])
    write_test_dng(
        tmp_path / "raws/c.dng", np.ones((32, 32, 3)), options={"photometric": "linear_raw", "planarconfig": "contig"}
    )
    message = run_cli_expecting_error("fuse", "raws", "--out", "out")
    assert "b.dng: is truncated" in message
    assert "c.dng: is demosaiced already" in message
    assert not (tmp_path / "out").exists()


def write_clip(directory, frame_count=6):
    """Write a still, textured scene whose black level changes in every frame, as a phone's does. Return the scene."""
    scene = SCENE * np.random.default_rng(9).uniform(0.7, 1.3, (64, 80)).repeat(2, 0).repeat(2, 1)
    for index in range(frame_count):
        black = BLACK + index / 100
        noisy = add_noise(scene, black, seed=index)
        write_test_dng(directory / f"clip_{index + 7}.dng", noisy, BlackLevel=make_rationals([black], "2I"))
    return scene + BLACK


def test_video_denoises_each_frame_of_a_sequence_as_a_still(tmp_path):
    expected = write_clip(tmp_path / "clip")
    assert "1 clip, 6 frames" in run_cli("fuse", "clip", "--video", "--out", "out.zip", stream="stderr")
    zipfile.ZipFile("out.zip").extractall("out")
    run_cli("fuse", "clip", "--out", "stills")
    for number in range(7, 13):
        errors = (tifffile.imread(f"{name}/clip_{number}.dng") - expected for name in ("out", "stills", "clip"))
        video_error, still_error, input_error = map(compute_rms, errors)
        assert video_error == pytest.approx(still_error, rel=0.02)
        assert video_error < input_error


def test_a_sequence_gives_a_preview(tmp_path):
    write_clip(tmp_path / "clip", 3)
    run_cli("fuse", "clip", "--video", "--out", "out.mp4", "--method", "classical")
    assert read_frame_count("out.mp4") == 3


@pytest.mark.parametrize("option", ["--cell", "--pattern"])
def test_a_bayer_dump_needs_no_white_frame(option):
    NOISY.astype("<u2").tofile("a.raw")
    run_cli("fuse", "a.raw", "--size", "160x128", option, "RGGB", "--out", "b.dng")
    assert np.array_equal(tifffile.imread("b.dng"), rgbwfuse.fuse(NOISY.astype(np.uint16), sensor=BAYER_SENSOR))
    assert compute_rms(tifffile.imread("b.dng") - SCENE - BLACK) < 0.4 * INPUT_ERROR


def test_info_takes_the_colors_of_a_camera_raw(tmp_path):
    write_test_dng(tmp_path / "colors/a.dng", NOISY)
    rgbwfuse.write_bin("a.bin", np.full(SHAPE, 200))
    for index, info in enumerate(("colors/a.dng", "colors")):
        run_cli("view", "a.bin", "--info", info, "--format", "dng", "--out", f"out{index}")
        assert rgbwfuse.read_raw(f"out{index}/a.dng").profile.gains == pytest.approx(1 / NEUTRAL, abs=1e-3)


def test_estimate_noise_measures_a_dng_and_ignores_its_tag(tmp_path):
    source = write_test_dng(tmp_path / "a.dng", add_noise(make_scene((256, 320))), NoiseProfile=("d", 2, (0.1, 0)))
    assert rgbwfuse.estimate_noise(source).shot == pytest.approx(2, rel=0.15)


def write_sweep(directory, iso_by_level=lambda level: 400):
    tile = np.array([[60, 64], [64, 70]])
    tags = {"BlackLevelRepeatDim": ("H", 2, (2, 2)), "BlackLevel": ("H", 4, tile.ravel().tolist())}
    for level in (0, 30, 100, 250, 500):
        for repeat in (0, 1):
            noisy = add_noise(np.full(SHAPE, float(level)), np.tile(tile, (64, 80)), seed=level + repeat)
            path = directory / f"{level or 'dark'}/{repeat}.dng"
            write_test_dng(path, noisy, ISOSpeedRatings=("H", 1, iso_by_level(level)), **tags)


@pytest.mark.parametrize("options", [[], ["--repeats"]])
def test_calibrate_takes_the_sensor_from_the_tags_and_fuse_takes_the_calibration(tmp_path, options):
    write_sweep(tmp_path / "sweep")
    write_test_dng(tmp_path / "sweep/30/2.dng", NOISY, ISOSpeedRatings=("H", 1, 800))
    assert "not at ISO 400" in run_cli("calibrate", "sweep", *options, "--out", "fit", stream="stderr")
    sensor = rgbwfuse.read_sensor("fit/sensor.toml")
    assert (str(sensor.cell), sensor.black, sensor.white) == ("RG/GB", 70, WHITE)
    assert (sensor.noise.at(0).shot, sensor.noise.at(0).read) == pytest.approx((2, 30), rel=0.05)
    summary = run_cli("fuse", "sweep/100/0.dng", "--sensor", "fit/sensor.toml", "--out", "b.dng", stream="stderr")
    assert "the sensor's profile" in summary
    assert read_tags("b.dng")["BlackLevel"] == (60, 64, 64, 70)


def test_calibrate_rejects_mixed_iso_speeds(tmp_path):
    write_sweep(tmp_path / "sweep", lambda level: 100 if level < 100 else 400)
    assert "has ISO 100, but" in run_cli_expecting_error("calibrate", "sweep")


def test_the_default_method_beats_bm3d_on_real_noise_and_keeps_the_means(shared):
    margins = []
    for burst, bm3d_psnr in BM3D_PSNR.items():
        paths = sorted((shared / "bursts" / burst).glob("*.dng"))
        rgbwfuse.fuse_files(paths[0], f"{burst}.dng")
        actual, frames = tifffile.imread(f"{burst}.dng"), np.array(list(map(tifffile.imread, paths)), float)
        assert np.abs(compute_site_means(actual - frames[0])).max() <= 0.3
        # The two means have independent noise, which therefore cancels in the product.
        squared_error = np.mean((actual - frames[1::2].mean(0)) * (actual - frames[2::2].mean(0)))
        margins.append(10 * np.log10((WHITE - BLACK) ** 2 / squared_error) - bm3d_psnr)
    assert min(margins) >= 0
    assert np.mean(margins) >= 0.4


def test_the_blind_estimate_agrees_with_a_phones_noise_profile(shared):
    frame = rgbwfuse.read_frame(shared / "bursts/galaxy-s8.dng")
    assert rgbwfuse.estimate_noise(frame).shot == pytest.approx(frame.noise.shot, rel=0.15)
