"""Run test code in a fresh process or thread, or under non-default torch settings."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch


def run_in_subprocess(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


def run_in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@contextmanager
def use_default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


TORCH_SETTINGS = {
    "float64": lambda: use_default_dtype(torch.float64),
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "meta": lambda: torch.device("meta"),
}
