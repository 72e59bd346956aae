"""The training dataset: patches with fresh noise, each a function of the seed and its index."""

import shutil
import tempfile
import weakref
from collections.abc import Sequence
from os import getpid
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rgbwfuse.errors import ErrorCollector, RgbwError
from rgbwfuse.progress import track_progress
from rgbwfuse.runtime.scheduler import map_parallel
from rgbwfuse.sensor.sensor import Sensor
from rgbwfuse.simulation.augmentation import Augmentation
from rgbwfuse.simulation.conversion import SimulationSettings
from rgbwfuse.simulation.patch_sampler import PatchSampler, StoredSource
from rgbwfuse.simulation.sampling import Sampling
from rgbwfuse.simulation.sources import GENERATED, Source
from rgbwfuse.storage.atomic_write import STAGING_PREFIX
from rgbwfuse.storage.files import PathLike

_MAX_DECODING_THREADS = 8  # each holds one whole source in memory


def _remove_directory(directory: Path, owner_pid: int) -> None:
    if getpid() == owner_pid:  # loader workers hold copies of the dataset
        shutil.rmtree(directory, ignore_errors=True)


class PatchDataset(torch.utils.data.Dataset[dict[str, torch.Tensor]]):
    """`length` patches of `sources` for `sensor`. `rgbwfuse.PatchDataset` documents the arguments and the items."""

    def __init__(
        self,
        sources: Sequence[Source],
        sampling: Sampling,
        augmentation: Augmentation,
        *,
        sensor: Sensor,
        length: int,
        seed: int = 0,
        scratch: PathLike | None = None,
    ) -> None:
        self.sampling, self.augmentation = sampling, augmentation
        self.seed, self.length = seed, length
        self.sensor = sensor.on_grid(sensor.network_grid)
        self._sampler = PatchSampler(self.sensor, sampling, augmentation)
        self._store_sources([*sources, *[GENERATED] * sampling.generated], scratch)

    def _store_sources(self, sources: list[Source], scratch: PathLike | None) -> None:
        problems = ErrorCollector([] if sources else ["no sources were given"])
        settings = SimulationSettings(self.sensor, keep_source_levels=True, grain=self.augmentation.grain)
        try:
            self._directory = Path(tempfile.mkdtemp(prefix=f"{STAGING_PREFIX}patches-", dir=scratch))
            self.close = weakref.finalize(self, _remove_directory, self._directory, getpid())

            def store_source(index: int) -> StoredSource | RgbwError:
                try:
                    loaded = sources[index].load(settings, np.random.default_rng([self.seed, 0, index]))
                    return self._sampler.store_source(loaded, self._directory / str(index))
                except RgbwError as error:
                    return error

            thread_count = min(torch.get_num_threads(), _MAX_DECODING_THREADS)
            for start in track_progress(range(0, len(sources), thread_count), "Reading sources"):
                for outcome in map_parallel(store_source, range(len(sources))[start : start + thread_count]):
                    if isinstance(outcome, RgbwError):
                        problems.extend(outcome.problems)
                    else:
                        self._sampler.add_source(outcome)
        except OSError as error:
            problems.append(f"{scratch or tempfile.gettempdir()}: cannot hold the decoded frames ({error.strerror})")
        problems.raise_if_any()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "close"}

    def __len__(self) -> int:
        return self.length

    def _get_stream_key(self, index: int) -> list[int]:
        """Return the integers that select the random stream of item `index`. Keys that start with 0 load sources."""
        return [1, index]

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        if not 0 <= index < self.length:
            raise IndexError(index)
        rng = np.random.default_rng([self.seed, *self._get_stream_key(index)])
        patch = self._sampler.sample_patch(rng)
        # The errors of shot and read are correlated. That of read, which is harder to estimate, is larger.
        error = np.exp(self.sampling.noise_error * (rng.normal() * 0.7 + rng.normal(size=2) * (0.7, 1.4)))
        names = ("truth", "bayer", "white") if self.sensor.binned else ("truth", "mosaic")
        item = dict(zip(names, patch.planes, strict=True))
        item["noise"] = (error * (patch.noise.shot, patch.noise.read)).astype(np.float32)
        item["grain"] = np.array([patch.grain.shot, patch.grain.read], np.float32)
        item |= {"gains": patch.profile.gains, "ccm": patch.profile.ccm}
        return {name: torch.from_numpy(values) for name, values in item.items()}
