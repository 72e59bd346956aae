"""Parse the self-reported costs in a submission's `readme.txt`."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from rgbwfuse.errors import RgbwError, prefix_errors
from rgbwfuse.formats.tables import escape_unprintable
from rgbwfuse.progress import log
from rgbwfuse.scoring.columns import DEVICE, MULTIPLY_ADDS, PARAMETERS, RUNTIME
from rgbwfuse.storage.config import MAX_TEXT_BYTES
from rgbwfuse.storage.files import File

type CostValue = float | int | str
type SubmissionCost = Mapping[str, CostValue]  # by the leaderboard's column

_SECONDS_PER_UNIT = dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0)
_SECONDS_PER_UNIT |= dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), 1e-3)
_SECONDS_PER_UNIT |= dict.fromkeys(("min", "mins", "minute", "minutes"), 60.0)
_MAX_LINE_LENGTH = 200  # characters; a longer line is prose
_DURATION_PATTERN = re.compile(r"([0-9]{0,9}\.?[0-9]{1,20}(?:e[-+]?[0-9]{1,2})?) ?([a-z]*)")


def _parse_runtime(line: re.Match[str]) -> float | None:
    """Return the runtime in seconds. A unit after the value takes precedence over the label's."""
    duration = _DURATION_PATTERN.fullmatch(line["value"])
    if not duration:
        return None
    return float(duration[1]) * _SECONDS_PER_UNIT.get(duration[2] or line["unit"] or "", 0) or None


def _parse_device(line: re.Match[str]) -> str | None:
    if line["cpu"] == line["gpu"]:
        return None
    return {line["cpu"]: "CPU", line["gpu"]: "GPU", "cpu": "CPU", "gpu": "GPU"}.get(line["value"])


def _parse_count(line: re.Match[str]) -> int | None:
    return int(line["value"]) if re.fullmatch("[0-9]{1,15}", line["value"]) else None


_LINE_PARSERS: dict[str, tuple[str, Callable[[re.Match[str]], CostValue | None]]] = {
    RUNTIME: (r"run ?time ?per ?image ?(?:[\[(] ?(?P<unit>\w+) ?[\])])?", _parse_runtime),
    DEVICE: (r"cpu ?[\[(] ?(?P<cpu>[01]) ?[\])] ?/ ?gpu ?[\[(] ?(?P<gpu>[01]) ?[\])]", _parse_device),
    PARAMETERS: (r"parameters(?= ?[:=])", _parse_count),
    MULTIPLY_ADDS: (r"multiply[- ]?adds ?per ?pixel", _parse_count),
}


def _read_lines(readme: File) -> list[str]:
    """Return the lines of `readme`, in lower case and with single spaces."""
    content = readme.read(MAX_TEXT_BYTES)
    with prefix_errors(readme, UnicodeDecodeError, cause="is not UTF-8 text"):
        text = unicodedata.normalize("NFKC", content.decode("utf-8-sig")).casefold()
    lines = (" ".join(line.split()) for line in text.splitlines())
    return [line for line in lines if len(line) <= _MAX_LINE_LENGTH]


def read_cost(readmes: Sequence[File]) -> SubmissionCost:
    """Return the costs that `readmes` state, by column. A malformed or conflicting value is logged and omitted.

    An invalid readme does not invalidate its submission, since its frames can be scored without it.
    """
    sources_by_column: dict[str, dict[CostValue | None, str]] = defaultdict(dict)
    for readme in readmes:
        try:
            lines = _read_lines(readme)
        except RgbwError as error:
            log.info("%s; its costs are left out.", error)
            continue
        for line in lines:
            for column, (label, parse) in _LINE_PARSERS.items():
                if (match := re.fullmatch(f"{label}[ :=]*(?P<value>.*)", line)) and match["value"]:
                    sources_by_column[column][parse(match)] = f'{readme}: "{escape_unprintable(line)}"'
    cost = {}
    for column, sources in sources_by_column.items():
        value, *other_values = sources
        if value is None or other_values:
            quoted_lines = " and ".join(list(sources.values())[:2])
            log.info("%s: expected one value, such as 0.25 s or 976232, without commas; it is left out.", quoted_lines)
        else:
            cost[column] = value
    return cost


def build_cost_columns(costs: Mapping[str, SubmissionCost]) -> list[str]:
    """Return the columns for which any team states a cost."""
    return [column for column in _LINE_PARSERS if any(column in cost for cost in costs.values())]
