"""Diagnostic plots of a calibration."""

import io
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from rgbwfuse.arrays import ceil_div
from rgbwfuse.calibration.photon_transfer import PhotonTransferFit
from rgbwfuse.calibration.sweep import Calibration
from rgbwfuse.estimation.variance_fit import QUANTIZATION_VARIANCE
from rgbwfuse.progress import format_count

Panel = Callable[[Any], None]
_COLUMNS = 3
_PANEL_INCHES = (5.0, 3.6)
_SIGNAL = "signal s above black (DN)"


def plot_variance(calibration: Calibration) -> bytes:
    """Return a PNG of the photon transfer curve at each gain."""
    return _draw_panels([partial(_plot_transfer, gain, fit) for gain, fit in calibration.transfers.items()])


def plot_page(calibration: Calibration) -> bytes:
    """Return a PNG with a row of plots for each gain, and a map of the defective pixels."""
    panels: list[Panel] = []
    for gain, fit in calibration.transfers.items():
        panels += [partial(_plot_transfer, gain, fit), partial(_plot_residuals, gain, fit)]
        if len(fit.row_offsets):
            panels.append(partial(_plot_row_offsets, gain, fit))
    columns = len(panels) // len(calibration.transfers)
    if calibration.defect_search_shape:
        panels.append(partial(_plot_defects, calibration))
    return _draw_panels(panels, 2 if len(calibration.transfers) == 1 else columns, str(calibration.sensor))


def _draw_panels(panels: Sequence[Panel], columns: int = _COLUMNS, title: str = "") -> bytes:
    from matplotlib.figure import Figure

    columns, rows = min(columns, len(panels)), ceil_div(len(panels), columns)
    figure = Figure((_PANEL_INCHES[0] * columns, _PANEL_INCHES[1] * rows), layout="constrained")
    figure.suptitle(title)
    for index, panel in enumerate(panels, 1):
        panel(figure.add_subplot(rows, columns, index))
    stream = io.BytesIO()
    figure.savefig(stream, format="png")
    return stream.getvalue()


def _plot_transfer(gain: float, fit: PhotonTransferFit, axes: Any) -> None:
    axes.plot(fit.signal[fit.used], fit.variance[fit.used], ".", label="measured")
    if not fit.used.all():
        axes.plot(fit.signal[~fit.used], fit.variance[~fit.used], "x", color="gray", label="excluded: near clipping")
    ends = np.array([0, fit.signal.max()])
    axes.plot(ends, fit.model.variance(ends), linewidth=1, label=f"{fit.model.shot:.4g} s + {fit.model.read:.4g}")
    axes.set(title=f"Photon transfer at {gain:g} dB", xlabel=_SIGNAL, ylabel="variance (DN squared)")
    axes.legend(loc="upper left")


def _plot_residuals(gain: float, fit: PhotonTransferFit, axes: Any) -> None:
    signal, variance = fit.signal[fit.used], fit.variance[fit.used]
    axes.axhline(0, color="C1", linewidth=1)
    axes.plot(signal, 100 * (variance / (fit.model.variance(signal) + QUANTIZATION_VARIANCE) - 1), ".")
    axes.set(title=f"Residuals at {gain:g} dB", xlabel=_SIGNAL, ylabel="variance above the line (%)")


def _plot_row_offsets(gain: float, fit: PhotonTransferFit, axes: Any) -> None:
    row_std = fit.model.row_std
    axes.plot(np.linspace(0, 100, len(fit.row_offsets)), fit.row_offsets, linewidth=0.7)
    axes.axhspan(-row_std, row_std, color="C1", alpha=0.25, label=f"row noise: standard deviation {row_std:.3g}")
    axes.set(title=f"Row offsets at {gain:g} dB", xlabel="vertical position (%)", ylabel="in the darkest pair (DN)")
    axes.legend(loc="upper left")


def _plot_defects(calibration: Calibration, axes: Any) -> None:
    height, width = calibration.defect_search_shape or (0, 0)
    for plane, pixels in calibration.sensor.stuck:
        axes.plot(*np.transpose(pixels), ".", markersize=4, label=plane)
    title = format_count(sum(len(pixels) for _, pixels in calibration.sensor.stuck), "defective pixel")
    axes.set(title=title, xlabel="x", ylabel="y", xlim=(0, width), ylim=(height, 0), aspect="equal")
    if len(calibration.sensor.stuck) > 1:
        axes.legend(loc="upper left")
