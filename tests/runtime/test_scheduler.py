"""Scheduling of frames, tiles and row chunks, on which no result depends."""

import contextvars
import ctypes
import threading
import weakref
from concurrent.futures import CancelledError

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import rgbwfuse
from rgbwfuse.kernels import convolution, strided, strips, winograd
from rgbwfuse.kernels.convolution import Conv3x3, Conv3x3Stack
from rgbwfuse.kernels.strided import StridedConv, TransposedConv2x2
from rgbwfuse.kernels.strips import apply_in_strips
from rgbwfuse.metrics import lpips
from rgbwfuse.metrics.ssim import compute_ssim
from rgbwfuse.runtime import frame_scheduler, scheduler
from rgbwfuse.runtime.device import CPU
from rgbwfuse.runtime.scheduler import map_parallel, run_chunks, split_range
from rgbwfuse.runtime.thread_pool import Task, ThreadPool
from tests.runtime.support import run_in_thread
from tests.support import PROFILE, make_synthetic_pair, read_directory_files

TIMEOUT_SECONDS = 60  # for a thread that waits for another


def run_as_tile(function, memory=1):
    return map_parallel(lambda _: function(), [None], memory=lambda _: memory)[0]


@pytest.fixture
def reverse_chunks(monkeypatch):
    """Split inputs of any size, run the chunks in reverse order, and return the chunk count of each split."""
    counts = []

    def run_reversed(function, chunks):
        counts.append(len(chunks))
        for chunk in reversed(chunks):
            function(chunk)

    for module, unit in ((winograd, "MULTIPLICATIONS"), (strided, "FLOATS"), (strips, "PIXELS")):
        monkeypatch.setattr(module, f"_MIN_CHUNK_{unit}", 1)
        monkeypatch.setattr(module, "run_chunks", run_reversed)
    monkeypatch.setattr(convolution, "_MIN_INFERENCE_WORK", 0)
    monkeypatch.setattr(strided, "_MIN_JIT_PIXELS", 0)
    torch.manual_seed(0)
    return counts


