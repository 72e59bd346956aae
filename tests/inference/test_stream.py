"""`Stream` with the shipped `live`, on simulated clips of images that it was not trained on."""

import gc
from functools import cache

import cv2
import numpy as np
import pytest
import torch
from skimage import data

import rgbwfuse
from rgbwfuse import RgbwError, RgbwFrame, Stream
from rgbwfuse.estimation import noise_tracker as tracking
from rgbwfuse.inference import history
from rgbwfuse.networks.checkpoint import load_model
from rgbwfuse.networks.pretrained import find_pretrained_weights
from rgbwfuse.sensor.presets import FUSION
from rgbwfuse.simulation.capture import CaptureConditions, compute_mean_light, to_linear
from tests.support import CROPS, GRAIN, LEVELS, PROFILE, compute_raw_psnr, make_sensor

LIVE_WEIGHTS = find_pretrained_weights("live")["fusion"]
NOISE = rgbwfuse.read_noise("mipi-binned")


@cache
def load_scene(name):
    image = cv2.resize(to_linear(getattr(data, name)()), (900, 700), interpolation=cv2.INTER_CUBIC)
    conditions = CaptureConditions.sample(compute_mean_light(image, FUSION), np.random.default_rng(0))
    return image, conditions.scale_exposure(0.1 / (conditions.response[1, :3] @ compute_mean_light(image, FUSION)))


