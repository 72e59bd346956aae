"""Sample one training patch: a window of a stored source, with noise and sensor artifacts."""

from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np

from rgbwfuse.arrays import Array
from rgbwfuse.errors import RgbwError
from rgbwfuse.estimation.variance_fit import fit_pair
from rgbwfuse.formats.noise_json import read_noise
from rgbwfuse.sensor.color import ColorProfile
from rgbwfuse.sensor.levels import RawLevels
from rgbwfuse.sensor.noise import MAX_GAIN_DB, NO_NOISE, NoiseModel
from rgbwfuse.sensor.pattern import DIHEDRAL_TRANSFORMS
from rgbwfuse.sensor.presets import DEFAULT_NOISE, TRACK_GAINS
from rgbwfuse.sensor.sensor import Sensor
from rgbwfuse.simulation.augmentation import (
    Augmentation,
    apply_cutmix,
    augment_image,
    augment_white,
    decode_photo,
    resize_photo,
    sample_event,
    scale_white,
)
from rgbwfuse.simulation.capture import Capture, CaptureConditions, compute_additional_noise, compute_mean_light
from rgbwfuse.simulation.frame_store import StoredFrame
from rgbwfuse.simulation.motion import sample_exposures, sample_log_uniform, synthesize_motion
from rgbwfuse.simulation.readout import simulate_readout
from rgbwfuse.simulation.sampling import Sampling

_NEAR_SATURATION = 0.9  # of white
_MAX_DETAIL = 6  # in 8-bit levels; a window with more detail is not preferred further
_DETAIL_WINDOW_SIZE = 5


@dataclass(frozen=True)
class Patch:
    """`planes` is (C, frames, P, P): the ground truth, then the input. All values are for signals in 0..1."""

    planes: Array
    noise: NoiseModel
    grain: NoiseModel
    profile: ColorProfile


@dataclass(frozen=True)
class _SceneMetadata:
    """The metadata of a captured scene. `recorded_noise` has the noise of each recorded input."""

    levels: RawLevels
    profile: ColorProfile
    grain: NoiseModel
    base_noise: NoiseModel = NO_NOISE
    recorded_noise: tuple[NoiseModel, ...] = ()


type StoredSource = tuple[StoredFrame, _SceneMetadata | None]


@dataclass(frozen=True)
class _Window:
    """(frames, P, P) DN. `noisy` has the recorded inputs if they are to be used without fresh noise."""

    scene: _SceneMetadata
    ground_truth: Array
    base_planes: list[Array]
    noisy: list[list[Array]]

    def scale_exposure(self, factor: float) -> _Window:
        """Return the window with its signal above black, and the noise in it, scaled by `factor`."""
        black, scene = self.scene.levels.black, self.scene

        def scale_plane(plane: Array) -> Array:
            return (plane.astype(np.float32) - black) * np.float32(factor) + black

        scene = replace(scene, grain=scene.grain.rescaled(factor), base_noise=scene.base_noise.rescaled(factor))
        if self.noisy:
            scene = replace(scene, recorded_noise=tuple(model.rescaled(factor) for model in scene.recorded_noise))
        noisy = [list(map(scale_plane, planes)) for planes in self.noisy]
        return _Window(scene, scale_plane(self.ground_truth), list(map(scale_plane, self.base_planes)), noisy)


def _compute_acceptance(pixels: Array) -> float:
    """Return the probability of keeping a photograph's window, which grows with the detail of its green channel."""
    white = np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else 1
    green = np.ascontiguousarray(pixels[..., 1])
    detail = cv2.mean(cv2.absdiff(green, cv2.blur(green, (_DETAIL_WINDOW_SIZE,) * 2)))[0] * 255 / white
    return (min(detail, _MAX_DETAIL) + 1) / (_MAX_DETAIL + 1)


