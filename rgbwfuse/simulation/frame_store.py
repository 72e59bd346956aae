"""Decoded frames on disk, laid out so that any window is one short read."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rgbwfuse.arrays import Array
from rgbwfuse.sensor.layout import pad_mosaic


@dataclass(frozen=True)
class StoredFrame:
    """(H, W, C) values as overlapping vertical strips. Any window up to `max_window_size` is within one strip."""

    path: Path
    height: int
    width: int
    channels: int
    dtype: np.dtype
    max_window_size: int

    @staticmethod
    def write(path: Path, pixels: Array, max_window_size: int, period: int = 2) -> StoredFrame:
        """Store `pixels` at `path`. A frame below `max_window_size` is mirrored up to it, in phase with `period`."""
        rows, columns = ((0, max(max_window_size - size, 0)) for size in pixels.shape[:2])
        pixels = pad_mosaic(pixels, rows, columns, period)
        height, width, channels = pixels.shape
        with path.open("wb") as stream:
            for left in range(0, width - max_window_size + 1, 2 * max_window_size):
                stream.write(np.ascontiguousarray(pixels[:, left : left + 3 * max_window_size]).data)
        return StoredFrame(path, height, width, channels, pixels.dtype, max_window_size)

    def read(self, top: int, left: int, size: int) -> Array:
        stride, strip_width = 2 * self.max_window_size, 3 * self.max_window_size
        strip = min(left, self.width - self.max_window_size) // stride
        start = strip * stride
        width = min(strip_width, self.width - start)
        rows = np.empty((size, width, self.channels), self.dtype)
        with self.path.open("rb", buffering=0) as stream:
            stream.seek((strip * strip_width * self.height + top * width) * self.channels * self.dtype.itemsize)
            if stream.readinto(rows.data) != rows.nbytes:
                raise OSError(f"{self.path}: was truncated while in use")
        return rows[:, left - start : left - start + size]
