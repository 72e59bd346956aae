"""Convert a dataset's scene, or a camera raw, into a capture for the simulated sensor."""

from dataclasses import dataclass, replace

import numpy as np

from rgbwfuse.arrays import Array, RawImage
from rgbwfuse.datasets.dataset import Dataset, Scene
from rgbwfuse.datasets.gains import Gain, sort_gains
from rgbwfuse.errors import RgbwError, prefix_errors
from rgbwfuse.estimation.cfa_detection import check_cfa, is_mosaic
from rgbwfuse.estimation.noise import estimate_noise
from rgbwfuse.estimation.variance_fit import fit_pair
from rgbwfuse.formats.raw import read_raw_values
from rgbwfuse.progress import log
from rgbwfuse.sensor.binning import bin_values
from rgbwfuse.sensor.color import ColorProfile
from rgbwfuse.sensor.frame import convert_black_level, make_frame
from rgbwfuse.sensor.layout import CfaLayout
from rgbwfuse.sensor.levels import RawLevels
from rgbwfuse.sensor.noise import NO_NOISE
from rgbwfuse.sensor.pattern import BayerPattern
from rgbwfuse.sensor.sensor import Plane, Sensor
from rgbwfuse.simulation.capture import Capture, sample_color_profile, simulate_from_bayer
from rgbwfuse.storage.files import File

MIN_IMAGE_SIZE = 8
type _Inputs = dict[Gain, tuple[RawImage, ...]]


@dataclass(frozen=True)
class SimulationSettings:
    """The simulated sensor, and the range of the factor on its residual noise variance."""

    sensor: Sensor
    keep_source_levels: bool = False  # each source keeps its bit depth instead of taking that of `sensor`
    grain: tuple[float, float] = (1, 1)

    def get_sensor(self, levels: RawLevels) -> Sensor:
        return self.sensor.with_levels(levels) if self.keep_source_levels else self.sensor

    def sample_grain_scale(self, rng: np.random.Generator) -> float:
        return float(rng.uniform(*self.grain))


def check_min_size(pixels: Array, file: File) -> Array:
    if min(pixels.shape[:2]) < MIN_IMAGE_SIZE:
        raise RgbwError(f"{file}: is too small to make a scene from; the minimum width and height is {MIN_IMAGE_SIZE}")
    return pixels


def convert_bayer(
    bayer: Array, pattern: BayerPattern, profile: ColorProfile, sensor: Sensor, grain: float, rng: np.random.Generator
) -> Capture:
    """Return the capture of clean `bayer` in 0..1, cropped to the sensor's pattern if `pattern` differs from it."""
    transforms = CfaLayout.from_bayer_pattern(pattern).find_transforms_to(CfaLayout.from_bayer_pattern(sensor.pattern))
    return simulate_from_bayer(sensor.levels.to_codes(transforms[0].crop(bayer)), profile, sensor, rng, grain)


def convert_scene(dataset: Dataset, scene: Scene, settings: SimulationSettings, rng: np.random.Generator) -> Capture:
    """Return the capture of `scene`: its recorded inputs if they fit the task, else simulated from its clean frame."""
    source_sensor, sensor = dataset.sensor, settings.get_sensor(dataset.sensor.levels)
    profile = scene.profile() if scene.info else sample_color_profile(rng)
    ground_truth, raw_inputs = _read_scene(dataset, scene)
    inputs = {gain: _remove_black_offsets(planes, source_sensor, gain) for gain, planes in raw_inputs.items()}
    source_sensor = replace(source_sensor, black_levels=())
    has_mosaics = bool(inputs) and not scene.white
    if has_mosaics and sensor.binned and source_sensor.cell.has_white and source_sensor.cell.binning:
        source_sensor, has_mosaics = source_sensor.in_mode("binned"), False
        inputs = {gain: make_frame(planes, source_sensor).planes for gain, planes in inputs.items()}
        if 0 in inputs:
            ground_truth = inputs[0][0]
        elif not dataset.sensor.binned:  # full-size ground truth cannot be binned to match
            source_sensor, inputs = dataset.sensor, {}
    if ground_truth is not None:
        has_same_mode = inputs and has_mosaics != sensor.binned and source_sensor.binned == sensor.binned
        if has_same_mode and source_sensor.grid.find_transforms_to(sensor.grid):
            return _convert_recorded_inputs(ground_truth, inputs, source_sensor, sensor, profile)
        bayer, pattern = ground_truth, source_sensor.pattern
    elif has_mosaics and 0 in inputs and source_sensor.cell.binning:
        bayer, pattern = bin_values(inputs[0][0], source_sensor.cell)[0], source_sensor.cell.binning.pattern
    else:
        raise RgbwError(f"{dataset.root}: scene {scene.name} has no clean frame: no ground truth and no 0 dB mosaic")
    bayer = source_sensor.levels.to_unit(bayer)
    return convert_bayer(bayer, pattern, profile, sensor, settings.sample_grain_scale(rng), rng)


