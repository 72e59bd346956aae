"""The files of a Codabench competition bundle, version 2."""

import base64
import hashlib
import math
import shutil
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from rgbwfuse.datasets.dataset import Dataset
from rgbwfuse.datasets.gains import format_gains
from rgbwfuse.datasets.manifest import MANIFEST_NAME, encode_manifest
from rgbwfuse.datasets.naming import format_result_name
from rgbwfuse.formats.image import encode_image
from rgbwfuse.formats.imginfo import write_profile
from rgbwfuse.formats.raw import Shape, write_bin
from rgbwfuse.formats.sensor_toml import SENSOR_FILE, encode_dataset_metadata
from rgbwfuse.formats.tensors import read_tensors, write_tensors
from rgbwfuse.metrics.definitions import CHALLENGE_METRICS
from rgbwfuse.progress import format_count, log
from rgbwfuse.scoring.hosting import BLIND_FILE
from rgbwfuse.storage.atomic_write import write_file

VALIDATION, TEST = "Validation", "Test"
_KIT_DIRECTORY = Path(__file__).with_name("kit")
_PROGRAM_DIRECTORY = "scoring_program"
_QUEUE_SECONDS = 600  # the maximum run time on Codabench's default queue
_SETUP_SECONDS, _SECONDS_PER_MEGAPIXEL = 180, 3  # for installing, and for one render: both allow for a slow worker
_PHASE_DURATION = timedelta(days=30)
# (daily, total) submission limits, which allow debugging and fixing an upload, but not tuning on the scenes.
_SUBMISSION_LIMITS = {VALIDATION: (3, 60), TEST: (3, 3)}
_WHEEL = "Wheel-Version: 1.0\nGenerator: rgbwfuse\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
_BLIND_NOTE = "Test submissions are only checked here, and show scores of 0. We score them after the deadline.\n"


@dataclass(frozen=True)
class Phase:
    """`truth` has frames of `shapes`. A `blind` phase checks submissions and scores none."""

    name: str
    truth: Dataset
    shapes: Mapping[str, Shape]
    blind: bool

    def get_directory_name(self, kind: str) -> str:
        """Return the bundle's directory for this phase's "reference", "public_data" or "starting_kit"."""
        return f"{self.name.lower()}_{kind}"

    def count_frames(self) -> int:
        """Return the number of frames in a complete submission."""
        return sum(len(self.truth.get_gains(scene)) for scene in self.truth.scenes)

    def compute_time_limit(self) -> int:
        """Return the scoring timeout in seconds, and warn if it exceeds that of the default queue."""
        renders_per_scene = 0 if self.blind else self.count_frames() / len(self.truth.scenes) + 1
        megapixels = renders_per_scene * sum(map(math.prod, self.shapes.values())) / 1e6
        required_seconds = _SETUP_SECONDS + math.ceil(_SECONDS_PER_MEGAPIXEL * megapixels)
        if required_seconds > _QUEUE_SECONDS:
            log.warning(
                "%s: a run may take %d s, and Codabench's default queue allows %d; give the competition its own queue.",
                *(self.name, required_seconds, _QUEUE_SECONDS),
            )
        return max(required_seconds, _QUEUE_SECONDS)


