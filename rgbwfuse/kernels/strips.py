"""Process an image a few rows at a time, so that temporary tensors stay in the CPU's cache."""

from collections.abc import Callable

from torch import Tensor

from rgbwfuse.arrays import ceil_div
from rgbwfuse.runtime.buffers import allocate_buffer
from rgbwfuse.runtime.eager import is_eager_inference
from rgbwfuse.runtime.scheduler import run_chunks, split_range

_STRIP_HEIGHT = 48  # including the halo; a multiple of both Winograd tile sizes
_MIN_CHUNK_PIXELS = 2**15  # fewer take less time than waking another thread


def apply_in_strips(function: Callable[[Tensor], Tensor], x: Tensor, halo: int = 0) -> Tensor:
    """Return `function(x)`, which maps (N, C, H, W) to (N, D, H, W) and reads `halo` rows above and below each output.

    Only float32 inference on the CPU is split into strips, and its result is channels-last. Idle threads compute some
    of the strips.
    """
    if not is_eager_inference(x) or x.shape[2] <= _STRIP_HEIGHT:
        return function(x)
    count, _, height, width = x.shape
    rows = _STRIP_HEIGHT - 2 * halo

    def compute_strip(top: int) -> Tensor:
        top_halo = min(top, halo)
        return function(x[:, :, top - top_halo : top + rows + halo])[:, :, top_halo : top_halo + rows]

    def fill(strips: range) -> None:
        for top in tops[strips.start : strips.stop]:
            result[:, :, top : top + rows] = compute_strip(top)

    first_strip, tops = compute_strip(0), range(rows, height, rows)
    result = allocate_buffer(count, height, width, first_strip.shape[1]).permute(0, 3, 1, 2)
    result[:, :, :rows] = first_strip
    run_chunks(fill, split_range(len(tops), ceil_div(_MIN_CHUNK_PIXELS, count * rows * width)))
    return result
