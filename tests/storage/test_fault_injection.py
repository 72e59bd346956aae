"""Commands under resource limits, signals and invalid options."""

import json
import resource
import signal
import struct
import subprocess
import sys
import time

import pytest

import rgbwfuse
from rgbwfuse.cli import main
from rgbwfuse.metrics import backbones
from tests.support import (
    COMMAND,
    FAST_TRAINING_SETTINGS,
    as_options,
    read_directory_files,
    run_cli,
    run_cli_expecting_error,
    run_cli_subprocess,
)


@pytest.fixture
def commands(dataset, submission, photos):
    return {
        "fuse": ["fuse", dataset],
        "view": ["view", dataset, "--demosaic", "bilinear"],
        "synth": ["synth", photos],
        "calibrate": ["calibrate", dataset],
        "score": ["score", submission, "--truth", dataset],
        "rank": ["rank", submission, "--truth", dataset],
        "bundle": ["bundle", dataset],
        "train": ["train", "nafnet", "--data", photos, *as_options(FAST_TRAINING_SETTINGS)],
    }


@pytest.mark.parametrize("name", ["fuse", "view", "synth", "calibrate", "score", "rank", "bundle", "train"])
def test_a_full_disk_leaves_the_earlier_output_intact(name, commands, tmp_path, request):
    if name == "bundle":
        request.getfixturevalue("real_alexnet")
    arguments = [*commands[name], "--out", tmp_path / ("out.zip" if name == "bundle" else "out")]
    run_cli(*arguments)
    before, limits = read_directory_files(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    second_run = ["train", "--resume", tmp_path / "out", "--steps", 6] if name == "train" else [*arguments, "--force"]
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000 if name == "train" else 4096, limits[1]))
    try:
        message = run_cli_expecting_error(*second_run)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in message and ".partial" not in message
    changed = {path for path, data in read_directory_files(tmp_path).items() if before.get(path) != data}
    assert changed == ({"out/settings.toml"} if name == "train" else set())
    assert read_directory_files(tmp_path).keys() == before.keys()


@pytest.mark.parametrize(
    ("name", "signal_number"), [("fuse", signal.SIGKILL), ("score", signal.SIGKILL), ("fuse", signal.SIGTERM)]
)
@pytest.mark.slow
def test_a_killed_command_leaves_no_partial_output(name, signal_number, commands, tmp_path):
    with subprocess.Popen([*COMMAND, *commands[name], "--out", tmp_path / "out"], stderr=subprocess.DEVNULL) as process:
        while not list(tmp_path.glob(".partial-*")):
            assert process.poll() is None
            time.sleep(0.001)
        process.send_signal(signal_number)
    assert process.returncode and not (tmp_path / "out").exists()
    assert signal_number == signal.SIGKILL or not list(tmp_path.iterdir())
    run_cli(*commands[name], "--out", tmp_path / "out")


@pytest.mark.slow
def test_two_scorers_share_one_cache(commands, dataset, submission, empty_cache):
    processes = [subprocess.Popen([*COMMAND, *commands["score"], "--json"], stdout=subprocess.PIPE) for _ in range(2)]
    scores = [json.loads(process.communicate()[0]) for process in processes]
    assert scores[0] == scores[1] == pytest.approx(rgbwfuse.score(submission, dataset).mean)


def test_an_oversized_frame_is_rejected_without_reading_it(tmp_path):
    (tmp_path / "GT").mkdir()
    with (tmp_path / "GT/huge.bin").open("wb") as stream:
        stream.write(struct.pack("<HH", 40000, 40000))
        stream.truncate(4 + 2 * 40000**2)
    process = run_cli_subprocess(
        "check", tmp_path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
    )
    assert process.returncode == 1 and "huge.bin: 40000x40000 is over the limit of 256 megapixels" in process.stderr


def test_help_and_check_load_no_torch(dataset):
    code = "import sys; from rgbwfuse.cli import main\n"
    code += (
        "for a in (['--help'], ['check', sys.argv[1]]): main(a, standalone_mode=False)\nprint('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, dataset], text=True).endswith("dB\nFalse\n")


@pytest.mark.parametrize("name", main.commands)
def test_every_command_has_an_example(name):
    assert f"  rgbwfuse {name}" in run_cli(name, "--help")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--device", "abacus"], "abacus"),
        (["--pattern", "RGBG"], "not a Bayer pattern"),
        (["--black", 2000], "black < white"),
        (["--white", 255], "records cell"),
        (["--gains", "x"], "24,42"),
        (["--gains", "30"], "records 24, 42 dB, not 30"),
        (["--noise", "-1,3"], "negative"),
        (["--noise", "1.5"], "neither a noise profile"),
        (["--method", "best"], "neither a checkpoint"),
        (["--method", "no.such:Net"], "cannot be imported"),
        (["--grain", "nan"], "grain"),
    ],
)
def test_a_bad_option_is_named(options, cause, dataset, tmp_path):
    assert cause in run_cli_expecting_error("fuse", dataset, "--out", tmp_path / "out", *options)
    assert not list(tmp_path.iterdir())


def test_the_demo_ranks_by_psnr_with_no_network(tmp_path, monkeypatch):
    def raise_unavailable(*arguments):
        raise backbones.BackboneUnavailable("offline")

    monkeypatch.setattr(backbones, "locate_alexnet", raise_unavailable)
    monkeypatch.setattr(backbones, "locate_vgg", raise_unavailable)
    table = run_cli("demo", "--out", tmp_path, "--minutes", 0.02)
    assert table.splitlines()[2].split()[:2] == ["1", "lite"] and "M4" not in table and "classical" in table
    assert (tmp_path / "ranking/crops.png").stat().st_size > 100_000
