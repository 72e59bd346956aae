import copy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from rgbwfuse.isp.demosaicnet import load_demosaicnet
from rgbwfuse.kernels import strided, winograd
from rgbwfuse.kernels.convolution import Conv3x3, Conv3x3Stack, GatedConv3x3, apply_conv2d
from rgbwfuse.kernels.strided import StridedConv, TransposedConv2x2
from rgbwfuse.kernels.strips import apply_in_strips
from rgbwfuse.metrics import lpips


def compute_reference(layer, x, skip=None):
    y = F.conv2d(x.double(), layer.weight.double(), layer.bias.double(), padding=1) + (0 if skip is None else skip)
    return (y.relu() if layer.relu else y).float()


def assert_close(actual, expected, tolerance=2e-5):
    for actual_item, expected_item in zip(actual, expected, strict=True):
        assert actual_item.shape == expected_item.shape
        assert (actual_item - expected_item).abs().max() <= tolerance * expected_item.abs().max()


def is_winograd_output(y):
    return "Winograd" in y.grad_fn.name()


@pytest.mark.parametrize(
    ("shape", "has_relu_and_skip", "layout"),
    [
        ((16, 32, 48, 4, 4), True, torch.channels_last),
        ((5, 48, 16, 13, 18), False, torch.contiguous_format),
        ((1, 32, 48, 1, 1), True, torch.contiguous_format),
        ((2, 24, 3, 9, 6), False, torch.channels_last),
    ],
)
def test_gradients_match_torch_and_are_deterministic(shape, has_relu_and_skip, layout, registers, force_jit):
    count, inputs, outputs, height, width = shape
    layer = Conv3x3(inputs, outputs, relu=has_relu_and_skip).to(memory_format=layout)
    x = torch.randn(count, inputs, height, width).contiguous(memory_format=layout).requires_grad_()
    skip = [torch.randn(count, outputs, height, width, requires_grad=True)] if has_relu_and_skip else []
    output_gradient = torch.randn(count, outputs, height, width)

    def compute_gradients(y):
        return y, *torch.autograd.grad(y, [x, layer.weight, layer.bias, *skip], output_gradient)

    actual = compute_gradients(layer(x, *skip))
    assert is_winograd_output(actual[0])
    assert_close(actual, compute_gradients(compute_reference(layer, x, *skip)))
    assert all(map(torch.equal, actual, compute_gradients(layer(x, *skip)), strict=True))


def test_a_frozen_layer_passes_the_gradient_and_follows_changed_weights(force_jit):
    layer, x = Conv3x3(16, 16).requires_grad_(False), torch.randn(2, 16, 6, 6, requires_grad=True)
    for _ in range(2):
        actual, expected = (
            torch.autograd.grad(y.mul_(2).square().sum(), x) for y in (layer(x), compute_reference(layer, x))
        )
        assert_close(actual, expected)
        layer.weight.data.mul_(2)


def test_a_gradient_can_be_differentiated_again(force_jit):
    layer, x = Conv3x3(16, 16, relu=True), torch.randn(2, 16, 6, 6, requires_grad=True)

    def compute_second_gradients(y):
        first = torch.autograd.grad(y.square().sum(), [x, layer.weight], create_graph=True)
        return torch.autograd.grad(sum(part.square().sum() for part in first), [x, layer.weight, layer.bias])

    assert_close(compute_second_gradients(layer(x)), compute_second_gradients(compute_reference(layer, x)))


@pytest.mark.slow
def test_unsupported_inputs_fall_back_to_torch(force_jit):
    layer, x = Conv3x3(16, 16), torch.randn(2, 16, 6, 6)
    expected = compute_reference(layer, x)
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16
    assert copy.deepcopy(layer).to("meta")(x.to("meta")).is_meta
    assert_close([copy.deepcopy(layer).double()(x.double())], [expected])
    assert_close([torch.vmap(layer)(x[:, None])[:, 0]], [expected])
    assert_close([layer(x, torch.ones(16, 1, 1)), layer(x[0])], [expected + 1, expected[0]])
    assert_close([torch.export.export(layer, (x * 2,)).module()(x)], [expected])
    assert_close([torch.compile(layer, backend="eager", fullgraph=True)(x)], [expected])


