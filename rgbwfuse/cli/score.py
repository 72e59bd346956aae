"""`rgbwfuse score`."""

from typing import Any

import click

import rgbwfuse
from rgbwfuse.cli import common


@click.command()
@click.argument("submission")
@click.option("--out", metavar="DIR", help="Directory for scores.txt, scores.json, frames.csv and the report.")
@common.scoring_options
@common.json_option
@common.force_option
@common.gains_option
@common.add_sensor_options()
@common.add_scorer_options
def score(as_json: bool, **options: Any) -> None:
    """Score a submission against the ground truth.

    SUBMISSION is a directory or zip of Bayer frames. It gets the MIPI challenge's PSNR, SSIM, LPIPS, KLD and their
    combination M4, and clips also get a flicker score.

    \b
    Examples:
      rgbwfuse score submission.zip --truth DATASET
      rgbwfuse score results/ --truth ref/ --out scores --lpips-weights alex.pth
    """
    result = rgbwfuse.score(**options)
    common.print_table(result.table(), result.to_json() if as_json else None)
