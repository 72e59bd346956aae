import pytest
import torch

from rgbwfuse.kernels import convolution, strided, verification, winograd
from rgbwfuse.kernels.registers import RegisterBlock


@pytest.fixture(params=[(16, 12, 32), (8, 6, 16)], ids=["avx512", "avx2"])
def registers(request, monkeypatch):
    monkeypatch.setattr(winograd, "REGISTER_BLOCK", RegisterBlock(*request.param))


@pytest.fixture
def force_jit(monkeypatch):
    """Use the kernels for any input size and thread count."""
    torch.manual_seed(0)
    monkeypatch.setattr(convolution, "_MIN_INFERENCE_WORK", 0)
    monkeypatch.setattr(strided, "_MIN_JIT_PIXELS", 0)
    monkeypatch.setattr(convolution, "_MIN_TRAINING_WORK", 0)
    monkeypatch.setattr(convolution, "_MAX_TRAINING_THREADS", 2**20)
    yield
    assert not verification._failures