LAYERS = {
    "in place": lambda: Conv3x3Stack(16, 16, depth=3),
    "with a skip": lambda: lambda x, layer=Conv3x3(16, 16): layer(x, x),  # noqa: B008
    "down": lambda: StridedConv(16, 8, 2),
    "up": lambda: lambda x, layer=TransposedConv2x2(16, 4): layer(x, x.reshape(1, 4, 428, 72)),  # noqa: B008
    "strips": lambda: lambda x, layer=Conv3x3(16, 16): apply_in_strips(layer, x, halo=1),  # noqa: B008
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_chunked_layer_is_bit_identical(name, set_thread_count, reverse_chunks):
    layer, x = LAYERS[name](), torch.randn(1, 16, 214, 36)
    set_thread_count(1)
    whole = run_as_tile(lambda: layer(x))
    assert max(reverse_chunks) == 1
    set_thread_count(4)
    assert torch.equal(run_as_tile(lambda: layer(x)), whole)
    assert max(reverse_chunks) == 4


@pytest.mark.parametrize("shape", [(96, 128), (420, 584)])
def test_a_single_frame_is_independent_of_the_thread_count(shape, set_thread_count):
    truth, noisy = make_synthetic_pair(*shape)
    noisy = np.random.default_rng(0).poisson(noisy).clip(0, 1023).astype(np.uint16)

    def compute_outputs(count):
        set_thread_count(count)
        return [rgbwfuse.render(noisy, PROFILE, device="cpu"), rgbwfuse.fuse(noisy, truth, device="cpu")]

    assert all(map(np.array_equal, compute_outputs(1) * 2, compute_outputs(2) + compute_outputs(7), strict=True))


def test_a_single_item_uses_one_torch_thread_and_the_callers_context(set_thread_count):
    set_thread_count(3)
    variable = contextvars.ContextVar("variable")
    variable.set("the caller's")
    assert run_as_tile(lambda: (torch.get_num_threads(), variable.get(None))) == (1, "the caller's")


def test_threads_without_a_tile_run_chunks(set_thread_count):
    set_thread_count(6)
    two_threads, all_threads = (
        threading.Barrier(2, timeout=TIMEOUT_SECONDS),
        threading.Barrier(6, timeout=TIMEOUT_SECONDS),
    )

    def process_tile(_):
        two_threads.wait()
        chunks = split_range(9, 1)
        run_chunks(lambda _: all_threads.wait(), chunks)
        return chunks

    def process_frame(_):
        return map_parallel(process_tile, [None], memory=lambda _: scheduler.MEMORY_BUDGET_BYTES // 2)[0]

    assert map_parallel(process_frame, range(6)) == [[range(3), range(3, 6), range(6, 9)]] * 6


def test_ranges_are_not_split_without_idle_threads(set_thread_count):
    set_thread_count(2)
    two_threads, nested_counts = threading.Barrier(2, timeout=TIMEOUT_SECONDS), []

    def process_tile(_):
        two_threads.wait()
        chunks = split_range(100, 1)
        two_threads.wait()
        return len(chunks)

    assert map_parallel(process_tile, range(2), memory=lambda _: 1) == [1, 1]
    assert run_as_tile(lambda: [len(split_range(100, min_length)) for min_length in (50, 51)]) == [2, 1]
    run_as_tile(lambda: run_chunks(lambda _: nested_counts.append(len(split_range(100, 1))), split_range(2, 1)))
    assert nested_counts == [1, 1]


def test_a_chunk_error_propagates_and_leaks_no_thread(set_thread_count):
    set_thread_count(4)
    before = threading.active_count()
    with pytest.raises(ZeroDivisionError):
        run_as_tile(lambda: run_chunks(lambda chunk: 1 / (chunk.start - 2), split_range(4, 1)))
    assert threading.active_count() == before


def test_no_task_starts_after_an_error():
    pool, done = ThreadPool(1, 1, lambda: None), []
    with pytest.raises(ZeroDivisionError):
        pool.run_tasks([Task(lambda: 1 / 0), Task(lambda: done.append(1))], 1)
    pool.shutdown()
    assert not done


def test_an_interrupted_call_cancels_the_tiles_that_have_not_begun():
    pool, done = ThreadPool(1, 1, lambda: None), []
    shutdown_thread = threading.Thread(target=pool.shutdown)

    def start_shutdown():
        with pool._condition:
            shutdown_thread.start()
            assert pool._condition.wait_for(lambda: pool._is_shut_down, TIMEOUT_SECONDS)

    with pytest.raises(CancelledError):
        pool.run_tasks([Task(lambda: pool.run_tasks([Task(start_shutdown), Task(lambda: done.append(1))], 2))], 1)
    shutdown_thread.join()
    assert not done


@pytest.mark.parametrize(("pixels", "sizes"), [(128**2, [8, 1]), (1800 * 1200, [2, 2, 2, 2, 1]), (64 * 10**6, [1] * 9)])
def test_frames_go_in_groups_that_fit_in_memory(pixels, sizes, set_thread_count, monkeypatch):
    set_thread_count(2)
    groups = []
    monkeypatch.setattr(
        frame_scheduler, "map_parallel", lambda *arguments: groups.append(len(arguments[1])) or map_parallel(*arguments)
    )
    assert frame_scheduler.map_frames(str, range(9), pixels, CPU, "Counting") == list("012345678")
    assert groups == sizes


def test_view_is_independent_of_the_thread_count(dataset, set_thread_count, tmp_path):
    for count in (1, 3):
        set_thread_count(count)
        rgbwfuse.view(dataset, tmp_path / str(count), demosaic="malvar")
    assert read_directory_files(tmp_path / "1") == read_directory_files(tmp_path / "3")


def test_idle_threads_take_tiles_of_the_frames_in_progress(set_thread_count):
    set_thread_count(6)
    all_threads = threading.Barrier(6, timeout=TIMEOUT_SECONDS)

    def process_frame(number):
        return map_parallel(lambda index: (all_threads.wait(), 10 * number + index)[1], range(3))

    assert map_parallel(process_frame, [1, 2]) == [[10, 11, 12], [20, 21, 22]]


@pytest.mark.parametrize(("budget_fraction", "expected_concurrency"), [(1 / 3, 3), (2, 1)])
def test_concurrency_fills_the_memory_budget(budget_fraction, expected_concurrency, set_thread_count):
    set_thread_count(8)
    running, counts, barrier, never_set = (
        [],
        [],
        threading.Barrier(expected_concurrency, timeout=TIMEOUT_SECONDS),
        threading.Event(),
    )

    def process_tile(_):
        running.append(None)
        counts.append(len(running))
        barrier.wait()
        never_set.wait(0.01)  # lets any other thread that was wrongly admitted start
        map_parallel(abs, range(2), memory=get_memory)
        running.pop()

    def get_memory(_):
        return int(budget_fraction * scheduler.MEMORY_BUDGET_BYTES)

    map_parallel(lambda _: map_parallel(process_tile, range(2), memory=get_memory), range(3))
    assert max(counts) == expected_concurrency


def test_a_finished_frame_is_freed_while_others_wait(set_thread_count):
    set_thread_count(2)

    def process_frame(_):
        pixels = np.zeros(1)
        map_parallel(len, [pixels, pixels])
        alive = weakref.ref(pixels)
        del pixels
        freed = alive() is None
        two_threads.wait()
        return freed

    two_threads = threading.Barrier(2, timeout=TIMEOUT_SECONDS)
    assert all(map_parallel(process_frame, range(4)))


def test_an_error_in_a_nested_item_reaches_the_caller(set_thread_count):
    set_thread_count(4)
    with pytest.raises(ZeroDivisionError):
        map_parallel(lambda _: map_parallel(lambda divisor: 1 / divisor, [2, 1, 0]), range(3))


def test_results_are_the_same_for_any_number_of_threads(set_thread_count, seeded_alexnet, monkeypatch):
    monkeypatch.setitem(lpips._TILE_SIZE_AND_HALO, "alex", (96, 96))
    network = lpips.Lpips("alex", load_file(seeded_alexnet))
    result, truth = np.random.default_rng(0).integers(0, 256, (2, 64, 288, 3), np.uint8)

    def compute_scores(count):
        set_thread_count(count)
        return map_parallel(
            lambda prediction: (network.compute_distances([prediction], truth), compute_ssim(prediction, truth)),
            [result, result[::-1]],
        )

    assert compute_scores(1) == compute_scores(5)


@pytest.mark.parametrize("items", [1, 4])
def test_tasks_have_the_same_settings_in_any_thread(items, set_thread_count):
    set_thread_count(3)

    def run_task(_):
        return total.add_(0).is_cpu, torch.empty(0).is_cpu, torch.is_autocast_enabled("cpu"), torch.is_grad_enabled()

    with torch.inference_mode():
        total = torch.zeros(1)
        with torch.autocast("cpu"), torch.device("meta"):
            assert map_parallel(run_task, range(items)) == [(True, True, False, False)] * items


@pytest.mark.parametrize("has_openmp_symbols", [True, False])
def test_other_threads_keep_their_thread_count(has_openmp_symbols, set_thread_count, monkeypatch):
    set_thread_count(3)
    if not has_openmp_symbols:
        monkeypatch.setattr(ctypes, "CDLL", lambda name: None)
    all_threads, before = threading.Barrier(3, timeout=TIMEOUT_SECONDS), threading.active_count()

    def run_task(_):
        all_threads.wait()
        return torch.get_num_threads(), run_in_thread(torch.get_num_threads)

    assert map_parallel(run_task, range(3)) == [(1, 3)] * 3
    assert (torch.get_num_threads(), threading.active_count()) == (3, before)
