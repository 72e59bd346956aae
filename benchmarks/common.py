"""Inputs and timers that the benchmarks share."""

import io
import os
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from skimage import data

import rgbwfuse
from rgbwfuse.formats.image import encode_image
from rgbwfuse.scoring.table_text import encode_markdown
from rgbwfuse.sensor.frame import Frame, make_frame
from rgbwfuse.simulation.capture import CaptureConditions, compute_mean_light, simulate_from_photo

ROOT = Path(__file__).resolve().parents[1]
COMMAND = [sys.executable, "-m", "rgbwfuse"]


def make_tiled_photo(width: int, height: int) -> np.ndarray:
    return np.pad(data.astronaut(), ((0, height), (0, width), (0, 0)), "symmetric")[:height, :width]


def make_noisy_frame(width: int = 1800, height: int = 1200, gain: int = 42, track: str = "fusion") -> Frame:
    """Return a simulated capture whose fused frame is `width` by `height`."""
    rng, sensor, noise = np.random.default_rng(1), rgbwfuse.read_sensor(track), rgbwfuse.read_noise("mipi").at(gain)
    scale = 2 if sensor.binned else 1
    scene = simulate_from_photo(make_tiled_photo(scale * width, scale * height), sensor, rng)
    return make_frame([noise.sample(plane, rng) for plane in scene.base_planes], sensor)


def make_noisy_clip(width: int = 1800, height: int = 1200, frame_count: int = 12, gain: int = 42) -> list[Frame]:
    """Return the binned frames of a pan by three columns and one row per frame."""
    rng, sensor, noise = np.random.default_rng(1), rgbwfuse.read_sensor("fusion"), rgbwfuse.read_noise("mipi").at(gain)
    photo = make_tiled_photo(2 * (width + 3 * frame_count), 2 * (height + frame_count))
    conditions = CaptureConditions.sample(compute_mean_light(photo, sensor), rng)
    scenes = (
        conditions.simulate_capture(photo[2 * index :, 6 * index :][: 2 * height, : 2 * width], sensor, rng)
        for index in range(frame_count)
    )
    return [make_frame([noise.sample(plane, rng) for plane in scene.base_planes], sensor) for scene in scenes]


def make_dataset(directory: Path, scene_count: int, width: int = 1800, height: int = 1200) -> Path:
    """Synthesize a fusion dataset below `directory` and return its path. Its `input` is a valid submission."""
    (directory / "photos").mkdir(parents=True)
    for index in range(scene_count):
        photo = make_tiled_photo(2 * width + 8 * index, 2 * height)[:, 8 * index :]
        (directory / f"photos/{index}.png").write_bytes(encode_image(photo))
    rgbwfuse.synth(directory / "photos", directory / "dataset")
    return directory / "dataset"


def export_commit(commit: str, directory: Path) -> Path:
    """Extract the package at `commit` into `directory`, where `python -m rgbwfuse` then imports it."""
    archive = subprocess.check_output(["git", "archive", commit, "rgbwfuse"], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as members:
        members.extractall(directory, filter="data")
    return directory


def measure_seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """Return the median seconds of `repeats` calls."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


_LAUNCHER = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


class ProcessRun(NamedTuple):
    seconds: float
    peak_gb: float
    output: str


def measure_process(*arguments: object, cache: Path | None = None, cwd: Path | None = None) -> ProcessRun:
    """Run a command through a small launcher, because a child inherits the peak memory of its parent."""
    environment = os.environ | ({"RGBWFUSE_CACHE": str(cache)} if cache else {})
    command = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, arguments)]
    start = time.perf_counter()
    process = subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr)
    output, _, peak_kib = process.stdout.rstrip().rpartition("\n")
    return ProcessRun(time.perf_counter() - start, int(peak_kib) * 1024 / 1e9, output)


def print_rows(rows: list[dict]) -> None:
    print(encode_markdown(rows), flush=True)
