"""Range selection and mixed precision of the int8 quantizer, on small backbones."""

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from rgbwfuse import RgbwError
from rgbwfuse.onnx.backbone import get_initializers
from rgbwfuse.onnx.calibration_data import CalibrationSample
from rgbwfuse.onnx.quantize import quantize_int8
from rgbwfuse.onnx.sensitivity import ActivationStatistics, compute_activations
from rgbwfuse.onnx.session import start_session

INPUT = torch.randn(1, 16, 12, 12, generator=torch.Generator().manual_seed(0))


def build_backbone(activation="Relu"):
    """Return a backbone whose last convolution has 2% of the MACs, and whose other one has the rest."""
    rng = np.random.default_rng(0)
    shapes = {"wide": (16, 16, 3, 3), "wide_bias": (16,), "last": (3, 4, 1, 1), "last_bias": (3,)}
    constants = [numpy_helper.from_array(rng.normal(0, 0.1, shape).astype("f"), name) for name, shape in shapes.items()]
    nodes = [
        helper.make_node("Conv", ["fine", "wide", "wide_bias"], ["features"], pads=[1] * 4, strides=[2, 2]),
        helper.make_node(activation, ["features"], ["activated"]),
        helper.make_node("DepthToSpace", ["activated"], ["upsampled"], blocksize=2),
        helper.make_node("Conv", ["upsampled", "last", "last_bias"], ["output"]),
    ]
    signature = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, (1, channels, 12, 12))]
        for name, channels in (("fine", 16), ("output", 3))
    )
    graph = helper.make_graph(nodes, "core", *signature, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)


def run_backbone(backbone):
    return start_session(backbone, 1).run(None, {"fine": INPUT.numpy()})[0]


def quantize_with_sensitivity(backbone, sensitivity, symmetric=False):
    sample = CalibrationSample({"fine": INPUT}, torch.full((1, 3, 12, 12), sensitivity))
    return quantize_int8(backbone, [sample], symmetric)


def select_range(values, gradient, symmetric=False):
    statistics = ActivationStatistics()
    statistics.add_values(values, gradient)
    return statistics.select_range(symmetric)


def test_the_torch_interpreter_matches_onnx_runtime():
    backbone = build_backbone()
    constants = {name: torch.tensor(array) for name, array in get_initializers(backbone).items()}
    actual = compute_activations(backbone, constants, {"fine": INPUT})["output"].detach()
    np.testing.assert_allclose(actual, run_backbone(backbone), atol=1e-5)


@pytest.mark.parametrize(("outlier_gradient", "expected_high"), [(1, 64), (1e-4, 1)])
def test_an_outlier_is_clipped_only_if_it_hardly_affects_the_result(outlier_gradient, expected_high):
    values, gradient = torch.linspace(-0.5, 1, 1000), torch.ones(1000)
    values[0], gradient[0] = 64, outlier_gradient
    low, high, _ = select_range(values, gradient)
    assert (low, high) == pytest.approx((-0.5, expected_high), rel=0.1)


@pytest.mark.parametrize(("symmetric", "expected_low"), [(False, 0), (True, -2)])
def test_the_range_of_a_rectified_tensor_starts_at_0_unless_it_is_symmetric(symmetric, expected_low):
    assert select_range(torch.linspace(0, 2, 1000), torch.ones(1000), symmetric)[:2] == (expected_low, 2)


def test_a_tensor_without_a_gradient_is_not_clipped():
    assert select_range(torch.linspace(-4, 2, 1000), torch.zeros(1000))[:2] == (-4, 2)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(("sensitivity", "expected_types"), [(1e-3, ["int8", "int8"]), (1e3, ["float32", "int8"])])
def test_the_last_layer_stays_float32_only_if_the_estimated_loss_is_high(sensitivity, expected_types, symmetric):
    backbone = build_backbone()
    quantized = quantize_with_sensitivity(backbone, sensitivity, symmetric)
    assert (
        sorted(array.dtype.name for array in get_initializers(quantized).values() if array.ndim == 4) == expected_types
    )
    assert np.abs(run_backbone(quantized) - run_backbone(backbone)).max() < 0.03


def test_an_unknown_operator_is_named():
    with pytest.raises(RgbwError, match="Tanh operator cannot be quantized"):
        quantize_with_sensitivity(build_backbone("Tanh"), 1.0)
