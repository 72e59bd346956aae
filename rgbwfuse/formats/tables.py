"""Tables as CSV, with user-supplied text escaped."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import Any

Rows = Sequence[Mapping[str, Any]]


def list_columns(rows: Rows) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def escape_unprintable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def encode_csv(rows: Rows) -> str:
    """Return `rows` as CSV. Text that a spreadsheet would evaluate as a formula gets a leading apostrophe."""

    def escape_formula(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value

    stream = io.StringIO()
    writer = csv.DictWriter(stream, list_columns(rows))
    writer.writeheader()
    writer.writerows({name: escape_formula(value) for name, value in row.items()} for row in rows)
    return stream.getvalue()
