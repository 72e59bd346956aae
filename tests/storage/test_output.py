"""No command overwrites an input or a file that it did not write."""

import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import example, given, settings
from hypothesis import strategies as st

import rgbwfuse
from rgbwfuse.cli import main
from rgbwfuse.storage.atomic_write import open_output_file
from rgbwfuse.storage.output_directory import lock_output_directory
from tests.support import (
    COMMAND,
    FAST_TRAINING_SETTINGS,
    ROOT,
    as_options,
    copy_directory,
    read_directory_files,
    run_cli,
    run_cli_expecting_error,
)
from tests.videos import make_panning_frames, write_video

TRAIN = ["train", "nafnet", *as_options(FAST_TRAINING_SETTINGS | {"steps": 1, "network.width": 4})]
PAIR = [f"set/input/train_RGBW_half_input_24dB/rgbw_001_halfres_24db_Dbin{plane}.bin" for plane in "BC"]
SCORING = ["--truth", "set", "--gains", 24, "--lpips", "none"]
# Each command with its inputs in the working directory, and the name of its output if that is one file.
WRITERS = {
    "fuse": (["fuse", "set", "--method", "model.safetensors"], None),
    "fuse-zip": (["fuse", "set", "--method", "model.safetensors"], "out.zip"),
    "fuse-pair": (["fuse", *PAIR, "--method", "model.safetensors"], "out.bin"),
    "fuse-video": (["fuse", "set", "--video", "--method", "model.safetensors"], None),
    "fuse-preview": (["fuse", "set", "--video", "--method", "model.safetensors"], "out.mp4"),
    "view": (["view", "set/GT_bayer", "--demosaic", "bilinear"], None),
    "synth": (["synth", "photos"], None),
    "synth-video": (["synth", "video.mp4"], None),
    "calibrate": (["calibrate", "set"], None),
    "score": (["score", "entry", *SCORING, "--no-report"], None),
    "rank": (["rank", "entry", *SCORING, "--no-report"], None),
    "compare": (["compare", "photos", "photos", "--lpips", "none"], None),
    "train": ([*TRAIN, "--data", "photos", "--init", "model.safetensors"], None),
    "curves": (["curves", "run"], "out.png"),
    "bundle": (["bundle", "set"], "out.zip"),
    "export": (["export", "tests.support:OwnNet", "--weights", "own.pth"], "out.onnx"),
    "demo": (["demo", "--minutes", 0.001], None),
}
SLOW_WRITERS = ("demo", "export", "calibrate", "bundle")
FOREIGN_FILES = [
    *("readme.txt", "input/thesis.docx", "GT_bayer/notes.txt", "sources.csv", "sensor.toml", "frames.csv"),
    *("scores.txt", "report.html", "leaderboard.csv", "noise.json", "log.csv", "settings.toml", "curves.png"),
    *("rgbw_001_halfres.png", "rgbw_001_halfres_24db.bin", "dataset/thesis.docx", "run/log.csv", "entries", "input"),
]
NON_CONFLICTING_FILES = [
    "input/thesis.docx",
    "dataset/thesis.docx",
    "ranking/notes.txt",
    "tensorboard/notes.txt",
    ".partial-mine",
]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, dataset, submission, photos):
    import torch

    from tests.support import OwnNet

    directory = tmp_path_factory.mktemp("inputs")
    for name, source in {"set": dataset, "entry": submission, "photos": photos}.items():
        copy_directory(source, directory / name)
    write_video(directory / "video.mp4", make_panning_frames(2))
    run_cli(*TRAIN, "--data", photos, "--out", directory / "trained")
    shutil.copy(directory / "trained/model.safetensors", directory)
    torch.save(OwnNet().state_dict(), directory / "own.pth")
    return directory


