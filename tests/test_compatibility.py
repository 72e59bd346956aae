"""What earlier releases wrote still opens. In `released/`, the ungated lite is by 0.3.0 and the rest by 0.1.0."""

import json

import numpy as np
import pytest

import rgbwfuse
from rgbwfuse.training.recipe import load_recipe
from tests.support import (
    FAST_TRAINING_SETTINGS,
    PROFILE,
    ROOT,
    copy_directory,
    make_synthetic_pair,
    run_cli,
    run_cli_expecting_error,
)

RELEASED = ROOT / "tests/released"


@pytest.fixture
def directory(tmp_path):
    result, truth = make_synthetic_pair()
    for number in (1, 2):
        rgbwfuse.write_bin(tmp_path / f"set/GT_bayer/s_{number}.bin", truth + number)
        rgbwfuse.write_profile(tmp_path / f"set/ImgInfo/s_{number}.xml", PROFILE)
        for gain in (24, 42):
            rgbwfuse.write_bin(tmp_path / f"first/s_{number}_{gain}db.bin", result)
    copy_directory(RELEASED / "run", tmp_path / "run")
    (tmp_path / "ranking").mkdir()
    texts = {"ranking.json": "ranking/.ranking.json", "run/settings.toml": None, "run/scenes.csv": None}
    for name, target in texts.items():
        (tmp_path / (target or name)).write_bytes((RELEASED / name).read_bytes().replace(b"FOLDER", bytes(tmp_path)))
    return tmp_path


def test_a_checkpoint_gives_its_results(directory):
    planes = [plane[:34, :50] for plane in make_synthetic_pair()]
    expected = json.loads((RELEASED / "results.json").read_text())
    assert np.abs(rgbwfuse.fuse(*planes, directory / "run")[::11, ::7] - np.array(expected["run"])).max() <= 1
    assert np.abs(planes[0][::11, ::7] - np.array(expected["run"])).max() > 1


@pytest.mark.parametrize(("name", "version"), [("lite", 1), ("lite-ungated", 3)])
def test_earlier_designs_of_lite_give_their_results_and_train_on(name, version, photos, tmp_path):
    planes, weights = [plane[:34, :50] for plane in make_synthetic_pair()], RELEASED / f"{name}.safetensors"
    expected = np.array(json.loads((RELEASED / "results.json").read_text())[name])
    for fuser in (rgbwfuse.load_fuser(weights), rgbwfuse.load_fuser("lite", weights)):
        fused = rgbwfuse.fuse(*planes, fuser, noise=rgbwfuse.NoiseModel(2, 40))
        assert np.abs(fused[::11, ::7] - expected).max() <= 1 < np.abs(planes[0][::11, ::7] - expected).max()
    rgbwfuse.train("lite", tmp_path / "run", photos, settings=FAST_TRAINING_SETTINGS | {"init": weights})
    settings = tmp_path / "run/settings.toml"
    old_settings = settings.read_text().replace('"lite-v1"', '"lite"').replace("gated = false", "")
    settings.write_text(old_settings.replace("format = 4", f"format = {version}"))
    assert rgbwfuse.resume(tmp_path / "run", settings={"steps": 5}).step == 5


def test_a_run_resumes_and_its_settings_train_again(directory):
    assert load_recipe(directory / "run/settings.toml").data.track == "fusion"
    assert rgbwfuse.resume(directory / "run", settings={"steps": 5}).log[-1]["step"] == 5
    again = ["train", directory / "run/settings.toml", "--steps", 1, "--out"]
    run_cli(*again, directory / "copy")
    assert (directory / "copy/model.safetensors").is_file()


def test_a_ranking_takes_a_new_team_without_scoring_the_old_one(directory, renders):
    second = copy_directory(directory / "first", directory / "second")
    rgbwfuse.write_bin(second / "s_1_24db.bin", make_synthetic_pair()[1])
    ranking = rgbwfuse.rank(
        [second], directory / "set", directory / "ranking", scorer=rgbwfuse.Scorer("none"), report=False
    )
    assert [row["team"] for row in ranking.board] == ["second", "first"]
    assert make_synthetic_pair()[0].tobytes() not in renders


def test_files_of_a_later_format_say_so(directory):
    later = {"r.toml": 'format = 5\nmethod = "x"\nnew = 1', "n.json": '{"format": 3}', "s.toml": "format = 4"}
    for name, text in (later | {"ranking/.ranking.json": '{"format": 99}'}).items():
        (directory / name).write_text(text)
    for arguments in (
        ["train", directory / "r.toml", "--out", directory / "x"],
        ["synth", directory / "set", "--noise", directory / "n.json", "--out", directory / "x"],
        ["check", directory / "set", "--sensor", directory / "s.toml"],
        ["rank", directory / "first", "--truth", directory / "set", "--lpips", "none", "--out", directory / "ranking"],
    ):
        assert "a newer release wrote it" in run_cli_expecting_error(*arguments)
