"""Starting from trained weights, and training on clips."""

from unittest import mock

import numpy as np
import pytest
import torch

import rgbwfuse
from rgbwfuse import Augmentation, PatchDataset, Sampling
from rgbwfuse.networks.checkpoint import ModelInfo, load_model, save_model
from rgbwfuse.networks.live import Live
from rgbwfuse.networks.pretrained import find_pretrained_weights
from rgbwfuse.training.finetune import FINETUNE_LEARNING_RATE, apply_finetune_defaults
from rgbwfuse.training.patch_reuse import sample_reused_patches
from rgbwfuse.training.recipe import load_recipe
from rgbwfuse.training.setup import build_initial_model
from tests.support import FAST_TRAINING_SETTINGS, ROOT, run_cli_expecting_error

TINY_NETWORK = {"network.widths": [8, 8, 8], "network.encoders": [1, 1, 1], "network.decoders": [1, 1]}


def read_recipe(run):
    return load_recipe(run.folder / "settings.toml")


def test_the_initial_weights_stay_best_if_training_degrades_them(photos, tmp_path):
    settings = FAST_TRAINING_SETTINGS | {
        "init": "lite",
        "optimizer.lr": 0.03,
        "validation.patches": 2,
        "validation.patch": 64,
    }
    run = rgbwfuse.train("lite", tmp_path / "run", photos, settings=settings | {"validation.times": 1})
    start, end = run.log[0], run.log[-1]
    assert start["step"] == 0 and start["PSNR"] > end["PSNR"] and any(name.startswith("M4") for name in run.best)
    (best, info), shipped = load_model(run.model), load_model(find_pretrained_weights("lite")["fusion"])[0]
    assert info.step == 0 and all(map(torch.equal, best.parameters(), shipped.parameters(), strict=True))
    rgbwfuse.curves(run.folder, tmp_path / "curves.png")


def test_fine_tuning_inherits_the_checkpoints_loss_and_augmentation_at_a_low_rate(photos, tmp_path):
    loss_settings = {"loss.isp.ssim": 3, "loss.isp.psnr": 1, "augment.stuck": 0.01, "augment.row_noise": 0.2}
    first = rgbwfuse.train(
        "lite", tmp_path / "first", photos, settings=FAST_TRAINING_SETTINGS | TINY_NETWORK | loss_settings
    )
    assert read_recipe(first).optimizer.lr > 10 * FINETUNE_LEARNING_RATE
    network, info = load_model(first.model)
    info.lessons["loss"]["isp"] |= {"lpips": 1, "trap:loss": 1}
    save_model(tmp_path / "m.safetensors", network, info)

    def run_finetuning(name, **settings):
        init = {"init": tmp_path / "m.safetensors"}
        return read_recipe(
            rgbwfuse.train("lite", tmp_path / name, photos, settings=FAST_TRAINING_SETTINGS | init | settings)
        )

    recipe = run_finetuning("default", **{"augment.stuck": 0})
    assert (recipe.optimizer.lr, recipe.loss.isp) == (FINETUNE_LEARNING_RATE, {"ssim": 3, "psnr": 1})
    assert (recipe.augment.stuck, recipe.augment.row_noise) == ((0, 0), (0.2, 0.2))
    recipe = run_finetuning("stated", **{"optimizer.lr": 0.002, "loss.raw.l1": 1})
    assert (recipe.optimizer.lr, recipe.loss.raw, recipe.loss.isp) == (0.002, {"l1": 1}, {})
    recipe = run_finetuning("another-task", **{"data.track": "rgbw-remosaic"})
    assert recipe.optimizer.lr > 10 * FINETUNE_LEARNING_RATE and recipe.network["remosaic"]


@pytest.mark.parametrize(
    ("device", "overrides", "expected"),
    [("cpu", {}, "malvar"), ("cuda", {}, "net"), ("cpu", {"loss.demosaic": "net"}, "net")],
)
def test_demosaicnet_is_inherited_only_on_an_accelerator(device, overrides, expected):
    info = ModelInfo(method="lite", lessons={"loss": {"isp": {"ssim": 3}, "demosaic": "net"}})
    recipe = load_recipe("lite", overrides)
    loss = apply_finetune_defaults(recipe, info, rgbwfuse.read_sensor("fusion"), torch.device(device)).loss
    assert (loss.demosaic, loss.isp) == (expected, {"ssim": 3})


