"""The table of networks. A new one is a file in this directory and a line here."""

from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

from rgbwfuse.errors import RgbwError, prefix_errors

if TYPE_CHECKING:
    from torch import nn

LITE_V1 = "lite-v1"
NETWORKS = {
    "lite": "lite:Lite",
    "live": "live:Live",
    "large": "lite:Large",
    "dual-branch": "dual_branch:DualBranch",
    "nafnet": "nafnet:NafNet",
    "restormer": "restormer:Restormer",
    "hauformer": "hauformer:HauFormer",
    "fcpan": "fcpan:Fcpan",
    "sg-sfcn": "sg_sfcn:SgSfcn",
    LITE_V1: "lite_v1:LiteV1",
}


def is_import_path(name: str) -> bool:
    module, _, attribute = name.partition(":")
    return all(part.isidentifier() for part in (*module.split("."), attribute))


def get_network_class(method: str) -> Any:
    """Return a built-in network class by name, or a user's as `package.module:Class`."""
    path = f"rgbwfuse.networks.{NETWORKS[method]}" if method in NETWORKS else method
    if not is_import_path(path):
        raise RgbwError(f"{method!r} is not a network; choose from {', '.join(NETWORKS)}, or give package.module:Class")
    return import_attribute(path)


def import_attribute(path: str) -> Any:
    """Return the object at `package.module:name`."""
    module, _, attribute = path.partition(":")
    with prefix_errors(path, ImportError, AttributeError, SyntaxError, cause="cannot be imported"):
        return getattr(import_module(module), attribute)


def build_network_config(method: str, size: str = "small", settings: Mapping[str, Any] | None = None) -> Any:
    """Return the configuration of the built-in network `method` at `size`, overridden by `settings`."""
    sizes = get_network_class(method).SIZES
    if size not in sizes:
        raise RgbwError(f"{method} has no {size!r} size; choose from {', '.join(sizes)}")
    with prefix_errors("network"):
        return sizes[size].parse({**sizes[size].model_dump(), **(settings or {})})


def build_network(method: str, size: str = "small", settings: Mapping[str, Any] | None = None) -> nn.Module:
    """Build an untrained network in float32, drawing its weights from torch's global generator.

    Args:
        method: A name from `list_methods`, or `package.module:Class`.
        size: "small" or "paper", for built-in networks.
        settings: Overrides of a built-in network's configuration, or the arguments of a user's class.

    Returns:
        The module. A built-in one maps GBRG Bayer and white, each (N, 1, H, W) in 0..1, to clean Bayer.

    Example:
        >>> build_network("nafnet", settings={"width": 16}).config.width
        16
    """
    from rgbwfuse.networks.network import MAX_MULTIPLE
    from rgbwfuse.networks.user_network import build_user_network

    network_class = get_network_class(method)
    if method not in NETWORKS:
        with prefix_errors(method):
            return build_user_network(network_class, settings or {})
    config = build_network_config(method, size, settings)
    with prefix_errors("network"):
        network = network_class(config).float()
        if (multiple := getattr(network, "multiple", 0)) > MAX_MULTIPLE:
            raise RgbwError(
                f"its windows and levels need sizes that are multiples of {multiple}, over the limit of {MAX_MULTIPLE}"
            )
        return network
