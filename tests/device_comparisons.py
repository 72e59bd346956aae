"""Compare a device's results with the CPU's. The `gpu` tests and benchmarks/gpu.py both run these comparisons."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

import rgbwfuse
from benchmarks.common import make_noisy_clip, make_noisy_frame
from rgbwfuse.api.raw_metrics import batch_m4
from rgbwfuse.arrays import as_array
from rgbwfuse.isp.pipeline import DEMOSAIC_NAMES
from rgbwfuse.runtime.device import CPU
from rgbwfuse.runtime.precision import configure_cuda_training
from tests.support import LEVELS, PROFILE, TOLERANCE
from tests.training.step_support import ALL_LOSS_TERMS, build_state, flatten_weights, make_batch


class Difference(NamedTuple):
    """A deviation from the CPU's result."""

    label: str
    value: float
    tolerance: float

    @property
    def is_acceptable(self):
        return self.value <= self.tolerance  # false for NaN


def compute_abs_difference(actual, expected):
    return np.abs(as_array(actual).astype(int) - expected)


def get_input_variants(frame, device):
    """Return the planes of `frame` as NumPy arrays and as tensors on `device`, by a label."""
    return {"NumPy": frame.planes, "tensors": [torch.from_numpy(plane).to(device) for plane in frame.planes]}


def compare_fuse(device, width, height) -> Iterator[Difference]:
    for sensor in ("fusion", "rgbw-remosaic"):
        frame = make_noisy_frame(width, height, track=sensor)
        expected = rgbwfuse.fuse(frame, device=CPU)
        for source, planes in get_input_variants(frame, device).items():
            difference = compute_abs_difference(rgbwfuse.fuse(*planes, sensor=sensor, device=device), expected)
            yield Difference(f"fuse, {sensor}, from {source}: largest, DN", difference.max(), 1)


def compare_stream(device, width, height) -> Iterator[Difference]:
    """The tolerance is on the mean, because each device has its own tiles, and each tile its own motion estimate."""
    cpu_stream = rgbwfuse.Stream(device=CPU)
    streams = {source: rgbwfuse.Stream(device=device) for source in ("NumPy", "tensors")}
    means = {source: [] for source in streams}
    for frame in make_noisy_clip(width, height, frame_count=3):
        expected = cpu_stream.fuse(frame)
        for source, planes in get_input_variants(frame, device).items():
            means[source].append(compute_abs_difference(streams[source].fuse(*planes), expected).mean())
    for source, values in means.items():
        yield Difference(f"Stream, from {source}: worst frame's mean, DN", max(values), 0.5)


def compare_isp(device, width, height) -> Iterator[Difference]:
    bayer = make_noisy_frame(width, height, gain=24).bayer
    for demosaic in DEMOSAIC_NAMES:
        actual, expected = (rgbwfuse.render(bayer, PROFILE, demosaic=demosaic, device=each) for each in (device, CPU))
        difference = compute_abs_difference(actual, expected)
        yield Difference(f"render, {demosaic}: fraction of values that differ", np.mean(difference > 0), 1e-3)
        if demosaic != "menon":  # rounding can flip its choice between two directions
            yield Difference(f"render, {demosaic}: largest, 8-bit levels", difference.max(), 1)


def compare_scores(device, width, height) -> Iterator[Difference]:
    frames = [make_noisy_frame(width, height, gain).bayer for gain in (24, 0)]
    actual, expected = (rgbwfuse.Scorer(device=each).score(*frames, PROFILE) for each in (device, CPU))
    for name, tolerance in TOLERANCE.items():
        yield Difference(
            f"score: {name}", abs(getattr(actual, name.lower()) - getattr(expected, name.lower())), tolerance
        )
    batches = [torch.from_numpy(LEVELS.to_unit(frame))[None, None].to(device) for frame in frames]
    m4 = batch_m4(*batches, PROFILE.gains, PROFILE.ccm)
    yield Difference("batch_m4", abs(m4.item() - expected.m4), TOLERANCE["M4"])


@contextmanager
def forbid_synchronization(device):
    """Raise from any operation in the context that makes the host wait for `device`, if it is a CUDA device."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def run_training_steps(method, sensor, settings, device):
    """Return the weights' change and the summed loss of three steps. A step that synchronizes raises."""
    state = build_state(method, ALL_LOSS_TERMS | {"loss.demosaic": "net"} | settings, device, sensor)
    initial_weights = flatten_weights(state.network)
    batches = [make_batch(device, 3 if method == "live" else 1, seed=seed) for seed in range(4)]
    with configure_cuda_training(use_tf32=False):
        state.prepare([batches.pop()])
        with forbid_synchronization(device):
            for step, batch in enumerate(batches):
                state.step([batch], 1e-4 * (step + 1), step)
    return flatten_weights(state.network) - initial_weights, state.read_statistics().loss_sum


def compare_training(
    device, method="lite", sensor="fusion", settings=None, min_similarity=0.99
) -> Iterator[Difference]:
    """Compare steps with the recipe overrides `settings` on `device` with plain steps on the CPU."""
    expected_update, expected_loss = run_training_steps(method, sensor, {}, CPU)
    update, loss = run_training_steps(method, sensor, settings or {}, device)
    similarity = torch.cosine_similarity(update, expected_update, 0).item()
    yield Difference("training steps: loss, relative", abs(loss / expected_loss - 1), 5e-3)
    yield Difference("training steps: cosine distance of the update", 1 - similarity, 1 - min_similarity)


FRAME_COMPARISONS = (compare_fuse, compare_stream, compare_isp, compare_scores)
