"""Trace a network, with its padding and one sensor's grain, into an ONNX graph."""

import contextlib
import copy
import io
import logging
import warnings
from collections.abc import Iterator
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rgbwfuse.networks.lite import StabilizedNetwork
from rgbwfuse.networks.lite_v1 import LiteV1
from rgbwfuse.networks.live import RecurrentState
from rgbwfuse.networks.task_adapter import TaskAdapter
from rgbwfuse.onnx.metadata import FUSED, NEXT_STATE, NOISE, STATE
from rgbwfuse.onnx.runtime import get_normalized_grain
from rgbwfuse.runtime.padding import pad_reflect
from rgbwfuse.sensor.sensor import Sensor

BACKBONE_OUTPUT = "output"
_OPSET = 18
_TRACED_SIZE = (124, 204)  # not multiples of 16, so that the padding is traced, and unequal, so that the axes differ


class ExportWrapper(nn.Module):
    """The module that is traced: it takes the tensors `inputs`, pads them, and returns `outputs`.

    It also returns the backbone's inputs and output, so that they are named in the graph. `core_inputs` is empty for a
    network without a backbone.
    """

    grain: Tensor

    def __init__(self, model: TaskAdapter, sensor: Sensor) -> None:
        super().__init__()
        self.model, spec, network = copy.deepcopy(model), model.spec, model.network
        self.inputs = [*model.plane_names, NOISE] if spec.takes_noise else [*model.plane_names]
        self.outputs = [FUSED]
        if spec.takes_state:
            self.inputs += STATE
            self.outputs += NEXT_STATE
        self.core_inputs: list[str] = []
        if isinstance(network, StabilizedNetwork | LiteV1):
            self.core_inputs += signature(getattr(network.core, "forward", network.core)).parameters
        self.register_buffer("grain", torch.tensor([get_normalized_grain(sensor)], dtype=torch.float32))
        self.eval()

    @contextlib.contextmanager
    def _capture_backbone_tensors(self) -> Iterator[list[Tensor]]:
        network: Any = self.model.network
        captured: list[Tensor] = []
        if not self.core_inputs:
            yield captured
            return
        core = network.core

        def run_and_capture(*inputs: Tensor) -> Tensor:
            captured.extend([*inputs, core(*inputs)])
            return captured[-1]

        vars(network)["core"] = run_and_capture  # shadows a submodule or a method
        try:
            yield captured
        finally:
            del vars(network)["core"]

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        model, plane_count = self.model, len(self.model.plane_names)
        height, width = inputs[0].shape[2:]
        bottom, right = (self._round_up(length) - length for length in (height, width))
        padded = [pad_reflect(plane, 0, bottom, 0, right, model.grid.period) for plane in inputs[:plane_count]]
        noise = inputs[plane_count] if model.spec.takes_noise else self.grain  # a blind network ignores it
        with self._capture_backbone_tensors() as captured:
            if model.spec.takes_state:
                fused, state = model.step(padded, noise, self.grain, RecurrentState(*inputs[plane_count + 1 :]))
            else:
                fused, state = model(padded, noise, self.grain), ()
        return [fused[..., :height, :width], *state, *captured]

    def _round_up(self, length: int) -> int:
        return (length + self.model.multiple - 1) // self.model.multiple * self.model.multiple

    def make_initial_state(self, height: int, width: int) -> list[Tensor]:
        """Return the state inputs for the first frame of a clip."""
        if not self.model.spec.takes_state:
            return []
        return list(RecurrentState.create_empty(self._round_up(height), self._round_up(width)))

    def make_sample_inputs(self, height: int, width: int) -> list[Tensor]:
        """Return the inputs for a noisy ramp. For a stateful network it is a second frame, with a nonzero state."""
        rng, ramp = np.random.default_rng(0), np.linspace(0.02, 0.5, width)

        def make_frame_inputs() -> list[Tensor]:
            scales = (1.8 if name == "white" else 1 for name in self.model.plane_names)
            values = [ramp * scale + rng.normal(0, 0.02, (1, 1, height, width)) for scale in scales]
            if self.model.spec.takes_noise:
                values.append(np.array([[1e-3, 1e-4]]))
            return [torch.from_numpy(tensor.astype(np.float32)) for tensor in values]

        if not self.model.spec.takes_state:
            return make_frame_inputs()
        with torch.no_grad():
            state = self([*make_frame_inputs(), *self.make_initial_state(height, width)])[1 : len(self.outputs)]
        return [*make_frame_inputs(), *(tensor.contiguous() for tensor in state)]


@contextlib.contextmanager
def _suppress_exporter_logs() -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        for logger in map(logging.getLogger, ("torch.onnx", "torch.fx.experimental.symbolic_shapes")):
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield


def trace_graph(wrapper: ExportWrapper, size: tuple[int, int] | None) -> Any:
    """Return a float32 `ModelProto`. `size` is the height and width, or None for any."""
    dynamic_axes = {2: torch.export.Dim.AUTO, 3: torch.export.Dim.AUTO}
    backbone_names = [*wrapper.core_inputs, BACKBONE_OUTPUT] if wrapper.core_inputs else []
    with _suppress_exporter_logs():
        program = torch.onnx.export(
            wrapper,
            (wrapper.make_sample_inputs(*size or _TRACED_SIZE),),
            input_names=wrapper.inputs,
            output_names=[*wrapper.outputs, *backbone_names],
            dynamic_shapes=None if size else ([None if name == NOISE else dynamic_axes for name in wrapper.inputs],),
            opset_version=_OPSET,
            dynamo=True,
            optimize=True,
        )
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces with this machine's paths
    model = program.model_proto
    model.graph.value_info.extend(model.graph.output[len(wrapper.outputs) :])
    del model.graph.output[len(wrapper.outputs) :]
    return model
