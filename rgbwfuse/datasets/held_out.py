"""A challenge's list of sources, and the exclusion of held-out data from a directory that is searched for sources."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from rgbwfuse.errors import RgbwError, prefix_errors
from rgbwfuse.progress import format_count, log
from rgbwfuse.storage.files import MAX_MEMBER_BYTES, File, PathLike
from rgbwfuse.storage.split_roles import HELD_OUT_ROLES, SOURCES_FILE, RoleResolver

type SourceKey = str | tuple[str, ...]


@dataclass(frozen=True)
class SourceRow:
    """A row of `organiser/sources.csv`. `role` and `digest` are empty in lists without those columns."""

    scene: str
    source: str
    role: str
    digest: str

    @property
    def key(self) -> SourceKey:
        """The source's identifier: its digest, else the trailing components of its path."""
        return self.digest or tuple(part for part in Path(self.source).parts if part != "..")


def format_digest(digest: int) -> str:
    """Return `Source.digest` as the `digest` column stores it."""
    return f"{digest:032x}"


def list_source_keys(label: str, digest: int) -> set[SourceKey]:
    """Return every `SourceRow.key` that identifies the source with this path and digest."""
    parts = Path(label).absolute().parts
    return {format_digest(digest), *(parts[start:] for start in range(len(parts)))}


def parse_source_rows(content: bytes, path: PathLike) -> list[SourceRow]:
    """Parse the `content` of a challenge's `sources.csv` at `path`."""
    with prefix_errors(path, ValueError, KeyError, csv.Error, cause="is not a source list from `synth --split`"):
        rows = csv.DictReader(io.StringIO(content.decode("utf-8-sig"), newline=""), restval="")
        return [SourceRow(row["scene"], row["source"], row.get("split", ""), row.get("digest", "")) for row in rows]


def exclude_bundles(files: Sequence[File]) -> list[File]:
    """Return `files` without the members of competition bundles, which repeat a challenge's frames.

    If there are no other files, return the bundles' members without their sample submissions.
    """
    members = [file for file in files if file.written_by == "bundle"]
    bundle_paths = {file.member[0].path for file in members if file.member}
    return [file for file in files if not (file.member and file.member[0].path in bundle_paths)] or members


def exclude_held_out_files(root: PathLike, files: Sequence[File]) -> tuple[list[File], set[SourceKey]]:
    """Return `files`, listed from `root`, without the held-out splits below `root` or previews of their scenes.

    The second value has the keys of the sources that those scenes were made from.
    """
    resolver = RoleResolver(files)
    held_out = [file for file in files if resolver.find_role(file.label) in HELD_OUT_ROLES]
    if not held_out:
        return list(files), set()
    labels = {file.label for file in held_out}
    scenes = {file.stem for file in held_out if file.suffix == ".xml"}
    source_lists = [file for file in files if file.parts[-1] == SOURCES_FILE]
    source_lists = [file for file in source_lists if resolver.is_organizer_directory(Path(file.label).parent)]
    labels.update(file.label for file in source_lists)
    remaining = [file for file in files if file.label not in labels and not _has_scene_name(file, scenes)]
    if not any(file.suffix != ".txt" for file in remaining):
        raise RgbwError(f"{root}: holds only held-out splits of a challenge; to validate on one, give its directory")
    scene_count = format_count(len(scenes), "held-out scene")
    log.info("%s: skipped %s of a challenge's valid and test splits.", root, scene_count)
    rows = (row for file in source_lists for row in parse_source_rows(file.read(MAX_MEMBER_BYTES), file.label))
    return remaining, {row.key for row in rows if row.scene in scenes}


def _has_scene_name(file: File, scenes: set[str]) -> bool:
    """Return whether the stem of `file` is one of `scenes`, with or without suffixes such as `_24db`."""
    return not scenes.isdisjoint(accumulate(file.stem.split("_"), "{}_{}".format))
