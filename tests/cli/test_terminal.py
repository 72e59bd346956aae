"""Tables and progress lines in a terminal of limited width."""

import json
import re

import pytest
import torch
from rich.cells import cell_len

from rgbwfuse import progress
from rgbwfuse.cli.tables import format_leaderboard, format_table
from rgbwfuse.runtime.frame_scheduler import map_frames
from rgbwfuse.scoring.columns import DEVICE, MULTIPLY_ADDS, PARAMETERS, RUNTIME
from rgbwfuse.scoring.leaderboard import build_leaderboard
from rgbwfuse.scoring.results import Result
from rgbwfuse.scoring.table_text import format_cell
from tests.support import run_cli

TEAMS = [
    "Institute of Computational Imaging and Photography, run A",
    "x" * 90,
    "北京大学计算成像实验室" * 3,
    "[bold]:smile:",
]
COST = {RUNTIME: 12.345, DEVICE: "GPU", PARAMETERS: 123456789, MULTIPLY_ADDS: 4615321}


def make_run(seed, suffix):
    scores = {"PSNR": 35.1, "SSIM": 0.91, f"LPIPS{suffix}": 0.12, "KLD": 0.23, f"M4{suffix}": 57.3}
    frames = [
        {"scene": str(scene), "gain": gain}
        | {name: value * (1 - (seed + scene) / 97) for name, value in scores.items()}
        for scene in range(3)
        for gain in (24, 42)
    ]
    return Result(frames)


@pytest.mark.parametrize("width", [50, 80, 120])
@pytest.mark.parametrize("suffix", ["", "-unofficial"])
@pytest.mark.parametrize("run_count", [1, 3])
def test_the_leaderboard_fits_with_every_score(monkeypatch, width, suffix, run_count):
    monkeypatch.setenv("COLUMNS", str(width))
    runs = {team: [make_run(5 * index + seed, suffix) for seed in range(run_count)] for index, team in enumerate(TEAMS)}
    board = build_leaderboard(runs, {"late": "broken: " + "a long reason " * 12}, dict.fromkeys(TEAMS, COST))
    text = format_leaderboard(board)
    names = ["PSNR", "SSIM", f"LPIPS{suffix}", "KLD", f"M4{suffix}", *COST]
    if run_count == 1:
        names += [f"M4{suffix} low", f"M4{suffix} high"]
    assert max(map(cell_len, text.splitlines())) <= width
    assert {format_cell(name, row[name]) for row in board[:-1] for name in names} <= set(text.split())
    assert text.count("±") == (5 * len(TEAMS) if run_count > 1 else 0)
    assert "\N{HORIZONTAL ELLIPSIS}" not in text
    assert "[bold]:smile:" in text
    assert "late: broken: a long reason" in text


def test_a_wide_table_is_split_and_repeats_its_labels(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    values = {f"score {index}": 10.0 + index for index in range(15)}
    text = format_table([{"frames": "24 dB", **values}])
    assert max(map(cell_len, text.splitlines())) <= 80
    assert re.findall(r"\d+\.\d+", text) == [f"{value:.4f}" for value in values.values()]
    assert text.count("24 dB") == 2


@pytest.mark.slow
def test_methods_says_which_have_shipped_weights(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    shipped = {row["method"]: row["shipped weights"] for row in json.loads(run_cli("methods", "--json"))}
    lines = {line.split()[0]: line for line in run_cli("methods").splitlines()}
    assert [shipped[name] for name in ("classical", "lite", "live", "nafnet")] == [None, True, True, False]
    assert [lines[name].split()[-1] for name in ("lite", "nafnet")] == ["yes", "no"]
    assert max(map(cell_len, lines.values())) <= 80


@pytest.fixture
def read_stderr(monkeypatch, capsys):
    """Enable progress output with a line for every update, and return a function that reads it."""
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    for attribute in ("handlers", "propagate"):
        monkeypatch.setattr(progress.log, attribute, getattr(progress.log, attribute))
    level = progress.log.level
    progress.show_progress()
    progress._get_console.cache_clear()
    yield lambda: capsys.readouterr().err
    progress._get_console.cache_clear()
    progress.log.setLevel(level)


def test_the_percentage_and_the_count_agree(read_stderr):
    list(progress.track_progress("ab", "Fusing"))
    assert read_stderr().splitlines() == ["Fusing: 0% (0 of 2)", "Fusing: 50% (1 of 2)"]


def test_progress_counts_frames_and_not_batches(read_stderr, monkeypatch):
    monkeypatch.setattr("rgbwfuse.runtime.frame_scheduler._MAX_CONCURRENT_PIXELS", 2)
    map_frames(str, range(4), 1, torch.device("cpu"), "Scoring")
    assert read_stderr().splitlines() == ["Scoring: 0% (0 of 4)", "Scoring: 50% (2 of 4)"]


def test_a_log_line_erases_the_progress_bar_first(read_stderr, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    with progress.open_progress_bar("Training lite") as update:
        update(0.5, "step 3, loss -24.4206")
        progress.log.info("Step 3: validation")
    assert "\r\x1b[2KStep 3: validation\n" in read_stderr()


@pytest.mark.parametrize(("is_terminal", "separator"), [(True, "\n"), (False, " ")])
def test_a_log_line_wraps_between_words_only_in_a_terminal(read_stderr, monkeypatch, is_terminal, separator):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "20")
    parts = ["Sensor: black 64", "(from", "a-directory/with-a-long-name/sensor.toml)"]
    progress.log.info(" ".join(parts))
    assert read_stderr() == separator.join(parts) + "\n"
