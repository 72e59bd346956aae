"""`rgbwfuse check`."""

from typing import Any

import click

import rgbwfuse
from rgbwfuse.cli import common


@click.command()
@click.argument("path")
@click.option("--inputs", metavar="DATASET", help="Validate PATH as a submission for this dataset.")
@common.gains_option
@common.add_sensor_options()
def check(**options: Any) -> None:
    """Validate a dataset or a submission, and list every error.

    PATH is a directory or a zip.

    \b
    Examples:
      rgbwfuse check DATASET
      rgbwfuse check submission.zip --inputs TEST_SET
    """
    common.print_on_main_process(rgbwfuse.check(**options))
