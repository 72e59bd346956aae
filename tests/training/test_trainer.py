import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import rgbwfuse
from rgbwfuse.formats.tensors import read_tensors
from rgbwfuse.networks.checkpoint import load_model
from rgbwfuse.training.optimizers import compute_learning_rate
from rgbwfuse.training.recipe import Optimizer, load_recipe
from tests.support import (
    BASELINE_NAMES,
    COMMAND,
    FAST_TRAINING_SETTINGS,
    ROOT,
    as_options,
    copy_directory,
    read_directory_files,
    run_cli,
    run_cli_expecting_error,
)


def compute_max_difference(first, second, name="last.safetensors"):
    actual, expected = load_file(first / name), load_file(second / name)
    assert actual.keys() == expected.keys()
    return max((actual[key] - expected[key]).abs().max().item() for key in actual)


@pytest.mark.slow
def test_a_run_learns_validates_on_unseen_scenes_and_records_itself(photos, tmp_path, real_alexnet):
    settings = {"steps": 250, "data.patch": 32, "validation.patches": 4, "validation.patch": 64, "tensorboard": True}
    trained = rgbwfuse.train("nafnet", tmp_path, photos, settings=settings | {"validation.lpips": "alex"})
    assert trained.best["PSNR"] > trained.noisy["PSNR"] + 2
    assert trained.best["M4"] == max(row.get("M4", 0) for row in trained.log)
    names = {"settings.toml", "model.safetensors", "last.safetensors", "state.safetensors", "log.csv", "curves.png"}
    assert {path.name for path in tmp_path.iterdir()} == names | {"scenes.csv", "tensorboard", ".rgbwfuse.json"}
    scenes = (tmp_path / "scenes.csv").read_text()
    assert (scenes.count(",validation"), scenes.count(",training"), scenes.count("0.png")) == (1, 2, 1)
    assert load_recipe(tmp_path / "settings.toml").network["width"] == 24
    before = read_directory_files(tmp_path)
    assert "--force" in run_cli_expecting_error("train", "nafnet", "--data", photos, "--out", tmp_path)
    assert "nowhere" in run_cli_expecting_error(
        "train", "nafnet", "--data", tmp_path / "nowhere", "--out", tmp_path, "--force"
    )
    assert read_directory_files(tmp_path) == before


@pytest.mark.parametrize("name", BASELINE_NAMES)
def test_each_recipe_trains(name, photos, dataset, tmp_path):
    small = {"size": "small", "compile": "false", "data.generated": 0, "optimizer.accumulate": 2}
    run_cli(
        "train",
        ROOT / f"baselines/{name}.toml",
        "--data",
        photos,
        "--data",
        dataset,
        "--out",
        tmp_path,
        *as_options(FAST_TRAINING_SETTINGS | small),
    )
    network, info = load_model(tmp_path)
    assert (info.method, info.step) == (name, 4) and network.tail.weight.abs().sum() > 0


@pytest.mark.parametrize(
    "settings",
    [
        {"loss.raw": {"l1": 1, "charbonnier": 1}},
        {"loss.isp": {"l1": 1, "ssim": 1, "lpips": 1}, "loss.demosaic": "net"},
        {"precision": "bfloat16"},
        {"precision": "float16", "loss.raw": {"l1": 0.01}},
    ],
    ids=str,
)
def test_every_loss_and_precision_moves_the_weights(settings, photos, tmp_path):
    rgbwfuse.train("dual-branch", tmp_path, photos, settings=FAST_TRAINING_SETTINGS | {"steps": 2} | settings)
    assert load_model(tmp_path)[0].tail.weight.abs().sum() > 0


def test_the_summary_line_names_the_noise_profile_without_its_repr(photos, tmp_path):
    rgbwfuse.write_sensor(
        tmp_path / "sensor.toml", replace(rgbwfuse.read_sensor("fusion"), noise=rgbwfuse.read_noise("mipi"))
    )
    arguments = ["--data", photos, "--out", tmp_path / "run", "--sensor", tmp_path / "sensor.toml"]
    output = run_cli("train", "nafnet", *arguments, *as_options(FAST_TRAINING_SETTINGS), stream="stderr")
    assert "noise: simulated from the sensor's profile" in output
    assert "NoiseProfile(" not in output


def test_a_run_starts_from_a_checkpoint(photos, tmp_path):
    rgbwfuse.train("nafnet", tmp_path / "a", photos, settings=FAST_TRAINING_SETTINGS)
    rgbwfuse.train(
        "nafnet",
        tmp_path / "b",
        photos,
        settings=FAST_TRAINING_SETTINGS | {"init": tmp_path / "a", "optimizer.lr": 1e-9, "seed": 5},
    )
    assert compute_max_difference(tmp_path / "a", tmp_path / "b") < 1e-6


def test_the_default_patch_grows_to_the_networks_multiple(photos, tmp_path):
    settings = {"steps": 1, "data.batch": 1, "validation.patches": 0, "network.window": 12}
    rgbwfuse.train("hauformer", tmp_path, photos, settings=settings)
    assert load_model(tmp_path)[1].patch == 96


def test_learning_rate_schedules():
    def compute_rates(**settings):
        return [
            compute_learning_rate(Optimizer(lr=1, **{"warmup": 0} | settings), progress)
            for progress in (0, 0.25, 0.5, 1)
        ]

    assert compute_rates(schedule="cosine", final_lr=0.2) == pytest.approx([1, 0.8828, 0.6, 0.2], abs=1e-4)
    assert compute_rates(schedule="halve", milestones=[0.2, 0.4]) == [1, 0.5, 0.25, 0.25]
    assert compute_rates(hold=0.5, warmup=0.5) == pytest.approx([0.01, 0.51, 1, 0])


