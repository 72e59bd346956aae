"""`frames.csv`: the optional manifest that declares each frame's files, clip and gain."""

import csv
import io
import os
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from rgbwfuse.datasets.gains import Gain, parse_gain
from rgbwfuse.datasets.naming import parse_name
from rgbwfuse.datasets.records import FrameRecord
from rgbwfuse.errors import ErrorCollector, RgbwError, prefix_errors
from rgbwfuse.progress import log
from rgbwfuse.storage.files import File
from rgbwfuse.storage.output_manifest import read_output_manifest

MANIFEST_NAME = "frames.csv"
MAX_MANIFEST_BYTES = 32 * 2**20
_COLUMNS = ("path", "white_path", "clip", "gain_db")
_DELIMITERS = ",;\t"
_SCORE_COMMANDS = ("score", "rank", "compare")  # their per-frame results have the same file name
# Three digits after a comma could be a thousands group, so they do not match.
_GAIN_CELL = re.compile(
    r"([+-]?(?:[0-9]+(?:\.[0-9]*|,[0-9]{1,2}|,[0-9]{4,})?|\.[0-9]+)(?:e[+-]?[0-9]+)?)\s*(?:db)?", re.IGNORECASE
)


@dataclass(frozen=True)
class ManifestRow:
    """One row, with None for an empty cell or an absent column. `directory` has the parts of the manifest's parent."""

    path: File
    white_path: File | None
    clip: str | None
    gain: Gain
    directory: tuple[str, ...]


def _normalize_header(cell: str) -> str:
    """Return the column name for a header cell, such as "gain_db" for "Gain (dB)"."""
    words = re.findall(r"[^\W_]+", cell.casefold())
    return next((column for column in _COLUMNS if column.replace("_", "") == "".join(words)), "_".join(words))


def _split_rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the stripped cells of every row that is not blank."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            yield reader.line_num, cells


