"""The output manifest: a hidden list of the files that rgbwfuse wrote in a directory."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

OUTPUT_MANIFEST_NAME = ".rgbwfuse.json"
ZIP_COMMENT = "written by rgbwfuse "  # followed by the command
_FORMAT = 1
_CHUNK_BYTES = 2**20


class OutputRecord(NamedTuple):
    """The command that wrote a file, and the file's CRC-32, or None for a file that is rewritten in place."""

    command: str
    checksum: int | None

    def is_unchanged(self, path: Path) -> bool:
        return path.is_file() and not path.is_symlink() and self.checksum in (None, compute_checksum(path))


def compute_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def read_output_manifest(directory: Path) -> dict[str, OutputRecord]:
    """Return the records by relative path, without paths outside `directory`. A damaged manifest counts as empty."""
    try:
        stored = json.loads((directory / OUTPUT_MANIFEST_NAME).read_bytes())
        files = stored["files"] if stored["format"] == _FORMAT else {}
        records = {name: OutputRecord(*record) for name, record in files.items()}
    except OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError:
        return {}
    return {name: record for name, record in records.items() if _is_contained(name)}


def _is_contained(name: str) -> bool:
    return not (Path(name).anchor or ".." in PurePosixPath(name.replace("\\", "/")).parts)


def encode_output_manifest(records: Mapping[str, OutputRecord]) -> str:
    return json.dumps({"format": _FORMAT, "files": dict(sorted(records.items()))})
