"""`rgbwfuse demo`."""

from pathlib import Path
from typing import Any

import click

import rgbwfuse
from rgbwfuse.cli import common


@click.command()
@click.option("--out", default="demo-output", show_default=True, metavar="DIR", help="Output directory.")
@click.option("--minutes", default=0.7, show_default=True, help="Training time of the small NAFNet.")
@common.device_option
@common.force_option
def demo(**options: Any) -> None:
    """Run synth, train, fuse and rank on sample photographs.

    \b
    Examples:
      rgbwfuse demo
    """
    from rgbwfuse.cli.tables import format_leaderboard

    common.configure_process()
    common.print_on_main_process(format_leaderboard(rgbwfuse.demo(**options).board))
    ranking_directory = Path(options["out"], "ranking")
    common.print_on_main_process(f"\nSide by side: {ranking_directory / 'crops.png'}")
    common.print_on_main_process(f"Report: {ranking_directory / 'report.html'}")
