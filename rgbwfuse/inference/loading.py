"""Resolve a method's name, file, module or callable to a fuser."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rgbwfuse.errors import RgbwError, prefix_errors
from rgbwfuse.formats.tensors import split_checkpoint_key
from rgbwfuse.inference.classical import ClassicalFuser
from rgbwfuse.inference.network_fuser import NetworkFuser, load_network_fuser
from rgbwfuse.inference.onnx_fuser import OnnxFuser
from rgbwfuse.inference.pretrained import DEFAULT_METHOD, PretrainedFuser
from rgbwfuse.inference.protocol import BaseFuser, CallableFuser, Fuser
from rgbwfuse.networks.pretrained import find_pretrained_weights
from rgbwfuse.networks.registry import NETWORKS, build_network, is_import_path
from rgbwfuse.onnx.session import SUFFIX as ONNX_SUFFIX
from rgbwfuse.runtime.device import Device, resolve_device
from rgbwfuse.sensor.sensor import Sensor
from rgbwfuse.storage.config import apply_overrides
from rgbwfuse.storage.files import PathLike
from rgbwfuse.storage.inputs import register_input

type Method = Fuser | nn.Module | PathLike | None


def is_network_name(name: str) -> bool:
    """Return whether `name` is a built-in network, or a `package.module:Class` that is not also a file."""
    return name in NETWORKS or (is_import_path(name) and not Path(name).exists())


def parse_network_settings(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the `network` table of `settings`, which are by dotted key as in `train`. Raise for any other key."""
    table: dict[str, Any] = {"network": {}}
    with prefix_errors("`settings`"):
        apply_overrides(table, settings or {})
        for key in settings or {}:
            if key.partition(".")[0] != "network" or not isinstance(table["network"], dict):
                raise RgbwError(f"{key} is not of the form network.KEY, such as network.width")
    return table["network"]


def _is_configurable(method: Method, weights: PathLike | None) -> bool:
    """Return whether loading `method` builds a network, from a checkpoint or from a user's class."""
    if not isinstance(method, str | os.PathLike | None):
        return False
    name = DEFAULT_METHOD if method is None else str(method)
    has_fixed_weights = not weights and find_pretrained_weights(name)
    return not (has_fixed_weights or name == "classical" or Path(name).suffix.lower() == ONNX_SUFFIX)


def _wrap_callable(method: Fuser, device: Device) -> BaseFuser:
    if device is not None and getattr(method, "device", None) != resolve_device(device):
        raise RgbwError(f"a method that is already a function or fuser cannot be moved to {device}")
    fuser = method if isinstance(method, BaseFuser) else CallableFuser(method)
    if fuser.source:
        register_input(fuser.source)
    return fuser


def _load_without_weights(name: str, device: Device, tta: bool, config: dict[str, Any]) -> BaseFuser:
    """Return the network `name` with its shipped weights, or a user's network that has no parameters."""
    if name not in NETWORKS:
        with torch.random.fork_rng([]):
            if not (network := build_network(name, settings=config)).state_dict():
                return NetworkFuser(network, None, device, tta)
    elif find_pretrained_weights(name):
        return PretrainedFuser(name, device, tta)
    raise RgbwError(f"{name} has no weights: run `rgbwfuse train {name}`, then give its checkpoint with `weights`")


def load_fuser(
    method: Method = None,
    weights: PathLike | None = None,
    device: Device = None,
    tta: bool = False,
    *,
    settings: Mapping[str, Any] | None = None,
) -> BaseFuser:
    """Return a `Fuser` that is loaded once and can be called on many frames.

    Args:
        method: "classical", a network with shipped weights such as "lite" or "live", a checkpoint or run directory,
            an `.onnx` file from `export`, a network's name or `package.module:Class` with `weights`, a
            `torch.nn.Module`, or any `Fuser`. By default `lite`, or `classical` for a task without shipped weights.
        weights: The checkpoint of a network that is given by name: a run directory, or a file from safetensors or
            `torch.save` with a state dict at any depth. `FILE::KEY` selects one of several.
        device: By default CUDA if present, else the CPU.
        tta: Average a network over the flips and transposes that preserve the CFA layout.
        settings: The network's arguments by dotted key, as for `train`: `{"network.width": 48}`. They override those
            that the checkpoint stores.

    Example:
        >>> fuser = load_fuser("classical")
        >>> fuser(rgbwfuse.read_frame("B.bin", "C.bin")).dtype
        dtype('uint16')
    """
    config = parse_network_settings(settings)
    if config and not _is_configurable(method, weights):
        raise RgbwError("`settings` apply only to a checkpoint, or to a network that is named with `weights`")
    if method is None and not weights:
        return PretrainedFuser(None, device, tta)
    if isinstance(method, nn.Module) and not weights:
        return NetworkFuser(method, None, device, tta)
    if callable(method):
        if weights or tta:
            raise RgbwError("a method that is already a function or fuser takes neither `weights` nor `tta`")
        return _wrap_callable(method, device)
    if not isinstance(method, str | os.PathLike | None):
        raise RgbwError(f"a method is a name, a checkpoint, a network or a function, not {type(method).__name__}")
    name = DEFAULT_METHOD if method is None else str(method)
    if name == "classical":
        if weights or tta:
            raise RgbwError("classical takes neither `weights` nor `tta`")
        return ClassicalFuser(device)
    if is_network_name(name):
        if not weights:
            return _load_without_weights(name, device, tta, config)
        if Path(weights).suffix.lower() == ONNX_SUFFIX:
            raise RgbwError(f"{weights}: an ONNX file holds its whole network; give it as `method`, without `weights`")
        return load_network_fuser(weights, name, device, tta, config)
    if weights:
        raise RgbwError(f"{name}: takes no `weights`")
    if not split_checkpoint_key(name)[0].exists():
        raise RgbwError(f"{name}: is neither a checkpoint nor one of {', '.join(['classical', *NETWORKS])}")
    if Path(name).suffix.lower() == ONNX_SUFFIX:
        return OnnxFuser(name, device, tta)
    return load_network_fuser(name, None, device, tta, config)


def resolve_fuser(method: Method, sensor: Sensor, device: Device = None) -> BaseFuser:
    """Return the fuser of `method` for `sensor`, or raise `RgbwError` if it was trained for another task."""
    fuser = load_fuser(method, device=device).select_for_sensor(sensor)
    fuser.check_sensor(sensor)
    return fuser
