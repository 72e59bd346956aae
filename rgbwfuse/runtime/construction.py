"""Build modules whose weights are about to be loaded."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class _SkipInitializers(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if kwargs and getattr(function, "__module__", None) == torch.nn.init.__name__:
            return kwargs["tensor"]
        return function(*args, **kwargs or {})


@contextmanager
def skip_weight_allocation() -> Iterator[None]:
    """Create tensors on the meta device, and skip `torch.nn.init`, whose meta kernels spend 0.5 s importing SymPy."""
    with torch.device("meta"), _SkipInitializers():
        yield
