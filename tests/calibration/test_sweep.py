"""`calibrate --repeats` on simulated sweeps and a real camera, and how `fuse` applies the calibration."""

import json
import shutil
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from skimage import data

import rgbwfuse
from rgbwfuse import Cell, DumpFormat, MosaicFrame, NoiseModel, RgbwError, RgbwFrame, Sensor
from rgbwfuse.estimation.correction import correct_artifacts
from tests.support import run_cli, run_cli_expecting_error

NOISE = NoiseModel(0.77, 5.9)
SHAPE = (128, 192)
RGBW = "WBWG/BWGW/WGWR/GWRW"
QUAD = "RRGG/RRGG/GGBB/GGBB"
SWEEP = {"dark": 0, "a": 20, "b": 150, "c": 350, "d": 600, "e": 3000}
RAMP = np.tile(1100 * np.linspace(0, 1, SHAPE[1]) ** 2, (SHAPE[0], 1))
HOT, DEAD = [(0, 1), (37, 20), (38, 20), (190, 127)], [(100, 50), (9, 90)]


def compute_response(cell, shape=SHAPE):
    return np.array([0.3, 0.5, 0.25, 1])[Cell.parse(cell).tiled(*shape)] if cell else np.ones(shape)


def simulate_exposure(light, rng, noise=NOISE, black=64, white=1023, floor=0, stuck=False):
    values = noise.add_to((light + black).astype(np.float32), rng, np.float32(black)).round().clip(floor, white)
    for pixels, code in ((HOT, white), (DEAD, 0)) if stuck else ():
        values[tuple(np.transpose(pixels)[::-1])] = code
    return values.astype(np.uint16)


def write_sweep(
    directory, lights=SWEEP, cell=None, name="{}.npy", frames=2, seed=0, change=None, save=np.save, **sensor
):
    """`change(light, index)` is what happens to the light in each capture."""
    rng = np.random.default_rng(seed)
    for level, light in lights.items():
        (directory / level).mkdir(parents=True, exist_ok=True)
        lit = light * compute_response(cell, np.shape(light) or SHAPE)
        for index in range(frames):
            save(
                directory / level / name.format(index),
                simulate_exposure(change(lit, index) if change else lit, rng, **sensor),
            )
    return directory


def calibrate_repeats(directory, **options):
    return rgbwfuse.calibrate(directory, repeats=True, **options)


def run_calibration(directory, *options):
    run_cli("calibrate", "--repeats", directory, "--out", directory / "fit", *options)
    return rgbwfuse.read_sensor(directory / "fit/sensor.toml")


def assert_noise(profile, expected=NOISE, gain=0, tolerance=0.05):
    actual = profile.gains[gain]
    assert (actual.shot, actual.read) == pytest.approx((expected.shot, expected.read), rel=tolerance)
    assert actual.row**0.5 == pytest.approx(expected.row**0.5, rel=0.15)


@pytest.mark.parametrize("form", ["declared", "measured", "bin"])
def test_the_real_camera(shared, tmp_path, form):
    """As `.bin` files its directories have uninformative names."""
    source = shared / "emva"
    if form == "bin":
        for number, directory in enumerate(sorted(source.iterdir(), reverse=True)):
            for file in directory.iterdir():
                sensor = Sensor("RG/GB", 0, 4095)
                rgbwfuse.write_bin(tmp_path / f"in/{number}/{file.stem}.bin", np.array(Image.open(file)), sensor)
        source = tmp_path / "in"
    run_cli("calibrate", "--repeats", source, "--out", tmp_path / "fit", *["--white", 4095] * (form == "declared"))
    sensor = rgbwfuse.read_sensor(tmp_path / "fit/sensor.toml")
    assert (sensor.black, sensor.white, sensor.stuck) == (pytest.approx(14.8, abs=0.5), 4095, ())
    assert_noise(sensor.noise, NoiseModel(0.282, 9.5, 0.49**2))


def test_dim_light_is_not_taken_for_darkness(shared, tmp_path):
    shutil.copytree(shared / "emva", tmp_path / "in", ignore=shutil.ignore_patterns("dark"))
    assert "capture dark frames" in run_cli_expecting_error("calibrate", "--repeats", tmp_path / "in")


