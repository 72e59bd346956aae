"""The values of losses, optimizer updates and augmentations."""

import numpy as np
import pytest
import torch

import rgbwfuse
from rgbwfuse import Augmentation, BayerPattern, PatchDataset, Sampling
from rgbwfuse.isp.pipeline import build_demosaic
from rgbwfuse.networks.task_adapter import TaskAdapter
from rgbwfuse.runtime.distributed import DistributedContext
from rgbwfuse.sensor.sensor import FUSION_LAYOUT
from rgbwfuse.training.losses import CompositeLoss
from rgbwfuse.training.optimizers import Muon
from rgbwfuse.training.recipe import Loss, load_recipe
from rgbwfuse.training.step import TrainingState
from tests.support import LEVELS, OwnNet
from tests.training.step_support import CPU, flatten_weights


def make_batch(truth):
    color_profile = {"gains": torch.ones(1, 3), "ccm": torch.eye(3)[None]}
    return {
        "truth": truth,
        "bayer": truth + 0.1,
        "white": truth,
        "noise": torch.zeros(1, 2),
        "grain": torch.zeros(1, 2),
    } | color_profile


FLAT, BRIGHTER = (0.3 + 0.001) ** (1 / 2.2), (0.4 + 0.001) ** (1 / 2.2)


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ({"raw": {"l1": 2}}, 0.2),
        ({"raw": {"charbonnier": 1}}, (0.01 + 1e-6) ** 0.5),
        ({"raw": {"psnr": 1, "l1": 10}}, -19),
        ({"isp": {"l1": 1}}, BRIGHTER - FLAT),
        ({"isp": {"ssim": 100}}, 100 * (BRIGHTER - FLAT) ** 2 / (BRIGHTER**2 + FLAT**2 + 1e-4)),
        ({"isp": {"texture": 1}}, 0),
    ],
    ids=str,
)
def test_each_loss_has_its_value(terms, expected):
    batch = make_batch(torch.full((1, 1, 32, 32), 0.3))
    assert CompositeLoss(Loss.parse(terms), CPU)(batch["bayer"], batch).item() == pytest.approx(
        expected, rel=0.01, abs=1e-4
    )


def test_the_texture_loss_matches_energy_at_any_position():
    truth, other = 0.3 + 0.03 * torch.randn(2, 1, 1, 64, 64, generator=torch.Generator().manual_seed(0))
    composite_loss = CompositeLoss(Loss.parse({"isp": {"texture": 1}}), CPU)
    right, smooth, rough = (composite_loss(0.3 + (other - 0.3) * size, make_batch(truth)) for size in (1, 0.3, 3))
    assert 5 * right < min(smooth, rough)


def test_the_grain_loss_matches_energy_in_each_color_and_ignores_axis_aligned_edges():
    grain, other = 0.01 * torch.randn(2, 1, 1, 64, 64, generator=torch.Generator().manual_seed(0))
    scene = torch.tensor([[0.5, 0.2], [0.3, 0.5]]).tile(32, 32) + 0.2 * (torch.arange(64) > 30)
    composite_loss, batch = CompositeLoss(Loss.parse({"raw": {"grain": 1}}), CPU), make_batch(scene + grain)
    no_blue = torch.tensor([[1, 0], [1, 1]]).tile(32, 32)
    right, smooth, rough, uneven = (composite_loss(scene + other * size, batch) for size in (1, 0.3, 3, no_blue))
    assert 5 * right < min(smooth, rough, uneven)
    assert composite_loss(0.4 + grain, batch) == pytest.approx(0, abs=1e-6)


def test_the_grain_loss_finds_noise_in_a_blown_highlight_but_not_above_white():
    composite_loss, white = CompositeLoss(Loss.parse({"raw": {"grain": 1}}), CPU), torch.ones(1, 1, 16, 16)
    noise = 0.02 * torch.rand(white.shape, generator=torch.Generator().manual_seed(0))
    assert (
        composite_loss(white - noise, make_batch(white)) > 5 and composite_loss(white + noise, make_batch(white)) == 0
    )


def test_the_grid_loss_distinguishes_a_pattern_from_noise_and_from_a_cast():
    truth, composite_loss = torch.full((1, 1, 64, 64), 0.3), CompositeLoss(Loss.parse({"raw": {"grid": 1}}), CPU)
    noise = 0.02 * torch.randn(1, 1, 64, 64, generator=torch.Generator().manual_seed(0))
    errors = noise, noise[..., :4, :4].tile(16, 16), torch.tensor([[0.02, 0.01], [-0.01, 0.02]]).tile(32, 32)
    random, regular, cast = (composite_loss(truth + error, make_batch(truth)).item() for error in errors)
    assert random == pytest.approx(13 / 256, rel=0.25) and regular > 0.6 and cast < 1e-6


def test_the_lpips_term_can_look_at_fewer_patches_layers_and_pixels(official):
    truth = 0.3 + 0.05 * torch.rand(2, 1, 128, 128, generator=torch.Generator().manual_seed(0))
    fine = 0.03 * torch.tensor([[1.0, -1], [-1, 1]]).repeat_interleave(2, 0).repeat_interleave(2, 1).tile(32, 32)

    def compute_loss(error, **settings):
        composite_loss = CompositeLoss(Loss.parse({"isp": {"lpips": 1}} | settings), CPU)
        return composite_loss(truth + error, make_batch(truth)).item()

    assert 0 < compute_loss(fine, lpips_layers=1) < compute_loss(fine, lpips_layers=3) < compute_loss(fine)
    assert compute_loss(fine, lpips_shrink=4) < compute_loss(fine) / 10
    second_only = fine * torch.tensor([0, 1]).view(2, 1, 1, 1)
    assert compute_loss(second_only, lpips_share=0.5) < 1e-6 < compute_loss(second_only)


