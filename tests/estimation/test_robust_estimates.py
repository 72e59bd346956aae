"""Blind fusion matches fusion with the true noise on clipped, padded and textured frames."""

import cv2
import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from skimage import data

import rgbwfuse
from rgbwfuse import MosaicFrame, NoiseModel, RgbwFrame, Stream, estimate_noise
from rgbwfuse.estimation.defects import detect_defective_pixels
from rgbwfuse.estimation.noise_tracker import NoiseTracker
from rgbwfuse.simulation.capture import simulate_from_photo
from tests.estimation.crops import CROP_NUMBERS, NOISE, add_crosstalk, append_band, read_crop, scale_signal
from tests.support import GRAIN, LEVELS, compute_raw_psnr, make_sensor

crop_numbers = st.sampled_from(CROP_NUMBERS)


def compute_blind_loss(planes, ground_truth, noise):
    """Return the PSNR in dB that is lost by estimating `noise`. Rows below those of `ground_truth` are ignored."""
    informed, blind = (rgbwfuse.fuse(*planes, noise=model)[: len(ground_truth)] for model in (noise, None))
    return compute_raw_psnr(informed, ground_truth) - compute_raw_psnr(blind, ground_truth)


def simulate_capture(image, track="fusion", gain=None):
    """Return the input planes and the ground truth of an image. Without `gain` they have only the sensor's grain."""
    rng = np.random.default_rng(0)
    capture = simulate_from_photo(
        image if image.ndim == 3 else np.dstack([image] * 3), rgbwfuse.read_sensor(track), rng
    )
    return [NOISE.at(gain).sample(plane, rng) if gain else plane for plane in capture.base_planes], capture.truth


def compute_variance_ratio(planes, expected, signal):
    return float(estimate_noise(RgbwFrame(*planes)).variance(signal) / expected.variance(signal))


@given(number=crop_numbers, clip_level=st.integers(600, 1015))
@example(number=7, clip_level=959)
def test_early_clipping_does_not_capture_the_estimate(shared, number, clip_level):
    planes, ground_truth = read_crop(number)
    clipped = [np.minimum(plane, clip_level) for plane in planes]
    assert compute_blind_loss(clipped, np.minimum(ground_truth, clip_level), NOISE.at(24)) < 1


@given(number=crop_numbers, row_count=st.sampled_from([8, 16, 32, 64]), std=st.sampled_from([0, 0.5, 1]))
@example(number=29, row_count=32, std=1)
def test_a_band_at_black_does_not_capture_the_estimate(shared, number, row_count, std):
    planes, ground_truth = read_crop(number)
    assert compute_blind_loss(append_band(planes, row_count, std=std), ground_truth, NOISE.at(24)) < 1


@pytest.mark.parametrize("number", [1, 21, 29, 35, 67, 69])
def test_a_gray_band_does_not_capture_the_estimate(shared, number):
    planes, ground_truth = read_crop(number)
    assert compute_blind_loss(append_band(planes, 32, mean=200), ground_truth, NOISE.at(24)) < 1


@given(number=crop_numbers, fraction=st.sampled_from([-0.04, 0.02, 0.04, 0.05]))
def test_white_crosstalk_does_not_affect_the_estimate(shared, number, fraction):
    planes, ground_truth = read_crop(number)
    assert compute_blind_loss(add_crosstalk(planes, fraction), ground_truth, NOISE.at(24)) < 1


@pytest.mark.parametrize("method", ["lite", "classical"])
@pytest.mark.parametrize("clip_level", [959, 1000])
@pytest.mark.parametrize("number", [7, 19, 69])
def test_a_frame_clipped_early_is_fused_as_with_that_white_level(shared, number, clip_level, method):
    planes, ground_truth = read_crop(number)
    clipped, ground_truth = [np.minimum(plane, clip_level) for plane in planes], np.minimum(ground_truth, clip_level)
    expected = compute_raw_psnr(rgbwfuse.fuse(*clipped, method, sensor=make_sensor(white=clip_level)), ground_truth)
    assert compute_raw_psnr(rgbwfuse.fuse(*clipped, method), ground_truth) > expected - 0.3


