"""Write a ranking's tables as CSV, Markdown, LaTeX and JSON."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rgbwfuse.formats.tables import Rows, encode_csv
from rgbwfuse.report.columns import format_heading, get_direction
from rgbwfuse.scoring.columns import DEVICE, MULTIPLY_ADDS, PARAMETERS, RUN_COUNT, RUNTIME, get_std_column
from rgbwfuse.scoring.results import Result
from rgbwfuse.scoring.runs import add_std_columns, compute_run_means
from rgbwfuse.scoring.table_text import MeanWithStd, encode_latex, encode_markdown
from rgbwfuse.storage.atomic_write import write_file

TABLE_FILE_NAMES = ("leaderboard.csv", "leaderboard.md", "leaderboard.tex", "leaderboard.json", "frames.csv")
GAIN_TABLE_NAME = "leaderboard-gains.tex"
_SHORT_HEADINGS = {MULTIPLY_ADDS: "MACs/pixel"}  # so that the table fits a page

type _Runs = Mapping[str, Sequence[Result]]
type _GainScores = dict[float, dict[str, Any]]


def _encode_paper_table(blocks: Sequence[Rows], columns: Sequence[str]) -> str:
    """Return a LaTeX table of those `columns` that the rows have, each with its standard deviation if there is one."""

    def get_value(row: Mapping[str, Any], column: str) -> Any:
        std = row.get(get_std_column(column))
        return row.get(column) if std is None else MeanWithStd(row[column], std)

    headings = {name: _SHORT_HEADINGS.get(name, format_heading(name)) for name in columns if name in blocks[0][0]}
    directions = {heading: direction for name, heading in headings.items() if (direction := get_direction(name))}
    cells = [[{heading: get_value(row, name) for name, heading in headings.items()} for row in rows] for rows in blocks]
    return encode_latex(cells, directions)


def _compute_gain_scores(runs: Sequence[Result], with_std: bool) -> _GainScores:
    means = compute_run_means(runs).by_gain
    if not with_std:
        return means
    run_means = [run.by_gain for run in runs]
    return {gain: add_std_columns(means[gain], [by_gain[gain] for by_gain in run_means]) for gain in means}


def _list_frame_rows(runs: _Runs, with_run_number: bool) -> list[dict[str, Any]]:
    rows = []
    for team, team_runs in runs.items():
        for run_number, run in enumerate(team_runs, 1):
            labels = {"team": team, "run": run_number} if with_run_number else {"team": team}
            rows += [{**labels, **frame} for frame in run.frames]
    return rows


def write_tables(output_directory: Path, board: Rows, runs: _Runs) -> None:
    """Write `TABLE_FILE_NAMES`, and `GAIN_TABLE_NAME` if the frames have gains. `runs` has the scored teams."""
    best_team = board[0]["team"]
    metrics = list(runs[best_team][0].mean)
    has_runs = RUN_COUNT in board[0]
    gain_scores = {team: _compute_gain_scores(team_runs, has_runs) for team, team_runs in runs.items()}
    json_rows = [{**row, "by_gain": gain_scores[row["team"]]} if row["rank"] else row for row in board]
    # The intervals and notes would not fit a page.
    paper_columns = ("rank", "team", RUN_COUNT, *metrics, PARAMETERS, MULTIPLY_ADDS, RUNTIME, DEVICE)
    contents = (
        encode_csv(board),
        encode_markdown(board),
        _encode_paper_table([board], paper_columns),
        json.dumps(json_rows, indent=1),
        encode_csv(_list_frame_rows(runs, has_runs)),
    )
    for name, content in zip(TABLE_FILE_NAMES, contents, strict=True):
        write_file(output_directory / name, content)
    gain_blocks = [
        [{"gain": f"{gain} dB", "team": team, **scores[gain]} for team, scores in gain_scores.items()]
        for gain in gain_scores[best_team]
    ]
    if gain_blocks:
        write_file(output_directory / GAIN_TABLE_NAME, _encode_paper_table(gain_blocks, ("gain", "team", *metrics)))