def test_a_patch_too_small_for_the_lpips_term_is_rejected():
    with pytest.raises(rgbwfuse.RgbwError, match=r"data\.patch must be at least 64"):
        load_recipe("lite", {"data.patch": 48, "loss.isp.lpips": 1, "loss.lpips_shrink": 2})


def build_state(**settings):
    torch.manual_seed(0)
    recipe = load_recipe("tests.support:OwnNet", {f"optimizer.{key}": value for key, value in settings.items()})
    return TrainingState(TaskAdapter(OwnNet(), FUSION_LAYOUT), recipe, CPU, DistributedContext())


def test_the_ema_lags_the_weights():
    state = build_state(average=0.9)
    before = flatten_weights(state.network)
    state.step([make_batch(torch.rand(1, 1, 32, 32))], 0.1, 1000)
    moved = flatten_weights(state.network) - before
    assert moved.abs().max() > 0.01 and torch.allclose(
        flatten_weights(state.ema_network), before + 0.1 * moved, atol=1e-6
    )


def test_gradients_are_clipped():
    def compute_norm(clip):
        state = build_state(clip=clip)
        state.step([make_batch(torch.rand(1, 1, 32, 32))], 0.1, 0)
        return torch.cat([parameter.grad.flatten() for parameter in state.network.parameters()]).norm().item()

    assert compute_norm(0) > 0.1 and compute_norm(0.01) == pytest.approx(0.01, rel=1e-3)


def test_muon_takes_an_orthogonal_step_of_adamws_size_with_momentum_and_decay():
    generator = torch.Generator().manual_seed(0)
    first, second = torch.randn(2, 16, 64, generator=generator) * torch.linspace(1, 5, 16)[:, None]
    weight = torch.nn.Parameter(torch.ones(16, 64))
    muon = Muon([weight], momentum=0.9, weight_decay=0.5)
    for gradient, direction in ((first, first), (second, 0.19 * second + 0.081 * first)):
        before, weight.grad = weight.detach().clone(), gradient
        muon.step(torch.tensor(0.1), torch.tensor(True))
        step = (0.95 * before - weight.detach()) / (0.1 * 0.2 * 8)
        left, _, right = torch.linalg.svd(direction, full_matrices=False)
        scales = left.T @ step @ right.T
        assert (scales - scales.diag().diag()).abs().max() < 1e-3
        assert scales.diag().min() > 0.65 and scales.diag().max() < 1.25


@pytest.fixture
def slope(tmp_path):
    """Brighter to the right, and far brighter downward, so that the eight dihedral transforms differ."""
    rgbwfuse.write_bin(tmp_path / "a.bin", 100 + np.add.outer(5 * np.arange(96), 2 * np.arange(96)))
    return tmp_path / "a.bin"


@pytest.mark.parametrize(("flips", "count"), [(True, 8), (False, 1)])
def test_the_loader_flips(slope, flips, count):
    targets = (
        item["truth"][0] for item in PatchDataset(slope, Sampling(patch=16), Augmentation(flips=flips), length=60)
    )
    steps = {tuple((LEVELS.span * (truth[[2, 0], [0, 2]] - truth[0, 0])).round().tolist()) for truth in targets}
    assert len(steps) == count


@pytest.mark.parametrize("flips", [True, False])
def test_the_loader_flips_photographs(tmp_path, flips):
    from rgbwfuse.formats.image import encode_image

    (tmp_path / "a.png").write_bytes(
        encode_image(np.tile(np.arange(60, 188, dtype=np.uint8)[:, None, None], (1, 128, 3)))
    )
    patches = PatchDataset(tmp_path, Sampling(patch=32), Augmentation(flips=flips), length=20)
    assert all(item["truth"][0, 16:].mean() > 1.05 * item["truth"][0, :16].mean() for item in patches) != flips


@pytest.mark.parametrize("probability", [0, 1])
def test_the_loader_pastes_patches(slope, probability):
    patches = PatchDataset(slope, Sampling(patch=16), Augmentation(cutmix=probability), length=20)
    seams = sum(bool(item["truth"].diff(n=2).abs().max() > 1e-4) for item in patches)
    assert seams >= 15 if probability else seams == 0


def test_malvar_has_the_published_filters():
    def compute_response(row, column):
        impulse = torch.zeros(1, 1, 12, 12)
        impulse[..., row, column] = 8
        return build_demosaic("malvar", BayerPattern.RGGB, impulse.device)(impulse)[0]

    def get_filter(row, column, color):
        return [
            [compute_response(row + y, column + x)[color, row, column].item() for x in range(-2, 3)] for y in range(3)
        ]

    assert get_filter(6, 6, 1) == [[-1, 2, 4, 2, -1], [0, 0, 2, 0, 0], [0, 0, -1, 0, 0]]
    assert get_filter(6, 7, 0) == [[-1, 4, 5, 4, -1], [0, -1, 0, -1, 0], [0, 0, 0.5, 0, 0]]
    assert get_filter(6, 6, 2) == [[-1.5, 0, 6, 0, -1.5], [0, 2, 0, 2, 0], [0, 0, -1.5, 0, 0]]


def test_classical_keeps_the_two_greens_together(monkeypatch):
    from rgbwfuse.inference import classical

    drifted = LEVELS.to_unit(np.tile([[302, 200], [200, 298]], (16, 16)))
    monkeypatch.setattr(classical, "denoise_planes", lambda *arguments, **options: drifted)
    flat = np.full((32, 32), 300)
    fused = rgbwfuse.fuse(flat, flat, "classical", noise=rgbwfuse.NoiseModel(12, 600))
    assert (fused == np.tile([[300, 200], [200, 300]], (16, 16))).all()
