"""Estimate the PSNR that quantizing each activation of a backbone costs, and select the range that minimizes it.

Activations are heavy-tailed: edges at low gain reach 50 times the standard deviation of flat areas at high gain. A wide
range leaves the latter a few quantization steps, and a narrow one clips the former. The best compromise differs between
tensors, so each value is weighted by its squared gradient, which is its first-order effect on the result's MSE.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn import functional as F

from rgbwfuse.arrays import Array
from rgbwfuse.errors import RgbwError
from rgbwfuse.onnx.backbone import get_attributes, get_initializers
from rgbwfuse.onnx.calibration_data import CalibrationSample
from rgbwfuse.onnx.graph import BACKBONE_OUTPUT

_BINS_PER_OCTAVE, _MAX_EXPONENT = 8, 12
_MAX_BIN = 2 * _MAX_EXPONENT * _BINS_PER_OCTAVE
_BIN_EDGES = 2 ** (np.arange(_MAX_BIN + 1) / _BINS_PER_OCTAVE - _MAX_EXPONENT)  # the largest magnitude in each bin
_STEP_COUNT = 255
_MIN_WEIGHT = 1e-15  # so that a tensor without a gradient still gets a range that covers its values
# Rounding errors are correlated in flat areas, so they add up to more than independent errors of that variance would.
_ROUNDING_WEIGHT = 3
_DB_PER_RELATIVE_MSE = 10 / math.log(10)
_POINTWISE_OPERATORS: dict[str, Callable[..., Tensor]] = {
    "Add": torch.add,
    "Clip": torch.clip,
    "Mul": torch.mul,
    "Relu": torch.relu,
}


class ActivationRange(NamedTuple):
    """A quantization range, and the estimated loss of PSNR from rounding and clipping to it."""

    low: float
    high: float
    loss_db: float


@dataclass
class ActivationStatistics:
    """`weights` has the squared gradients of the negative and the positive values, summed in bins of magnitude."""

    weights: Array = field(default_factory=lambda: np.zeros((2, len(_BIN_EDGES))))
    mac_count: int = 0  # of the node that computes the activation

    def add_values(self, values: Tensor, gradient: Tensor) -> None:
        bins = ((values.abs().log2() + _MAX_EXPONENT) * _BINS_PER_OCTAVE).ceil().clip(0, _MAX_BIN).long()
        weights = (gradient.square() + _MIN_WEIGHT) * (values != 0)  # zero is exact in every range
        indices = bins + (values > 0) * len(_BIN_EDGES)
        self.weights += torch.bincount(indices.flatten(), weights.flatten(), self.weights.size).view(2, -1).numpy()

    def select_range(self, symmetric: bool) -> ActivationRange:
        """Return the range with the least weighted error. An asymmetric one may start at 0."""
        limits: Array = np.r_[0, _BIN_EDGES]
        negative_error, positive_error = self.weights @ (_BIN_EDGES[:, None] - limits).clip(0) ** 2
        steps: Array = (limits[:, None] + limits) / _STEP_COUNT
        rounding_error: Array = _ROUNDING_WEIGHT * self.weights.sum() * steps**2 / 12
        errors: Array = negative_error[:, None] + positive_error + rounding_error
        if symmetric:
            errors[limits[:, None] != limits] = np.inf
        low_index, high_index = np.unravel_index(errors.argmin(), errors.shape)
        return ActivationRange(-limits[low_index], limits[high_index], errors.min() * _DB_PER_RELATIVE_MSE)


def _run_node(node: onnx.NodeProto, inputs: Sequence[Tensor]) -> Tensor:
    attributes = get_attributes(node)
    if node.op_type == "Conv":
        padding = attributes.get("pads", [0, 0])[:2]
        x, weight, *bias = inputs
        return F.conv2d(x, weight, bias[0] if bias else None, attributes.get("strides", 1), padding)
    if node.op_type == "DepthToSpace":  # ONNX orders the channels by block position first, and torch by channel
        size = attributes["blocksize"]
        return F.pixel_shuffle(F.channel_shuffle(inputs[0], size**2), size)
    if node.op_type not in _POINTWISE_OPERATORS:
        raise RgbwError(f"the backbone's {node.op_type} operator cannot be quantized; use `precision=float16`")
    return _POINTWISE_OPERATORS[node.op_type](*inputs)


def compute_activations(
    backbone: onnx.ModelProto, constants: Mapping[str, Tensor], inputs: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Run `backbone` in torch, and return its inputs and every node's output by name, in one autograd graph."""
    tensors = {**constants, **{name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}}
    for node in backbone.graph.node:
        tensors[node.output[0]] = _run_node(node, [tensors[name] for name in node.input])
    return {name: tensor for name, tensor in tensors.items() if name not in constants}


@torch.enable_grad()
def measure_activations(
    backbone: onnx.ModelProto, samples: Sequence[CalibrationSample]
) -> dict[str, ActivationStatistics]:
    """Return the statistics of each activation of `backbone`, averaged over `samples`."""
    constants = {name: torch.from_numpy(array.copy()) for name, array in get_initializers(backbone).items()}
    statistics: dict[str, ActivationStatistics] = defaultdict(ActivationStatistics)
    for sample in samples:
        activations = compute_activations(backbone, constants, sample.inputs)
        output_gradient = sample.output_gradient / math.sqrt(len(samples))
        gradients = torch.autograd.grad(activations[BACKBONE_OUTPUT], list(activations.values()), output_gradient)
        for (name, values), gradient in zip(activations.items(), gradients, strict=True):
            statistics[name].add_values(values.detach(), gradient)
    for node in backbone.graph.node:
        if node.op_type == "Conv":
            name = node.output[0]
            statistics[name].mac_count = activations[name].numel() * constants[node.input[1]][0].numel()
    return dict(statistics)
