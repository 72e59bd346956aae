"""Noise profiles as JSON."""

import json
import math
import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from rgbwfuse.errors import RgbwError, prefix_errors
from rgbwfuse.sensor.levels import RawLevels
from rgbwfuse.sensor.noise import MeasuredOn, NoiseModel, NoiseProfile
from rgbwfuse.sensor.presets import FUSION, NOISE_PROFILES
from rgbwfuse.storage.config import MAX_TEXT_BYTES, ConfigModel
from rgbwfuse.storage.files import File, PathLike


class _NoiseConfig(ConfigModel):
    shot: float
    read: float
    row_std: Annotated[float, Field(ge=0)] = 0


class _ProfileConfig(ConfigModel):
    """Format 2 adds `row_std` and `measured_on = "any"`. A profile that needs neither is written as format 1."""

    format: Literal[1, 2] = 2
    measured_on: MeasuredOn = "binned"
    black: float = FUSION.black
    white: int = FUSION.white
    gains: dict[float, _NoiseConfig]


def _normalize_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return a JSON object with lowercase keys without a "dB" suffix. Raise for a duplicate key."""
    table = {key.strip().lower().removesuffix("db").strip(): value for key, value in pairs}
    if len(table) < len(pairs):
        raise RgbwError(f"a key is repeated among {', '.join(key for key, _ in pairs[:12])}")
    return table


def read_noise(source: NoiseProfile | PathLike) -> NoiseProfile:
    """Read a noise profile.

    Args:
        source: "mipi", "mipi-binned", a `noise.json`, or a file with the JSON table that `calibrate` prints.

    Returns:
        The profile. Its `at(gain)` is the noise at a gain in dB, and converts itself to the levels of any frame.

    Example:
        >>> round(read_noise("mipi").at(42).read)
        607
    """
    if isinstance(source, NoiseProfile):
        return source
    if not isinstance(source, str | os.PathLike):
        raise RgbwError(f"noise is a NoiseModel, a profile, or the name of one, not {type(source).__name__}")
    if source in NOISE_PROFILES:
        return NOISE_PROFILES[str(source)]
    if not Path(source).exists():
        raise RgbwError(f"{source}: is neither a noise profile file nor a preset ({', '.join(NOISE_PROFILES)})")
    content = File.of(source).read(MAX_TEXT_BYTES)
    with prefix_errors(source, ValueError, RecursionError, cause="is not valid JSON"):
        table = json.loads(content, object_pairs_hook=_normalize_keys)
        if not isinstance(table, dict):
            raise RgbwError("is not a JSON object")
        config = _ProfileConfig.parse({"gains": table} if all(key[:1].isdigit() for key in table) else table)
        gains = {gain: decode_noise_model(**dict(terms)) for gain, terms in config.gains.items()}
        return NoiseProfile(gains, RawLevels(config.black, config.white), config.measured_on)


def decode_noise_model(shot: float, read: float, row_std: float) -> NoiseModel:
    """Return the model that `encode_noise_model` stored. If all of `read` is row noise, squaring may round above it."""
    row = row_std * row_std  # a power would raise OverflowError
    return NoiseModel(shot, read, read if math.isclose(row, read) else row)


def encode_noise_model(model: NoiseModel) -> dict[str, float]:
    """Return the keys of `model` in a noise profile or sensor file. `row_std` is omitted if it is zero."""
    return {"shot": model.shot, "read": model.read} | ({"row_std": model.row_std} if model.row else {})


def build_gain_table(profile: NoiseProfile) -> dict[str, dict[str, float]]:
    return {f"{gain:g}": encode_noise_model(model) for gain, model in profile.gains.items()}


def encode_noise(profile: NoiseProfile) -> str:
    needs_format_2 = profile.measured_on == "any" or profile.has_row_noise
    table = {
        "format": 2 if needs_format_2 else 1,
        "measured_on": profile.measured_on,
        "black": profile.levels.black,
        "white": profile.levels.white,
        "gains": build_gain_table(profile),
    }
    return json.dumps(table, indent=2) + "\n"
