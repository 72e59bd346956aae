"""Zip archives and nested zips, opened lazily by the process that reads them."""

import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

from rgbwfuse.errors import RgbwError

MAX_ZIP_MEMBERS = 100_000
MAX_ZIP_BYTES = 256 * 2**30
MAX_INNER_ZIPS = 64
MAX_INNER_ZIP_BYTES = 16 * 2**30
_MAX_INNER_COMPRESSION_RATIO = 20  # zips barely compress, so a higher ratio indicates a zip bomb
# A zip below both thresholds is reopened for each read, which is cheap and leaves no file handle open.
_CACHE_MIN_MEMBERS, _CACHE_MIN_BYTES = 32, 8 * 2**20


class Archive:
    """The zip at `path`, or the nested zip that is its member `inner`."""

    def __init__(self, path: str, size: int, inner: zipfile.ZipInfo | None = None) -> None:
        self.path, self.size, self.inner = path, size, inner
        self._open_zips: dict[int, zipfile.ZipFile] = {}  # by process ID: forks would share a file offset

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open_zips": {}}

    def load(self) -> zipfile.ZipFile:
        if self.inner is None:
            return zipfile.ZipFile(self.path)
        # Seeking inside a compressed member would decompress it again each time.
        extracted = tempfile.TemporaryFile()  # noqa: SIM115  (lives as long as the ZipFile)
        with zipfile.ZipFile(self.path) as outer, outer.open(self.inner) as stream:
            shutil.copyfileobj(stream, extracted)
        return zipfile.ZipFile(extracted)

    @contextmanager
    def open(self, member: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
        archive = self._open_zips.get(os.getpid()) or self.load()
        if len(archive.filelist) > _CACHE_MIN_MEMBERS or self.size > _CACHE_MIN_BYTES:
            self._open_zips[os.getpid()] = archive
        with archive.open(member) as stream:
            yield stream


@dataclass
class ZipTotals:
    """The member count and uncompressed size of a zip and its nested zips."""

    member_count: int = 0
    unpacked_bytes: int = 0

    def add(self, members: list[zipfile.ZipInfo], archive: Archive) -> None:
        """Count the `members` of `archive`, and raise if a limit is exceeded."""
        self.member_count += len(members)
        self.unpacked_bytes += sum(member.file_size for member in members)
        inner_sizes = [member.file_size for member in members if member.filename.lower().endswith(".zip")]
        if self.member_count > MAX_ZIP_MEMBERS:
            raise RgbwError(f"{self.member_count:,} members in all is over the limit of {MAX_ZIP_MEMBERS:,}")
        if self.unpacked_bytes > MAX_ZIP_BYTES:
            raise RgbwError(f"unpacks to over the limit of {MAX_ZIP_BYTES >> 30} GiB")
        if len(inner_sizes) > MAX_INNER_ZIPS:
            raise RgbwError(f"{len(inner_sizes):,} zips inside it is over the limit of {MAX_INNER_ZIPS}")
        if sum(inner_sizes) > min(MAX_INNER_ZIP_BYTES, _MAX_INNER_COMPRESSION_RATIO * archive.size + 2**20):
            raise RgbwError("the zips inside it are too large to read in place; unpack it first")

    @property
    def is_exceeded(self) -> bool:
        return self.member_count > MAX_ZIP_MEMBERS or self.unpacked_bytes > MAX_ZIP_BYTES
