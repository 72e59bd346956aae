import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rgbwfuse import BayerPattern, MosaicFrame, NoiseModel, RgbwError, RgbwFrame, estimate_noise, read_noise
from rgbwfuse.estimation.cfa_detection import is_mosaic
from rgbwfuse.sensor.layout import CfaLayout
from rgbwfuse.sensor.noise import apply_anscombe, invert_anscombe
from rgbwfuse.sensor.pattern import DIHEDRAL_TRANSFORMS
from rgbwfuse.simulation.augmentation import apply_cutmix
from tests.support import LEVELS

GBRG = CfaLayout.from_bayer_pattern(BayerPattern.GBRG)
patterns, flips, halves = st.sampled_from(list(BayerPattern)), st.sampled_from(DIHEDRAL_TRANSFORMS), st.integers(3, 9)


def make_bayer_frame(pattern, rows, columns):
    return pattern.mosaic(np.broadcast_to([400, 200, 300], (2 * rows, 2 * columns, 3)))


@given(patterns, flips, halves, halves)
def test_transform_pattern_matches_the_transformed_frame(pattern, flip, rows, columns):
    mosaic = make_bayer_frame(pattern, rows, columns)
    moved, after = flip.apply(mosaic), flip.transform_pattern(pattern)
    assert (moved[:2, :2] == make_bayer_frame(after, 1, 1)).all()
    assert CfaLayout.from_bayer_pattern(after).find_transforms_to(GBRG)[0].crop(moved)[:2, :2].tolist() == [
        [200, 300],
        [400, 200],
    ]


@given(patterns, st.integers(0, 3), st.integers(0, 3))
def test_shifted_matches_the_cropped_frame(pattern, top, left):
    assert (
        make_bayer_frame(pattern, 4, 4)[top:, left:][:2, :2] == make_bayer_frame(pattern.shifted(top, left), 1, 1)
    ).all()


@given(flips, halves, halves)
def test_augmentation_keeps_the_phase_and_the_marker_aligned(flip, rows, columns):
    bayer = make_bayer_frame(BayerPattern.GBRG, rows, columns)
    planes = np.stack([bayer, np.full_like(bayer, 500), bayer], -1)
    planes[3, 2] = 999
    moved = next(transform for transform in GBRG.find_transforms_to(GBRG) if transform.dihedral == flip).crop(planes)
    marks = np.argwhere(moved == 999)
    assert len(marks) == 3 and len(np.unique(marks[:, :2], axis=0)) == 1
    assert (marks[0, :2] % 2).tolist() == [1, 0]
    unmarked = np.where(moved == 999, 400, moved)
    assert (unmarked[..., 0] == make_bayer_frame(BayerPattern.GBRG, len(moved) // 2, moved.shape[1] // 2)).all()


def test_cutmix_pastes_whole_cells_into_every_plane():
    mixed = apply_cutmix(np.zeros((3, 16, 16)), np.ones((3, 16, 16)), 4, np.random.default_rng(0))
    assert 0 < mixed.mean() < 1
    assert (mixed == mixed[:1, ::4, ::4].repeat(4, 1).repeat(4, 2)).all()


def test_normalizing_keeps_noise_below_black():
    levels, raw = LEVELS, NoiseModel(0, 400).sample(np.full((400, 400), 64), np.random.default_rng(0), LEVELS)
    assert abs(levels.to_unit(raw).mean() * 959) < 0.2
    assert levels.to_unit(raw, clip=True).mean() * 959 == pytest.approx(7.98, abs=0.15)
    assert levels.to_codes(levels.to_unit(np.arange(1024))).tolist() == list(range(1024))


def test_binning_takes_the_diagonals_and_rounds_halves_to_even():
    mosaic = np.array([[10, 1, 20, 3], [2, 11, 4, 21], [30, 5, 40, 7], [6, 31, 8, 41]], np.uint16)
    bayer, white = MosaicFrame(mosaic).binned().planes
    assert bayer.tolist() == [[2, 4], [6, 8]] and white.tolist() == [[10, 20], [30, 40]]


def test_a_mosaic_is_distinguished_from_a_bayer_frame():
    cell = np.array([[500, 200, 500, 120], [200, 500, 120, 500], [500, 150, 500, 200], [150, 500, 200, 500]])
    assert is_mosaic(np.tile(cell, (4, 4)))
    assert not is_mosaic(make_bayer_frame(BayerPattern.GBRG, 8, 8))


@pytest.mark.parametrize("poisson", [False, True])
def test_noise_has_the_stated_variance_and_follows_its_seed(poisson):
    model, clean = read_noise("mipi").at(24), np.full((300, 300), 264.0)
    arrays = [model.sample(clean, np.random.default_rng(1), poisson=poisson) for _ in range(2)]
    tensor = model.sample_tensor(torch.tensor(clean), torch.Generator().manual_seed(1), poisson=poisson).numpy()
    assert (arrays[0] == arrays[1]).all()
    for noisy in (arrays[0], tensor):
        assert noisy.mean() == pytest.approx(264, abs=0.3)
        assert noisy.var() == pytest.approx(1.544 * 200 + 11.7, rel=0.02)


@pytest.mark.parametrize("gain", [0, 12, 24, 33, 42, 48])
def test_the_presets_follow_the_measured_curve(gain):
    g, full, binned = 10 ** (gain / 20), read_noise("mipi").at(gain), read_noise("mipi-binned").at(gain)
    assert (full.shot, full.read) == pytest.approx((0.0971 * g, 0.0382 * g * g + 2.1), rel=0.01)
    assert binned == full.times(0.5)


@given(st.floats(-60, 960), st.floats(0, 20), st.floats(0.1, 700))
def test_invert_anscombe_inverts_apply_anscombe(signal, shot, read):
    assert invert_anscombe(apply_anscombe(np.array(signal), shot, read), shot, read) == pytest.approx(signal, abs=1e-6)


@pytest.mark.parametrize("gain", [24, 42])
def test_noise_is_estimated_through_texture(gain):
    rng, model = np.random.default_rng(0), read_noise("mipi").at(gain)
    light = np.linspace(30, 400, 192) * rng.uniform(0.8, 1.2, (128, 192))
    estimate = estimate_noise(RgbwFrame(model.sample(64 + light, rng), model.sample(64 + 2 * light, rng)))
    assert estimate.variance(np.array(100)) == pytest.approx(model.variance(np.array(100)), rel=0.2)


@pytest.mark.parametrize(
    ("bayer", "cause"),
    [
        (np.zeros((4, 4)), "integer"),
        (np.zeros((3, 4), int), "even"),
        (np.full((4, 4), 1024), "over the white"),
        (np.zeros((4, 6), int), "6x4"),
    ],
)
def test_a_frame_is_checked_when_built(bayer, cause):
    with pytest.raises(RgbwError, match=cause):
        RgbwFrame(bayer, np.zeros((4, 4), int))
