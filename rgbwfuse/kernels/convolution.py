"""Zero-padded convolutions that preserve the input size, by Winograd's method where that is faster."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.grad import conv2d_input, conv2d_weight

from rgbwfuse.kernels import winograd
from rgbwfuse.kernels.strips import apply_in_strips
from rgbwfuse.kernels.winograd_schemes import LARGE_3X3, LARGE_5X5, SMALL_3X3, Scheme
from rgbwfuse.runtime.buffers import allocate_buffer
from rgbwfuse.runtime.eager import is_eager_inference, supports_jit_kernels

# Minimum H * W * inputs * outputs for the JIT kernel. Below it, compilation takes longer than F.conv2d.
_MIN_INFERENCE_WORK = 2**22  # per image, so that a result does not depend on the batch size
_MIN_TRAINING_WORK = 2**20  # per batch; lower, because training repeats the call
_MAX_TRAINING_THREADS = 2  # the kernels use one thread, and torch is faster with more than this
_LARGE_TILE_COST = 1.15  # per multiplication, relative to the small tile


class _WinogradFunction(torch.autograd.Function):
    """A 3x3 convolution with both of its gradients by Winograd's method."""

    generate_vmap_rule = True  # `torch.vmap` requires a rule even if no operand is batched

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool, skip: Tensor | None) -> Tensor:
        return winograd.convolve(x, winograd.transform_weights(weight), bias, relu, skip)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, weight, _, relu, _ = inputs
        ctx.save_for_backward(x, weight, output if relu else None)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, relu_output = ctx.saved_tensors
        needs_input, needs_weight, needs_bias, _, needs_skip = ctx.needs_input_grad
        if relu_output is not None:
            gradient = torch.ops.aten.threshold_backward(gradient, relu_output, 0)
        use_jit = is_eager_inference(gradient)  # false for batched gradients and for double backward
        if use_jit:
            gradient = gradient.contiguous(memory_format=torch.channels_last)
        outputs, inputs = weight.shape[:2]
        input_gradient = weight_gradient = None
        if needs_input and use_jit and winograd.can_convolve(outputs, inputs):
            input_gradient = winograd.convolve(gradient, winograd.transform_weights(weight, backward=True))
        elif needs_input:
            input_gradient = conv2d_input(x.shape, weight, gradient, padding=1)
        if needs_weight and use_jit and winograd.can_compute_weight_gradient(inputs, outputs):
            weight_gradient = winograd.compute_weight_gradient(x, gradient)
        elif needs_weight:
            weight_gradient = conv2d_weight(x, weight.shape, gradient, padding=1)
        bias_gradient = gradient.sum((0, 2, 3)) if needs_bias else None
        return input_gradient, weight_gradient, bias_gradient, None, gradient if needs_skip else None


def _select_scheme(x: Tensor, weight: Tensor, large_tiles: bool) -> Scheme | None:
    """Return the fastest scheme, or None if torch is faster."""
    outputs, _, kernel_size, _ = weight.shape
    work = x.numel() * outputs
    if torch.is_grad_enabled():
        is_faster = kernel_size == 3 and work >= _MIN_TRAINING_WORK and torch.get_num_threads() <= _MAX_TRAINING_THREADS
        return SMALL_3X3 if is_faster else None
    if work < _MIN_INFERENCE_WORK * len(x):
        return None
    if kernel_size != 3:
        return LARGE_5X5 if kernel_size == 5 else None
    small, large = (scheme.count_tiles(*x.shape[2:]) * scheme.position_count for scheme in (SMALL_3X3, LARGE_3X3))
    return LARGE_3X3 if large_tiles and large * _LARGE_TILE_COST < small else SMALL_3X3


def _supports_operands(x: Tensor, weight: Tensor, bias: Tensor | None, skip: Tensor | None) -> bool:
    if not supports_jit_kernels(x, weight, bias, skip) or x.ndim != 4 or x.shape[1] != weight.shape[1]:
        return False
    return skip is None or skip.shape == (len(x), len(weight), *x.shape[2:])


