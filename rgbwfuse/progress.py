"""Progress bars and log messages on stderr. The Python API is silent unless `show_progress` is called."""

import functools
import logging
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

log = logging.getLogger("rgbwfuse")
_SECONDS_BETWEEN_LINES = 15


@functools.cache
def _get_console() -> Console:
    """Return the console that log lines and progress bars share, so that a line is printed above a live bar."""
    from rich.console import Console

    return Console(stderr=True, markup=False, highlight=False, emoji=False)


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        console, lines = _get_console(), record.getMessage().split("\n")
        if console.is_terminal:  # which would break lines inside words and paths
            wrapper = textwrap.TextWrapper(console.width, break_long_words=False, break_on_hyphens=False)
            lines = list(map(wrapper.fill, lines))
        console.print("\n".join(lines), soft_wrap=True)


def show_progress() -> None:
    """Send progress and log messages to stderr, as the command line does.

    They go through the `logging` logger "rgbwfuse", whose handlers this replaces.

    Example:
        >>> show_progress()
    """
    log.handlers = [_ConsoleHandler()]
    log.propagate = False
    log.setLevel(logging.INFO)


@contextmanager
def open_progress_bar(label: str) -> Iterator[Callable[[float, str], None]]:
    """Yield `update(fraction, status)`, which draws a bar on a terminal and logs a periodic line elsewhere."""
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    console = _get_console()
    if console.is_terminal and log.isEnabledFor(logging.INFO):
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[status]}", markup=False),
        )
        with Progress(*columns, console=console, transient=True, refresh_per_second=2) as bar:
            task = bar.add_task(label, total=1, status="")
            yield lambda fraction, status: bar.update(task, completed=fraction, status=status)
        return
    next_log_time = time.monotonic() + _SECONDS_BETWEEN_LINES

    def update(fraction: float, status: str) -> None:
        nonlocal next_log_time
        if time.monotonic() >= next_log_time:
            next_log_time = time.monotonic() + _SECONDS_BETWEEN_LINES
            log.info("%s: %.0f%% %s", label, 100 * fraction, status)

    yield update


def format_count(count: int, noun: str) -> str:
    """Return `count` with `noun` in the singular or plural, such as "1 scene" or "3 scenes"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@contextmanager
def count_progress(label: str, total_count: int) -> Iterator[Callable[[int], None]]:
    """Yield `update(completed_count)`, which shows the percentage and the count of completed items."""
    with open_progress_bar(label) as update:
        yield lambda completed_count: update(completed_count / total_count, f"({completed_count} of {total_count})")


def track_progress[T](items: Sequence[T], label: str) -> Iterator[T]:
    """Yield `items`, and show how many of them are complete."""
    with count_progress(label, len(items)) as update:
        for completed_count, item in enumerate(items):
            update(completed_count)
            yield item