@pytest.fixture
def workspace(inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(copy_directory(inputs, tmp_path / "here"))
    return Path()


def run_cli_unchecked(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def test_every_writing_command_is_covered():
    writing = {name for name, command in main.commands.items() if "force" in [item.name for item in command.params]}
    assert writing == {arguments[0] for arguments, _ in WRITERS.values()}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name in SLOW_WRITERS else name for name in WRITERS]
)
def test_foreign_files_and_inputs_survive_every_command(name, inputs, tmp_path_factory, monkeypatch, request):
    if name == "bundle":
        request.getfixturevalue("real_alexnet")
    monkeypatch.setattr("rgbwfuse.workflows.demo._TEST_PHOTOS", ("page.png",))  # the smallest, for speed
    monkeypatch.setattr("rgbwfuse.workflows.demo._TRAINING_PHOTOS", ("chelsea.png", "camera.png"))
    arguments, output_name = WRITERS[name]
    arguments = ["trained" if argument == "run" else argument for argument in arguments]

    @settings(max_examples=1 if name in ("demo", "export", "bundle") else 5)
    @given(
        st.lists(st.sampled_from(FOREIGN_FILES), min_size=1, max_size=4),
        st.sampled_from([".", "set", "photos", "entry"]),
    )
    @example(NON_CONFLICTING_FILES, "new")
    def check(foreign, out):
        monkeypatch.chdir(copy_directory(inputs, tmp_path_factory.mktemp("work") / "here"))
        for path in (Path(out, item) for item in foreign):
            if not any(parent.is_file() for parent in path.parents) and not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text("mine")
        before = read_directory_files(Path())
        if arguments[0] == "fuse" and out == "entry":  # an earlier result of this command, and no input of it
            before = {key: data for key, data in before.items() if data == b"mine" or not key.startswith("entry")}
        exit_codes = [
            run_cli_unchecked(*arguments, "--out", Path(out, output_name or ""), *force).exit_code
            for force in ([], ["--force"])
        ]
        after = read_directory_files(Path())
        assert {key: after.get(key) for key in before} == before
        assert exit_codes == [0, 0] or foreign != NON_CONFLICTING_FILES
        assert exit_codes != [0, 1]

    check()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([*TRAIN, "--data", "photos", "--init", "trained", "--out", "trained"], "is an input"),
        (["export", "trained", "--out", "trained/model.safetensors"], ".onnx"),
        (["fuse", *PAIR, "--method", "m.bin", "--out", "m.bin"], "is an input"),
        (["fuse", *PAIR, "--out", "link.bin"], "is an input"),
        (["synth", "made/GT_bayer", "--out", "made"], "is an input"),
        (["synth", "made/frames", "--out", "made"], "is an input"),
        (["fuse", "set", "--out", "photos/0.png"], "is a file"),
        (["fuse", "set", "--out", "entry"], "has changed since"),
    ],
)
def test_force_never_replaces_an_input_or_an_edited_file(arguments, cause, workspace):
    shutil.copy("model.safetensors", "m.bin")
    os.link(PAIR[0], "link.bin")
    run_cli("synth", "photos/0.png", "--out", "made")
    copy_directory(next(workspace.glob("made/GT_bayer/*")), "made/frames")
    Path("entry/readme.txt").write_text("my own description")
    before = read_directory_files(workspace)
    assert cause in run_cli_expecting_error(*arguments, "--force")
    assert read_directory_files(workspace) == before


def test_a_forced_run_keeps_the_old_model_until_it_has_a_new_one(workspace):
    before, arguments = (
        read_directory_files(workspace / "trained"),
        ["train", "tests.support:OwnNet", "--data", "photos", "--out", "trained"],
    )
    assert "not finite" in run_cli_expecting_error(
        *arguments, "--force", *as_options(FAST_TRAINING_SETTINGS | {"network.fail_at": 2, "validation.times": 1})
    )
    assert read_directory_files(workspace / "trained") == before
    run_cli(*arguments, "--force", *as_options(FAST_TRAINING_SETTINGS))
    assert read_directory_files(workspace / "trained").keys() == before.keys()
    assert all(
        data != before[name]
        for name, data in read_directory_files(workspace / "trained").items()
        if name != "scenes.csv"
    )


def test_a_submission_holds_one_runs_frames(workspace):
    run_cli("fuse", "set", "--out", "entry", "--gains", 24, "--force")
    assert sorted(path.name[-8:] for path in workspace.glob("entry/*.bin")) == ["24db.bin"] * 3
    shutil.copy("entry/rgbw_001_halfres_24db.bin", "entry/rgbw_001_halfres_42db.bin")
    assert "another run's result" in run_cli_expecting_error("fuse", "set", "--out", "entry", "--gains", 24, "--force")


@pytest.mark.parametrize("out", ["set/submission.zip", "set/results", "set"])
def test_a_submission_inside_its_data_set_leaves_both_usable(out, workspace):
    for force in ([], ["--force"]):
        run_cli("fuse", "set", "--out", out, "--method", "model.safetensors", *force)
    assert "valid fusion dataset" in run_cli("check", "set")
    assert out == "set" or "valid fusion submission" in run_cli("check", out, "--inputs", "set")


