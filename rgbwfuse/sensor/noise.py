"""The model of shot, read and row noise, and its dependence on gain."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from rgbwfuse.arrays import Array, RawImage
from rgbwfuse.errors import RgbwError
from rgbwfuse.sensor.levels import RawLevels

if TYPE_CHECKING:
    import torch

MAX_GAIN_DB = 96
PIXELS_PER_BIN = 2  # so binning halves a variance
_Sampler = Callable[[Any], Any]


@dataclass(frozen=True)
class NoiseModel:
    """variance = shot * signal + read, with the signal in DN above black and the variance in DN squared.

    Args:
        shot: The variance per DN of signal.
        read: The variance at zero signal.
        row: The variance of row noise, which is a part of `read`. Files store its square root as `row_std`.
        levels: The levels that define its DN. If set, the model is converted to the levels of any frame; otherwise it
            is assumed to be in those of the frame.

    Example:
        >>> float(NoiseModel(1.5, 12).variance(np.array(100)))
        162.0
    """

    shot: float
    read: float
    row: float = 0.0
    levels: RawLevels | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not (0 <= self.shot < 1e9 and 0 <= self.read < 1e12):
            raise RgbwError(f"shot and read must be finite and not negative, not {self.shot} and {self.read}")
        if not 0 <= self.row <= self.read:
            raise RgbwError(
                f"row noise is a part of read noise, so its variance {self.row:g} cannot be over {self.read:g}"
            )

    @property
    def row_std(self) -> float:
        """The standard deviation of row noise in DN: the square root of `row`."""
        return math.sqrt(self.row)

    def variance(self, signal: Array) -> Array:
        """Return the variance in DN squared at `signal` DN above black."""
        return np.maximum(signal, 0) * self.shot + self.read

    def times(self, factor: float) -> NoiseModel:
        """Return the model with its variance multiplied by `factor`."""
        return NoiseModel(self.shot * factor, self.read * factor, self.row * factor, self.levels)

    def rescaled(self, factor: float) -> NoiseModel:
        """Return the model of a frame whose values are multiplied by `factor`."""
        return NoiseModel(self.shot * factor, self.read * factor**2, self.row * factor**2)

    def in_codes_of(self, levels: RawLevels) -> NoiseModel:
        """Return the model converted to the DN of `levels`."""
        if self.levels == levels:
            return self
        return replace(self.rescaled(levels.span / (self.levels or levels).span), levels=levels)

    def _convert_to(self, levels: RawLevels | None) -> NoiseModel:
        return self.in_codes_of(levels) if levels else self

    def __add__(self, other: NoiseModel) -> NoiseModel:
        other = other._convert_to(self.levels)
        return NoiseModel(self.shot + other.shot, self.read + other.read, self.row + other.row, self.levels)

    def beyond(self, other: NoiseModel) -> NoiseModel:
        """Return the noise that must be added to `other` to obtain this model, clamped at zero."""
        other = other._convert_to(self.levels)
        read = max(self.read - other.read, 0)
        return NoiseModel(max(self.shot - other.shot, 0), read, min(self.row, read), self.levels)

    def sample(
        self, clean: Array, generator: np.random.Generator, levels: RawLevels | None = None, poisson: bool = False
    ) -> RawImage:
        """Return the (..., H, W) raw values `clean` with noise, rounded and clipped.

        Shot noise is Gaussian unless `poisson`. `levels` are those of `clean`, and default to `self.levels`.
        """
        clean = np.asarray(clean, np.float32)
        levels = self._resolve_levels(clean, levels)
        return levels.quantize(self.in_codes_of(levels).add_to(clean, generator, levels.black, poisson))

    def add_to(self, clean: Array, generator: np.random.Generator, black: float, poisson: bool = False) -> Array:
        """Return the float32 raw values `clean` with noise, without rounding, clipping or validation."""
        sample_normal = partial(generator.standard_normal, dtype=np.float32)
        return self._add_noise(clean, black, sample_normal, generator.poisson if poisson else None)

    def sample_tensor(
        self, clean: torch.Tensor, generator: torch.Generator, levels: RawLevels | None = None, poisson: bool = False
    ) -> torch.Tensor:
        """Return `sample` for a float tensor on any device. `generator` must be on the same device."""
        import torch

        levels = self._resolve_levels(clean.detach().max().float().cpu().numpy(), levels)
        sample_normal = partial(torch.randn, generator=generator, device=clean.device, dtype=torch.float32)
        sample_poisson = partial(torch.poisson, generator=generator) if poisson else None
        noisy = self.in_codes_of(levels)._add_noise(clean, levels.black, sample_normal, sample_poisson)
        return noisy.round().clip(0, levels.white)

    def _resolve_levels(self, clean: Array, explicit_levels: RawLevels | None) -> RawLevels:
        levels = explicit_levels or self.levels
        if levels is None:
            raise RgbwError("this noise model does not know its levels; give `levels`, such as `sensor.levels`")
        levels.check_units(clean)
        return levels

    def _add_noise(self, clean: Any, black: float, sample_normal: _Sampler, sample_poisson: _Sampler | None) -> Any:
        """Return the array or tensor `clean` with row, shot and read noise."""
        signal, pixel_variance = (clean - black).clip(0, None), self.read - self.row
        if self.row:
            clean = clean + sample_normal((*clean.shape[:-1], 1)) * self.row_std
        if sample_poisson is None or self.shot == 0:
            return clean + scale_normal_noise(sample_normal(clean.shape), signal, self.shot, pixel_variance)
        clean = clean - signal + sample_poisson(signal / self.shot) * self.shot
        return clean + sample_normal(clean.shape) * math.sqrt(pixel_variance)


NO_NOISE = NoiseModel(0, 0)
MeasuredOn = Literal["binned", "single", "any"]


@dataclass(frozen=True)
class NoiseProfile:
    """A sensor's noise at one or more gains.

    Args:
        gains: The noise at each measured gain in dB.
        levels: The levels that define the DN of the profile. A model that has other levels is converted to these.
        measured_on: "single" sensor pixels, whose variance binning halves, or "binned" ones. A profile for "any"
            holds for both as it is.

    Example:
        >>> profile = NoiseProfile({0: NoiseModel(0.5, 8)}, RawLevels(256, 4095), "single")
        >>> profile.at(0), profile.at(0, binned=False)
        (NoiseModel(shot=0.25, read=4.0, row=0.0), NoiseModel(shot=0.5, read=8.0, row=0.0))
    """

    gains: Mapping[float, NoiseModel]
    levels: RawLevels
    measured_on: MeasuredOn = "binned"

    def __post_init__(self) -> None:
        if not self.gains:
            raise RgbwError("a noise profile needs at least one gain")
        if self.measured_on not in ("binned", "single", "any"):
            raise RgbwError(f"measured_on is 'binned', 'single' or 'any', not {self.measured_on!r}")
        for gain in self.gains:
            check_gain(gain)
        vars(self)["gains"] = {gain: model.in_codes_of(self.levels) for gain, model in self.gains.items()}

    def __hash__(self) -> int:
        return hash((tuple(sorted(self.gains)), self.levels, self.measured_on))

    @property
    def has_row_noise(self) -> bool:
        return any(model.row for model in self.gains.values())

    def at(self, gain_db: float | None, binned: bool = True) -> NoiseModel:
        """Return the noise of a binned frame, or else of a mosaic, at `gain_db`. None selects the only gain.

        With g the linear gain, shot is linear in g and read in g squared between measured gains. Beyond
        them shot is proportional to g, and read keeps the slope of the nearest pair where that is physical.
        """
        measured_gains = sorted(self.gains)
        if gain_db is None and len(measured_gains) > 1:
            raise RgbwError("a noise profile needs the frame's gain: put it in the file name, as 24db, or give `gain`")
        gain_db = measured_gains[0] if gain_db is None else gain_db
        check_gain(gain_db)
        models = [self.gains[gain] for gain in measured_gains]
        parameters = [(model.shot, model.read, model.row / (model.read or 1)) for model in models]
        gain, linear_gains = 10 ** (gain_db / 20), 10 ** (np.array(measured_gains) / 20)
        shots, reads, row_fractions = np.transpose(parameters)
        nearest = float(np.clip(gain, linear_gains[0], linear_gains[-1]))
        shot = np.interp(nearest, linear_gains, shots) * gain / nearest
        read = float(np.interp(nearest**2, linear_gains**2, reads))
        pair = slice(0, 2) if gain < linear_gains[0] else slice(-2, None)
        slope = read / nearest**2
        if len(measured_gains) > 1:
            slope = np.clip(np.diff(reads[pair])[0] / np.diff(linear_gains[pair] ** 2)[0], 0, slope)
        read = max(float(read + slope * (gain**2 - nearest**2)), 0.0)
        row_variance = read * float(np.interp(nearest, linear_gains, row_fractions))
        model = NoiseModel(float(shot), read, row_variance, self.levels)
        factors = {("single", True): 1 / PIXELS_PER_BIN, ("binned", False): PIXELS_PER_BIN}
        return model.times(factors.get((self.measured_on, binned), 1))

    def added_at(self, gain_db: float, binned: bool) -> NoiseModel:
        """Return the noise to simulate at `gain_db`: none at 0 dB, unless the profile was measured at 0 dB."""
        return self.at(gain_db, binned) if gain_db or 0 in self.gains else NO_NOISE


def check_gain(gain_db: float) -> None:
    if not 0 <= gain_db <= MAX_GAIN_DB:
        raise RgbwError(f"a gain must lie between 0 and {MAX_GAIN_DB} dB, not {gain_db}")


def scale_normal_noise(normal: Any, signal: Any, shot: Any, read: Any) -> Any:
    """Return the unit Gaussian array or tensor `normal`, scaled to the variance at the non-negative `signal`."""
    return normal * (signal * shot + read) ** 0.5


def apply_anscombe(signal: Any, shot: Any, read: Any) -> Any:
    """Return the generalized Anscombe transform of an array or tensor, linear below black. Noise gets variance 1."""
    return 2 * signal / ((shot * signal.clip(0, None) + read) ** 0.5 + read**0.5)


def invert_anscombe(stabilized: Any, shot: Any, read: Any) -> Any:
    """Return the algebraic inverse of `apply_anscombe`."""
    return stabilized * (read**0.5 + shot / 4 * stabilized.clip(0, None))
