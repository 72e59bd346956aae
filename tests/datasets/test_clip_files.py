"""`fuse --video`: finding a clip's frames, and writing the results."""

import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import rgbwfuse
from rgbwfuse.datasets.numbering import find_sequences
from rgbwfuse.formats.raw import encode_bin
from rgbwfuse.isp.preview import render_preview
from rgbwfuse.runtime.prefetch import QUEUE_LENGTH, read_ahead, write_behind
from rgbwfuse.workflows import video
from tests.support import (
    LEVELS,
    PROFILE,
    make_sensor,
    read_directory_files,
    run_cli,
    run_cli_expecting_error,
    write_zip,
)
from tests.videos import make_panning_frames, read_video_frames, write_video

FRAME_COUNT, SIZE = 11, (16, 12)
BAYER = np.array([np.full(SIZE[::-1], 100 + 10 * index) for index in range(FRAME_COUNT)], np.uint16)
WHITE = BAYER + 300
VIDEO_OPTIONS = ["--video", "--method", "classical"]


@pytest.fixture
def streams(monkeypatch):
    """Replace `Stream` by a recorder whose result is the Bayer frame, and return its instances."""
    recorders = []

    class Recorder:
        def __init__(self, method, sensor, **options):
            self.method, self.runs, self.gains = method, [], []
            recorders.append(self)

        def reset(self):
            self.runs.append([])

        def fuse(self, frame, gain):
            self.gains.append(gain)
            self.runs[-1].append(tuple(int(plane[0, 0]) for plane in frame.planes))
            return frame.bayer

    monkeypatch.setattr(video, "Stream", Recorder)
    return recorders


def write_numbered_frames(bayer="clip/frame_{}_DbinB.bin", white="clip/frame_{}_DbinC.bin", count=FRAME_COUNT):
    for index in range(count):
        rgbwfuse.write_bin(bayer.format(index + 1), BAYER[index])
        rgbwfuse.write_bin(white.format(index + 1), WHITE[index])


def write_dumps(encode=lambda frame: encode_bin(frame, LEVELS), suffix="bin"):
    for name, frames in {"B": BAYER, "C": WHITE}.items():
        Path(f"{name}.{suffix}").write_bytes(b"".join(map(encode, frames)))
    return [f"B.{suffix}", f"C.{suffix}"]


def assert_fused_in_order(streams, *arguments):
    assert f"Wrote {FRAME_COUNT} frames" in run_cli("fuse", *arguments, "--video", "--out", "out")
    assert [stream.runs for stream in streams] == [[list(zip(BAYER[:, 0, 0], WHITE[:, 0, 0], strict=True))]]
    (written,) = find_sequences(path.name for path in Path("out").glob("*.bin"))
    assert np.array_equal([rgbwfuse.read_bin(f"out/{frame.name}") for frame in written], BAYER)


@pytest.mark.parametrize(
    ("bayer", "white", "inputs"),
    [
        ("clip/frame_{}_DbinB.bin", "clip/frame_{}_DbinC.bin", ["clip"]),
        ("clip/bayer/{}.bin", "clip/white/{}.bin", ["clip"]),
        ("clip/Bayer/bayer_{:04d}.bin", "clip/White/white_{:04d}.bin", ["clip"]),
        ("clip/cam2_{}_bayer.bin", "clip/cam2_{}_white.bin", ["clip"]),
        ("one/{}.bin", "two/{}.bin", ["one", "two"]),
        ("clip/bayer/{}.bin", "clip/white/{}.bin", ["clip.zip"]),
    ],
)
def test_numbered_files(bayer, white, inputs, streams):
    write_numbered_frames(bayer, white)
    write_zip(Path("clip"), "clip.zip")
    assert_fused_in_order(streams, *inputs)
    assert streams[0].method.is_stateful  # `live` is the only stateful pretrained method


@pytest.mark.parametrize("options", [[], ["--size", "16x12"], ["--size", "32x24"]])
def test_concatenated_bin_files(options, streams):
    assert_fused_in_order(streams, *write_dumps(), *options)


@pytest.mark.parametrize(("packing", "stride"), [("u16", 32), ("raw10", 24)])
def test_dumps_without_headers(packing, stride, streams):
    files = write_dumps(rgbwfuse.DumpFormat(SIZE, packing, stride).pack, "raw")
    assert_fused_in_order(streams, *files, "--size", "16x12", "--packing", packing, "--stride", stride)


