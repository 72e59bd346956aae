"""Which split of a challenge a path belongs to.

`synth` declares each split's role in a file inside it, so the role survives a move, a rename or a zip. Where
that file is absent, the role follows from the directory's name and the organizer's files beside it.
"""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from rgbwfuse.errors import RgbwError, prefix_errors
from rgbwfuse.storage.config import ConfigModel, read_toml
from rgbwfuse.storage.files import File, PathLike

TRAIN, VALID, TEST = "train", "valid", "test"
HELD_OUT_ROLES = (VALID, TEST)
ORGANIZER_DIRECTORY = "organiser"
ROLE_FILE, SECRET_FILE, SOURCES_FILE = "split-role.toml", "secret.txt", "sources.csv"
_BUNDLE_REFERENCE_ROLES = {"validation_reference": VALID, "test_reference": TEST}
_DATASET_SUFFIXES = (".bin", ".xml", ".toml")


class _RoleRecord(ConfigModel):
    format: Literal[1] = 1
    role: Literal["train", "valid", "test"]


def encode_role(role: str) -> str:
    """Return the content of `ROLE_FILE`."""
    return f'format = 1\nrole = "{role}"\n'


class RoleResolver:
    """Finds the roles of paths on disk, and of the zip members among `files`."""

    def __init__(self, files: Iterable[File] = ()) -> None:
        self._members = {_resolve_path(file.label): file for file in files if file.member}
        self._roles: dict[Path, str | None] = {}

    def find_role(self, path: PathLike) -> str | None:
        """Return the role of the nearest split that is or contains `path`, following symbolic links."""
        resolved = _resolve_path(path)
        for directory in (resolved, *resolved.parents):
            if directory not in self._roles:
                self._roles[directory] = self._read_role(directory) or self._infer_role(directory)
            if self._roles[directory]:
                return self._roles[directory]
        return None

    def is_organizer_directory(self, path: PathLike) -> bool:
        """Return whether `path` has the secret and the source list, or one of them and the default name."""
        directory = _resolve_path(path)
        present = [self._is_file(directory / name) for name in (SECRET_FILE, SOURCES_FILE)]
        return all(present) or (any(present) and directory.name == ORGANIZER_DIRECTORY)

    def _is_file(self, path: Path) -> bool:
        return path in self._members or os.path.isfile(path)

    def _read_role(self, directory: Path) -> str | None:
        path = directory / ROLE_FILE
        if not self._is_file(path):
            return None
        table = read_toml(self._members.get(path, path))
        with prefix_errors(path):
            return _RoleRecord.parse(table).role

    def _infer_role(self, directory: Path) -> str | None:
        parent = directory.parent
        if directory.name in (TRAIN, *HELD_OUT_ROLES):
            is_split = self.is_organizer_directory(parent) or self.is_organizer_directory(parent / ORGANIZER_DIRECTORY)
            return directory.name if is_split else None
        if directory.name in _BUNDLE_REFERENCE_ROLES and self._is_file(parent / "competition.yaml"):
            return _BUNDLE_REFERENCE_ROLES[directory.name]
        return None


def _resolve_path(path: PathLike) -> Path:
    return Path(os.path.realpath(path))


def check_not_held_out(target: Path) -> None:
    """Raise if the existing file `target` is a challenge's secret or source list, or part of a held-out split."""
    resolver = RoleResolver()
    is_organizer_file = target.name in (SECRET_FILE, SOURCES_FILE) and resolver.is_organizer_directory(target.parent)
    is_held_out = target.suffix in _DATASET_SUFFIXES and resolver.find_role(target) in HELD_OUT_ROLES
    if is_organizer_file or is_held_out:
        raise RgbwError(
            f"{target}: is part of a challenge's held-out data, so not even `force` replaces it; choose another `out`"
        )