def _find_header(text: str) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Return the column names and the rows below them. The header is the first row that has a `path` cell."""
    for delimiter in _DELIMITERS:
        rows = _split_rows(text, delimiter)
        for _, cells in rows:
            header = list(map(_normalize_header, cells))
            if "path" in header:
                return header, list(rows)
    raise RgbwError(
        f"has no header row with a `path` column; the columns are {', '.join(_COLUMNS)}, "
        "separated by commas, semicolons or tabs"
    )


def _check_header(header: Sequence[str], manifest: File) -> None:
    """Raise for a repeated or misspelled column, and log the other columns, which are ignored."""
    unknown_columns = [column for column in header if column and column not in _COLUMNS]
    for column in _COLUMNS:
        if header.count(column) > 1:
            raise RgbwError(f"has the column `{column}` {header.count(column)} times")
        if column not in header:
            keyword = column.partition("_")[0]
            similar = [other for other in unknown_columns if keyword in other]
            similar += get_close_matches(column, unknown_columns, cutoff=0.75)
            if similar:
                raise RgbwError(f"has a column `{similar[0]}` but no `{column}`; rename or remove that column")
    if unknown_columns:
        log.info("%s: ignored the columns %s", manifest, ", ".join(unknown_columns))


def _parse_gain_cell(cell: str) -> Gain:
    if not cell:
        return None
    if not (match := _GAIN_CELL.fullmatch(cell)):
        raise RgbwError(f"gain_db {cell!r} is not a gain in dB, such as 24 or 6.5")
    return parse_gain(match[1])


def _parse_clip_cell(cell: str) -> str:
    """Return the clip name in a form that ignores letter case and spacing."""
    if not cell:
        raise RgbwError("clip is empty; fill it in every row or in none")
    if any(unicodedata.category(character) == "Cc" for character in cell):
        raise RgbwError(f"clip {cell!r} contains a control character")
    return unicodedata.normalize("NFC", " ".join(cell.casefold().split()))


def _normalize_path(path: str) -> str:
    return unicodedata.normalize("NFC", os.path.abspath(path))


def _resolve_path(cell: str, manifest: File, file_by_path: Mapping[str, File], must_exist: bool) -> File:
    """Return the file that `cell` names, relative to `manifest`. A manifest in a zip names members of that zip only."""
    relative_path = cell.replace("\\", "/")
    path = os.path.normpath(os.path.join(os.path.dirname(manifest.label), relative_path))
    if listed_file := file_by_path.get(_normalize_path(path)):
        return listed_file
    parts = Path(posixpath.normpath(relative_path)).parts
    if manifest.member is None and os.path.isfile(path):
        return File(path, parts, os.path.getsize(path))
    if must_exist or not parts:
        raise RgbwError(f"{cell!r} is not a file; paths are relative to the directory of {MANIFEST_NAME}")
    return File(path, parts, 0)


def _read_cells(manifest: File) -> list[tuple[int, dict[str, str]]]:
    """Return the line number and the cells by column of every data row."""
    content = manifest.read(MAX_MANIFEST_BYTES)
    with prefix_errors(manifest, UnicodeDecodeError, csv.Error, cause='cannot be read; save it as "CSV UTF-8"'):
        header, rows = _find_header(content.decode("utf-8-sig"))
        _check_header(header, manifest)
        if not rows:
            raise RgbwError("lists no frames")
        column_count = max(index for index, column in enumerate(header, 1) if column)
        for line_number, cells in rows:
            if any(cells[column_count:]):
                raise RgbwError(
                    f"line {line_number}: has more cells than the header; quote a value that contains the separator"
                )
    return [(line_number, dict(zip(header, cells, strict=False))) for line_number, cells in rows]


def _read_manifest(manifest: File, file_by_path: Mapping[str, File], must_exist: bool) -> list[ManifestRow]:
    table = _read_cells(manifest)
    has_clips = any(cells.get("clip") for _, cells in table)
    has_gains = any(cells.get("gain_db") for _, cells in table)
    rows, problems = [], ErrorCollector()
    line_by_path: dict[str, int] = {}
    for line_number, cells in table:
        with problems.collect(), prefix_errors(f"{manifest}: line {line_number}"):
            if not cells.get("path"):
                raise RgbwError("path is empty")
            path = _resolve_path(cells["path"], manifest, file_by_path, must_exist)
            white_cell = cells.get("white_path")
            white_path = _resolve_path(white_cell, manifest, file_by_path, must_exist) if white_cell else None
            for file in filter(None, (path, white_path)):
                if file.label in line_by_path:
                    raise RgbwError(f"{file} is already listed on line {line_by_path[file.label]}")
                line_by_path[file.label] = line_number
            clip = _parse_clip_cell(cells.get("clip", "")) if has_clips else None
            gain = _parse_gain_cell(cells.get("gain_db", ""))
            if has_gains and gain is None and parse_name(path).gain is None:
                raise RgbwError("gain_db is empty, and the file name states no gain")
            rows.append(ManifestRow(path, white_path, clip, gain, manifest.parts[:-1]))
    problems.raise_if_any()
    return rows


def read_manifests(files: Sequence[File], must_exist: bool = True) -> list[ManifestRow]:
    """Return the rows of every `frames.csv` among the listed `files`, in order. Raises all errors of one at once.

    Without `must_exist`, a row may name a missing file: scoring needs the scenes and gains, but not the inputs.
    """
    manifests = [file for file in files if file.parts[-1].casefold() == MANIFEST_NAME]
    manifests = [file for file in manifests if file.written_by not in _SCORE_COMMANDS]
    if not manifests:
        return []
    file_by_path = {_normalize_path(file.label): file for file in files}
    return [row for manifest in manifests for row in _read_manifest(manifest, file_by_path, must_exist)]


def find_manifest_row(file: File) -> ManifestRow | None:
    """Return the row for `file` in the `frames.csv` of its directory, if there is one."""
    directory = Path(file.label).parent
    if file.member or not (directory / MANIFEST_NAME).is_file() or MANIFEST_NAME in read_output_manifest(directory):
        return None
    rows = read_manifests([File.of(directory / MANIFEST_NAME), file], must_exist=False)
    return next((row for row in rows if row.path == file), None)


def encode_manifest(records: Iterable[FrameRecord]) -> str:
    """Return a `frames.csv` that lists `records`, for the root directory of their dataset."""

    def format_path(file: File | None) -> str:
        return "/".join((".", *file.parts)) if file else ""  # the prefix keeps spreadsheets from reading a formula

    stream = io.StringIO()
    writer = csv.writer(stream)
    writer.writerow(("path", "white_path", "gain_db"))
    writer.writerows((format_path(record.path), format_path(record.white_path), record.gain) for record in records)
    return stream.getvalue()
