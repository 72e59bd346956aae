"""Run a fuser on a frame: input validation, the noise model and grain."""

import os
import zlib

import numpy as np

from rgbwfuse.arrays import ArrayOrTensor, RawImage
from rgbwfuse.errors import RgbwError
from rgbwfuse.estimation.validation import make_validated_frame
from rgbwfuse.formats.noise_json import read_noise
from rgbwfuse.inference.mean_correction import denoise_unbiased
from rgbwfuse.inference.planes import get_frame_device, move_frame, move_plane
from rgbwfuse.inference.protocol import BaseFuser
from rgbwfuse.runtime.device import CPU
from rgbwfuse.sensor.frame import Frame, MosaicFrame, RgbwFrame
from rgbwfuse.sensor.noise import NO_NOISE, NoiseModel, NoiseProfile
from rgbwfuse.sensor.presets import FUSION, NOISE_PROFILES
from rgbwfuse.sensor.sensor import Sensor
from rgbwfuse.storage.files import PathLike

_MAX_GRAIN = 100

type Noise = NoiseModel | NoiseProfile | PathLike | None


def resolve_noise_model(noise: Noise, gain: float | None, sensor: Sensor, fuser: BaseFuser) -> NoiseModel | None:
    """Return the model of `noise` at `gain`, or else the sensor's. None means that the method estimates it."""
    if noise is not None and not fuser.accepts_noise:
        raise RgbwError("`noise`: this network is blind and cannot use it")
    if isinstance(noise, NoiseModel):
        return noise
    profile = sensor.noise if noise is None else read_noise(noise)
    if profile is None:
        return None
    if gain == 0 and profile in NOISE_PROFILES.values():  # the presets describe noise added to a 0 dB capture
        return NO_NOISE
    return profile.at(gain, sensor.binned)


def check_gain_is_used(gain: float | None, noise: Noise, sensor: Sensor) -> None:
    has_profile = not isinstance(noise, NoiseModel) and (noise is not None or sensor.noise is not None)
    if gain is not None and not (has_profile or sensor.has_black_by_gain):
        raise RgbwError("`gain` selects from a noise profile, so it needs one: give `noise` or a calibrated `sensor`")


def apply_declared_noise(frame: Frame, noise: Noise, gain: float | None, fuser: BaseFuser) -> Frame:
    """Return `frame` with the noise and black level at `gain`. It keeps its own noise unless another is specified."""
    check_gain_is_used(gain, noise, frame.sensor)
    if frame.noise is None or noise is not None or (gain is not None and frame.sensor.noise is not None):
        frame = frame.with_noise(resolve_noise_model(noise, gain, frame.sensor, fuser))
    return frame.correct_black_level(gain)


def build_frame(bayer: ArrayOrTensor | Frame, white: ArrayOrTensor, sensor: Sensor | None, check_cfa: bool) -> Frame:
    """Return a validated frame. `check_cfa` rejects pixels whose statistics contradict the sensor's CFA pattern."""
    if isinstance(bayer, str | os.PathLike) or isinstance(white, str | os.PathLike):
        raise RgbwError("`fuse` takes pixels; for files call `fuse_files`, and for a dataset `fuse_dataset`")
    if not isinstance(bayer, RgbwFrame | MosaicFrame):
        return make_validated_frame([bayer] if white is None else [bayer, white], sensor or FUSION, None, check_cfa)
    if white is not None:
        raise RgbwError("give a Bayer and a white array, or one frame")
    if sensor is None or sensor == bayer.sensor:
        return bayer
    return make_validated_frame(bayer.planes, sensor, bayer.noise, check_cfa)


def check_grain(grain: float, seed: int) -> None:
    if not (0 <= grain <= _MAX_GRAIN and seed >= 0):
        raise RgbwError(f"grain must lie between 0 and {_MAX_GRAIN} and the seed be 0 or more, not {grain} and {seed}")


def _add_grain(fused: ArrayOrTensor, frame: Frame, grain: float, seed: int) -> RawImage:
    """Return `fused` with grain. It is sampled on the host, so that a seed gives the same grain on every device."""
    raw, first_plane, levels = move_plane(fused, CPU), move_plane(frame.planes[0], CPU), frame.levels
    rng = np.random.default_rng([seed, zlib.crc32(first_plane.tobytes())])  # independent noise for each frame
    sensor = frame.sensor if frame.sensor.grain != NO_NOISE else FUSION.in_mode(frame.sensor.mode)
    return np.where(raw < levels.white, sensor.frame_grain.times(grain**2).sample(raw, rng, levels), raw)


def run_fuser(fuser: BaseFuser, frame: Frame, grain: float = 0.0, seed: int = 0) -> ArrayOrTensor:
    """Return the fused plane on the device of `frame`.

    It has `grain` times the residual noise of the sensor, or else of the challenge's.
    """
    check_grain(grain, seed)
    device = get_frame_device(frame)
    frame = move_frame(frame, fuser.frame_device).correct_black_level()
    fused = denoise_unbiased(fuser, frame) if fuser.needs_mean_correction else fuser(frame)
    return move_plane(_add_grain(fused, frame, grain, seed) if grain else fused, device)
