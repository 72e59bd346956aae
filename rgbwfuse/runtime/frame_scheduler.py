"""Process many frames in groups that occupy all threads and fit in memory."""

from collections.abc import Callable, Sequence

import torch

from rgbwfuse.progress import count_progress
from rgbwfuse.runtime.scheduler import map_parallel

_MAX_CONCURRENT_PIXELS = 30_000_000  # `map_parallel`'s memory budget covers only tiles, not whole frames
_SMALL_FRAME_PIXELS = 2**20
_SMALL_FRAMES_PER_THREAD = 4  # for load balancing


def map_frames[T, R](
    function: Callable[[T], R], frames: Sequence[T], pixels: int, device: torch.device, label: str
) -> list[R]:
    """Return `function` of each of `frames`, computed by `map_parallel` in groups under the progress bar `label`.

    `pixels` is the pixel count of the largest frame, and `device` is the device that `function` uses.
    """
    preferred_size = torch.get_num_threads() * (_SMALL_FRAMES_PER_THREAD if pixels < _SMALL_FRAME_PIXELS else 1)
    group_size = max(min(preferred_size, _MAX_CONCURRENT_PIXELS // pixels), 1)
    results: list[R] = []
    with count_progress(label, len(frames)) as update:
        for start in range(0, len(frames), group_size):
            update(start)
            results += map_parallel(function, frames[start : start + group_size], device)
    return results
