"""`rgbwfuse rank`."""

from typing import Any

import click

import rgbwfuse
from rgbwfuse.cli import common


@click.command()
@click.argument("submissions", nargs=-1, required=True, metavar="[NAME=]SUBMISSION...")
@click.option("--out", required=True, metavar="DIR", help="Output directory. New teams join a ranking that is in it.")
@common.scoring_options
@common.force_option
@common.gains_option
@common.add_sensor_options()
@common.add_scorer_options
def rank(**options: Any) -> None:
    """Rank submissions, and write a leaderboard and a report.

    The ranking metric is M4, which combines PSNR, SSIM, LPIPS and KLD. Each SUBMISSION is a directory or zip of Bayer
    frames. Submissions with the same NAME are runs of one team, and their scores are averaged.

    \b
    Examples:
      rgbwfuse rank entries/*.zip --truth DATASET --out ranking
      rgbwfuse rank late-team.zip --truth DATASET --out ranking
      rgbwfuse rank Ours=seed0.zip Ours=seed1.zip --truth DATASET --out seeds
      rgbwfuse rank *.zip --truth DATASET --out paper --region 007:640,400,96,96
    """
    from rgbwfuse.cli.tables import format_leaderboard

    common.print_on_main_process(format_leaderboard(rgbwfuse.rank(**options).board))