def test_a_stream_keeps_the_detected_white_level_until_a_pixel_exceeds_it():
    rng, noise, stream = np.random.default_rng(0), NOISE.at(24), Stream()
    explicit_stream = Stream(sensor=rgbwfuse.Sensor(make_sensor().cell, 64, 900, grain=NoiseModel(0.125, 1)))
    ramp = np.tile(np.linspace(100, 700, 96), (64, 1))
    for exposure in (1, 1, 0.5):
        planes = [np.minimum(noise.sample(ramp * exposure * gain, rng), 900) for gain in (1, 1.4)]
        np.testing.assert_array_equal(stream.fuse(*planes), explicit_stream.fuse(*planes))
    assert stream.fuse(*(noise.sample(ramp + 300, rng) for _ in range(2))).max() > 950


def test_a_highlight_above_a_plateau_is_not_clipped():
    planes, _ = simulate_capture(data.astronaut(), gain=24)
    bayer, white = (np.minimum(plane, 400) for plane in planes)
    bayer[100:102, 100:102] = white[100:102, 100:102] = 1000
    assert rgbwfuse.fuse(bayer, white, "classical").max() > 900


def test_a_noisy_plateau_does_not_capture_the_estimate(shared):
    rng = np.random.default_rng(0)
    planes = [np.minimum(plane, LEVELS.quantize(rng.normal(900, 2, plane.shape))) for plane in read_crop(69)[0]]
    assert compute_variance_ratio(planes, NOISE.at(24), 400) == pytest.approx(1, abs=0.3)


def test_sixteen_rows_at_black_do_not_capture_the_read_noise():
    planes, ground_truth = simulate_capture(cv2.resize(data.coffee(), (1800, 1200)), gain=42)
    padded = [*append_band(planes, 16), *append_band([ground_truth], 16, std=0)]
    *planes, ground_truth = (np.roll(plane, 16, axis=0) for plane in padded)
    assert compute_blind_loss(planes, ground_truth, NOISE.at(42)) < 0.3


def test_a_noise_free_part_of_the_scene_does_not_capture_the_estimate():
    noisy, clean = (simulate_capture(data.astronaut(), gain=gain)[0] for gain in (42, None))
    planes = [np.vstack([first[:192], second[192:]]) for first, second in zip(noisy, clean, strict=True)]
    assert compute_variance_ratio(planes, NOISE.at(42), 60) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("number", [3, 9, 11, 19, 25, 33, 35, 43, 57, 61])
def test_a_noise_free_strip_of_a_textured_scene_does_not_capture_the_estimate(shared, number):
    noisy, clean = (read_crop(number, gain)[0] for gain in (24, 0))
    planes = [np.vstack([first[:-32], second[-32:]]) for first, second in zip(noisy, clean, strict=True)]
    signal = planes[0].mean() - LEVELS.black
    assert compute_variance_ratio(planes, NOISE.at(24), signal) == pytest.approx(1, abs=0.4)


def test_a_noise_free_strip_of_coarse_texture_does_not_capture_the_estimate():
    image = cv2.GaussianBlur(data.gravel(), (0, 0), 2)
    noisy, clean = (simulate_capture(image, gain=gain)[0] for gain in (24, None))
    planes = [np.vstack([first[:-48], second[-48:]]) for first, second in zip(noisy, clean, strict=True)]
    signal = planes[0].mean() - LEVELS.black
    assert compute_variance_ratio(planes, NOISE.at(24), signal) == pytest.approx(1, abs=0.2)


def test_a_noisy_band_does_not_raise_the_estimate():
    planes = append_band(simulate_capture(data.astronaut(), gain=24)[0], 32, mean=200, std=40)
    assert compute_variance_ratio(planes, NOISE.at(24), 60) == pytest.approx(1, abs=0.15)


def test_a_bright_clean_texture_is_not_degraded(shared):
    arrays = np.load(shared / "awkward/bright_clean.npz")
    fused = rgbwfuse.fuse(arrays["bayer"], arrays["white"])
    assert compute_raw_psnr(fused, arrays["truth"]) >= compute_raw_psnr(arrays["bayer"], arrays["truth"])


