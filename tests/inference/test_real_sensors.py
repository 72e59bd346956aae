"""With default options, the shipped models are right on sensors that are not the challenge's ideal one."""

import subprocess
import sys
from functools import cache

import numpy as np
import pytest
from skimage import data

import rgbwfuse
from rgbwfuse import NoiseModel, RgbwFrame, Sensor
from rgbwfuse.sensor.binning import bin_values
from rgbwfuse.sensor.presets import FUSION
from tests.estimation.test_noise import NOISE, make_clean_planes, make_noiseless_sensor, simulate_capture
from tests.support import CROPS, MOSAICS, compute_raw_psnr


def compute_mean_scores(test_set, output_directory, scorer, sensor=None, gains=None, **options):
    rgbwfuse.fuse_dataset(test_set, output_directory, sensor=sensor, **options)
    return rgbwfuse.score(output_directory, test_set, scorer=scorer, sensor=sensor, gains=gains).mean


@pytest.fixture(scope="module")
def compute_case_psnr(shared, tmp_path_factory):
    """A function that returns the PSNR on the real crops with the named sensor artifact."""
    directory = tmp_path_factory.mktemp("cases")
    subprocess.run([sys.executable, shared / "reference/make_sensor_cases.py", MOSAICS, directory], check=True)
    options = {"clipped": {"sensor": FUSION.with_levels(rgbwfuse.RawLevels(0, 959))}, "low": {"gains": [12]}}
    scorer = rgbwfuse.Scorer("none")
    return cache(
        lambda case: compute_mean_scores(directory / case, directory / f"{case}-out", scorer, **options.get(case, {}))[
            "PSNR"
        ]
    )


@pytest.mark.parametrize(("artifact", "max_loss"), [("hot", 0.2), ("clipped", 0.2), ("rows", 0.2)])
@pytest.mark.slow
def test_sensor_artifacts_cost_little_on_the_real_crops(compute_case_psnr, artifact, max_loss):
    assert compute_case_psnr("plain") - compute_case_psnr(artifact) <= max_loss


def test_low_gain_is_denoised(compute_case_psnr):
    assert compute_case_psnr("low") >= 39.6


@pytest.mark.parametrize("gain", [12, 24, 42])
def test_darkness_stays_black_where_black_is_clipped(gain):
    sensor = make_noiseless_sensor("fusion", 0, 959)
    frame = simulate_capture([np.zeros((128, 128), np.float32)] * 2, sensor, NOISE.at(gain))
    assert frame.bayer.mean() > 0.4 and rgbwfuse.fuse(frame).mean() < min(1, frame.bayer.mean() / 4)
    assert not rgbwfuse.fuse(0 * frame.bayer, 0 * frame.white, sensor=sensor).any()


@pytest.mark.parametrize("image", [data.astronaut, data.chelsea])
def test_a_clean_12_bit_sensor_without_grain_is_denoised(image):
    """The noise is that of the CCD in EMVA 1288 reference set 001."""
    sensor = Sensor(FUSION.cell, 14.8, 4095)
    clean = make_clean_planes(sensor, image)
    frame = simulate_capture(clean, sensor, NoiseModel(0.282, 9.5, 0.49**2))
    assert compute_raw_psnr(rgbwfuse.fuse(frame), clean[0]) >= compute_raw_psnr(frame.bayer, clean[0]) + 3


@pytest.mark.parametrize(("method", "gain"), [("lite", 12), ("lite", 24), ("lite", 42), ("live", 12), ("live", 24)])
def test_a_point_source_is_kept_and_a_defective_pixel_removed(method, gain):
    """Each point source is as narrow as a sharp lens allows. Both are equally bright in the Bayer frame."""
    sensor, rng = make_noiseless_sensor(), np.random.default_rng(0)
    rows, columns = np.mgrid[:256, :256]
    centers = (32 * np.array(center) + rng.uniform(12, 20, 2) for center in np.ndindex(8, 8))
    lights = sum(900 * np.exp(-((rows - y) ** 2 + (columns - x) ** 2) / (2 * 0.7**2)) for y, x in centers)
    bayer, white = bin_values(64 + sensor.cell.sample(20 + lights[..., None] * (0.5, 0.7, 0.5, 1)), sensor.cell)
    peaks = bayer > 84 + 150
    defective = np.where(peaks, 84 + 450, 84), np.full_like(white, 84)

    def compute_retained_fraction(planes):
        fused = rgbwfuse.fuse(simulate_capture(list(np.float32(planes)), sensor, NOISE.at(gain)), method=method)
        return (fused[peaks] - 84.0).sum() / (planes[0][peaks] - 84).sum()

    assert compute_retained_fraction((bayer, white)) > 0.8 and compute_retained_fraction(defective) < 0.1


def test_the_challenges_truth_comes_back_nearly_unchanged(shared):
    mosaics = rgbwfuse.read_dataset(MOSAICS)
    frames: list[RgbwFrame] = [mosaics.frame(scene, 0).binned() for scene in mosaics.scenes]
    changes = [np.abs(rgbwfuse.fuse(frame).astype(int) - frame.bayer).mean() for frame in frames]
    assert np.mean(changes) < 0.1


@pytest.mark.slow
def test_the_int8_export_loses_little(official, tmp_path):
    rgbwfuse.export("lite", tmp_path / "int8.onnx", precision="int8", size=(128, 128))
    float_scores = compute_mean_scores(CROPS, tmp_path / "float32", official)
    assert (
        compute_mean_scores(CROPS, tmp_path / "int8", official, method=tmp_path / "int8.onnx")["PSNR"]
        >= float_scores["PSNR"] - 0.25
    )
