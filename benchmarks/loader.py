"""Time the loader against one that reads three whole frames for each patch, and against a training step."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import make_dataset, measure_seconds, print_rows

import rgbwfuse
from rgbwfuse.networks.task_adapter import TaskAdapter
from rgbwfuse.runtime.device import CPU, configure_allocator
from rgbwfuse.runtime.distributed import DistributedContext
from rgbwfuse.sensor.sensor import FUSION_LAYOUT
from rgbwfuse.training.recipe import load_recipe
from rgbwfuse.training.step import TrainingState

WIDTH, HEIGHT = 1800, 1200
PATCH_COUNT = 400
METHOD = "nafnet"


def load_whole_frames(paths: list[str], patch_size: int, rng: np.random.Generator) -> list[torch.Tensor]:
    """Return one patch as participants' loaders do: read and normalize three whole frames, then crop."""
    top, left = 2 * rng.integers((HEIGHT - patch_size) // 2, size=2)
    frames = [(np.fromfile(path, "<u2")[2:].reshape(HEIGHT, WIDTH).astype(np.float32) - 64) / 959 for path in paths]
    return [torch.from_numpy(frame[top : top + patch_size, left : left + patch_size].copy()) for frame in frames]


def main() -> None:
    recipe = load_recipe(METHOD)
    with tempfile.TemporaryDirectory() as temporary:
        dataset = make_dataset(Path(temporary), 1, WIDTH, HEIGHT)
        (scene,) = rgbwfuse.read_dataset(dataset).scenes
        paths = [str(file) for file in (scene.colour[24], scene.white[24], scene.truth)]
        load_patch = partial(load_whole_frames, paths, recipe.data.patch, np.random.default_rng(0))
        patch_seconds = {"whole frames": measure_seconds(load_patch, 50)}
        configure_allocator()
        for name, source in (("dataset", dataset), ("photographs", Path(temporary, "photos"))):
            loader = torch.utils.data.DataLoader(rgbwfuse.PatchDataset(source, length=PATCH_COUNT), recipe.data.batch)
            patch_seconds[name] = measure_seconds(partial(list, loader), 3) / PATCH_COUNT
        batch = next(iter(loader))
    state = TrainingState(TaskAdapter(rgbwfuse.build_network(METHOD), FUSION_LAYOUT), recipe, CPU, DistributedContext())
    step_seconds_per_patch = measure_seconds(partial(state.step, [batch], 1e-4, 1), 15) / recipe.data.batch
    print_rows(
        [
            {
                "Loader": name,
                "Patches a second": f"{1 / seconds:.0f}",
                "Speedup": f"{patch_seconds['whole frames'] / seconds:.1f}",
                f"Fraction of a step of {METHOD}": f"{seconds / (seconds + step_seconds_per_patch):.0%}",
            }
            for name, seconds in patch_seconds.items()
        ]
    )


if __name__ == "__main__":
    main()
