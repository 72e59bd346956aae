"""Training curves."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

Log = Sequence[Mapping[str, float]]
_CURVES = {"loss": "training loss", "PSNR": "validation PSNR (dB)", "M4": "validation M4"}


def _draw_curves(logs: Mapping[str, Log], x_column: str) -> Any:
    """Return a figure with a panel for each of `_CURVES` that any of `logs` has."""
    from matplotlib.figure import Figure

    names = [name for name in _CURVES if any(name in row for log in logs.values() for row in log)]
    figure = Figure((5.5 * len(names), 4), layout="constrained")
    for index, name in enumerate(names, 1):
        panel = figure.add_subplot(1, len(names), index)
        for log in logs.values():  # a run without this column still advances the color cycle
            rows = [row for row in log if name in row]
            panel.plot([row[x_column] for row in rows], [row[name] for row in rows], "-" if name == "loss" else "o-")
        panel.set(xlabel=x_column, ylabel=_CURVES[name])
    return figure


def _encode_figure(figure: Any, file_format: str) -> bytes:
    stream = io.BytesIO()
    figure.savefig(stream, format=file_format)
    return stream.getvalue()


def plot_training(log: Log) -> bytes:
    """Return the curves of one run as a PNG."""
    return _encode_figure(_draw_curves({"": log}, "step"), "png")


def plot_runs(logs: Mapping[str, Log], x_column: str, file_format: str) -> bytes:
    """Return the curves of several runs, by name, over `x_column`, which is "step" or "seconds"."""
    figure = _draw_curves(logs, x_column)
    panel = figure.axes[0]
    for text, name in zip(panel.legend(panel.lines, ["run"] * len(logs)).get_texts(), logs, strict=True):
        text.set(text=name, parse_math=False)  # in a label, underscores and dollar signs would be markup
    return _encode_figure(figure, file_format)
