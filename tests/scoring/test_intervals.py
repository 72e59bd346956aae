"""The leaderboard's 95% means 95%, however few the scenes."""

import subprocess
import sys

import numpy as np
import pytest

from rgbwfuse.scoring.leaderboard import build_leaderboard
from rgbwfuse.scoring.results import Result

TRIAL_COUNT = 2000  # the coverage's standard error is then 0.005


def make_runs(m4s):
    """Return one run with the (scenes, gains) scores `m4s`."""
    frames = [
        {"scene": f"s{scene}", "gain": (24, 42)[gain], "M4": float(m4)} for (scene, gain), m4 in np.ndenumerate(m4s)
    ]
    return [Result(frames)]


@pytest.mark.parametrize("scenes", [3, 5, 15])
def test_intervals_cover_the_truth_and_equal_teams_stay_together(scenes):
    rng, covered, together = np.random.default_rng(scenes), [], []
    for _ in range(TRIAL_COUNT):
        difficulty = rng.normal(50, 8, (scenes, 1))
        results = {team: make_runs(difficulty + rng.normal(0, 2, (scenes, 2))) for team in "ab"}
        board = build_leaderboard(results, {})
        covered += [row["M4 low"] <= 50 <= row["M4 high"] for row in board if row["team"] == "a"]
        together.append(bool(board[0]["note"]))
    assert np.mean(covered) == pytest.approx(0.95, abs=0.02)
    assert np.mean(together) == pytest.approx(0.95, abs=0.02)


def test_notes_name_the_team_and_keep_a_reason_as_given():
    base = np.array([[40.0], [50], [60], [45]])
    results = {"far": make_runs(base + 5), "twin": make_runs(base), "北京队": make_runs(base)}
    results["twin"][0].frames.reverse()
    board = build_leaderboard(results, {"late": "late.zip: is empty"})
    assert [row["note"] for row in board] == ["", "not separated from 北京队", "", "late.zip: is empty"]


def test_scenes_are_paired_by_name():
    base = np.array([[40.0], [50], [60], [45]])
    behind = [Result(make_runs(base - 1)[0].frames[::-1])]
    assert build_leaderboard({"ahead": make_runs(base), "behind": behind}, {})[0]["note"] == ""


def test_one_scene_gives_no_interval_and_separates_nobody():
    first = build_leaderboard({"a": make_runs([[50, 40]]), "b": make_runs([[20, 10]])}, {})[0]
    assert (first["M4 low"], first["M4 high"], first["note"]) == (None, None, "not separated from b")


def test_the_slow_statistics_package_is_not_imported():
    code = "import sys, rgbwfuse.scoring.leaderboard; sys.exit('scipy.stats' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
