"""Type aliases and helpers for the arrays that pass between modules.

A *plane* holds raw values: a uint16 array on the host, or an int32 tensor on an accelerator, because torch has almost
no uint16 operators. Code for both uses the operations that NumPy and torch have in common, and does not import torch.
"""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rgbwfuse.errors import RgbwError

type Array = NDArray[Any]
type RawImage = NDArray[np.uint16]  # (H, W) raw values in DN
type RgbImage = NDArray[np.uint8]  # (H, W, 3) display values
type ArrayOrTensor = Any  # mypy cannot follow operations that are dispatched by `get_namespace`


def is_tensor(values: object) -> bool:
    return "torch" in sys.modules and isinstance(values, sys.modules["torch"].Tensor)


def get_namespace(values: ArrayOrTensor) -> Any:
    """Return the module whose functions apply to `values`: torch or NumPy."""
    return sys.modules["torch"] if is_tensor(values) else np


def copy_as_float32(values: ArrayOrTensor) -> ArrayOrTensor:
    return values.to(get_namespace(values).float32, copy=True) if is_tensor(values) else np.array(values, np.float32)


def copy_to_device_of(reference: ArrayOrTensor, values: Array) -> ArrayOrTensor:
    """Return `values` as a tensor on the device of `reference` if that is a tensor, and otherwise unchanged."""
    return get_namespace(reference).from_numpy(values.copy()).to(reference.device) if is_tensor(reference) else values


def as_array(values: Any) -> Array:
    """Return `values` (an array, a tensor on any device or nested lists) as a NumPy array."""
    try:
        return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
    except (TypeError, ValueError) as error:
        raise RgbwError(f"cannot be taken as an array ({error})") from error


def as_array_or_device_tensor(values: Any) -> ArrayOrTensor:
    """Return `values` as a NumPy array, unless it is a tensor on an accelerator."""
    return values.detach() if is_tensor(values) and not values.is_cpu else as_array(values)


def ceil_div(dividend: int, divisor: int) -> int:
    """Return `dividend / divisor`, rounded up."""
    return -(-dividend // divisor)
