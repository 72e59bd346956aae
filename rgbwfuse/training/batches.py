"""The stream of training batches: simulated in worker processes, pinned, and copied to the device asynchronously."""

import math
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from itertools import count
from typing import Any

import cv2
import torch
from torch import Tensor

from rgbwfuse.errors import RgbwError
from rgbwfuse.runtime.distributed import DistributedContext
from rgbwfuse.simulation.patch_dataset import PatchDataset
from rgbwfuse.training.patch_reuse import sample_reused_patches
from rgbwfuse.training.recipe import Recipe
from rgbwfuse.training.signals import ignore_signals

_MAX_DEFAULT_WORKER_COUNT = 32
# Python's default start method imports the caller's script again, which would train again unless it has a guard.
_WORKER_START_METHOD = "fork" if sys.platform == "linux" else None


def get_default_worker_count(device: torch.device, local_process_count: int) -> int:
    """Return 0 for the CPU, and otherwise the available core count per process, less one for the trainer."""
    if device.type == "cpu":
        return 0
    core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(max(core_count // local_process_count - 1, 1), _MAX_DEFAULT_WORKER_COUNT)


class _PackedBatches(torch.utils.data.Dataset[Tensor | Exception]):
    """Maps an index to the `patch_count` items of `patches` from there on, as one tensor with a row for each item.

    Each tensor from a worker costs a shared memory handshake, a pinned copy and an upload.
    """

    def __init__(self, patches: PatchDataset, patch_count: int) -> None:
        self._patches, self._patch_count = patches, patch_count

    def __getitem__(self, start: int) -> Tensor | Exception:
        try:
            items = [self._patches[index] for index in range(start, start + self._patch_count)]
        except (RgbwError, OSError) as error:
            return error  # if it were raised, torch would put the worker's traceback into its message
        return torch.cat([tensor.flatten() for item in items for tensor in item.values()]).view(len(items), -1)


def _raise_if_error(batch: Tensor | Exception) -> Tensor:
    if isinstance(batch, Exception):
        raise batch
    return batch


def _unpack_rows(rows: Tensor, shapes: Mapping[str, torch.Size]) -> dict[str, Tensor]:
    """Split rows from `_PackedBatches` into the items' tensors, which have `shapes`."""
    fields = rows.split([shape.numel() for shape in shapes.values()], 1)
    return {name: field.contiguous().view(len(rows), *shapes[name]) for name, field in zip(shapes, fields, strict=True)}


@contextmanager
def _disable_opencv_threads() -> Iterator[None]:
    """A worker forked in this block uses one core. It would otherwise inherit a thread pool without its threads."""
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        yield
    finally:
        cv2.setNumThreads(thread_count)


@contextmanager
def _run_loader(loader: Any) -> Iterator[Iterator[Tensor]]:
    """Yield the loader's batches, and end its workers on exit. They ignore the SIGTERM that Python would send."""
    other_children = set(multiprocessing.active_children())
    with _disable_opencv_threads() if loader.num_workers else nullcontext():
        iterator = iter(loader)
    workers = set(multiprocessing.active_children()) - other_children
    try:
        try:
            yield map(_raise_if_error, iterator)
        finally:
            # This waits for the workers, so a dying one has its exit code below, even if its pipe broke first.
            with suppress(RuntimeError):  # torch's SIGCHLD handler raises wherever this thread is
                if workers:
                    iterator._shutdown_workers()  # torch has no public equivalent, and a traceback delays `__del__`
    except (RuntimeError, OSError, EOFError) as error:
        if dead_worker := next((worker for worker in workers if worker.exitcode), None):
            raise RgbwError(
                f"loader worker {dead_worker.pid} ended with exit code {dead_worker.exitcode}; "
                "if memory or shared memory ran out, lower data.workers"
            ) from error
        raise
    finally:
        for worker in workers:
            worker.kill()
            worker.join()


def _copy_to_device(batches: Iterator[Tensor], device: torch.device) -> Iterator[Tensor]:
    """Yield `batches` on `device`. On CUDA the copies use a separate stream, so they overlap with queued steps."""
    if device.type != "cuda":
        yield from (batch.to(device) for batch in batches)
        return
    copy_stream, compute_stream = torch.cuda.Stream(device), torch.cuda.current_stream(device)
    for batch in batches:
        with torch.cuda.stream(copy_stream):
            uploaded = batch.to(device, non_blocking=True)
        compute_stream.wait_stream(copy_stream)
        uploaded.record_stream(compute_stream)
        yield uploaded


@contextmanager
def open_batches(
    dataset: PatchDataset, recipe: Recipe, first_step: int, device: torch.device, context: DistributedContext
) -> Iterator[Iterator[dict[str, Tensor]]]:
    """Yield this process's micro-batches from `first_step` on. A step's patches do not depend on the process count."""
    micro_batch_count = recipe.optimizer.accumulate * context.size
    batch_size, worker_count = recipe.data.batch // micro_batch_count, recipe.data.workers
    if worker_count is None:
        worker_count = get_default_worker_count(device, context.local_size)
    new_patch_count = math.ceil(batch_size / recipe.data.reuse)
    starts = count((first_step * micro_batch_count + context.rank) * batch_size, context.size * batch_size)
    shapes = {name: tensor.shape for name, tensor in dataset[0].items()}
    loader = torch.utils.data.DataLoader(
        _PackedBatches(dataset, new_patch_count),
        batch_size=None,
        sampler=starts,
        num_workers=worker_count,
        multiprocessing_context=_WORKER_START_METHOD if worker_count else None,
        prefetch_factor=4 if worker_count else None,
        pin_memory=device.type == "cuda",
        worker_init_fn=ignore_signals,
        generator=torch.Generator(),
    )
    with _run_loader(loader) as host_batches:
        batches = _copy_to_device(host_batches, device)
        if recipe.data.reuse > 1:
            batches = sample_reused_patches(batches, batch_size, device, recipe.seed + first_step + context.rank)
        yield (_unpack_rows(rows, shapes) for rows in batches)


class DataWaitTimer:
    """Measures how long `device` waits for data. On CUDA it uses events, because the host runs ahead of the device."""

    def __init__(self, device: torch.device) -> None:
        self._uses_events = device.type == "cuda"
        self._intervals: list[tuple[Any, Any]] = []

    def _record_time(self) -> Any:
        if not self._uses_events:
            return time.monotonic()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    @contextmanager
    def measure_wait(self) -> Iterator[None]:
        start = self._record_time()
        yield
        self._intervals.append((start, self._record_time()))

    def read_seconds(self) -> float:
        """Return the total wait since the previous call. The device must have finished its queued work."""
        intervals, self._intervals = self._intervals, []
        return sum(start.elapsed_time(end) / 1000 if self._uses_events else end - start for start, end in intervals)
