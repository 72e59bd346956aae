from dataclasses import replace

import numpy as np
import pytest
import torch

import rgbwfuse
from rgbwfuse import NetworkFuser, NoiseModel, RgbwFrame, build_network
from rgbwfuse.inference.cost import count_parameters, measure_network_cost
from rgbwfuse.networks import dual_branch, hauformer, nafnet, restormer
from rgbwfuse.networks.checkpoint import ModelInfo, save_model
from rgbwfuse.networks.layers import attention
from rgbwfuse.networks.layers.basic import ChannelNorm, build_residual_block
from rgbwfuse.networks.layers.local import LocalMean
from rgbwfuse.networks.pretrained import find_pretrained_weights
from rgbwfuse.networks.registry import NETWORKS
from rgbwfuse.networks.task_adapter import TaskAdapter
from rgbwfuse.sensor.sensor import FUSION_LAYOUT
from tests.networks.support import build_perturbed_network
from tests.support import (
    BASELINE_NAMES,
    LEVELS,
    make_synthetic_pair,
    run_cli,
)


def make_zero_inputs(network, size):
    model = TaskAdapter(network, FUSION_LAYOUT)
    planes, noise, grain = model.make_zero_inputs(size, torch.device("cpu"))
    return [*planes, *[noise] * model.spec.takes_noise, *[grain] * model.spec.takes_grain]


def build_lewin_block(width, heads, modulated):
    mixer = attention.WindowAttention(width, heads, 8, modulated=modulated)
    return attention.TransformerBlock(width, mixer, hauformer.build_local_feed_forward(width))


@pytest.mark.parametrize(
    ("build", "count"),
    [
        (lambda: nafnet.NafBlock(32), 8_224),
        (lambda: restormer.build_restormer_block(48, 1), 31_183),
        (lambda: attention.build_swin_layers(1, 180, 6, 8), 262_530),
        (lambda: build_lewin_block(32, 1, False), 14_209),
        (lambda: build_lewin_block(32, 1, True), 14_209 + 64 * 32),
        (lambda: attention.build_overlapping_block(180, 6, 16), 270_306),
        (
            lambda: attention.TransformerBlock(
                180,
                hauformer.HybridAttention(180, attention.WindowAttention(180, 6, 16)),
                attention.build_feed_forward(180),
            ),
            463_932,
        ),
        (lambda: dual_branch.DenseBlock(64, 32), 239_808),
        (lambda: dual_branch.Rrdb(64, 32), 719_424),
        (lambda: build_residual_block(64), 73_856),
        (lambda: build_network("dual-branch", "paper"), 12_217_668),
        (lambda: build_network("nafnet", "paper"), 51_384_292),
        # The published totals are for three channels in and out; these take eight and give four.
        (lambda: build_network("nafnet", "paper", {"middle": 12}), 29_159_715 + 6 * 9 * 32 + 1),
        (lambda: build_network("restormer", "paper"), 26_111_668 + 5 * 9 * 48 + 9 * 96),
    ],
)
def test_published_parameter_counts(build, count):
    with torch.device("meta"):
        assert count_parameters(build()) == count


@pytest.mark.slow
@pytest.mark.parametrize("name", BASELINE_NAMES)
def test_every_paper_size_takes_a_training_step(name):
    network = build_network(name, "paper")
    assert 10e6 < count_parameters(network) < 52e6
    bayer, white = (torch.rand_like(zeros) for zeros in make_zero_inputs(network, 32))
    optimizer, before = torch.optim.SGD(network.parameters(), 0.1), network.tail.weight.clone()
    (network(bayer, white) - white).abs().mean().backward()
    optimizer.step()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())
    assert not torch.equal(before, network.tail.weight)


@pytest.mark.parametrize("name", NETWORKS)
def test_the_contract_of_every_network(name, tmp_path):
    network, (bayer, white) = build_perturbed_network(name), make_synthetic_pair(34, 50)
    save_model(
        tmp_path / "m.safetensors", network, ModelInfo(method=name, config=network.config.model_dump(), patch=32)
    )
    fuser, loaded = NetworkFuser(network, 32), rgbwfuse.load_fuser(tmp_path / "m.safetensors")
    frame = RgbwFrame(bayer, white, noise=NoiseModel(5, 100))
    result = rgbwfuse.fuse(frame, method=fuser)
    assert result.shape == (34, 50) and result.dtype == np.uint16 and (result == loaded(frame)).all()
    assert (result != fuser(replace(frame, white=white[::-1]))).any()
    hot = np.full((34, 50), 64, np.uint16)
    hot[9, 9] = 1023
    assert fuser(RgbwFrame(hot, np.full_like(hot, 1023))).shape == (34, 50)
    for level in (64, 70, 512, 1023):
        flat = np.full((34, 50), level, np.uint16)
        assert (NetworkFuser(build_network(name))(RgbwFrame(flat, flat)) == level).all()
    with torch.autocast("cpu"), torch.no_grad():
        assert network(*(zeros + 0.5 for zeros in make_zero_inputs(network, 32))).isfinite().all()


@pytest.mark.parametrize("name", ["nafnet", "restormer", "hauformer", "fcpan", "sg-sfcn"])
def test_a_far_corner_changes_nothing_with_local_statistics(name):
    bayer, white = make_synthetic_pair(32, 512)
    bright = np.where(np.arange(512) > 440, 1023, bayer)

    def compute_far_difference(patch):
        fuser = NetworkFuser(build_perturbed_network(name, 0.1), patch, tile=512)
        with torch.no_grad():
            first, second = (
                fuser.network(*(torch.tensor(LEVELS.to_unit(x))[None, None] for x in (b, white)))
                for b in (bayer, bright)
            )
        return (first - second)[..., :32].abs().max()

    assert compute_far_difference(32) < 1e-6 < compute_far_difference(None)


def test_half_precision_stays_finite():
    features = (300 * torch.randn(1, 8, 20, 20)).half()
    assert ChannelNorm(8).half()(features).isfinite().all()
    assert restormer.build_restormer_block(8, 1).half()(features).isfinite().all()
    pool = LocalMean()
    for pool.window in (None, 384):
        assert (pool(torch.full((1, 1, 600, 900), 300.0).half()) == 300).all()


def test_lite_stays_within_its_cost_and_size_limits():
    assert measure_network_cost("lite", "small").multiply_adds <= 30_000
    assert all(path.stat().st_size <= 5e6 for path in find_pretrained_weights("lite").values())


def test_methods_lists_the_paper_sizes():
    assert "12217668" in run_cli("methods")
