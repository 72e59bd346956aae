"""The public data and the starting kit that participants download in each phase."""

from collections.abc import Callable, Sequence
from pathlib import Path

from rgbwfuse.challenge.codabench import TEST, VALIDATION, Phase, write_starting_kit
from rgbwfuse.datasets.dataset import Dataset
from rgbwfuse.datasets.gains import Gain
from rgbwfuse.datasets.naming import format_result_name
from rgbwfuse.datasets.submission import read_submission
from rgbwfuse.errors import ErrorCollector
from rgbwfuse.formats.raw import write_bin
from rgbwfuse.formats.sensor_toml import SENSOR_FILE, encode_dataset_metadata
from rgbwfuse.inference.classical import interpolate_to_bayer
from rgbwfuse.storage import split_roles
from rgbwfuse.storage.atomic_write import open_output_zip, write_file
from rgbwfuse.storage.files import MAX_MEMBER_BYTES

PUBLIC_DATA, STARTING_KIT = "public_data", "starting_kit"
_SAMPLE_SUBMISSION = "sample_submission.zip"
SPLIT_BY_PHASE = {VALIDATION: split_roles.VALID, TEST: split_roles.TEST}


def _copy_dataset(dataset: Dataset, directory: Path) -> None:
    """Copy the files of the scored frames only, so that no stray file or unscored gain is published."""
    for scene in dataset.scenes:
        input_files = [file for gain in dataset.get_gains(scene) for file in dataset.input_files(scene, gain)]
        for file in filter(None, (scene.truth, scene.info, *input_files) if input_files else ()):
            write_file(directory.joinpath(*file.parts), file.read(MAX_MEMBER_BYTES))
    gains = [gain for gain in dataset.gains if gain is not None]
    write_file(directory / SENSOR_FILE, encode_dataset_metadata(dataset.sensor, gains))
    write_file(directory / split_roles.ROLE_FILE, split_roles.encode_role(dataset.root.name))


def _list_frames(dataset: Dataset) -> list[tuple[str, Gain]]:
    return [(scene.name, gain) for scene in dataset.scenes for gain in dataset.get_gains(scene)]


def read_public_datasets(
    read_split: Callable[[str], Dataset], phases: Sequence[Phase], problems: ErrorCollector
) -> dict[str, list[Dataset]]:
    """Return the public datasets by phase name, the phase's inputs first. `read_split` takes a split's name."""
    datasets = {}
    training = read_split(split_roles.TRAIN)
    published = training.check(problems, truth=True, info=True, inputs=training.gains)
    for phase in phases:
        inputs = read_split(SPLIT_BY_PHASE[phase.name])
        shapes = inputs.check(problems, info=True, inputs=inputs.input_gains)
        if shapes != phase.shapes or _list_frames(inputs) != _list_frames(phase.truth):
            problems.append(f"{inputs.root}: does not hold the scenes and gains of {phase.truth.root}")
        problems += [f"{scene.truth}: is truth among the inputs; remove it" for scene in inputs.scenes if scene.truth]
        problems += [f"{training.root}: holds the held-out scene {name}" for name in phase.shapes if name in published]
        datasets[phase.name] = [inputs, training] if phase.name == VALIDATION else [inputs]
    return datasets


def _write_sample_submission(inputs: Dataset, path: Path) -> None:
    """Write a zip with each frame of `inputs` as a Bayer frame, with no noise removed."""
    with open_output_zip(path, "fuse", force=False) as directory:
        for scene in inputs.scenes:
            for gain in inputs.get_gains(scene):
                prediction = interpolate_to_bayer(inputs.frame(scene, gain))
                write_bin(directory / format_result_name(scene.name, gain), prediction, inputs.sensor)


def write_downloads(directory: Path, phase: Phase, datasets: Sequence[Dataset], phases: Sequence[Phase]) -> None:
    """Write the public `datasets` and the starting kit of `phase` into the bundle's `directory`."""
    for dataset in datasets:
        _copy_dataset(dataset, directory / phase.get_directory_name(PUBLIC_DATA) / dataset.root.name)
    kit_directory = directory / phase.get_directory_name(STARTING_KIT)
    write_starting_kit(kit_directory, phases)
    _write_sample_submission(datasets[0], kit_directory / _SAMPLE_SUBMISSION)
    read_submission(kit_directory / _SAMPLE_SUBMISSION, phase.truth, phase.shapes)
