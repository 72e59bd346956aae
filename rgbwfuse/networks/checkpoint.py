"""Checkpoints: weights with the configuration that rebuilds their network, and the task that they were trained for."""

from inspect import signature
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import AfterValidator, Field
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from rgbwfuse.errors import RgbwError, prefix_errors
from rgbwfuse.formats.state_dict_search import StateDict, match_state_dict
from rgbwfuse.formats.tensors import load_weights, read_tensors, split_checkpoint_key, write_tensors
from rgbwfuse.networks.network import count_min_layers
from rgbwfuse.networks.registry import LITE_V1, NETWORKS, build_network, build_network_config
from rgbwfuse.networks.state_dict import find_built_in_state_dict, infer_config
from rgbwfuse.networks.user_network import SETTINGS_ADVICE
from rgbwfuse.runtime.construction import skip_weight_allocation
from rgbwfuse.runtime.device import disable_inference_mode
from rgbwfuse.sensor.cfa import Cell
from rgbwfuse.sensor.layout import CfaLayout
from rgbwfuse.sensor.sensor import FUSION_LAYOUT
from rgbwfuse.storage.config import ConfigModel, check_format_version
from rgbwfuse.storage.files import PathLike

FORMAT = 4
RUN_MODEL = "model.safetensors"
# The defaults of `lite` in format 3.
_UNGATED_LITE = {"widths": (32, 48, 64, 128), "encoders": (0, 2, 2, 4), "decoders": (1, 2, 2), "gated": False}
CfaText = Annotated[str, AfterValidator(lambda text: str(Cell.parse(text)))]


class ModelInfo(ConfigModel):
    """`patch` is the size of the training patches, which determines the window of local statistics.

    `cell` is the CFA pattern of the input. Format 1 omits it, since all its networks fuse. It is None, meaning any, for
    a plain state dict. `lessons` are the recipe's `loss` and `augment` tables, from format 3 on.
    """

    format: Annotated[int, Field(ge=1)] = FORMAT
    method: str
    config: dict[str, Any] = Field(default_factory=dict)
    cell: CfaText | None = str(FUSION_LAYOUT.cell)
    patch: Annotated[int, Field(ge=16, le=2048)] = 128
    step: int = 0
    lessons: dict[str, dict[str, Any]] = Field(default_factory=dict)

    @property
    def grid(self) -> CfaLayout | None:
        return None if self.cell is None else CfaLayout(Cell.parse(self.cell), FUSION_LAYOUT.pattern)


def check_format(header: Any, max_version: int) -> None:
    if not isinstance(header, dict) or not isinstance(header.get("format"), int):
        raise RgbwError("was not written by `rgbwfuse train`; give a plain state dict as `method=NAME` `weights=FILE`")
    check_format_version(header["format"], max_version)


def migrate_lite(format_version: int, method: Any, config: Any) -> tuple[Any, Any]:
    """Return the current method and configuration for those of a checkpoint or recipe of `format_version`.

    Before format 3, `lite` named the first design. In format 3 it had no gates. Invalid values are returned unchanged.
    """
    if method == "lite" and format_version < 3:
        return LITE_V1, config
    if method == "lite" and format_version == 3 and isinstance(config, dict):
        return method, _UNGATED_LITE | config
    return method, config


def save_model(path: PathLike, network: nn.Module, info: ModelInfo) -> None:
    write_tensors(path, network.state_dict(), info.model_dump())


def resolve_checkpoint_path(path: PathLike) -> Path:
    """Return the file of `path`: the best model of a run directory, the `FILE` of `FILE::KEY`, or else `path`."""
    return Path(path, RUN_MODEL) if Path(path).is_dir() else split_checkpoint_key(path)[0]


def _parse_header(header: Any, method: str | None, path: PathLike) -> ModelInfo:
    """Return the migrated `header` of the checkpoint `path`. Raise unless it describes `method`."""
    check_format(header, FORMAT)
    info = ModelInfo.parse(header)
    stored_method, config = migrate_lite(info.format, info.method, info.config)
    if method is None and stored_method not in NETWORKS:
        raise RgbwError(f"holds a user's network; if you trust it, pass `method={stored_method}` `weights={path}`")
    is_match = method in (None, stored_method) or (method, stored_method) == ("lite", LITE_V1)
    if not is_match and (method in NETWORKS or stored_method in NETWORKS):
        raise RgbwError(f"holds {stored_method}, not {method}")
    return info.model_copy(update={"method": stored_method, "config": config})


def _load_built_in_network(info: ModelInfo, tensors: StateDict) -> nn.Module:
    if count_min_layers(build_network_config(info.method, settings=info.config)) > len(tensors):
        raise RgbwError(f"lacks most of the tensors that its {info.method} needs")
    with skip_weight_allocation():
        network = build_network(info.method, settings=info.config)
    load_weights(network, tensors)
    return network


def _load_user_network(method: str, config: dict[str, Any], tensors: StateDict, has_header: bool) -> nn.Module:
    network = build_network(method, settings=config)
    expected = network.state_dict()
    for key, value in expected.items():
        if not isinstance(value, Tensor) or is_lazy(value):
            raise RgbwError(f"cannot be loaded into {method}, whose {key} is a lazy parameter or is not a tensor")
    state_dict = tensors if has_header else match_state_dict(tensors, expected)
    try:
        load_weights(network, state_dict)
    except RgbwError as error:
        if has_header or not signature(type(network)).parameters:
            raise
        raise RgbwError(f"{error}. {SETTINGS_ADVICE}") from error
    return network


def load_model(
    path: PathLike, method: str | None = None, overrides: dict[str, Any] | None = None
) -> tuple[nn.Module, ModelInfo]:
    """Return the network and header of a checkpoint, or of `method`'s state dict in any other weights file.

    `overrides` replace keys of the network's configuration. A user's class is imported only if `method` names it.
    """
    if Path(path).is_dir():
        path = resolve_checkpoint_path(path)
    overrides = overrides or {}
    tensors, header = read_tensors(path)
    with prefix_errors(path), disable_inference_mode(), torch.random.fork_rng([]):
        if header is not None or method is None:
            info = _parse_header(header, method, path)
            info = info.model_copy(update={"config": info.config | overrides})
        elif method in NETWORKS:
            method, tensors = find_built_in_state_dict(method, tensors)
            tensors, config = infer_config(method, tensors, overrides)
            info = ModelInfo(method=method, config=config, cell=None)
        else:
            info = ModelInfo(method=method, config=overrides, cell=None)
        if info.method in NETWORKS:
            network = _load_built_in_network(info, tensors)
        else:
            network = _load_user_network(method or info.method, info.config, tensors, header is not None)
    return network.eval(), info
