"""A thread pool for nested tasks, with a memory budget."""

import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import Any, NamedTuple

LEAF_DEPTH = math.inf  # of short tasks without subtasks, which any waiting thread may therefore run


class Task(NamedTuple):
    run: Callable[[], Any]
    memory: int = 0  # bytes


@dataclass(eq=False)
class _TaskGroup:
    """The tasks of one call of `ThreadPool.run_tasks`."""

    depth: float
    pending: deque[tuple[int, Task]]
    running_count: int = 0
    results: dict[int, Any] = field(default_factory=dict)
    errors: dict[int, BaseException] = field(default_factory=dict)

    def is_finished(self) -> bool:
        return not self.pending and not self.running_count


class ThreadPool:
    """Up to `thread_count` threads, which start on demand and call `initializer` first.

    Tasks may submit nested tasks of a greater `depth`. A thread that waits for its subtasks runs queued tasks of the
    same or greater `depth`. A task starts only when its `memory` fits in `memory_budget_bytes`. To avoid deadlock, a
    task that reserves memory may only submit tasks that reserve none.
    """

    def __init__(self, thread_count: int, memory_budget_bytes: int, initializer: Callable[[], None]) -> None:
        self.thread_count = thread_count
        self.reservation_count = 0  # running tasks that reserve memory
        self._memory_budget_bytes = memory_budget_bytes
        self._reserved_bytes = 0
        self._initializer = initializer
        self._condition = threading.Condition()
        self._is_shut_down = False
        self._groups: list[_TaskGroup] = []
        self._workers: list[threading.Thread] = []

    def run_tasks(self, tasks: Sequence[Task], depth: float) -> list[Any]:
        """Return the results of `tasks` in order. An exception cancels those not started; the earliest is raised."""
        group = _TaskGroup(depth, deque(enumerate(tasks)))
        is_worker = threading.current_thread() in self._workers
        with self._condition:
            if self._is_shut_down:
                raise CancelledError
            for _ in range(min(len(tasks) - is_worker, self.thread_count - len(self._workers))):
                worker = threading.Thread(target=self._run_worker, name="rgbwfuse")
                worker.start()
                self._workers.append(worker)
            self._groups.append(group)
            self._condition.notify_all()
            if not is_worker:
                self._condition.wait_for(group.is_finished)
        while self._run_next_task(group.is_finished, group):
            pass
        with self._condition:
            self._groups.remove(group)
        if group.errors:
            raise group.errors[min(group.errors)]
        return [group.results.pop(index) for index in range(len(tasks))]

    def shutdown(self) -> None:
        """Cancel all pending tasks, and join the threads."""
        with self._condition:
            self._is_shut_down = True
            for group in self._groups:
                group.errors |= {index: CancelledError() for index, _ in group.pending}
                group.pending.clear()
            self._condition.notify_all()
        for worker in self._workers:
            worker.join()

    def _run_worker(self) -> None:
        self._initializer()
        while self._run_next_task(lambda: self._is_shut_down):
            pass

    def _get_reservation(self, task: Task) -> int:
        """Return the bytes to reserve for `task`. A task that exceeds the budget runs alone."""
        return min(task.memory, self._memory_budget_bytes)

    def _select_group(self, awaited: _TaskGroup | None) -> _TaskGroup | None:
        """Return the group to run from: `awaited`, else the oldest. Waits for leaf tasks are too short for others."""
        groups = self._groups
        if awaited:
            deeper = [group for group in groups if group.depth >= awaited.depth]
            groups = [awaited] if awaited.depth == LEAF_DEPTH else [awaited, *deeper]
        available_bytes = self._memory_budget_bytes - self._reserved_bytes
        ready = (group for group in groups if group.pending)
        return next((group for group in ready if self._get_reservation(group.pending[0][1]) <= available_bytes), None)

    def _run_next_task(self, should_stop: Callable[[], bool], awaited: _TaskGroup | None = None) -> bool:
        """Wait for a task, run it and return True. Return False without running one once `should_stop()`."""
        with self._condition:
            while not should_stop() and not (group := self._select_group(awaited)):
                self._condition.wait()
            if should_stop() or not group:
                return False
            index, task = group.pending.popleft()
            memory = self._get_reservation(task)
            group.running_count += 1
            self._update_reservation(memory)
        try:
            group.results[index] = task.run()
        except BaseException as error:  # `run_tasks` raises it in the waiting thread
            with self._condition:
                group.errors[index] = error
                group.pending.clear()
        del task  # drop the references to its arguments before `run_tasks` can return
        with self._condition:
            group.running_count -= 1
            self._update_reservation(-memory)
            if memory or group.is_finished():
                self._condition.notify_all()
        return True

    def _update_reservation(self, byte_count: int) -> None:
        self._reserved_bytes += byte_count
        self.reservation_count += (byte_count > 0) - (byte_count < 0)
