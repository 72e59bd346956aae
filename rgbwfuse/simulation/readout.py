"""Simulate the readout: shot and read noise, and sensor artifacts."""

from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field

from rgbwfuse.arrays import Array
from rgbwfuse.sensor.levels import RawLevels
from rgbwfuse.sensor.noise import PIXELS_PER_BIN, NoiseModel
from rgbwfuse.storage.config import ConfigModel

_DEAD_FRACTION = 1 / 6  # of defective pixels read zero; the rest are hot
_TAIL_STD_FACTOR = 4  # times the read noise's standard deviation, for the pixels in its heavy tails


def _as_range(value: Any) -> Any:
    return (value, value) if isinstance(value, int | float) else value


def _check_order(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("give the lower bound first")
    return bounds


Probability = Annotated[float, Field(ge=0, le=1)]
_Factor = Annotated[float, Field(ge=0, le=100)]
_FactorRange = Annotated[tuple[_Factor, _Factor], BeforeValidator(_as_range), AfterValidator(_check_order)]
_FractionRange = Annotated[tuple[Probability, Probability], BeforeValidator(_as_range), AfterValidator(_check_order)]


class Flaws(ConfigModel):
    """The artifacts that a simulated sensor adds to shot and read noise. Each is a number, or a range to sample from.

    Args:
        row_noise: The standard deviation of each row's offset, as a multiple of the read noise's.
        column_noise: The same for columns.
        stuck: The fraction of sensor pixels that are defective: five in six hot, the others at zero.
        tails: The fraction of pixels whose read noise is four times as large.
        black_error: The black level error, of either sign, as a multiple of the read noise's standard deviation.
        flaw_chance: The probability that a capture has each of the five artifacts above.
        low_black: The probability that noise is clipped at or just below black, as after black level subtraction.
        grain: A factor on the variance of the sensor's residual noise. 0 gives none.

    Example:
        >>> Flaws(row_noise=0.3, stuck=(0, 0.001)).row_noise
        (0.3, 0.3)
    """

    row_noise: _FactorRange = (0, 0)
    column_noise: _FactorRange = (0, 0)
    stuck: _FractionRange = (0, 0)
    tails: _FractionRange = (0, 0)
    black_error: _FactorRange = (0, 0)
    flaw_chance: Probability = 1
    low_black: Probability = 0
    grain: _FactorRange = (0.8, 1.2)

    def draw(self, name: str, rng: np.random.Generator) -> float:
        """Return the magnitude of the artifact `name` for one capture."""
        low, high = getattr(self, name)
        return float(rng.uniform(low, high)) if high and rng.random() < self.flaw_chance else 0.0


def simulate_readout(
    clean: list[Array],
    noises: list[NoiseModel],
    levels: RawLevels,
    flaws: Flaws,
    rng: np.random.Generator,
    *,
    poisson: bool = False,
    clip_before_binning: bool = False,
) -> list[Array]:
    """Return the noisy, rounded float32 DN of a mosaic or a binned pair. `noises` has a model for each plane.

    Planes are (H, W), or (T, H, W) for a clip, whose frames share the defective pixels and the column offsets.
    With `clip_before_binning`, each binned value is the mean of two pixels that saturated separately.
    """
    shape, read_std = clean[0].shape, noises[0].read ** 0.5
    pixels_per_value = PIXELS_PER_BIN if len(clean) > 1 else 1
    offset = _sample_shared_offsets(shape, noises[0], flaws, rng)
    defect_fraction, tail_fraction = flaws.draw("stuck", rng), flaws.draw("tails", rng)
    floor = levels.black * min(rng.uniform(0.5, 1.5), 1) if rng.random() < flaws.low_black else 0
    sample_count = pixels_per_value if clip_before_binning else 1
    noisy = []
    for plane, noise in zip(clean, noises, strict=True):
        pixel_noise = replace(noise, read=noise.read - noise.row, row=0).times(sample_count)
        light = plane.astype(np.float32, copy=False)
        samples = [pixel_noise.add_to(light, rng, levels.black, poisson) + offset for _ in range(sample_count)]
        values = samples[0] if sample_count == 1 else np.mean([sample.clip(0, levels.white) for sample in samples], 0)
        values = values.astype(np.float32, order="C", copy=False)
        if tail_fraction:
            indices = _sample_pixel_indices(values.size, tail_fraction, rng)
            values.flat[indices] += rng.normal(0, read_std * (_TAIL_STD_FACTOR**2 - 1) ** 0.5, len(indices))
        if defect_fraction:
            frames = values.reshape(-1, shape[-2] * shape[-1])
            indices = _sample_pixel_indices(frames.shape[1], defect_fraction * pixels_per_value, rng)
            defect_values = (rng.random(len(indices)) > _DEAD_FRACTION) * levels.white
            frames[:, indices] += (defect_values - frames[:, indices].clip(0, levels.white)) / pixels_per_value
        noisy.append(np.rint(values.clip(floor, levels.white, out=values), out=values))
    return noisy


def _sample_shared_offsets(shape: tuple[int, ...], noise: NoiseModel, flaws: Flaws, rng: np.random.Generator) -> Array:
    """Return the sum of row, column and black level offsets. Both binned frames share one readout, and so this sum."""
    read_std = noise.read**0.5
    row_std = (noise.row + (flaws.draw("row_noise", rng) * read_std) ** 2) ** 0.5
    offset = np.zeros((1, 1), np.float32)
    column_std = flaws.draw("column_noise", rng) * read_std
    for std, line_shape in ((row_std, (*shape[:-1], 1)), (column_std, (1, shape[-1]))):
        if std:
            offset = offset + rng.standard_normal(line_shape, np.float32) * np.float32(std)
    if error := flaws.draw("black_error", rng):
        offset += error * read_std * rng.choice([-1, 1])
    return offset


def _sample_pixel_indices(pixel_count: int, fraction: float, rng: np.random.Generator) -> Array:
    return rng.choice(pixel_count, rng.binomial(pixel_count, min(fraction, 1)), replace=False)