@pytest.mark.parametrize("sensor", ["fusion", "rgbw-remosaic"])
def test_the_initial_checkpoint_is_read_once(sensor):
    recipe = load_recipe("lite", {"init": "lite-fusion"})
    with mock.patch("rgbwfuse.training.setup.load_model", wraps=load_model) as loader:
        model, recipe = build_initial_model(recipe, rgbwfuse.read_sensor(sensor), torch.device("cpu"), use_init=True)
    assert loader.call_count == 1
    assert model.network.config.remosaic == recipe.network["remosaic"] == (sensor != "fusion")
    torch.testing.assert_close(
        model.network.state_dict(), load_model(find_pretrained_weights("lite")["fusion"])[0].state_dict()
    )


def test_live_learns_its_gate_from_clips_by_default(photos, dataset, tmp_path):
    settings = (
        FAST_TRAINING_SETTINGS | TINY_NETWORK | {"validation.patches": 1, "validation.patch": 32, "validation.times": 1}
    )
    run = rgbwfuse.train("live", tmp_path / "run", photos, settings=settings)
    stills = rgbwfuse.train("live", tmp_path / "stills", photos, settings=settings | {"data.frames": 1})
    gates = (load_model(trained.model)[0].gate[0].weight for trained in (run, stills))
    assert read_recipe(run).data.frames > 1 and not torch.equal(*gates)
    assert "photographs alone" in run_cli_expecting_error("train", "live", "--data", dataset, "--out", tmp_path / "x")
    assert "keeps none" in run_cli_expecting_error(
        "train", "lite", "--data", photos, "--out", tmp_path / "x", "--set", "data.frames=4"
    )


@pytest.mark.parametrize("between", [0, 2])
def test_the_loss_is_taken_on_the_ends_of_a_clip_and_frames_between(between, photos, tmp_path, monkeypatch):
    scored, real = [], Live.forward
    monkeypatch.setattr(Live, "forward", lambda *arguments: scored.append(arguments[-1]) or real(*arguments))
    settings = FAST_TRAINING_SETTINGS | TINY_NETWORK | {"steps": 1, "data.frames": 5, "data.scored_between": between}
    rgbwfuse.train("live", tmp_path / "run", photos, settings=settings)
    assert (scored[-1][0], scored[-1][-1], len(scored[-1])) == (0, 4, 2 + between)


def test_clips_are_still_or_move_and_their_defective_pixels_are_fixed(photos):
    flaws = Augmentation(stuck=0.01, grain=0, cuts=0)
    clips = PatchDataset(photos, Sampling(patch=32, frames=5, gains=[24]), flaws)
    items = [clips[index] for index in range(30)]
    assert items[0]["truth"].shape == items[0]["white"].shape == (5, 32, 32)
    still = [torch.equal(item["truth"][0], item["truth"][-1]) for item in items]
    assert 2 <= sum(still) <= 12
    errors = min((item for item in items), key=lambda item: item["truth"].max())
    errors = errors["bayer"] - errors["truth"]
    assert (errors > 0.3).any() and ((errors > 0.3) == (errors[0] > 0.3)).all() and (errors[0] != errors[1]).any()


def test_glints_and_darkness_reach_the_truth(photos):
    def sample_targets(**settings):
        patches = PatchDataset(photos, Sampling(patch=32), Augmentation(darkness=1, no_grain=1, **settings))
        return torch.stack([patches[index]["truth"] for index in range(12)]).flatten(1)

    assert (sample_targets().max(1).values == 0).any()
    lit = sample_targets(glints=1)
    assert (lit.max(1).values > 0).all() and (lit.max(1).values > 20 * lit.median(1).values).any()


def test_reused_patches_stay_whole_and_are_drawn_about_as_often_as_asked():
    values = torch.arange(6000.0)
    new_batches = torch.stack([values, -values], 1).split(2)
    batches = torch.stack(list(sample_reused_patches(new_batches, 8, torch.device("cpu"), 0)))
    assert batches.shape == (3000, 8, 2)
    assert torch.equal(batches[..., 0], -batches[..., 1])
    uses = np.bincount(batches[..., 0].flatten().int())[2000:4000]
    assert uses.mean() == pytest.approx(4, abs=0.3) and uses.max() < 16


@pytest.mark.parametrize("name", ["lite", "lite-bayer", "lite-quad", "lite-remosaic", "live", "large"])
def test_the_shipped_recipes_run(name, photos, tmp_path):
    settings = FAST_TRAINING_SETTINGS | {"steps": 1, "data.generated": 0, "data.patch": 64, "loss.lpips": "alex"}
    assert rgbwfuse.train(ROOT / f"baselines/{name}.toml", tmp_path / "run", photos, settings=settings).finished
