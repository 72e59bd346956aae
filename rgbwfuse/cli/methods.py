"""`rgbwfuse methods`."""

import json
from typing import Any

import click

import rgbwfuse
from rgbwfuse.cli import common


@click.command()
@click.argument("method", required=False)
@common.weights_option
@common.network_settings_option
@click.option("--size", metavar="small|paper", help="Network size of a baseline without --weights.  [default: small]")
@click.option("--frame", callback=common.parse_size, metavar="WxH", help="Frame size to time.  [default: 1800x1200]")
@click.option(
    "--sensor", metavar="PRESET|FILE.toml", help="Sensor of the timed frame.  [default: the checkpoint's, else fusion]"
)
@click.option("--tta", is_flag=True, help="Measure with test-time augmentation (flips and transposes).")
@common.device_option
@common.json_option
def methods(method: str | None, as_json: bool, **options: Any) -> None:
    """List the methods and their costs, or time one.

    The costs are parameters and multiply-adds (MACs) per pixel. METHOD is a name, a checkpoint, an ONNX file or
    package.module:Class.

    \b
    Examples:
      rgbwfuse methods
      rgbwfuse methods run/model.safetensors --tta
      rgbwfuse methods mine:Net --set network.width=48
      rgbwfuse methods mine:Net --weights net.pth --frame 4624x3472
    """
    if method is not None:
        common.enable_local_imports()
        common.configure_process()
        rows = [{"method": method, **rgbwfuse.measure_method(method, **options)}]
    elif option_names := [name for name, value in options.items() if value]:
        flag = "set" if option_names[0] == "settings" else option_names[0]
        raise click.UsageError(f"--{flag} is for measuring one method; name it")
    else:
        rows = rgbwfuse.list_methods()
    common.print_table(rows, json.dumps(rows) if as_json else None)
