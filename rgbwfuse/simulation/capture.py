"""Simulate what a sensor captures before noise is added. The ranges are those of the challenge's scenes."""

from dataclasses import dataclass, field

import cv2
import numpy as np

from rgbwfuse.arrays import Array, RawImage
from rgbwfuse.datasets.gains import Gain
from rgbwfuse.estimation.noise import measure_plane
from rgbwfuse.sensor.binning import split_block_sites
from rgbwfuse.sensor.cfa import Cell
from rgbwfuse.sensor.color import GAMMA, ColorProfile
from rgbwfuse.sensor.layout import crop_to_period
from rgbwfuse.sensor.noise import NO_NOISE, PIXELS_PER_BIN, NoiseModel
from rgbwfuse.sensor.presets import MEDIAN_GREEN
from rgbwfuse.sensor.sensor import RGBW_LAYOUT, Sensor

_WHITE_MIX = np.array([0.39, 1.11, 0.48])
_DAYLIGHT = np.array([[1.67, -0.33, -0.34], [-0.20, 1.78, -0.58], [-0.12, -0.76, 1.88]])
_FLUORESCENT = np.array([[2.15, -1.01, -0.14], [-0.27, 1.52, -0.25], [-0.11, -0.60, 1.71]])
_TUNGSTEN = np.array([[1.26, 0.28, -0.54], [-0.55, 1.84, -0.29], [-0.53, -0.36, 1.89]])
_LOG_EXPOSURE_STD = 1.24  # the standard deviation of the log of a scene's mean green
_MAX_EXPOSURE = 3.0
_GRAIN_CORRELATION = 0.55, 0.8  # between the residual noise of a mosaic and of its ground truth
_STRIP_PIXELS = 2**21  # limits the memory of the float32 intermediates


@dataclass(frozen=True, eq=False)
class Capture:
    """A scene in the CFA layout and the levels of `sensor`.

    `base_planes` has the planes that noise is added to: a mosaic, or the ground truth and a white frame. Its last plane
    already contains `base_noise`. `noisy` has the recorded inputs, by gain.
    """

    sensor: Sensor
    truth: RawImage
    base_planes: tuple[RawImage, ...]
    profile: ColorProfile
    base_noise: NoiseModel = NO_NOISE
    noisy: dict[Gain, tuple[RawImage, ...]] = field(default_factory=dict)


def compute_additional_noise(noise: NoiseModel, plane_count: int, base_noise: NoiseModel) -> list[NoiseModel]:
    """Return the noise to add to each base plane so that all have `noise`. The last one has `base_noise` already."""
    return [noise] * (plane_count - 1) + [noise.beyond(base_noise)]


def sample_color_profile(rng: np.random.Generator) -> ColorProfile:
    """Return the profile of an illuminant between shade and tungsten. Warmer ones have less red and more blue gain."""
    warmth = rng.beta(2, 2.5)
    red = np.clip(2.38 * (0.83 / 2.38) ** (warmth * 0.85) * np.exp(rng.normal(0, 0.06)), 0.83, 2.38)
    blue = np.clip(1.10 * (3.19 / 1.10) ** warmth * np.exp(rng.normal(0, 0.06)), 1.10, 3.19)
    weight = rng.random()
    cool_ccm = weight * _DAYLIGHT + (1 - weight) * _FLUORESCENT
    return ColorProfile(red, blue, cool_ccm + (_TUNGSTEN - cool_ccm) * np.clip(3 * warmth - 1.8, 0, 1))


@dataclass(frozen=True)
class _WhiteResponse:
    """The white channel's spectral response: a weighted sum of R, G and B, plus a nonlinear term of about 1%."""

    mix: Array
    nonlinear_weights: list[float]

    @staticmethod
    def sample(rng: np.random.Generator) -> _WhiteResponse:
        mix = _WHITE_MIX * np.exp(rng.normal(0, 0.15, 3)) * rng.uniform(0.85, 1.37)
        return _WhiteResponse(mix.astype(np.float32), rng.normal(0, 0.07, 2).tolist())

    def compute_nonlinearity(self, rgb: Array) -> Array:
        green = 0.6 * rgb[..., 1]  # approximately the red and blue response to neutral light
        red_weight, blue_weight = self.nonlinear_weights
        return red_weight * np.abs(rgb[..., 0] - green) + blue_weight * np.abs(rgb[..., 2] - green)


