"""`fuse_classical` corrects defective pixels, row noise and clipped black blindly, and preserves the scene."""

from dataclasses import replace

import numpy as np
import pytest

import rgbwfuse
from rgbwfuse import MosaicFrame, RgbwFrame, estimate_noise
from rgbwfuse.estimation.correction import correct_artifacts
from rgbwfuse.estimation.defects import detect_defective_pixels
from rgbwfuse.estimation.row_noise import estimate_row_noise
from rgbwfuse.inference.classical import interpolate_to_bayer
from rgbwfuse.sensor.binning import bin_values
from tests.estimation.test_noise import NOISE, TRACKS, make_clean_planes, make_noiseless_sensor, simulate_capture

RESPONSES = {"gray": (0.5, 0.9, 0.5, 1.4), "red": (1, 0.1, 0.02, 0.5), "blue": (0.02, 0.2, 1, 0.7)}  # of R, G, B and W


def fuse_classical(frame):
    return rgbwfuse.fuse(frame, method="classical").astype(float)


def make_flat_planes(sensor, signal, shape=(128, 128)):
    return [np.full(shape, sensor.black + signal, np.float32)] * (1 + sensor.binned)


@pytest.mark.parametrize("track", TRACKS)
def test_defective_pixels_barely_affect_the_output(track):
    sensor = make_noiseless_sensor(track)
    clean = make_clean_planes(sensor, exposure=0.5)
    valid = simulate_capture(clean, sensor, NOISE.at(24))
    hot = np.random.default_rng(0).random((len(clean), *clean[0].shape)) < 0.001
    planes = np.where(hot, (np.array(valid.planes) + 1023) // 2 if sensor.binned else 1023, valid.planes)
    defective = RgbwFrame(*planes, sensor) if sensor.binned else MosaicFrame(*planes, sensor)
    assert np.mean((fuse_classical(defective) - fuse_classical(valid)) ** 2) < 0.03 * np.mean(
        (planes - valid.planes) ** 2.0
    )


@pytest.mark.parametrize("track", TRACKS)
def test_hot_dead_and_warm_pixels_are_detected_at_any_position(track):
    sensor = make_noiseless_sensor(track)
    frame = simulate_capture(make_flat_planes(sensor, 200, (400, 64)), sensor, NOISE.at(12))
    defects = {(0, 0): 1023, (20, 31): 0, (191, 10): 700, (192, 40): 1023, (399, 63): 1023}
    for plane, shift in zip(frame.planes, (0, 32), strict=False):
        for (row, column), value in defects.items():
            plane[row, column ^ shift] = (value + 264) // 2 if sensor.binned else value
    for detected, shift in zip(detect_defective_pixels(frame, NOISE.at(12)), (0, 32), strict=False):
        assert detected.tolist() == [[row, column ^ shift] for row, column in defects]


@pytest.mark.parametrize("track", TRACKS)
@pytest.mark.parametrize("color", RESPONSES)
def test_point_lights_survive(track, color):
    """Each light has the size of a sharp lens's PSF and a random position in the CFA tile. Some saturate."""
    sensor, rng = make_noiseless_sensor(track), np.random.default_rng(0)
    rows, columns = np.mgrid[:256, :256]
    lights = np.zeros((256, 256))
    for center in np.ndindex(8, 8):
        row, column = 32 * np.array(center) + rng.uniform(12, 20, 2)
        lights += rng.uniform(200, 2000) * np.exp(-((rows - row) ** 2 + (columns - column) ** 2) / (2 * 0.7**2))
    mosaic = (64 + sensor.cell.sample(30 + lights[..., None] * RESPONSES[color])).clip(0, 1023)
    frame = simulate_capture(bin_values(mosaic, sensor.cell) if sensor.binned else [mosaic], sensor, NOISE.at(24))
    first = correct_artifacts(frame, detect_defective_pixels(frame, NOISE.at(24)))[0]
    assert (frame.planes[0] - first).clip(0).sum() < 0.02 * (frame.planes[0] - 94.0).sum()


def test_interpolation_preserves_defective_pixels():
    mosaic = np.full((32, 32), 600)
    mosaic[12, 12] = 1023
    assert interpolate_to_bayer(MosaicFrame(mosaic)).max() > 700 and fuse_classical(MosaicFrame(mosaic)).max() == 600


@pytest.mark.parametrize("track", TRACKS)
def test_row_noise_is_detected_only_where_present(track):
    sensor, noise = make_noiseless_sensor(track), NOISE.at(42)
    unbanded, banded = (simulate_capture(make_clean_planes(sensor), sensor, noise, row_noise=size) for size in (0, 0.4))
    assert estimate_row_noise(unbanded, noise) == noise
    detected = estimate_row_noise(banded, noise)
    assert replace(detected, row=0) == noise and (detected.row / noise.read) ** 0.5 == pytest.approx(0.4, rel=0.25)
    assert estimate_row_noise(banded, replace(noise, row=1)).row == 1


@pytest.mark.parametrize("period", [2, 3, 5, 8, 16])
@pytest.mark.parametrize("depth", [4, 100])
def test_blinds_are_not_row_noise(period, depth):
    sensor, noise = make_noiseless_sensor(), NOISE.at(24)
    light = np.tile(40.0 + depth * (np.arange(240)[:, None] % period < period / 2), 256)
    frame = simulate_capture([64 + light / 2, 64 + light], sensor, noise)
    corrected = correct_artifacts(replace(frame, noise=estimate_row_noise(frame, estimate_noise(frame))))
    assert (corrected[1] - frame.white).std() < 0.1 * light.std()


@pytest.mark.parametrize("shared", [True, False])
def test_each_frame_of_a_pair_loses_its_own_row_offsets(shared):
    rng, sensor, noise = np.random.default_rng(0), make_noiseless_sensor(), NOISE.at(42)
    offsets = rng.normal(0, 6, (2, 256, 1))[[0, 0 if shared else 1]]
    frame = simulate_capture(list(np.array(make_flat_planes(sensor, 30, (256, 256))) + offsets), sensor, noise)
    corrected = correct_artifacts(replace(frame, noise=estimate_row_noise(frame, noise)))
    remaining = [
        np.diff(plane.mean(1)).std() / np.diff(row_offsets[:, 0]).std()
        for plane, row_offsets in zip(corrected, offsets, strict=True)
    ]
    assert (
        max(remaining) < 0.45
        and np.allclose(frame.bayer - corrected[0], frame.white - corrected[1], atol=0.01) == shared
    )


@pytest.mark.parametrize("track", TRACKS)
def test_classical_removes_undeclared_row_noise(track):
    sensor, noise = make_noiseless_sensor(track), NOISE.at(42)
    frame = simulate_capture(make_flat_planes(sensor, 30), sensor, noise, row_noise=0.5)
    unaware = rgbwfuse.fuse(frame, method="classical", noise=replace(noise, row=1e-6))
    assert np.diff(fuse_classical(frame).mean(1)).std() < 0.5 * np.diff(unaware.mean(1)).std()


@pytest.mark.parametrize("track", TRACKS)
@pytest.mark.parametrize("signal", [0, 10])
def test_clipped_black_does_not_lift_shadows(track, signal):
    sensor = make_noiseless_sensor(track, 0, 959)
    frame = simulate_capture(make_flat_planes(sensor, signal), sensor, NOISE.at(42))
    assert frame.planes[0].mean() > signal + 3 and fuse_classical(frame).mean() == pytest.approx(signal, abs=1)


@pytest.mark.parametrize("track", TRACKS)
@pytest.mark.parametrize("shape", [(4, 4), (6, 70), (70, 6), (14, 34), (194, 38)])
def test_small_and_non_square_frames_are_fused(track, shape):
    sensor = make_noiseless_sensor(track)
    frame = simulate_capture(make_flat_planes(sensor, 300, shape), sensor, NOISE.at(24), row_noise=1)
    assert abs(rgbwfuse.fuse(frame, method="classical", noise=NOISE.at(24)) - 364.0).mean() < 12
