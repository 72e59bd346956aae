"""Quantize a backbone in ONNX's QDQ format: 8-bit activations, and int8 weights with per-channel scales."""

import contextlib
import io
import logging
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

from rgbwfuse.arrays import Array
from rgbwfuse.onnx.backbone import GraphBuilder, get_initializers
from rgbwfuse.onnx.calibration_data import CalibrationSample
from rgbwfuse.onnx.sensitivity import ActivationRange, ActivationStatistics, measure_activations

_MAX_ESTIMATED_LOSS_DB = 0.15
_MAX_FLOAT_MAC_FRACTION = 0.35  # enough for the last block of `lite`
_RANGE_PRESERVING_OPERATORS = ("Relu", "Clip", "DepthToSpace")  # the input is quantized with the output's range


class _SampleReader(quantization.CalibrationDataReader):
    def __init__(self, samples: Sequence[CalibrationSample]) -> None:
        self._feeds = ({name: tensor.numpy() for name, tensor in sample.inputs.items()} for sample in samples)

    def get_next(self) -> Mapping[str, Array] | None:
        return next(self._feeds, None)


@contextlib.contextmanager
def _suppress_quantizer_output() -> Iterator[None]:
    """The quantizer prints its progress, and its `logging.warning` would configure a root logger without handlers."""
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        root.removeHandler(handler)


def _prepare_backbone(backbone: onnx.ModelProto) -> onnx.ModelProto:
    """Return `backbone` for any input size, without ConvTranspose, which has no integer kernel.

    Each ConvTranspose becomes a 1x1 Conv and a DepthToSpace. Constants get new names, because the quantizer reuses a
    bias's name for a node's output, which would collide with the initializer in the full graph.
    """
    builder, constants = GraphBuilder(backbone), get_initializers(backbone)
    for node in backbone.graph.node:
        output = node.output[0]
        tensors = [name for name in node.input if name and name not in constants]
        arrays = [constants[name] for name in node.input if name in constants]
        if is_transposed := node.op_type == "ConvTranspose":
            weight, *biases = arrays
            stride = weight.shape[-1]
            arrays = [weight.transpose(2, 3, 1, 0).reshape(-1, len(weight), 1, 1)]
            arrays += [np.tile(bias, stride**2) for bias in biases]
        tensors += [builder.add_constant(f"{output}/{index}", array) for index, array in enumerate(arrays)]
        if is_transposed:
            packed = builder.add_node("Conv", tensors, f"{output}/packed", kernel_shape=[1, 1])
            builder.add_node("DepthToSpace", [packed], output, blocksize=stride)
        else:
            builder.copy_node(node, tensors, output)
    prepared = builder.build_model()
    for value in (*prepared.graph.input, *prepared.graph.output):
        for axis in (2, 3):
            value.type.tensor_type.shape.dim[axis].dim_param = f"{value.name}_{axis}"
    return prepared


def _select_ranges(
    backbone: onnx.ModelProto, statistics: Mapping[str, ActivationStatistics], symmetric: bool
) -> dict[str, ActivationRange]:
    ranges = {name: activation.select_range(symmetric) for name, activation in statistics.items()}
    for node in reversed(backbone.graph.node):
        if node.op_type in _RANGE_PRESERVING_OPERATORS:
            ranges[node.input[0]] = ranges[node.output[0]]._replace(loss_db=0)
    return ranges


def _select_float_nodes(
    backbone: onnx.ModelProto, statistics: Mapping[str, ActivationStatistics], ranges: Mapping[str, ActivationRange]
) -> list[str]:
    """Return the names of the fewest last nodes that must stay float32 for the estimated loss to be acceptable.

    No later layer averages out their rounding errors, so they cause most of the loss with few of the MACs.
    """
    loss_db = sum(activation_range.loss_db for activation_range in ranges.values())
    remaining_macs = _MAX_FLOAT_MAC_FRACTION * sum(activation.mac_count for activation in statistics.values())
    nodes: list[onnx.NodeProto] = []
    for node in reversed(backbone.graph.node):
        remaining_macs -= statistics[node.output[0]].mac_count
        if loss_db <= _MAX_ESTIMATED_LOSS_DB or remaining_macs < 0:
            break
        nodes.append(node)
        loss_db -= ranges[node.output[0]].loss_db
    while nodes and not ranges[nodes[-1].output[0]].loss_db:  # float32 would gain nothing there
        nodes.pop()
    return [node.name for node in nodes]


def quantize_int8(
    backbone: onnx.ModelProto, samples: Sequence[CalibrationSample], symmetric: bool = False
) -> onnx.ModelProto:
    """Return `backbone` in int8, calibrated on `samples`. Inputs and output stay float32.

    Activations are uint8 and biases int32. With `symmetric`, activations are int8 with a zero point of 0 and biases
    stay float32, as TensorRT requires.
    """
    prepared = _prepare_backbone(backbone)
    statistics = measure_activations(prepared, samples)
    ranges = _select_ranges(prepared, statistics, symmetric)
    overrides = {name: [{"rmin": np.float32(low), "rmax": np.float32(high)}] for name, (low, high, _) in ranges.items()}
    with tempfile.TemporaryDirectory() as directory, _suppress_quantizer_output():
        path = Path(directory, "int8.onnx")
        quantization.quantize_static(
            prepared,
            path,
            _SampleReader(samples[:1]),  # required, although `overrides` replaces every range that it measures
            per_channel=True,
            reduce_range=True,  # CPUs without VNNI sum two products in 16 bits, which 8-bit weights would overflow
            activation_type=quantization.QuantType.QInt8 if symmetric else quantization.QuantType.QUInt8,
            nodes_to_exclude=_select_float_nodes(prepared, statistics, ranges),
            extra_options={
                "TensorQuantOverrides": overrides,
                "ActivationSymmetric": symmetric,
                "QuantizeBias": not symmetric,
            },
        )
        quantized = onnx.load(path)
    builder = GraphBuilder(backbone)  # restores the declared input sizes
    for name, array in get_initializers(quantized).items():
        builder.add_constant(name, array)
    for node in quantized.graph.node:
        builder.copy_node(node, node.input, node.output[0])
    return builder.build_model()
