"""Verify an exported graph against torch."""

from typing import Any

import numpy as np
import torch

from rgbwfuse.errors import RgbwError
from rgbwfuse.onnx.graph import ExportWrapper
from rgbwfuse.onnx.metadata import Precision
from rgbwfuse.onnx.session import start_session
from rgbwfuse.sensor.presets import FUSION

# In 10-bit DN, on a frame whose noise has a standard deviation of 19 DN.
_TOLERANCES = {"float32": 0.25, "float16": 1, "int8": 10, "int8-symmetric": 10}


def verify_graph(graph: Any, wrapper: ExportWrapper, height: int, width: int, precision: Precision) -> float:
    """Return the largest difference between ONNX Runtime and torch in 10-bit DN. Raise if it exceeds the tolerance."""
    inputs = wrapper.make_sample_inputs(height, width)
    feed = {name: tensor.numpy() for name, tensor in zip(wrapper.inputs, inputs, strict=True)}
    actual = start_session(graph, torch.get_num_threads()).run(None, feed)[0]
    with torch.no_grad():
        difference = float(np.abs(actual - wrapper(inputs)[0].numpy()).max()) * FUSION.levels.span
    if not difference <= _TOLERANCES[precision]:
        raise RgbwError(
            f"in {precision}, ONNX Runtime differs from torch by {difference:.2f} DN where "
            f"{_TOLERANCES[precision]} are allowed, so nothing was written"
            + ("" if precision == "float32" else "; try a higher `precision`")
        )
    return difference
