"""Infer the configuration of a built-in network from a plain state dict, which has no header."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from rgbwfuse.errors import RgbwError
from rgbwfuse.formats.state_dict_search import find_state_dict
from rgbwfuse.networks.registry import LITE_V1, build_network, get_network_class
from rgbwfuse.progress import log
from rgbwfuse.runtime.construction import skip_weight_allocation

Settings = dict[str, Any]
# Maps the layer names in team jzsherlock's dual-branch weights, whose dense blocks and layers count from 1.
_TEAM_NAMES = {
    r"conv_b_in": "bayer.1",
    r"net_b\.(\d+)\.conv1": r"bayer.2.\1.0",
    r"net_b\.(\d+)\.conv2": r"bayer.2.\1.2",
    r"conv_c_in": "white.0",
    r"net_c\.(\d+)\.conv1": r"white.1.\1.0",
    r"net_c\.(\d+)\.conv2": r"white.1.\1.2",
    r"conv_fusion": "trunk.0",
    **{
        rf"net_dn\.(\d+)\.rdb{block + 1}\.conv{number}": rf"trunk.1.\1.blocks.{block}.{layer}"
        for block in range(3)
        for number, layer in enumerate(("layers.0", "layers.1", "layers.2", "layers.3", "last"), 1)
    },
    r"conv_out\.0": "up.0",
    r"conv_out\.2": "up.2",
    r"conv_out\.4": "tail",
}
_TEAM_MARKER_KEY, _TEAM_SETTINGS = "conv_b_in.weight", {"clip": True, "compand": False}
_LITE_V1_MARKER_KEY = "head.weight"


class _TensorShapes:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._shapes = {name: tensor.shape for name, tensor in tensors.items()}

    def get_width(self, layer: str) -> int:
        """Return the output channel count of the convolution `layer`."""
        if not self._shapes.get(f"{layer}.weight"):
            raise RgbwError(f"lacks {layer}.weight, so it holds another network's weights")
        return self._shapes[f"{layer}.weight"][0]

    def count_children(self, sequence: str) -> int:
        keys = (name.removeprefix(f"{sequence}.") for name in self._shapes if name.startswith(f"{sequence}."))
        return len({name.partition(".")[0] for name in keys})

    def get_depths(self, prefix: str) -> tuple[int, ...]:
        levels = range(self.count_children(f"{prefix}.downs"))
        return tuple(self.count_children(f"{prefix}.encoders.{level}") for level in levels)

    def count_3x3_layers(self, sequence: str) -> int:
        return sum(name.startswith(f"{sequence}.") and shape[2:] == (3, 3) for name, shape in self._shapes.items())

    def has_gates(self) -> bool:
        return any(name.endswith(".first.gate.weight") for name in self._shapes)

    def infer_window(self) -> Settings:
        """Return the window size w from a position bias, which has 2w - 1 offsets per axis, or more with overlap."""
        offsets = [shape[-1] for name, shape in self._shapes.items() if name.endswith("position_bias") and shape]
        return {"window": (min(offsets) + 1) // 2} if offsets else {}


def _infer_unet_config(shapes: _TensorShapes) -> Settings:
    downs = range(shapes.count_children("core.downs"))
    return {
        "widths": (shapes.get_width("core.head"), *(shapes.get_width(f"core.downs.{level}") for level in downs)),
        "encoders": tuple(shapes.count_3x3_layers(f"core.encoders.{level}") for level in range(len(downs) + 1)),
        "decoders": tuple(shapes.count_3x3_layers(f"core.decoders.{level}") for level in downs),
        "gated": shapes.has_gates(),
    }


_CONFIG_READERS: dict[str, Callable[[_TensorShapes], Settings]] = {
    "lite": _infer_unet_config,
    "live": _infer_unet_config,
    "large": _infer_unet_config,
    LITE_V1: lambda shapes: {"widths": tuple(map(shapes.get_width, ("head", "downs.0", "downs.1", "downs.2")))},
    "dual-branch": lambda shapes: {
        "width": shapes.get_width("trunk.0"),
        "branch_blocks": shapes.count_children("bayer.2"),
        "dense_groups": shapes.count_children("trunk.1"),
        **({"growth": shapes.get_width("trunk.1.0.blocks.0.layers.0")} if shapes.count_children("trunk.1") else {}),
    },
    "nafnet": lambda shapes: {
        "width": shapes.get_width("head"),
        "encoder": shapes.get_depths("body"),
        "middle": shapes.count_children("body.middle"),
        "decoder": shapes.count_children("body.decoders.0"),
    },
    "restormer": lambda shapes: {
        "width": shapes.get_width("head"),
        "depths": shapes.get_depths("body"),
        "middle": shapes.count_children("body.middle"),
        "refinement": shapes.count_children("body.decoders.0") - shapes.count_children("body.encoders.0"),
    },
    "hauformer": lambda shapes: {
        "width": shapes.get_width("head.0"),
        "depths": shapes.get_depths("body"),
        "middle": shapes.count_children("body.middle"),
        **shapes.infer_window(),
    },
    "fcpan": lambda shapes: {
        "width": shapes.get_width("head.gate.0"),
        "fusion_blocks": shapes.count_children("head.bayer.1"),
        "modules": shapes.count_children("body"),
        "depths": shapes.get_depths("body.0.0"),
        "middle": shapes.count_children("body.0.0.middle.0"),
        **shapes.infer_window(),
    },
    "sg-sfcn": lambda shapes: {
        "width": shapes.get_width("join"),
        "stem_layers": shapes.count_children("bayer.2"),
        "blocks": shapes.count_children("blocks"),
        **shapes.infer_window(),
    },
}


def _convert_team_key(key: str) -> str:
    layer, _, parameter = key.rpartition(".")
    matches = ((re.fullmatch(pattern, layer), replacement) for pattern, replacement in _TEAM_NAMES.items())
    return next((f"{match.expand(replacement)}.{parameter}" for match, replacement in matches if match), key)


def _get_first_key(method: str) -> str:
    """Return the key of the first layer of `method`, which every configuration has."""
    with skip_weight_allocation():
        return next(iter(build_network(method).state_dict()))


def find_built_in_state_dict(method: str, tensors: dict[str, Tensor]) -> tuple[str, dict[str, Tensor]]:
    """Return the architecture and the state dict of `method` among `tensors`. That of `lite` may be `lite-v1`."""
    alternative_keys = {"lite": [_LITE_V1_MARKER_KEY], "dual-branch": [_TEAM_MARKER_KEY]}
    state_dict = find_state_dict(tensors, [_get_first_key(method), *alternative_keys.get(method, [])])
    return LITE_V1 if method == "lite" and _LITE_V1_MARKER_KEY in state_dict else method, state_dict


def infer_config(method: str, tensors: dict[str, Tensor], overrides: Settings) -> tuple[dict[str, Tensor], Settings]:
    """Return the tensors with translated keys, and the configuration that matches their shapes.

    A setting that is in neither the shapes nor `overrides` comes from the most similar named size.
    """
    if method == "dual-branch" and _TEAM_MARKER_KEY in tensors:
        tensors = {_convert_team_key(name): tensor for name, tensor in tensors.items()}
        overrides = _TEAM_SETTINGS | overrides
    settings = _CONFIG_READERS[method](_TensorShapes(tensors)) | overrides
    sizes = {name: config.model_dump() for name, config in get_network_class(method).SIZES.items()}
    nearest = max(sorted(sizes), key=lambda size: sum(sizes[size].get(name) == settings[name] for name in settings))
    if assumed := [f"{name} = {str(value).lower()}" for name, value in sizes[nearest].items() if name not in settings]:
        log.warning("A plain state dict lacks some settings; taking %s from the %s size.", ", ".join(assumed), nearest)
    return tensors, sizes[nearest] | settings
