"""Runs that fail lose nothing and end promptly, and only an explicit request distributes work."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys

import pytest

import rgbwfuse
from rgbwfuse.networks.checkpoint import load_model
from rgbwfuse.runtime.distributed import DistributedContext
from rgbwfuse.simulation.patch_dataset import PatchDataset
from tests.support import FAST_TRAINING_SETTINGS, as_options, read_directory_files, run_cli, run_cli_expecting_error


@pytest.fixture
def torchrun_environment(monkeypatch):
    """The environment of rank 0 of 2. Joining the process group fails the test, instead of waiting for rank 1."""
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("torch.distributed.init_process_group", lambda *args, **kwargs: pytest.fail("joined torchrun"))


def test_library_calls_on_one_rank_do_all_of_their_work(dataset, submission, photos, tmp_path, request):
    scorer = rgbwfuse.Scorer("none", device="cpu")
    expected = rgbwfuse.score(submission, dataset, scorer=scorer).mean
    request.getfixturevalue("torchrun_environment")
    rgbwfuse.fuse_dataset(dataset, tmp_path / "fused", "classical", device="cpu")
    assert read_directory_files(tmp_path / "fused").keys() == read_directory_files(submission).keys()
    assert rgbwfuse.score(tmp_path / "fused", dataset, scorer=scorer).mean == pytest.approx(expected)
    assert rgbwfuse.train(
        "nafnet", tmp_path / "run", photos, settings=FAST_TRAINING_SETTINGS | {"steps": 1}, device="cpu"
    ).finished


TORCHRUN_SCRIPT = """
import json, pathlib, sys, torch, rgbwfuse
from rgbwfuse.runtime.distributed import DistributedContext

dataset, directory = map(pathlib.Path, sys.argv[1:])
torch.distributed.init_process_group("gloo")
rank, scorer = torch.distributed.get_rank(), rgbwfuse.Scorer("none", device="cpu")
gains, submission = [(24, 42)[rank]], directory / f"rank{rank}"
rgbwfuse.fuse_dataset(dataset, submission, "classical", gains=gains, device="cpu")
report = {"PSNR": rgbwfuse.score(submission, dataset, gains=gains, scorer=scorer).mean["PSNR"]}
with rgbwfuse.enable_distribution():
    report["size_inside"] = DistributedContext.join(scorer.device).size
report["size_after"] = DistributedContext.join(scorer.device).size
(directory / f"{rank}.json").write_text(json.dumps(report))
"""


@pytest.mark.slow
def test_each_rank_of_a_users_job_gets_its_own_result(dataset, submission, tmp_path):
    (tmp_path / "job.py").write_text(TORCHRUN_SCRIPT)
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    subprocess.run([sys.executable, *launcher, tmp_path / "job.py", dataset, tmp_path], check=True, timeout=300)
    for rank, gain in enumerate((24, 42)):
        scores = rgbwfuse.score(submission, dataset, gains=[gain], scorer=rgbwfuse.Scorer("none")).mean
        expected = {"PSNR": scores["PSNR"], "size_inside": 2, "size_after": 1}
        assert json.loads((tmp_path / f"{rank}.json").read_text()) == pytest.approx(expected, abs=0.01)


def test_a_cuda_graph_is_rejected_for_several_processes(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(DistributedContext, "join", lambda device: DistributedContext(0, 2))
    with pytest.raises(rgbwfuse.RgbwError, match="cuda_graph supports one process"):
        rgbwfuse.train("lite", tmp_path, photos, settings=FAST_TRAINING_SETTINGS | {"cuda_graph": True})


def kill_worker():
    os.kill(os.getpid(), signal.SIGKILL)


def raise_read_error():
    raise OSError("frames/3: is truncated")


@pytest.mark.skipif(sys.platform != "linux", reason="the workers inherit the patched dataset by fork")
@pytest.mark.parametrize(
    ("fail", "expected"), [(kill_worker, "ended with exit code -9"), (raise_read_error, "frames/3: is truncated")]
)
def test_a_failed_loader_worker_ends_the_run_and_the_other_workers(fail, expected, photos, tmp_path, monkeypatch):
    get_item = PatchDataset.__getitem__
    monkeypatch.setattr(
        PatchDataset, "__getitem__", lambda self, index: fail() if index == 48 else get_item(self, index)
    )
    options = as_options(FAST_TRAINING_SETTINGS | {"steps": 100, "data.workers": 2})
    message = run_cli_expecting_error("train", "tests.support:OwnNet", "--data", photos, "--out", tmp_path, *options)
    assert expected in message
    assert "Traceback" not in message
    assert multiprocessing.active_children() == []


@pytest.fixture
def earlier_run(photos, tmp_path):
    rgbwfuse.train("tests.support:OwnNet", tmp_path, photos, settings=FAST_TRAINING_SETTINGS)
    return tmp_path


def test_a_forced_run_that_diverges_after_a_save_keeps_the_earlier_run(earlier_run, photos):
    expected, settings = (
        read_directory_files(earlier_run),
        FAST_TRAINING_SETTINGS | {"network.fail_at": 2, "save_seconds": 0, "tensorboard": True},
    )
    with pytest.raises(rgbwfuse.RgbwError, match="not finite at step 2"):
        rgbwfuse.train("tests.support:OwnNet", earlier_run, photos, settings=settings, force=True)
    assert read_directory_files(earlier_run) == expected


def test_a_forced_run_that_is_stopped_replaces_the_earlier_run(earlier_run, photos):
    settings = FAST_TRAINING_SETTINGS | {"network.number": int(signal.SIGINT)}
    with pytest.raises(KeyboardInterrupt):
        rgbwfuse.train("tests.test_global_state:SignalingNetwork", earlier_run, photos, settings=settings, force=True)
    assert load_model(earlier_run, "tests.test_global_state:SignalingNetwork")[1].step == 2


def test_train_reports_the_sensor_and_the_noise(photos, tmp_path):
    output = run_cli(
        "train",
        "tests.support:OwnNet",
        "--data",
        photos,
        "--out",
        tmp_path,
        *as_options(FAST_TRAINING_SETTINGS),
        stream="stderr",
    )
    assert "(default preset fusion); 3 frames; noise: simulated from the default profile\n" in output


def test_the_log_has_the_throughput_and_the_wait_for_data(photos, tmp_path):
    rows = rgbwfuse.train("tests.support:OwnNet", tmp_path, photos, settings=FAST_TRAINING_SETTINGS).log
    duration = sum(FAST_TRAINING_SETTINGS["data.batch"] / row["patches_per_second"] for row in rows)
    assert duration == pytest.approx(rows[-1]["seconds"], rel=0.2, abs=0.1)
    assert all(0 < row["data_wait_fraction"] < 1 for row in rows[1:])