@pytest.mark.parametrize("inputs", [["B.npy", "C.npy"], ["clip.npz"]])
def test_numpy_files(inputs, streams):
    np.save("B.npy", BAYER.astype(">i4"))
    np.save("C.npy", WHITE)
    np.savez_compressed("clip.npz", bayer=BAYER, white=WHITE)
    assert_fused_in_order(streams, *inputs)


def test_mosaics_are_binned_as_stills_are(mosaics):
    files = [scene.colour[42].label for scene in rgbwfuse.read_dataset(mosaics).scenes]
    Path("all.bin").write_bytes(b"".join(Path(file).read_bytes() for file in files))
    names = rgbwfuse.fuse_video("all.bin", "out", lambda frame: frame.white)
    assert list(names) == [f"all_frame00000{number}.bin" for number in (1, 2, 3)]
    for name, file in zip(names, files, strict=True):
        assert np.array_equal(rgbwfuse.read_bin(f"out/{name}"), rgbwfuse.read_frame(file, sensor="fusion").white)


@pytest.mark.parametrize(("noise", "gains"), [(None, [None] * 7), ("mipi", [24] * 2 + [42] * 5)])
def test_each_clip_and_gain_resets_the_stream(noise, gains, streams):
    for clip, count in {"a_{}_24db": 2, "a_{}_42db": 2, "b_{}_42db": 3}.items():
        write_numbered_frames(f"set/{clip}_DbinB.bin", f"set/{clip}_DbinC.bin", count)
    assert len(rgbwfuse.fuse_video("set", "out.zip", "classical", noise=noise)) == 7
    assert list(map(len, streams[0].runs)) == [2, 2, 3]
    assert streams[0].gains == gains


def test_a_still_method_gives_the_result_of_fuse_and_records_the_sensor():
    rgbwfuse.synth(
        write_video(Path("v.mp4"), make_panning_frames(3)), "clip", sensor=make_sensor("RGGB", 256, 4095), gains=[42]
    )
    run_cli("fuse", "clip", *VIDEO_OPTIONS, "--noise", "mipi", "--out", "video")
    run_cli("fuse", "clip", *VIDEO_OPTIONS[1:], "--noise", "mipi", "--out", "stills")
    video, stills = (read_directory_files(Path(name)) | {"readme.txt": b""} for name in ("video", "stills"))
    assert video == stills
    assert "sensor.toml" in video


def test_every_error_in_a_directory_is_reported_before_any_fusing(streams):
    write_numbered_frames()
    for name in ("3_DbinB", "3_DbinC", "4_DbinB", "4_DbinC", "6_DbinC"):
        Path(f"clip/frame_{name}.bin").unlink()
    write_numbered_frames("clip/frame_0{}_DbinB.bin", "clip/frame_0{}_DbinC.bin", 1)
    write_numbered_frames("clip/dark_DbinB.bin", "clip/dark_DbinC.bin", 1)
    rgbwfuse.write_bin("clip/frame_8_DbinC.bin", WHITE[0, :8])
    Path("clip/frame_11_DbinB.bin").write_bytes(encode_bin(BAYER[0], LEVELS)[:-2])
    message = run_cli_expecting_error("fuse", "clip", *VIDEO_OPTIONS, "--out", "out")
    for cause in (
        "frame_5_DbinB.bin: frames 3 to 4 are missing",
        "frame_6 has no DbinC frame",
        "frame_1_DbinB.bin: is frame 1, and so is clip/frame_01_DbinB.bin",
        "dark_DbinB.bin: has no frame number",
        "frame_8_DbinC.bin: is 16x8, but the clip starts at 16x12",
        "frame_11_DbinB.bin: is truncated",
    ):
        assert cause in message
    assert not streams
    assert not Path("out").exists()


@pytest.mark.parametrize("out", ["out", "out.mp4"])
def test_an_error_in_mid_clip_leaves_the_earlier_result(out, streams):
    write_numbered_frames()
    run_cli("fuse", "clip", *VIDEO_OPTIONS, "--out", out)
    rgbwfuse.write_bin("clip/frame_9_DbinB.bin", BAYER[0].T)
    before = read_directory_files(Path())
    assert "frame_9_DbinB.bin: is 12x16, but" in run_cli_expecting_error(
        "fuse", "clip", *VIDEO_OPTIONS, "--out", out, "--force"
    )
    assert read_directory_files(Path()) == before