def test_view_adds_images_and_keeps_the_earlier_ones(workspace):
    for number, force in ((1, []), (2, []), (2, ["--force"])):
        run_cli(
            "view",
            next(workspace.glob(f"set/GT_bayer/*/*00{number}*")),
            "--out",
            "png",
            "--demosaic",
            "bilinear",
            *force,
        )
    assert len(read_directory_files(workspace / "png")) == 2


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("name", ["rank", "train", "fuse"])
def test_a_locked_directory_rejects_a_second_writer(name, exists, workspace):
    if exists:
        Path("out").mkdir()
    with lock_output_directory("out", "score", force=False) as output:
        (output.staging_directory / "scores.txt").write_text("half done")
        assert "another command is writing" in run_cli_expecting_error(*WRITERS[name][0], "--out", "out")
        output.commit()
    assert read_directory_files(workspace / "out") == {"scores.txt": b"half done"}


def test_a_locked_file_rejects_a_second_writer_and_keeps_its_staging_file(workspace):
    with open_output_file("out/x.zip", force=False) as staging_path:
        staging_path.write_text("half done")
        assert "another command is writing" in run_cli_expecting_error("fuse", "set", "--out", "out/x.zip", "--force")
        run_cli(*TRAIN, "--data", "photos", "--out", "out")
    assert Path("out/x.zip").read_text() == "half done"


def test_force_does_not_replace_outputs_without_a_manifest(workspace):
    Path("entry/.rgbwfuse.json").unlink()
    before = read_directory_files(workspace / "entry")
    assert "not written by rgbwfuse" in run_cli_expecting_error(*WRITERS["fuse"][0], "--out", "entry", "--force")
    assert read_directory_files(workspace / "entry") == before


def test_a_run_without_a_manifest_resumes(workspace):
    Path("trained/.rgbwfuse.json").unlink()
    before = Path("trained/model.safetensors").read_bytes()
    run_cli("train", "--resume", "trained", "--steps", 3)
    assert Path("trained/model.safetensors").read_bytes() != before


def test_a_ranking_without_a_manifest_takes_a_new_team(workspace):
    run_cli(*WRITERS["rank"][0], "--out", "ranking")
    Path("ranking/.rgbwfuse.json").unlink()
    run_cli(
        "rank", copy_directory(workspace / "entry", workspace / "late"), *SCORING, "--no-report", "--out", "ranking"
    )
    leaderboard = Path("ranking/leaderboard.csv").read_text()
    assert "entry" in leaderboard
    assert "late" in leaderboard


def test_manifest_paths_outside_the_directory_are_ignored(workspace):
    Path("out").mkdir()
    Path("out/.rgbwfuse.json").write_text('{"format": 1, "files": {"../own.pth": ["fuse", null]}}')
    run_cli("fuse", "set", "--out", "out", "--method", "model.safetensors", "--force")
    assert Path("own.pth").exists()


@pytest.mark.slow
def test_sigterm_to_the_trainer_and_each_worker_saves(photos, tmp_path):
    options = as_options(FAST_TRAINING_SETTINGS | {"steps": 10**6, "data.workers": 2, "save_seconds": 0.1})
    command = [*COMMAND, "train", "tests.support:OwnNet", "--data", photos, "--out", tmp_path, *options]
    with subprocess.Popen(command, cwd=ROOT / "tests", stderr=subprocess.PIPE, text=True) as process:
        while not (tmp_path / "state.safetensors").exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        workers = subprocess.check_output(["ps", "-o", "pid=", "--ppid", str(process.pid)]).split()
        assert len(workers) >= 2
        for pid in [*map(int, workers), process.pid]:
            os.kill(pid, signal.SIGTERM)
            time.sleep(0.1)
        message = process.communicate(timeout=60)[1]
    assert process.returncode == 143 and "Saved at step" in message and "Traceback" not in message


def test_a_fuser_that_was_loaded_earlier_still_protects_its_checkpoint(workspace):
    shutil.copy("model.safetensors", "m.bin")
    with pytest.raises(rgbwfuse.RgbwError, match="is an input"):
        rgbwfuse.fuse_files(PAIR, "m.bin", rgbwfuse.load_fuser("m.bin"), force=True)
