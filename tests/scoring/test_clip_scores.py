"""Clips from ordinary video, and their flicker."""

import csv
import json
import logging
import shutil
from pathlib import Path

import numpy as np
import pytest

import rgbwfuse
from rgbwfuse import Flaws, RgbwError, flicker
from tests.support import (
    GRAIN,
    LEVELS,
    PROFILE,
    copy_directory,
    read_directory_files,
    run_cli,
    run_cli_expecting_error,
    run_cli_subprocess,
)
from tests.videos import make_panning_frames, write_video


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def synthesize_clip(images, **options):
    rgbwfuse.synth(write_video(Path("video.avi"), images), "clip", **options)
    return rgbwfuse.read_dataset("clip")


def read_ground_truth(clip):
    return np.array([clip.truth(scene) for scene in clip.scenes])


def test_a_still_video_has_one_color_profile_and_independent_noise():
    clip = synthesize_clip(make_panning_frames(4, step=0), flaws=Flaws(grain=1))
    clean = read_ground_truth(clip).astype(float)
    noise = np.array([clip.frame(scene, 42).bayer for scene in clip.scenes]) - clean
    assert len({scene.profile() for scene in clip.scenes}) == 1
    assert clean.var(0, ddof=1).mean() == pytest.approx(GRAIN.variance(clean - LEVELS.black).mean(), rel=0.2)
    assert abs(np.corrcoef(noise.reshape(4, -1))[np.triu_indices(4, 1)]).max() < 0.1