@pytest.mark.parametrize("out", ["out", "out.mp4"])
def test_an_interrupt_leaves_no_file_and_no_thread(out):
    def raise_interrupt(frame):
        if frame.bayer[0, 0] == BAYER[5, 0, 0]:
            raise KeyboardInterrupt
        return frame.bayer

    files, before, threads = write_dumps(), read_directory_files(Path()), threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        rgbwfuse.fuse_video(files, out, raise_interrupt)
    assert read_directory_files(Path()) == before
    assert threading.active_count() == threads


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["cut.raw", "C.raw", "--size", "16x12"], "cut.raw: ends in part of a frame: frame 11 has 380 of its 384"),
        (["cut.bin", "C.bin"], "cut.bin: ends in part of a frame: frame 11"),
        (["B.bin", "short.bin"], "short.bin: holds 10 frames, but B.bin 11"),
        (["mixed.bin", "C.bin"], "mixed.bin: frame 12 is 12x16 by its header"),
        (["B.raw", "C.raw"], "give --size"),
        (["B.bin", "C.bin", "--white", 425], "C.bin: frame 4: holds the value 430"),
        (["empty.raw"], "is empty"),
        (["flat.npy"], "not integer raw values of shape (frames, height, width)"),
        (["columns.npy"], "Fortran order"),
        (["cut.npy"], "holds 10 whole frames, and its header says 11"),
        (["half.npz"], "has no array 'white'"),
        (["tinted.npz"], "unusable 'gains' or 'ccm'"),
        (["v.mp4"], "`rgbwfuse synth` makes a clip"),
        (["clip/frame_1_DbinC.bin", "clip/frame_1_DbinB.bin"], "give DbinB first"),
        (["clip", "C.bin"], "as two directories or as two dumps"),
        (["B.bin", "C.bin", "B.raw"], "give one directory"),
        (["B.bin", "C.bin", "--gains", 42], "is a single raw file"),
        (["clip", "--gains", 42], "holds no frames at 42 dB"),
        (["clip", "--gain", 42], "--gain selects from a noise profile"),
        (["clip", "--tta"], "--tta is for stills"),
        (["clip", "--grain", 1], "--grain is for stills"),
        (["clip", "--fps", 24], "--fps is for a preview"),
        (["clip", "--info", "none"], "--info is for a preview"),
        (["clip", "--out", "x.png"], "or to an .mp4 preview"),
        (["clip", "--out", "x.mp4", "--fps", 0], "--fps must lie between"),
        (["clip", "--out", "v.mp4"], "already exists"),
    ],
)
def test_invalid_arguments_name_the_cause(arguments, cause, streams):
    write_numbered_frames(count=2)
    raw, concatenated = (
        Path(files[0]).read_bytes() for files in (write_dumps(np.ndarray.tobytes, "raw"), write_dumps())
    )
    for name, array in {"flat": BAYER[0], "columns": np.asfortranarray(BAYER), "cut": BAYER}.items():
        np.save(name, array)
    damaged = {
        "cut.raw": raw[:-4],
        "cut.bin": concatenated[:-4],
        "short.bin": concatenated[: -len(concatenated) // FRAME_COUNT],
    }
    damaged |= {"mixed.bin": concatenated + encode_bin(BAYER[0].T, LEVELS), "empty.raw": b"", "v.mp4": b"mine"}
    for name, content in (damaged | {"cut.npy": Path("cut.npy").read_bytes()[:-4]}).items():
        Path(name).write_bytes(content)
    np.savez("half", bayer=BAYER)
    np.savez("tinted", bayer=BAYER, white=WHITE, gains=[2, 1], ccm=np.eye(3))
    before = read_directory_files(Path())
    assert cause in run_cli_expecting_error("fuse", *VIDEO_OPTIONS, "--out", "out", *arguments)
    assert read_directory_files(Path()) == before


def test_a_preview_needs_video(dataset):
    assert "need --video" in run_cli_expecting_error("fuse", dataset, "--out", "clip.mp4")


def test_frames_that_only_the_reading_thread_opens_are_inputs_too(mosaics, streams):
    mosaic = rgbwfuse.read_bin(rgbwfuse.read_dataset(mosaics).scenes[0].colour[42])
    for number in (1, 2):
        rgbwfuse.write_bin(f"clip/{number}.bin", mosaic)
    assert "1.bin: is an input" in run_cli_expecting_error("fuse", "clip", *VIDEO_OPTIONS, "--out", "clip", "--force")


def test_memory_does_not_grow_with_the_clip(streams):
    frame = encode_bin(np.full((256, 256), 200), LEVELS)
    Path("long.bin").write_bytes(frame * 120)
    rgbwfuse.fuse_video(write_dumps(), "warm", "classical")
    tracemalloc.start()
    rgbwfuse.fuse_video(["long.bin", "long.bin"], "out", "classical")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40 * len(frame)


def test_reading_and_writing_run_concurrently_with_the_caller():
    was_read, resume, written = threading.Event(), threading.Event(), []

    def generate_items():
        yield 1
        was_read.set()
        yield from range(2, QUEUE_LENGTH + 1)

    with (
        read_ahead(generate_items()) as ready,
        write_behind(lambda item: written.append(resume.wait(30) and item)) as queue,
    ):
        for item in ready:
            assert was_read.wait(30)
            queue(item)
        resume.set()
    assert written == list(range(1, QUEUE_LENGTH + 1))


def test_the_failure_of_a_last_write_is_raised():
    with pytest.raises(ZeroDivisionError), write_behind(lambda item: 1 / item) as queue:
        queue(0)


@pytest.mark.parametrize("pattern", rgbwfuse.BayerPattern)
def test_the_preview_isp_agrees_with_the_official_stages(pattern):
    sensor, (y, x) = make_sensor(pattern, 256, 4095), np.mgrid[:240, :320]
    bayer = sensor.levels.to_codes(sensor.pattern.mosaic(np.dstack([x / 320, 0.2 + y / 400, 0.6 - y / 500])))
    expected = rgbwfuse.render(bayer, PROFILE, sensor=sensor, demosaic="bilinear").astype(int)
    assert np.quantile(abs(render_preview(bayer, PROFILE, sensor)[..., ::-1] - expected), 0.98) <= 1


def test_a_preview_shows_each_gain_in_the_clips_color_profile(streams):
    rgbwfuse.synth(write_video(Path("v.mp4"), make_panning_frames(3)), "clip", gains=[6, 12], seed=2)
    run_cli("fuse", "clip", *VIDEO_OPTIONS, "--out", "p.mp4", "--fps", 12.5)
    (frames, fps), clip = read_video_frames("p.mp4"), rgbwfuse.read_dataset("clip")
    expected = np.array(
        [rgbwfuse.render(clip.truth(scene), scene.profile(), demosaic="bilinear") for scene in clip.scenes] * 2
    )
    assert fps == 12.5
    assert frames.shape == expected.shape
    assert abs(frames.mean((1, 2)) - expected.mean((1, 2))).max() < 5


@pytest.mark.parametrize(("profile_arrays", "redness"), [({}, 0), ({"gains": [2, 1, 1], "ccm": np.eye(3)}, 30)])
def test_a_preview_keeps_the_first_frames_balance(profile_arrays, redness, streams):
    rgb = [np.full((32, 32, 3), color, np.uint16) for color in ([200, 200, 200], [200, 200, 600])]
    bayer = np.array([rgbwfuse.BayerPattern.GBRG.mosaic(image) for image in rgb])
    np.savez("clip", bayer=bayer, white=np.full_like(bayer, 400), **profile_arrays)
    run_cli("fuse", "clip.npz", *VIDEO_OPTIONS, "--out", "p.mp4")
    first, second = read_video_frames("p.mp4")[0].mean((1, 2))
    assert redness - 5 < first[0] - first[1] < redness + 15
    assert second[2] - second[1] > 60


def test_a_preview_has_one_size(streams):
    write_numbered_frames(count=1)
    for plane in "BC":
        rgbwfuse.write_bin(f"clip/other_1_Dbin{plane}.bin", BAYER[0].T)
    assert "other_1 is 12x16" in run_cli_expecting_error("fuse", "clip", *VIDEO_OPTIONS, "--out", "p.mp4")
