"""`rgbwfuse compare`."""

from typing import Any

import click

import rgbwfuse
from rgbwfuse.cli import common


@click.command()
@click.argument("results")
@click.argument("references")
@click.option("--out", metavar="DIR", help="Directory for scores.txt, scores.json and frames.csv.")
@click.option(
    "--ssim", type=click.Choice(["challenge", "skimage"]), default="challenge", show_default=True, help="SSIM variant."
)
@click.option("--lpips-star", is_flag=True, help="Report LPIPS times 1000, as LPIPS*.")
@click.option("--depth", type=int, metavar="BITS", help="Bit depth of the data in 16-bit files, such as 10.")
@common.json_option
@common.force_option
@common.add_scorer_options
def compare(as_json: bool, **options: Any) -> None:
    """Compute PSNR, SSIM and LPIPS between RGB images.

    RESULTS and REFERENCES are images, or directories or zips of images, which are paired by file name.

    \b
    Examples:
      rgbwfuse compare renders/ references/ --ssim skimage --lpips-star
    """
    result = rgbwfuse.compare(**options)
    common.print_table(result.table(), result.to_json() if as_json else None)