class PatchSampler:
    """Samples patches from sources that it stores on disk. `sensor` has a network's CFA layout."""

    def __init__(self, sensor: Sensor, sampling: Sampling, augmentation: Augmentation) -> None:
        self._sensor, self._sampling, self._augmentation = sensor, sampling, augmentation
        self._period = sensor.grid.period
        if sampling.patch % self._period:
            raise RgbwError(f"data.patch must be a multiple of the CFA period, {self._period}")
        self._profile = read_noise(sampling.noise or sensor.noise or DEFAULT_NOISE)
        measured_gains = sensor.noise and not sampling.noise and tuple(sensor.noise.gains)
        self._gains = sampling.gains or measured_gains or TRACK_GAINS[sensor.mode]
        self._noise_by_gain = {gain: self._profile.added_at(gain, sensor.binned) for gain in self._gains}
        # Whether the challenge's binned frames carry a sensor pixel's variance, or half of it, is unknown.
        is_variance_unknown = sensor.binned and not (sampling.noise or sensor.noise)
        self._variance = sampling.variance or (0.5 if is_variance_unknown else 1.0, 1.0)
        self._transforms = sensor.grid.find_transforms_to(sensor.grid)[: None if augmentation.flips else 1]
        self._scene_window_size = sampling.patch + self._period * augmentation.flips
        self._sensor_window_size = sampling.patch * (2 if sensor.binned else 1)
        self._sources: list[StoredSource] = []
        self._photos: list[StoredFrame] = []

    def add_source(self, source: StoredSource) -> None:
        frame, scene = source
        self._sources.append(source)
        if scene is None:
            self._photos.append(frame)

    def store_source(self, source: Array | Capture, path: Path) -> StoredSource:
        """Write a photograph or a capture to `path` and return it for `add_source`. Thread-safe."""
        if not isinstance(source, Capture):
            max_window_size = round(self._sensor_window_size / min(*self._sampling.zoom, 1))
            return StoredFrame.write(path, source, max_window_size, self._period), None
        if self._sampling.frames > 1:
            raise RgbwError("clips are made from photographs alone; to train on raw frames, set data.frames to 1")
        levels, inputs = source.sensor.levels, list(source.noisy.values())
        recorded_planes = [] if self._sampling.fresh else [plane for planes in inputs for plane in planes]
        frame = np.stack([source.truth, source.base_planes[-1], *recorded_planes], -1)
        # A mosaic is measured against the least noisy one, whose noise then counts twice.
        noise_floor = NO_NOISE if self._sensor.binned else source.base_noise
        fits = (fit_pair(source.base_planes[0], planes[0], levels).beyond(noise_floor) for planes in inputs)
        recorded_noise = tuple(noise_floor if fit == NO_NOISE else fit for fit in fits)
        scene = _SceneMetadata(levels, source.profile, source.sensor.frame_grain, source.base_noise, recorded_noise)
        return StoredFrame.write(path, frame, self._scene_window_size, self._period), scene

    def sample_patch(self, rng: np.random.Generator) -> Patch:
        patch = self._sample_unmixed_patch(rng)
        if rng.random() < self._augmentation.cutmix:
            other_planes = self._sample_unmixed_patch(rng, patch.noise).planes
            patch = replace(patch, planes=apply_cutmix(patch.planes, other_planes, self._period, rng))
        return patch

    def _sample_unmixed_patch(self, rng: np.random.Generator, unit_noise: NoiseModel | None = None) -> Patch:
        frame, scene = self._sources[rng.integers(len(self._sources))]
        window = self._sample_scene_window(frame, scene, rng) if scene else self._sample_photo_window(frame, rng)
        levels, gain_index = window.scene.levels, int(rng.integers(2**20))
        if self._sensor.binned:
            window.base_planes[1] = scale_white(window.base_planes[1], levels.black, self._augmentation, rng)
        planes, noise = self._add_noise(window, gain_index, unit_noise and unit_noise.rescaled(levels.span), rng)
        if rng.random() < self._augmentation.mixup:
            other_planes, other_noise = self._add_noise(window, gain_index + 1, None, rng)
            weight = rng.random()
            pairs = zip(planes, other_planes, strict=True)
            planes = [weight * first + (1 - weight) * second for first, second in pairs]
            noise = noise.times(weight**2) + other_noise.times((1 - weight) ** 2)
        if self._sensor.binned:
            planes = [planes[0], augment_white(planes[1], levels.black, self._augmentation, rng)]
        noise, grain = (model.rescaled(1 / levels.span) for model in (noise, window.scene.grain))
        normalized = levels.to_unit(np.array([window.ground_truth, *planes], np.float32))
        return Patch(normalized, noise, grain, window.scene.profile)

    def _sample_scene_window(self, frame: StoredFrame, scene: _SceneMetadata, rng: np.random.Generator) -> _Window:
        size, period, patch = self._scene_window_size, self._period, self._sampling.patch
        top = period * int(rng.integers((frame.height - size) // period + 1))
        left = period * int(rng.integers((frame.width - size) // period + 1))
        pixels = self._transforms[rng.integers(len(self._transforms))].crop(frame.read(top, left, size))[:patch, :patch]
        ground_truth, last_plane, *recorded_planes = pixels.transpose(2, 0, 1)[:, None]
        base_planes = [ground_truth, last_plane] if self._sensor.binned else [last_plane]
        starts = range(0, len(recorded_planes), len(base_planes))
        inputs = [recorded_planes[start : start + len(base_planes)] for start in starts]
        window = _Window(scene, ground_truth, base_planes, inputs)
        if self._augmentation.exposure and pixels.max() < scene.levels.white:
            return window.scale_exposure(2 ** -rng.uniform(0, self._augmentation.exposure))
        return window

    def _sample_photo(self, rng: np.random.Generator) -> StoredFrame:
        return self._photos[rng.integers(len(self._photos))]

    def _sample_pixels(self, frame: StoredFrame, rng: np.random.Generator) -> Array:
        """Return a square window of `frame`. With `prefer_detail`, a rejected one is replaced from any photograph."""
        size = round(self._sensor_window_size / sample_log_uniform(self._sampling.zoom, rng))
        while True:
            top, left = (int(rng.integers(length - size + 1)) for length in (frame.height, frame.width))
            pixels = frame.read(top, left, size)
            if not self._sampling.prefer_detail or rng.random() < _compute_acceptance(pixels):
                return pixels
            frame = self._sample_photo(rng)

    def _sample_image(self, frame: StoredFrame, rng: np.random.Generator) -> Array:
        """Return an augmented window of a photograph, as the linear light on each sensor pixel."""
        pixels = self._sample_pixels(frame, rng)
        transform = DIHEDRAL_TRANSFORMS[rng.integers(len(DIHEDRAL_TRANSFORMS)) if self._augmentation.flips else 0]
        # An RGB image has no CFA phase, so OpenCV may flip it, which is far faster than copying a reversed view.
        pixels = cv2.transpose(pixels) if transform.transpose else pixels
        for axis, flipped in enumerate((transform.flip_rows, transform.flip_columns)):
            pixels = cv2.flip(pixels, axis) if flipped else pixels
        linear = decode_photo(pixels, self._augmentation, rng)
        linear = resize_photo(linear, self._sensor_window_size, self._augmentation, rng)
        return augment_image(linear, self._augmentation, rng)

    def _sample_clip(self, rng: np.random.Generator) -> list[Array]:
        frames = self._sampling.frames
        cut = int(rng.integers(1, frames)) if rng.random() < self._augmentation.cuts else frames
        clip = []
        for length in filter(None, (cut, frames - cut)):
            clip += synthesize_motion(lambda: self._sample_image(self._sample_photo(rng), rng), length, rng)
        return clip

    def _sample_photo_window(self, frame: StoredFrame, rng: np.random.Generator) -> _Window:
        settings, sensor, frames = self._augmentation, self._sensor, self._sampling.frames
        images = [self._sample_image(frame, rng)] if frames == 1 else self._sample_clip(rng)
        grain = 0 if sample_event(settings.no_grain, rng) else rng.uniform(*settings.grain)
        conditions = CaptureConditions.sample(compute_mean_light(images[0], sensor), rng)
        exposures = sample_exposures(frames, rng) if frames > 1 else [1]
        captures = [
            conditions.scale_exposure(exposure).simulate_capture(image, sensor, rng, grain)
            for exposure, image in zip(exposures, images, strict=True)
        ]
        clip = np.array([(capture.truth, *capture.base_planes) for capture in captures])
        ground_truth, *base_planes = clip.swapaxes(0, 1)
        scene = _SceneMetadata(sensor.levels, conditions.profile, sensor.frame_grain.times(grain))
        return _Window(scene, ground_truth, base_planes, [])

    def _sample_noise_model(self, scene: _SceneMetadata, gain_index: int, rng: np.random.Generator) -> NoiseModel:
        sampling = self._sampling
        if scene.recorded_noise and sampling.noise is None:
            model = scene.recorded_noise[gain_index % len(scene.recorded_noise)]
            factors = sampling.variance or (1.0, 1.0)
        else:
            gain = self._gains[gain_index % len(self._gains)]
            model, factors = self._noise_by_gain[gain], self._variance
            if sampling.gain_spread and model != NO_NOISE:
                shifted_gain = min(abs(gain + sampling.gain_spread * rng.uniform(-1, 1)), MAX_GAIN_DB)
                model = self._profile.at(shifted_gain, self._sensor.binned)
        model = model.in_codes_of(scene.levels).times(sample_log_uniform(factors, rng))
        read = sample_log_uniform(sampling.read_variance, rng)
        return NoiseModel(model.shot, model.read * read, model.row * read)

    def _add_noise(
        self, window: _Window, gain_index: int, noise: NoiseModel | None, rng: np.random.Generator
    ) -> tuple[list[Array], NoiseModel]:
        scene = window.scene
        if window.noisy:
            gain_index %= len(window.noisy)
            return window.noisy[gain_index], scene.recorded_noise[gain_index]
        noise = noise or self._sample_noise_model(scene, gain_index, rng)
        # Where noise is added to single pixels, they clip before binning. That only shows near saturation.
        threshold = _NEAR_SATURATION * scene.levels.white
        clip_before_binning = rng.random() < 0.5 and window.base_planes[-1].max() > threshold
        models = compute_additional_noise(noise, len(window.base_planes), scene.base_noise)
        readout_options = {"poisson": self._sampling.poisson, "clip_before_binning": clip_before_binning}
        planes = simulate_readout(window.base_planes, models, scene.levels, self._augmentation, rng, **readout_options)
        return planes, noise
