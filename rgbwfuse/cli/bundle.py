"""`rgbwfuse bundle`."""

from typing import Any

import click

import rgbwfuse
from rgbwfuse.cli import common


@click.command()
@click.argument("dataset", metavar="CHALLENGE | DATASET")
@click.option("--out", required=True, metavar="FILE.zip", help="Bundle to write.")
@click.option("--test", metavar="DATASET", help="Ground truth of a test phase to add to a DATASET.")
@click.option("--show-test-scores", is_flag=True, help="Score the test phase on Codabench, visibly to participants.")
@click.option("--title", default="RGBW challenge", show_default=True, help="Title of the competition.")
@click.option("--image", default="python:3.14-slim", show_default=True, help="Docker image of the scoring program.")
@click.option(
    "--skip-similarity-check", is_flag=True, help="Allow near-duplicates across phases, but not equal frames."
)
@common.lpips_weights_option
@common.force_option
@common.gains_option
@common.add_sensor_options()
def bundle(**options: Any) -> None:
    """Write a Codabench competition bundle.

    CHALLENGE is the output of `synth --split`. DATASET is the ground truth of the validation phase.

    \b
    Examples:
      rgbwfuse bundle CHALLENGE --out competition.zip
      rgbwfuse bundle VALIDATION_SET --test TEST_SET --out competition.zip
    """
    rgbwfuse.bundle(**options)
    out = options["out"]
    common.print_on_main_process(f"Wrote {out}. It has held-out ground truth: upload it, but do not publish it.")