def simulate_clip(name="astronaut", frames=10, pan=0, gain=42, exposure=1, seed=0):
    """Yield 160x128 frames with their ground truth. `pan` is in sensor pixels a frame."""
    (image, conditions), rng = load_scene(name), np.random.default_rng(seed)
    for index in range(frames):
        window = image[100 + index * pan // 2 :, 200 + index * pan :][:256, :320]
        capture = conditions.scale_exposure(exposure).simulate_capture(window, FUSION, rng)
        yield RgbwFrame(*(NOISE.at(gain).sample(plane, rng) for plane in capture.base_planes)), capture.truth


def compute_psnrs(clip, fuse=None):
    fuse = fuse or Stream().fuse
    return np.array([compute_raw_psnr(fuse(frame), target) for frame, target in clip])


def test_a_still_scene_beats_lite_and_flickers_less():
    frames, targets = zip(*simulate_clip(frames=14), strict=True)
    live, lite = (list(map(Stream(method).fuse, frames))[8:] for method in ("live", "lite"))
    assert compute_raw_psnr(live[-1], targets[-1]) > compute_raw_psnr(lite[-1], targets[-1]) + 2
    assert rgbwfuse.flicker(live, targets[8:], PROFILE) < rgbwfuse.flicker(lite, targets[8:], PROFILE) / 2


def test_the_first_frame_and_one_after_a_reset_are_fused_as_stills():
    (first, _), (second, _) = simulate_clip(frames=2)
    stream = Stream()
    assert (stream.fuse(first.bayer, first.white) == rgbwfuse.fuse(first, method="live")).all()
    assert (stream.fuse(second) != rgbwfuse.fuse(second, method="live")).any()
    stream.reset()
    assert (stream.fuse(second) == rgbwfuse.fuse(second, method="live")).all()


def test_history_follows_a_pan(monkeypatch):
    still_psnr = compute_psnrs(simulate_clip(pan=13), rgbwfuse.load_fuser("live"))[4:].mean()
    aligned_psnr = compute_psnrs(simulate_clip(pan=13))[4:].mean()
    monkeypatch.setattr(history, "align_state", None)
    assert aligned_psnr > max(still_psnr, compute_psnrs(simulate_clip(pan=13))[4:].mean()) + 0.5


@pytest.mark.parametrize(
    "change", [{"name": "coffee"}, {"gain": 30}, {"gain": 47}, {"exposure": 0.5}, {"exposure": 1.1}], ids=str
)
def test_a_cut_or_a_change_of_gain_or_exposure_does_no_harm(change):
    stream = Stream()
    compute_psnrs(simulate_clip(frames=6), stream.fuse)
    after, without_history = (
        compute_psnrs(simulate_clip(frames=3, seed=1, **change), fuse) for fuse in (stream.fuse, None)
    )
    assert after[0] > without_history[0] - 0.5 and (after[1:] > without_history[1:] - 0.2).all()


def test_nothing_of_the_old_scene_shows_in_the_second_frame_after_a_cut():
    stream, (_, old) = Stream(noise=NOISE, gain=42), next(simulate_clip())
    compute_psnrs(simulate_clip(frames=6), stream.fuse)
    new, targets = zip(*simulate_clip("coffee", 2, seed=1), strict=True)
    after, without_history = (
        list(map(element.fuse, new))[1].astype(float) for element in (stream, Stream(noise=NOISE, gain=42))
    )
    ghost = old.astype(float) - targets[1]
    assert abs(((after - without_history) * ghost).sum() / (ghost**2).sum()) < 0.002


@pytest.mark.slow
def test_neither_error_nor_memory_drifts():
    rng, noise, stream = np.random.default_rng(0), NOISE.at(42), Stream()
    target = np.tile(np.arange(100, 340, 5), (32, 1))

    def fuse_frames(count):
        planes = (target, np.minimum(2 * target - 64, 1023))
        return [
            compute_raw_psnr(stream.fuse(*(noise.sample(element, rng) for element in planes)), target)
            for _ in range(count)
        ]

    def count_tensors():
        gc.collect()
        return sum(type(element) is torch.Tensor for element in gc.get_objects())

    early, tensor_count = fuse_frames(150)[30:], count_tensors()
    late = fuse_frames(300)[-120:]
    assert abs(np.mean(early) - np.mean(late)) < 0.3 and count_tensors() <= tensor_count


def test_the_noise_is_estimated_seldom_but_at_once_when_it_changes(monkeypatch):
    estimates, original = [], tracking.estimate_noise
    monkeypatch.setattr(tracking, "estimate_noise", lambda frame: estimates.append(1) or original(frame))
    tracker = tracking.NoiseTracker()
    for gain in (42, 39, 24):
        actual = [(tracker(frame) + GRAIN).variance(100) for frame, _ in simulate_clip(frames=8, gain=gain)]
        assert actual == pytest.approx([(NOISE.at(gain) + GRAIN).variance(100)] * 8, rel=0.15)
    assert len(estimates) <= 6


def test_a_gain_may_be_given_with_each_frame():
    ((frame, _),) = simulate_clip(frames=1)
    actual = Stream(noise="mipi-binned", gain=24).fuse(frame, gain=42)
    assert (actual == Stream(noise=NOISE.at(42)).fuse(frame)).all()
    with pytest.raises(RgbwError, match="noise profile"):
        Stream().fuse(frame, gain=42)


@pytest.mark.parametrize("white_level", [LEVELS.black, LEVELS.white])
def test_a_constant_white_frame_is_denoised_as_by_lite(white_level):
    stream = Stream()
    for frame, target in simulate_clip(frames=3):
        white = np.full_like(frame.white, white_level)
        actual = stream.fuse(frame.bayer, white)
        assert (actual == rgbwfuse.fuse(frame.bayer, white, "lite")).all()
        assert compute_raw_psnr(actual, target) > compute_raw_psnr(frame.bayer, target) + 6


def test_the_history_survives_a_frame_with_a_constant_white_frame():
    (first, _), (second, _) = simulate_clip(frames=2)
    interrupted, uninterrupted = Stream(), Stream()
    interrupted.fuse(first)
    uninterrupted.fuse(first)
    interrupted.fuse(first.bayer, np.full_like(first.white, LEVELS.white))
    assert (interrupted.fuse(second) == uninterrupted.fuse(second)).all()


def test_other_patterns_sizes_and_tiles():
    expected = compute_psnrs(simulate_clip(frames=6))[-1]
    tiled = rgbwfuse.NetworkFuser(load_model(LIVE_WEIGHTS)[0], tile=64)
    assert compute_psnrs(simulate_clip(frames=6), Stream(tiled).fuse)[-1] == pytest.approx(expected, abs=0.15)
    stream = Stream(sensor=make_sensor("RGGB", 256, 4092))
    stream.fuse(
        *(4 * plane[1:19] for plane in next(simulate_clip())[0].planes)
    )  # another size, so its history is discarded
    for frame, target in simulate_clip(frames=6):
        actual = compute_raw_psnr(stream.fuse(4 * frame.bayer[1:-1], 4 * frame.white[1:-1]) / 4, target[1:-1])
    assert actual == pytest.approx(expected, abs=0.3)


def test_invalid_frames_are_rejected_and_keep_the_history():
    stream, ((frame, _),) = Stream(), simulate_clip(frames=1)
    stream.fuse(frame)
    for planes in ((frame.bayer, frame.white[2:]), (frame.bayer + LEVELS.white, frame.white), ("B.bin", "C.bin")):
        with pytest.raises(RgbwError):
            stream.fuse(*planes)
    with pytest.raises(RgbwError, match="trained for fusion"):
        stream.fuse(rgbwfuse.MosaicFrame(frame.bayer))
    assert (stream.fuse(frame) != rgbwfuse.fuse(frame, method="live")).any()


@pytest.mark.slow
def test_live_is_small_and_accurate_on_stills(official, tmp_path):
    rgbwfuse.fuse_dataset(CROPS, tmp_path, "live")
    assert rgbwfuse.score(tmp_path, CROPS, scorer=official).mean["PSNR"] >= 34.4
    assert LIVE_WEIGHTS.stat().st_size < 2e6
