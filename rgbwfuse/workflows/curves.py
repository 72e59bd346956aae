"""Plot the curves of several training runs."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path

from rgbwfuse.errors import RgbwError, prefix_errors
from rgbwfuse.storage.atomic_write import open_output_file
from rgbwfuse.storage.config import MAX_TEXT_BYTES
from rgbwfuse.storage.files import File, PathLike, as_paths
from rgbwfuse.storage.inputs import track_inputs
from rgbwfuse.training.curves import Log, plot_runs
from rgbwfuse.training.run import LOG

_FORMATS = ("png", "pdf", "svg")


def _read_log(run: PathLike) -> Log:
    """Return the rows of the log in the directory `run`, without their empty cells."""
    file = File.of(Path(run, LOG))
    content = file.read(MAX_TEXT_BYTES)
    with prefix_errors(file, ValueError, TypeError, csv.Error, cause="is not a training log"):
        rows = csv.DictReader(content.decode().splitlines())
        log = [{name: float(value) for name, value in row.items() if value} for row in rows]
        if not any("loss" in row for row in log) or not all(row.keys() >= {"step", "seconds"} for row in log):
            raise RgbwError("is not a training log; it needs rows of step, seconds and loss")
    return log


@track_inputs()
def curves(
    runs: PathLike | Sequence[PathLike] | Mapping[str, PathLike],
    out: PathLike,
    *,
    against: str = "step",
    force: bool = False,
) -> None:
    """Plot the training loss of several runs, and the validation PSNR and M4 of those that have them.

    Args:
        runs: Run directories, whose paths label the curves; or a mapping from labels to run directories.
        out: A `.png`, `.pdf` or `.svg`.
        against: The x axis: "step", or "seconds" of training.
        force: Replace `out`.

    Example:
        >>> _ = rgbwfuse.train("nafnet", "short-run", "photos", settings={"steps": 2, "validation.patches": 0})
        >>> curves({"NAFNet": "short-run"}, "curves.pdf")
    """
    format = Path(out).suffix.lower().removeprefix(".")
    if format not in _FORMATS:
        raise RgbwError(f"{out}: `out` must end in .png, .pdf or .svg")
    if against not in ("step", "seconds"):
        raise RgbwError(f"`against` must be step or seconds, not {against!r}")
    run_by_label = runs if isinstance(runs, Mapping) else {str(Path(run)): run for run in as_paths(runs)}
    if not run_by_label:
        raise RgbwError("`runs` must have at least one run directory")
    logs = {name: _read_log(run) for name, run in run_by_label.items()}
    with open_output_file(out, force) as staging_path:
        staging_path.write_bytes(plot_runs(logs, against, format))
