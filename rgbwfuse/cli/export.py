"""`rgbwfuse export`."""

from typing import Any

import click

import rgbwfuse
from rgbwfuse.cli import common


@click.command()
@click.argument("model")
@click.option("--out", required=True, metavar="FILE.onnx", help="ONNX file to write.")
@click.option(
    "--size",
    callback=common.parse_size,
    metavar="WxH",
    help="Fixed input size.  [default: dynamic for lite and live, else 256x256]",
)
@click.option(
    "--precision",
    type=click.Choice(["float32", "float16", "int8", "int8-symmetric"]),
    metavar="NAME",
    default="float32",
    help="Precision of the backbone of lite or live: float32, float16, int8, or int8-symmetric for TensorRT. "
    "Pre- and post-processing stay float32.  [default: float32]",
)
@click.option("--core", is_flag=True, help="Export only the backbone of lite or live: its convolutional U-Net.")
@click.option(
    "--data",
    multiple=True,
    metavar="PATH",
    help="Dataset, photographs or camera raws for int8 calibration. Repeatable.  [default: simulated frames]",
)
@common.weights_option
@common.network_settings_option
@common.force_option
@common.add_sensor_options(without=common.DUMP_OPTIONS)
def export(**options: Any) -> None:
    """Export a network to ONNX.

    MODEL is lite, live, a checkpoint, or a network's name or class with --weights. Requires rgbwfuse[export].

    \b
    Examples:
      rgbwfuse export lite --out lite.onnx
      rgbwfuse export live --precision int8 --out live.onnx
      rgbwfuse export lite --core --precision float16 --out core.onnx
      rgbwfuse export lite --track rgbw-remosaic --out remosaic.onnx
      rgbwfuse export run/model.safetensors --out model.onnx --size 512x512
    """
    common.enable_local_imports()
    max_difference = rgbwfuse.export(**options)
    common.print_on_main_process(f"Wrote {options['out']}; ONNX Runtime is within {max_difference:.4f} DN of torch")
