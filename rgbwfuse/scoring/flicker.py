"""Add flicker to the scores of a dataset's clips."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from rgbwfuse.arrays import Array
from rgbwfuse.datasets.clips import find_clip_scenes
from rgbwfuse.datasets.dataset import Dataset, Scene
from rgbwfuse.datasets.gains import Gain
from rgbwfuse.datasets.submission import Submission
from rgbwfuse.formats.raw import read_raw_values
from rgbwfuse.metrics.definitions import FLICKER
from rgbwfuse.metrics.flicker import compute_block_luma, compute_pair_flicker


def _compute_clip_flicker(
    scenes: Sequence[Scene], dataset: Dataset, submission: Submission
) -> Iterator[tuple[tuple[str, Gain], float]]:
    """Yield the (scene name, gain) and the flicker of each frame but the first of the clip `scenes`."""
    sensor = dataset.sensor

    def compute_lumas(scene: Scene) -> tuple[Array, dict[Gain, Array]]:
        profile = scene.profile()
        gains = dataset.get_gains(scene)
        predictions = ((gain, read_raw_values(submission.frames[scene.name, gain], sensor)) for gain in gains)
        target = compute_block_luma(dataset.truth(scene), profile, sensor)
        return target, {gain: compute_block_luma(raw, profile, sensor) for gain, raw in predictions}

    frame_pairs = zip(scenes[1:], pairwise(map(compute_lumas, scenes)), strict=True)
    for scene, ((previous_target, previous_predictions), (target, predictions)) in frame_pairs:
        if target.shape == previous_target.shape:  # otherwise they are stills with frame-like names
            if len(predictions) == len(previous_predictions) == 1:  # one sequence, whose gain may change between frames
                previous_predictions = dict(zip(predictions, previous_predictions.values(), strict=True))
            for gain, prediction in predictions.items():
                if (previous := previous_predictions.get(gain)) is not None:
                    yield (scene.name, gain), compute_pair_flicker(prediction - previous, target - previous_target)


def add_flicker(rows: Sequence[dict[str, Any]], dataset: Dataset, submission: Submission) -> list[dict[str, Any]]:
    """Return `rows` with a flicker score for each frame that follows another of its clip."""
    scenes = {scene.name: scene for scene in dataset.scenes}
    scores = {
        frame: {FLICKER.name: value}
        for clip in find_clip_scenes(dataset.records, scenes)
        for frame, value in _compute_clip_flicker([scenes[name] for name in clip], dataset, submission)
    }
    return [row | scores.get((row["scene"], row["gain"]), {}) for row in rows]
