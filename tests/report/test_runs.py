"""Several runs of one team, such as training seeds."""

import csv
import json
import statistics

import pytest
from scipy.stats import ttest_ind

import rgbwfuse
from rgbwfuse.scoring.columns import DEVICE, PARAMETERS, RUNTIME
from rgbwfuse.scoring.leaderboard import build_leaderboard
from rgbwfuse.scoring.results import Result
from rgbwfuse.scoring.runs import merge_run_costs
from tests.support import run_cli

from .pages import TEAMS

OPTIONS = ("--lpips", "none")


@pytest.fixture(scope="module")
def run_paths(entries):
    return [entries / TEAMS[2], entries / TEAMS[3]]


@pytest.fixture(scope="module")
def run_results(run_paths, dataset):
    return [rgbwfuse.score(path, dataset, scorer=rgbwfuse.Scorer("none")) for path in run_paths]


@pytest.fixture(scope="module")
def ranking(tmp_path_factory, run_paths, entries, dataset):
    """Return the output directory and the printed table of a ranking of two runs against one."""
    out = tmp_path_factory.mktemp("runs")
    arguments = [*(f"Ours={path}" for path in run_paths), f"Other={entries / TEAMS[0]}"]
    return out, run_cli("rank", *arguments, "--truth", dataset, "--out", out, *OPTIONS)


def read_csv(path):
    return list(csv.DictReader(path.read_text("utf-8").splitlines()))


def compute_statistics(scores):
    scores = list(scores)
    return statistics.mean(scores), statistics.stdev(scores)


def rank(submissions, dataset, out):
    return rgbwfuse.rank(submissions, dataset, out, scorer=rgbwfuse.Scorer("none"), report=False)


@pytest.mark.parametrize("metric", ["PSNR", "SSIM", "KLD"])
def test_the_csv_has_one_row_with_the_mean_and_the_sample_std(ranking, run_results, metric):
    single_run, two_runs = read_csv(ranking[0] / "leaderboard.csv")
    expected = compute_statistics(result.mean[metric] for result in run_results)
    assert (float(two_runs[metric]), float(two_runs[f"{metric} std"])) == pytest.approx(expected)
    assert (two_runs["runs"], single_run["runs"], single_run[f"{metric} std"]) == ("2", "1", "")


def test_the_frame_table_keeps_every_run(ranking, run_results):
    rows = [row for row in read_csv(ranking[0] / "frames.csv") if (row["team"], row["run"]) == ("Ours", "2")]
    assert [float(row["PSNR"]) for row in rows] == pytest.approx([row["PSNR"] for row in run_results[1].frames])


def test_the_terminal_and_latex_show_the_std(ranking, run_results):
    out, printed = ranking
    mean, std = compute_statistics(result.mean["PSNR"] for result in run_results)
    assert {f"{mean:.2f}", f"±{std:.2f}"} <= set(printed.split())
    assert rf"2 & Ours & 2 & {mean:.2f} {{\scriptsize$\pm${std:.2f}}} &" in (out / "leaderboard.tex").read_text()


@pytest.mark.parametrize("gain", [24, 42])
def test_the_gain_table_has_a_block_for_each_gain(ranking, run_results, gain):
    table = (ranking[0] / "leaderboard-gains.tex").read_text()
    mean, std = compute_statistics(result.by_gain[gain]["PSNR"] for result in run_results)
    assert rf"{gain} dB & Ours & {mean:.2f} {{\scriptsize$\pm${std:.2f}}} &" in table
    assert f"\\hline\n{gain} dB & Other & \\textbf{{" in table


def test_the_report_shows_the_std_and_the_first_run(chromium, ranking, run_results):
    chromium.open((ranking[0] / "report.html").as_uri())
    mean, std = compute_statistics(result.mean["PSNR"] for result in run_results)
    first_run_psnr = {f"PSNR\xa0{row['PSNR']:.2f}\xa0dB" for row in run_results[0].frames}
    assert chromium.find_element("#board tbody tr:last-child td.key", "node.textContent") == f"{mean:.2f}±\xa0{std:.2f}"
    assert chromium.find_elements("#panels bdi") == ["Ground truth", "Noisy input", "Other", "Ours"]
    assert chromium.find_element("#panels figure:last-child figcaption span", "node.textContent") in first_run_psnr


def test_a_late_run_joins_a_format_2_ranking(run_paths, run_results, dataset, tmp_path, renders):
    expected = rank({"Ours": run_paths}, dataset, tmp_path / "together")
    assert [result.mean for result in expected.runs["Ours"]] == [pytest.approx(result.mean) for result in run_results]
    assert expected.results["Ours"].mean["PSNR"] == pytest.approx(expected.board[0]["PSNR"])

    rank({"Ours": run_paths[0]}, dataset, tmp_path / "late")
    path = tmp_path / "late/.ranking.json"
    scores = json.loads(path.read_text())["scores"]
    path.write_text(
        json.dumps({"format": 2, "teams": {"Ours": str(run_paths[0])}, "named": ["Ours"], "scores": scores})
    )
    renders.clear()
    assert rank([f"Ours={run_paths[1]}"], dataset, tmp_path / "late").board == expected.board
    assert len(renders) == len(run_results[1].frames)


def test_a_broken_run_breaks_its_team(run_paths, dataset, tmp_path):
    ranking = rank({"Ours": [run_paths[0], tmp_path / "absent.zip"], "Other": run_paths[1]}, dataset, tmp_path / "out")
    assert ranking.broken == {"Ours": "broken: run 2, absent.zip: No such file or directory"}
    assert list(ranking.results) == ["Other"]


@pytest.mark.parametrize("gap", [0.5, 1.5, 2.0, 4.0])
@pytest.mark.parametrize("worse_offsets", [(0.0,), (-0.3, 0.1, 0.2)])
def test_teams_are_separated_only_beyond_the_variance_of_their_runs(gap, worse_offsets):
    def make_runs(offsets):
        return [
            Result([{"scene": str(m4), "gain": 24, "M4": m4 + offset} for m4 in (40, 50, 60)]) for offset in offsets
        ]

    better_offsets = [gap - 0.6, gap, gap + 0.6]
    board = build_leaderboard({"better": make_runs(better_offsets), "worse": make_runs(worse_offsets)}, {})
    assert bool(board[0]["note"]) == (ttest_ind(better_offsets, worse_offsets).pvalue > 0.05)


def test_a_team_without_runs_is_rejected(dataset, tmp_path):
    with pytest.raises(rgbwfuse.RgbwError, match="Ours: has no runs"):
        rank({"Ours": []}, dataset, tmp_path / "out")


@pytest.mark.parametrize(
    ("second_cost", "expected"),
    [
        ({RUNTIME: 3.0, DEVICE: "CPU", PARAMETERS: 9}, {RUNTIME: 2.0, DEVICE: "CPU", PARAMETERS: 9}),
        ({RUNTIME: 3.0, DEVICE: "GPU", PARAMETERS: 9}, {PARAMETERS: 9}),
        ({DEVICE: "CPU", PARAMETERS: 8}, {DEVICE: "CPU"}),
    ],
)
def test_runs_keep_the_costs_that_they_agree_on(second_cost, expected):
    assert merge_run_costs([{RUNTIME: 1.0, DEVICE: "CPU", PARAMETERS: 9}, second_cost]) == expected
