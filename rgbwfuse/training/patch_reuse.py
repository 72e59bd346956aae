"""Use each simulated patch more than once, so that a few CPU cores can keep a GPU busy."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

_POOL_BATCH_COUNT = 128  # so that the uses of one patch are many steps apart


def sample_reused_patches(
    new_batches: Iterable[Tensor], batch_size: int, device: torch.device, seed: int
) -> Iterator[Tensor]:
    """For each of `new_batches`, yield `batch_size` rows sampled from a ring buffer of the latest rows.

    All tensors are on `device`, and no operation synchronizes with the host.
    """
    pool: Tensor | None = None
    capacity, row_count, generator = _POOL_BATCH_COUNT * batch_size, 0, torch.Generator(device).manual_seed(seed)
    for rows in new_batches:
        if pool is None:
            pool = rows.new_empty((capacity, *rows.shape[1:]))
        pool.index_copy_(0, torch.arange(row_count, row_count + len(rows), device=device) % capacity, rows)
        row_count += len(rows)
        indices = torch.randint(min(row_count, capacity), (batch_size,), generator=generator, device=device)
        yield pool.index_select(0, indices)
