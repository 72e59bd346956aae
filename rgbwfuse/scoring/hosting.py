"""The scoring program of CodaLab and Codabench. Participants can read all that it writes, so it writes scores only."""

import sys
from html import escape
from pathlib import Path

from rgbwfuse.datasets.dataset import read_dataset
from rgbwfuse.datasets.selection import log_scored_frames
from rgbwfuse.datasets.submission import read_submission
from rgbwfuse.errors import ErrorCollector, RgbwError
from rgbwfuse.metrics.definitions import CHALLENGE_METRICS
from rgbwfuse.runtime.distributed import DistributedContext
from rgbwfuse.scoring.evaluation import Evaluation, read_scorable_submission
from rgbwfuse.scoring.flicker import add_flicker
from rgbwfuse.scoring.results import MEAN_FILE_NAMES, Result
from rgbwfuse.scoring.scorer import Scorer
from rgbwfuse.scoring.table_text import format_cell
from rgbwfuse.storage.atomic_write import write_file

# Codabench shows participants every score that it receives, so a phase with hidden scores computes none: its
# reference directory holds this file, and blank frames instead of the ground truth.
BLIND_FILE = "blind.txt"
_ACCEPTED_MESSAGE = (
    "<p>The submission is complete. The organizers score it after the deadline; until then its scores read 0."
)
_PAGE_NAME = "detailed_results.html"


def _format_table(result: Result) -> str:
    rows = result.table()
    lines = [list(rows[0]), *([format_cell(*item) for item in row.items()] for row in rows)]
    return "<table cellpadding=6>" + "".join(f"<tr><td>{'<td>'.join(map(escape, line))}" for line in lines) + "</table>"


def _check_no_links(submission: Path) -> None:
    """Raise for a symbolic link in `submission`, which could point at the ground truth beside it."""
    links = (path for path in submission.rglob("*") if path.is_symlink())
    ErrorCollector(f"{path}: is a symbolic link; submit the frames themselves" for path in links).raise_if_any()


def _score_submission(submission_directory: Path, reference_directory: Path, program: Path) -> tuple[Result, str]:
    """Return the scores for the platform, and the HTML body of the page that participants see."""
    _check_no_links(submission_directory)
    dataset = read_dataset(reference_directory)
    if (reference_directory / BLIND_FILE).exists():
        errors = ErrorCollector()
        shapes = dataset.check(errors, truth=True)
        errors.raise_if_any()
        read_submission(submission_directory, dataset, shapes)
        return Result([{metric.name: 0.0 for metric in CHALLENGE_METRICS}]), _ACCEPTED_MESSAGE
    scorer = Scorer(lpips_weights=next(program.glob("alexnet*"), None))
    submission, scene_shapes = read_scorable_submission(submission_directory, dataset, scorer)
    log_scored_frames(dataset)
    (run,) = Evaluation(dataset, scene_shapes, [submission], scorer).run(DistributedContext()).runs[submission.team]
    result = Result(add_flicker(run.frames, dataset, submission))
    return result, _format_table(result)


def run_platform(arguments: list[str], program: Path) -> int:
    """Score INPUT/res against INPUT/ref into OUTPUT, with `program`/alexnet* if it exists. Return the exit status."""
    if len(arguments) != 2:
        print("usage: evaluate.py INPUT OUTPUT", file=sys.stderr)
        return 2
    input_directory, output_directory = map(Path, arguments)
    try:
        for name in MEAN_FILE_NAMES:  # an earlier submission's scores must not survive a failure of this one
            (output_directory / name).unlink(missing_ok=True)
        try:
            result, body = _score_submission(input_directory / "res", input_directory / "ref", program)
            result.write_means(output_directory)
            exit_status = 0
        except RgbwError as error:
            print(f"Error: {error}", file=sys.stderr)
            body, exit_status = f"<pre>{escape(str(error))}</pre>", 1
        write_file(output_directory / _PAGE_NAME, f'<!doctype html><meta charset="utf-8"><title>Scores</title>{body}\n')
    except (RgbwError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    return exit_status
