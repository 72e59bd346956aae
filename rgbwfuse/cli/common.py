"""Options and output that commands share."""

import functools
import gc
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any

import click

import rgbwfuse
from rgbwfuse.errors import prefix_errors

type Command = Callable[..., Any]
device_option = click.option("--device", help="cpu, cuda or cuda:N.  [default: cuda if available, else cpu]")
force_option = click.option("--force", is_flag=True, help="Overwrite the earlier output of this command.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
weights_option = click.option(
    "--weights",
    metavar="FILE",
    help="Run directory or checkpoint of a network given by name or class. "
    "FILE::KEY selects one of several state dicts.",
)
lpips_weights_option = click.option(
    "--lpips-weights",
    metavar="FILE",
    help="LPIPS backbone weights (.pth or .safetensors).  [default: $RGBWFUSE_ALEXNET, else a download]",
)


def add_options(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """Return a decorator that adds `options` in the given order."""
    return lambda command: functools.reduce(lambda inner, option: option(inner), reversed(options), command)


def parse_gains(context: object, parameter: object, text: str | None) -> tuple[float, ...] | None:
    """Return the gains in `text`, with integral values as `int`, because they become parts of file names."""
    if text is None:
        return None
    try:
        gains = [float(part.lower().removesuffix("db")) for part in text.split(",")]
    except ValueError:
        gains = [math.nan]
    if not all(map(math.isfinite, gains)):
        raise click.BadParameter(f"{text!r} is not a list of gains in dB, such as 24,42")
    return tuple(int(gain) if gain.is_integer() else gain for gain in gains)


def parse_active_area(context: object, parameter: object, text: str | None) -> tuple[int, int, int, int] | None:
    from rgbwfuse.formats.sensor_toml import parse_active_area

    return parse_active_area(text)


def parse_size(context: object, parameter: object, text: str | None) -> tuple[int, int] | None:
    from rgbwfuse.formats.sensor_toml import parse_size

    return parse_size(text)


def parse_settings(context: object, parameter: object, texts: Sequence[str]) -> dict[str, Any]:
    from rgbwfuse.storage.config import parse_override

    with prefix_errors("--set"):
        return dict(map(parse_override, texts))


network_settings_option = click.option(
    "--set",
    "settings",
    multiple=True,
    callback=parse_settings,
    metavar="network.KEY=VALUE",
    help="Constructor argument or configuration value of the network. Repeatable.  [default: the checkpoint's]",
)
gains_option = click.option(
    "--gains", callback=parse_gains, metavar="DB,...", help="Gains to use in dB, such as 24,42.  [default: the data's]"
)
info_option = click.option(
    "--info",
    metavar="PATH",
    help="Dataset, XML file or camera raw with the white balance and color matrix, or 'none' for no correction.  "
    "[default: the XML near the frames, else gray world]",
)
scoring_options = add_options(
    click.option("--truth", required=True, metavar="DATASET", help="Dataset or ref/ directory with the ground truth."),
    click.option("--report/--no-report", default=True, help="Write report.html and the figures.  [default: report]"),
    click.option(
        "--region",
        "regions",
        multiple=True,
        metavar="SCENE:X,Y,W,H",
        help="Crop for the comparison figure, in pixels. Repeatable.  [default: the largest differences]",
    ),
    click.option("--full-frames", is_flag=True, help="Add lossless full frames to the report, to inspect any region."),
)
_SENSOR_OPTIONS = {
    "sensor": click.option(
        "--sensor",
        metavar="PRESET|FILE.toml",
        help="CFA, levels and noise: fusion, rgbw-remosaic, quad-remosaic or a sensor file.  "
        "[default: the data's sensor.toml, else the MIPI sensor]",
    ),
    "track": click.option(
        "--track", help="Task to solve: fusion, rgbw-remosaic or quad-remosaic.  [default: from the data]"
    ),
    "pattern": click.option("--pattern", help="Bayer pattern of the output: GBRG, GRBG, RGGB or BGGR."),
    "black": click.option("--black", type=float, metavar="DN", help="Black level, for all channels and gains."),
    "white": click.option("--white", type=int, metavar="DN", help="White (saturation) level."),
    "size": click.option("--size", callback=parse_size, metavar="WxH", help="Frame size of headerless raw dumps."),
    "packing": click.option("--packing", help="Packing of dumps: u8, u16, raw10, raw12 or raw14.  [default: u16]"),
    "stride": click.option("--stride", type=int, metavar="BYTES", help="Row stride of dumps.  [default: no padding]"),
    "byte_order": click.option(
        "--byte-order",
        type=click.Choice(["little", "big"], case_sensitive=False),
        help="Byte order of u16 dumps.  [default: little]",
    ),
    "offset": click.option(
        "--offset", type=int, metavar="BYTES", help="Bytes to skip at the start of each dump.  [default: 0]"
    ),
    "active_area": click.option(
        "--active-area",
        callback=parse_active_area,
        metavar="X,Y,W,H",
        help="Image area of the stored frame, without embedded or padding rows.  [default: the whole frame]",
    ),
    "skip_cfa_check": click.option(
        "--skip-cfa-check",
        is_flag=True,
        default=None,
        help="Do not check pixel statistics against the CFA pattern and the order of the Bayer and white frames.",
    ),
}
# The options that apply only to commands that read frames.
DUMP_OPTIONS = ("size", "packing", "stride", "byte_order", "offset", "active_area", "skip_cfa_check")


def add_sensor_options(without: Sequence[str] = ()) -> Callable[[Command], Command]:
    """Return a decorator that adds the sensor options and passes their values as one `sensor` argument."""
    names = [name for name in _SENSOR_OPTIONS if name not in without]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run_command(**options: Any) -> Any:
            from rgbwfuse.datasets.sensor_resolution import SensorOptions

            sensor = SensorOptions(**{name: value for name in names if (value := options.pop(name)) is not None})
            return command(sensor=sensor, **options)

        return add_options(*(_SENSOR_OPTIONS[name] for name in names))(run_command)

    return decorate


def add_scorer_options(command: Command) -> Command:
    """Return `command` with the LPIPS and device options, whose values it receives as one `scorer` argument."""

    @click.option(
        "--lpips",
        type=click.Choice(["alex", "vgg", "none"]),
        default="alex",
        help="LPIPS backbone. Only alex gives official scores; none omits LPIPS and M4.  [default: alex]",
    )
    @lpips_weights_option
    @device_option
    @functools.wraps(command)
    def run_command(lpips: str, lpips_weights: str | None, device: str | None, **options: Any) -> Any:
        configure_process()
        return command(scorer=rgbwfuse.Scorer(lpips, lpips_weights, device), **options)

    return run_command


def _import_torch_without_gc() -> None:
    """Import torch, and exempt its objects from garbage collection, which would traverse them often and at exit."""
    gc.disable()
    try:
        import_module("torch")
    finally:
        gc.freeze()
        gc.enable()


def configure_process() -> None:
    """Apply the process-wide settings that the library must not change for its callers. This imports torch."""
    if "torch" not in sys.modules:
        _import_torch_without_gc()
    from rgbwfuse.runtime.device import configure_allocator

    configure_allocator()


def enable_local_imports() -> None:
    """Add the working directory to `sys.path` for `package.module:Class`, as `python -m` does."""
    sys.path.append(os.getcwd())


def is_main_process() -> bool:
    """Return whether this process prints: under torchrun, only rank 0 does."""
    return "WORLD_SIZE" not in os.environ or os.environ.get("RANK", "0") == "0"


def print_on_main_process(text: str) -> None:
    if is_main_process():
        click.echo(text.rstrip("\n"))


def print_table(rows: Sequence[Mapping[str, Any]], json_text: str | None = None) -> None:
    """Print `json_text` if it is given, else `rows` as a table."""
    from rgbwfuse.cli.tables import format_table

    print_on_main_process(json_text or format_table(rows))
