"""The method that needs no training: shrinkage across the principal components of the packed planes."""

from dataclasses import replace

import cv2
import numpy as np
import torch

from rgbwfuse.arrays import Array, RawImage
from rgbwfuse.estimation.clipped_gaussian import estimate_clip_signal
from rgbwfuse.estimation.correction import correct_artifacts, correct_levels
from rgbwfuse.estimation.defects import detect_defective_pixels
from rgbwfuse.estimation.neighbors import get_signal_planes
from rgbwfuse.estimation.noise import get_or_estimate_noise
from rgbwfuse.estimation.row_noise import estimate_row_noise
from rgbwfuse.estimation.white_alignment import align_white
from rgbwfuse.inference.protocol import BaseFuser
from rgbwfuse.isp.shrinkage import denoise_planes
from rgbwfuse.networks.interpolation import RADIUS_IN_PERIODS, GuidedInterpolation
from rgbwfuse.runtime.device import Device, resolve_device
from rgbwfuse.runtime.padding import map_tiles
from rgbwfuse.sensor.frame import Frame, MosaicFrame, RgbwFrame
from rgbwfuse.sensor.layout import pad_mosaic
from rgbwfuse.sensor.noise import NO_NOISE, NoiseModel
from rgbwfuse.sensor.pattern import BayerPattern

_MAX_GREEN_IMBALANCE = 0.07  # in standard deviations of the noise
_MOSAIC_TILE_SIZE, _SHRINKAGE_RADIUS = 1024, 12  # in pixels, and in CFA periods
_MIN_EDGE_CONTRAST = 0.01  # fraction of the white level
_RESIDUAL_VARIANCE = 0.1  # fraction of the variance that remains after shrinkage


def _correct_green_imbalance(bayer: Array, pattern: BayerPattern, noise: NoiseModel) -> Array:
    """Return `bayer` with green imbalance removed in place. The greens are denoised separately, which causes mazing."""
    first, second = (bayer[row::2, column::2] for row, column, color in pattern.sites if color == 1)
    # The median preserves edges, where the greens really differ.
    interpolated = cv2.blur(second, (2, 2), anchor=(int(pattern[0] == "G"), 1), borderType=cv2.BORDER_REPLICATE)
    imbalance = cv2.blur(cv2.medianBlur(first - interpolated, 5), (5, 5)) / 2
    limit = _MAX_GREEN_IMBALANCE * noise.variance(first) ** 0.5
    imbalance = imbalance.clip(-limit, limit)
    first -= imbalance
    second += imbalance
    return bayer


def _compute_edge_direction(mosaic: Array, period: int) -> Array:
    """Return values toward 1 on vertical edges, toward -1 on horizontal edges, and 0 elsewhere."""
    padded = pad_mosaic(mosaic, (period // 2,) * 2, (period // 2,) * 2, period)
    middle = slice(period // 2, -(period // 2))
    steps = padded[middle, period:] - padded[middle, :-period], padded[period:, middle] - padded[:-period, middle]
    x_energy, y_energy = (cv2.blur(step * step, (2 * period - 1,) * 2) for step in steps)
    return (x_energy - y_energy) / (x_energy + y_energy + _MIN_EDGE_CONTRAST**2)


class ClassicalFuser(BaseFuser):
    """A pair is denoised together. A mosaic is denoised, interpolated along its guide color, and denoised again.

    Defective pixels and row noise are detected and corrected first. A constant white frame is ignored.
    """

    def __init__(self, device: Device = None) -> None:
        self.device = resolve_device(device)

    def __call__(self, frame: Frame) -> RawImage:
        frame = align_white(correct_levels(frame))
        noise = estimate_row_noise(frame, get_or_estimate_noise(frame))
        frame = replace(frame, noise=noise)
        return self.denoise(frame, correct_artifacts(frame, detect_defective_pixels(frame, noise)))

    def denoise(self, frame: Frame, planes: list[Array]) -> RawImage:
        """Return the result for the `planes` of `frame`, without detecting sensor artifacts."""
        levels = frame.levels
        noise = get_or_estimate_noise(frame).rescaled(1 / levels.span)
        signal_planes = get_signal_planes(frame)
        floor = estimate_clip_signal(min(float(plane.min()) for plane in signal_planes), levels) / levels.span
        if isinstance(frame, MosaicFrame):
            return self._denoise_mosaic(planes[0], frame, noise, floor)
        normalized = [levels.to_unit(plane) for plane in planes[: len(signal_planes)]]
        clean = denoise_planes(normalized, noise, self.device, floor=floor)
        return levels.to_codes(_correct_green_imbalance(clean, frame.pattern, noise))

    def _denoise_mosaic(self, mosaic: Array, frame: MosaicFrame, noise: NoiseModel, floor: float) -> RawImage:
        levels, period = frame.levels, frame.sensor.cell.side
        interpolators = [GuidedInterpolation(frame.sensor.grid, along) for along in (None, 0, 1)]
        residual_noise = torch.from_numpy(np.array([[noise.shot, noise.read]], np.float32) * _RESIDUAL_VARIANCE)

        def denoise_tile(tile: Array) -> RawImage:
            clean = denoise_planes([levels.to_unit(tile)], noise, self.device, period, floor)
            isotropic, vertical, horizontal = (
                interpolator(torch.from_numpy(clean)[None, None], residual_noise)[0][0, 0].numpy()
                for interpolator in interpolators
            )
            direction = _compute_edge_direction(clean, period)
            bayer = isotropic + np.abs(direction) * (np.where(direction > 0, vertical, horizontal) - isotropic)
            # The CFA sites were denoised separately, and their residual noise would appear as a grid.
            bayer = denoise_planes([bayer], noise.times(_RESIDUAL_VARIANCE), self.device)
            return levels.to_codes(_correct_green_imbalance(bayer, frame.pattern, noise))

        halo = period * (RADIUS_IN_PERIODS + _SHRINKAGE_RADIUS)
        return map_tiles(denoise_tile, mosaic, period, _MOSAIC_TILE_SIZE, halo)


def interpolate_to_bayer(frame: Frame) -> RawImage:
    """Return the noisy Bayer frame: that of a pair, or a mosaic interpolated without denoising."""
    if isinstance(frame, RgbwFrame):
        return frame.bayer
    frame = replace(frame, noise=NO_NOISE)
    return ClassicalFuser("cpu").denoise(frame, correct_artifacts(frame))