def test_training_on_many_threads_uses_torch(monkeypatch):
    layer, x = Conv3x3(16, 16), torch.randn(4, 16, 32, 32)
    for thread_count, uses_kernel in ((1, True), (8, False)):
        monkeypatch.setattr(torch, "get_num_threads", lambda thread_count=thread_count: thread_count)
        assert is_winograd_output(layer(x)) == uses_kernel


@pytest.fixture
def kernel_calls(monkeypatch):
    """The arguments of each kernel lookup."""
    calls = []
    for module in (winograd, strided):
        original = module._compile_kernel
        monkeypatch.setattr(
            module,
            "_compile_kernel",
            lambda *settings, original=original: calls.append(settings) or original(*settings),
        )
    return calls


@pytest.mark.parametrize(
    ("inputs", "outputs", "taps", "large_tiles", "tile"),
    [(64, 64, 3, True, 6), (6, 40, 3, False, 4), (32, 4, 3, False, 4), (8, 12, 3, True, 6), (16, 48, 5, False, 4)],
)
@torch.no_grad()
def test_each_scheme_equals_direct_convolution(
    inputs, outputs, taps, large_tiles, tile, registers, force_jit, kernel_calls
):
    layer = torch.nn.Conv2d(inputs, outputs, taps, padding="same")
    x, skip = torch.randn(2, inputs, 17, 53), torch.randn(2, outputs, 17, 53)
    assert_close([apply_conv2d(x, layer.weight, layer.bias, True, skip, large_tiles)], [(layer(x) + skip).relu()])
    assert (kernel_calls[-1][2].tile, kernel_calls[-1][2].kernel_size) == (tile, taps)


@pytest.mark.parametrize(("inputs", "outputs", "height"), [(32, 32, 18), (8, 96, 4), (16, 4, 7), (8, 12, 5)])
@torch.no_grad()
def test_a_gated_layer_takes_one_pass_and_equals_its_definition(
    inputs, outputs, height, registers, force_jit, kernel_calls
):
    layer, x = GatedConv3x3(inputs, outputs), 2 * torch.randn(2, inputs, height, 53)
    gates = compute_reference(layer.gate, x)
    assert gates.min() < 0 and gates.max() > 1
    expected = compute_reference(layer.value, x) * gates.clip(0, 1)
    assert_close([layer(x)], [expected])
    assert kernel_calls[-1][3:5] == (inputs, 2 * outputs)
    with torch.enable_grad():
        assert_close([layer(x)], [expected])


@pytest.mark.parametrize(("inputs", "outputs", "size"), [(64, 3, 1), (16, 40, 1), (1, 4, 2), (32, 48, 2)])
@torch.no_grad()
def test_strided_convolution_matches_torch(inputs, outputs, size, registers, force_jit, kernel_calls):
    layer = StridedConv(inputs, outputs, size)
    for shape in ((6, 26), (7, 27), (2, 2)):
        x = torch.randn(2, inputs, *shape)
        assert_close([layer(x)], [torch.nn.Conv2d.forward(layer, x)])
    assert kernel_calls


@pytest.mark.parametrize(("inputs", "outputs"), [(12, 6), (48, 32)])
@torch.no_grad()
def test_transposed_convolution_matches_torch(inputs, outputs, registers, force_jit, kernel_calls):
    layer, x, skip = TransposedConv2x2(inputs, outputs), torch.randn(2, inputs, 3, 13), torch.randn(2, outputs, 6, 26)
    expected = torch.nn.ConvTranspose2d.forward(layer, x)
    assert_close([layer(x), layer(x, skip), layer(x, skip[:1])], [expected, expected + skip, expected + skip[:1]])
    assert kernel_calls


@pytest.mark.parametrize("height", [48, 93, 100])
@torch.no_grad()
def test_strips_give_the_whole_result(height):
    layer, x = torch.nn.Conv2d(2, 3, 3, padding=1), torch.randn(2, 2, height, 5)
    assert_close([apply_in_strips(layer, x, halo=1), apply_in_strips(torch.exp, x)], [layer(x), x.exp()])


@torch.no_grad()
def test_demosaicnet_is_the_same_with_the_kernels_off(force_jit, monkeypatch):
    network, mosaic = load_demosaicnet(torch.device("cpu")), torch.rand(1, 1, 108, 60)
    actual = network(mosaic)
    monkeypatch.setenv("RGBWFUSE_WINOGRAD", "0")
    with torch.enable_grad():
        assert_close([actual], [network(mosaic)])