def _remove_black_offsets(planes: tuple[RawImage, ...], sensor: Sensor, gain: Gain) -> tuple[RawImage, ...]:
    """Return a raw mosaic or pair with `sensor.black` as the black level of every pixel, as in the ground truth."""
    names: tuple[Plane, ...] = ("mosaic",) if len(planes) == 1 else ("bayer", "white")
    named_planes = zip(planes, names, strict=True)
    return tuple(convert_black_level(plane, name, sensor, gain, sensor.black) for plane, name in named_planes)


def _read_scene(dataset: Dataset, scene: Scene) -> tuple[RawImage | None, _Inputs]:
    """Return the ground truth and the inputs by gain. A single clean frame is classified by its pixel statistics."""
    sensor = dataset.sensor
    if scene.white:
        return dataset.truth(scene), {gain: dataset.frame(scene, gain).planes for gain in scene.white}
    ground_truth = check_min_size(dataset.truth(scene), scene.truth) if scene.truth else None
    frames = {gain: (file, check_min_size(read_raw_values(file, sensor), file)) for gain, file in scene.colour.items()}
    if scene.truth and ground_truth is not None and not frames and is_mosaic(ground_truth):
        log.info("%s: read as a mosaic", scene.truth)
        frames, ground_truth = {0: (scene.truth, ground_truth)}, None
    elif frames and sensor.binned and not any(is_mosaic(raw_values) for _, raw_values in frames.values()):
        return frames[0][1] if ground_truth is None and 0 in frames else ground_truth, {}
    for file, raw_values in frames.values():
        with prefix_errors(file):
            check_cfa([raw_values], sensor)
    return ground_truth, {gain: (raw_values,) for gain, (_, raw_values) in frames.items()}


def _convert_recorded_inputs(
    ground_truth: RawImage, inputs: _Inputs, source_sensor: Sensor, sensor: Sensor, profile: ColorProfile
) -> Capture:
    # Frames with the sensor's exact CFA pattern are not flipped to the network's layout.
    is_same_cfa = source_sensor.cell == sensor.cell
    find_transforms = source_sensor.grid.find_transforms_to if is_same_cfa else source_sensor.routes_to
    transform, shape = find_transforms(sensor.grid)[0], ground_truth.shape

    def convert_plane(plane: RawImage) -> RawImage:
        if plane.shape != shape:
            raise RgbwError(f"a scene's inputs give {plane.shape[::-1]}, but its ground truth is {shape[::-1]}")
        return source_sensor.levels.convert(np.ascontiguousarray(transform.crop(plane)), sensor.levels)

    noisy = {gain: tuple(map(convert_plane, inputs[gain])) for gain in sort_gains(inputs)}
    capture = Capture(sensor, convert_plane(ground_truth), next(iter(noisy.values())), profile, noisy=noisy)
    if sensor.binned:
        base_noise = fit_pair(capture.truth, capture.base_planes[0], sensor.levels)
        capture = replace(capture, base_planes=(capture.truth, capture.base_planes[1]), base_noise=base_noise)
    elif 0 not in noisy:
        capture = replace(capture, base_noise=estimate_noise(make_frame(capture.base_planes, sensor)))
    if sensor.binned and capture.base_noise == NO_NOISE:
        noisy.pop(0, None)
    return capture
