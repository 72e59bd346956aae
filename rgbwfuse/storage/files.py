"""A uniform interface to the files in directories and zip archives."""

import os
import stat
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

from rgbwfuse.errors import ErrorCollector, RgbwError, prefix_errors
from rgbwfuse.storage.archives import Archive, ZipTotals
from rgbwfuse.storage.inputs import register_input
from rgbwfuse.storage.output_manifest import OUTPUT_MANIFEST_NAME, ZIP_COMMENT, read_output_manifest

type PathLike = str | os.PathLike[str]
MAX_MEMBER_BYTES = 2**30
METADATA_SUFFIXES = (".xml", ".toml", ".csv", ".json", ".yaml", ".yml", ".txt", ".log", ".md", ".html", ".pdf")
_READ_ERRORS = (OSError, EOFError, zipfile.BadZipFile, zlib.error, NotImplementedError, UnicodeDecodeError)


@dataclass(frozen=True)
class File:
    """A file on disk or in a zip. Functions that read a path take one of these too.

    Args:
        label: The path for messages. A zip member's path starts with that of its zip.
        parts: The path components relative to the root that was listed.
        size: The size in bytes.
        member: For a zip member, the archive and its `ZipInfo`.
        written_by: The rgbwfuse command that wrote it, if one did.

    Example:
        >>> rgbwfuse.read_dataset("DATASET").scenes[0].truth.suffix
        '.bin'
    """

    label: str
    parts: tuple[str, ...]
    size: int
    member: tuple[Archive, zipfile.ZipInfo] | None = None
    written_by: str | None = None

    @staticmethod
    def of(source: File | PathLike) -> File:
        """Return `source` as a `File`. A path is registered as an input of the running command."""
        if isinstance(source, File):
            return source
        if not isinstance(source, str | os.PathLike):
            raise RgbwError(f"a path was expected, not {type(source).__name__}")
        path = Path(source)
        register_input(path)
        return _describe_disk_file(path, (path.name,))

    def __str__(self) -> str:
        return self.label

    @property
    def stem(self) -> str:
        return PurePosixPath(self.parts[-1]).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.parts[-1]).suffix.lower()

    def lies_in(self, folder: PathLike) -> bool:
        """Return whether the file is below the directory `folder`, following symbolic links."""
        return Path(self.label).resolve().is_relative_to(Path(folder).resolve())

    def note_as_input(self) -> None:
        """Protect the file from being overwritten by the running command. `open` in the command's thread also does."""
        register_input(self.member[0].path if self.member else self.label)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Yield a binary stream. Errors raised inside the block are prefixed with `label`."""
        self.note_as_input()
        with (
            prefix_errors(self, *_READ_ERRORS, cause="cannot be read"),
            self.member[0].open(self.member[1]) if self.member else open(self.label, "rb") as stream,
        ):
            yield stream

    def read(self, limit: int) -> bytes:
        """Return the content, or raise if it is larger than `limit` bytes."""
        with self.open() as stream:
            if self.size > limit:
                raise RgbwError(f"{self.size:,} bytes is over the limit of {limit:,} for this kind of file")
            return stream.read(self.size)


def _describe_disk_file(path: Path, parts: tuple[str, ...], written_by: str | None = None) -> File:
    with prefix_errors(path, OSError):
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise RgbwError("is not a file")
    return File(str(path), parts, status.st_size, None, written_by)


def list_files(root: PathLike, errors: ErrorCollector) -> list[File]:
    """Return every non-hidden file below `root`, sorted by name. A zip counts as a directory."""
    if not (isinstance(root, str | os.PathLike) and Path(root).is_dir()):
        file = File.of(root)
        return list_zip(file, errors) if file.suffix == ".zip" else [file]
    files: list[File] = []
    visited: set[Path] = set()
    commands: dict[Path, str] = {}
    walk = os.walk(root, onerror=lambda error: errors.append(str(error)), followlinks=True)
    for parent, subdirectories, names in walk:
        directory = Path(parent)
        visited.add(directory.resolve())
        subdirectories[:] = sorted(
            name for name in subdirectories if _is_visible(name) and (directory / name).resolve() not in visited
        )
        if OUTPUT_MANIFEST_NAME in names:
            commands |= {directory / name: record.command for name, record in read_output_manifest(directory).items()}
        for name in sorted(filter(_is_visible, names)):
            with errors.collect():
                path = directory / name
                file = _describe_disk_file(path, path.relative_to(root).parts, commands.get(path))
                if file.suffix != ".zip":
                    files.append(file)
                elif file.stem not in subdirectories:  # otherwise it has been extracted next to itself
                    files.extend(_iterate_members(file, (*file.parts[:-1], file.stem), errors, ZipTotals()))
    return files


def list_zip(file: File, errors: ErrorCollector) -> list[File]:
    """Return the non-hidden members of the zip `file`, whatever its suffix."""
    return list(_iterate_members(file, (), errors, ZipTotals()))


def is_directory_or_zip(path: PathLike) -> bool:
    """Return whether `path` is a directory or has the suffix `.zip`."""
    return isinstance(path, str | os.PathLike) and (Path(path).is_dir() or Path(path).suffix.lower() == ".zip")


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def _iterate_members(file: File, prefix: tuple[str, ...], errors: ErrorCollector, totals: ZipTotals) -> Iterator[File]:
    archive = Archive(file.member[0].path, file.size, file.member[1]) if file.member else Archive(file.label, file.size)
    with prefix_errors(file, *_READ_ERRORS, cause="is not a readable zip"), archive.load() as zip_file:
        infos, comment = zip_file.infolist(), zip_file.comment.decode(errors="replace")
        totals.add(infos, archive)
    command = comment.removeprefix(ZIP_COMMENT) if comment.startswith(ZIP_COMMENT) else None
    for info in sorted(infos, key=lambda info: info.filename):
        path = PurePosixPath(info.filename.replace("\\", "/"))
        member = File(f"{file}/{path}", (*prefix, *path.parts), info.file_size, (archive, info), command)
        if path.is_absolute() or ".." in path.parts:
            errors.append(f"{file}: the member {info.filename} points outside the zip")
        elif not path.parts or info.is_dir() or not all(map(_is_visible, path.parts)) or totals.is_exceeded:
            continue
        elif info.flag_bits & 1:
            errors.append(f"{member}: is encrypted")
        elif info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            errors.append(f"{member}: uses a compression other than deflate; zip it again with default settings")
        elif member.suffix == ".zip" and not file.member:
            with errors.collect():
                yield from _iterate_members(member, (*member.parts[:-1], member.stem), errors, totals)
        elif info.file_size > MAX_MEMBER_BYTES:
            errors.append(f"{member}: unpacks to over the limit of {MAX_MEMBER_BYTES >> 30} GiB for one member")
        else:
            yield member


def as_paths(paths: PathLike | Sequence[PathLike]) -> list[PathLike]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)
