"""Atomic writes of single files, which never replace an input, and replace an earlier output only with `force`."""

import errno
import os
import shutil
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from rgbwfuse.errors import RgbwError, prefix_errors
from rgbwfuse.storage.files import PathLike
from rgbwfuse.storage.inputs import is_input
from rgbwfuse.storage.output_manifest import ZIP_COMMENT
from rgbwfuse.storage.split_roles import check_not_held_out

STAGING_PREFIX = ".partial-"
_MAX_LABEL_LENGTH = 50  # characters, so that a staging name fits any file system's name limit
_STORAGE_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)  # write() raises these without a file name


def remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _find_output_path(error: OSError, staging_path: Path, target: Path) -> Path | None:
    """Return the final path of the staged file that `error` concerns, or None if it concerns something else."""
    if not isinstance(error.filename, str | os.PathLike):
        return target if error.errno in _STORAGE_FULL_ERRNOS else None
    path, staging_path = Path(error.filename).absolute(), staging_path.absolute()
    return target / path.relative_to(staging_path) if path.is_relative_to(staging_path) else None


@contextmanager
def create_staging_path(directory: Path, target: Path, label: str | None = None) -> Iterator[Path]:
    """Yield a hidden path in `directory` at which to build `target`, and remove it afterwards.

    Listings skip hidden names, so what a killed process leaves is never read. An `OSError` in the block is raised
    as an `RgbwError` with its own path and cause, in which a staging path is replaced by the final one.
    """
    staging_path = directory / f"{STAGING_PREFIX}{uuid.uuid4().hex[:12]}-{label or target.name[-_MAX_LABEL_LENGTH:]}"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        yield staging_path
    except OSError as error:
        output_path = _find_output_path(error, staging_path, target)
        if isinstance(error, BrokenPipeError) or any(part.startswith(STAGING_PREFIX) for part in directory.parts):
            if output_path:
                error.filename = output_path
            raise  # the CLI or the enclosing block handles it
        cause = error.strerror or error
        if output_path:
            raise RgbwError(f"{output_path}: cannot be written ({cause})") from error
        message = f"{error.filename}: {cause}" if error.filename else f"{cause} (while creating {target})"
        raise RgbwError(message) from error
    finally:
        with suppress(OSError):
            remove_path(staging_path)


def clear_staging_paths(directory: Path, label: str) -> None:
    """Remove the staging paths with `label` that a killed process left. The caller must hold the write lock."""
    for stale_path in directory.glob(f"{STAGING_PREFIX}{'?' * 12}-{label}"):
        remove_path(stale_path)


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a staging path, which replaces `path` when the block ends without an error."""
    path = Path(path)
    with create_staging_path(path.parent, path) as staging_path:
        yield staging_path
        with staging_path.open("r+b") as stream:
            os.fsync(stream.fileno())
        staging_path.replace(path)


def write_file(path: PathLike, content: bytes | str) -> None:
    with write_atomically(path) as staging_path:
        staging_path.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)


@contextmanager
def acquire_write_lock(lock_file: Path, output: Path) -> Iterator[None]:
    """Hold the exclusive lock on `output`. The operating system releases it if the process dies.

    Where `flock` fails with ENOLCK, as on NFS without a lock daemon, the existence of a marker file is the lock.
    """
    from filelock import FileLock, SoftFileLock, Timeout

    message = "another command is writing to it; try again when that has ended"
    with ExitStack() as stack:
        with prefix_errors(output, OSError, cause="cannot be written"):
            lock_file.parent.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(lock_file, timeout=0))
            except Timeout as error:
                raise RgbwError(message) from error
            except OSError as error:
                if error.errno != errno.ENOLCK:
                    raise
                _remove_lock_file(lock_file)
                marker = f"{lock_file}-marker"
                try:
                    stack.enter_context(SoftFileLock(marker, timeout=0))
                except Timeout as timeout:
                    raise RgbwError(f"{message}, or delete {marker} if that command was killed") from timeout
        stack.callback(_remove_lock_file, lock_file)
        yield


def _remove_lock_file(lock_file: Path) -> None:
    with suppress(OSError):
        lock_file.unlink()


def get_lock_path(path: Path) -> Path:
    return path.with_name(f".{path.name[-_MAX_LABEL_LENGTH:]}.rgbwfuse-lock")


def check_not_input(target: Path) -> None:
    if is_input(target):
        raise RgbwError(f"{target}: is an input of this command; choose another `out`")


def check_overwrite_allowed(target: Path, force: bool) -> None:
    if not force:
        raise RgbwError(f"{target}: already exists; choose another `out` or pass `force` to replace it")


@contextmanager
def open_output_file(path: PathLike, force: bool) -> Iterator[Path]:
    """Yield a staging path, which becomes the command's output file `path` when the block ends."""
    path = Path(path)

    def check_target() -> None:
        if path.is_dir():
            raise RgbwError(f"{path}: is a directory, but the output is a file")
        if os.path.lexists(path):
            check_not_input(path)
            check_not_held_out(path)
            check_overwrite_allowed(path, force)

    check_target()
    with acquire_write_lock(get_lock_path(path), path), write_atomically(path) as staging_path:
        yield staging_path
        check_target()


@contextmanager
def open_output_zip(path: PathLike, command: str, force: bool) -> Iterator[Path]:
    """Yield an empty staging directory, whose content becomes the zip at `path` when the block ends."""
    with open_output_file(path, force) as zip_path, create_staging_path(zip_path.parent, Path(path)) as directory:
        directory.mkdir()
        yield directory
        with zipfile.ZipFile(zip_path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.comment = (ZIP_COMMENT + command).encode()
            for member_path in sorted(directory.rglob("*")):
                archive.write(member_path, member_path.relative_to(directory))
