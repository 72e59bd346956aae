"""`PatchDataset` gives new patches in each epoch, reproducibly, unless `set_epoch` pins them."""

import pickle

import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler, Subset

from rgbwfuse import Augmentation, PatchDataset, Sampling, read_sensor
from rgbwfuse.simulation import patch_dataset
from rgbwfuse.simulation.sources import find_sources

LENGTH, EPOCH_COUNT = 6, 3
SAMPLING = Sampling(patch=16)


@pytest.fixture
def make_patches(photos):
    return lambda length=LENGTH, seed=0: PatchDataset(photos, SAMPLING, length=length, seed=seed)


def read_epochs(dataset, epoch_count=EPOCH_COUNT, **options):
    """Return the noisy Bayer patches of `epoch_count` passes through one `DataLoader`."""
    loader = DataLoader(dataset, batch_size=2, **options)
    return torch.cat([batch["bayer"] for _ in range(epoch_count) for batch in loader])


def count_distinct(patches):
    return len(patches.unique(dim=0))


def set_rank(monkeypatch, rank):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: rank)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)


@pytest.mark.parametrize("shuffle", [False, True])
def test_every_epoch_has_new_patches(make_patches, shuffle):
    assert count_distinct(read_epochs(make_patches(), shuffle=shuffle)) == LENGTH * EPOCH_COUNT


def test_a_wrapping_dataset_has_new_patches_in_every_epoch(make_patches):
    wrapper = Subset(ConcatDataset([make_patches()]), [4, 1])
    assert count_distinct(read_epochs(wrapper)) == 2 * EPOCH_COUNT


def test_the_seed_determines_every_epoch(make_patches):
    first, repeat, other = (read_epochs(make_patches(seed=seed)) for seed in (1, 1, 2))
    assert first.equal(repeat)
    assert count_distinct(torch.cat([first, other])) == 2 * LENGTH * EPOCH_COUNT


@pytest.mark.parametrize(
    "options",
    [{"num_workers": 1}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}],
    ids=str,
)
@pytest.mark.skipif("fork" not in torch.multiprocessing.get_all_start_methods(), reason="needs fork")
def test_forked_workers_give_the_same_epochs(make_patches, options):
    assert read_epochs(make_patches(), multiprocessing_context="fork", **options).equal(read_epochs(make_patches()))


@pytest.mark.slow
def test_spawned_workers_give_the_same_epochs(make_patches):
    actual = read_epochs(make_patches(), 2, num_workers=1, multiprocessing_context="spawn")
    assert actual.equal(read_epochs(make_patches(), 2))


def test_set_epoch_pins_the_patches_of_that_pass(make_patches):
    patches = make_patches()
    expected = read_epochs(patches)[LENGTH : 2 * LENGTH]
    patches.set_epoch(1)
    assert read_epochs(patches, 2).equal(torch.cat([expected, expected]))


def test_ranks_never_repeat_each_others_patches(make_patches, monkeypatch):
    epochs = []
    for rank in range(2):
        patches = make_patches()
        sampler = DistributedSampler(patches, num_replicas=2, rank=rank)
        set_rank(monkeypatch, rank)
        for epoch in range(EPOCH_COUNT):
            sampler.set_epoch(epoch)
            epochs.append(read_epochs(patches, 1, sampler=sampler))
    assert count_distinct(torch.cat(epochs)) == LENGTH * EPOCH_COUNT


def test_a_worker_without_a_process_group_keeps_its_rank(make_patches, monkeypatch):
    patches = make_patches()
    with monkeypatch.context() as context:
        set_rank(context, 1)
        expected, pickled = read_epochs(make_patches()), pickle.dumps(patches)
    assert read_epochs(pickle.loads(pickled)).equal(expected)


def test_a_pinned_epoch_is_the_same_on_every_rank(make_patches, monkeypatch):
    patches = make_patches()
    patches.set_epoch(2)
    expected = read_epochs(patches, 1)
    set_rank(monkeypatch, 1)
    assert read_epochs(patches, 1).equal(expected)


def test_any_length_is_counted(make_patches):
    patches = make_patches(length=2**62)
    assert not patches[2**62 - 1]["bayer"].equal(patches[2**62 - 1]["bayer"])


def test_the_trainers_dataset_always_gives_the_first_epoch(make_patches, photos):
    sensor, expected = read_sensor("fusion"), read_epochs(make_patches(), 1)
    sources = find_sources([photos], sensor)
    patches = patch_dataset.PatchDataset(sources, SAMPLING, Augmentation(), sensor=sensor, length=LENGTH)
    assert read_epochs(patches, 2).equal(torch.cat([expected, expected]))
