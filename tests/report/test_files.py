"""Regions, figures, full frames, costs and teams' names, as files."""

import json
import logging
import shutil
import subprocess

import matplotlib
import numpy as np
import pytest
from PIL import Image
from scipy.spatial.distance import pdist

import rgbwfuse
from rgbwfuse.report import collector
from rgbwfuse.report.cost_plot import draw_cost_plot
from rgbwfuse.report.crop_figure import draw_crop_figure
from rgbwfuse.report.crops import CropRow
from rgbwfuse.report.fonts import FontFallback, encode_figure
from rgbwfuse.report.regions import Box, Region, parse_regions
from rgbwfuse.scoring.columns import PARAMETERS, RUNTIME
from rgbwfuse.scoring.table_text import HIGHER, LOWER, encode_latex
from rgbwfuse.scoring.teams import assign_team_names, parse_explicit_names
from tests.scoring.test_costs import FUSED_README
from tests.support import copy_directory, read_directory_files, run_cli, run_cli_expecting_error, write_zip

NO_LPIPS = ("--lpips", "none")


def test_costs_reach_every_table_and_the_plot(dataset, submission, tmp_path):
    good, noisy = copy_directory(submission, tmp_path / "good"), copy_directory(dataset / "input", tmp_path / "noisy")
    (good / "readme.txt").write_text(FUSED_README)
    write_zip(good, tmp_path / "good.zip", "deep/er/")
    (noisy / "README.TXT").write_text("runtime per image [s] : 5 ms\nCPU[1] / GPU[0] : 0")
    out = tmp_path / "out"
    printed = run_cli("rank", tmp_path / "good.zip", noisy, "--truth", dataset, "--out", out, *NO_LPIPS)
    for text in (printed, *((out / f"leaderboard.{kind}").read_text() for kind in ("csv", "md", "json", "tex"))):
        assert "self-reported" in text.lower() and all(figure in text for figure in ("0.24", "0.005", "976232", "GPU"))
    head, first, second = (line for line in (out / "leaderboard.tex").read_text().splitlines() if "&" in line)
    assert r"PSNR (dB) $\uparrow$" in head and r"runtime (s) $\downarrow$" in head
    assert first.startswith(r"1 & good & \textbf{") and first.endswith(r"976232 & 26376 & 0.240 & CPU \\")
    assert second.count("textbf") == 1 and second.endswith(r"-- & -- & \textbf{0.005} & GPU \\")
    assert (out / "cost.pdf").read_bytes().startswith(b"%PDF") and Image.open(out / "cost.png").width > 1000
    (noisy / "README.TXT").unlink()
    run_cli("rank", noisy, "--truth", dataset, "--out", out, "--force", *NO_LPIPS)
    assert not list(out.glob("cost.*")) and "runtime" not in (out / "leaderboard.csv").read_text()


def test_all_that_print_as_the_best_are_bold():
    rows = [{"PSNR": 30.001, "KLD": 0.2}, {"PSNR": 30.002, "KLD": 0.1}, {"PSNR": 9.0, "KLD": None}]
    assert encode_latex([rows], {"PSNR": HIGHER, "KLD": LOWER}).splitlines()[4:7] == [
        r"\textbf{30.00} & 0.2000 \\",
        r"\textbf{30.00} & \textbf{0.1000} \\",
        r"9.00 & -- \\",
    ]


def test_the_plot_puts_each_team_at_its_cost():
    board = [
        {"rank": 1, "team": r"$\oops$", "M4": 50.0, RUNTIME: 2.0, PARAMETERS: 900},
        {"rank": 2, "team": "b", "M4": 40.0, RUNTIME: 0.1, PARAMETERS: None},
        {"rank": None, "team": "broken"},
    ]
    names, settings = {row["team"]: row["team"] for row in board}, dict.copy(matplotlib.rcParams)
    figure = draw_cost_plot(board, names, FontFallback(names))
    points = {axes.get_xlabel(): [line.get_xydata()[0].tolist() for line in axes.lines] for axes in figure.axes}
    assert points == {"Self-reported runtime (s)": [[2, 50], [0.1, 40]], "Parameters": [[900, 50]]}
    assert encode_figure(figure, "cost") and dict.copy(matplotlib.rcParams) == settings


@pytest.mark.parametrize("team_count", [2, 12])
@pytest.mark.parametrize("has_outlier", [False, True])
def test_near_ties_in_the_cost_plot_do_not_overlap(team_count, has_outlier):
    board = [
        {"rank": rank, "team": f"team {rank}", "M4": 50 - rank / 1000, RUNTIME: 1 + rank / 1000, PARAMETERS: 900}
        for rank in range(1, team_count + 1)
    ]
    if has_outlier:
        board.append({"rank": team_count + 1, "team": "last", "M4": 20.0, RUNTIME: 0.01})
    names = {row["team"]: row["team"] for row in board}
    for axes in draw_cost_plot(board, names, FontFallback(names)).axes:
        centers = axes.transData.transform([text.get_position() for text in axes.texts])
        assert pdist(centers).min() * 72 / axes.figure.dpi > 16  # points; a diamond is 15.6 wide
        assert all(axes.bbox.contains(*center) for center in centers)