@pytest.mark.parametrize("shape", [(64, 65), (66, 67)])
def test_lpips_for_scoring_equals_lpips_for_training(shape, force_jit, seeded_alexnet, monkeypatch):
    network = lpips.Lpips("alex", load_file(seeded_alexnet))
    pair = np.random.default_rng(0).integers(0, 256, (2, *shape, 3), np.uint8)
    monkeypatch.setattr(lpips, "_STRIP_FLOATS", 2000)
    actual = network.compute_distances([pair[0]], pair[1])
    monkeypatch.setenv("RGBWFUSE_WINOGRAD", "0")
    assert actual == pytest.approx(
        network(*torch.tensor(pair).permute(0, 3, 1, 2).div(255).split(1)).tolist(), rel=1e-5
    )


@torch.no_grad()
def test_a_shared_buffer_preserves_unread_input(registers, force_jit):
    stack, x = Conv3x3Stack(4, 16, depth=3), torch.randn(2, 4, 18, 200)
    assert torch.equal(stack(x), torch.nn.Sequential(*stack)(x))


@pytest.mark.parametrize("shape", [(1, 16, 32, 1, 1), (2, 64, 64, 13, 106), (1, 96, 128, 30, 7)])
@pytest.mark.parametrize("has_relu_and_skip", [False, True])
def test_winograd_equals_direct_convolution(shape, has_relu_and_skip, registers):
    torch.manual_seed(0)
    count, inputs, outputs, height, width = shape
    layer, x = (
        torch.nn.Conv2d(inputs, outputs, 3, padding=1).requires_grad_(False),
        torch.randn(count, inputs, height, width),
    )
    skip = torch.randn(count, outputs, height, width) if has_relu_and_skip else None
    actual = winograd.convolve(x, winograd.transform_weights(layer.weight), layer.bias, has_relu_and_skip, skip)
    assert (actual - ((layer(x) + skip).relu() if has_relu_and_skip else layer(x))).abs().max() < 5e-5


@torch.no_grad()
def test_the_fast_convolution_follows_changed_weights():
    layer, x = Conv3x3(64, 64), torch.randn(1, 64, 64, 64)
    layer(x)
    layer.weight.data.mul_(2)
    assert (layer(x) - F.conv2d(x, layer.weight, layer.bias, padding=1)).abs().max() < 1e-4


def apply_forward_ad(layer, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x))).tangent


TRANSFORMS = {
    "forward AD": apply_forward_ad,
    "jvp": lambda layer, x: torch.func.jvp(layer, (x,), (x,))[1],
    "grad": lambda layer, x: torch.func.grad(lambda value: layer(value).square().sum())(x),
    "grad of another input": lambda layer, x: torch.func.grad(lambda scale: (layer(x) * scale).sum())(x),
    "vmap of another input": lambda layer, x: torch.vmap(lambda scale: layer(x) * scale)(torch.arange(2.0)),
    "functionalize": lambda layer, x: torch.func.functionalize(layer)(x),
    "vectorized Jacobian": lambda layer, x: torch.autograd.functional.jacobian(
        lambda value: layer(value).sum((1, 2, 3)), x, vectorize=True
    ),
}


@pytest.mark.parametrize("is_grad_enabled", [False, True])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_function_transforms_match_torch(name, is_grad_enabled, force_jit):
    layer, x = Conv3x3(16, 16), torch.randn(2, 16, 6, 6)
    with torch.set_grad_enabled(is_grad_enabled):
        expected = TRANSFORMS[name](lambda value: compute_reference(layer, value), x)
        assert_close([TRANSFORMS[name](layer, x)], [expected])


@torch.no_grad()
def test_a_dispatch_mode_observes_the_convolution(force_jit):
    with FlopCounterMode(display=False) as counter:
        Conv3x3(16, 16)(torch.randn(1, 16, 6, 6))
    assert counter.get_total_flops() == 2 * 9 * 16 * 16 * 6 * 6


@torch.no_grad()
def test_an_empty_batch_gives_an_empty_result(force_jit):
    x = torch.randn(0, 16, 6, 26)
    assert Conv3x3(16, 16)(x).shape == StridedConv(16, 16)(x).shape == x.shape