def test_the_exposure_does_not_follow_the_content():
    (image,) = make_panning_frames(1)
    bright, dim = read_ground_truth(synthesize_clip([image, image // 2])).mean((1, 2)) - LEVELS.black
    assert dim < 0.4 * bright


@pytest.mark.parametrize(
    ("artifact", "axis", "persists"),
    [({"stuck": 0.02}, (), True), ({"column_noise": 8}, 1, True), ({"row_noise": 8}, 2, False)],
)
def test_fixed_pattern_artifacts_persist_across_frames(artifact, axis, persists):
    clip = synthesize_clip(make_panning_frames(2), flaws=Flaws(**artifact), gains=[24])
    errors = (
        np.array([clip.frame(scene, 24).bayer for scene in clip.scenes]) - read_ground_truth(clip).astype(float)
    ).mean(axis)
    assert (np.corrcoef(errors.reshape(2, -1))[0, 1] > 0.7) == persists


def test_the_black_level_error_is_constant_in_a_clip():
    clip = synthesize_clip(make_panning_frames(6), flaws=Flaws(black_error=(2, 4)), gains=[24])
    errors = [np.mean(clip.frame(scene, 24).bayer - clip.truth(scene).astype(float)) for scene in clip.scenes]
    assert abs(errors[0]) > 5 and np.ptp(errors) < 2.5


def test_a_limit_gives_the_same_first_frames_and_force_removes_the_rest():
    synthesize_clip(make_panning_frames(4))
    whole = read_directory_files(Path("clip"))
    assert "Wrote 2 scenes" in run_cli("synth", "video.avi", "--out", "clip", "--frames", 2, "--force")
    cut = read_directory_files(Path("clip"))
    assert len(cut) == len(whole) - 2 * 6 and all(whole[name] == cut[name] for name in cut if name != "sources.csv")


def test_a_directorys_videos_count_only_without_stills(photos):
    Path("videos").mkdir()
    for name in "ab":
        write_video(Path(f"videos/{name}.mp4"), make_panning_frames(2))
    for force in ([], ["--force"]):
        run_cli("synth", "videos", "--out", "videos/set", *force)
    assert "4 scenes at 24, 42 dB, 4 of them frames of 2 clips" in run_cli("check", "videos/set")
    shutil.copy("videos/a.mp4", copy_directory(photos, "mixed"))
    assert "skipped 1 video" in run_cli("synth", "mixed", "--out", "stills", stream="stderr")
    assert rgbwfuse.check("stills").endswith("3 scenes at 24, 42 dB")


def test_a_video_that_is_truncated_is_reported(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("rgbwfuse"), "propagate", True)
    video = write_video(Path("video.avi"), make_panning_frames(8))
    video.write_bytes(video.read_bytes()[: video.stat().st_size // 2])
    with caplog.at_level(logging.INFO, "rgbwfuse"):
        count = len(rgbwfuse.synth(video, "clip"))
    assert f"states 8 frames, but only {count} could be decoded" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["v.mp4", "--frames", 0], "--frames must be"),
        (["v.mp4", "--split", "70,15,15"], "takes no videos"),
        (["v.zip"], "inside a zip"),
        (["photos", "--frames", 2], "no source is a video"),
    ],
)
def test_invalid_video_options_are_rejected(arguments, cause, photos):
    copy_directory(photos, "photos")
    shutil.make_archive("v", "zip", base_dir=write_video(Path("v.mp4"), make_panning_frames(1)))
    assert cause in run_cli_expecting_error("synth", *arguments, "--out", "out")
    assert not Path("out").exists()


def test_a_file_that_is_no_video_gets_one_line():
    Path("v.mp4").write_text("no video")
    assert run_cli_subprocess("synth", "v.mp4", "--out", "out").stderr == "Error: v.mp4: cannot be decoded as a video\n"


def test_flicker_is_the_change_of_luma_that_the_truth_does_not_make():
    def compute_luma(raw_value):
        return 255 * ((raw_value - 64) / 959 + 0.001) ** (1 / 2.2)

    def measure(predictions, targets):
        return flicker(
            *([np.full((16, 16), raw_value) for raw_value in raw_values] for raw_values in (predictions, targets)), gray
        )

    gray, step = rgbwfuse.ColorProfile(), compute_luma(300) - compute_luma(200)
    assert measure([200, 300, 300], [250] * 3) == pytest.approx(step / 2, rel=1e-4)
    assert measure([200, 200], [200, 300]) == pytest.approx(step - 2, rel=1e-4)  # a ghost
    assert measure([200, 300], [200, 300]) == measure([500, 500], [200, 202]) == 0


def test_flicker_weighs_the_colors_of_any_pattern():
    still, sensor = np.full((8, 8), 64), rgbwfuse.read_sensor("fusion").with_pattern("RGGB")
    red = sensor.pattern.mosaic(np.full((8, 8, 3), [1023, 64, 64]))
    swing = 255 * (1.001 ** (1 / 2.2) - 0.001 ** (1 / 2.2))
    assert flicker([still, red], [still] * 2, rgbwfuse.ColorProfile(), sensor) == pytest.approx(0.299 * swing, rel=1e-4)


def test_residual_noise_does_not_dominate_a_static_prediction():
    clip = synthesize_clip(make_panning_frames(4, step=0, size=(192, 128)))
    for gain in clip.gains:
        predictions = [rgbwfuse.fuse(clip.frame(scene, gain), method="lite") for scene in clip.scenes]
        steady, lite = (
            flicker(frames, read_ground_truth(clip), clip.scenes[0].profile())
            for frames in ([predictions[0]] * 4, predictions)
        )
        assert steady < lite / 10


@pytest.mark.parametrize(
    ("predictions", "targets", "cause"),
    [
        ([(8, 8)], [(8, 8)], "at least two frames"),
        ([(8, 8)] * 3, [(8, 8)] * 2, "frame 3: has no truth"),
        ([(8, 8), (8, 10)], [(8, 8), (8, 10)], "frame 2: the sizes differ"),
        ([(6, 8)] * 2, [(6, 8)] * 2, "too small"),
    ],
)
def test_flicker_rejects_invalid_sequences(predictions, targets, cause):
    with pytest.raises(RgbwError, match=cause):
        flicker(*([np.full(shape, 100) for shape in shapes] for shapes in (predictions, targets)), PROFILE)


def test_score_adds_flicker_to_a_clips_later_frames_alone(photos):
    rgbwfuse.synth([photos / "0.png", write_video(Path("v.mp4"), make_panning_frames(3))], "set")
    rgbwfuse.fuse_video("set", "fused", "classical")
    assert "Flicker" in run_cli("score", "fused", "--truth", "set", "--out", "scores")
    clip, means = rgbwfuse.read_dataset("set"), json.loads(Path("scores/scores.json").read_text())
    rows = list(csv.DictReader(Path("scores/frames.csv").read_text().splitlines()))
    assert [bool(row["Flicker"]) for row in rows] == [False] * 4 + [True] * 4
    frames = clip.scenes[1:]
    predictions = [[rgbwfuse.read_bin(f"fused/{scene.name}_{gain}db.bin") for scene in frames] for gain in clip.gains]
    values = [flicker(sequence, map(clip.truth, frames), frames[0].profile()) for sequence in predictions]
    assert means["Flicker"] == pytest.approx(np.mean(values)) and 0 < values[0] < values[1]


def test_stills_have_no_flicker(dataset, submission):
    assert "Flicker" not in run_cli("score", submission, "--truth", dataset, "--lpips", "none")
