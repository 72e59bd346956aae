"""Time `score`, `fuse`, `Stream.fuse` and `train` in this tree against COMMIT.

Each tree runs in its own process, and the two alternate call by call, so that a change of the machine's speed affects
both. The ratio and the speedup are medians over those pairs of calls.

The "identity" jobs run `fuse` with a network that returns its input, so they measure everything but the network.
"stream-vs-fuse" compares `Stream.fuse` in this tree with `fuse` at COMMIT.
"""

import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import click
import numpy as np
from common import ROOT, export_commit, make_dataset, make_noisy_clip, print_rows

CALL_COUNTS = {
    "score": 7,
    "fuse": 31,
    "stream": 61,
    "train": 7,
    "stream-vs-fuse": 31,
    "identity-blind": 61,
    "identity-estimated-noise": 61,
    "identity-given-noise": 61,
}
_JOB_PAIRS = {"stream-vs-fuse": ("fuse", "stream")}  # the jobs at COMMIT and in this tree, where they differ
# Reads the name of a job from each line, runs the job once, and prints its seconds. Objects are built on first use,
# because an old commit may lack their classes.
_TIMING_PROGRAM = """
import functools, itertools, sys, timeit, numpy, torch, rgbwfuse
class Blind(torch.nn.Module):
    def forward(self, bayer, white):
        return bayer
class Conditioned(torch.nn.Module):
    def forward(self, bayer, white, noise):
        return bayer
clip, dataset, inputs = numpy.load(sys.argv[1]), sys.argv[2], sys.argv[2] + "/input"
frames, build = itertools.cycle([*clip, *clip[-2:0:-1]]), functools.cache(lambda factory: factory())
build_fuser = functools.cache(lambda network_class: rgbwfuse.NetworkFuser(network_class()))
settings = {"steps": 20, "data.patch": 96, "data.batch": 16, "validation.patches": 0}
jobs = {
    "score": lambda: rgbwfuse.score(inputs, dataset, scorer=build(rgbwfuse.Scorer), gains=[42], cache=False),
    "fuse": lambda: rgbwfuse.fuse(*clip[0]),
    "stream": lambda: build(rgbwfuse.Stream).fuse(*next(frames)),
    "train": lambda: rgbwfuse.train("lite", sys.argv[3], dataset, settings=settings, device="cpu", force=True),
    "identity-blind": lambda: rgbwfuse.fuse(*clip[0], build_fuser(Blind)),
    "identity-estimated-noise": lambda: rgbwfuse.fuse(*clip[0], build_fuser(Conditioned)),
    "identity-given-noise": lambda: rgbwfuse.fuse(*clip[0], build_fuser(Conditioned), noise="mipi-binned", gain=42),
}
for line in sys.stdin:
    print(timeit.timeit(jobs[line.strip()], number=1), flush=True)
"""


def time_job(process: subprocess.Popen[str], job: str) -> float:
    print(job, file=process.stdin, flush=True)
    return float(process.stdout.readline())


@click.command(help=__doc__)
@click.argument("commit")
@click.option("--job", "jobs", type=click.Choice(list(CALL_COUNTS)), multiple=True, help="By default all.")
def main(commit: str, jobs: tuple[str, ...]) -> None:
    rows = []
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        np.save(directory / "clip.npy", [frame.planes for frame in make_noisy_clip(frame_count=4)])
        command = [sys.executable, "-c", _TIMING_PROGRAM, directory / "clip.npy", make_dataset(directory, 1)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        trees = export_commit(commit, directory / "baseline"), ROOT
        processes = [
            stack.enter_context(subprocess.Popen([*command, directory / f"run{index}"], cwd=tree, **pipes))
            for index, tree in enumerate(trees)
        ]
        for job in jobs or CALL_COUNTS:
            calls = list(zip(processes, _JOB_PAIRS.get(job, (job, job)), strict=True))
            seconds = np.array([[time_job(*call) for call in calls] for _ in range(CALL_COUNTS[job] + 1)])[1:]
            baseline, current = np.median(seconds, 0)
            ratio = np.median(seconds[:, 1] / seconds[:, 0])
            times = {"Job": job, commit: f"{baseline:.3f}", "This tree": f"{current:.3f}"}
            rows.append(times | {"Ratio": f"{ratio:.2f}", "Speedup": f"{1 / ratio:.2f}"})
    print_rows(rows)


if __name__ == "__main__":
    main()