@pytest.mark.parametrize(
    ("cell", "plane", "measured_on"),
    [(None, "bayer", "binned"), ("GB/RG", "bayer", "binned"), (RGBW, "mosaic", "single"), (QUAD, "mosaic", "single")],
)
def test_a_sweep_gives_levels_noise_and_stuck_pixels(tmp_path, cell, plane, measured_on):
    expected = NoiseModel(0.77, 5.9, 1.0)
    write_sweep(tmp_path, cell=cell, frames=3, noise=expected, black=50, white=940, stuck=True)
    sensor = run_calibration(tmp_path, *["--cell", cell] * bool(cell))
    assert (sensor.black, sensor.white) == (pytest.approx(50, abs=0.3), 940)
    assert (sensor.noise.measured_on, sensor.stuck) == (measured_on, ((plane, tuple(sorted(HOT + DEAD))),))
    assert sensor.grain == NoiseModel(0, 0) and (not cell or str(sensor.cell) == cell)
    assert_noise(sensor.noise, expected)


def test_pairs_at_two_gains(tmp_path):
    high_gain_noise = NoiseModel(6, 90)
    for mark, noise in (("", NOISE), ("_24db", high_gain_noise)):
        write_sweep(tmp_path, cell="GB/RG", name="{}" + mark + "_DbinB.npy", noise=noise)
        write_sweep(tmp_path, name="{}" + mark + "_DbinC.npy", noise=noise, seed=1, stuck=True)
    sensor = run_calibration(tmp_path, "--gain", 6)
    assert_noise(sensor.noise, NOISE, 6)
    assert_noise(sensor.noise, high_gain_noise, 24)
    assert sensor.stuck == (("white", tuple(sorted(HOT + DEAD))),)
    table = json.loads(run_cli("calibrate", "--repeats", tmp_path, "--gains", 24, "--json"))
    assert table == {"24": pytest.approx({"shot": 6, "read": 90}, rel=0.05)}
    stored = json.loads((tmp_path / "fit/noise.json").read_text())
    assert list(stored) == ["format", "measured_on", "black", "white", "gains"] and stored["gains"]["24"] == table["24"]
    assert "no captures at 12 dB" in run_cli_expecting_error("calibrate", "--repeats", tmp_path, "--gains", 12)


def test_packed_dumps_need_no_levels_and_keep_their_format(tmp_path):
    dump = DumpFormat(SHAPE[::-1], "raw12", 304)
    write_sweep(
        tmp_path, name="{}.raw", save=lambda path, values: path.write_bytes(dump.pack(values)), black=256, white=4095
    )
    sensor = run_calibration(tmp_path, "--size", "192x128", "--packing", "raw12", "--stride", 304)
    assert (sensor.dump, round(sensor.black), sensor.white) == (dump, 256, 4095)


def test_a_stated_sensor_keeps_its_levels_unless_the_dark_frames_contradict_them(tmp_path):
    declared = Sensor(RGBW, 66, 1100, "full")
    actual = calibrate_repeats(write_sweep(tmp_path, cell=RGBW), sensor=declared)
    assert actual.levels == declared.levels
    assert_noise(actual)
    with pytest.raises(RgbwError, match=r"dark frames lie at 64\.0, but black is 256"):
        calibrate_repeats(tmp_path, sensor=replace(declared, black=256))
    with pytest.raises(RgbwError, match="does not fit the cell"):
        calibrate_repeats(tmp_path, cell=QUAD)


def add_flicker(light, index):
    return light * (1 + 0.03 * index)


def add_banding(light, index):
    return light * (1 + 0.03 * np.sin(np.arange(len(light)) / 5 + 2 * index))[:, None]


def add_drift(light, index):
    return light + 3 * (index - 0.5) * (light.max() == 0)  # of the black level, between dark frames


def add_fixed_pattern(light, _):
    gain, offset = np.random.default_rng(9).standard_normal((2, *light.shape))
    return light * (1 + 0.02 * gain) + 3 * offset * (light > 0)


@pytest.mark.parametrize("change", [add_flicker, add_banding, add_drift, add_fixed_pattern])
@pytest.mark.parametrize("lights", [SWEEP, {"scene": np.tile(RAMP, (3, 1))}], ids=["sweep", "scene"])
def test_flicker_and_fixed_patterns_are_not_noise(tmp_path, lights, change):
    assert_noise(calibrate_repeats(write_sweep(tmp_path, lights, "GB/RG", change=change)), tolerance=0.1)


