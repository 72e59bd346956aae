"""Distribute the fusion of many frames over processes, and write the results."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

import torch

from rgbwfuse.arrays import RawImage
from rgbwfuse.datasets.gains import Gain, sort_gains
from rgbwfuse.datasets.naming import format_result_name
from rgbwfuse.datasets.records import FrameRecord
from rgbwfuse.datasets.submission_writer import (
    README,
    encode_readme,
    encode_submission_metadata,
    open_output_submission,
)
from rgbwfuse.inference.cost import ModelCost
from rgbwfuse.runtime.distributed import DistributedContext
from rgbwfuse.sensor.sensor import Sensor
from rgbwfuse.storage.atomic_write import write_file
from rgbwfuse.storage.files import PathLike

type Timings = dict[str, float]  # the fusion time in seconds, by output file name
type FuseShard = Callable[[DistributedContext, Path], Timings]  # writes this process's frames to the directory


def time_fusion(fuse: Callable[[], RawImage]) -> tuple[RawImage, float]:
    """Return the result of `fuse`, and its wall-clock time in seconds."""
    start = time.perf_counter()
    return fuse(), time.perf_counter() - start


def gather_timings(fuse_shard: FuseShard, context: DistributedContext, directory: Path) -> Timings:
    """Run `fuse_shard` in every process, and return the timings of all of them."""
    shards = context.run_and_gather(partial(fuse_shard, context, directory))
    return {name: seconds for shard in shards for name, seconds in shard.items()}


def write_submission(
    fuse_shard: FuseShard,
    records: Sequence[FrameRecord],
    scenes: Sequence[str],
    sensor: Sensor,
    default_gain: Gain,
    out: PathLike,
    device: torch.device,
    force: bool,
    get_cost: Callable[[], ModelCost] = ModelCost,
) -> Timings:
    """Write the results of `records` with their readme and sensor file to `out`, and return their timings."""
    context = DistributedContext.join(device)
    metadata = encode_submission_metadata(sensor, sort_gains(record.gain for record in records), default_gain)
    names = [format_result_name(record.scene, record.gain) for record in records]
    output = open_output_submission(out, [*names, README, *metadata], scenes, force)
    with context.enter_on_main_process(output) as directory:
        timings = gather_timings(fuse_shard, context, directory)

        def write_metadata() -> None:
            readme = encode_readme(fmean(timings.values()), device, get_cost())
            for name, text in (metadata | {README: readme}).items():
                write_file(directory / name, text)

        context.run_on_main_process(write_metadata)
    return timings
