import csv
import json
import shutil

import numpy as np
import pytest

import rgbwfuse
from rgbwfuse.metrics.scores import select_ranking_metric
from rgbwfuse.scoring.leaderboard import build_leaderboard
from rgbwfuse.scoring.results import Result
from tests.support import copy_directory, run_cli, run_cli_expecting_error

NAMES = ["<script>alert(1)<", "=1+1", "中文 队_a|b&c"]


@pytest.fixture(scope="module")
def ranking(tmp_path_factory, dataset, submission):
    directory = tmp_path_factory.mktemp("ranking")
    paths = [
        copy_directory(submission, directory / NAMES[0]),
        copy_directory(dataset / "input", directory / NAMES[1]),
        directory / f"{NAMES[2]}.zip",
    ]
    rgbwfuse.fuse_dataset(dataset, paths[2])
    (directory / "late.zip").write_text("not a zip")
    run_cli("rank", *paths, directory / "late.zip", "--truth", dataset, "--out", directory / "out")
    return directory / "out"


def test_names_stay_text_and_a_broken_submission_is_listed(ranking):
    rows = list(csv.DictReader((ranking / "leaderboard.csv").read_text("utf-8").splitlines()))
    assert [row["team"] for row in rows] == [NAMES[2], NAMES[0], "'=1+1", "late"]
    assert (
        rows[3]["note"].startswith("broken: late.zip: is not a readable zip")
        and rows[3][select_ranking_metric(rows[3])] == ""
    )
    assert json.loads((ranking / "leaderboard.json").read_text())[2]["team"] == "=1+1"
    markdown, latex = ((ranking / f"leaderboard.{suffix}").read_text("utf-8") for suffix in ("md", "tex"))
    assert "&lt;script&gt;" in markdown and r"队\_a\|b&amp;c" in markdown
    assert r"\textless{}script" in latex and r"队\_a\textbar{}b\&c" in latex
    assert "<script>alert" not in (ranking / "report.html").read_text("utf-8")


def test_truth_is_rendered_once_and_a_new_submission_alone_is_scored(
    dataset, submission, tmp_path, empty_cache, renders
):
    noisy = dataset / "input"
    rgbwfuse.fuse_dataset(dataset, tmp_path / "new")
    empty_cache.write_text("no cache can be kept here")
    whole = rgbwfuse.rank([submission, noisy, tmp_path / "new"], dataset, tmp_path / "whole")
    assert len(renders) == len(set(renders)) == 3 + 3 * 6
    empty_cache.unlink()
    rgbwfuse.rank([submission, noisy], dataset, tmp_path / "out")
    renders.clear()
    assert rgbwfuse.rank([tmp_path / "new"], dataset, tmp_path / "out").board == whole.board
    assert len(renders) == 6
    assert "--force" in run_cli_expecting_error("rank", submission, "--truth", dataset, "--out", tmp_path / "out")
    later = copy_directory(submission, tmp_path / "later")
    assert "have changed" in run_cli_expecting_error(
        "rank", later, "--truth", dataset, "--out", tmp_path / "out", "--lpips", "none"
    )
    shutil.copy(submission / "rgbw_001_halfres_24db.bin", tmp_path / "new")
    renders.clear()
    assert (
        rgbwfuse.rank([tmp_path / "new"], dataset, tmp_path / "out", force=True).results["new"] != whole.results["new"]
    )


def test_the_separation_is_paired():
    rng = np.random.default_rng(0)
    base, noise = rng.normal(50, 10, 20), rng.normal(0, 2, 20)
    scores = {"clear": base + 0.5, "close": base, "behind": base + noise - noise.mean() - 0.05}
    results = {
        team: [Result([{"scene": str(index), "gain": 24, "M4": m4} for index, m4 in enumerate(row)])]
        for team, row in scores.items()
    }
    board = build_leaderboard(results, {})
    assert [(row["team"], bool(row["note"])) for row in board] == [("clear", False), ("close", True), ("behind", False)]
    assert board[0]["M4 high"] - board[0]["M4 low"] == pytest.approx(3.92 * base.std() / 20**0.5, rel=0.1)
