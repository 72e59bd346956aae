"""The headings and sort directions of the leaderboard's columns."""

from typing import Any

from rgbwfuse.formats.tables import Rows, list_columns
from rgbwfuse.metrics.definitions import find_metric
from rgbwfuse.scoring.columns import COSTS, get_std_column
from rgbwfuse.scoring.table_text import HIGHER, LOWER, get_decimal_count


def get_direction(column: str) -> int | None:
    """Return HIGHER or LOWER, whichever is better in `column`, or None if neither is."""
    if metric := find_metric(column):
        return HIGHER if metric.higher_is_better else LOWER
    return LOWER if column in COSTS else None


def format_heading(column: str) -> str:
    """Return the title of `column` with its unit. PSNR and gain are both in dB, so the title names each."""
    first_word, _, remainder = column.partition(" ")
    title = first_word[0].upper() + first_word[1:]
    if (metric := find_metric(first_word)) and metric.unit:
        title += f" ({metric.unit})"
    return f"{title} at gain {remainder}" if remainder.endswith(" dB") else f"{title} {remainder}".strip()


def describe_columns(rows: Rows) -> list[dict[str, Any]]:
    """Return how the page labels, formats and sorts each column that has a value.

    A standard deviation is not a column of its own: the page shows it under its mean.
    """
    names = list_columns(rows)
    std_names = set(map(get_std_column, names))
    return [
        {
            "name": name,
            "heading": format_heading(name),
            "direction": get_direction(name),
            "decimals": get_decimal_count(name) if isinstance(values[0], float) else 0,
            "stdColumn": get_std_column(name),
        }
        for name in names
        if name not in std_names and (values := [row[name] for row in rows if row.get(name) is not None])
    ]
