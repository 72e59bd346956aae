"""`rgbwfuse calibrate`."""

import json
from typing import Any

import click

import rgbwfuse
from rgbwfuse.cli import common


@click.command()
@click.argument("path")
@click.option("--repeats", is_flag=True, help="PATH has a directory of dark frames, and one for each light level.")
@click.option("--out", metavar="DIR", help="Directory for sensor.toml, noise.json and the plots.")
@click.option("--cell", metavar="CFA", help="CFA pattern of repeated captures by rows, such as WBWG/BWGW/WGWR/GWRW.")
@click.option("--gain", type=float, metavar="DB", help="Gain of repeated captures that state none.  [default: 0]")
@click.option(
    "--measured-on",
    type=click.Choice(["binned", "single"]),
    help="Pixels that the noise profile describes.  [default: single for mosaics, else binned]",
)
@common.json_option
@common.force_option
@common.gains_option
@common.add_sensor_options()
def calibrate(as_json: bool, **options: Any) -> None:
    """Measure a sensor's noise, levels and defective pixels.

    A dataset with ground truth gives the shot and read variance in DN at each gain. Repeated captures (two or more at
    each light level) also give row noise, defective pixels, and the black and white levels unless --sensor, --black or
    --white sets them.

    \b
    Examples:
      rgbwfuse calibrate DATASET --json
      rgbwfuse calibrate --repeats captures/ --out calibration
      rgbwfuse calibrate --repeats sweep/ --size 3600x2400 --packing raw12
    """
    from rgbwfuse.formats.noise_json import build_gain_table

    profile = rgbwfuse.calibrate(**options)
    rows = [
        {
            "gain": f"{gain:g} dB",
            "shot": model.shot,
            "read": model.read,
            "row std": model.row_std or None,
            "pixels": profile.measured_on,
        }
        for gain, model in profile.gains.items()
    ]
    common.print_table(rows, json.dumps(build_gain_table(profile)) if as_json else None)
