"""The base classes of the built-in networks, and the contract of any network."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from inspect import Parameter, signature
from typing import Annotated, Any, ClassVar

from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from rgbwfuse.errors import RgbwError
from rgbwfuse.networks.layers.basic import pack_planes
from rgbwfuse.storage.config import ConfigModel

Width = Annotated[int, Field(ge=4, le=2048, multiple_of=4)]
Depth = Annotated[int, Field(ge=0, le=64)]
Depths = Annotated[tuple[Depth, ...], Field(min_length=1, max_length=6)]
Window = Annotated[int, Field(ge=4, le=32, multiple_of=4)]
MAX_MULTIPLE = 512  # twice that of the largest paper size; even a tiny frame is padded to it
_KNEE = 0.02  # fraction of the white level; companding is linear below it, so that noise around black keeps its sign


def unwrap_module(network: nn.Module) -> nn.Module:
    """Return `network` without the wrappers of torch that pass all arguments on, such as that of `torch.compile`."""
    if isinstance(network, nn.DataParallel | DistributedDataParallel | AveragedModel):
        return unwrap_module(network.module)
    return unwrap_module(network._orig_mod) if hasattr(network, "_orig_mod") else network  # type: ignore[arg-type]


def _takes_single_tensor(parameters: Mapping[str, Parameter]) -> bool:
    """Return whether a `forward` with `parameters` requires a single tensor beside the noise, and has no `white`."""
    required_names = [
        name
        for name, parameter in parameters.items()
        if parameter.default is Parameter.empty and parameter.kind is not Parameter.VAR_KEYWORD
    ]
    is_variadic = any(parameter.kind is Parameter.VAR_POSITIONAL for parameter in parameters.values())
    return len(set(required_names) - {"noise", "grain"}) == 1 and "white" not in parameters and not is_variadic


@dataclass(frozen=True)
class NetworkSpec:
    """A network's requirements on its inputs. Any `nn.Module` may set these as attributes, except `packed_plane_count`.

    Sizes are multiples of `multiple`, and tiles of about `tile` pixels overlap by `halo`. After Bayer and white,
    `forward` takes (N, 2) shot and read variance: of the noise with `takes_noise`, then of the grain with
    `takes_grain`. A `forward` that names an argument `noise` takes it.

    A `forward` that takes one tensor gets `packed_plane_count` half-size planes, so its default sizes are doubled. The
    count is the attribute `in_channels` if that is 4 or 5, and otherwise 8. It is None for Bayer and white.
    """

    multiple: int = 16
    halo: int = 64
    tile: int = 512
    takes_noise: bool = False
    takes_grain: bool = False
    takes_state: bool = False
    packed_plane_count: int | None = None

    @staticmethod
    def from_module(network: nn.Module) -> NetworkSpec:
        network = unwrap_module(network)
        names = (field.name for field in fields(NetworkSpec) if field.name != "packed_plane_count")
        declared = {name: getattr(network, name) for name in names if hasattr(network, name)}
        for name, value in declared.items():
            if not isinstance(value, int) or value < (name in ("multiple", "tile")):
                raise RgbwError(f"{type(network).__name__}.{name} must be a whole number, not {value!r}")
        parameters = signature(network.forward).parameters
        defaults: dict[str, Any] = {"takes_noise": "noise" in parameters}
        if _takes_single_tensor(parameters):
            defaults |= {name: 2 * getattr(NetworkSpec, name) for name in ("multiple", "halo", "tile")}
            in_channels = getattr(network, "in_channels", None)
            defaults["packed_plane_count"] = in_channels if in_channels in (4, 5) else 8
        return NetworkSpec(**defaults | declared)


class Network(nn.Module):
    """Maps GBRG Bayer and white, (N, 1, H, W) in 0..1, to clean Bayer. See `NetworkSpec` for what it may declare."""

    SIZES: ClassVar[Mapping[str, ConfigModel]]

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config


def count_min_layers(config: ConfigModel) -> int:
    """Return a lower bound on the number of layers with weights in `config`, without building the network."""
    settings = config.model_dump()
    other_names = ("width", "widths", "growth", "window", "modules")
    depths = [value for name, value in settings.items() if name not in other_names]
    counts = [sum(depth) if isinstance(depth, tuple) else depth for depth in depths]
    return sum(count for count in counts if not isinstance(count, bool)) * settings.get("modules", 1) // 2


class BlindConfig(ConfigModel):
    compand: bool = False  # work on square roots, which stabilizes shot noise and speeds up early training


class BlindNetwork(Network):
    """A network without noise conditioning. Subclasses define `restore` and name their last layer `tail`."""

    tail: nn.Module

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        if getattr(config, "width", 32) < 32:  # narrow enough for larger tiles, which waste less on halo
            self.tile = 912

    def restore(self, bayer: Tensor, white: Tensor) -> Tensor:
        raise NotImplementedError

    def start_as_identity(self) -> None:
        for parameter in self.tail.parameters():
            nn.init.zeros_(parameter)

    def forward(self, bayer: Tensor, white: Tensor) -> Tensor:
        if not self.config.compand:
            return self.restore(bayer, white)
        roots = (4 * x / ((x.abs() + _KNEE).sqrt() + _KNEE**0.5) - 1 for x in (bayer, white))
        root = (self.restore(*roots) + 1) / 4
        return root * (root.abs() + 2 * _KNEE**0.5)


class PackedNetwork(BlindNetwork):
    """Head, body and tail on the eight packed planes, added to the Bayer input."""

    head: nn.Module
    body: nn.Module

    def predict(self, bayer: Tensor, white: Tensor) -> Tensor:
        return F.pixel_shuffle(self.tail(self.body(self.head(pack_planes(bayer, white)))), 2)

    def restore(self, bayer: Tensor, white: Tensor) -> Tensor:
        return bayer + self.predict(bayer, white)