def to_linear(photo: Array, gamma: float = GAMMA) -> Array:
    """Return the linear light in 0..1 of uint8 or uint16 display values. Floats are linear already."""
    if photo.dtype.kind == "f":
        return photo
    value_count = np.iinfo(photo.dtype).max + 1
    table = ((np.arange(value_count, dtype=np.float32) + 0.5) / value_count) ** np.float32(gamma)
    return cv2.LUT(photo, table) if photo.dtype == np.uint8 else table[photo]


def _convert_to_dn(light: Array, sensor: Sensor, grain: NoiseModel, unit_noise: Array) -> Array:
    """Return the float32 DN of `light` in 0..1, with `unit_noise` scaled to the variance of `grain`."""
    signal = light.clip(0) * np.float32(sensor.levels.span)
    values = signal + np.sqrt(grain.variance(signal)) * unit_noise + np.float32(sensor.black)
    return np.rint(values.clip(0, sensor.levels.white, out=values), out=values)


def _find_shared_sites(sensor: Sensor, shape: tuple[int, ...]) -> Array:
    """Return the mask where mosaic and ground truth have one color. There they are equal, as in the MIPI pairs."""
    return sensor.cell.tiled(*shape) == Cell.parse(sensor.pattern).tiled(*shape)


def _simulate_binned(
    light: Array, white: _WhiteResponse, sensor: Sensor, grain: float, rng: np.random.Generator
) -> list[RawImage]:
    """Return the binned Bayer and white frames of (H, W, 4) RGBW `light`. Each pixel saturates before binning."""
    color_sites, white_sites = split_block_sites(light, sensor.cell if sensor.cell.has_white else RGBW_LAYOUT.cell)
    nonlinearity = white.compute_nonlinearity(white_sites[0])
    bayer_pair = [sensor.pattern.mosaic(site) for site in color_sites[:PIXELS_PER_BIN]]
    white_pair = [site[..., 3] + nonlinearity for site in white_sites]
    pixels = np.array([bayer_pair, white_pair])
    pixel_grain = sensor.frame_grain.times(grain * PIXELS_PER_BIN)
    values = _convert_to_dn(pixels, sensor, pixel_grain, rng.standard_normal(pixels.shape, np.float32))
    return list(sensor.levels.quantize((values[:, 0] + values[:, 1]) / PIXELS_PER_BIN))


def _simulate_mosaic(
    light: Array, white: _WhiteResponse, sensor: Sensor, grain: float, rng: np.random.Generator
) -> list[RawImage]:
    """Return the ground truth and the mosaic of (H, W, 4) RGBW `light`, with correlated residual noise."""
    light[..., 3] += white.compute_nonlinearity(light)
    mosaic_noise, independent_noise = rng.standard_normal((2, *light.shape[:2]), np.float32)
    correlation = float(rng.uniform(*_GRAIN_CORRELATION))
    ground_truth_noise = correlation * mosaic_noise + (1 - correlation**2) ** 0.5 * independent_noise
    pixel_grain = sensor.frame_grain.times(grain)
    mosaic = _convert_to_dn(sensor.cell.sample(light), sensor, pixel_grain, mosaic_noise).astype(np.uint16)
    bayer = _convert_to_dn(sensor.pattern.mosaic(light), sensor, pixel_grain, ground_truth_noise).astype(np.uint16)
    return [np.where(_find_shared_sites(sensor, bayer.shape), mosaic, bayer), mosaic]


def _build_capture(sensor: Sensor, ground_truth: RawImage, plane: RawImage, profile: ColorProfile) -> Capture:
    return Capture(sensor, ground_truth, (ground_truth, plane) if sensor.binned else (plane,), profile)


