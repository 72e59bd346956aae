"""What a paper needs: custom losses and networks, tensor metrics, costs, curves and third-party weights."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F

import rgbwfuse
from rgbwfuse import RgbwError
from rgbwfuse.inference.cost import measure_network_cost
from rgbwfuse.metrics.psnr import compute_psnr
from rgbwfuse.metrics.ssim import compute_ssim
from rgbwfuse.networks.checkpoint import load_model
from rgbwfuse.networks.registry import NETWORKS
from rgbwfuse.networks.state_dict import infer_config
from rgbwfuse.training import curves as plots
from tests.support import (
    BASELINE_NAMES,
    FAST_TRAINING_SETTINGS,
    LEVELS,
    OwnNet,
    as_options,
    make_synthetic_pair,
    run_cli,
    run_cli_expecting_error,
)

FUSION = rgbwfuse.read_sensor("fusion")
OWN_COST = {"parameters": 2 * 4 * 9 + 4 + 4 + 1, "multiply-adds per pixel": 2 * 4 * 9 + 4}
NETWORK_PATH = f"{__name__}:NoiseConditionedNet"
recorded_arguments = []


class NoiseConditionedNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(1))

    def forward(self, bayer, white, noise):
        recorded_arguments.append(noise)
        return bayer + self.offset


class DataDependentNet(OwnNet):
    def forward(self, bayer, white):
        return super().forward(bayer, white) * (1 / bayer.max().item())


class AttentionNet(nn.Module):
    """One transformer layer among the 16 pixels of each 4x4 window."""

    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, bayer, white):
        tokens = F.pixel_unshuffle(bayer, 4).flatten(2)[0].T[..., None].expand(-1, -1, 8).contiguous()
        return bayer + self.layer(tokens).mean()


def compute_darkness_loss(prediction, target):
    recorded_arguments.append((prediction.shape, target.shape))
    return 5 - prediction


def compute_detached_loss(prediction, target):
    return (prediction - target).abs().mean().item()


@pytest.fixture(autouse=True)
def _clear_recorded_arguments():
    recorded_arguments.clear()


@pytest.mark.parametrize(("table", "channels"), [("raw", 1), ("isp", 3)])
def test_a_custom_loss_drives_training(table, channels, photos, tmp_path):
    (tmp_path / "r.toml").write_text(
        f'method = "{NETWORK_PATH}"\nloss.{table} = {{ "tests.workflows.test_paper:compute_darkness_loss" = 2 }}'
    )
    trained = rgbwfuse.train(tmp_path / "r.toml", tmp_path / "run", photos, settings=FAST_TRAINING_SETTINGS)
    assert ((4, channels, 32, 32),) * 2 in [shapes for shapes in recorded_arguments if isinstance(shapes, tuple)]
    assert 8 < trained.log[0]["loss"] < 10
    assert load_model(trained.model, NETWORK_PATH)[0].offset > 0.002


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("compute_detached_loss", "computed from the prediction"),
        ("NoiseConditionedNet", "is a function"),
        ("no", "be imported"),
    ],
)
def test_an_invalid_custom_loss_is_named(name, cause, photos, tmp_path):
    with pytest.raises(RgbwError, match=f"test_paper:{name}: .*{cause}"):
        rgbwfuse.train(
            NETWORK_PATH,
            tmp_path,
            photos,
            settings=FAST_TRAINING_SETTINGS | {"loss.raw": {f"{__name__}:{name}": 1}},
        )


def test_a_network_that_names_noise_gets_it_in_training_and_fusing(dataset, tmp_path):
    expected = torch.tensor([[12.19 / 959, 607 / 959**2]])
    assert torch.allclose(rgbwfuse.noise_tensor(42), expected)
    exact = {"data.noise": "mipi", "data.gains": [42], "data.gain_spread": 0, "data.variance": [1, 1]}
    trained = rgbwfuse.train(NETWORK_PATH, tmp_path, dataset, settings=FAST_TRAINING_SETTINGS | exact)
    assert recorded_arguments[-1].shape == (4, 2)
    assert torch.allclose(recorded_arguments[-1], expected)
    inputs = rgbwfuse.read_dataset(dataset)
    fuser = rgbwfuse.load_fuser(NETWORK_PATH, trained.model)
    frame = inputs.frame(inputs.scenes[0], 42)
    rgbwfuse.fuse(frame, method=fuser, noise="mipi", gain=42)
    assert torch.allclose(recorded_arguments[-1], expected)
    rgbwfuse.fuse(frame, method=fuser)
    assert not torch.equal(recorded_arguments[-1], expected)
    assert torch.allclose(recorded_arguments[-1], expected, rtol=0.5)


def test_added_noise_has_the_stated_variance_and_integer_raw_values():
    clean, noise = torch.full((2, 1, 200, 200), 0.3), rgbwfuse.noise_tensor(torch.tensor([24, 42]))
    noisy, again = (rgbwfuse.add_noise(clean, noise, torch.Generator().manual_seed(0)) for _ in range(2))
    raw_values, signal = noisy * 959 + 64, 0.3 * 959
    assert torch.equal(noisy, again)
    assert (raw_values - raw_values.round()).abs().max() < 1e-3
    assert raw_values.var((1, 2, 3)).tolist() == pytest.approx([1.544 * signal + 11.7, 12.19 * signal + 607], rel=0.03)
    assert rgbwfuse.add_noise(clean * 0, noise[1:]).min() == pytest.approx(-64 / 959)
    sensor_12_bit = FUSION.with_levels(rgbwfuse.RawLevels(256, 4095))
    assert torch.allclose(rgbwfuse.noise_tensor([24, 42], "mipi-binned", sensor_12_bit), noise / 2)
    for frames, model, cause in (
        (raw_values, noise, "white at 1"),
        (clean, noise[0], "shot"),
        (clean[0], noise, "N, C"),
    ):
        with pytest.raises(RgbwError, match=cause):
            rgbwfuse.add_noise(frames, model)


def test_batched_metrics_agree_with_the_scorers_and_have_gradients():
    rng = np.random.default_rng(0)
    target = (np.dstack([make_synthetic_pair(48, 64)[1]] * 3) // 4).astype(np.uint8)
    results = [(target + rng.normal(0, std, target.shape)).clip(0, 255).astype(np.uint8) for std in (3, 20)]
    predictions, targets = (
        torch.tensor(np.stack(images)).permute(0, 3, 1, 2) / 255 for images in (results, [target] * 2)
    )
    expected = {
        rgbwfuse.batch_psnr: ([compute_psnr(prediction, target) for prediction in results], 1e-3),
        rgbwfuse.batch_ssim: ([compute_ssim(prediction, target) for prediction in results], 3e-3),
        rgbwfuse.batch_lpips: (rgbwfuse.Scorer().compute_distances(results, target), 1e-4),
    }
    for metric, (values, tolerance) in expected.items():
        with torch.autocast("cpu"):
            actual = metric(predictions.requires_grad_(), targets.double())
        assert actual.dtype == torch.float32
        assert actual.tolist() == pytest.approx(values, abs=tolerance)
        assert torch.autograd.grad(actual.sum(), predictions)[0].abs().sum() > 0
        bad = {"scale": targets * 255, "float tensors": targets.byte(), "N, 3, H, W": targets.permute(0, 2, 3, 1)}
        for cause, images in bad.items():
            with pytest.raises(RgbwError, match=cause):
                metric(images, images)
    with pytest.raises(RgbwError, match="at least 32"):
        rgbwfuse.batch_lpips(predictions[..., :20], targets[..., :20])


def test_methods_measures_a_class_or_a_checkpoint(photos, tmp_path):
    def measure_method(*arguments):
        return json.loads(run_cli("methods", *arguments, "--frame", "64x32", "--json"))[0]

    row = measure_method("tests.support:OwnNet")
    assert row.items() >= (OWN_COST | {"frame": "64x32"}).items()
    assert row["seconds"] > 0
    assert (
        measure_method("tests.support:OwnNet", "--tta")["multiply-adds per pixel"]
        == 8 * OWN_COST["multiply-adds per pixel"]
    )
    assert measure_method("classical")["parameters"] is None
    wide = rgbwfuse.train(
        "tests.support:OwnNet", tmp_path / "own", photos, settings=FAST_TRAINING_SETTINGS | {"network.width": 8}
    )
    assert measure_method("tests.support:OwnNet", "--weights", wide.model)["parameters"] == 161
    rgbwfuse.train("nafnet", tmp_path / "naf", photos, settings=FAST_TRAINING_SETTINGS)
    assert measure_method(tmp_path / "naf").items() >= measure_network_cost("nafnet", "small").as_columns().items()
    rgbwfuse.train(
        "tests.support:OwnNet", tmp_path / "quad", photos, sensor="quad-remosaic", settings=FAST_TRAINING_SETTINGS
    )
    assert measure_method("tests.support:OwnNet", "--weights", tmp_path / "quad")["multiply-adds per pixel"] > 76


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tta"], "name it"),
        (["classical", "--size", "paper"], "--size"),
        (["classical", "--frame", "33x32"], "--frame"),
    ],
)
def test_methods_rejects_an_invalid_option(arguments, message):
    assert message in run_cli_expecting_error("methods", *arguments)


def test_attention_is_counted():
    projections, feed_forward, attention = 4 * 8 * 8, 2 * 8 * 16, 2 * 16 * 8
    assert (
        rgbwfuse.load_fuser(AttentionNet()).measure_cost(FUSION).multiply_adds == projections + feed_forward + attention
    )


def test_fuse_records_the_cost(dataset, tmp_path):
    def read_cost_lines(name, method):
        rgbwfuse.fuse_dataset(dataset, tmp_path / name, method, gains=[42], device="cpu")
        first, *rest, last = (tmp_path / name / "readme.txt").read_text().splitlines()
        assert re.fullmatch(r"Runtime per image \[s\] : \d+\.\d{3}", first)
        assert rest[0] == "CPU[1] / GPU[0] : 1"
        assert last == "Other description : fused with rgbwfuse"
        return rest[1:]

    assert read_cost_lines("plain", "classical") == []
    assert read_cost_lines("own", OwnNet()) == ["Parameters : 81", "Multiply-adds per pixel : 76"]
    assert (
        read_cost_lines("tta", rgbwfuse.load_fuser(OwnNet(), device="cpu", tta=True))[1]
        == "Multiply-adds per pixel : 608"
    )
    assert read_cost_lines("picky", DataDependentNet()) == ["Parameters : 81"]


@pytest.mark.slow
def test_counting_does_not_import_the_compiler(dataset, tmp_path):
    code = "import sys, rgbwfuse; rgbwfuse.fuse_dataset(*sys.argv[1:]); print('torch._dynamo' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, dataset, tmp_path], text=True) == "False\n"
    parameters, multiply_adds = measure_network_cost("lite", "small")
    assert f"{parameters}\nMultiply-adds per pixel : {multiply_adds}\n" in (tmp_path / "readme.txt").read_text()


def test_curves_draws_each_run_under_its_name(tmp_path, monkeypatch):
    logs = {"_first": "1,2,0.5,\n2,4,0.3,\n", "$x^$": "1,3,0.4,\n2,9,0.1,31\n", "torn": "1,3,low,\n", "empty": ""}
    for name, rows in logs.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "log.csv").write_text("step,seconds,loss,PSNR\n" + rows)
    figures, draw_curves = [], plots._draw_curves
    monkeypatch.setattr(
        plots, "_draw_curves", lambda *arguments: figures.append(draw_curves(*arguments)) or figures[-1]
    )
    monkeypatch.chdir(tmp_path)
    run_cli("curves", "_first", "$x^$", "--out", "c.pdf", "--against", "seconds")
    loss, score = figures[0].axes
    assert [line.get_xydata().tolist() for line in loss.lines] == [[[2, 0.5], [4, 0.3]], [[3, 0.4], [9, 0.1]]]
    assert [text.get_text() for text in loss.get_legend().get_texts()] == ["_first", "$x^$"]
    assert score.lines[-1].get_xydata().tolist() == [[9, 31]]
    assert score.lines[-1].get_color() == loss.lines[1].get_color()
    assert (tmp_path / "c.pdf").read_bytes().startswith(b"%PDF")
    for name, cause in {"torn": "not a training log", "empty": "not a training log", "absent": "No such"}.items():
        assert re.search(f"{name}.log.csv: .*{cause}", run_cli_expecting_error("curves", name, "--out", "d.png"))
    assert "--force" in run_cli_expecting_error("curves", "_first", "--out", "c.pdf")


ODD_SIZES = {
    "lite": {"widths": (8, 12, 16), "encoders": (1, 0, 3), "decoders": (0, 2)},
    "large": {"widths": (8, 12, 16), "encoders": (1, 0, 2), "decoders": (1, 2)},
    "live": {"widths": (8, 12, 16, 20), "encoders": (0, 1, 2, 2), "decoders": (1, 1, 2)},
    "lite-v1": {"widths": (8, 12, 16, 20)},
    "dual-branch": {"growth": 4, "branch_blocks": 2},
    "nafnet": {"encoder": (2, 0, 1)},
    "restormer": {"depths": (1, 2), "refinement": 3},
    "hauformer": {"window": 8, "middle": 3},
    "fcpan": {"modules": 2, "window": 8},
    "sg-sfcn": {"width": 8, "blocks": 2},
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_plain_state_dict_gives_its_size(name, tmp_path):
    for settings in ({}, ODD_SIZES[name]):
        network = rgbwfuse.build_network(name, settings=settings)
        save_file(network.state_dict(), tmp_path / "w.safetensors")
        loaded = load_model(tmp_path / "w.safetensors", name)[0]
        assert loaded.config == network.config
        assert all(torch.equal(value, loaded.state_dict()[key]) for key, value in network.state_dict().items())
    other = next(key for key in ("nafnet", "fcpan") if key != name)
    with pytest.raises(RgbwError, match=r"w\.safetensors: "):
        load_model(tmp_path / "w.safetensors", other)


@pytest.mark.parametrize("name", BASELINE_NAMES)
def test_paper_sized_weights_get_the_papers_settings(name):
    with torch.device("meta"):
        network = rgbwfuse.build_network(name, "paper")
    assert infer_config(name, network.state_dict(), {})[1] == network.config.model_dump()


def test_init_takes_basicsrs_averaged_weights(photos, tmp_path):
    last, averaged = (rgbwfuse.build_network("nafnet", settings={"width": 8}).state_dict() for _ in range(2))
    torch.save({"params": last, "params_ema": averaged}, tmp_path / "net_g.pth")
    settings = as_options(FAST_TRAINING_SETTINGS | {"optimizer.lr": 1e-9, "network.compand": "false"})
    run_cli("train", "nafnet", "--data", photos, "--init", tmp_path / "net_g.pth", "--out", tmp_path / "run", *settings)
    trained = load_model(tmp_path / "run")[0]
    assert (trained.config.width, trained.config.skip, trained.config.compand) == (8, True, False)
    assert torch.allclose(trained.head.weight, averaged["head.weight"], atol=1e-5)


def make_team_weights(width=8, growth=4, blocks=2, groups=2):
    """Random weights under the names of team jzsherlock's layers."""
    layers = {"conv_b_in": (4, width), "conv_c_in": (1, width), "conv_fusion": (2 * width, width)}
    layers |= {
        f"net_{branch_name}.{index}.conv{n}": (width, width)
        for branch_name in "bc"
        for index in range(blocks)
        for n in (1, 2)
    }
    for prefix in (f"net_dn.{group}.rdb{block}" for group in range(groups) for block in (1, 2, 3)):
        layers |= {f"{prefix}.conv{n + 1}": (width + n * growth, growth if n < 4 else width) for n in range(5)}
    layers |= {"conv_out.0": (width, width), "conv_out.2": (width, 4 * width), "conv_out.4": (width, 4)}
    generator, weights = torch.Generator().manual_seed(0), {}
    for name, (inputs, outputs) in layers.items():
        weights[f"{name}.weight"] = torch.randn(outputs, inputs, 3, 3, generator=generator) / (9 * inputs) ** 0.5
        weights[f"{name}.bias"] = torch.randn(outputs, generator=generator) * 0.02
    weights["conv_out.4.weight"] *= 0.1
    return weights


