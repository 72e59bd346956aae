"""Set torch's process-wide float32 precision flags for a block, and restore them exactly."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_backends: Any = torch.backends  # the stubs lack the per-operator flags

# By device type: the backend's flag, and the flags of its convolutions and matrix products.
_FLAGS: dict[str, tuple[Any, tuple[Any, Any]]] = {
    "cpu": (_backends.mkldnn, (_backends.mkldnn.conv, _backends.mkldnn.matmul)),
    "cuda": (_backends.cudnn, (_backends.cudnn.conv, _backends.cuda.matmul)),
}
_lock = threading.Lock()
_active_devices: list[torch.device] = []
_undo = ExitStack()


def _set_precision(device_type: str, precision: str, undo: ExitStack) -> None:
    """Set convolutions and matrix products on `device_type` to "ieee" or "tf32". Closing `undo` restores the flags.

    A flag inherits its parent's value until it is set, and cuDNN's cannot be unset. From the root down, a flag that
    differs from its parent must have been set explicitly, so writing its value back restores it exactly.
    """
    backend, operations = _FLAGS[device_type]
    accepted = ("ieee", "none") if precision == "ieee" else (precision,)
    flags: list[tuple[Any, Any]] = [(_backends, None)] if precision == "ieee" else []
    if device_type == "cuda":  # the setter of `mkldnn.fp32_precision` writes the root flag instead
        flags.append((backend, _backends))
    for flag, parent in [*flags, *((operation, backend) for operation in operations)]:
        if all(operation.fp32_precision in accepted for operation in operations):
            return
        if (previous := flag.fp32_precision) != precision:
            is_inherited = parent is not None and previous == parent.fp32_precision
            undo.callback(setattr, flag, "fp32_precision", "none" if is_inherited else previous)
            flag.fp32_precision = precision


@contextmanager
def configure_cuda_training(use_tf32: bool) -> Iterator[None]:
    """Enable cuDNN's benchmark mode, and TF32 if `use_tf32`. Otherwise float32 operations use IEEE arithmetic."""
    with ExitStack() as undo:
        undo.callback(setattr, _backends.cudnn, "benchmark", _backends.cudnn.benchmark)
        _backends.cudnn.benchmark = True
        _set_precision("cuda", "tf32" if use_tf32 else "ieee", undo)
        yield


@contextmanager
def use_ieee_float32(device: torch.device) -> Iterator[None]:
    """Disable TF32 and bfloat16 in convolutions and matrix products, until all such contexts in all threads exit."""
    try:
        with _lock:
            _active_devices.append(device)
            if device.type in _FLAGS:
                _set_precision(device.type, "ieee", _undo)
        yield
    finally:
        with _lock:
            _active_devices.remove(device)
            if not _active_devices:
                _undo.close()
