"""Draw user-provided text literally in matplotlib figures, with fallback to the system fonts that cover it."""

import io
import textwrap
from collections.abc import Iterable
from typing import Any

from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.patheffects import Normal
from matplotlib.text import Text
from rich.cells import cell_len

from rgbwfuse.formats.tables import escape_unprintable
from rgbwfuse.progress import log

NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"
_BASE_FAMILY = "DejaVu Sans"  # bundled with matplotlib
_PLACEHOLDER = "\N{REPLACEMENT CHARACTER}"


def _list_font_families() -> list[str]:
    """Return the base family, then the system's upright families except "Last Resort", which draws only boxes."""
    fonts = [font for font in fontManager.ttflist if font.style == "normal" and not font.name.startswith("Last Resort")]
    # Prefer regular weight, then sans-serif, then the Simplified Chinese variant of a CJK family.
    fonts.sort(key=lambda font: (font.weight != 400, "Sans" not in font.name, not font.name.endswith(" SC"), font.name))
    return list(dict.fromkeys([_BASE_FAMILY, *(font.name for font in fonts)]))


class FontFallback:
    """The font families that together cover `texts`, which must include every name that a figure shows."""

    def __init__(self, texts: Iterable[str]) -> None:
        missing_code_points = {ord(character) for text in texts for character in escape_unprintable(text)}
        self._families = [_BASE_FAMILY]
        for family in _list_font_families():
            font = get_font(findfont(FontProperties(family=[family], style="normal", weight=400)))
            covered_code_points = set(filter(font.get_char_index, missing_code_points))
            if covered_code_points and family != _BASE_FAMILY:
                self._families.append(family)
            missing_code_points -= covered_code_points
            if not missing_code_points:
                break
        if missing_code_points:
            characters = "".join(map(chr, sorted(missing_code_points)))
            log.info("No installed font has a glyph for %s, so the figures show a placeholder.", characters)
        self._replacements = dict.fromkeys(missing_code_points, _PLACEHOLDER)

    def wrap_text(self, text: str, column_count: int) -> str:
        """Return `text` wrapped to lines of about the width of `column_count` Latin characters."""
        text = NO_BREAK_SPACE.join(map(escape_unprintable, text.split(NO_BREAK_SPACE))).translate(self._replacements)
        return textwrap.fill(text, max(column_count * len(text) // max(cell_len(text), 1), 1))

    def get_text_style(self, point_size: float) -> dict[str, Any]:
        """Return the keyword arguments for matplotlib's text functions."""
        return {"family": self._families, "size": point_size, "parse_math": False, "usetex": False}


def encode_figure(figure: Figure, stem: str) -> dict[str, bytes]:
    """Return `figure` as PNG and PDF by file name. PDF text is outlines, because publishers reject Type 3 fonts."""
    png, pdf = io.BytesIO(), io.BytesIO()
    figure.set_layout_engine("none")  # positions are explicit, so the caller's rcParams must not change them
    save_options: dict[str, Any] = {"dpi": figure.dpi, "facecolor": "white"}
    figure.savefig(png, format="png", pil_kwargs={"compress_level": 1}, **save_options)
    for text in figure.findobj(Text):
        text.set_path_effects([Normal()])
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None}, **save_options)
    return {f"{stem}.png": png.getvalue(), f"{stem}.pdf": pdf.getvalue()}
