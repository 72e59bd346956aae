"""An output directory, which may also contain files that rgbwfuse did not write.

A command replaces only unchanged files that the output manifest lists, and only once the new files are complete.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from rgbwfuse.errors import RgbwError
from rgbwfuse.storage.atomic_write import (
    acquire_write_lock,
    check_not_input,
    check_overwrite_allowed,
    clear_staging_paths,
    create_staging_path,
    get_lock_path,
    write_file,
)
from rgbwfuse.storage.files import PathLike
from rgbwfuse.storage.output_manifest import (
    OUTPUT_MANIFEST_NAME,
    OutputRecord,
    compute_checksum,
    encode_output_manifest,
    read_output_manifest,
)

_LOCK_NAME = ".rgbwfuse-lock"


@dataclass
class OutputDirectory:
    """A locked output directory: write files to `staging_directory`, then call `commit`.

    `commit` deletes all earlier outputs of `command`, so that two runs never mix, unless `additive` is set.
    """

    path: Path
    staging_directory: Path
    command: str
    force: bool
    additive: bool

    def check(self, names: Iterable[str]) -> set[str]:
        """Return the files that writing `names` would replace or delete. Raise if one of them is protected."""
        records = read_output_manifest(self.path)
        previous_outputs = () if self.additive else (name for name in records if records[name].command == self.command)
        files_to_replace = {name for name in previous_outputs if records[name].is_unchanged(self.path / name)}
        for name in names:
            target = self.path / name
            blocking_file = next((parent for parent in target.parents if parent.is_file()), None)
            if name in files_to_replace or not (blocking_file or os.path.lexists(target)):
                continue
            check_not_input(target)
            if blocking_file or name not in records or not records[name].is_unchanged(target):
                cause = "has changed since rgbwfuse wrote it" if name in records else "was not written by rgbwfuse"
                raise RgbwError(
                    f"{blocking_file or target}: already exists and {cause}, so not even `force` replaces it; "
                    "move it or choose another `out`"
                )
            files_to_replace.add(name)
        for name in sorted(files_to_replace):
            check_not_input(self.path / name)
        for name in sorted(files_to_replace):
            check_overwrite_allowed(self.path / name, self.force)
        return files_to_replace

    def register_files(self, names: Iterable[str]) -> None:
        """Add `names`, which the command wrote directly in `path`, to the manifest."""
        records = read_output_manifest(self.path) | dict.fromkeys(names, OutputRecord(self.command, None))
        write_file(self.path / OUTPUT_MANIFEST_NAME, encode_output_manifest(records))

    def commit(self, mutable_names: Iterable[str] = ()) -> None:
        """Move the staged files to `path`. The files `mutable_names` are rewritten in place, so get no checksum."""
        staging = self.staging_directory
        staged_names = [path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file()]
        new_records = {name: OutputRecord(self.command, compute_checksum(staging / name)) for name in staged_names}
        new_records |= dict.fromkeys(mutable_names, OutputRecord(self.command, None))
        files_to_replace = self.check(new_records)
        records = read_output_manifest(self.path)
        retained = {name: records[name] for name in records.keys() - files_to_replace if (self.path / name).exists()}
        write_file(staging / OUTPUT_MANIFEST_NAME, encode_output_manifest(retained | new_records))
        if not self.path.exists():
            staging.rename(self.path)
            return
        for name in files_to_replace:
            (self.path / name).unlink()
        for name in (OUTPUT_MANIFEST_NAME, *staged_names):
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).replace(self.path / name)
        for name in files_to_replace.difference(staged_names):
            for directory in Path(name).parents[:-1]:
                _remove_if_empty(self.path / directory)


@contextmanager
def lock_output_directory(
    path: PathLike, command: str, force: bool, *, additive: bool = False, create: bool = False
) -> Iterator[OutputDirectory]:
    """Yield `path` under an exclusive lock. Without `create`, a new directory appears only on `commit`."""
    path = Path(path)
    if os.path.lexists(path) and not path.is_dir():
        raise RgbwError(f"{path}: is a file, but the output is a directory")
    with ExitStack() as stack:
        if not path.exists():
            stack.enter_context(acquire_write_lock(get_lock_path(path), path))
            if create:
                stack.callback(_remove_if_empty, path)
        if create or path.exists():
            stack.enter_context(acquire_write_lock(path / _LOCK_NAME, path))
            clear_staging_paths(path, command)
        parent = path if path.exists() else path.parent
        staging_directory = stack.enter_context(create_staging_path(parent, path, command))
        staging_directory.mkdir()
        yield OutputDirectory(path, staging_directory, command, force, additive)


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()


@contextmanager
def open_output_directory(
    path: PathLike, command: str, force: bool, names: Iterable[str], *, additive: bool = False
) -> Iterator[Path]:
    """Check `names`, then yield a staging directory whose files move to `path` when the block ends."""
    with lock_output_directory(path, command, force, additive=additive) as output:
        output.check(names)
        yield output.staging_directory
        output.commit()
