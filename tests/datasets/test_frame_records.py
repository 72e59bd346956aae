"""The commands resolve frames, gains, clips and the sensor from declarations first and from file names second."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import rgbwfuse
from rgbwfuse.workflows import video
from tests.support import copy_directory, run_cli, run_cli_expecting_error, write_zip

FUSION = rgbwfuse.read_sensor("fusion")
CAMERA_TOML = 'cell = "WBWG/BWGW/WGWR/GWRW"\nblack = 256\nwhite = 4095\n'
NOISE_TOML = "[[noise]]\ngain = {}\nshot = 2\nread = 40\n"
CLASSICAL = ("--method", "classical")
NO_LPIPS = ("--lpips", "none")


@pytest.fixture
def fused_clips(monkeypatch):
    """Replace `Stream` by a recorder. The list gets each clip as the (Bayer value, gain) of its frames."""
    clips = []

    class RecordingStream:
        def __init__(self, *arguments, gain=None, **options):
            self.default_gain = gain

        def reset(self):
            clips.append([])

        def fuse(self, frame, gain=None):
            clips[-1].append((int(frame.bayer[0, 0]), self.default_gain if gain is None else gain))
            return frame.bayer

    monkeypatch.setattr(video, "Stream", RecordingStream)
    return clips


def write_mosaic(path, value=300):
    rgbwfuse.write_bin(path, np.full((32, 32), value))


def write_pair(stem, value=300):
    write_mosaic(f"{stem}_DbinB.bin", value)
    write_mosaic(f"{stem}_DbinC.bin", value + 200)


def list_results(directory="out"):
    return sorted(path.name for path in Path(directory).glob("*.bin"))


def get_values(clips):
    return [[value for value, _ in clip] for clip in clips]


def record_fused_frames(path, **options):
    """Return the frames that `fuse_dataset` passes to its method."""
    frames = []
    rgbwfuse.fuse_dataset(path, "out", lambda frame: frames.append(frame) or frame.bayer, force=True, **options)
    return frames


@pytest.mark.parametrize(("token", "gain"), [("42.0db", 42), ("6.5db", 6.5), ("24p5db", 24.5), ("gain7,25dB", 7.25)])
def test_a_decimal_gain_selects_the_noise(token, gain):
    write_pair(f"in/s_{token}")
    (frame,) = record_fused_frames("in", noise="mipi-binned")
    assert frame.noise.shot == pytest.approx(rgbwfuse.read_noise("mipi-binned").at(gain).shot)


@pytest.mark.parametrize(
    ("stem", "cause"),
    [
        ("s_-3db", "not -3"),
        ("-3db", "not -3"),
        ("s_120db", "not 120"),
        ("scene1.24db", "may be a decimal gain"),
        ("s_12db_6db", "more than one gain"),
    ],
)
def test_an_invalid_gain_in_a_name_is_an_error(stem, cause):
    write_pair(f"in/{stem}")
    assert cause in run_cli_expecting_error("fuse", "in", *CLASSICAL, "--out", "out")


@pytest.mark.parametrize("stem", ["cap_9c41db07", "cap_9c41db", "550e8400-e29b-41db-a716-446655440000"])
def test_an_identifier_states_no_gain(stem):
    write_pair(f"in/{stem}")
    run_cli("fuse", "in", *CLASSICAL, "--out", "out")
    assert list_results() == [f"{stem}.bin"]


@pytest.mark.parametrize("options", [[], ["--sensor", "camera.toml"], ["--black", 60]])
def test_a_clip_keeps_its_frames_at_zero_gain(options, fused_clips):
    Path("camera.toml").write_text(CAMERA_TOML + NOISE_TOML.format(0))
    for index, gain in enumerate([0, 0, 0, 6, 6]):
        write_mosaic(f"in/frame_{index}_{gain}db.bin", 300 + index)
    run_cli("fuse", "in", "--video", "--out", "out", *options)
    assert get_values(fused_clips) == [[300, 301, 302, 303, 304]]


def test_zero_gain_has_noise_for_a_calibrated_sensor():
    Path("camera.toml").write_text(CAMERA_TOML + NOISE_TOML.format(6))
    for gain in (0, 1):
        write_mosaic(f"in/x_{gain}db.bin")
    frame_0db, frame_1db = record_fused_frames("in", sensor="camera.toml")
    assert frame_0db.noise.shot == pytest.approx(frame_1db.noise.shot / 10 ** (1 / 20))


def test_the_presets_ground_truth_is_skipped_by_name():
    for gain in (0, 24):
        write_pair(f"in/x_{gain}db")
    assert "x_0db_DbinB.bin, x_0db_DbinC.bin" in run_cli("fuse", "in", *CLASSICAL, "--out", "out", stream="stderr")
    assert list_results() == ["x_24db.bin"]


@pytest.mark.parametrize(
    "stems",
    [
        ["cam_0009_1700000000000", "cam_0010_1700000000033", "cam_0011_1700000000066"],
        ["cam_9_t0ms", "cam_10_t33ms", "cam_11_t66ms"],
        ["1700000000000_frame9", "1700000000033_frame10", "1700000000066_frame11"],
        ["1700000000000", "1700000000033", "1700000000066"],
        ["1700000000.95", "1700000000.983", "1700000001.016"],
        ["IMG_20270109_115959_950", "IMG_20270109_115959_983", "IMG_20270109_120000_016"],
        ["f_1_24db", "f_2_12db", "f_3_24db"],
    ],
)
def test_names_that_vary_by_frame_are_one_clip(stems, fused_clips):
    for index, stem in enumerate(stems):
        write_pair(f"in/{stem}", 300 + index)
    summary = run_cli("fuse", "in", "--video", "--out", "out", stream="stderr")
    assert get_values(fused_clips) == [[300, 301, 302]]
    assert "1 clip, 3 frames" in summary


def test_each_frame_of_a_clip_gets_its_own_gain(fused_clips):
    for index, gain in enumerate([24, 6.5, 24]):
        write_pair(f"in/f_{index}_{gain}db", 300 + index)
    rgbwfuse.fuse_video("in", "out", noise="mipi")
    assert fused_clips == [[(300, 24), (301, 6.5), (302, 24)]]


def test_directories_with_equal_names_are_separate_clips(fused_clips):
    for take in (1, 2):
        for index in (1, 2):
            write_pair(f"in/take{take}/f{index}", 100 * take + index)
    run_cli("fuse", "in", "--video", "--out", "out")
    assert get_values(fused_clips) == [[101, 102], [201, 202]]
    assert list_results() == ["take1_f1.bin", "take1_f2.bin", "take2_f1.bin", "take2_f2.bin"]


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["a_12db", "b_24db"], ["a_12db", "b_24db"]),
        (["a_12db", "b"], ["a_12db", "b"]),
        (["img/a_DbinB", "img/a_DbinC"], ["a"]),
        (["img/a_0db", "img/b_6db"], ["a_0db", "b_6db"]),
        (["img/a"], ["a"]),
        (["take1/a", "take2/a"], ["take1_a", "take2_a"]),
        (["t1/bayer/a", "t1/white/a", "t2/bayer/a", "t2/white/a"], ["t1_a", "t2_a"]),
    ],
)
def test_a_directory_of_stills_is_fused_completely(paths, expected):
    for path in paths:
        write_mosaic(f"in/{path}.bin")
    record_fused_frames("in")
    assert list_results() == [f"{stem}.bin" for stem in expected]


@pytest.mark.parametrize(
    "inputs", [["in"], ["in.zip"], ["in/s_DbinB.bin", "in/s_DbinC.bin"]], ids=["directory", "zip", "pair"]
)
def test_a_sensor_file_beside_the_frames_is_used(inputs):
    write_pair("in/s")
    Path("in/sensor.toml").write_text(CAMERA_TOML)
    write_zip(Path("in"), "in.zip")
    summary = run_cli("fuse", *inputs, *CLASSICAL, "--out", "out" if len(inputs) == 1 else "out.bin", stream="stderr")
    assert "BGGR, black 256, white 4095 (from " in summary
    assert "sensor.toml); 1 frame; noise: estimated" in summary


def test_options_override_a_sensor_file_beside_the_frames():
    write_pair("in/s")
    Path("in/sensor.toml").write_text(CAMERA_TOML)
    assert "black 288, white 4095" in run_cli("fuse", "in", *CLASSICAL, "--black", 288, "--out", "out", stream="stderr")
    assert record_fused_frames("in", sensor="fusion")[0].sensor == FUSION


def test_a_sensor_file_for_only_some_frames_is_an_error():
    write_pair("in/take1/a")
    write_pair("in/take2/b")
    Path("in/take1/sensor.toml").write_text(CAMERA_TOML)
    assert "does not describe in/take2/b_DbinB.bin" in run_cli_expecting_error("fuse", "in", *CLASSICAL, "--out", "out")
    assert len(record_fused_frames("in", sensor="fusion")) == 2


def test_a_submission_for_another_dataset_is_rejected(dataset, submission):
    for path in list(copy_directory(dataset, "tagged").rglob("*halfres*")):
        path.rename(path.with_name(path.name.replace("_halfres", "_kqzfhm_halfres")))
    assert "rgbw_001_kqzfhm_halfres_24db.bin is missing" in run_cli_expecting_error(
        "score", submission, "--truth", "tagged", *NO_LPIPS
    )


def test_every_skipped_file_is_named():
    for stem in ("a_24db", "a_42db", "a"):
        write_mosaic(f"in/{stem}.bin")
    Path("in/b.bayer").write_bytes(b"1234")
    messages = run_cli("fuse", "in", *CLASSICAL, "--gains", 24, "--out", "out", stream="stderr")
    assert "(not in --gains): a_42db.bin" in messages
    assert "(read as ground truth): a.bin" in messages
    assert "(not a raw frame format): b.bayer" in messages


@pytest.fixture
def single_gain_dataset(dataset):
    """Scenes 1 and 3 at 24 dB only, and scene 2 at 42 dB only."""
    root = copy_directory(dataset, "subset")
    for pattern in ("*001*42db*", "*002*24db*", "*003*42db*"):
        for path in list(root.rglob(pattern)):
            path.unlink()
    return root


@pytest.mark.parametrize("has_record", [True, False])
def test_a_scene_is_fused_and_scored_at_its_own_gains(has_record, single_gain_dataset, dataset, submission):
    if not has_record:
        (single_gain_dataset / "sensor.toml").unlink()
    scorer = rgbwfuse.Scorer("none")
    all_rows = rgbwfuse.score(submission, dataset, scorer=scorer).frames
    rgbwfuse.fuse_dataset(single_gain_dataset, "out", "classical")
    assert "valid" in rgbwfuse.check("out", single_gain_dataset)
    assert rgbwfuse.score("out", single_gain_dataset, scorer=scorer).frames == [all_rows[index] for index in (0, 3, 4)]


def test_a_ranking_of_gain_subsets_takes_a_new_team(single_gain_dataset, submission):
    options = {"scorer": rgbwfuse.Scorer("none"), "report": False}
    rgbwfuse.fuse_dataset(single_gain_dataset, "noisy", lambda frame: frame.bayer)
    rgbwfuse.rank(["noisy"], single_gain_dataset, "ranking", **options)
    ranking = rgbwfuse.rank([submission], single_gain_dataset, "ranking", **options)
    assert {team: len(result.frames) for team, result in ranking.results.items()} == {"classical": 3, "noisy": 3}


def test_a_submission_must_have_each_scenes_own_gain(single_gain_dataset, submission):
    (copy_directory(submission, "incomplete") / "rgbw_002_halfres_42db.bin").unlink()
    assert "002_halfres_42db.bin is missing" in run_cli_expecting_error(
        "score", "incomplete", "--truth", single_gain_dataset, *NO_LPIPS
    )


def test_a_manifest_gives_ground_truth_its_gains(single_gain_dataset, submission):
    paths = [path.relative_to(single_gain_dataset).as_posix() for path in single_gain_dataset.rglob("*DbinB.bin")]
    (single_gain_dataset / "frames.csv").write_text("\n".join(["path", *paths]))
    shutil.rmtree(single_gain_dataset / "input")
    result = rgbwfuse.score(submission, single_gain_dataset, scorer=rgbwfuse.Scorer("none"))
    assert [row["gain"] for row in result.frames] == [24, 42, 24]


def test_a_scene_that_lost_one_gain_is_named(dataset):
    for path in list(copy_directory(dataset, "subset").rglob("*002*42db*")):
        path.unlink()
    assert "1 scene without inputs at every gain: rgbw_002_halfres" in run_cli("check", "subset", stream="stderr")


def test_rank_notes_frames_that_are_equal_across_gains(dataset, submission):
    for path in copy_directory(submission, "copier").glob("*00[12]*24db.bin"):
        shutil.copy(path, path.with_name(path.name.replace("24db", "42db")))
    ranking = rgbwfuse.rank([submission, "copier"], dataset, "ranking", scorer=rgbwfuse.Scorer("none"), report=False)
    notes = {row["team"]: row["note"] for row in ranking.board}
    assert "equal frames across gains in 2 scenes" in notes["copier"]
    assert "equal frames" not in notes["classical"]


def test_a_manifest_overrides_names_and_order(fused_clips):
    for index, stem in enumerate(["z_-3db", "b_42db", "m"]):
        write_mosaic(f"in/{stem}.dat", 300 + index)
        write_mosaic(f"in/clear/{index}.bin", 500)
    write_mosaic("in/dark.bin")
    rows = ["path,white_path,clip,gain_db", "z_-3db.dat,clear/0.bin,x,0", "m.dat,clear/2.bin,y,6.5"]
    Path("in/frames.csv").write_text("\n".join([*rows, "b_42db.dat,clear/1.bin,x,12"]))
    messages = run_cli("fuse", "in", "--video", "--noise", "mipi", "--out", "out", stream="stderr")
    assert fused_clips == [[(300, 0), (301, 12)], [(302, 6.5)]]
    assert list_results() == ["b_12db.bin", "m_6.5db.bin", "z_0db.bin"]
    assert "(not listed in frames.csv): dark.bin" in messages


def test_names_supply_what_a_manifest_omits(fused_clips):
    write_pair("in/b_24db", 301)
    write_pair("in/a_42db", 302)
    Path("in/frames.csv").write_text("path\nb_24db_DbinB.bin\na_42db_DbinB.bin\na_42db_DbinC.bin\n")
    rgbwfuse.fuse_video("in", "out", noise="mipi")
    assert fused_clips == [[(301, 24), (302, 42)]]


def test_a_manifest_applies_to_a_file_passed_by_path():
    write_mosaic("in/b_42db.bin", 300)
    write_mosaic("in/c.bin", 500)
    Path("in/frames.csv").write_text("path,white_path,gain_db\nb_42db.bin,c.bin,12\n")
    assert "1 frame at 12 dB" in run_cli("fuse", "in/b_42db.bin", *CLASSICAL, "--out", "out.bin", stream="stderr")
    assert rgbwfuse.read_frame("in/b_42db.bin").white[0, 0] == 500


def test_a_declared_clip_is_scored_with_flicker(dataset, submission):
    root = copy_directory(dataset, "clip")
    paths = sorted(path.relative_to(root).as_posix() for path in root.rglob("*24db_DbinB.bin"))
    (root / "frames.csv").write_text("\n".join(["path,clip", *(f"{path},walk" for path in reversed(paths))]))
    result = rgbwfuse.score(submission, root, scorer=rgbwfuse.Scorer("none"), gains=[24])
    assert ["Flicker" in row for row in result.frames] == [True, True, False]
