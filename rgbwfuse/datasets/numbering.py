"""Order numbered names into sequences, by a frame counter or by a timestamp."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import pairwise

_DATE_TIME = r"(?:19|20)[0-9]{2}-?[01][0-9]-?[0-3][0-9][T_ -]?[0-2][0-9][-_.:]?[0-5][0-9][-_.:]?[0-6][0-9]"
_TIMESTAMP = re.compile(rf"(?:{_DATE_TIME}(?![0-9])|[1-9][0-9]{{8,}})(?:\.[0-9]+)?")
_NUMBER = re.compile(rf"({_TIMESTAMP.pattern}|[0-9]+)")
_FRAME_WORD = re.compile(r"(?<![a-z])frames?[ _.-]?$", re.IGNORECASE)
_FRAME_NUMBER_DIGITS = 6  # the names of nine hours of frames sort in frame order


@dataclass(frozen=True)
class NumberedName:
    """A name and its position in a sequence. `number` is the frame counter, or None if timestamps give the order."""

    sort_key: tuple[Decimal, ...]
    number: int | None
    name: str


@dataclass(frozen=True)
class _Field:
    """One numeric field of names that are equal in all other text. `values` has one element for each name."""

    values: tuple[Decimal, ...]
    is_timestamp: bool
    follows_frame_word: bool

    @property
    def distinct_count(self) -> int:
        return len(set(self.values))

    @property
    def is_unique(self) -> bool:
        return self.distinct_count == len(self.values)

    @property
    def has_unit_step(self) -> bool:
        return any(later - earlier == 1 for earlier, later in pairwise(sorted(set(self.values))))


def format_frame_name(clip: str, number: int) -> str:
    """Return the scene name of frame `number` of `clip`."""
    return f"{clip}_frame{number:0{_FRAME_NUMBER_DIGITS}d}"


def _parse_number(text: str) -> Decimal:
    """Return the value of a number or a date and time, whose last dot may start a fraction of a second."""
    if date_time := re.match(_DATE_TIME, text):
        text = re.sub("[^0-9]", "", date_time[0]) + text[date_time.end() :]
    return Decimal(text)


def _group_by_template(names: Iterable[str]) -> Iterable[tuple[list[str], list[_Field]]]:
    """Yield the names that differ only in their numbers, with their numeric fields."""
    groups = defaultdict(list)
    for name in sorted(names):
        pieces = _NUMBER.split(name)
        groups[tuple(text.casefold() for text in pieces[::2])].append((name, pieces[1::2]))
    for template, group in sorted(groups.items()):
        columns = zip(*(numbers for _, numbers in group), strict=True)
        fields = []
        for preceding_text, column in zip(template, columns, strict=False):
            values, is_timestamp = tuple(map(_parse_number, column)), all(map(_TIMESTAMP.fullmatch, column))
            fields.append(_Field(values, is_timestamp, bool(_FRAME_WORD.search(preceding_text))))
        yield [name for name, _ in group], fields


def _find_counter(fields: Sequence[_Field]) -> int | None:
    """Return the index of the frame counter in `fields`, or None if no field counts frames."""
    numbers = {index: field for index, field in enumerate(fields) if not field.is_timestamp}
    marked = [index for index, field in numbers.items() if field.follows_frame_word]
    changing = [index for index, field in enumerate(fields) if field.distinct_count > 1]
    if changing and any(fields[index].is_timestamp for index in changing[1:]):
        first_field = fields[changing[0]]
        # A leading number with few values and many timestamps for each identifies a camera or a take.
        if first_field.distinct_count**2 <= len(first_field.values):
            numbers.pop(changing[0], None)
    counters = [index for index, field in numbers.items() if field.has_unit_step]
    unique_counters = [index for index in counters if fields[index].is_unique]
    return max(marked or unique_counters or counters, default=None)


def _select_sequence_fields(fields: Sequence[_Field], counter_index: int) -> list[_Field]:
    """Return the fields that identify a sequence. The others, such as a timestamp or an exposure, vary by frame."""
    counter, before, after = fields[counter_index], fields[:counter_index], fields[counter_index + 1 :]
    selected = [field for field in before if not field.is_timestamp and not field.is_unique]
    candidates = [field for field in before if not (field.is_timestamp and field.is_unique)]
    candidates += [field for field in after if not field.is_unique]
    for candidate in sorted(candidates, key=lambda field: field.distinct_count):
        keys = set(zip(counter.values, *(field.values for field in selected), strict=True))
        if len(keys) < len(counter.values):
            selected.append(candidate)
    return selected


def _split_sequences(
    names: Sequence[str], sequence_fields: Sequence[_Field], order_fields: Sequence[_Field], has_counter: bool
) -> list[list[NumberedName]]:
    sequences = defaultdict(list)
    for index, name in enumerate(names):
        sort_key = tuple(field.values[index] for field in order_fields)
        numbered_name = NumberedName(sort_key, int(sort_key[0]) if has_counter else None, name)
        sequences[tuple(field.values[index] for field in sequence_fields)].append(numbered_name)
    return [sorted(sequences[key], key=lambda numbered_name: numbered_name.sort_key) for key in sorted(sequences)]


def find_sequences(names: Iterable[str]) -> list[list[NumberedName]]:
    """Return the sequences among `names`, each in frame order. Names without a number are omitted.

    The frame counter is the number after the word "frame", else the last number that takes steps of 1. Without a
    counter, the order is that of the timestamp, else of the last number that changes.
    """
    sequences = []
    for group, fields in _group_by_template(names):
        if not fields:
            continue
        counter_index = _find_counter(fields)
        if counter_index is not None:
            sequence_fields = _select_sequence_fields(fields, counter_index)
            sequences += _split_sequences(group, sequence_fields, [fields[counter_index]], has_counter=True)
            continue
        changing = [index for index, field in enumerate(fields) if field.distinct_count > 1]
        timestamps = [index for index in changing if fields[index].is_timestamp]
        unique = [index for index in changing if fields[index].is_unique]
        start = min([*timestamps, *unique, *changing[-1:]], default=0)
        sequences += _split_sequences(group, fields[:start], fields[start:], has_counter=False)
    return sequences


def find_consecutive_frames(names: Iterable[str]) -> list[list[str]]:
    """Return each run of two or more `names` that differ only in consecutive numbers after the word "frame"."""
    runs: list[list[str]] = []
    for group, fields in _group_by_template(names):
        marked = [index for index, field in enumerate(fields) if field.follows_frame_word]
        if not marked:
            continue
        counter = fields.pop(marked[-1])
        for sequence in _split_sequences(group, fields, [counter], has_counter=True):
            runs.append([sequence[0].name])
            for previous, current in pairwise(sequence):
                if current.sort_key[0] != previous.sort_key[0] + 1:
                    runs.append([])
                runs[-1].append(current.name)
    return [run for run in runs if len(run) > 1]
