"""`rgbwfuse curves`."""

from typing import Any

import click

import rgbwfuse
from rgbwfuse.cli import common


@click.command()
@click.argument("runs", nargs=-1, required=True, metavar="RUN...")
@click.option("--out", required=True, metavar="FILE", help="Plot to write: .png, .pdf or .svg.")
@click.option("--against", type=click.Choice(["step", "seconds"]), default="step", help="The x axis.  [default: step]")
@common.force_option
def curves(**options: Any) -> None:
    """Plot the loss and validation curves of training runs.

    Each RUN is an output directory of `train`.

    \b
    Examples:
      rgbwfuse curves baseline-run my-run --out curves.pdf --against seconds
    """
    rgbwfuse.curves(**options)
    common.print_on_main_process(f"Wrote {options['out']}")
