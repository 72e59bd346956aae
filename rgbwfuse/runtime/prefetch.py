"""Read and write in the background while the caller's thread computes."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager

QUEUE_LENGTH = 3  # enough to absorb one slow read or write


@contextmanager
def read_ahead[T](items: Generator[T]) -> Iterator[Iterator[T]]:
    """Yield an iterator over `items`, produced by a background thread. An exception replaces its item."""
    with closing(items), ThreadPoolExecutor(1) as reader:
        futures = deque(reader.submit(next, items, None) for _ in range(QUEUE_LENGTH))

        def iterate_results() -> Iterator[T]:
            while (item := futures.popleft().result()) is not None:
                futures.append(reader.submit(next, items, None))
                yield item

        yield iterate_results()


@contextmanager
def write_behind[**P](write: Callable[P, None]) -> Iterator[Callable[P, None]]:
    """Yield a function that queues calls of `write` for a background thread. Exiting waits for all of them."""
    pending: deque[Future[None]] = deque()
    with ThreadPoolExecutor(1) as writer:

        def submit(*arguments: P.args, **keywords: P.kwargs) -> None:
            if len(pending) >= QUEUE_LENGTH:
                pending.popleft().result()
            pending.append(writer.submit(write, *arguments, **keywords))

        yield submit
        for future in pending:
            future.result()