@pytest.mark.parametrize(("black", "floor"), [(0, 0), (2, 0), (64, 64)])
def test_black_may_be_clipped(tmp_path, black, floor):
    expected = NoiseModel(0.77, 16, 2)
    actual = calibrate_repeats(write_sweep(tmp_path, frames=4, noise=expected, black=black, floor=floor))
    assert actual.levels.black == pytest.approx(black, abs=0.3)
    assert_noise(actual, expected)


def test_a_scene_that_clips_below_the_top_code(tmp_path):
    actual = calibrate_repeats(write_sweep(tmp_path, {"scene": RAMP}, frames=4, white=940))
    assert actual.levels.white == 940
    assert_noise(actual, tolerance=0.1)


def test_white_leaves_room_for_pixels_above_a_soft_saturation(tmp_path):
    wells = np.random.default_rng(1).normal(700, 12, SHAPE)

    def save(path, values):
        np.save(
            path, np.minimum(values, wells + np.random.default_rng(int(path.stem)).normal(0, 2, SHAPE)).astype("u2")
        )

    actual = calibrate_repeats(write_sweep(tmp_path, save=save))
    assert actual.levels.white == 1023
    assert_noise(actual)


def test_fine_texture_is_sufficient(tmp_path):
    scene = 900 * np.random.default_rng(2).random(SHAPE) ** 3
    assert_noise(calibrate_repeats(write_sweep(tmp_path, {"scene": scene}, frames=4)), tolerance=0.1)


@pytest.mark.parametrize(
    ("captures", "advice"),
    [
        ({"lights": {"card": 300}}, "several light levels"),
        ({"lights": {"card": 600}, "cell": "GB/RG"}, "capture dark frames"),
        ({"lights": {"dark": 0}}, "several light levels"),
        ({"lights": {"capped": 0, "bright": 3000}}, "several light levels"),
        ({"lights": {"scene": RAMP}, "black": 256}, "capture dark frames"),
        ({"lights": {"scene": RAMP}, "black": 256, "noise": NoiseModel(0.1, 60)}, "or give --black"),
        ({"lights": {"scene": RAMP}, "black": 48, "noise": NoiseModel(0.77, 30)}, "or give --black"),
        ({"lights": {"a": 20, "b": 300, "c": 600}, "black": 256, "white": 4095}, "or give --black"),
        ({"lights": {"hazy": np.tile(RAMP / 4 + 45, (4, 1))}, "frames": 6}, "dark enough"),
        ({"black": -20}, "raise the sensor's black level"),
        ({"frames": 1}, "at least two captures"),
        ({"lights": {"scene": RAMP}, "change": lambda light, index: np.roll(light, 60 * index, 1)}, "differ by"),
        ({"save": lambda path, values: np.save(path, (1023 * (values / 1023) ** 0.45).astype("u2"))}, "linear raw"),
    ],
)
def test_what_the_captures_cannot_support_is_rejected(tmp_path, captures, advice):
    assert advice in run_cli_expecting_error(
        "calibrate", "--repeats", write_sweep(tmp_path / "in", **captures), "--out", tmp_path / "fit"
    )
    assert not (tmp_path / "fit").exists()


def test_detail_in_a_scene_is_not_defective(tmp_path):
    scene = data.camera()[128:256, 160:352] * 3.0
    scene[10::20, 10::20] = 5  # specks, which an even surface does not have
    sensor = run_calibration(write_sweep(tmp_path, {"dark": 0, "scene": scene}, stuck=True))
    assert set(HOT) <= set(dict(sensor.stuck)["bayer"]) <= set(HOT + DEAD)


def test_a_scene_that_moved_a_little_is_rejected(tmp_path):
    scene = data.camera()[128:256, 160:352] * 3.0
    write_sweep(tmp_path, {"scene": scene}, change=lambda light, index: np.roll(light, index, 0))
    assert "differ by far more" in run_cli_expecting_error("calibrate", "--repeats", tmp_path)


def test_a_copy_is_no_repeat(tmp_path):
    shutil.copy(write_sweep(tmp_path) / "b/0.npy", tmp_path / "b/1.npy")
    assert "1.npy: are identical" in run_cli_expecting_error("calibrate", "--repeats", tmp_path)