@pytest.mark.parametrize(
    ("method", "stop", "workers"),
    [("nafnet", signal.SIGKILL, 0), ("tests.support:OwnNet", signal.SIGTERM, 2), ("lite", signal.SIGINT, 0)],
)
@pytest.mark.slow
def test_a_killed_run_resumes_bit_for_bit(method, stop, workers, photos, tmp_path):
    settings = FAST_TRAINING_SETTINGS | {
        "steps": 40 if workers == 0 else 400,
        "data.workers": workers,
        "save_seconds": 0 if stop == signal.SIGKILL else 0.1,
    }
    command = [*COMMAND, "train", method, "--data", photos, "--out", tmp_path / "cut", *as_options(settings)]
    with subprocess.Popen(
        command, cwd=ROOT / "tests", stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        while not (tmp_path / "cut/state.safetensors").exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.005)
        os.killpg(process.pid, stop)
        message = process.communicate()[1]
    step = read_tensors(tmp_path / "cut/state.safetensors")[1]["step"]
    assert process.returncode and 0 < step < settings["steps"] and "Traceback" not in message
    assert stop == signal.SIGKILL or f"Saved at step {step}" in message
    run_cli("train", "--resume", tmp_path / "cut")
    rgbwfuse.train(method, tmp_path / "whole", photos, settings=settings | {"data.workers": 0, "save_seconds": 60})
    assert compute_max_difference(tmp_path / "cut", tmp_path / "whole", "state.safetensors") == 0
    assert [path.name for path in (tmp_path / "cut").glob(".*")] == [".rgbwfuse.json"]


def test_a_run_does_not_resume_on_changed_data(photos, tmp_path):
    directory = copy_directory(photos, tmp_path / "photos")
    rgbwfuse.train("nafnet", tmp_path / "run", directory, settings=FAST_TRAINING_SETTINGS)
    (directory / "0.png").unlink()
    assert "scenes.csv" in run_cli_expecting_error("train", "--resume", tmp_path / "run", "--steps", 5)
    assert "5 steps" in run_cli("train", "--resume", tmp_path / "run", "--steps", 5, "--data", directory)


def test_a_nan_loss_leaves_the_last_checkpoint_whole(photos, tmp_path):
    settings = as_options(FAST_TRAINING_SETTINGS | {"network.fail_at": 3, "save_seconds": 0})
    assert "not finite at step 3" in run_cli_expecting_error(
        "train", "tests.support:OwnNet", "--data", photos, "--out", tmp_path, *settings
    )
    network, info = load_model(tmp_path, "tests.support:OwnNet")
    assert info.step == 2 and all(parameter.isfinite().all() for parameter in network.parameters())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_as_editors_save_it(tmp_path, encoding):
    path = tmp_path / "r.toml"
    path.write_bytes('method = "nafnet"\r\nsteps = 1e3\r\n[data]\r\nsources = "照片"\r\n'.encode(encoding))
    if encoding == "utf-16":
        with pytest.raises(rgbwfuse.RgbwError, match=r"r\.toml: .*UTF-8"):
            load_recipe(path)
        return
    assert (load_recipe(path).steps, load_recipe(path).data.sources) == (1000, (str(tmp_path / "照片"),))
    assert load_recipe(path, {"minutes": 2}).steps is None


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("optimizer.rate=1", "optimizer.rate: is not a known setting"),
        ("optimizer.lr=nan", "finite"),
        ("optimizer.lr=0,001", "optimizer.lr"),
        ("network.depth=3", "depth: is not a known setting"),
        ("data.patch=50", "multiple of 8"),
        ("loss.raw.ssim=1", "loss.raw.ssim"),
        ("optimizer.accumulate=3", "multiple of 3"),
        ("steps", "key=value"),
    ],
)
def test_a_bad_setting_is_named(setting, cause, photos, tmp_path):
    assert cause in run_cli_expecting_error(
        "train", "nafnet", "--data", photos, "--out", tmp_path / "run", "--set", setting
    )
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_two_processes_equal_one(photos, dataset, tmp_path):
    def run_torchrun(*arguments):
        launcher = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            "--nproc-per-node=2",
        ]
        done = subprocess.run(
            [*launcher, *COMMAND[1:], *map(str, arguments)], capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    settings = FAST_TRAINING_SETTINGS | {"validation.patches": 2, "validation.patch": 32}
    for launch, name in ((run_cli, "one"), (run_torchrun, "two")):
        launch("train", "nafnet", "--data", photos, "--out", tmp_path / name, *as_options(settings))
        launch("fuse", dataset, "--method", tmp_path / name, "--out", tmp_path / f"{name}.zip")
        printed = launch("score", tmp_path / f"{name}.zip", "--truth", dataset, "--json", "--out", tmp_path / name)
        assert json.loads(printed) == json.loads((tmp_path / name / "scores.json").read_text())
    assert compute_max_difference(tmp_path / "one", tmp_path / "two") < 1e-4
    single, distributed = (json.loads((tmp_path / name / "scores.json").read_text()) for name in ("one", "two"))
    assert single == pytest.approx(distributed, rel=1e-3)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_agrees_with_the_cpu(dataset, submission, tmp_path):
    cpu, cuda = (
        rgbwfuse.score(submission, dataset, scorer=rgbwfuse.Scorer(device=name)).mean for name in ("cpu", "cuda")
    )
    assert cuda == pytest.approx(cpu, rel=2e-4, abs=5e-5)
