"""benchmarks/gpu.py, as far as it runs without a GPU."""

import importlib
import math

import pytest
import torch
from click.testing import CliRunner

from tests.device_comparisons import Difference, compare_scores
from tests.support import ROOT


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    module = importlib.import_module("gpu")
    monkeypatch.setattr(
        module.log, "setLevel", lambda level: None
    )  # the script owns its process, but this test does not
    return module


def test_a_machine_without_cuda_gets_one_message(benchmark_module, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = CliRunner().invoke(benchmark_module.main, catch_exceptions=False)
    assert result.exit_code == 1
    assert len(result.output.splitlines()) == 1
    assert "no CUDA device is available" in result.output


@pytest.mark.parametrize(("value", "failure_count"), [(0.5, 0), (2, 1), (math.nan, 1)])
def test_a_difference_over_its_tolerance_fails_the_command(value, failure_count, benchmark_module, monkeypatch):
    monkeypatch.setattr(benchmark_module, "FRAME_COMPARISONS", [compare_scores])
    monkeypatch.setattr(benchmark_module, "compare_training", lambda device: [Difference("loss", value, 1)])
    result = CliRunner().invoke(
        benchmark_module.main, "--device cpu --size 48 32 --only checks", catch_exceptions=False
    )
    assert "score: M4" in result.output
    assert result.output.count("FAILED") == failure_count
    assert result.exit_code == failure_count
