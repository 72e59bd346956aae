"""Fused pointwise functions match their eager execution."""

import pytest
import torch
from torch.nn import functional as F

from rgbwfuse import build_network
from rgbwfuse.kernels import pointwise, verification
from rgbwfuse.kernels.pointwise import fuse_pointwise
from rgbwfuse.kernels.tracer import get_neighbor


@pytest.fixture
def compiled(monkeypatch):
    """Compile at any input size, and yield the names of the functions that ran as kernels."""
    names, original = [], pointwise._run_kernel
    monkeypatch.setattr(pointwise, "_MIN_JIT_BLOCKS", 2)
    monkeypatch.setattr(
        pointwise, "_run_kernel", lambda function, *rest: names.append(function.__name__) or original(function, *rest)
    )
    yield names
    assert not verification._failures


@fuse_pointwise(4)
def apply_every_operator(pixels, blocks, constants):
    smooth = F.interpolate(blocks, scale_factor=4.0, mode="bilinear")
    nearest = F.interpolate(blocks[:, 1:2], scale_factor=4.0, mode="nearest")
    mixed = (1 - pixels * constants[:, :1]).abs().sqrt() / (2 + smooth**2) - (-nearest).clip(-0.3, 0.4)
    mixed = mixed + get_neighbor(get_neighbor(mixed, 0, 1) * nearest, -1, 0)
    pooled = (F.avg_pool2d(mixed, 4).mean(1, keepdim=True).square() + 1).log()
    frame = F.pixel_shuffle(mixed, 2)
    return frame, torch.cat([pooled, 3 / (blocks + 9)], 1), F.pixel_unshuffle(frame, 2) / 5


@pytest.mark.parametrize("blocks", [(1, 5), (3, 1), (4, 7)])
def test_every_operator_agrees_with_torch_up_to_the_edges(compiled, blocks):
    torch.manual_seed(0)
    inputs = torch.randn(2, 4, 4 * blocks[0], 4 * blocks[1]), torch.randn(2, 4, *blocks), torch.randn(2, 3, 1, 1)
    with torch.no_grad():
        actual = apply_every_operator(*inputs)
    assert compiled
    for actual_item, expected_item in zip(actual, apply_every_operator(*inputs), strict=True):
        torch.testing.assert_close(actual_item, expected_item, atol=1e-5, rtol=1e-5)


def test_mismatched_shapes_fall_back_to_torch(compiled):
    with torch.no_grad(), pytest.raises(RuntimeError, match="must match"):
        apply_every_operator(torch.rand(1, 4, 8, 12), torch.rand(1, 4, 2, 2), torch.rand(1, 3, 1, 1))
    assert not compiled


@pytest.mark.parametrize(("name", "frames", "kernels"), [("lite", 1, 3), ("live", 3, 5)])
def test_a_network_gives_the_same_compiled(compiled, name, frames, kernels):
    torch.manual_seed(0)
    network = build_network(name)
    network.core.tail.weight.data.normal_(0, 0.05)
    planes = torch.rand(2, 2, 1, 32, 48) + 0.03 * torch.randn(2, 2, frames, 32, 48) - 0.1
    noise = torch.tensor([[1e-2, 6e-4], [1e-3, 1e-5]])
    inputs = *planes, noise, noise / 20, *[[frames - 1]] * (frames > 1)
    with torch.no_grad():
        actual = network(*inputs)
    assert len(set(compiled)) == kernels
    torch.testing.assert_close(actual, network(*inputs), atol=2e-5, rtol=0)
