from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from skimage import data

import rgbwfuse
from rgbwfuse import RgbwFrame
from rgbwfuse.estimation.white_alignment import align_white, estimate_white_shift
from rgbwfuse.simulation.capture import simulate_from_photo

SENSOR = rgbwfuse.read_sensor("fusion")
NOISE = rgbwfuse.read_noise("mipi-binned").at(24)


def simulate_frame(image, shift=(0, 0), seed=0):
    rng = np.random.default_rng(seed)
    bayer, white = (NOISE.sample(plane, rng) for plane in simulate_from_photo(image, SENSOR, rng).base_planes)
    return RgbwFrame(bayer, np.roll(white, shift, (0, 1)))


@pytest.mark.parametrize("shift", list(product((-1, 0, 1), repeat=2)))
def test_a_shift_in_any_direction_is_found_and_undone(shift):
    aligned, shifted = (simulate_frame(data.astronaut(), each) for each in ((0, 0), shift))
    assert estimate_white_shift(shifted) == shift
    assert np.array_equal(align_white(shifted).white[1:-1, 1:-1], aligned.white[1:-1, 1:-1])


def test_noise_alone_is_no_evidence_of_a_shift():
    flat = np.full((256, 256, 3), 128, np.uint8)
    assert {estimate_white_shift(simulate_frame(flat, seed=seed)) for seed in range(30)} == {(0, 0)}


def test_a_small_frame_and_one_with_listed_defects_are_unchanged():
    frame = simulate_frame(data.astronaut(), (0, 1))
    small = RgbwFrame(frame.bayer[:48], frame.white[:48])
    calibrated = replace(frame, sensor=replace(SENSOR, stuck=(("white", ((5, 7),)),)))
    assert align_white(small) is small and align_white(calibrated) is calibrated


@pytest.mark.parametrize("method", ["lite", "classical"])
def test_a_method_gives_nearly_the_aligned_result(method):
    frames = (simulate_frame(data.astronaut(), shift) for shift in ((0, 0), (1, 0)))
    expected, actual = (rgbwfuse.fuse(frame.with_noise(NOISE), method=method).astype(int) for frame in frames)
    assert np.abs(actual - expected)[:-32].mean() < 0.2
