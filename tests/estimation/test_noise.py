"""The noise estimate is right on the frames that real sensors give."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from skimage import data

from rgbwfuse import Flaws, NoiseModel, Sensor, estimate_noise, read_noise, read_sensor
from rgbwfuse.sensor.frame import make_frame
from rgbwfuse.simulation.capture import simulate_from_photo, to_linear
from rgbwfuse.simulation.readout import simulate_readout

TRACKS = ["fusion", "rgbw-remosaic", "quad-remosaic"]
NOISE = read_noise("mipi-binned")


def make_noiseless_sensor(track="fusion", black=64, white=1023):
    preset = read_sensor(track)
    return Sensor(preset.cell, black, white, preset.mode)


def make_clean_planes(sensor, load_image=data.astronaut, exposure=1.0):
    """Return the noise-free raw values of a photograph. Lens blur removes the photograph's own noise."""
    deep = sensor.with_levels(sensor.levels.deepened())
    light = cv2.GaussianBlur(to_linear(load_image()), (0, 0), 1)
    planes = simulate_from_photo(light, deep, np.random.default_rng(0), grain=0).base_planes
    return [sensor.black + exposure * sensor.levels.span * deep.levels.to_unit(plane) for plane in planes]


def simulate_capture(clean, sensor, noise, **flaws):
    planes = simulate_readout(clean, [noise] * len(clean), sensor.levels, Flaws(**flaws), np.random.default_rng(1))
    return make_frame([plane.astype(np.uint16) for plane in planes], sensor)


def compute_estimate_ratio(clean, sensor, noise, grain=None, **flaws):
    estimate = estimate_noise(simulate_capture(clean, sensor, noise + grain if grain else noise, **flaws))
    mean_signal = np.mean(clean[0]) - sensor.black
    return estimate.variance(mean_signal) / noise.variance(mean_signal)


@pytest.mark.parametrize("track", TRACKS)
def test_noise_slightly_above_the_grain_is_estimated_and_grain_is_not(track):
    sensor = read_sensor(track)
    clean, grain = make_clean_planes(sensor), sensor.frame_grain
    assert compute_estimate_ratio(clean, sensor, grain.times(1.5), grain=grain) == pytest.approx(1, abs=0.15)
    for amount in (0.5, 1.1):
        assert estimate_noise(simulate_capture(clean, sensor, grain.times(amount))) == NoiseModel(0, 0)


@pytest.mark.parametrize("track", TRACKS)
@pytest.mark.parametrize("gain", [24, 42])
@pytest.mark.parametrize("exposure", [0, 0.05, 1])
def test_noise_that_is_clipped_at_black_is_estimated_before_clipping(track, gain, exposure):
    sensor = make_noiseless_sensor(track, 0, 959)
    clean = make_clean_planes(sensor, exposure=exposure)
    assert compute_estimate_ratio(clean, sensor, NOISE.at(gain)) == pytest.approx(1, abs=0.1)


def test_noise_may_be_clipped_at_a_black_level_above_zero():
    frame = simulate_capture([np.full((128, 128), 64.0)] * 2, make_noiseless_sensor(), NOISE.at(42))
    clipped = replace(frame, bayer=frame.bayer.clip(64), white=frame.white.clip(64))
    assert estimate_noise(clipped).read == pytest.approx(NOISE.at(42).read, rel=0.1)


@pytest.mark.parametrize("track", TRACKS)
@pytest.mark.parametrize("flaws", [{"stuck": 0.003}, {"row_noise": 2, "column_noise": 2}], ids=["stuck", "lines"])
def test_artifacts_do_not_count_as_noise(track, flaws):
    sensor = make_noiseless_sensor(track)
    assert compute_estimate_ratio(make_clean_planes(sensor), sensor, NOISE.at(24), **flaws) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("load_image", [data.astronaut, data.coffee, data.chelsea])
def test_a_clean_twelve_bit_sensor_is_measured_through_a_photograph(load_image):
    sensor = make_noiseless_sensor(black=14.8, white=4095)
    assert compute_estimate_ratio(
        make_clean_planes(sensor, load_image), sensor, NoiseModel(0.282, 9.5)
    ) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("rings", [64, 128])
def test_a_zone_plate_is_not_estimated_as_noise(rings):
    rows, columns = np.mgrid[-128:128, -128:128]
    light = 240 + 190 * np.cos(np.pi * rings * (rows**2 + columns**2) / 256**2 * 2)
    color, white = (light[::2, 1::2] + light[1::2, ::2]) / 2, (light[::2, ::2] + light[1::2, 1::2]) / 2
    clean = [64 + color * np.tile([[0.55, 0.3], [0.35, 0.55]], (64, 64)), 64 + white]
    assert 0.85 < compute_estimate_ratio(clean, make_noiseless_sensor(), NOISE.at(12)) < 1.4


def test_noise_is_estimated_where_white_saturates():
    sensor = make_noiseless_sensor()
    bayer = make_clean_planes(sensor)[0]
    assert compute_estimate_ratio([bayer, np.full_like(bayer, 4000)], sensor, NOISE.at(42)) == pytest.approx(1, abs=0.1)


def test_strong_banding_does_not_hide_which_blocks_are_flat():
    sensor, noise = make_noiseless_sensor(black=1024, white=4095), NoiseModel(0.282, 9.5)
    clean = make_clean_planes(sensor)
    unbanded, banded = (
        compute_estimate_ratio(clean, sensor, noise, row_noise=size, column_noise=size) for size in (0, 20)
    )
    assert banded == pytest.approx(unbanded, rel=0.05)
