"""Detect whether code may bypass torch's dispatcher and access the memory of tensors directly."""

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad


def _is_dispatch_mode_active() -> bool:
    """Return whether a mode such as `FlopCounterMode` observes operators. Torch has no public query for this.

    If a later torch removes the private one, the result is True, which only disables the kernels.
    """
    get_mode_count = getattr(torch._C, "_len_torch_dispatch_stack", None)
    return get_mode_count is None or get_mode_count() > 0


def _is_dense_cpu_float32(x: Tensor) -> bool:
    if type(x) not in (Tensor, nn.Parameter) or not x.is_cpu or x.dtype != torch.float32:
        return False
    try:
        return x.data_ptr() != 0 and forward_ad.unpack_dual(x).tangent is None
    except RuntimeError:  # sparse tensors and the wrappers of `torch.func` have no storage
        return False


def supports_jit_kernels(*tensors: Tensor | None) -> bool:
    """Return whether `tensors` are non-empty float32 CPU tensors, outside tracing, autocast and function transforms."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch.is_autocast_enabled("cpu"):
        return False
    if _is_dispatch_mode_active():
        return False
    new_tensor = torch.empty(1, dtype=torch.float32, device="cpu")  # `torch.func.grad` and `jvp` wrap even this
    return all(_is_dense_cpu_float32(x) for x in (*tensors, new_tensor) if x is not None)


def is_eager_inference(*tensors: Tensor | None) -> bool:
    """Return whether gradients are disabled and `supports_jit_kernels(*tensors)`."""
    return not torch.is_grad_enabled() and supports_jit_kernels(*tensors)
