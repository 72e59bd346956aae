"""`network.protect_detail` bounds the result, whatever the backbone predicts."""

import pytest
import torch

import rgbwfuse

LOW_NOISE, HIGH_NOISE = torch.tensor([[1e-4, 1e-6]]), torch.tensor([[6e-3, 3e-4]])
NO_GRAIN = torch.zeros(1, 2)


def build_smoothing_network(method, **settings):
    """Return a network that replaces every pixel by its local mean."""
    network = rgbwfuse.build_network(method, settings=settings).eval().requires_grad_(False)
    network.core.tail.bias[4:8] = 1
    return network


@pytest.mark.parametrize("method", ["lite", "live"])
@pytest.mark.parametrize(
    ("white_background", "white_peak", "protect_detail", "is_preserved"),
    [(0.1, 0.9, True, True), (1, 1, True, True), (0.1, 0.1, True, False), (0.1, 0.9, False, False)],
    ids=["light", "saturated-white", "hot-pixel", "unprotected"],
)
def test_a_bright_pixel_is_preserved_unless_white_contradicts_it(
    method, white_background, white_peak, protect_detail, is_preserved
):
    bayer, white = torch.full((1, 1, 64, 64), 0.05), torch.full((1, 1, 64, 64), float(white_background))
    bayer[..., 30, 30], white[..., 30, 30] = 0.8, white_peak
    fused = build_smoothing_network(method, protect_detail=protect_detail)(bayer, white, LOW_NOISE, NO_GRAIN)
    assert fused[0, 0, 30, 30] > 0.77 if is_preserved else fused[0, 0, 30, 30] < 0.15


@pytest.mark.parametrize(
    ("noise", "settings", "is_preserved"),
    [
        (LOW_NOISE, {"protect_detail": True}, True),
        (HIGH_NOISE, {"protect_detail": True}, False),
        (LOW_NOISE, {"protect_detail": True, "remosaic": True}, False),
        (LOW_NOISE, {}, False),
    ],
    ids=["low-noise", "high-noise", "remosaic", "unprotected"],
)
def test_aliased_texture_is_preserved_at_low_noise(noise, settings, is_preserved):
    std = (noise[0, 0] * 0.3 + noise[0, 1]).sqrt()
    bayer, white = 0.3 + 4 * std * torch.randn(2, 1, 1, 64, 64, generator=torch.Generator().manual_seed(0))
    fused = build_smoothing_network("lite", **settings)(bayer, white, noise, NO_GRAIN)
    assert ((fused - bayer).abs().median() < 0.2 * std) == is_preserved
