"""Video input as phones and editors write it, and the `.mp4` preview."""

import logging
import resource
from fractions import Fraction

import av
import numpy as np
import pytest

import rgbwfuse
from rgbwfuse import RgbwError
from rgbwfuse.formats.video import open_output_video, read_frame_count, read_video
from rgbwfuse.progress import log
from rgbwfuse.storage.files import File
from tests.report.browsers import start_chromium, start_firefox
from tests.videos import make_panning_frames

COLORS = np.uint8([[200, 40, 40], [40, 200, 40], [40, 40, 200], [128, 128, 128]])
LUMA_WEIGHTS = {1: (0.2126, 0.0722), 6: (0.299, 0.114), 9: (0.2627, 0.0593)}  # of red and blue, by H.273 code point
SRGB_TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]])
LIGHT = np.array([[0.6, 0.02, 0.02], [0.02, 0.6, 0.02], [0.2, 0.2, 0.2], [3, 3, 3]])  # reference white is 1


@pytest.fixture
def messages(monkeypatch, caplog):
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, log.name)
    return caplog


def make_stripes(colors, width=64, height=32):
    return np.tile(colors.repeat(width // len(colors), 0), (height, 1, 1))


def sample_stripes(image):
    width = image.shape[1]
    return image[len(image) // 2, width // 8 :: width // 4].astype(float)


def convert_to_ycbcr(signal, matrix, bits=8):
    """Return the (3, H, W) limited-range planes of the (H, W, 3) `signal` in 0..1."""
    red, blue = LUMA_WEIGHTS[matrix]
    luma = signal @ (red, 1 - red - blue, blue)
    chroma = [128 + 112 * (signal[..., index] - luma) / (1 - weight) for index, weight in ((2, blue), (0, red))]
    return np.rint(np.array([16 + 219 * luma, *chroma]) * 2 ** (bits - 8)).astype("u1" if bits == 8 else "u2")


def write_tagged_video(path, signal, matrix, bits=8, **tags):
    pixel_format = "yuv444p" if bits == 8 else f"yuv444p{bits}le"
    with av.open(path, "w") as container:
        stream = container.add_stream("ffv1", 30, height=len(signal), width=signal.shape[1], pix_fmt=pixel_format)
        for name, value in tags.items():
            setattr(stream.cctx, name, value)
        frame = av.VideoFrame(signal.shape[1], len(signal), pixel_format)
        for plane, values in zip(frame.planes, convert_to_ycbcr(signal, matrix, bits), strict=True):
            plane.update(values.tobytes())
        container.mux([*stream.encode(frame), *stream.encode()])
    return File.of(path)


def write_timed_video(path, timestamps, rotation=0, audio_seconds=0):
    """Write a frame at each of `timestamps`, in units of 1/30 s."""
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", 30, width=96, height=64)
        stream.set_display_rotation(rotation)
        if audio_seconds:
            audio = container.add_stream("flac", 8000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * audio_seconds), np.int16), "s16", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux([*audio.encode(silence), *audio.encode()])
        for timestamp, image in zip(timestamps, make_panning_frames(len(timestamps)), strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24")
            frame.pts, frame.time_base = timestamp, Fraction(1, 30)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    ("matrix", "tags", "width"), [(1, {"colorspace": 1}, 64), (6, {"colorspace": 6}, 1280), (6, {}, 64), (1, {}, 1280)]
)
def test_the_matrix_is_the_tagged_one_or_else_the_one_that_players_assume(matrix, tags, width, tmp_path):
    file = write_tagged_video(tmp_path / "a.mkv", make_stripes(COLORS / 255, width), matrix, **tags)
    assert np.abs(sample_stripes(next(read_video(file))) - COLORS).max() <= 1


def encode_pq(light):
    power = (light * 203 / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def encode_hlg(light):
    display = light * 203 / 1000
    scene = display * (display @ (0.2627, 0.678, 0.0593))[:, None] ** (-0.2 / 1.2)
    logarithmic = 0.17883277 * np.log((12 * scene).clip(1) - 0.28466892) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), logarithmic)


@pytest.mark.parametrize(
    ("transfer", "encode", "expected"),
    [(16, encode_pq, LIGHT), (18, encode_hlg, LIGHT), (14, lambda light: light ** (1 / 2.2), LIGHT / 3)],
    ids=["pq", "hlg", "sdr"],
)
def test_bt2020_video_is_linear_light_in_srgb_primaries(transfer, encode, expected, tmp_path):
    signal = make_stripes(encode(expected @ SRGB_TO_BT2020.T))
    file = write_tagged_video(tmp_path / "a.mkv", signal, 9, 10, colorspace=9, color_primaries=9, color_trc=transfer)
    np.testing.assert_allclose(sample_stripes(next(read_video(file))), expected, 0.03, 0.002)
    assert len(rgbwfuse.synth(file.label, tmp_path / "clip")) == 1


@pytest.mark.parametrize("name", ["hlg.mov", "pq.mov"])
def test_hevc_hdr_samples_have_the_colors_that_they_were_made_from(name, shared):
    light = sample_stripes(next(read_video(File.of(shared / "awkward/video" / name))))
    assert np.abs(255 * (1.055 * light ** (1 / 2.4) - 0.055) - COLORS).max() < 2


@pytest.mark.parametrize(
    ("name", "timestamps", "audio_seconds"),
    [
        *((f"variable.{suffix}", [0, 1, 4, 9, 16, 25], 0) for suffix in ("mkv", "mp4", "avi")),
        ("trimmed.mp4", [-3, -2, -1, 0, 1, 2, 3, 4, 5], 0),
        ("longer-audio.mkv", range(6), 2),
    ],
)
def test_an_intact_video_is_not_reported_as_truncated(name, timestamps, audio_seconds, tmp_path, messages):
    path = write_timed_video(tmp_path / name, timestamps, audio_seconds=audio_seconds)
    assert read_frame_count(path) == len(rgbwfuse.synth(path, tmp_path / "clip", gains=[24])) == 6
    assert "states" not in messages.text


def test_a_truncated_matroska_file_is_reported(tmp_path, messages):
    path = write_timed_video(tmp_path / "a.mkv", range(15))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 4 // 5])
    assert 0 < len(rgbwfuse.synth(path, tmp_path / "clip", gains=[24])) < 15
    assert "a.mkv: states a duration of 0.50 s, but ends at" in messages.text


@pytest.mark.parametrize("rotation", [90, 180, -90])
def test_frames_are_upright(rotation, tmp_path):
    paths = write_timed_video(tmp_path / "a.mp4", [0]), write_timed_video(tmp_path / "b.mp4", [0], rotation)
    stored, upright = (next(read_video(File.of(path))) for path in paths)
    assert np.array_equal(upright, np.rot90(stored, rotation // 90))  # the angle is counterclockwise


@pytest.mark.parametrize("content", [b"", b"ffconcat version 1.0\nfile other.mp4\n"], ids=["empty", "playlist"])
def test_a_file_without_frames_of_its_own_is_rejected(content, tmp_path):
    write_timed_video(tmp_path / "other.mp4", [0])
    (tmp_path / "a.mp4").write_bytes(content)
    with pytest.raises(RgbwError, match=r"a\.mp4: cannot be decoded as a video$"):
        next(read_video(File.of(tmp_path / "a.mp4")))


def write_preview(path, image, frame_count=3):
    with open_output_video(path, image.shape[1::-1], 29.97, force=True) as append_frame:
        for _ in range(frame_count):
            append_frame(image[..., ::-1].copy())
    return path


def test_a_preview_is_encoded_and_tagged_as_bt709(tmp_path):
    with av.open(write_preview(tmp_path / "a.mp4", make_stripes(COLORS))) as container:
        stream, frames = container.streams.video[0], list(container.decode(video=0))
        assert (stream.cctx.name, float(stream.average_rate), len(frames)) == ("vp9", 29.97, 3)
    frame = frames[-1]
    assert (frame.colorspace, frame.color_primaries, frame.color_trc, frame.color_range) == (1, 1, 1, 1)
    expected_luma = convert_to_ycbcr(COLORS / 255, 1)[0]
    assert np.abs(sample_stripes(frame.to_ndarray()[: frame.height]) - expected_luma).max() <= 1


def test_a_full_disk_leaves_the_earlier_preview(tmp_path):
    path, limits = write_preview(tmp_path / "a.mp4", make_stripes(COLORS)), resource.getrlimit(resource.RLIMIT_FSIZE)
    earlier, noise = path.read_bytes(), np.random.default_rng(0).integers(256, size=(128, 128, 3), dtype=np.uint8)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(RgbwError, match=r"a\.mp4: cannot be written \(File too large\)"):
            write_preview(path, noise)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == earlier


@pytest.mark.slow
@pytest.mark.parametrize("name", ["chromium", "firefox"])
def test_browsers_play_a_preview_in_its_colors(name, tmp_path_factory):
    directory = tmp_path_factory.mktemp("page")
    with start_chromium() if name == "chromium" else start_firefox(tmp_path_factory.mktemp("profile")) as browser:
        for width, height in ((256, 128), (1280, 720)):  # untagged video gets another matrix at each of these sizes
            write_preview(directory / f"{width}.mp4", make_stripes(COLORS, width, height))
            page = directory / f"{width}.html"
            page.write_text(f'<body style="margin: 0"><video src="{width}.mp4" width="256" muted autoplay></video>')
            browser.open_url(page.as_uri())
            browser.wait_until("document.querySelector('video').ended || document.querySelector('video').error")
            assert browser.find_element("video", "node.error?.message") is None
            browser.wait_for_animation_frames(2)
            errors = np.abs(sample_stripes(browser.take_screenshot()[:128, :256]) - COLORS).max(0)
            # Without a GPU both use libyuv, which caps the BT.709 coefficient of blue at 2 instead of 2.112.
            assert (errors <= (2, 2, 9)).all()
