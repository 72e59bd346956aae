"""Pack a challenge for Codabench."""

from collections.abc import Sequence
from pathlib import Path

from rgbwfuse.challenge.codabench import TEST, VALIDATION, Phase, write_competition
from rgbwfuse.challenge.overwrite import check_outside_splits
from rgbwfuse.challenge.phases import check_disjoint, check_phase_role
from rgbwfuse.challenge.public_data import (
    PUBLIC_DATA,
    SPLIT_BY_PHASE,
    STARTING_KIT,
    read_public_datasets,
    write_downloads,
)
from rgbwfuse.datasets.dataset import read_dataset
from rgbwfuse.datasets.sensor_resolution import SensorLike
from rgbwfuse.datasets.summary import log_summary
from rgbwfuse.errors import ErrorCollector, RgbwError
from rgbwfuse.metrics.backbones import locate_alexnet
from rgbwfuse.progress import log
from rgbwfuse.scoring.evaluation import check_ground_truth
from rgbwfuse.scoring.scorer import Scorer
from rgbwfuse.storage import split_roles
from rgbwfuse.storage.atomic_write import open_output_zip
from rgbwfuse.storage.files import PathLike
from rgbwfuse.storage.inputs import track_inputs


def _log_phases(phases: Sequence[Phase]) -> None:
    dataset = phases[0].truth
    frame_count = sum(phase.count_frames() for phase in phases)
    gains = [gain for phase in phases for gain in phase.truth.gains]
    log_summary(dataset.sensor, dataset.sensor_origin, frame_count, gains=gains)
    if any(len(phase.truth.get_gains(scene)) > 1 for phase in phases for scene in phase.truth.scenes):
        log.warning("Scenes have several gains, so participants can submit the lowest gain's prediction for all.")


@track_inputs()
def bundle(
    dataset: PathLike,
    out: PathLike,
    *,
    test: PathLike | None = None,
    show_test_scores: bool = False,
    title: str = "RGBW challenge",
    image: str = "python:3.14-slim",
    lpips_weights: PathLike | None = None,
    sensor: SensorLike = None,
    gains: Sequence[int] | None = None,
    skip_similarity_check: bool = False,
    force: bool = False,
) -> None:
    """Write a competition to upload to Codabench. It contains held-out ground truth, so do not publish it.

    Args:
        dataset: A directory from `synth` with `split`, which gives both phases their ground truth, public data and
            starting kit. Or a dataset with the validation phase's ground truth, of which participants get nothing.
        out: The `.zip` to write.
        test: With such a dataset, the test phase's ground truth. Without it there is one phase.
        show_test_scores: Score the test phase on the platform, where participants see their scores. By default its
            submissions are only checked, its ground truth is omitted, and the organizer scores them with `rank`.
        title: The competition's name.
        image: The Docker image that scores. One without the libraries installs them on each run.
        lpips_weights: The official AlexNet. By default `RGBWFUSE_ALEXNET`, or else a download.
        sensor: By default the one that the datasets record, or else the challenge's.
        gains: The gains to score, in dB. By default the recorded ones, or else the track's.
        skip_similarity_check: Reject phases as overlapping only if they have equal frames, not near-duplicates.
        force: Replace `out`.

    Example:
        >>> _ = rgbwfuse.synth("photos", "to-host", split=(70, 15, 15))
        >>> bundle("to-host", "competition.zip", title="Night fusion")
    """
    if Path(out).suffix.lower() != ".zip":
        raise RgbwError(f"{out}: a bundle is a zip, so `out` must end in .zip")
    check_outside_splits(Path(out))
    organizer_directory = Path(dataset, split_roles.ORGANIZER_DIRECTORY)
    is_challenge = organizer_directory.is_dir()
    if is_challenge and test:
        raise RgbwError(f"{dataset}: is a challenge with its own test set, so it takes no `test`")
    if show_test_scores and not (is_challenge or test):
        raise RgbwError("`show_test_scores` needs a test phase; give `test`")
    paths = {VALIDATION: dataset, TEST: test}
    if is_challenge:
        paths = {name: organizer_directory / split for name, split in SPLIT_BY_PHASE.items()}
    ground_truths = {name: read_dataset(path, sensor, gains) for name, path in paths.items() if path}
    for truth in ground_truths.values():
        check_phase_role(truth)
    problems = ErrorCollector()
    alexnet = locate_alexnet(lpips_weights)
    scorer = Scorer("alex", alexnet, "cpu")
    if scorer.backbone != "alex":
        raise RgbwError(f"{alexnet}: is not the official AlexNet, so a challenge would not be scored by LPIPS and M4")
    phases = [
        Phase(name, truth, check_ground_truth(truth, scorer, problems), blind=name == TEST and not show_test_scores)
        for name, truth in ground_truths.items()
    ]
    public = {}
    if is_challenge:
        public = read_public_datasets(lambda split: read_dataset(Path(dataset, split), sensor, gains), phases, problems)
    problems.raise_if_any()
    check_disjoint([*public.get(VALIDATION, [])[1:], *ground_truths.values()], skip_similarity_check)
    _log_phases(phases)
    with open_output_zip(out, "bundle", force) as directory:
        write_competition(directory, phases, (PUBLIC_DATA, STARTING_KIT) if public else (), title, image, alexnet)
        for phase in phases if public else ():
            write_downloads(directory, phase, public[phase.name], phases)