def run_team_network(weights, bayer, white, blocks=2, groups=2):
    """Return the output of the team's network as described, in DN."""

    def apply_conv(name, x, activated=False):
        y = F.conv2d(x, weights[f"{name}.weight"], weights[f"{name}.bias"], padding=1)
        return F.leaky_relu(y, 0.2) if activated else y

    def apply_branch(branch_name, x):
        x = apply_conv(f"conv_{branch_name}_in", x)
        for index in range(blocks):
            x = x + apply_conv(
                f"net_{branch_name}.{index}.conv2", apply_conv(f"net_{branch_name}.{index}.conv1", x, True)
            )
        return x

    bayer, white = (
        ((torch.tensor(plane.astype(np.float32)) - 64) / 959).clamp(0, 1)[None, None] for plane in (bayer, white)
    )
    x = apply_conv(
        "conv_fusion",
        torch.cat([apply_branch("b", F.pixel_unshuffle(bayer, 2)), F.avg_pool2d(apply_branch("c", white), 2)], 1),
    )
    for group in range(groups):
        y = x
        for block in (1, 2, 3):
            parts = [y]
            for n in range(1, 6):
                parts.append(apply_conv(f"net_dn.{group}.rdb{block}.conv{n}", torch.cat(parts, 1), n < 5))
            y = y + 0.2 * parts[-1]
        x = x + 0.2 * y
    four = apply_conv("conv_out.4", F.pixel_shuffle(apply_conv("conv_out.2", apply_conv("conv_out.0", x, True)), 2))[0]
    result = bayer[0, 0].clone()
    for channel, (row, column) in enumerate([(0, 0), (0, 1), (1, 0), (1, 1)]):
        result[row::2, column::2] += four[channel, row::2, column::2]
    return LEVELS.to_codes(result.numpy())


def test_the_third_placed_teams_weights_load_under_their_own_names(photos, tmp_path):
    weights, file = make_team_weights(), tmp_path / "net_g_240000.pth"
    torch.save({"params": weights}, file)
    bayer, white = (plane - 50 for plane in make_synthetic_pair(32, 48))
    assert (bayer < 64).mean() > 0.05
    frame, expected = rgbwfuse.RgbwFrame(bayer, white), run_team_network(weights, bayer, white)
    settings = FAST_TRAINING_SETTINGS | {"init": file, "optimizer.lr": 1e-12}
    tuned = rgbwfuse.train("dual-branch", tmp_path / "run", photos, settings=settings)
    for fuser in (rgbwfuse.load_fuser("dual-branch", file), rgbwfuse.load_fuser(tuned.model)):
        difference = np.abs(fuser(frame).astype(int) - expected)
        assert difference.max() <= 1
        assert difference.mean() < 0.01
    torch.save({"params": weights | {"net_b.0.bn1.weight": torch.ones(8)}}, file)
    with pytest.raises(RgbwError, match=r"holds net_b\.0\.bn1\.weight"):
        rgbwfuse.load_fuser("dual-branch", file)
