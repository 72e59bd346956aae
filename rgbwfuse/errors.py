"""The exception for invalid input, and helpers that collect and prefix its messages."""

from collections.abc import Iterator
from contextlib import contextmanager


class RgbwError(ValueError):
    """Invalid input.

    Args:
        problems: The error messages. Each names a file or setting, and the cause.

    Example:
        >>> try:
        ...     rgbwfuse.read_bin("absent.bin")
        ... except RgbwError as error:
        ...     error.problems
        ('absent.bin: No such file or directory',)
    """

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return "\n  ".join([f"{len(self.problems)} problems:", *self.problems])


class ErrorCollector(list[str]):
    """A list of error messages that are raised together, so that a user can fix them all at once."""

    @contextmanager
    def collect(self) -> Iterator[None]:
        try:
            yield
        except RgbwError as error:
            self.extend(error.problems)

    def raise_if_any(self) -> None:
        if self:
            raise RgbwError(*dict.fromkeys(self))


@contextmanager
def prefix_errors(subject: object, *exception_types: type[Exception], cause: str = "") -> Iterator[None]:
    """Prefix every `RgbwError` with `subject`, and convert exceptions of `exception_types` to `RgbwError`."""
    try:
        yield
    except RgbwError as error:
        raise RgbwError(*(f"{subject}: {problem}" for problem in error.problems)) from error
    except exception_types as error:
        detail = getattr(error, "strerror", None) or str(error).partition("\n")[0] or type(error).__name__
        raise RgbwError(f"{subject}: {cause} ({detail})" if cause else f"{subject}: {detail}") from error
