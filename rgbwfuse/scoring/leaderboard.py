"""Rank teams, and test whether the difference between adjacent teams is significant."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.special import stdtrit

from rgbwfuse.arrays import Array
from rgbwfuse.metrics.scores import select_ranking_metric
from rgbwfuse.progress import format_count
from rgbwfuse.scoring.columns import RUN_COUNT, get_interval_columns, get_std_column
from rgbwfuse.scoring.costs import SubmissionCost, build_cost_columns
from rgbwfuse.scoring.results import Result
from rgbwfuse.scoring.runs import add_std_columns, compute_run_means

_CONFIDENCE = 0.95
_MIN_SCENE_COUNT = 3  # two differences may agree by chance, and their normality cannot be assessed


def _compute_scene_means(result: Result, metric: str) -> Array:
    """Return each scene's mean, in name order. A scene's frames are correlated, so scenes are the samples."""
    frames = defaultdict(list)
    for row in result.frames:
        frames[row["scene"]].append(row[metric])
    return np.array([np.mean(frames[scene]) for scene in sorted(frames)])


def _compute_ci_half_width(values: Array) -> float:
    """Return the half-width of Student's t interval for the mean of two or more values."""
    quantile = stdtrit(len(values) - 1, (1 + _CONFIDENCE) / 2)
    return float(quantile * values.std(ddof=1) / np.sqrt(len(values)))


def _is_significant(better: Array, worse: Array) -> bool:
    """Return whether a paired t-test separates the teams. It is two-sided, since the scores determined the order."""
    return len(better) >= _MIN_SCENE_COUNT and (better - worse).mean() > _compute_ci_half_width(better - worse)


def _is_significant_over_runs(better: Sequence[float], worse: Sequence[float]) -> bool:
    """Return whether a two-sided pooled t-test separates the runs' scores. Two single runs have no variance to test."""
    degrees_of_freedom = len(better) + len(worse) - 2
    if degrees_of_freedom == 0:
        return True
    pooled_variance = (len(better) * np.var(better) + len(worse) * np.var(worse)) / degrees_of_freedom
    standard_error = np.sqrt(pooled_variance * (1 / len(better) + 1 / len(worse)))
    quantile = stdtrit(degrees_of_freedom, (1 + _CONFIDENCE) / 2)
    return bool(np.mean(better) - np.mean(worse) > quantile * standard_error)


def _compute_score_columns(result: Result, metric: str) -> dict[str, float]:
    """Return each metric's mean, and the mean of the ranking `metric` at each gain."""
    return result.mean | {f"{metric} {gain} dB": mean[metric] for gain, mean in result.by_gain.items()}


def build_leaderboard(
    runs: Mapping[str, Sequence[Result]],
    broken: Mapping[str, str],
    costs: Mapping[str, SubmissionCost] | None = None,
    repeated_scenes: Mapping[str, Collection[str]] | None = None,
) -> list[dict[str, Any]]:
    """Return a row for each team, best first by the mean M4 (or else PSNR) of its `runs`, then one for each `broken`.

    "M4 low" and "M4 high" bound the 95% interval over scenes, and are None for a single scene. "note" counts a team's
    `repeated_scenes`, and names the next team unless scenes and runs separate the two; or it is the reason in `broken`.
    If any team has several runs, "runs" counts them, and each score has a standard deviation such as "M4 std".
    A cost that any team states becomes a column.
    """
    costs = costs or {}
    results = {team: compute_run_means(team_runs) for team, team_runs in runs.items()}
    has_runs = any(len(team_runs) > 1 for team_runs in runs.values())
    means = {team: result.mean for team, result in results.items()}
    metric = select_ranking_metric(next(iter(means.values())))
    teams = sorted(results, key=lambda team: (-means[team][metric], team))
    scenes = {team: _compute_scene_means(results[team], metric) for team in teams}
    run_scores = {team: [run.mean[metric] for run in runs[team]] for team in teams}
    notes = defaultdict(list)
    for team, scene_names in (repeated_scenes or {}).items():
        notes[team].append(f"equal frames across gains in {format_count(len(scene_names), 'scene')}")
    for team, next_team in pairwise(teams):
        is_separated = _is_significant(scenes[team], scenes[next_team])
        if not (is_separated and _is_significant_over_runs(run_scores[team], run_scores[next_team])):
            notes[team].append(f"not separated from {next_team}")
    rows: list[dict[str, Any]] = []
    for team in teams:
        score, low, high = means[team][metric], None, None
        if len(scenes[team]) > 1:
            half_width = _compute_ci_half_width(scenes[team])
            low, high = score - half_width, score + half_width
        row: dict[str, Any] = {"rank": 1 + sum(mean[metric] > score for mean in means.values()), "team": team}
        scores: Mapping[str, float | None] = _compute_score_columns(results[team], metric)
        if has_runs:
            row[RUN_COUNT] = len(runs[team])
            scores = add_std_columns(scores, [_compute_score_columns(run, metric) for run in runs[team]])
        row |= {column: scores[column] for column in (metric, get_std_column(metric)) if column in scores}
        row |= dict(zip(get_interval_columns(metric), (low, high), strict=True))
        row |= scores
        row |= {column: costs.get(team, {}).get(column) for column in build_cost_columns(costs)}
        rows.append(row | {"note": "; ".join(notes[team])})
    return rows + [{"rank": None, "team": team, "note": reason} for team, reason in broken.items()]
