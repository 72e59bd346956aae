"""The public `PatchDataset`, which resolves paths and a sensor preset, and advances its epoch."""

from collections.abc import Sequence
from typing import Any

import torch

from rgbwfuse.datasets.sensor_resolution import SensorLike, resolve_sensor
from rgbwfuse.simulation import patch_dataset
from rgbwfuse.simulation.augmentation import Augmentation
from rgbwfuse.simulation.read_counter import increment_read_count
from rgbwfuse.simulation.sampling import Sampling
from rgbwfuse.simulation.sources import find_sources, infer_source_sensor
from rgbwfuse.storage.files import PathLike, as_paths

_UNPINNED = -1


class PatchDataset(patch_dataset.PatchDataset):
    """Training patches from any mix of datasets, photographs and camera raws.

    An item holds float32 tensors. Frames are (1, P, P), or (T, P, P) in a clip, with black at 0 and white at 1, and are
    not clipped at black: `truth` is GBRG, and the input is `bayer` and `white` for fusion or `mosaic` for remosaic.
    `noise` and `grain` (residual noise) are shot and read variance in the frames' units; `gains` (3) and `ccm` (3, 3)
    are the scene's color profile.

    Each read of an index gives a new item, so every epoch of a `DataLoader` has new patches and noise, and so does
    every rank of `torch.distributed`. After `set_epoch`, an item depends only on the seed, that epoch and its index.

    Args:
        sources: Datasets, photographs, HDR images (.exr, .hdr, float TIFF), camera raws or directories of them.
        sampling: The patch size and the noise.
        augmentation: Flips, mixing and sensor artifacts.
        seed: With an item's index and the number of earlier reads of that index, it determines the item.
        length: The number of items in an epoch.
        sensor: The sensor to simulate. By default that of the datasets, else the fusion preset.
        scratch: The directory that sources are decoded to, once. By default the temporary directory.

    Example:
        >>> patches = PatchDataset("photos", rgbwfuse.Sampling(patch=32), sensor="rgbw-remosaic")
        >>> tuple(patches[0]["mosaic"].shape)
        (1, 32, 32)
    """

    def __init__(
        self,
        sources: PathLike | Sequence[PathLike],
        sampling: Sampling | None = None,
        augmentation: Augmentation | None = None,
        *,
        seed: int = 0,
        length: int = 10_000,
        sensor: SensorLike = None,
        scratch: PathLike | None = None,
    ) -> None:
        sampling, augmentation = sampling or Sampling(), augmentation or Augmentation()
        source_list = find_sources(as_paths(sources), sensor, sampling.depth)
        sensor = resolve_sensor(sensor, infer_source_sensor(source_list, sensor))
        super().__init__(source_list, sampling, augmentation, seed=seed, length=length, sensor=sensor, scratch=scratch)
        self._rank = 0
        with torch.inference_mode(False):  # in shared memory, so that persistent workers see it change
            self._epoch = torch.tensor(_UNPINNED, device="cpu").share_memory_()

    def set_epoch(self, epoch: int) -> None:
        """Pin the patches and noise to those of `epoch`, on every read and every rank, until the next call."""
        self._epoch.fill_(epoch)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_rank": self._get_rank()}  # a spawned worker has no process group

    def _get_rank(self) -> int:
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        return torch.distributed.get_rank() if is_distributed else self._rank

    def _get_stream_key(self, index: int) -> list[int]:
        if (epoch := int(self._epoch)) != _UNPINNED:
            return [1 + epoch, index]
        # Ranks count separately, and a shuffling sampler moves an index between them, so the key needs the rank.
        rank = self._get_rank()
        key = [1 + increment_read_count(self._directory, rank, index), index]
        return [*key, rank] if rank else key
