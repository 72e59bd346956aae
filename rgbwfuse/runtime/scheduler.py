"""Three nested levels of parallelism (frames, tiles, row chunks) on one thread pool with one memory budget."""

import ctypes
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch

from rgbwfuse.arrays import ceil_div
from rgbwfuse.runtime.buffers import enable_buffer_pool
from rgbwfuse.runtime.device import CPU, reset_thread_settings
from rgbwfuse.runtime.thread_pool import LEAF_DEPTH, Task, ThreadPool

MEMORY_BUDGET_BYTES = 3 * 2**29  # for all concurrent items of one call and its nested calls
_MAX_CHUNK_THREADS = 32  # bounds the memory of their strips, which the budget does not cover
# MKL is statically linked into this library, where threadpoolctl cannot find it.
_TORCH_LIBRARY = Path(torch.__file__).parent / "lib" / f"libtorch_cpu.{'dylib' if sys.platform == 'darwin' else 'so'}"


@dataclass(frozen=True)
class _TaskContext:
    """The thread pool, nesting depth and memory reservation of the running task."""

    pool: ThreadPool | None = None
    depth: float = 0
    reserves_memory: bool = False


_ROOT_CONTEXT = _TaskContext()
_task_context = ContextVar("rgbwfuse_task_context", default=_ROOT_CONTEXT)


def _disable_intra_op_threads(default_thread_count: int) -> None:
    """Limit torch to one thread in this thread only. `torch.set_num_threads` would also limit future threads."""
    torch.get_num_threads()  # triggers torch's lazy per-thread initialization, which would reset the limit
    with suppress(OSError, AttributeError):
        libraries = ctypes.CDLL(str(_TORCH_LIBRARY))
        if torch.backends.mkl.is_available():
            libraries.MKL_Set_Num_Threads_Local(1)
        libraries.omp_set_num_threads(1)
    if torch.get_num_threads() > 1:  # no such symbols, as on Windows: set globally, then restore the default
        torch.set_num_threads(1)
        restore_thread = threading.Thread(target=torch.set_num_threads, args=(default_thread_count,))
        restore_thread.start()
        restore_thread.join()


def _make_task[T, R](function: Callable[[T], R], item: T, context: _TaskContext, memory: int = 0) -> Task:
    """Return a task that calls `function(item)` with the caller's inference mode and context variables."""
    is_inference = torch.is_inference_mode_enabled()

    def run() -> R:
        _task_context.set(context)
        with torch.inference_mode(is_inference), torch.no_grad():
            return function(item)

    return Task(partial(copy_context().run, run), memory)


def map_parallel[T, R](
    function: Callable[[T], R],
    items: Iterable[T],
    device: torch.device | None = None,
    memory: Callable[[T], int] = lambda item: 0,
) -> list[R]:
    """Return `function` of each of `items` in order, without gradients or autocast. No thread outlives the call.

    On the CPU, up to `torch.get_num_threads()` items run concurrently. Torch's operators use one thread even for a
    single item, so results do not depend on the thread count. Calls nest: threads without a frame run tiles of the
    frames in progress, and then chunks of those tiles (see `split_range`).

    Unless `device`, which `function` uses, is the CPU, the items run serially in the calling thread. `memory` returns
    the bytes that an item needs. Concurrent items need at most `MEMORY_BUDGET_BYTES` in total.
    """
    device, context, thread_count = device or CPU, _task_context.get(), torch.get_num_threads()
    with enable_buffer_pool(), reset_thread_settings(device):  # for the items that this thread runs
        if device.type != "cpu" or context.reserves_memory or (not context.pool and thread_count == 1):
            return [_make_task(function, item, context).run() for item in items]
        initializer = partial(_disable_intra_op_threads, thread_count)
        pool = context.pool or ThreadPool(thread_count, MEMORY_BUDGET_BYTES, initializer)
        depth = context.depth + 1
        sizes = [(item, memory(item)) for item in items]
        tasks = [_make_task(function, item, _TaskContext(pool, depth, size > 0), size) for item, size in sizes]
        try:
            return pool.run_tasks(tasks, depth)
        finally:
            if not context.pool:
                pool.shutdown()


def split_range(length: int, min_length: int) -> list[range]:
    """Return `range(length)` as near-equal chunks of at least `min_length`, one per thread available to this task.

    There are several only inside an item of `map_parallel` that reserves memory, while there are fewer such items than
    threads. The split is nondeterministic, so results must not depend on it.
    """
    context, count = _task_context.get(), 1
    if context.pool and context.reserves_memory and context.depth != LEAF_DEPTH:
        thread_count = ceil_div(min(context.pool.thread_count, _MAX_CHUNK_THREADS), context.pool.reservation_count)
        count = max(min(thread_count, length // min_length), 1)
    return [range(start, stop) for start, stop in pairwise(index * length // count for index in range(count + 1))]


def run_chunks(function: Callable[[range], object], chunks: list[range]) -> None:
    """Call `function`, which writes its results in place, on each of `chunks`. Idle threads run some of the calls."""
    pool = _task_context.get().pool
    if pool and len(chunks) > 1:
        context = _TaskContext(pool, LEAF_DEPTH, reserves_memory=True)
        pool.run_tasks([_make_task(function, chunk, context) for chunk in chunks], LEAF_DEPTH)
    else:
        for chunk in chunks:
            function(chunk)
