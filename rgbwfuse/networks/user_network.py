"""Build and call a user's `torch.nn.Module`, and report a mismatch with its inputs or output as one message."""

import traceback
from collections.abc import Mapping, Sequence
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rgbwfuse.errors import RgbwError
from rgbwfuse.networks.network import NetworkSpec, unwrap_module

SETTINGS_ADVICE = "Give the constructor's arguments with `settings`, as network.KEY=VALUE"
_MISMATCH_ERRORS = (RuntimeError, TypeError, ValueError, IndexError, AssertionError)
_LIBRARY_DIRECTORIES = (Path(torch.__file__).parent, Path(__file__).parents[1])


def _describe_exception(error: Exception) -> str:
    """Return the first line of `error`, and its innermost source line outside torch and rgbwfuse."""
    first_line = str(error).partition("\n")[0] or type(error).__name__
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if not any(map(path.is_relative_to, _LIBRARY_DIRECTORIES)):
            return f"{path.name}, line {frame.lineno}: {first_line}"
    return first_line


def build_user_network(network_class: Any, arguments: Mapping[str, Any]) -> nn.Module:
    """Return `network_class(**arguments)` in float32. An argument `in_channels` also becomes an attribute."""
    if not (isinstance(network_class, type) and issubclass(network_class, nn.Module)):
        raise RgbwError("is not a torch.nn.Module class")
    try:
        network = network_class(**arguments).float()
    except _MISMATCH_ERRORS as error:
        raise RgbwError(f"cannot be built ({_describe_exception(error)}). {SETTINGS_ADVICE}") from error
    defaults = {name: parameter.default for name, parameter in signature(network_class).parameters.items()}
    if (in_channels := {**defaults, **arguments}.get("in_channels")) and not hasattr(network, "in_channels"):
        vars(network)["in_channels"] = in_channels
    return network


def _pack_input(bayer: Tensor, white: Tensor, plane_count: int) -> Tensor:
    """Return (N, `plane_count`, H/2, W/2): the Bayer planes G, B, R, G, then no, the mean, or all four white planes."""
    planes = [F.pixel_unshuffle(bayer, 2)]
    if plane_count > 4:
        planes.append(F.avg_pool2d(white, 2) if plane_count == 5 else F.pixel_unshuffle(white, 2))
    return torch.cat(planes, 1).contiguous()


def _describe_contract(spec: NetworkSpec) -> str:
    sizes = f"Frames are padded to multiples of its attribute multiple, which is {spec.multiple}"
    if spec.packed_plane_count is None:
        return f"It gets Bayer and white, because its forward does not take exactly one tensor. {sizes}"
    return f"It gets 8 packed planes, or 4 or 5 if its attribute in_channels has that value. {sizes}"


def run_user_network(
    network: nn.Module, spec: NetworkSpec, planes: Sequence[Tensor], conditioning: Mapping[str, Tensor]
) -> Tensor:
    """Return the (N, 1, H, W) Bayer output for the Bayer and white `planes`, which are packed if `spec` requires it."""
    if spec.packed_plane_count is None:
        inputs = [*planes, *conditioning.values()]
        expected_shape = tuple(planes[0].shape)
    else:
        inputs = [_pack_input(planes[0], planes[1], spec.packed_plane_count)]
        expected_shape = (len(inputs[0]), 4, *inputs[0].shape[2:])
    keywords = conditioning if spec.packed_plane_count else {}
    name, input_shape = type(unwrap_module(network)).__name__, tuple(inputs[0].shape)
    try:
        output = network(*inputs, **keywords)
    except torch.OutOfMemoryError:
        raise
    except _MISMATCH_ERRORS as error:
        cause, contract = _describe_exception(error), _describe_contract(spec)
        raise RgbwError(f"{name} failed on an input of shape {input_shape} ({cause}). {contract}") from error
    if not isinstance(output, Tensor) or output.shape != expected_shape:
        actual = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise RgbwError(
            f"{name} must return one tensor of shape {expected_shape} for an input of shape {input_shape}, not {actual}"
        )
    return output if spec.packed_plane_count is None else F.pixel_shuffle(output, 2)
