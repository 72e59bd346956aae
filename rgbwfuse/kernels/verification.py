"""Self-test each JIT kernel against torch before its first use."""

import os
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from rgbwfuse.progress import log

_ENVIRONMENT_VARIABLE = "RGBWFUSE_WINOGRAD"  # 0 disables all JIT kernels
_RELATIVE_TOLERANCE = 2e-4  # of the maximum value; rounding errors are 10 times smaller
_lock = threading.Lock()
_verified: set[tuple[object, ...]] = set()
_failures: list[str] = []


def make_test_tensors(*shapes: tuple[int, ...]) -> list[Tensor]:
    """Return random float32 tensors of `shapes`, without advancing the global random generator."""
    generator = torch.Generator("cpu").manual_seed(0)
    return [torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu").sub_(0.5) for shape in shapes]


def verify_kernel(self_test: Callable[..., tuple[Tensor, Tensor]], *settings: object) -> bool:
    """Return whether `self_test(*settings)` returns a kernel result close to torch's. Each self-test runs once.

    One failure disables all kernels, because its cause is probably the compiler.
    """
    if os.environ.get(_ENVIRONMENT_VARIABLE) == "0":
        return False
    if not _failures and (self_test, *settings) not in _verified:
        with _lock, torch.no_grad():
            if not _failures and (self_test, *settings) not in _verified:
                _run_self_test(self_test, settings)
    return not _failures


def _run_self_test(self_test: Callable[..., tuple[Tensor, Tensor]], settings: tuple[object, ...]) -> None:
    try:
        actual, expected = self_test(*settings)
        if not (actual - expected).abs().max() <= _RELATIVE_TOLERANCE * expected.abs().max():
            raise ArithmeticError("its result differs from torch's")
        _verified.add((self_test, *settings))
    except Exception as error:  # LLVM, the loader and executable memory policies raise different types
        _failures.append(str(error))
        log.warning("A JIT kernel failed (%s); falling back to torch. %s=0 hides this", error, _ENVIRONMENT_VARIABLE)