def test_memory_does_not_grow_with_the_frames(tmp_path):
    peaks = []
    for frames in (3, 3, 30):
        write_sweep(tmp_path, {"dark": 0, "lit": 400}, frames=frames)
        tracemalloc.start()
        calibrate_repeats(tmp_path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.15 * peaks[1]


def test_force_replaces_a_previous_calibration(tmp_path):
    first = run_calibration(write_sweep(tmp_path))
    assert "--force" in run_cli_expecting_error("calibrate", "--repeats", tmp_path, "--out", tmp_path / "fit")
    assert run_calibration(tmp_path, "--force") == first
    assert Image.open(tmp_path / "fit/calibration.png").height > Image.open(tmp_path / "fit/variance.png").height


BANDED = NoiseModel(0.77, 16, 6)


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    return run_calibration(
        write_sweep(tmp_path_factory.mktemp("sweep"), cell=RGBW, noise=BANDED, stuck=True), "--cell", RGBW
    )


@pytest.mark.parametrize(("mode", "method"), [("binned", "lite"), ("binned", "classical"), ("full", "classical")])
def test_fuse_applies_the_calibration(calibrated, tmp_path, mode, method):
    sensor = calibrated.in_mode(mode)
    np.save(
        tmp_path / "in.npy",
        simulate_exposure(40 * compute_response(RGBW), np.random.default_rng(5), BANDED, stuck=True),
    )

    def compute_error(**changes):
        rgbwfuse.write_sensor(tmp_path / "s.toml", replace(sensor, **changes))
        options = ["--sensor", tmp_path / "s.toml", "--method", method, "--out", tmp_path / "x.bin", "--force"]
        run_cli("fuse", tmp_path / "in.npy", *options)
        fused = rgbwfuse.read_bin(tmp_path / "x.bin")
        return fused - 64 - 40 * compute_response(str(sensor.pattern), fused.shape)

    def make_profile(model):
        return replace(sensor.noise, gains={0: model})

    actual = compute_error()
    unlisted = abs(compute_error(stuck=())).max()
    detects_defects = (mode, method) == ("binned", "lite")
    assert abs(actual).max() < 8 and (abs(actual).max() < unlisted < 8 if detects_defects else unlisted > 40)
    unbanded = compute_error(
        noise=make_profile(replace(BANDED, row=1e-6))
    )  # a row noise that is stated is not looked for
    assert actual.mean(1).std() < 0.85 * unbanded.mean(1).std()
    assert actual.std() < 0.6 * compute_error(noise=make_profile(NoiseModel(0.01, 0.1))).std()


@pytest.mark.parametrize("binned", [True, False])
@pytest.mark.parametrize("rows", [slice(64, None), slice(64, 66)], ids=["edge", "line"])
@pytest.mark.parametrize("step", [0, 6, 300])
def test_row_correction_spares_horizontal_edges(binned, rows, step):
    light = np.full(SHAPE, 20.0)
    light[rows] += step
    values, noise = (light + 64).astype(np.uint16), NoiseModel(0.77, 5.9, 1)
    frame = RgbwFrame(values, values, noise=noise) if binned else MosaicFrame(values, noise=noise)
    assert max(abs(plane - values).max() for plane in correct_artifacts(frame)) < 0.1


def test_row_correction_works_on_a_gradient_and_leaves_saturation_alone():
    light = np.tile(2.0 * np.arange(SHAPE[0])[:, None], SHAPE[1])
    light[:, 150:] = 3000
    noise = NoiseModel(0.05, 6, 2)
    values = simulate_exposure(light, np.random.default_rng(0), noise)
    corrected = correct_artifacts(RgbwFrame(values, values, noise=noise))[1]
    before, after = ((raw - light)[:, :150].mean(1).std() for raw in (values, corrected))
    assert after < 0.6 * before and (corrected[:, 150:] == 1023).all()


@pytest.mark.parametrize("cell", [RGBW, str(Cell.parse(RGBW).shifted(1, 1))])
@pytest.mark.parametrize("mode", ["binned", "full"])
def test_only_the_defective_pixels_change(cell, mode):
    valid = (64 + 400 * compute_response(cell)).astype(np.uint16)
    defective = simulate_exposure(400 * compute_response(cell), np.random.default_rng(0), NoiseModel(0, 0), stuck=True)
    sensor = Sensor(cell, 64, 1023, mode, stuck={"mosaic": HOT + DEAD})
    actual, expected = (MosaicFrame(raw, sensor) for raw in (defective, valid))
    actual, expected = (actual.binned(), expected.binned()) if sensor.binned else (actual, expected)
    assert np.array_equal(correct_artifacts(actual), expected.planes)
    with pytest.raises(RgbwError, match="frames of another size"):
        correct_artifacts(MosaicFrame(defective[:64], sensor))
