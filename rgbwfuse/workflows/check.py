"""Validate a dataset or a submission without scoring it."""

from collections.abc import Sequence

from rgbwfuse.datasets.clips import find_clip_scenes
from rgbwfuse.datasets.dataset import read_dataset
from rgbwfuse.datasets.gains import format_gains, sort_gains
from rgbwfuse.datasets.selection import log_scored_frames
from rgbwfuse.datasets.sensor_resolution import SensorLike
from rgbwfuse.datasets.submission import read_submission
from rgbwfuse.errors import ErrorCollector, RgbwError
from rgbwfuse.progress import format_count
from rgbwfuse.storage.files import PathLike


def check(
    path: PathLike,
    inputs: PathLike | None = None,
    *,
    sensor: SensorLike = None,
    gains: Sequence[float] | None = None,
    skip_cfa_check: bool = False,
) -> str:
    """Validate every file of a dataset or submission, and raise all errors in one `RgbwError`.

    Args:
        path: A dataset or, with `inputs`, a submission.
        inputs: The dataset that the submission is for. It needs no ground truth.
        sensor: By default the one that the dataset records, or else the challenge's.
        gains: The required gains, in dB. By default the recorded ones, else those of the inputs.
        skip_cfa_check: Do not compare pixel statistics with the sensor's CFA pattern.

    Returns:
        A one-line summary.

    Example:
        >>> check("DATASET")
        'DATASET: a valid fusion dataset with truth; 3 scenes at 24, 42 dB'
    """
    dataset = read_dataset(inputs or path, sensor, gains, skip_cfa_check=skip_cfa_check)
    has_truth, has_info = (any(getattr(scene, part) for scene in dataset.scenes) for part in ("truth", "info"))
    if not (inputs or has_truth or has_info or dataset.has_pairs):
        raise RgbwError(
            f"{path}: has no ground truth, XML or white frames; to check a submission, give `inputs=DATASET`"
        )
    problems = ErrorCollector()
    input_gains = [gain for gain in dataset.input_gains if gain != 0 or not dataset.sensor.binned]
    needs_info = not inputs and (has_info or has_truth)
    required_gains = sort_gains([*dataset.gains, *input_gains]) if dataset.input_gains else ()
    shapes = dataset.check(problems, has_truth, needs_info, required_gains)
    if inputs:
        with problems.collect():
            read_submission(path, dataset, shapes)
    problems.raise_if_any()
    kind = "submission" if inputs else f"dataset {'with' if has_truth else 'without'} truth"
    log_scored_frames(dataset)
    gain_list = format_gains(dataset.gains)
    clips = find_clip_scenes(dataset.records, shapes)
    clip_text = f", {sum(map(len, clips)):,} of them frames of {format_count(len(clips), 'clip')}" if clips else ""
    return f"{path}: a valid {dataset.sensor.task} {kind}; {format_count(len(shapes), 'scene')}{gain_list}{clip_text}"
