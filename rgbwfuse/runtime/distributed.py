"""Collective operations over the processes that torchrun starts, or over a single process."""

import atexit
import gc
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from rgbwfuse.errors import ErrorCollector
from rgbwfuse.runtime.launch import is_distribution_enabled


def _shutdown_process_group() -> None:
    """Stop Gloo's threads. They need the GIL to free tensors, and abort the process during interpreter shutdown."""
    gc.collect()  # a finished DistributedDataParallel still holds the group, and so its threads
    if distributed.is_initialized():
        distributed.destroy_process_group()
    time.sleep(0.2)  # lets the threads finish if another reference to the group remains


@dataclass(frozen=True)
class DistributedContext:
    rank: int = 0
    size: int = 1
    local_size: int = 1  # processes on this machine

    @staticmethod
    def join(device: torch.device) -> DistributedContext:
        """Return torchrun's processes inside `enable_distribution`, and otherwise this process alone."""
        if not is_distribution_enabled() or int(os.environ.get("WORLD_SIZE", 1)) == 1 or "RANK" not in os.environ:
            return DistributedContext()
        if not distributed.is_initialized():
            if device.type == "cuda":
                torch.cuda.set_device(device)
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            distributed.init_process_group(backend, timeout=timedelta(hours=12))
            atexit.register(_shutdown_process_group)
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return DistributedContext(distributed.get_rank(), distributed.get_world_size(), local_size)

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def shard[T](self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.size]

    def gather[T](self, value: T) -> list[T]:
        """Return the `value` of every process, in rank order."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def run_and_gather[T](self, function: Callable[[], T]) -> list[T]:
        """Return the result of `function` in every process. An `RgbwError` in any process is raised in all."""
        errors = ErrorCollector()
        result: Any = None
        with errors.collect():
            result = function()
        outcomes = self.gather((result, list(errors)))
        ErrorCollector(message for _, messages in outcomes for message in messages).raise_if_any()
        return [value for value, _ in outcomes]

    def run_on_main_process[T](self, function: Callable[[], T]) -> T:
        """Return the result of `function`, which runs in rank 0 only, in every process."""
        result: Any = self.run_and_gather(lambda: function() if self.is_main_process else None)[0]
        return result

    @contextmanager
    def enter_on_main_process(self, manager: Any) -> Iterator[Any]:
        """Enter and exit the context `manager` in rank 0 only, and yield its value in every process."""
        with ExitStack() as stack:
            yield self.run_on_main_process(lambda: stack.enter_context(manager))
            self.run_on_main_process(stack.close)
