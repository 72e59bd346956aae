"""Submissions: one Bayer frame for each scene and gain of a dataset."""

from collections.abc import Mapping
from dataclasses import dataclass
from os.path import abspath
from pathlib import Path

from rgbwfuse.datasets.dataset import NO_FRAMES, Dataset
from rgbwfuse.datasets.gains import Gain
from rgbwfuse.datasets.naming import format_result_name, match_scenes, parse_name
from rgbwfuse.datasets.sensor_resolution import find_dataset_metadata
from rgbwfuse.datasets.summary import log_skipped_files
from rgbwfuse.errors import ErrorCollector, RgbwError
from rgbwfuse.formats.raw import Shape, read_raw_values, select_frame_files
from rgbwfuse.progress import format_count
from rgbwfuse.storage.files import File, PathLike, list_files

_README_NAMES = ("readme.txt", "readme.txt.txt")  # Notepad adds the second suffix where Windows hides the first


@dataclass(frozen=True)
class Submission:
    """A team's frames by scene and gain, and each `readme.txt` that came with them."""

    team: str
    frames: dict[tuple[str, Gain], File]
    readmes: tuple[File, ...] = ()


def infer_team_name(path: PathLike) -> str:
    absolute_path = Path(abspath(path))
    return absolute_path.stem if absolute_path.suffix.lower() == ".zip" else absolute_path.name


def read_submission(path: PathLike, dataset: Dataset, shapes: Mapping[str, Shape]) -> Submission:
    """Return the submission at `path`, after reading every frame that `dataset` requires. Raises all errors at once."""
    problems, sensor = ErrorCollector(), dataset.sensor
    files = list_files(path, problems)
    parsed_names = [(file, parse_name(file)) for file in select_frame_files(files)]
    if not parsed_names:
        raise RgbwError(*problems, f"{path}: {NO_FRAMES}")
    metadata = find_dataset_metadata(path, files)
    if metadata and (metadata.sensor.pattern, metadata.sensor.levels) != (sensor.pattern, sensor.levels):
        raise RgbwError(f"{metadata.file}: records {metadata.sensor}, but the dataset is {sensor}")
    scenes = match_scenes((name.scene for _, name in parsed_names), (scene.name for scene in dataset.scenes))
    expected_keys = dict.fromkeys((scene.name, gain) for scene in dataset.scenes for gain in dataset.get_gains(scene))
    frames: dict[tuple[str, Gain], File] = {}
    unused_files = []
    for file, name in parsed_names:
        with problems.collect():
            scene = scenes.get(name.scene)
            if name.plane == "white" or scene is None or (scene, name.gain) not in expected_keys:
                unused_files.append(file)
                continue
            first_file = frames.setdefault((scene, name.gain), file)
            if first_file is not file:
                raise RgbwError(f"{file}: is a duplicate of {first_file}")
            read_raw_values(file, sensor, shapes.get(scene))
    missing = [f"{path}: {format_result_name(*key)} is missing" for key in expected_keys if key not in frames]
    if unused_files and missing:
        frame_count, example = format_count(len(unused_files), "frame"), unused_files[0].parts[-1]
        problems.append(f"{path}: holds {frame_count} of other scenes or gains, such as {example}")
    ErrorCollector(problems + missing).raise_if_any()
    log_skipped_files(unused_files, f"in {path}, but white frames or of other scenes or gains")
    readmes = tuple(file for file in files if file.parts[-1].casefold() in _README_NAMES)
    return Submission(infer_team_name(path), frames, readmes)
