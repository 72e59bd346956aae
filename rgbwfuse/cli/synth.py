"""`rgbwfuse synth`."""

from typing import Any

import click

import rgbwfuse
from rgbwfuse.cli import common
from rgbwfuse.errors import prefix_errors
from rgbwfuse.progress import format_count


def _parse_split(context: object, parameter: object, text: str | None) -> tuple[float, ...] | None:
    try:
        return None if text is None else tuple(map(float, text.split(",")))
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list of proportions, such as 70,15,15") from None


@click.command()
@click.argument("sources", nargs=-1, required=True)
@click.option("--out", required=True, metavar="DIR", help="Directory of the dataset or challenge to write.")
@click.option(
    "--gains",
    callback=common.parse_gains,
    metavar="DB,...",
    help="Gains to simulate in dB, such as 24,42.  [default: the sensor's calibrated gains, else the track's]",
)
@click.option(
    "--noise",
    metavar="PRESET|FILE",
    help="Noise profile: mipi, mipi-binned or a noise.json.  [default: the sensor's or a source's, else mipi]",
)
@click.option(
    "--flaw",
    "flaws",
    multiple=True,
    metavar="KEY=VALUE",
    help="Sensor artifact, such as row_noise=0.3 or stuck=0.0005 (the fraction of defective pixels). Repeatable.",
)
@click.option("--poisson", is_flag=True, help="Sample Poisson shot noise instead of Gaussian.")
@click.option("--depth", type=int, metavar="BITS", help="Bit depth of the data in 16-bit photographs.")
@click.option("--frames", type=int, metavar="N", help="Maximum number of frames from each video.  [default: all]")
@click.option("--seed", default=0, show_default=True, help="Random seed of the simulation.")
@click.option(
    "--split",
    callback=_parse_split,
    metavar="70,15,15",
    help="Write a challenge with these proportions of train, valid and test. Withheld ground truth goes to organiser/.",
)
@click.option("--secret", metavar="FILE", help="With --split, the organiser/secret.txt of a challenge to reproduce.")
@click.option("--all-gains", is_flag=True, help="With --split, publish held-out scenes at every gain instead of one.")
@click.option(
    "--skip-similarity-check",
    is_flag=True,
    help="With --split, do not group near-duplicates: only equal pixels, file names and declared clips.",
)
@common.force_option
@common.add_sensor_options()
def synth(flaws: tuple[str, ...], **options: Any) -> None:
    """Synthesize a dataset of noisy inputs and ground truth.

    SOURCES are photographs, HDR images (.exr, .hdr, float TIFF), camera raws, Bayer frames, mosaics or videos, or
    directories of them.

    \b
    Examples:
      rgbwfuse synth photos/ raws/ --out DATASET
      rgbwfuse synth photos/ --out DATASET --track rgbw-remosaic --flaw stuck=1e-3
      rgbwfuse synth photos/ --out DATASET --sensor sensor.toml --gains 12,30
      rgbwfuse synth walk.mp4 --out CLIP --frames 60
      rgbwfuse synth photos/ --out CHALLENGE --split 70,15,15
    """
    from rgbwfuse.storage.config import parse_override

    with prefix_errors("--flaw"):
        artifacts = rgbwfuse.Flaws.parse(dict(map(parse_override, flaws))) if flaws else None
    scenes = rgbwfuse.synth(flaws=artifacts, **options)
    common.print_on_main_process(f"Wrote {format_count(len(scenes), 'scene')} to {options['out']}")
    if options["split"]:
        common.print_on_main_process("Publish train/, valid/ and test/. Keep organiser/ private, and back it up.")
