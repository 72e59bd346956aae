"""Defer SIGINT and SIGTERM until the current step is saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Yield the list that signals are collected in. When the block ends, the first of them takes effect.

    It goes to the caller's own handler, if there is one. Either way an exception follows, so that a loop over runs
    does not mistake a stopped run for a finished one.
    """
    received: list[int] = []
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {
        int(number): signal.signal(number, lambda number, _: received.append(number))
        for number in _STOP_SIGNALS
        if is_main_thread and signal.getsignal(number) not in (signal.SIG_IGN, None)
    }
    try:
        yield received
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    if received:
        if callable(handler := previous_handlers.get(received[0])):
            handler(received[0], None)
        raise KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(128 + received[0])


def ignore_signals(worker_id: int) -> None:
    """Keep a loader worker alive until the trainer has saved, if a signal goes to the whole process group."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