@pytest.mark.parametrize(
    ("entries", "teams"),
    [
        (["alice/submission.zip", "bob/submission.zip", "carol.zip"], ["alice", "bob", "carol"]),
        (["alice/out/res", "bob/out/res"], ["alice", "bob"]),
        (["a/1/s.zip", "a/2/s.zip", "b/1/s.zip"], ["a/1", "a/2", "b/1"]),
        (["alice/s.zip", "bob/s.zip", "alice.zip"], ["alice/s", "bob/s", "alice"]),
        (["Ours w/o noise=a/s.zip", "λ=0.1=b/s.zip", "lr=1/s.zip", "=1"], ["Ours w/o noise", "λ=0.1", "s", "=1"]),
        (["late=absent.zip", "absent.zip"], ["late"]),
        ({"a=b": "a/s.zip"}, ["a=b"]),
    ],
)
def test_teams_names(entries, teams, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a/s.zip", "b/s.zip", "lr=1/s.zip", "=1"):
        (tmp_path / name).mkdir(parents=True)
    assert list(assign_team_names(parse_explicit_names(entries))) == teams


@pytest.mark.parametrize("entries", [["x", "x.zip"], ["x=a", "x"], ["x=a", "y=a"], ["x="], [" =a"]])
def test_names_that_cannot_work_are_refused(entries):
    with pytest.raises(rgbwfuse.RgbwError, match=r"NAME=PATH|named both"):
        assign_team_names(parse_explicit_names(entries))


def test_a_format_1_ranking_extends_and_given_names_last(dataset, submission, tmp_path, renders):
    options = ("--truth", dataset, "--out", tmp_path / "out", "--no-report", *NO_LPIPS)
    alice, bob, carol = (
        copy_directory(submission, tmp_path / name / "submission") for name in ("alice", "bob", "carol")
    )
    run_cli("rank", alice, *options)
    record = tmp_path / "out/.ranking.json"
    stored = json.loads(record.read_text())
    record.write_text(json.dumps({"format": 1, "teams": {"submission": str(alice)}, "scores": stored["scores"]}))
    renders.clear()
    run_cli("rank", f"Ours={carol}", *options)
    run_cli("rank", bob, *options)
    board = json.loads((tmp_path / "out/leaderboard.json").read_text())
    assert [row["team"] for row in board] == ["Ours", "alice", "bob"] and not renders
    record.write_text('{"format": 99}')
    assert "newer release" in run_cli_expecting_error("rank", bob, *options)


def test_a_reason_says_broken_once_and_hides_the_folders(dataset, submission, tmp_path):
    (tmp_path / "broken").mkdir()
    for file in copy_directory(submission, tmp_path / "short").glob("rgbw_00[12]*"):
        file.unlink()
    entries = [submission, tmp_path / "broken", tmp_path / "short"]
    broken = rgbwfuse.rank(entries, dataset, tmp_path / "out", scorer=rgbwfuse.Scorer("none"), report=False).broken
    assert broken["broken"] == "broken: holds no .bin frames or other dumps"
    assert broken["short"].startswith("broken: rgbw_001_halfres_24db.bin is missing; rgbw_001_halfres_42db.bin")
    assert broken["short"].endswith("; and 1 more")


def test_a_region_names_a_scene_or_a_frame():
    shapes = {"rgbw_007": (80, 128), "a:b_24db": (80, 128)}
    texts = ["7:1, 2, 3, 4", "RGBW_007_24dB:0,0,128,80", "a:b_24db:0,0,1,1"]
    assert parse_regions(texts, shapes, dict.fromkeys(shapes, (24, 42))) == [
        ("rgbw_007", 42, (1, 2, 3, 4)),
        ("rgbw_007", 24, (0, 0, 128, 80)),
        ("a:b_24db", 42, (0, 0, 1, 1)),
    ]


@pytest.mark.parametrize("command", ["score", "rank"])
def test_bad_regions_are_all_named_before_any_work(command, dataset, submission, tmp_path):
    causes = {
        "001:1,2,3": "SCENE:X,Y,W,H",
        "009:0,0,8,8": "no scene 009",
        "001_30db:0,0,8,8": "no frame at 30 dB",
        "001:121,0,8,8": "which is 128x80",
        "001:0,73,8,8": "which is 128x80",
        "001:0,0,0,8": "from 1 to 1024",
    }
    start = (command, submission, "--truth", dataset, "--out", tmp_path / "out", *NO_LPIPS)
    lines = run_cli_expecting_error(*start, *(f"--region={region}" for region in causes)).splitlines()[1:]
    assert all(f"--region {text}: " in line and causes[text] in line for text, line in zip(causes, lines, strict=True))
    assert "requires --out and --report" in run_cli_expecting_error(*start, "--full-frames", "--no-report")
    assert not list(tmp_path.iterdir())


def test_the_pdf_holds_the_regions_losslessly(dataset, submission, tmp_path):
    if not shutil.which("pdfimages"):
        pytest.skip("needs Poppler's pdfimages on the PATH")
    regions = ("--region", "003_24db:5,7,50,31", "--region", "001:64,16,64,64")
    run_cli("score", submission, "--truth", dataset, "--out", tmp_path, *regions, *NO_LPIPS)
    subprocess.run(["pdfimages", "-png", tmp_path / "crops.pdf", tmp_path / "image"], check=True)
    images = [np.asarray(Image.open(path).convert("RGB")) for path in sorted(tmp_path.glob("image-*"))]
    scene = rgbwfuse.read_dataset(dataset).scenes[2]
    files = (scene.colour[24], submission / f"{scene.name}_24db.bin", scene.truth)
    assert [image.shape[:2] for image in images] == [(31, 50)] * 3 + [(64, 64)] * 3
    for image, file in zip(images, files, strict=False):
        expected = rgbwfuse.render(rgbwfuse.read_bin(file), scene.profile())[7:38, 5:55]
        error = min(
            np.abs(rows.astype(int) - expected).max() for rows in (image, image[::-1])
        )  # a PDF has either order
        assert error <= 1  # a crop that is rendered alone may round otherwise
    assert b"/Type3" not in (tmp_path / "crops.pdf").read_bytes()


def draw_figure(*names):
    crop = np.zeros((16, 16, 3), np.uint8)
    row = CropRow(Region("s", None, Box(0, 0, 16, 16)), None, crop, dict.fromkeys(names, crop), variance=0)
    scores = {name: [{"scene": "s", "gain": None, "PSNR": 30}] for name in names}
    return draw_crop_figure([row], {name: name for name in names}, scores, FontFallback(names))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("names", [("北京", "上海"), ("نور", "قمر"), ("x" * 90 + "A", "x" * 90 + "B"), ("$_$", r"$\$")])
def test_the_figure_tells_names_apart(names):
    if "\N{REPLACEMENT CHARACTER}" in FontFallback(names).wrap_text(names[0], 20) and not has_font(names[0]):
        pytest.skip("needs a font for this script")
    first, second = (encode_figure(draw_figure(name), "crops") for name in names)
    assert first["crops.png"] != second["crops.png"] and first["crops.pdf"] != second["crops.pdf"]


def has_font(text):
    query = ["fc-list", f":charset={ord(text[0]):x}"]
    return shutil.which("fc-list") and subprocess.run(query, capture_output=True).stdout


@pytest.mark.filterwarnings("error")
def test_a_letter_without_a_font_is_noted_and_many_teams_wrap(caplog):
    rare = "\U0002a6de"
    if has_font(rare):
        pytest.skip("needs a letter that no font has")
    with caplog.at_level(logging.INFO, "rgbwfuse"):
        assert encode_figure(draw_figure(rare), "crops")
    assert f"No installed font has a glyph for {rare}" in caplog.text
    eight, twenty = (draw_figure(*map(str, range(count))) for count in (8, 20))
    assert twenty.get_figwidth() == eight.get_figwidth() and len(twenty.axes[0].images) == 20 + 3


def test_full_frames_are_lossless_kept_on_joining_and_replaced_alone(dataset, submission, tmp_path, monkeypatch):
    out, scene = tmp_path / "out", rgbwfuse.read_dataset(dataset).scenes[1]
    options = ("--truth", dataset, "--out", out, *NO_LPIPS)
    run_cli("rank", submission, *options, "--full-frames", "--region", "002:3,5,7,9")
    before = read_directory_files(out / "report-frames")
    whole = rgbwfuse.render(rgbwfuse.read_bin(submission / f"{scene.name}_42db.bin"), scene.profile())
    assert len(before) == 3 + 6 + 6
    assert any(np.array_equal(np.asarray(Image.open(out / "report-frames" / name)), whole) for name in before)

    (out / "report-frames/mine.png").write_bytes(b"the user's")
    sizes, real = [], collector.render
    monkeypatch.setattr(
        collector.SceneCollector, "_render_crop", lambda self, codes, box: np.zeros((*box[:1:-1], 3), "B")
    )
    monkeypatch.setattr(collector, "render", lambda codes, *rest, **more: sizes.append(1) or real(codes, *rest, **more))
    run_cli("rank", copy_directory(submission, tmp_path / "twin"), *options)
    assert read_directory_files(out / "report-frames") == before | {"mine.png": b"the user's"} and not sizes
    assert "[3,5,7,9]" in (out / "report.html").read_text("utf-8")

    run_cli("rank", submission, *options, "--force")
    assert list(read_directory_files(out / "report-frames")) == ["mine.png"]
    assert "[3,5,7,9]" not in (out / "report.html").read_text("utf-8")