def _split_strips(photo: Array, sensor: Sensor) -> list[Array]:
    """Return `photo` as horizontal strips of whole CFA tiles, and of whole Bayer tiles after binning."""
    period = max(sensor.cell.side, 4)
    photo = crop_to_period(photo, period)
    row_count = max(_STRIP_PIXELS // photo.shape[1] // period, 1) * period
    return [photo[top : top + row_count] for top in range(0, len(photo), row_count)]


def compute_mean_light(photo: Array, sensor: Sensor) -> Array:
    """Return the mean linear RGB of the part of `photo` that `sensor` captures."""
    strips = _split_strips(photo, sensor)
    return np.average([cv2.mean(to_linear(strip))[:3] for strip in strips], 0, list(map(len, strips)))


@dataclass(frozen=True, eq=False)
class CaptureConditions:
    """The illuminant and exposure of a capture. `response` is the 4x4 affine map from display RGB to RGBW."""

    profile: ColorProfile
    white: _WhiteResponse
    response: Array

    @staticmethod
    def sample(mean: Array, rng: np.random.Generator) -> CaptureConditions:
        """Return random conditions for a scene whose mean linear RGB is `mean`."""
        profile, white = sample_color_profile(rng), _WhiteResponse.sample(rng)
        to_camera, green = profile.display_to_camera, MEDIAN_GREEN * np.exp(rng.normal(0, _LOG_EXPOSURE_STD))
        exposure = min(green / max(to_camera[1] @ mean, 1e-6), _MAX_EXPOSURE)
        response = np.vstack([to_camera, white.mix @ to_camera]) * exposure
        flare = response @ mean * 0.1 * rng.random() ** 2  # a photograph's tone curve hides veiling glare
        return CaptureConditions(profile, white, np.column_stack([response, flare]))

    def scale_exposure(self, factor: float) -> CaptureConditions:
        return CaptureConditions(self.profile, self.white, self.response * factor)

    def simulate_capture(self, photo: Array, sensor: Sensor, rng: np.random.Generator, grain: float = 1) -> Capture:
        """Return the capture of (H, W, 3) `photo`, with one sensor pixel for each of its pixels.

        `photo` holds display values, or linear light as floats. `grain` scales the residual noise variance.
        """
        simulate = _simulate_binned if sensor.binned else _simulate_mosaic
        strips = [
            simulate(cv2.transform(to_linear(strip), self.response), self.white, sensor, grain, rng)
            for strip in _split_strips(photo, sensor)
        ]
        ground_truth, plane = map(np.concatenate, zip(*strips, strict=True))
        return _build_capture(sensor, ground_truth, plane, self.profile)


def simulate_from_photo(photo: Array, sensor: Sensor, rng: np.random.Generator, grain: float = 1) -> Capture:
    """Return the capture of `photo` under a random illuminant and exposure."""
    return CaptureConditions.sample(compute_mean_light(photo, sensor), rng).simulate_capture(photo, sensor, rng, grain)


def simulate_from_bayer(
    ground_truth: RawImage, profile: ColorProfile, sensor: Sensor, rng: np.random.Generator, grain: float = 1
) -> Capture:
    """Return a capture with a synthetic white frame or mosaic for `ground_truth`, in the sensor's pattern and levels.

    The missing colors are interpolated from a denoised copy, so they cannot leak the ground truth's residual noise.
    """
    # Imported here so that photographs are captured without torch.
    from rgbwfuse.isp.pipeline import compute_camera_rgb
    from rgbwfuse.isp.shrinkage import denoise_planes

    levels, ground_truth = sensor.levels, crop_to_period(ground_truth, sensor.grid.period)
    noise = measure_plane(ground_truth, levels)[0].rescaled(1 / levels.span)
    denoised = denoise_planes([levels.to_unit(ground_truth)], noise)
    white = _WhiteResponse.sample(rng)
    rgb = compute_camera_rgb(denoised, sensor.pattern, "malvar" if sensor.binned else "net")
    light = cv2.transform(rgb, np.vstack([np.eye(3), white.mix]))
    light[..., 3] += white.compute_nonlinearity(rgb)
    plane = light[..., 3] if sensor.binned else sensor.cell.sample(light)
    unit_noise = rng.standard_normal(plane.shape, np.float32)
    plane = _convert_to_dn(plane, sensor, sensor.frame_grain.times(grain), unit_noise).astype(np.uint16)
    if not sensor.binned:
        plane = np.where(_find_shared_sites(sensor, ground_truth.shape), ground_truth, plane)
    return _build_capture(sensor, ground_truth, plane, profile)