def _write_wheel(directory: Path) -> None:
    """Pack the installed package as a wheel, which needs neither the source tree nor a network."""
    installed, package = distribution("rgbwfuse"), Path(__file__).parents[1]
    stem = f"rgbwfuse-{installed.version}"
    paths = [path for path in sorted(package.rglob("*")) if path.is_file() and path.parent.name != "__pycache__"]
    members = {path.relative_to(package.parent).as_posix(): path.read_bytes() for path in paths}
    texts = {name: installed.read_text(name) or "" for name in ("METADATA", "entry_points.txt", "licenses/LICENSE")}
    members |= {f"{stem}.dist-info/{name}": text.encode() for name, text in {**texts, "WHEEL": _WHEEL}.items()}
    record = ""
    with zipfile.ZipFile(directory / f"{stem}-py3-none-any.whl", "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, content in members.items():
            wheel.writestr(name, content)
            digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
            record += f"{name},sha256={digest},{len(content)}\n"
        wheel.writestr(f"{stem}.dist-info/RECORD", f"{record}{stem}.dist-info/RECORD,,\n")


def _write_reference(phase: Phase, directory: Path) -> None:
    dataset, sensor = phase.truth, phase.truth.sensor
    for scene in dataset.scenes:
        frame = np.zeros(phase.shapes[scene.name], np.uint16) if phase.blind else dataset.truth(scene)
        write_bin(directory / "img" / f"{scene.name}.bin", frame, sensor)
        write_profile(directory / "imgInfo" / f"{scene.name}.xml", scene.profile())
    gains = [gain for gain in dataset.gains if gain is not None]
    write_file(directory / SENSOR_FILE, encode_dataset_metadata(sensor, gains))
    if phase.count_frames() < len(dataset.scenes) * len(dataset.gains):  # the reference has no inputs to imply gains
        write_file(directory / MANIFEST_NAME, encode_manifest(dataset.records))
    if phase.blind:
        write_file(directory / BLIND_FILE, "These frames are blank. They only say what a submission must hold.\n")


def _write_program(directory: Path, alexnet: Path) -> None:
    write_file(directory / "metadata.yaml", "command: python3 $program/launch.py $input $output\n")
    write_tensors(directory / "alexnet.safetensors", read_tensors(alexnet, "features.")[0], {})
    for name in ("launch.py", "install.py", "Dockerfile"):
        shutil.copyfile(_KIT_DIRECTORY / name, directory / name)
    _write_wheel(directory)


def _encode_logo() -> bytes:
    colors = {"W": (255, 255, 255), "R": (220, 50, 47), "G": (60, 170, 80), "B": (40, 110, 220)}
    tile = np.array([[colors[letter] for letter in row] for row in ("WGWB", "GWBW", "WRWG", "RWGW")], np.uint8)
    return encode_image(tile.repeat(48, 0).repeat(48, 1))


def _format_overview(phases: Sequence[Phase]) -> str:
    dataset = phases[0].truth
    example_scene = next(scene for scene in dataset.scenes if dataset.get_gains(scene))
    limits = (
        "- {}: {} submissions a day, {} in all.\n".format(phase.name, *_SUBMISSION_LIMITS[phase.name])
        for phase in phases
    )
    fields = {
        "pattern": dataset.sensor.pattern,
        "black": dataset.sensor.black,
        "white": dataset.sensor.white,
        "gains": format_gains(gain for phase in phases for gain in phase.truth.gains),
        "example": format_result_name(example_scene.name, dataset.get_gains(example_scene)[0]),
        "limits": "".join(limits),
    }
    return (_KIT_DIRECTORY / "overview.md").read_text().format_map(fields) + (_BLIND_NOTE if phases[-1].blind else "")


def _build_schedule(phases: Sequence[Phase], downloads: Sequence[str]) -> dict[str, Any]:
    tasks, phase_configs = [], []
    for index, phase in enumerate(phases):
        description = format_count(len(phase.truth.scenes), "scene")
        common_fields = {"index": index, "name": phase.name, "description": description}
        reference = phase.get_directory_name("reference")
        tasks.append(common_fields | {"scoring_program": _PROGRAM_DIRECTORY, "reference_data": reference})
        start, (daily, total) = date.today() + index * _PHASE_DURATION, _SUBMISSION_LIMITS[phase.name]
        phase_config = common_fields | {"tasks": [index], "start": f"{start} 00:00:00"}
        if index + 1 < len(phases):
            phase_config["end"] = f"{start + _PHASE_DURATION - timedelta(days=1)} 23:59:59"
        phase_config |= {
            "execution_time_limit": phase.compute_time_limit(),
            "max_submissions_per_day": daily,
            "max_submissions": total,
        }
        phase_configs.append(phase_config | {kind: phase.get_directory_name(kind) for kind in downloads})
    return {"tasks": tasks, "phases": phase_configs}


def _build_leaderboard() -> dict[str, Any]:
    """Return the leaderboard. Each participant's last submission is entered automatically, whatever its score."""
    columns = [
        {
            "title": metric.name,
            "key": metric.name,
            "index": index,
            "sorting": "desc" if metric.higher_is_better else "asc",
            "precision": 4,
        }
        for index, metric in enumerate(CHALLENGE_METRICS)
    ]
    return {"title": "Results", "key": "main", "submission_rule": "Force_Last", "columns": columns}


def write_starting_kit(directory: Path, phases: Sequence[Phase]) -> None:
    """Write the starting kit, except for the sample submission."""
    write_file(directory / "README.md", f"{_format_overview(phases)}\n{(_KIT_DIRECTORY / 'starting.md').read_text()}")
    shutil.copyfile(_KIT_DIRECTORY / "baseline.py.in", directory / "baseline.py")
    _write_wheel(directory)


def write_competition(
    directory: Path, phases: Sequence[Phase], downloads: Sequence[str], title: str, image: str, alexnet: Path
) -> None:
    """Write all but the `downloads`: the kinds of directory, under Codabench's names, that each phase offers."""
    competition = {
        "version": 2,
        "title": title,
        "description": title,
        "image": "logo.png",
        "terms": "terms.md",
        "docker_image": image,
        "enable_detailed_results": True,
        "registration_auto_approve": False,
        "can_participants_make_submissions_public": False,
        "pages": [{"title": "Overview", "file": "overview.md"}],
        **_build_schedule(phases, downloads),
        "leaderboards": [_build_leaderboard()],
    }
    write_file(directory / "competition.yaml", yaml.safe_dump(competition, sort_keys=False, allow_unicode=True))
    write_file(directory / "overview.md", _format_overview(phases))
    write_file(directory / "terms.md", "By taking part you accept the rules that the organisers publish.\n")
    write_file(directory / "logo.png", _encode_logo())
    for phase in phases:
        _write_reference(phase, directory / phase.get_directory_name("reference"))
    _write_program(directory / _PROGRAM_DIRECTORY, alexnet)
