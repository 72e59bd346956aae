"""The shipped networks on valid frames that are unlike their usual input."""

from dataclasses import replace
from functools import cache

import cv2
import numpy as np
import pytest

import rgbwfuse
from rgbwfuse import RgbwFrame
from rgbwfuse.simulation.capture import simulate_from_photo
from tests.support import CROPS, compute_raw_psnr

SENSOR = rgbwfuse.read_sensor("fusion")
NOISE = rgbwfuse.read_noise("mipi-binned")
STILL_METHODS = ["lite"]
WHITE_CHANGES = {
    "half": lambda white: np.rint((white - float(SENSOR.black)) * 0.5 + SENSOR.black),
    "quarter": lambda white: np.rint((white - float(SENSOR.black)) * 0.25 + SENSOR.black),
    "shifted right": lambda white: np.pad(white, ((0, 0), (1, 0)), "edge")[:, :-1],
    "shifted down": lambda white: np.pad(white, ((1, 0), (0, 0)), "edge")[:-1],
}
load_fuser = cache(rgbwfuse.load_fuser)


def simulate_frame(image, gain_db, seed=0):
    """Return the noisy frame and the ground truth of `image`."""
    rng = np.random.default_rng(seed)
    capture = simulate_from_photo(image, SENSOR, rng)
    return RgbwFrame(*(NOISE.at(gain_db).sample(plane, rng) for plane in capture.base_planes)), capture.truth


def compute_fused_psnr(frame, target, method):
    return compute_raw_psnr(rgbwfuse.fuse(frame, method=load_fuser(method)), target)


@pytest.fixture(scope="module")
def real_crops(shared):
    dataset = rgbwfuse.read_dataset(CROPS)
    return [(dataset.frame(scene, 24), dataset.truth(scene)) for scene in dataset.scenes]


@pytest.mark.parametrize("method", [*STILL_METHODS, "live"])
def test_no_pixel_gets_a_gross_error(real_crops, method):
    for frame, target in real_crops:
        signal = target.astype(float) - SENSOR.black
        limit = np.abs(frame.bayer - target.astype(float)).max() + 6 * np.sqrt(NOISE.at(24).variance(signal))
        assert (np.abs(rgbwfuse.fuse(frame, method=load_fuser(method)) - target.astype(float)) <= limit).all()


@pytest.mark.slow
@pytest.mark.parametrize("method", STILL_METHODS)
def test_no_sharp_photograph_loses_a_twentieth_of_a_db_at_low_gain(shared, method):
    losses = {}
    for index, path in enumerate(sorted((shared / "photos").glob("*/*.*"))[::2]):
        image = cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)
        top, left = (size // 2 - 192 for size in image.shape[:2])
        frame, target = simulate_frame(np.ascontiguousarray(image[top : top + 384, left : left + 384]), 6, index)
        losses[path.name] = compute_raw_psnr(frame.bayer, target) - compute_fused_psnr(frame, target, method)
    assert len(losses) == 58
    assert {name: loss for name, loss in losses.items() if loss >= 0.05} == {}


@pytest.mark.parametrize("background", [20, 100, 250])
def test_a_stream_keeps_a_light_of_one_pixel(background):
    rng, stream = np.random.default_rng(0), rgbwfuse.Stream()
    lights = np.zeros((128, 128), bool)
    lights[10::15, 10::15] = True
    planes = [SENSOR.black + response * background + 300 * lights for response in (1, 2)]
    for _ in range(6):
        fused = stream.fuse(RgbwFrame(*(NOISE.at(24).sample(plane, rng) for plane in planes)))
        assert fused[lights].mean() - SENSOR.black - background >= 0.8 * 300


@pytest.mark.parametrize("method", STILL_METHODS)
@pytest.mark.parametrize("edge_frequency", [1 / 16, 1 / 8, 1 / 4])  # cycles per sensor pixel; binned Nyquist is 1 / 4
def test_a_zone_plate_is_within_1_db_of_classical(method, edge_frequency):
    y, x = np.mgrid[:512, :512] - 255.5
    plate = 0.5 + 0.45 * np.cos(np.pi * (x * x + y * y) * edge_frequency / 256)
    frame, target = simulate_frame(np.dstack([plate.astype(np.float32)] * 3), 24)
    assert compute_fused_psnr(frame, target, method) >= compute_fused_psnr(frame, target, "classical") - 1


@pytest.mark.parametrize("method", STILL_METHODS)
@pytest.mark.parametrize("change", WHITE_CHANGES)
def test_a_degraded_white_frame_is_no_worse_than_none(real_crops, method, change):
    def compute_mean_psnr(change_white):
        frames = [replace(frame, white=change_white(frame.white).astype(np.uint16)) for frame, _ in real_crops]
        targets = [target for _, target in real_crops]
        return np.mean([compute_fused_psnr(*pair, method) for pair in zip(frames, targets, strict=True)])

    assert compute_mean_psnr(WHITE_CHANGES[change]) >= compute_mean_psnr(
        lambda white: np.full_like(white, SENSOR.black)
    )
