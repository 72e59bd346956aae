"""Track the files that a command has read, so that it never overwrites them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

_inputs: ContextVar[set[tuple[int, int]] | None] = ContextVar("inputs", default=None)


def _get_file_id(path: str | Path) -> tuple[int, int]:
    """Return the device and inode, which are the same for every path and link to a file."""
    status = os.stat(path)
    return status.st_dev, status.st_ino


@contextmanager
def track_inputs() -> Iterator[None]:
    """Track the inputs of one command. A nested command adds to the inputs of the outer one."""
    inputs = _inputs.get()
    token = _inputs.set(set() if inputs is None else inputs)
    try:
        yield
    finally:
        _inputs.reset(token)


def register_input(path: str | Path) -> None:
    if (inputs := _inputs.get()) is not None:
        with suppress(OSError):
            inputs.add(_get_file_id(path))


def is_input(path: Path) -> bool:
    return path.exists() and _get_file_id(path) in (_inputs.get() or ())
