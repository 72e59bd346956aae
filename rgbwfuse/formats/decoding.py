"""Error handling that the decoders of all formats share."""

from collections.abc import Iterator
from contextlib import contextmanager

from rgbwfuse.errors import RgbwError


@contextmanager
def convert_errors(cause: str, *error_types: type[Exception]) -> Iterator[None]:
    """Raise a library's errors of `error_types` as an `RgbwError` with `cause`. The caller adds the file name."""
    try:
        yield
    except RgbwError:
        raise
    except error_types as error:
        raise RgbwError(f"{cause} ({error})") from error
