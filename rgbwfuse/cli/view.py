"""`rgbwfuse view`."""

from typing import Any

import click

import rgbwfuse
from rgbwfuse.cli import common
from rgbwfuse.progress import format_count


@click.command()
@click.argument("path")
@click.option("--out", required=True, metavar="DIR", help="Output directory.")
@common.info_option
@click.option(
    "--demosaic",
    type=click.Choice(["net", "menon", "malvar", "bilinear"]),
    default="net",
    help="Demosaicing algorithm. Scoring uses net (DemosaicNet).  [default: net]",
)
@click.option("--format", type=click.Choice(["png", "dng"]), default="png", help="Output format.  [default: png]")
@click.option("--gain", type=float, metavar="DB", help="Gain of frames that state none, to look up the black level.")
@common.device_option
@common.force_option
@common.add_sensor_options()
def view(**options: Any) -> None:
    """Render raw frames to PNG through the ISP, or write DNGs.

    PATH is a .bin frame, a headerless dump or a camera raw, or a directory or zip of them.

    \b
    Examples:
      rgbwfuse view DATASET/GT_bayer --out images
      rgbwfuse view submission.zip --info DATASET --out raws --format dng
      rgbwfuse view dump.raw --size 1920x1080 --pattern RGGB --out images
    """
    common.configure_process()
    common.print_on_main_process(f"Wrote {format_count(len(rgbwfuse.view(**options)), 'file')} to {options['out']}")
