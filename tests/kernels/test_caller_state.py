"""The kernels fall back to torch, and no result depends on the caller's torch settings."""

from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode

from rgbwfuse.isp.demosaicnet import load_demosaicnet
from rgbwfuse.isp.pipeline import build_demosaic
from rgbwfuse.kernels import jit, verification, winograd
from rgbwfuse.kernels.convolution import Conv3x3
from rgbwfuse.metrics.lpips import Lpips
from rgbwfuse.metrics.ssim import compute_batch_ssim, compute_ssim
from rgbwfuse.runtime.device import CPU, use_full_precision
from rgbwfuse.sensor.pattern import BayerPattern
from tests.runtime.support import TORCH_SETTINGS

PREDICTION, TARGET = np.random.default_rng(0).integers(0, 256, (2, 48, 64, 3), np.uint8)


@pytest.fixture
def reset_kernel_cache(monkeypatch):
    """Forget all compiled kernels and self-test results."""
    monkeypatch.setattr(verification, "_verified", set())
    monkeypatch.setattr(verification, "_failures", [])
    monkeypatch.setattr(winograd, "_compile_kernel", cache(winograd._compile_kernel.__wrapped__))


def raise_compile_error(kernel):
    raise RuntimeError("no executable memory")


def compile_incorrectly(kernel):
    return lambda *arguments: [value.fill_(1) for value in arguments[4:5] if isinstance(value, torch.Tensor)]


@pytest.mark.parametrize(
    ("compiler", "environment_value", "warning"),
    [
        (raise_compile_error, "1", "no executable memory"),
        (compile_incorrectly, "1", "differs"),
        (raise_compile_error, "0", ""),
    ],
)
@pytest.mark.parametrize("training", [False, True])
def test_a_broken_kernel_falls_back_to_torch(
    compiler, environment_value, warning, training, reset_kernel_cache, monkeypatch
):
    warnings = []
    monkeypatch.setattr(verification.log, "warning", lambda message, *values: warnings.append(message % values))
    monkeypatch.setattr(jit.Kernel, "compile", compiler)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setenv("RGBWFUSE_WINOGRAD", environment_value)
    layer, x = Conv3x3(64, 64), torch.randn(1, 64, 64, 64)
    with torch.set_grad_enabled(training):
        for _ in range(2):
            assert torch.equal(layer(x), torch.nn.Conv2d.forward(layer, x))
    assert [warning in message for message in warnings] == ([True] if warning else [])


def test_a_self_test_preserves_the_random_state(reset_kernel_cache):
    before = torch.get_rng_state()
    assert winograd.can_convolve(16, 16)
    assert torch.equal(torch.get_rng_state(), before)


def test_lpips_needs_no_float64_on_its_device(seeded_alexnet):
    class NoFloat64(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            assert getattr(result, "dtype", None) is not torch.float64
            return result

    network = Lpips("alex", load_file(seeded_alexnet))
    expected = network.compute_distances([PREDICTION], TARGET)
    with NoFloat64():
        assert network.compute_distances([PREDICTION], TARGET) == expected


@pytest.mark.parametrize("setting", TORCH_SETTINGS)
def test_the_callers_settings_change_no_result_then_or_later(setting, seeded_alexnet, reset_kernel_cache):
    tensors, mosaic = load_file(seeded_alexnet), torch.rand(1, 1, 96, 96)
    result, truth = torch.rand(2, 1, 3, 32, 32)

    def demosaic(frames):
        return build_demosaic("net", BayerPattern.GBRG, CPU)(frames)

    def measure(network):
        with use_full_precision(CPU), torch.no_grad():
            images = demosaic(mosaic), compute_batch_ssim(result, truth)
        return (
            [image.tolist() for image in images],
            network.compute_distances([PREDICTION], TARGET),
            compute_ssim(PREDICTION, TARGET),
        )

    load_demosaicnet.cache_clear()
    with TORCH_SETTINGS[setting]():
        network = Lpips("alex", tensors)
        actual = measure(network)
    assert not verification._failures
    network(demosaic(mosaic[..., :32, :32].requires_grad_()), truth).backward()
    load_demosaicnet.cache_clear()
    assert actual == measure(Lpips("alex", tensors))
