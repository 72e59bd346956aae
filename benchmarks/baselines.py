"""Train the six small networks for the same time on the same data, then score and time them.

Finished runs in OUT are kept and stopped ones resumed, so the table can be timed again on an idle machine.
"""

from functools import partial
from pathlib import Path

import click
import torch
from common import make_noisy_frame, measure_seconds, print_rows

import rgbwfuse
from rgbwfuse.inference.cost import measure_network_cost
from rgbwfuse.networks.registry import NETWORKS


@click.command(help=__doc__)
@click.argument("photos")
@click.argument("test_set")
@click.argument("out", type=Path)
@click.option("--minutes", default=10.0)
@click.option("--track", default="fusion", help="That of TEST_SET.")
@click.option("--threads", default=1, help="For training. Timing uses every core.")
def main(photos: str, test_set: str, out: Path, minutes: float, track: str, threads: int) -> None:
    methods, cores, rows = (
        [name for name in NETWORKS if name not in ("lite", "lite-v1", "live", "large")],
        torch.get_num_threads(),
        [],
    )
    rgbwfuse.show_progress()
    torch.set_num_threads(threads)
    runs = {}
    for name in methods:
        has_started = (out / name / "settings.toml").exists()
        runs[name] = (
            rgbwfuse.resume(out / name)
            if has_started
            else rgbwfuse.train(name, out / name, photos, sensor=track, settings={"minutes": minutes})
        )
    torch.set_num_threads(cores)
    frame = make_noisy_frame(track=track)
    for name, run in runs.items():
        fuser = rgbwfuse.load_fuser(run.model)
        rgbwfuse.fuse_dataset(test_set, out / name / "results", fuser, force=True)
        parameters, operations = measure_network_cost(name, "small")
        row = {"Method": name, "Steps": run.step, **rgbwfuse.score(out / name / "results", test_set).mean}
        row |= {"Parameters": f"{parameters:,}", "MACs per pixel": f"{operations:,}"}
        rows.append(row | {"Seconds per frame": f"{measure_seconds(partial(fuser, frame)):.1f}"})
    print_rows(sorted(rows, key=lambda row: -row["M4"]))


if __name__ == "__main__":
    main()
