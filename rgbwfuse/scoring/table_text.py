"""Score tables as display text, Markdown and LaTeX, with user-supplied text escaped."""

import html
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rgbwfuse.formats.tables import Rows, escape_unprintable, list_columns
from rgbwfuse.metrics.definitions import find_metric

HIGHER, LOWER = 1, -1  # whether higher or lower values of a column are better
_ARROWS = {HIGHER: r" $\uparrow$", LOWER: r" $\downarrow$"}
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}"}
_LATEX |= {character: "\\" + character for character in "&%$#_{}"}


class MeanWithStd(NamedTuple):
    """A LaTeX cell that shows a mean and its standard deviation."""

    mean: float
    std: float


def get_decimal_count(column: str) -> int:
    """Return the number of decimal places for the floats in `column`."""
    if metric := find_metric(column):
        return metric.decimals
    return 3 if column.endswith("runtime (s)") else 4


def format_cell(column: str, value: Any) -> str:
    """Return `value` as display text, with floats rounded as `column` requires."""
    if isinstance(value, float):
        return f"{value:.{2 if abs(value) >= 100 else get_decimal_count(column)}f}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "" if value is None else escape_unprintable(str(value))


def encode_markdown(rows: Rows) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*_\[\]|~$])", r"\\\1", html.escape(text, quote=False))

    columns = list_columns(rows)
    lines = [columns, *([format_cell(column, row.get(column)) for column in columns] for row in rows)]
    header, *body = (f"| {' | '.join(map(escape, line))} |\n" for line in lines)
    return "".join([header, "|---" * len(columns) + "|\n", *body])


def _escape_latex(text: str) -> str:
    return text.translate(str.maketrans(_LATEX))


def _format_latex_column(rows: Rows, column: str, direction: int | None) -> list[str]:
    """Return the cells of `column`. If it has several values, all that print as the best in `direction` are bold."""
    values = [row.get(column) for row in rows]
    means = [value.mean if isinstance(value, MeanWithStd) else value for value in values]
    present_means = [mean for mean in means if mean is not None]
    best_text = None
    if direction is not None and len(present_means) > 1:
        best_text = format_cell(column, max(present_means, key=lambda mean: direction * mean))
    texts = []
    for value, mean in zip(values, means, strict=True):
        text = "--" if mean is None else _escape_latex(format_cell(column, mean))
        if text == best_text:
            text = rf"\textbf{{{text}}}"
        if isinstance(value, MeanWithStd):
            text += rf" {{\scriptsize$\pm${format_cell(column, value.std)}}}"
        texts.append(text)
    return texts


def encode_latex(blocks: Sequence[Rows], directions: Mapping[str, int]) -> str:
    """Return a `tabular` that needs no package, with a rule after each of the `blocks` of rows.

    A column in `directions` has an arrow in its heading, and the best value of each block in bold.
    """
    rows = [row for block in blocks for row in block]
    columns = list_columns(rows)
    layout = "".join("l" if any(isinstance(row.get(column), str) for row in rows) else "r" for column in columns)
    headings = [_escape_latex(column) + _ARROWS.get(directions.get(column, 0), "") for column in columns]
    lines = [rf"\begin{{tabular}}{{{layout}}}", r"\hline", " & ".join(headings) + r" \\", r"\hline"]
    for block in blocks:
        cells = [_format_latex_column(block, column, directions.get(column)) for column in columns]
        lines += [" & ".join(line) + r" \\" for line in zip(*cells, strict=True)]
        lines.append(r"\hline")
    return "\n".join([*lines, "\\end{tabular}\n"])
