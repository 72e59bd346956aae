"""Non-temporal stores change no value, and are used only where the processor allows them."""

import pytest
import torch

from rgbwfuse import build_network
from rgbwfuse.kernels import non_temporal, pointwise, strided, winograd
from rgbwfuse.kernels.non_temporal import MIN_NON_TEMPORAL_BYTES, should_bypass_cache


@pytest.mark.parametrize(
    ("offset", "float_count", "run_floats", "expected"),
    [
        (0, MIN_NON_TEMPORAL_BYTES // 4, 32, True),
        (0, MIN_NON_TEMPORAL_BYTES // 4 - 16, 32, False),
        (4, MIN_NON_TEMPORAL_BYTES // 4, 32, False),
        (0, MIN_NON_TEMPORAL_BYTES // 4, 12, False),
    ],
    ids=["large", "small", "unaligned start", "partial cache lines"],
)
def test_only_large_aligned_results_bypass_the_cache(monkeypatch, offset, float_count, run_floats, expected):
    monkeypatch.setattr(non_temporal, "IS_NON_TEMPORAL_FASTER", True)
    assert should_bypass_cache(torch.empty(offset + float_count)[offset:], run_floats) == expected


@pytest.mark.parametrize("name", ["lite", "live"])
def test_a_network_gives_the_same_values_with_either_store(monkeypatch, name, registers, force_jit):
    monkeypatch.setattr(pointwise, "_MIN_JIT_BLOCKS", 2)
    monkeypatch.setattr(non_temporal, "MIN_NON_TEMPORAL_BYTES", 0)
    bypassing_modules = set()
    for module in (pointwise, strided, winograd):

        def record_bypass(*arguments, module=module):
            if is_bypassed := should_bypass_cache(*arguments):
                bypassing_modules.add(module)
            return is_bypassed

        monkeypatch.setattr(module, "should_bypass_cache", record_bypass)
    network = build_network(name)
    network.core.tail.weight.data.normal_(0, 0.05)
    noise = torch.tensor([[1e-2, 6e-4]])
    inputs = *torch.rand(2, 1, 1, 32, 112), noise, noise / 20

    def run_network(is_non_temporal):
        monkeypatch.setattr(non_temporal, "IS_NON_TEMPORAL_FASTER", is_non_temporal)
        with torch.no_grad():
            return network(*inputs)

    expected = run_network(False)
    assert not bypassing_modules
    assert torch.equal(run_network(True), expected)
    assert bypassing_modules == {pointwise, strided, winograd}
