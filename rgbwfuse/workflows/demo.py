"""Run `synth`, `train`, `fuse` and `rank` on the photographs that come with scikit-image."""

from pathlib import Path

from rgbwfuse.inference.loading import Method
from rgbwfuse.runtime.device import Device
from rgbwfuse.scoring.scorer import create_available_scorer
from rgbwfuse.simulation.sample_photos import locate_sample_photos
from rgbwfuse.storage.files import PathLike
from rgbwfuse.training.recipe import load_recipe
from rgbwfuse.workflows.fuse import fuse_dataset
from rgbwfuse.workflows.rank import Ranking, rank
from rgbwfuse.workflows.synth import synth
from rgbwfuse.workflows.train import train

_TRAINING_PHOTOS = ("chelsea.png", "ihc.png", "rocket.jpg", "motorcycle_left.png", "brick.png", "camera.png")
_TEST_PHOTOS = ("astronaut.png", "coffee.png", "page.png")


def demo(out: PathLike = "demo-output", *, minutes: float = 0.7, device: Device = None, force: bool = False) -> Ranking:
    """Synthesize a dataset, train a small NAFNet, and return its ranking against `lite` and `classical`.

    Args:
        out: The directory for `dataset`, `run`, `entries` and `ranking`.
        minutes: The training time.
        device: By default CUDA if present, else the CPU.
        force: Replace an earlier demo's files.

    Example:
        >>> demo("demo-output", minutes=0.02).board[0]["team"]
        'lite'
    """
    dataset, run, submissions, ranking = (Path(out, name) for name in ("dataset", "run", "entries", "ranking"))
    settings = {"minutes": minutes, "data.generated": 3, "validation.times": 1, "validation.patches": 4}
    load_recipe("nafnet", settings)  # raises for invalid `minutes` before anything is written
    scorer = create_available_scorer(["alex", "vgg"], device)
    synth(locate_sample_photos(*_TEST_PHOTOS), dataset, seed=1, force=force)
    training_photos = locate_sample_photos(*_TRAINING_PHOTOS)
    trained = train("nafnet", run, training_photos, settings=settings, device=device, force=force)
    methods: dict[str, Method] = {"lite": "lite", "classical": "classical", "nafnet-brief": trained.model}
    for name, method in methods.items():
        fuse_dataset(dataset, submissions / name, method, device=device, force=force)
    return rank([submissions / name for name in methods], dataset, ranking, scorer=scorer, force=force)
