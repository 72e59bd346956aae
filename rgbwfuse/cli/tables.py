"""Format tables to the width of the terminal. Text wraps, and a number is never truncated."""

import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rich import box
from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.table import Table

from rgbwfuse.formats.tables import Rows, escape_unprintable, list_columns
from rgbwfuse.metrics.scores import select_ranking_metric
from rgbwfuse.report.columns import get_direction
from rgbwfuse.scoring.columns import COSTS, DEVICE, RUN_COUNT, get_interval_columns, get_std_column
from rgbwfuse.scoring.table_text import format_cell

_COLUMN_GAP = 2  # characters
_WRAP_WIDTH = 16  # characters; a text column wraps to this width before its table is split


class _Column(NamedTuple):
    """The `cells` of a numeric column never wrap. They may have several lines."""

    heading: str
    cells: list[str]
    is_numeric: bool

    @property
    def content_width(self) -> int:
        return max((cell_len(line) for text in self.cells for line in text.splitlines()), default=0)

    @property
    def full_width(self) -> int:
        return max(self.content_width, cell_len(self.heading))

    @property
    def min_width(self) -> int:
        content_width = self.content_width if self.is_numeric else min(self.content_width, _WRAP_WIDTH)
        return max(content_width, *map(cell_len, self.heading.split()))


def _measure_min_width(columns: Sequence[_Column]) -> int:
    return sum(column.min_width + _COLUMN_GAP for column in columns) - _COLUMN_GAP


def _render_text(renderable: RenderableType, width: int) -> str:
    output = io.StringIO()
    Console(file=output, width=width, markup=False, emoji=False, highlight=False, color_system=None).print(renderable)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def _render_columns(columns: Sequence[_Column], terminal_width: int) -> str:
    """Return one table. Spare width goes to the columns from left to right, so names unwrap before headings."""
    spare_width = max(terminal_width - _measure_min_width(columns), 0)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for column in columns:
        extra_width = min(column.full_width - column.min_width, spare_width)
        spare_width -= extra_width
        justify: Any = "right" if column.is_numeric else "left"
        table.add_column(column.heading, justify=justify, width=column.min_width + extra_width, overflow="fold")
    for cells in zip(*(column.cells for column in columns), strict=True):
        table.add_row(*cells)
    return _render_text(table, max(terminal_width, _measure_min_width(columns)))


def _format_columns(labels: Sequence[_Column], values: Sequence[_Column]) -> str:
    """Return as many tables as `values` need in order to fit the terminal. Each starts with the `labels`."""
    terminal_width = Console().width
    groups: list[list[_Column]] = [[]]
    for column in values:
        if groups[-1] and _measure_min_width([*labels, *groups[-1], column]) > terminal_width:
            groups.append([])
        groups[-1].append(column)
    return "\n\n".join(_render_columns([*labels, *group], terminal_width) for group in groups)


def _format_cell(row: Mapping[str, Any], name: str) -> str:
    std = row.get(get_std_column(name))
    text = format_cell(name, row.get(name))
    return text if std is None else f"{text}\n\N{PLUS-MINUS SIGN}{format_cell(name, std)}"


def _build_columns(rows: Rows, names: Sequence[str]) -> list[_Column]:
    """Return the columns among `names` that have a value in `rows`."""
    return [
        _Column(name, [_format_cell(row, name) for row in rows], is_numeric=not isinstance(values[0], str | bool))
        for name in names
        if (values := [row[name] for row in rows if row.get(name) not in (None, "")])
    ]


def format_table(rows: Rows) -> str:
    """Return `rows` as a table whose first column labels them."""
    columns = _build_columns(rows, list_columns(rows))
    return _format_columns(columns[:1], columns[1:])


def format_leaderboard(leaderboard: Rows) -> str:
    """Return the mean scores, then the costs, then the notes. The scores by gain are only in the ranking's files."""
    rows = [row for row in leaderboard if row["rank"]]
    ranking_metric = select_ranking_metric(rows[0])
    labels = _build_columns(rows, ["rank", "team"])
    scores = _build_columns(rows, [RUN_COUNT, ranking_metric])
    low, high = get_interval_columns(ranking_metric)
    if rows[0][low] is not None and RUN_COUNT not in rows[0]:  # standard deviations take the interval's width
        intervals = [f"{format_cell(low, row[low])} to {format_cell(high, row[high])}" for row in rows]
        scores.append(_Column("95% interval", intervals, is_numeric=True))
    # A space in a score's name introduces a bound, a gain or a standard deviation.
    metrics = [name for name in rows[0] if get_direction(name) and " " not in name and name not in COSTS]
    scores += _build_columns(rows, [name for name in metrics if name != ranking_metric])
    sections = [_format_columns(labels, scores)]
    if costs := _build_columns(rows, [name for name in rows[0] if name in (*COSTS, DEVICE)]):
        sections.append(_format_columns(labels, costs))
    if notes := [escape_unprintable(f"{row['team']}: {row['note']}") for row in leaderboard if row["note"]]:
        sections.append(_render_text("\n".join(notes), Console().width))
    return "\n\n".join(sections)
