"""Extract and replace the backbone of a network's ONNX graph."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rgbwfuse.arrays import Array
from rgbwfuse.onnx.graph import BACKBONE_OUTPUT


def get_initializers(model: onnx.ModelProto) -> dict[str, Array]:
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def get_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


class GraphBuilder:
    """Collects the nodes and constants of a new backbone with the inputs and output of `backbone`."""

    def __init__(self, backbone: onnx.ModelProto) -> None:
        self._backbone = backbone
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, onnx.TensorProto] = {}

    def add_constant(self, name: str, values: Array) -> str:
        self._constants[name] = numpy_helper.from_array(np.asarray(values), name)
        return name

    def add_node(self, operator: str, inputs: Iterable[str], output: str, **attributes: Any) -> str:
        self._nodes.append(helper.make_node(operator, list(inputs), [output], f"core/{output}", **attributes))
        return output

    def copy_node(self, node: onnx.NodeProto, inputs: Iterable[str], output: str) -> str:
        return self.add_node(node.op_type, inputs, output, **get_attributes(node))

    def build_model(self) -> onnx.ModelProto:
        signature = self._backbone.graph.input, self._backbone.graph.output
        graph = helper.make_graph(self._nodes, "core", *signature, list(self._constants.values()))
        return _make_model_like(self._backbone, graph)


def _make_model_like(model: onnx.ModelProto, graph: onnx.GraphProto) -> onnx.ModelProto:
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)


def _find_backbone_nodes(model: onnx.ModelProto, inputs: Sequence[str]) -> list[onnx.NodeProto]:
    required, nodes = {BACKBONE_OUTPUT}, []
    for node in reversed(model.graph.node):
        if required.intersection(node.output):
            nodes.append(node)
            required |= set(node.input) - set(inputs)
    return nodes[::-1]


def _select_used_constants(
    constants: Iterable[onnx.TensorProto], nodes: Iterable[onnx.NodeProto]
) -> list[onnx.TensorProto]:
    used_names = {name for node in nodes for name in node.input}
    return [tensor for tensor in constants if tensor.name in used_names]


def extract_backbone(model: onnx.ModelProto, inputs: Sequence[str], any_size: bool) -> onnx.ModelProto:
    """Return the subgraph of `model` from the tensors `inputs` to the backbone's output."""
    shapes = {value.name: value.type.tensor_type.shape.dim for value in model.graph.value_info}

    def make_value_info(name: str) -> onnx.ValueInfoProto:
        _, channels, *sizes = (dimension.dim_value for dimension in shapes[name])
        shape = [1, channels, *([f"{name}_height", f"{name}_width"] if any_size else sizes)]
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

    nodes = _find_backbone_nodes(model, inputs)
    signature = list(map(make_value_info, inputs)), [make_value_info(BACKBONE_OUTPUT)]
    constants = _select_used_constants(model.graph.initializer, nodes)
    return _make_model_like(model, helper.make_graph(nodes, "core", *signature, constants))


def replace_backbone(model: onnx.ModelProto, backbone: onnx.ModelProto) -> onnx.ModelProto:
    graph, nodes = model.graph, []
    replaced = {node.output[0] for node in _find_backbone_nodes(model, [value.name for value in backbone.graph.input])}
    for node in graph.node:
        if BACKBONE_OUTPUT in node.output:
            nodes += backbone.graph.node
        elif not replaced.intersection(node.output):
            nodes.append(node)
    constants = {tensor.name: tensor for tensor in (*graph.initializer, *backbone.graph.initializer)}
    shapes = [value for value in graph.value_info if value.name not in replaced and value.name not in constants]
    used_constants = _select_used_constants(constants.values(), nodes)
    joined = helper.make_graph(nodes, graph.name, graph.input, graph.output, used_constants)
    joined.value_info.extend(shapes)
    return _make_model_like(model, joined)


def convert_to_float16(backbone: onnx.ModelProto) -> onnx.ModelProto:
    """Return `backbone` in float16. Its inputs and output stay float32."""
    builder = GraphBuilder(backbone)
    for name, values in get_initializers(backbone).items():
        builder.add_constant(f"{name}/half", values.astype(np.float16))
    for value in backbone.graph.input:
        builder.add_node("Cast", [value.name], f"{value.name}/half", to=onnx.TensorProto.FLOAT16)
    for node in backbone.graph.node:
        builder.copy_node(node, [f"{name}/half" for name in node.input if name], f"{node.output[0]}/half")
    builder.add_node("Cast", [f"{BACKBONE_OUTPUT}/half"], BACKBONE_OUTPUT, to=onnx.TensorProto.FLOAT)
    return builder.build_model()
