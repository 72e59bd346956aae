"""Device selection, and contexts that override the caller's torch settings."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import torch

from rgbwfuse.errors import RgbwError, prefix_errors
from rgbwfuse.runtime.buffers import enable_global_buffer_pool
from rgbwfuse.runtime.precision import use_ieee_float32

Device = str | torch.device | None
CPU = torch.device("cpu")


def _get_local_gpu() -> torch.device:
    """Return the GPU whose index is torchrun's LOCAL_RANK, or GPU 0."""
    rank, gpu_count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    process_count = max(int(os.environ.get("LOCAL_WORLD_SIZE", 1)), rank + 1)
    if process_count > gpu_count:
        raise RgbwError(
            f"{process_count} processes need a GPU each, but the number of visible GPUs is {gpu_count}; "
            f"run `torchrun --nproc-per-node {gpu_count}`, or use `device=cpu`"
        )
    return torch.device("cuda", rank)


def resolve_device(name: Device = None) -> torch.device:
    """Return the device `name`. The default is CUDA if available (under torchrun, this rank's GPU), else the CPU."""
    cause = f"{name} is not available" if name else "the GPU, which is the default, does not work; use `device=cpu`"
    with prefix_errors("`device`", RuntimeError, AssertionError, ImportError, cause=cause):
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type == "cuda":
            if not torch.cuda.is_available():
                raise RgbwError("no CUDA device is available; use `device=cpu`")
            if device.index is None:
                device = _get_local_gpu()
        torch.zeros(1, dtype=torch.float32, device=device).item()
    return device


def disable_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Return a context without autocast on `device`. `torch.compile` can trace it."""
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


@contextmanager
def reset_thread_settings(device: torch.device = CPU) -> Iterator[None]:
    """Disable autocast on the CPU and on `device`, and make the CPU the default device, as in a new thread."""
    with (
        torch.autocast("cpu", enabled=False),
        torch.autocast(device.type, enabled=False) if torch.amp.is_autocast_available(device.type) else nullcontext(),
        nullcontext() if torch.empty(0).is_cpu else CPU,  # only if needed: a default device slows every torch call
    ):
        yield


@contextmanager
def use_full_precision(device: torch.device) -> Iterator[None]:
    """Override the caller's autocast, default device, and TF32 or bfloat16 arithmetic within the context.

    It is reentrant and thread-safe. The default dtype is process-wide and is not changed, so code in the context must
    still request float32.
    """
    with reset_thread_settings(device), use_ieee_float32(device):
        yield


@contextmanager
def disable_inference_mode() -> Iterator[None]:
    """Disable inference mode and the caller's default device, to create tensors that outlive the call."""
    with torch.inference_mode(False), reset_thread_settings():
        yield


def get_accelerator_memory(device: torch.device) -> int:
    """Return the total memory of a CUDA `device` in bytes, and 0 for any other device."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has native bfloat16 arithmetic."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)


@cache
def configure_allocator() -> None:
    """Make malloc and the buffer pool retain freed blocks, so that large activations cause no new page faults.

    The change is permanent and process-wide, so only an application may call this, never a library function.
    """
    enable_global_buffer_pool()
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold, arenas = -1, -2, -3, -8
        for setting, value in ((trim_threshold, 2**30), (top_pad, 2**24), (mmap_threshold, 2**28), (arenas, 1)):
            ctypes.CDLL(None).mallopt(setting, value)
