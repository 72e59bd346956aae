"""Check a CUDA device's results against the CPU's, and time training, fusing and scoring on it.

It needs no files. The LPIPS backbones get random weights, which cost as much as the real ones; RGBWFUSE_ALEXNET is
used if it is set. The exit status is 1 if a result is outside its tolerance.
"""

import logging
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, cycle
from pathlib import Path
from statistics import fmean

import click
import torch
from common import ROOT, make_dataset, make_noisy_clip, make_noisy_frame, measure_seconds, print_rows
from safetensors.torch import save_file
from torch import nn

import rgbwfuse
from rgbwfuse.metrics.lpips import build_layers
from rgbwfuse.progress import log
from rgbwfuse.runtime.device import resolve_device
from rgbwfuse.simulation.sample_photos import locate_sample_photos

sys.path.append(str(ROOT))
from tests.device_comparisons import FRAME_COMPARISONS, compare_training, get_input_variants

TRAINING_VARIANTS = {
    "lite.toml": {},
    "lite.toml, CUDA graph, bfloat16": {"cuda_graph": True, "precision": "auto"},
    "lite.toml, CUDA graph, bfloat16, data.reuse 8": {"cuda_graph": True, "precision": "auto", "data.reuse": 8},
}
WARMUP_CALL_COUNT = 3
SECTIONS = ("checks", "fusing", "scoring", "training")


class PassThrough(nn.Module):
    """Returns its Bayer input, so that `fuse` takes only the time outside the network."""

    def forward(self, bayer: torch.Tensor, white: torch.Tensor) -> torch.Tensor:
        return bayer


def write_random_backbone(backbone: str, directory: Path) -> Path:
    torch.manual_seed(0)
    layers, path = nn.Sequential(*build_layers(backbone)), directory / f"{backbone}.safetensors"
    save_file(layers.state_dict(prefix="features."), path)
    return path


def describe_device(device: torch.device) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
    return f"{name}, torch {torch.__version__}, {torch.get_num_threads()} CPU threads"


def check_results(device: torch.device, width: int, height: int) -> bool:
    """Print the differences from the CPU's results, and return whether all are within their tolerances."""
    comparisons = (compare(device, width, height) for compare in FRAME_COMPARISONS)
    differences = list(chain(*comparisons, compare_training(device)))
    print_rows(
        [
            {
                "Difference from the CPU": difference.label,
                "Value": f"{difference.value:.2g}",
                "Tolerance": f"{difference.tolerance:.2g}",
                "Result": "passed" if difference.is_acceptable else "FAILED",
            }
            for difference in differences
        ]
    )
    return all(difference.is_acceptable for difference in differences)


def measure_call_rate(call: Callable[[], object], device: torch.device, repeats: int) -> float:
    """Return the calls a second at the median duration, which includes the wait for `device`."""

    def call_and_wait() -> None:
        call()
        torch.get_device_module(device).synchronize(device)

    measure_seconds(call_and_wait, WARMUP_CALL_COUNT)
    return 1 / measure_seconds(call_and_wait, repeats)


def measure_fusing(device: torch.device, width: int, height: int, repeats: int) -> Iterator[dict[str, str]]:
    def measure_row(label: str, fuse: Callable[..., object], frames: list) -> dict[str, str]:
        row, variants = {"Frames a second": label}, [get_input_variants(frame, device) for frame in frames]
        for source in variants[0]:
            inputs = cycle([variant[source] for variant in variants])
            rate = measure_call_rate(lambda inputs=inputs: fuse(*next(inputs)), device, repeats)
            row[f"From {source}"] = f"{rate:.1f}"
        return row

    frame, mosaic = (make_noisy_frame(width, height, track=track) for track in ("fusion", "rgbw-remosaic"))
    fuse = partial(rgbwfuse.fuse, method=rgbwfuse.load_fuser("lite", device=device))
    declared = {"noise": rgbwfuse.read_noise("mipi").at(42), "skip_cfa_check": True}
    pass_through = rgbwfuse.NetworkFuser(PassThrough(), device=device)
    clip = make_noisy_clip(width, height, frame_count=6)
    yield measure_row("fuse", fuse, [frame])
    yield measure_row("fuse, noise given, no CFA check", partial(fuse, **declared), [frame])
    yield measure_row("fuse, a network that returns its input", partial(fuse, method=pass_through), [frame])
    yield measure_row("fuse, remosaic", partial(fuse, sensor="rgbw-remosaic"), [mosaic])
    yield measure_row("Stream.fuse", rgbwfuse.Stream(device=device).fuse, clip + clip[-2:0:-1])  # pans without a cut


