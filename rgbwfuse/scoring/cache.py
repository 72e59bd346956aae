"""A size-limited disk cache of ground truth renders. Any error in it is treated as a cache miss."""

import hashlib
import os
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import platformdirs

from rgbwfuse.arrays import RawImage, RgbImage
from rgbwfuse.errors import RgbwError
from rgbwfuse.isp.pipeline import RENDER_VERSION
from rgbwfuse.storage.atomic_write import write_file

MAX_CACHE_BYTES = 2 * 2**30


def compute_frame_key(raw: RawImage, *context: object) -> str:
    """Return the SHA-256 of the pixels of `raw` and the `repr` of `context`."""
    digest = hashlib.sha256(repr((raw.shape, context)).encode())
    digest.update(np.ascontiguousarray(raw).data)
    return digest.hexdigest()


def _compute_checksum(key: str, pixels: bytes | memoryview) -> bytes:
    return zlib.crc32(pixels, zlib.crc32(key.encode())).to_bytes(4)


class RenderCache:
    """An LRU cache in which each file holds a CRC-32 followed by the pixels."""

    def __init__(self, max_bytes: int = MAX_CACHE_BYTES) -> None:
        self.directory = Path(os.environ.get("RGBWFUSE_CACHE") or platformdirs.user_cache_dir("rgbwfuse"), "renders")
        self._max_bytes = max_bytes
        self._free_bytes = 0

    def fetch(self, key: str, shape: tuple[int, ...], render: Callable[[], RgbImage]) -> RgbImage:
        """Return the cached (H, W, 3) image for `key`, or else store and return the result of `render`."""
        path = self.directory / f"{key}-{RENDER_VERSION}.render"
        with suppress(OSError, ValueError):
            content = memoryview(path.read_bytes())
            if content[:4] == _compute_checksum(key, content[4:]):
                with suppress(OSError):
                    path.touch()
                return np.frombuffer(content[4:], np.uint8).reshape(*shape, 3)
        rgb = render()
        with suppress(OSError, RgbwError):
            self.directory.mkdir(0o700, parents=True, exist_ok=True)  # private, since it may hold a hidden test set
            write_file(path, _compute_checksum(key, rgb.data) + rgb.tobytes())
            self._free_bytes -= rgb.size + 4
            if self._free_bytes < 0:
                self._remove_old_files()
        return rgb

    def _remove_old_files(self) -> None:
        entries = [(path.stat(), path) for path in self.directory.glob("*.render")]
        self._free_bytes = self._max_bytes
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            is_stale_staging_file = path.name.startswith(".") and status.st_mtime < time.time() - 3600
            if is_stale_staging_file or status.st_size > self._free_bytes:
                path.unlink(missing_ok=True)
            else:
                self._free_bytes -= status.st_size
