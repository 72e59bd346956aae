"""The opt-in to distributed work. This module does not import torch, so every command can use it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_enabled = ContextVar("rgbwfuse_distribution_enabled", default=False)


@contextmanager
def enable_distribution() -> Iterator[None]:
    """Under torchrun, divide the work of the calls in this block among all processes, as the command line does.

    It applies to `train`, `resume`, `fuse_dataset`, `fuse_video`, `score` and `rank`. Every process must make the same
    calls with the same arguments. Outside the block each process works alone; without torchrun it has no effect.

    Example:
        >>> with enable_distribution():
        ...     rgbwfuse.train("nafnet", "run", "photos", settings={"steps": 1, "validation.patches": 0}).step
        1
    """
    token = _is_enabled.set(True)
    try:
        yield
    finally:
        _is_enabled.reset(token)


def is_distribution_enabled() -> bool:
    """Return whether the caller is inside `enable_distribution`."""
    return _is_enabled.get()