def measure_scoring(device: torch.device, dataset: Path) -> Iterator[dict[str, str]]:
    score = partial(rgbwfuse.score, dataset / "input", dataset, scorer=rgbwfuse.Scorer(device=device), cache=False)
    frame_count = len(score().frames)
    yield {"Call": "score, from files", "Frames a second": f"{frame_count / measure_seconds(score):.1f}"}


def measure_training(device: torch.device, directory: Path, seconds: float) -> Iterator[dict[str, str]]:
    """Yield the speed in the second half of a run of each variant. The runs are written below `directory`."""
    photos = locate_sample_photos("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg")
    common_settings = {"minutes": seconds / 60, "validation.patches": 0}
    common_settings["loss.lpips_weights"] = str(write_random_backbone("vgg", directory))
    variants = list(TRAINING_VARIANTS.items())
    for index, (label, settings) in enumerate(variants if device.type == "cuda" else variants[:1]):
        arguments = ROOT / "baselines/lite.toml", directory / f"run{index}", photos
        run = rgbwfuse.train(*arguments, settings=common_settings | settings, device=device)
        rows = run.log[len(run.log) // 2 :]
        yield {
            "Training": label,
            "Patches a second": f"{fmean(row['patches_per_second'] for row in rows):,.0f}",
            "Waiting for data": f"{fmean(row['data_wait_fraction'] for row in rows):.0%}",
        }


@click.command(help=__doc__)
@click.option("--device", "device_name", default="cuda", show_default=True, help="The device to check and time.")
@click.option("--size", type=(int, int), default=(1800, 1200), show_default=True, help="The frames' width and height.")
@click.option("--repeats", default=20, show_default=True, help="Timed calls of fuse and Stream.fuse.")
@click.option("--scenes", "scene_count", default=6, show_default=True, help="Scored scenes, of two frames each.")
@click.option("--training-seconds", default=10.0, show_default=True, help="The duration of each training run.")
@click.option("--only", "sections", type=click.Choice(SECTIONS), multiple=True, default=SECTIONS, help="Repeatable.")
def main(
    device_name: str,
    size: tuple[int, int],
    repeats: int,
    scene_count: int,
    training_seconds: float,
    sections: tuple[str, ...],
) -> None:
    if device_name.startswith("cuda") and not torch.cuda.is_available():
        raise click.ClickException("no CUDA device is available; to try this script, pass --device cpu --size 128 96")
    try:
        device = resolve_device(device_name)
    except rgbwfuse.RgbwError as error:
        raise click.ClickException(str(error)) from error
    log.setLevel(logging.ERROR)  # the random backbones are known to be unofficial
    print(f"{describe_device(device)}; frames of {size[0]}x{size[1]}\n", flush=True)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        os.environ.setdefault("RGBWFUSE_ALEXNET", str(write_random_backbone("alex", directory)))
        is_correct = "checks" not in sections or check_results(device, *size)
        if "fusing" in sections:
            print_rows(list(measure_fusing(device, *size, repeats)))
        if "scoring" in sections:
            print_rows(list(measure_scoring(device, make_dataset(directory, scene_count, *size))))
        if "training" in sections:
            print_rows(list(measure_training(device, directory, training_seconds)))
    if not is_correct:
        raise click.ClickException(f"a result on {device} differs from the CPU's by more than its tolerance")


if __name__ == "__main__":
    main()
