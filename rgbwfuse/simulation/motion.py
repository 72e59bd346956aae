"""Synthesize short clips of linear light from photographs, with camera and object motion."""

from collections.abc import Callable

import cv2
import numpy as np

from rgbwfuse.arrays import Array

# Distances are in sensor pixels, of which a binned frame's pixel has two.
_SPEEDS = 0.1, 24  # per frame; from a slow drift to a fast pan
_MAX_RESIDUAL_SHIFT = 2  # in either direction, after the recurrent state is aligned by whole Bayer tiles
_ROTATION_PER_PIXEL = 0.002  # radians, or relative change of scale, per pixel of speed
_CAMERA_MODE_PROBABILITIES = {"fixed": 0.3, "aligned": 0.35, "moving": 0.35}
_FOREGROUND_PROBABILITY = 0.4
_EXPOSURE_CHANGE_PROBABILITY, _EXPOSURE_STOPS = 0.2, (0.01, 1.5)


def sample_log_uniform(bounds: tuple[float, float], rng: np.random.Generator) -> float:
    return float(bounds[0] * (bounds[1] / bounds[0]) ** rng.random())


def _sample_pan(frame_count: int, speed: float, rng: np.random.Generator) -> Array:
    """Return the (frame_count, 4) poses of a pan with jitter: x shift, y shift, angle and log scale."""
    jitter = rng.random()
    steps = (1 - jitter) * rng.normal(size=4) + jitter * rng.normal(size=(frame_count, 4))
    path = (steps * speed * (1, 1, _ROTATION_PER_PIXEL * rng.random(), _ROTATION_PER_PIXEL * rng.random())).cumsum(0)
    return path - path.mean(0)


def _sample_camera_path(frame_count: int, rng: np.random.Generator) -> Array:
    camera = rng.choice(list(_CAMERA_MODE_PROBABILITIES), p=list(_CAMERA_MODE_PROBABILITIES.values()))
    if camera == "moving":
        return _sample_pan(frame_count, sample_log_uniform(_SPEEDS, rng), rng)
    path = np.zeros((frame_count, 4))
    if camera == "aligned":
        path += _sample_pan(frame_count, sample_log_uniform((_SPEEDS[0], _MAX_RESIDUAL_SHIFT), rng), rng)
        pan = _sample_pan(frame_count, sample_log_uniform(_SPEEDS, rng), rng)[:, :2]
        path[:, :2] += (pan + _MAX_RESIDUAL_SHIFT) % (2 * _MAX_RESIDUAL_SHIFT) - _MAX_RESIDUAL_SHIFT
    return path


def _warp_image(image: Array, pose: Array, border: int = cv2.BORDER_REFLECT) -> Array:
    size = len(image)
    matrix = cv2.getRotationMatrix2D((size / 2, size / 2), np.degrees(pose[2]), np.exp(pose[3]))
    matrix[:, 2] += pose[:2]
    return cv2.warpAffine(image, matrix, (size, size), borderMode=border)


def _sample_mask(size: int, rng: np.random.Generator) -> Array:
    """Return the alpha mask in 0..1 of a random polygon with blurred edges."""
    mask, radius = np.zeros((size, size), np.uint8), size * sample_log_uniform((0.03, 0.5), rng)
    stretch = rng.normal(size=(2, 2))
    corners = rng.uniform(0, size, 2) + rng.normal(0, radius, (int(rng.integers(3, 9)), 2)) @ stretch
    cv2.fillPoly(mask, [corners.astype(np.int32)], (255,), cv2.LINE_AA)
    return cv2.GaussianBlur(mask.astype(np.float32) / 255, (0, 0), sample_log_uniform((0.5, 3), rng))


def synthesize_motion(sample_image: Callable[[], Array], frame_count: int, rng: np.random.Generator) -> list[Array]:
    """Return the square linear frames of one shot. `sample_image` supplies the background and foreground objects."""
    background, camera = sample_image(), _sample_camera_path(frame_count, rng)
    frames = [_warp_image(background, pose) if pose.any() else background for pose in camera]
    while rng.random() < _FOREGROUND_PROBABILITY:
        foreground, mask = sample_image(), _sample_mask(len(background), rng)
        for index, pose in enumerate(camera + _sample_pan(frame_count, sample_log_uniform(_SPEEDS, rng), rng)):
            alpha = _warp_image(mask, pose, cv2.BORDER_CONSTANT)
            frames[index] = cv2.blendLinear(_warp_image(foreground, pose), frames[index], alpha, 1 - alpha)
    return frames


def sample_exposures(frame_count: int, rng: np.random.Generator) -> Array:
    """Return an exposure factor for each frame: constant, one step, or a ramp."""
    if rng.random() >= _EXPOSURE_CHANGE_PROBABILITY:
        return np.ones(frame_count)
    stops = sample_log_uniform(_EXPOSURE_STOPS, rng) * rng.choice([-1, 1])
    is_step = rng.random() < 0.5
    shape = np.arange(frame_count) >= rng.integers(frame_count) if is_step else np.linspace(0, 1, frame_count)
    return 2 ** (stops * shape)
