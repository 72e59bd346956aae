"""Select the results that kernels write with non-temporal stores, which bypass the cache.

An ordinary store first reads its cache line from memory. That is wasted if the line is evicted before its next use.
"""

from torch import Tensor

from rgbwfuse.kernels.jit import CACHE_LINE_FLOATS, get_cpu_name

MIN_NON_TEMPORAL_BYTES = 2**22
IS_NON_TEMPORAL_FASTER = get_cpu_name().startswith("znver")  # measured on AMD Zen only


def should_bypass_cache(result: Tensor, run_floats: int) -> bool:
    """Return whether to write the contiguous float32 `result` with non-temporal stores.

    They require whole cache lines, and the kernel writes `run_floats` consecutive values at a time.
    """
    is_aligned = result.data_ptr() % (CACHE_LINE_FLOATS * result.itemsize) == run_floats % CACHE_LINE_FLOATS == 0
    return IS_NON_TEMPORAL_FASTER and result.nbytes >= MIN_NON_TEMPORAL_BYTES and is_aligned
