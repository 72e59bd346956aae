"""Combine the runs of one team, such as its training seeds."""

from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

from rgbwfuse.scoring.columns import DEVICE, RUNTIME, get_std_column
from rgbwfuse.scoring.costs import SubmissionCost
from rgbwfuse.scoring.results import Result


def compute_run_means(runs: Sequence[Result]) -> Result:
    """Return each frame's mean scores over `runs`, which have the same frames in the same order."""
    metrics = list(runs[0].mean)
    rows_by_frame = zip(*(run.frames for run in runs), strict=True)
    return Result([rows[0] | {name: fmean(row[name] for row in rows) for name in metrics} for rows in rows_by_frame])


def add_std_columns(means: Mapping[str, Any], run_scores: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    """Return `means` with each followed by its sample standard deviation over `run_scores`, or None for one run."""
    columns = {}
    for name, mean in means.items():
        columns[name] = mean
        columns[get_std_column(name)] = stdev(scores[name] for scores in run_scores) if len(run_scores) > 1 else None
    return columns


def merge_run_costs(costs: Sequence[SubmissionCost]) -> SubmissionCost:
    """Return the costs that all runs state alike, and their mean runtime if all state one for the same device."""
    merged = {name: value for name, value in costs[0].items() if all(cost.get(name) == value for cost in costs)}
    if all(RUNTIME in cost and cost.get(DEVICE) == costs[0].get(DEVICE) for cost in costs):
        merged[RUNTIME] = fmean(float(cost[RUNTIME]) for cost in costs)
    return merged
