"""A pool of large buffers. Reusing them avoids the page faults of a fresh allocation."""

import atexit
import math
import mmap
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch
from torch import Tensor

from rgbwfuse.runtime.eager import is_eager_inference

_MIN_LARGE_BYTES = 2**22
_MIN_SMALL_BYTES = 2**18  # pooled within `enable_buffer_pool` only, because malloc would unmap them between frames
MAX_IDLE_BYTES = 2**26  # retained outside `enable_buffer_pool`
_CPU = torch.device("cpu")
_free_blocks: list[mmap.mmap] = []
_active_scopes: list[object] = []
_lock = threading.RLock()  # reentrant: the garbage collector may release a block inside any of these functions


def _pop_block(is_suitable: Callable[[int], bool]) -> mmap.mmap | None:
    """Remove and return the smallest free block of a suitable length. Of equal ones, it is the last that was freed."""
    with _lock, suppress(ValueError):  # there is none, or a finalizer evicted it
        block = min((block for block in _free_blocks[::-1] if is_suitable(len(block))), key=len)
        _free_blocks.remove(block)
        return block
    return None


def _map_block(length: int) -> mmap.mmap:
    block = mmap.mmap(-1, length, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _acquire_block(size: int) -> mmap.mmap:
    if size < _MIN_LARGE_BYTES:  # it takes the next power of two, and never a large block
        length = 1 << (size - 1).bit_length()
        return _pop_block(lambda free_length: free_length == length) or _map_block(length)
    with _lock:
        if block := _pop_block(lambda free_length: free_length >= size):
            return block
        _free_blocks.clear()  # all are too small, and would only increase the peak memory
    return _map_block(size + size // 4)  # pages cost nothing until they are touched


def _release_blocks(*blocks: mmap.mmap) -> None:
    with _lock:
        _free_blocks.extend(blocks)
        while not _active_scopes and sum(map(len, _free_blocks)) > MAX_IDLE_BYTES:
            del _free_blocks[:1]


@contextmanager
def enable_buffer_pool() -> Iterator[None]:
    """Retain all freed buffers until the last such context in any thread exits, then only `MAX_IDLE_BYTES`."""
    _active_scopes.append(None)
    try:
        yield
    finally:
        _active_scopes.pop()
        _release_blocks()


def enable_global_buffer_pool() -> None:
    """Retain all freed buffers until the process exits."""
    _active_scopes.append(None)
    atexit.register(_free_blocks.clear)  # unloading torch's libraries pages in 100 MB, raising the peak memory


def allocate_tensor(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an uninitialized tensor. On the CPU, its memory returns to the pool when its last view is freed."""
    size = math.prod(shape) * dtype.itemsize
    if size < (_MIN_SMALL_BYTES if _active_scopes else _MIN_LARGE_BYTES) or device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    block = _acquire_block(size)
    array = np.frombuffer(block, np.uint8, size)
    weakref.finalize(array, _release_blocks, block).atexit = False
    return torch.from_numpy(array).view(dtype).view(shape)


def allocate_buffer(*shape: int) -> Tensor:
    """Return `allocate_tensor` for float32 on the CPU."""
    return allocate_tensor(shape, torch.float32, _CPU)


def allocate_like(x: Tensor) -> Tensor | None:
    """Return a channels-last `out` argument with the shape of (N, C, H, W) `x`, or None if torch must allocate."""
    if not is_eager_inference(x):
        return None
    return allocate_buffer(len(x), *x.shape[2:], x.shape[1]).permute(0, 3, 1, 2)
