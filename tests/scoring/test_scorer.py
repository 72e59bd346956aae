import csv
import json
import shutil
import zipfile

import numpy as np
import pytest

import rgbwfuse
from rgbwfuse.scoring.cache import RenderCache
from rgbwfuse.storage import archives, files
from tests.support import (
    MOSAICS,
    PROFILE,
    assert_scores,
    copy_directory,
    make_sensor,
    make_synthetic_pair,
    read_directory_files,
    run_cli,
    run_cli_expecting_error,
    write_zip,
)


@pytest.fixture(scope="module")
def expected(dataset, submission):
    return rgbwfuse.score(submission, dataset, cache=False).mean


def test_score_writes_the_three_files(dataset, submission, expected, tmp_path, real_alexnet):
    table = run_cli("score", submission, "--truth", dataset, "--out", tmp_path)
    assert "24 dB" in table and f"{expected['M4']:.2f}" in table
    assert json.loads((tmp_path / "scores.json").read_text()) == pytest.approx(expected)
    lines = dict(line.split(": ") for line in (tmp_path / "scores.txt").read_text().splitlines())
    assert list(lines) == ["PSNR", "SSIM", "LPIPS", "KLD", "M4"]
    rows = list(csv.DictReader((tmp_path / "frames.csv").read_text().splitlines()))
    assert len(rows) == 6 and np.mean([float(row["M4"]) for row in rows]) == pytest.approx(expected["M4"])
    before = read_directory_files(tmp_path)
    assert set(before) == {"scores.txt", "scores.json", "frames.csv", "report.html", "crops.png", "crops.pdf"}
    assert "--force" in run_cli_expecting_error("score", submission, "--truth", dataset, "--out", tmp_path)
    assert read_directory_files(tmp_path) == before


@pytest.mark.parametrize("prefix", ["", "team/", "a b/结果/"])
def test_a_submission_as_people_pack_it(dataset, submission, expected, tmp_path, prefix):
    directory = copy_directory(submission, tmp_path / "s")
    for path in directory.glob("*24db.bin"):
        path.rename(directory / path.name.replace("24db", "24dB_DbinB" if prefix else "24dB"))
    junk = {"__MACOSX/._rgbw_001_halfres_42db.bin": "x", ".DS_Store": "x", prefix + "._rgbw_002_halfres_42db.bin": "x"}
    assert rgbwfuse.score(write_zip(directory, tmp_path / "s.zip", prefix, junk), dataset).mean == expected


def test_truth_with_zipped_directories_or_in_the_platform_layout(dataset, submission, expected, tmp_path):
    zipped = copy_directory(dataset, tmp_path / "zipped")
    for directory in list(zipped.glob("*/*/")):
        write_zip(directory, directory.with_suffix(".zip"), directory.name + "/")
        shutil.rmtree(directory)
    copy_directory(next(dataset.glob("GT_bayer/*")), tmp_path / "ref/img")
    copy_directory(next(dataset.glob("ImgInfo/*")), tmp_path / "ref/imgInfo")
    for truth in (zipped, write_zip(zipped, tmp_path / "whole.zip"), tmp_path / "ref"):
        assert rgbwfuse.score(submission, truth).mean == expected


def test_every_problem_is_listed_before_any_work(dataset, submission, tmp_path, renders):
    directory = copy_directory(submission, tmp_path / "s")
    (directory / "rgbw_002_halfres_24db.bin").unlink()
    rgbwfuse.write_bin(directory / "rgbw_003_halfres_24db.bin", np.zeros((4, 4)))
    extra = {
        "old/rgbw_001_halfres_42db.bin": (directory / "rgbw_001_halfres_42db.bin").read_bytes(),
        "../escape.bin": "x",
    }
    archive = write_zip(directory, tmp_path / "s.zip", extra=extra)
    for command in (
        ("score", archive, "--truth", dataset, "--out", tmp_path / "out"),
        ("check", archive, "--inputs", dataset),
    ):
        message = run_cli_expecting_error(*command)
        for part in ("4 problems", "rgbw_002_halfres_24db.bin is missing", "is 4x4", "duplicate", "outside the zip"):
            assert part in message
    assert not renders and not (tmp_path / "out").exists()


def test_the_gains_come_from_the_track_not_the_submission(dataset, submission, tmp_path):
    directory = copy_directory(submission, tmp_path / "s")
    for path in directory.glob("*42db.bin"):
        path.unlink()
    assert run_cli_expecting_error("score", directory, "--truth", dataset).count("42db.bin is missing") == 3
    assert list(
        json.loads(run_cli("score", directory, "--truth", dataset, "--gains", "24", "--json", "--lpips", "none"))
    ) == [
        "PSNR",
        "SSIM",
        "KLD",
    ]


