"""Validation with the challenge's metrics, on fixed patches of held-out scenes."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

from rgbwfuse.arrays import RawImage, ceil_div
from rgbwfuse.errors import RgbwError
from rgbwfuse.inference.classical import interpolate_to_bayer
from rgbwfuse.inference.network_fuser import NetworkFuser
from rgbwfuse.inference.stream import Stream
from rgbwfuse.metrics.scores import compute_mean_scores
from rgbwfuse.progress import log
from rgbwfuse.scoring.scorer import Scorer, create_available_scorer
from rgbwfuse.sensor.color import ColorProfile
from rgbwfuse.sensor.frame import Frame, make_frame
from rgbwfuse.sensor.sensor import Sensor
from rgbwfuse.simulation.augmentation import Augmentation
from rgbwfuse.simulation.patch_dataset import PatchDataset
from rgbwfuse.simulation.readout import Flaws
from rgbwfuse.simulation.sources import Source, find_sources
from rgbwfuse.training.recipe import Recipe

_MAX_VALIDATION_SOURCE_COUNT = 8


def split_sources(recipe: Recipe, run_directory: Path) -> tuple[list[Source], list[Source]]:
    """Return the training and the validation sources, which are disjoint and exclude `run_directory`."""
    if not recipe.data.sources and not recipe.data.generated:
        raise RgbwError("no training data: give `data`, or data.sources in the recipe")
    options, depth = recipe.data.options, recipe.data.depth
    sources = find_sources(recipe.data.sources, options, depth, run_directory)
    if held_out := next((source for source in sources if source.is_held_out), None):
        raise RgbwError(
            f"{held_out.label}: is in a held-out split of a challenge, so it cannot be training data; "
            "train on the train split, and give this one as validation.sources"
        )
    if not recipe.validation.patches:
        return sources, []
    if recipe.validation.sources:
        validation_sources = find_sources(recipe.validation.sources, options, depth, run_directory)
    elif len(sources) < 2:
        log.info("There is no second scene to hold out, so this run has no validation.")
        validation_sources = []
    else:
        count = min(ceil_div(len(sources), 10), _MAX_VALIDATION_SOURCE_COUNT)
        validation_sources = [sources[index] for index in np.random.default_rng(0).permutation(len(sources))[:count]]
    labels = {source.label for source in validation_sources}
    training_sources = [source for source in sources if source.label not in labels]
    if sources and not training_sources:
        raise RgbwError("every training scene is also a validation scene")
    return training_sources, validation_sources


class Validator:
    """Scores patches with the recipe's noise and artifacts but no other augmentation; of a clip, the last frame."""

    def __init__(
        self, sources: list[Source], recipe: Recipe, sensor: Sensor, device: torch.device, scratch: Path
    ) -> None:
        settings = recipe.validation
        patch = settings.patch + -settings.patch % sensor.grid.period
        sampling = recipe.data.model_copy(update={"patch": patch, "fresh": False, "generated": 0})
        artifacts = Augmentation(flips=False, **recipe.augment.model_dump(include=set(Flaws.model_fields)))
        dataset = PatchDataset(sources, sampling, artifacts, length=settings.patches, sensor=sensor, scratch=scratch)
        self._sensor, self._cases = dataset.sensor, []
        names = ("bayer", "white") if sensor.binned else ("mosaic",)
        for item in map(dataset.__getitem__, range(len(dataset))):
            target, *planes = (sensor.levels.to_codes(item[name].numpy()) for name in ("truth", *names))
            clip = [make_frame(frame, self._sensor) for frame in zip(*planes, strict=True)]
            red, _, blue = item["gains"].tolist()
            self._cases.append((clip, target[-1], ColorProfile(red, blue, tuple(item["ccm"].tolist()))))
        dataset.close()
        lpips = settings.lpips
        self._scorer = create_available_scorer(["alex"], device) if lpips == "auto" else Scorer(lpips, device=device)
        self._patch_size = recipe.data.patch

    def __call__(self, network: nn.Module | None) -> dict[str, float]:
        """Return the mean scores of `network`, or for None those of the noisy input, interpolated if it is a mosaic."""
        device = self._scorer.device
        fuser = interpolate_to_bayer if network is None else NetworkFuser(network, self._patch_size, device)

        def fuse_last_frame(clip: list[Frame]) -> RawImage:
            return list(map(Stream(fuser).fuse, clip))[-1]

        return compute_mean_scores(
            self._scorer.score_frame(fuse_last_frame(clip), target, profile, self._sensor).as_dict()
            for clip, target, profile in self._cases
        )
