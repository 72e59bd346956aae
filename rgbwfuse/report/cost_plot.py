"""Plot the ranking metric against each cost that the submissions state."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullLocator, StrMethodFormatter
from scipy.spatial.distance import cdist

from rgbwfuse.arrays import Array
from rgbwfuse.formats.tables import Rows
from rgbwfuse.metrics.scores import select_ranking_metric
from rgbwfuse.report.columns import format_heading
from rgbwfuse.report.fonts import FontFallback
from rgbwfuse.scoring.columns import COSTS, DEVICE, RUNTIME

_DPI = 150
_FONT_POINTS = 8
_BADGE_POINTS = 11
_BADGE_SPACING = 17 * _DPI / 72  # pixels between centers; a diamond is 1.41 times `_BADGE_POINTS` wide
_LEGEND_CHARACTERS = 32
# Lengths in inches.
_PANEL_WIDTH = 2.7
_MIN_HEIGHT = 2.9
_LEFT_MARGIN = 0.65
_BOTTOM_MARGIN = 0.5
_GAP = 0.2
_LEGEND_WIDTH = 2.4
_LEGEND_LINE_HEIGHT = 1.5 * _FONT_POINTS / 72

_COST_MARGIN = 2.5  # a factor on both sides of the costs, so that a logarithmic axis always has ticks
_COLOR = "#1f5fbf"
_DEVICE_MARKERS = {"CPU": "o", "GPU": "s", None: "D"}
_DEVICE_LEGEND = "\nRuntime was measured on:\n\N{BLACK CIRCLE} CPU  \N{BLACK SQUARE} GPU  \N{BLACK DIAMOND} not stated"


def _compute_badge_positions(points: Array, axes: Axes) -> Array:
    """Return the center of a badge for each of the (N, 2) `points`, in pixels.

    An isolated point is its own badge's center. Any other badge takes the nearest position in `axes` that covers no
    point and no other badge.
    """
    left, bottom, right, top = axes.bbox.padded(-_BADGE_SPACING / 2).extents
    step = _BADGE_SPACING / 4
    candidates = np.mgrid[left:right:step, bottom:top:step].reshape(2, -1).T
    clearance = cdist(candidates, points).min(axis=1)
    is_crowded = (cdist(points, points) < _BADGE_SPACING).sum(axis=1) > 1
    centers = points.copy()
    for index in np.flatnonzero(is_crowded):
        free_candidates = candidates[clearance >= min(_BADGE_SPACING, clearance.max())]
        centers[index] = free_candidates[np.linalg.norm(free_candidates - points[index], axis=1).argmin()]
        clearance = np.minimum(clearance, np.linalg.norm(candidates - centers[index], axis=1))
    return centers


def _draw_badges(axes: Axes, rows: Rows, cost: str, metric: str) -> None:
    """Draw each team as a badge with its rank. A displaced badge has a leader line to its point."""
    points = np.array([(row[cost], row[metric]) for row in rows])
    centers = axes.transData.inverted().transform(_compute_badge_positions(axes.transData.transform(points), axes))
    for row, point, center in zip(rows, points, centers, strict=True):
        marker = _DEVICE_MARKERS[row.get(DEVICE)] if cost == RUNTIME else "o"
        axes.plot(*np.transpose([point, center]), color="0.35", linewidth=0.6, marker=".", markersize=4, markevery=[0])
        x, y = center
        axes.scatter(x, y, s=_BADGE_POINTS**2, marker=marker, color=_COLOR, edgecolor="white", zorder=3)
        axes.text(x, y, row["rank"], color="white", size=_FONT_POINTS - 1, ha="center", va="center_baseline", zorder=4)


def _configure_axes(axes: Axes, rows: Rows, cost: str) -> None:
    low = min(row[cost] for row in rows) / _COST_MARGIN
    high = max(row[cost] for row in rows) * _COST_MARGIN
    axes.set(xscale="log", xlim=(low, high), axisbelow=True)
    axes.xaxis.set_major_locator(LogLocator(subs=(1,) if high / low > 100 else (1, 3)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}") if cost == RUNTIME else EngFormatter(sep=""))
    axes.set_xlabel(format_heading(cost), size=_FONT_POINTS + 1)
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.tick_params(labelsize=_FONT_POINTS)
    axes.grid(color="0.92")
    axes.spines[["top", "right"]].set_visible(False)


def draw_cost_plot(leaderboard: Rows, labels: Mapping[str, str], fonts: FontFallback) -> Figure | None:
    """Return a panel for each cost with a legend of the teams' `labels`, or None if no submission states a cost."""
    costs = [cost for cost in COSTS if any(row.get(cost) for row in leaderboard)]
    if not costs:
        return None
    metric = select_ranking_metric(leaderboard[0])
    rows = [row for row in leaderboard if any(row.get(cost) for cost in costs)]
    legend = "\n".join(fonts.wrap_text(labels[row["team"]], _LEGEND_CHARACTERS) for row in rows)
    if RUNTIME in costs:
        legend += f"\n{_DEVICE_LEGEND}"
    legend_x = _LEFT_MARGIN + len(costs) * (_PANEL_WIDTH + _GAP)
    width = legend_x + _LEGEND_WIDTH
    height = max(_MIN_HEIGHT, len(legend.splitlines()) * _LEGEND_LINE_HEIGHT + 2 * _GAP)
    figure = Figure((width, height), dpi=_DPI)
    layout = {
        "left": _LEFT_MARGIN / width,
        "right": (legend_x - _GAP) / width,
        "bottom": _BOTTOM_MARGIN / height,
        "top": 1 - _GAP / height,
        "wspace": _GAP / _PANEL_WIDTH,
    }
    panels = figure.subplots(1, len(costs), sharey=True, squeeze=False, gridspec_kw=layout)[0]
    scores = [row[metric] for row in rows]
    margin = max(0.15 * np.ptp(scores), 0.05)  # the tables print scores to 0.01
    panels[0].set_ylim(min(scores) - margin, max(scores) + margin)
    panels[0].set_ylabel(format_heading(metric), size=_FONT_POINTS + 1)
    for axes, cost in zip(panels, costs, strict=True):
        panel_rows = [row for row in rows if row.get(cost)]
        _configure_axes(axes, panel_rows, cost)
        _draw_badges(axes, panel_rows, cost, metric)
    figure.text(legend_x / width, layout["top"], legend, va="top", **fonts.get_text_style(_FONT_POINTS))
    return figure