@pytest.mark.parametrize(
    ("pattern", "command", "cause"),
    [
        ("GT_bayer/*/*002*", "score", "ground truth frame"),
        ("ImgInfo/*/*002*", "score", "XML"),
        ("input/*/*002*42db*C.bin", "fuse", "DbinC frame at 42 dB"),
    ],
)
def test_a_missing_dataset_file_is_named(dataset, submission, tmp_path, pattern, command, cause):
    incomplete = copy_directory(dataset, tmp_path / "set")
    next(incomplete.glob(pattern)).unlink()
    arguments = (
        (submission, "--truth", incomplete, "--lpips", "none")
        if command == "score"
        else (incomplete, "--out", tmp_path / "out")
    )
    for message in (run_cli_expecting_error(command, *arguments), run_cli_expecting_error("check", incomplete)):
        assert message.strip() == f"Error: {incomplete}: scene rgbw_002_halfres has no {cause}"


def test_empty_and_bomb_zips_are_rejected(dataset, submission, tmp_path, monkeypatch):
    zipfile.ZipFile(tmp_path / "empty.zip", "w").close()
    assert "holds no .bin" in run_cli_expecting_error("score", tmp_path / "empty.zip", "--truth", dataset)
    bomb = write_zip(submission, tmp_path / "bomb.zip", extra={"rgbw_009_halfres_24db.bin": bytes(2**22)})
    for limit, value in (("MAX_MEMBER_BYTES", 2**20), ("MAX_ZIP_BYTES", 2**20), ("MAX_ZIP_MEMBERS", 5)):
        with monkeypatch.context() as patch:
            patch.setattr(files if hasattr(files, limit) else archives, limit, value)
            assert "over the limit" in run_cli_expecting_error("score", bomb, "--truth", dataset)


def test_the_cache_skips_ground_truth_renders_and_replaces_corrupt_files(
    dataset, submission, expected, empty_cache, renders
):
    def count():
        renders.clear()
        assert rgbwfuse.score(submission, dataset).mean == expected
        return len(renders)

    assert [count(), count()] == [9, 6]
    first, second, _ = sorted(empty_cache.rglob("*.render"))
    first.write_bytes(second.read_bytes())
    second.write_bytes(second.read_bytes()[:-9])
    assert [count(), count()] == [8, 6]
    shutil.rmtree(empty_cache)
    empty_cache.write_text("a file, so nothing can be written below it")
    assert count() == 9


def test_the_cache_key_holds_all_that_decides_a_render(dataset, submission, empty_cache, tmp_path):
    changed = copy_directory(dataset, tmp_path / "set")
    rgbwfuse.write_profile(next(changed.rglob("*001*.xml")), PROFILE)
    rgbwfuse.score(submission, dataset)
    (changed / "sensor.toml").unlink()
    for sensor in (make_sensor(), make_sensor("RGGB"), make_sensor(black=60)):
        cached, fresh = (rgbwfuse.score(submission, changed, sensor=sensor, cache=cache) for cache in (True, False))
        assert cached == fresh


def test_the_cache_is_bounded(empty_cache):
    cache = RenderCache(max_bytes=1000)
    for key in "abcdef":
        cache.fetch(key, (10, 10), lambda: np.zeros((10, 10, 3), np.uint8))
    assert 0 < sum(path.stat().st_size for path in empty_cache.rglob("*.render")) <= 1000


def test_a_quad_set_is_rggb_with_three_gains(tmp_path):
    result, truth = make_synthetic_pair()
    rgbwfuse.write_bin(tmp_path / "set/GT_bayer/quad_086_fullres.bin", truth)
    rgbwfuse.write_profile(tmp_path / "set/ImgInfo/quad_086_fullres.xml", PROFILE)
    for gain in (0, 24, 42):
        for directory in ("res", f"set/input/{gain}dB"):
            rgbwfuse.write_bin(tmp_path / directory / f"quad_086_fullres_{gain}db.bin", result)
    actual = rgbwfuse.score(tmp_path / "res", tmp_path / "set", tmp_path / "out")
    assert list(actual.by_gain) == [0, 24, 42]
    assert_scores(actual.mean, {"PSNR": 33.323204})
    assert "quad-remosaic submission" in run_cli("check", tmp_path / "res", "--inputs", tmp_path / "set")
    assert_scores(
        json.loads(
            run_cli("score", tmp_path / "res", "--truth", tmp_path / "set", "--track", "rgbw-remosaic", "--json")
        ),
        {"PSNR": 32.985176},
    )
    assert len(rgbwfuse.view(tmp_path / "set", tmp_path / "png", demosaic="bilinear")) == 4


def test_the_real_remosaic_set_is_recognized(shared):
    assert "rgbw-remosaic dataset with truth; 35 scenes at 0, 24, 42 dB" in run_cli("check", MOSAICS)
