"""The run directory: its file names, and saving and restoring a run."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rgbwfuse.errors import prefix_errors
from rgbwfuse.formats.tables import encode_csv
from rgbwfuse.formats.tensors import read_tensors, write_tensors
from rgbwfuse.networks.checkpoint import RUN_MODEL, check_format
from rgbwfuse.storage.atomic_write import write_file
from rgbwfuse.training.step import TrainingState

SETTINGS, STATE, BEST, LAST = "settings.toml", "state.safetensors", RUN_MODEL, "last.safetensors"
LOG, CURVES, SCENES, TENSORBOARD = "log.csv", "curves.png", "scenes.csv", "tensorboard"
NAMES = (SETTINGS, STATE, BEST, LAST, LOG, CURVES, SCENES)
_FORMAT = 1


@dataclass
class Run:
    """The status of a training run.

    Args:
        folder: The run directory.
        step: The number of completed steps.
        seconds: Their total duration.
        best: The validation scores of `model`.
        noisy: The validation scores of the input.
        log: The rows of `log.csv`.
        finished: Whether the run has reached its length.

    Example:
        >>> run = rgbwfuse.train("nafnet", "run", "photos", settings={"steps": 1, "validation.patches": 0})
        >>> run.step, run.model.name
        (1, 'model.safetensors')
    """

    folder: Path
    step: int = 0
    seconds: float = 0.0
    best: dict[str, float] = field(default_factory=dict)
    noisy: dict[str, float] = field(default_factory=dict)
    log: list[dict[str, float]] = field(default_factory=list)
    finished: bool = False

    @property
    def model(self) -> Path:
        """Return the path of the checkpoint with the best validation score."""
        return self.folder / BEST


def save_run(run: Run, state: TrainingState, directory: Path) -> None:
    header: dict[str, Any] = {name: value for name, value in asdict(run).items() if name != "folder"}
    write_tensors(directory / STATE, state.get_state(), {"format": _FORMAT, **header})
    write_file(directory / LOG, encode_csv(run.log))


def restore_run(directory: Path, state: TrainingState) -> Run:
    """Return the run in `directory`, and load its tensors into `state`. A run without a save starts at step 0."""
    if not (directory / STATE).exists():
        return Run(directory)
    tensors, header = read_tensors(directory / STATE)
    with prefix_errors(directory / STATE, TypeError, ValueError, cause="does not fit the run's settings"):
        check_format(header, _FORMAT)
        state.restore_state(tensors)
        return Run(directory, **{name: value for name, value in header.items() if name != "format"})


def list_event_files(directory: Path) -> set[str]:
    return {f"{TENSORBOARD}/{path.name}" for path in directory.glob(f"{TENSORBOARD}/events.out.tfevents.*")}
