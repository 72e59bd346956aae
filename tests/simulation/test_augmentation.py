"""Each variation of the simulator has the effect that its setting describes."""

import numpy as np
import pytest
import torch

from rgbwfuse import Augmentation, PatchDataset, Sampling, read_sensor
from rgbwfuse.formats.image import encode_image
from rgbwfuse.simulation.augmentation import augment_image, augment_white, decode_photo, resize_photo
from rgbwfuse.simulation.capture import CaptureConditions, simulate_from_photo, to_linear

BLACK = 64


def make_rng(seed=0):
    return np.random.default_rng(seed)


def make_white_frame():
    return make_rng().integers(BLACK, 1000, (1, 16, 16)).astype(np.float32)


def test_highlights_expand_bright_values_only():
    pixels = np.repeat(np.uint8([[60, 255]])[..., None], 3, 2)
    gains = np.array([decode_photo(pixels, Augmentation(highlights=1), make_rng(seed)) for seed in range(20)])
    gains /= to_linear(pixels)
    assert gains[:, 0, 0] == pytest.approx(1, abs=1e-3)
    assert gains[:, 0, 1].min() > 1.4
    assert gains[:, 0, 1].max() > 10


def test_tone_varies_the_gamma_and_keeps_gray_neutral():
    gray = np.full((1, 1, 3), 64, np.uint8)
    decoded = np.array([decode_photo(gray, Augmentation(tone=1), make_rng(seed))[0, 0] for seed in range(20)])
    gammas = np.log(decoded[:, 0]) / np.log(64.5 / 256)
    assert np.ptp(decoded, 1).max() < 1e-6
    assert 1.9 <= gammas.min() < 2.1 < 2.3 < gammas.max() <= 2.5


@pytest.mark.parametrize(("rotation", "is_tilted"), [(0, False), (1, True)])
def test_rotation_tilts_a_vertical_edge(rotation, is_tilted):
    edge = np.zeros((32, 32, 3), np.float32)
    edge[:, 16:] = 1
    images = [resize_photo(edge, 48, Augmentation(rotation=rotation), make_rng(seed)) for seed in range(8)]
    assert (max(np.ptp(image, 0).max() for image in images) > 0.5) == is_tilted


def test_chirps_replace_the_image_with_stripes_and_some_are_uniform_in_each_block():
    flat = np.full((64, 64, 3), 0.5, np.float32)
    images = np.array([augment_image(flat, Augmentation(chirps=1), make_rng(seed)) for seed in range(12)])
    assert images.shape == (12, *flat.shape) and images.min() >= 0 and (images.std((1, 2)) > 0).all()
    is_block_uniform = (images[:, ::2, ::2] == images[:, 1::2, 1::2]).all((1, 2, 3))
    assert is_block_uniform.any() and not is_block_uniform.all()


def test_a_missing_white_frame_is_constant_at_black():
    assert (augment_white(make_white_frame(), BLACK, Augmentation(missing_white=1), make_rng()) == BLACK).all()


def test_a_shifted_white_frame_moves_by_one_pixel_in_any_direction():
    white, shifts = make_white_frame(), set()
    for seed in range(60):
        shifted = augment_white(white, BLACK, Augmentation(shifted_white=1), make_rng(seed))
        shifts |= {
            (y, x) for y, x in np.ndindex(3, 3) if (shifted[:, 1:-1, 1:-1] == white[:, y : y + 14, x : x + 14]).all()
        }
    assert shifts == set(np.ndindex(3, 3)) - {(1, 1)}


def test_dim_white_lowers_the_white_frame_of_the_loader(photos):
    def compute_median_ratio(probability):
        patches = PatchDataset(photos, Sampling(patch=32, gains=[6]), Augmentation(dim_white=probability), length=60)
        return torch.stack([item["white"].mean() / item["bayer"].mean() for item in patches]).median()

    assert compute_median_ratio(1) < 0.6 * compute_median_ratio(0)


def test_prefer_detail_samples_textured_photographs_more_often(tmp_path):
    (tmp_path / "flat.png").write_bytes(encode_image(np.full((96, 96, 3), 128, np.uint8)))
    (tmp_path / "textured.png").write_bytes(encode_image(make_rng().integers(0, 256, (96, 96, 3), np.uint8)))

    def compute_textured_fraction(prefer_detail):
        sampling = Sampling(patch=16, prefer_detail=prefer_detail)
        patches = PatchDataset(tmp_path, sampling, Augmentation(grain=0), length=200)
        return np.mean([bool(item["truth"][0, ::2, ::2].std() > 1e-4) for item in patches])

    assert compute_textured_fraction(False) == pytest.approx(1 / 2, abs=0.1)
    assert compute_textured_fraction(True) == pytest.approx(7 / 8, abs=0.07)


def test_each_pixel_saturates_before_binning():
    sensor, scene = read_sensor("fusion"), np.zeros((16, 16, 3), np.float32)
    scene[::2] = 100
    conditions = CaptureConditions.sample(np.full(3, 0.2), make_rng())
    white = conditions.simulate_capture(scene, sensor, make_rng(), grain=0).base_planes[1]
    assert white == pytest.approx((sensor.white + sensor.black) / 2, rel=0.05)


def test_the_residual_noise_of_a_mosaic_correlates_with_its_ground_truth():
    capture = simulate_from_photo(np.full((256, 256, 3), 150, np.uint8), read_sensor("rgbw-remosaic"), make_rng())
    white_sites = np.s_[::4, ::4]
    assert (
        0.45 < np.corrcoef(capture.truth[white_sites].ravel(), capture.base_planes[0][white_sites].ravel())[0, 1] < 0.85
    )
