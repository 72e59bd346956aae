"""Time `score` against another scoring program, as whole processes, on simulated frames of 1800x1200.

PEER is a Python program with a challenge platform's interface: `PEER INPUT OUTPUT` scores INPUT/res against
INPUT/ref/img and INPUT/ref/imgInfo, and writes M4 to OUTPUT/scores.json. The default is reference_scorer.py.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import click
from common import COMMAND, make_dataset, measure_process, print_rows

import rgbwfuse

DEFAULT_PEER = Path(__file__).with_name("reference_scorer.py")


def make_platform_input(directory: Path, scene_count: int) -> Path:
    """Synthesize a platform's INPUT below `directory`, with the noisy Bayer frames as the submission."""
    dataset, input_directory = rgbwfuse.read_dataset(make_dataset(directory, scene_count)), directory / "input"
    for scene in dataset.scenes:
        files = {f"res/{scene.name}_{gain}db.bin": scene.colour[gain] for gain in dataset.gains}
        files |= {f"ref/img/{scene.name}.bin": scene.truth, f"ref/imgInfo/{scene.name}.xml": scene.info}
        for name, file in files.items():
            (input_directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file.label, input_directory / name)
    return input_directory


@click.command(help=__doc__)
@click.argument("peer", type=click.Path(exists=True, dir_okay=False, path_type=Path), default=DEFAULT_PEER)
@click.option("--scenes", "scene_count", default=3, show_default=True, help="Each scene has two frames.")
@click.option(
    "--input",
    "input_directory",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="An INPUT directory to score instead of simulated frames.",
)
def main(peer: Path, scene_count: int, input_directory: Path | None) -> None:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        input_directory = input_directory or make_platform_input(directory, scene_count)
        peer_run = measure_process(sys.executable, peer, input_directory, directory / "output")
        runs = {peer.name: (peer_run, json.loads((directory / "output/scores.json").read_text())["M4"])}
        for label in ("cold cache", "warm cache"):
            arguments = (
                "score",
                input_directory / "res",
                "--truth",
                input_directory / "ref",
                "--device",
                "cpu",
                "--json",
            )
            run = measure_process(*COMMAND, *arguments, cache=directory / "cache")
            runs[label] = run, json.loads(run.output)["M4"]
    print_rows(
        [
            {
                "Scorer": label,
                "Seconds": f"{run.seconds:.1f}",
                "Speedup": f"{peer_run.seconds / run.seconds:.1f}",
                "Peak GB": f"{run.peak_gb:.2f}",
                "Mean M4": f"{m4:.4f}",
            }
            for label, (run, m4) in runs.items()
        ]
    )


if __name__ == "__main__":
    main()
