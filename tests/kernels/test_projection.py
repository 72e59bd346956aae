"""A convolution with a fused 1x1 projection equals the separate layers."""

import pytest
import torch
from torch.nn import functional as F

from rgbwfuse.kernels import winograd
from rgbwfuse.kernels.convolution import Conv3x3, apply_projected_conv
from tests.kernels.test_convolution import assert_close, compute_reference

pytestmark = pytest.mark.usefixtures("force_jit")


def assert_equals_separate_layers(inputs, width, outputs, gated, batch_size=1):
    layer = Conv3x3(inputs, 2 * width if gated else width, relu=True, large_tiles=gated)
    projection = torch.nn.Conv2d(width, outputs, 1)
    x = 5 * torch.randn(batch_size, inputs, 17, 29)  # partial tiles, and gates above 1
    features = compute_reference(layer, x)
    features = features[:, :width] * features[:, width:] if gated else features
    expected = F.conv2d(features, projection.weight, projection.bias)
    assert_close([apply_projected_conv(x, layer, projection, gated)], [expected])


@pytest.fixture
def projections(monkeypatch):
    """The weights that the kernels have been given."""
    weights, pack_projection = [], winograd.pack_projection
    monkeypatch.setattr(winograd, "pack_projection", lambda *args: weights.append(args[0]) or pack_projection(*args))
    return weights


@pytest.mark.usefixtures("registers")
@pytest.mark.parametrize(("inputs", "width", "outputs", "gated"), [(6, 64, 3, False), (16, 24, 12, True)])
@torch.no_grad()
def test_the_kernel_equals_the_separate_layers(inputs, width, outputs, gated, projections):
    assert_equals_separate_layers(inputs, width, outputs, gated, batch_size=2)
    assert projections


@pytest.mark.parametrize(("width", "outputs"), [(128, 3), (16, 20), (12, 1)])
@torch.no_grad()
def test_unsupported_channel_counts_use_the_separate_layers(width, outputs, projections):
    assert_equals_separate_layers(4, width, outputs, gated=False)
    assert not projections
