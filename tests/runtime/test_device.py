"""Device selection and precision contexts leave the caller's process unchanged."""

import os
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from rgbwfuse.errors import RgbwError
from rgbwfuse.runtime.device import CPU, has_bfloat16, resolve_device, use_full_precision
from tests.runtime.support import run_in_subprocess, run_in_thread

CUDA = torch.device("cuda")


def test_full_precision_overrides_and_restores_each_flag():
    run_in_subprocess("""
import torch
from torch import backends as b
from rgbwfuse.runtime.device import use_full_precision

leaves = {"cuda": (b.cudnn.conv, b.cuda.matmul), "cpu": (b.mkldnn.conv, b.mkldnn.matmul)}

def get_state():
    root, values = b.fp32_precision, [b.cudnn.deterministic, b.cudnn.benchmark]
    for b.fp32_precision in ("ieee", "tf32", root):  # shows which flags follow the root
        values += [flag.fp32_precision for flag in (b, b.cudnn, *leaves["cuda"], *leaves["cpu"])]
    return values

b.cudnn.deterministic = b.cudnn.benchmark = True
for setting in (
    "",
    "b.fp32_precision = 'tf32'",
    "b.fp32_precision = 'ieee'",
    "b.cudnn.fp32_precision = 'tf32'",
    "b.cudnn.conv.fp32_precision = 'tf32'; b.mkldnn.conv.fp32_precision = 'bf16'",
    "torch.set_float32_matmul_precision('medium')",
):
    exec(setting)
    before = get_state()
    for name, flags in leaves.items():
        with use_full_precision(torch.device(name)):
            assert all(flag.fp32_precision in ("ieee", "none") for flag in flags), setting
            assert b.cudnn.deterministic
        assert get_state() == before, setting
""")


def test_full_precision_lasts_until_the_last_context_exits():
    def is_tf32_enabled():
        return torch.backends.cudnn.conv.fp32_precision == "tf32"

    first, second = use_full_precision(CUDA), use_full_precision(CUDA)
    run_in_thread(first.__enter__)
    with second:
        run_in_thread(lambda: first.__exit__(None, None, None))
        assert not is_tf32_enabled()
    assert is_tf32_enabled()


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch, "zeros", lambda *shape, **options: torch.ones(1))


def test_an_unusable_default_gpu_is_reported(two_gpus, monkeypatch):
    def raise_kernel_error(*shape, **options):
        raise RuntimeError("no kernel image is available")

    monkeypatch.setattr(torch, "zeros", raise_kernel_error)
    with pytest.raises(RgbwError, match=r"the GPU.*device=cpu.*no kernel image"):
        resolve_device()


def test_ranks_never_share_a_gpu(two_gpus, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert resolve_device() == torch.device("cuda:1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    with pytest.raises(RgbwError, match=r"3 processes.*--nproc-per-node 2"):
        resolve_device()
    assert resolve_device("cpu") == CPU


def test_bfloat16_support_is_queried_on_the_requested_gpu(two_gpus, monkeypatch):
    indices = [0]

    @contextmanager
    def select_device(device):
        indices.append(device.index)
        yield
        indices.pop()

    monkeypatch.setattr(torch.cuda, "device", select_device)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: indices[-1])
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(major=(7, 9)[index]))
    assert [has_bfloat16(torch.device("cuda", index)) for index in (0, 1)] == [False, True]


def test_flags_inherited_from_an_mkldnn_context_are_overridden_and_restored():
    convolution = torch.backends.mkldnn.conv
    original = convolution.fp32_precision
    with torch.backends.mkldnn.flags(enabled=True, allow_tf32=None, fp32_precision="bf16"):
        with use_full_precision(CPU):
            assert convolution.fp32_precision == "ieee"
        assert convolution.fp32_precision == "bf16"
    assert convolution.fp32_precision == original


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="reads Linux's count of resident pages")
def test_a_call_does_not_configure_malloc_or_torch_distributed():
    run_in_subprocess("""
import atexit, mmap, numpy as np, torch
from rgbwfuse.runtime.device import CPU
from rgbwfuse.runtime.distributed import DistributedContext
from rgbwfuse.runtime.scheduler import map_parallel

def get_resident_bytes():
    return int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE

handlers = atexit._ncallbacks()
DistributedContext.join(CPU).run_and_gather(lambda: map_parallel(abs, range(4)))
assert atexit._ncallbacks() == handlers and not torch.distributed.is_initialized()
before = get_resident_bytes()
[np.ones(2**23) for _ in range(4)]
assert get_resident_bytes() - before < 2**25
""")
