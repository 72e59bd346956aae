"""The cost of a network: its parameter count, and its MACs (multiply-accumulate operations) per Bayer pixel."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from rgbwfuse.networks.pretrained import find_pretrained_weights
from rgbwfuse.networks.registry import NETWORKS, build_network, get_network_class
from rgbwfuse.networks.task_adapter import TaskAdapter
from rgbwfuse.sensor.sensor import FUSION_LAYOUT

_PATCH_SIZE = 256  # affects only layers with a global receptive field


class ModelCost(NamedTuple):
    """Each field is None if it is unknown."""

    parameters: int | None = None
    multiply_adds: int | None = None

    def as_columns(self) -> dict[str, object]:
        return {"parameters": self.parameters, "multiply-adds per pixel": self.multiply_adds}


class _FlopCounter(TorchDispatchMode):
    """Sums torch's FLOP formulas. `FlopCounterMode` imports `torch._dynamo`, which adds 1.5 s to `fuse_dataset`."""

    def __init__(self) -> None:
        from torch.utils.flop_counter import flop_registry  # imports triton, which takes 0.15 s

        super().__init__()
        attention_formula = flop_registry[torch.ops.aten._scaled_dot_product_flash_attention]
        self._formulas = flop_registry | {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention_formula}
        self.flop_count = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if formula := self._formulas.get(func.overloadpacket):
            self.flop_count += formula(*args, **kwargs or {}, out_val=result)
        return result


def count_parameters(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())


def count_macs(model: TaskAdapter, device: torch.device) -> int:
    """Return the MACs per Bayer pixel in convolutions, matrix products and attention."""
    planes, noise, grain = model.make_zero_inputs(min(_PATCH_SIZE, model.spec.tile), device)
    # A default device disables the fused path of torch's transformer layers, which has no FLOP formula.
    with torch.no_grad(), device, _FlopCounter() as counter:
        model(planes, noise, grain)
    return round(counter.flop_count / 2 / planes[0].numel())


@cache
def measure_network_cost(method: str, size: str) -> ModelCost:
    """Return the cost of fusion with the built-in network `method` at `size`."""
    with torch.device("meta") as meta:
        model = TaskAdapter(build_network(method, size), FUSION_LAYOUT)
        return ModelCost(count_parameters(model), count_macs(model, meta))


def list_methods() -> list[dict[str, object]]:
    """List the built-in methods at each size. To time a method, or for your own network, see `measure_method`.

    Returns:
        Rows of "method", "size", "parameters" and "multiply-adds per pixel". Those are for fusion, per Bayer pixel of a
        256x256 patch, in convolutions, matrix products and attention. "shipped weights" is whether the package
        includes trained weights, and None for a method that needs none.

    Example:
        >>> list_methods()[1]["method"]
        'lite'
    """
    costs = {("classical", ""): ModelCost(0)}
    for name in NETWORKS:
        costs |= {(name, size): measure_network_cost(name, size) for size in get_network_class(name).SIZES}
    has_weights = {name: bool(find_pretrained_weights(name)) for name in NETWORKS}
    return [
        {"method": name, "size": size, **cost.as_columns(), "shipped weights": has_weights.get(name)}
        for (name, size), cost in costs.items()
    ]