@pytest.mark.parametrize("load_image", [data.gravel, data.grass])
def test_a_clean_mosaic_of_dense_texture_is_not_denoised(load_image):
    (mosaic,), ground_truth = simulate_capture(load_image(), "rgbw-remosaic")
    assert compute_blind_loss([MosaicFrame(mosaic)], ground_truth, NoiseModel(0, 0)) < 0.5


@pytest.mark.parametrize("load_image", [data.gravel, data.grass])
def test_noise_in_dense_texture_is_still_removed(load_image):
    assert compute_blind_loss(*simulate_capture(load_image(), gain=24), NOISE.at(24)) < 0.5


@pytest.mark.parametrize("background", [0, 60])
def test_text_on_a_flat_background_is_not_noise(background):
    image = np.full((512, 512), background, np.uint8)
    for y in range(20, 310, 15):
        cv2.putText(image, f"The quick brown fox jumps over the lazy dog {y} times again", (y % 7, y), 0, 0.5, 250)
    assert estimate_noise(RgbwFrame(*simulate_capture(image)[0])).variance(100) < GRAIN.variance(100)


@pytest.mark.parametrize("method", ["lite", "classical"])
def test_a_clean_frame_with_saturated_white_is_unchanged(shared, method):
    (bayer, white), _ = read_crop(69, gain=0)
    np.testing.assert_array_equal(rgbwfuse.fuse(bayer, white, method), bayer)


def test_no_valid_pixel_beside_a_highlight_is_defective(shared):
    defects = detect_defective_pixels(RgbwFrame(*read_crop(69)[0]), NOISE.at(24))
    assert [pixels.tolist() for pixels in defects] == [[], []]


@pytest.mark.parametrize("factor", [0, 0.25, 0.5])
def test_a_scaled_white_frame_does_not_lower_the_estimate(factor):
    (bayer, white), _ = simulate_capture(data.astronaut(), gain=24)
    assert compute_variance_ratio([bayer, scale_signal(white, factor)], NOISE.at(24), 60) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("method", ["lite", "live", "classical"])
def test_the_level_of_a_constant_white_frame_has_no_effect(method):
    (bayer, _), _ = simulate_capture(data.astronaut()[:256, :256], gain=42)
    expected = rgbwfuse.fuse(bayer, np.full_like(bayer, LEVELS.black), method)
    for level in (0, 500, 1023):
        np.testing.assert_array_equal(rgbwfuse.fuse(bayer, np.full_like(bayer, level), method), expected)


def test_an_absent_white_frame_is_equivalent_to_a_constant_one():
    (bayer, _), _ = simulate_capture(data.astronaut()[:256, :256], gain=42)
    sensor = make_sensor().with_cell("GB/RG", "binned")
    expected = rgbwfuse.fuse(bayer, np.full_like(bayer, 500), sensor=sensor)
    np.testing.assert_array_equal(rgbwfuse.fuse(bayer, sensor=sensor), expected)


def test_a_constant_white_frame_reaches_a_network_as_zeros():
    class AddWhite(torch.nn.Module):
        def forward(self, bayer, white):
            return bayer + 100 * white

    (bayer, _), _ = simulate_capture(data.astronaut()[:128, :128], gain=24)
    fused = rgbwfuse.fuse(bayer, np.full_like(bayer, 500), AddWhite(), sensor=make_sensor(black=63.5))
    np.testing.assert_array_equal(fused, bayer)


@pytest.mark.parametrize("method", ["lite", "classical"])
def test_a_constant_white_frame_does_not_change_the_brightness(shared, method):
    (bayer, _), ground_truth = read_crop(61, gain=42)
    fused = rgbwfuse.fuse(bayer, np.full_like(bayer, LEVELS.black), method)
    assert fused.mean() - LEVELS.black == pytest.approx(ground_truth.mean() - LEVELS.black, rel=0.05)
    assert compute_raw_psnr(fused, ground_truth) > compute_raw_psnr(bayer, ground_truth) + 6


def test_the_tracker_follows_the_bayer_frame_if_white_is_constant():
    tracker = NoiseTracker()
    for gain in (24, 42):
        (bayer, _), _ = simulate_capture(data.astronaut(), gain=gain)
        tracked = tracker(RgbwFrame(bayer, np.full_like(bayer, 500)))
        assert tracked.variance(60) == pytest.approx(NOISE.at(gain).variance(60), rel=0.15)