def apply_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    relu: bool = False,
    skip: Tensor | None = None,
    large_tiles: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Return (N, outputs, H, W): `x` convolved with a square filter of odd size, plus `skip`, with optional ReLU.

    Float32 on the CPU uses the Winograd kernels if each channel count is under 8 or a multiple of 4: for 3x3 and 5x5
    inference, and for 3x3 training on one or two threads. GPUs, autocast, compilation and export use `F.conv2d`.
    `large_tiles` speeds up 3x3 inference near 64 channels by an eighth, but doubles the rounding error and the compile
    time, so it suits many layers of one shape. `out` is memory that inference may use for the result.
    """
    scheme = _select_scheme(x, weight, large_tiles) if _supports_operands(x, weight, bias, skip) else None
    if scheme is None or not winograd.can_convolve(x.shape[1], len(weight), relu, skip is not None, scheme):
        y = F.conv2d(x, weight, bias, padding=int(weight.shape[-1]) // 2)
        y = y if skip is None else y + skip
        return y.relu_() if relu else y
    if torch.is_grad_enabled():
        return _WinogradFunction.apply(x, weight, bias, relu, skip)
    return winograd.convolve(x, winograd.transform_weights(weight, scheme=scheme), bias, relu, skip, out)


class Conv3x3(nn.Conv2d):
    """`apply_conv2d` as a layer."""

    def __init__(self, inputs: int, outputs: int, relu: bool = False, large_tiles: bool = False) -> None:
        super().__init__(inputs, outputs, 3, padding=1)
        self.relu, self.large_tiles = relu, large_tiles

    def forward(self, x: Tensor, skip: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        return apply_conv2d(x, self.weight, self.bias, self.relu, skip, self.large_tiles, out)


def apply_projected_conv(x: Tensor, layer: Conv3x3, projection: nn.Conv2d, gated: bool = False) -> Tensor:
    """Return the 1x1 `projection` of `layer(x)`, which has a ReLU. If `gated`, the product of its halves is projected.

    Inference on the CPU does all in one pass, and never stores the wide intermediate result.
    """

    def apply_layers(strip: Tensor) -> Tensor:
        features = layer(strip)
        return projection(torch.mul(*features.chunk(2, 1)) if gated else features)

    weight, bias = layer.weight, projection.bias
    can_fuse = is_eager_inference(projection.weight, bias) and _supports_operands(x, weight, layer.bias, None)
    scheme = _select_scheme(x, weight, layer.large_tiles) if can_fuse and layer.relu else None
    if (
        scheme is None
        or bias is None
        or not winograd.can_convolve(
            x.shape[1], len(weight), relu=True, scheme=scheme, gated=gated, projected_channels=len(bias)
        )
    ):
        return apply_in_strips(apply_layers, x, halo=1)
    weights = winograd.transform_weights(weight, scheme=scheme)
    return winograd.convolve(x, weights, layer.bias, relu=True, gated=gated, projection=(projection.weight, bias))


class GatedConv3x3(nn.Module):
    """One convolution times another that is clipped to 0..1. Inference on the CPU does both in one pass."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.value, self.gate = Conv3x3(inputs, outputs), Conv3x3(inputs, outputs)
        nn.init.constant_(self.gate.get_parameter("bias"), 0.5)  # the center of the gate's linear range

    def forward(self, x: Tensor) -> Tensor:
        weight = self.value.weight
        can_fuse = not torch.is_grad_enabled() and _supports_operands(x, weight, self.value.bias, None)
        scheme = _select_scheme(x, weight, large_tiles=True) if can_fuse else None
        if scheme is None or not winograd.can_convolve(x.shape[1], 2 * len(weight), scheme=scheme, gated=True):
            return self.value(x) * F.hardtanh(self.gate(x), 0, 1)
        weight, bias = map(torch.cat, zip(self.value.parameters(), self.gate.parameters(), strict=True))
        return winograd.convolve(x, winograd.transform_weights(weight, scheme=scheme), bias, gated=True)


class Conv3x3Stack(nn.Sequential):
    """`depth` layers with ReLU and `width` output channels each.

    In CPU inference they share one buffer, and each writes a few rows above its input. That halves the memory, and the
    output rows are already in the cache.
    """

    def __init__(self, inputs: int, width: int, depth: int) -> None:
        wide = (Conv3x3(width, width, relu=True, large_tiles=True) for _ in range(depth - 1))
        super().__init__(Conv3x3(inputs, width, relu=True), *wide)
        self.width = width

    def forward(self, x: Tensor) -> Tensor:
        if not is_eager_inference(x):
            return super().forward(x)
        rows = len(x) * x.shape[2]
        starts = range(0, winograd.OVERLAP_OFFSET_ROWS * len(self), winograd.OVERLAP_OFFSET_ROWS)
        shared = allocate_buffer(starts[-1] + rows, x.shape[3], self.width)
        for layer, start in zip(self, reversed(starts), strict=True):
            x = layer(x, out=shared[start : start + rows])
        return x
