"""Time `fuse`, `Stream.fuse` and `render` at 1800x1200 with each optimization disabled in turn.

Each value is the time with the optimization disabled over the time with it enabled, so 1.10 means 10% slower without
it. The runs alternate, and the ratio is of their medians. Row chunks, the third scheduling level, need several threads.
"""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import cycle
from statistics import median
from unittest.mock import patch

import click
import torch
from common import make_noisy_clip, print_rows

import rgbwfuse
from rgbwfuse.kernels import non_temporal, pointwise
from rgbwfuse.runtime import buffers, scheduler
from rgbwfuse.runtime.device import configure_allocator

type Workloads = dict[str, tuple[Callable[[], object], int]]  # each function, and its number of timed calls

_WARM_UP_FRAME_COUNT = 3  # `Stream` compiles its kernels during these


def build_workloads() -> Workloads:
    """Return the functions to time, with their kernels already compiled."""
    clip = [frame.planes for frame in make_noisy_clip(frame_count=_WARM_UP_FRAME_COUNT)]
    frames, stream = cycle(clip + clip[-2:0:-1]), rgbwfuse.Stream(device="cpu")
    profile = rgbwfuse.ColorProfile(1.5, 1.5, ((1, 0, 0), (0, 1, 0), (0, 0, 1)))
    for _ in range(_WARM_UP_FRAME_COUNT):
        stream.fuse(*next(frames))
    rgbwfuse.render(rgbwfuse.fuse(*clip[0], device="cpu"), profile, device="cpu")
    return {
        "fuse": (lambda: rgbwfuse.fuse(*clip[0], device="cpu"), 3),
        "Stream.fuse": (lambda: stream.fuse(*next(frames)), 5),
        "render": (lambda: rgbwfuse.render(clip[0][0], profile, device="cpu"), 2),
    }


def measure_ratios(
    name: str, disable: AbstractContextManager[object], workloads: Workloads, clock: Callable[[], float]
) -> dict[str, str]:
    """Return the table row `name`: each workload's time inside the context `disable` over its time outside it."""

    def measure_call(function: Callable[[], object], context: AbstractContextManager[object]) -> float:
        with context:
            start = clock()
            function()
            return clock() - start

    row = {"Disabled": name}
    for label, (function, call_count) in workloads.items():
        pairs = [(measure_call(function, nullcontext()), measure_call(function, disable)) for _ in range(call_count)]
        enabled, disabled = map(median, zip(*pairs, strict=True))
        row[label] = f"{disabled / enabled:.2f} ({1000 * disabled:.0f} / {1000 * enabled:.0f} ms)"
    return row


@click.command(help=__doc__)
@click.option("--cpu-time", is_flag=True, help="Measure CPU time instead of wall-clock time.")
def main(cpu_time: bool) -> None:
    clock = time.process_time if cpu_time else time.perf_counter
    workloads = build_workloads()
    disable_tracer = patch.object(pointwise, "_MIN_JIT_BLOCKS", math.inf)
    disable_pool = patch.multiple(buffers, _MIN_SMALL_BYTES=math.inf, _MIN_LARGE_BYTES=math.inf)
    ablations = {"pointwise tracer": disable_tracer, "buffer pool": disable_pool}
    if non_temporal.IS_NON_TEMPORAL_FASTER:
        ablations["non-temporal stores"] = patch.object(non_temporal, "IS_NON_TEMPORAL_FASTER", False)
    if torch.get_num_threads() > 1:
        ablations["row chunks"] = patch.object(scheduler, "_MAX_CHUNK_THREADS", 1)
    rows = [measure_ratios(name, disable, workloads, clock) for name, disable in ablations.items()]
    configure_allocator()  # cannot be undone, so it comes last
    rows.append(measure_ratios("buffer pool, with mallopt", disable_pool, workloads, clock))
    print_rows(rows)
    print(f"Threads: {torch.get_num_threads()}. CPU time of this run: {time.process_time():.0f} s.")


if __name__ == "__main__":
    main()
