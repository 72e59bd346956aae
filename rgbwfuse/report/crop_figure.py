"""Draw a labeled grid of crops for a paper."""

import math
from collections.abc import Mapping, Sequence
from itertools import batched

from matplotlib.figure import Figure

from rgbwfuse.arrays import RgbImage
from rgbwfuse.formats.tables import Rows
from rgbwfuse.report.crops import CropRow
from rgbwfuse.report.fonts import FontFallback
from rgbwfuse.report.regions import Region

_MIN_CELL_SIZE = 256  # pixels; smaller crops are enlarged by an integer factor
_MAX_TEAMS_PER_BLOCK = 8  # further teams continue in a block below, so that the figure fits a page
_CHARACTERS_PER_CELL = 20  # legible when eight cells span a page
_CHARACTER_WIDTH = 0.66  # in font sizes, with a margin for capitals
_LINE_HEIGHT = 1.45  # in font sizes, with a margin for tall scripts
_TITLE_SCALE = 0.8
_CELL_INCHES = 1.0


def _format_title(region: Region) -> str:
    gain = "" if region.gain is None else f", gain {region.gain} dB"
    return f"{region.scene}{gain}, {region.box.width}\N{MULTIPLICATION SIGN}{region.box.height} at {region.box[:2]}"


def _format_psnr(frame_scores: Rows, region: Region) -> str:
    scores = next(row for row in frame_scores if (row["scene"], row["gain"]) == (region.scene, region.gain))
    return f"PSNR {scores['PSNR']:.2f} dB"


class _FigureCanvas:
    """A figure that is filled from top to bottom, in pixel coordinates."""

    def __init__(self, cell_size: int, column_count: int, fonts: FontFallback) -> None:
        self._cell_size = cell_size
        self._column_count = column_count
        self._fonts = fonts
        self._gap = cell_size // 40
        self._font_size = cell_size / _CHARACTERS_PER_CELL / _CHARACTER_WIDTH
        self._cursor_y = self._gap
        self._figure = Figure(dpi=cell_size / _CELL_INCHES)
        self._axes = self._figure.add_axes((0, 0, 1, 1), frameon=False, xticks=[], yticks=[])

    def _get_column_x(self, column: int) -> int:
        return self._gap + column * (self._cell_size + self._gap)

    def _draw_text(self, text: str, x: float, scale: float, alignment: str, color: str) -> None:
        style = self._fonts.get_text_style(scale * self._font_size * 72 / self._figure.dpi)
        self._axes.text(x, self._cursor_y, text, style, ha=alignment, va="bottom", color=color)

    def _measure_height(self, texts: Sequence[str], scale: float) -> int:
        line_count = max(text.count("\n") + 1 for text in texts)
        return round(line_count * scale * self._font_size * _LINE_HEIGHT)

    def add_labels(self, labels: Sequence[str]) -> None:
        texts = [self._fonts.wrap_text(label, _CHARACTERS_PER_CELL) for label in labels]
        self._cursor_y += self._measure_height(texts, 1)
        for column, text in enumerate(texts):
            self._draw_text(text, self._get_column_x(column) + self._cell_size / 2, 1, "center", "black")
        self._cursor_y += self._gap

    def add_title(self, title: str) -> None:
        text = self._fonts.wrap_text(title, _CHARACTERS_PER_CELL * self._column_count)
        self._cursor_y += self._measure_height([text], _TITLE_SCALE)
        self._draw_text(text, self._gap, _TITLE_SCALE, "left", "dimgray")
        self._cursor_y += self._gap

    def add_crops(self, crops: Sequence[RgbImage | None]) -> None:
        height, width, _ = next(crop.shape for crop in crops if crop is not None)
        zoom = self._cell_size // max(height, width)
        for column, crop in enumerate(crops):
            if crop is not None:
                left = self._get_column_x(column) + (self._cell_size - width * zoom) // 2
                extent = (left, left + width * zoom, self._cursor_y + height * zoom, self._cursor_y)
                self._axes.imshow(crop, extent=extent, origin="upper", aspect="auto", interpolation="none")
        self._cursor_y += height * zoom

    def build_figure(self) -> Figure:
        width = self._get_column_x(self._column_count)
        self._axes.set(xlim=(0, width), ylim=(self._cursor_y, 0))
        self._figure.set_size_inches(width / self._figure.dpi, self._cursor_y / self._figure.dpi)
        return self._figure


def draw_crop_figure(
    rows: Sequence[CropRow], labels: Mapping[str, str], frame_scores: Mapping[str, Rows], fonts: FontFallback
) -> Figure:
    """Draw `rows` with a column for each team in `labels`, between the noisy input and the ground truth."""
    max_crop_size = max(max(row.ground_truth.shape[:2]) for row in rows)
    cell_size = max_crop_size * math.ceil(_MIN_CELL_SIZE / max_crop_size)
    input_labels = ["Noisy input"] if any(row.noisy_input is not None for row in rows) else []
    canvas = _FigureCanvas(cell_size, len(input_labels) + min(len(labels), _MAX_TEAMS_PER_BLOCK) + 1, fonts)
    for teams in batched(labels, _MAX_TEAMS_PER_BLOCK, strict=False):
        canvas.add_labels([*input_labels, *(labels[team] for team in teams), "Ground truth"])
        for row in rows:
            input_crops = [row.noisy_input] if input_labels else []
            input_captions = [""] if input_labels else []
            canvas.add_title(_format_title(row.region))
            canvas.add_crops([*input_crops, *(row.predictions[team] for team in teams), row.ground_truth])
            canvas.add_labels([*input_captions, *(_format_psnr(frame_scores[team], row.region) for team in teams)])
    return canvas.build_figure()
