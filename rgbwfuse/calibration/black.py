"""Fit black levels by channel, position and gain to dark frames. Only significant differences are kept."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rgbwfuse.arrays import Array
from rgbwfuse.calibration.dark_frames import DarkFrames
from rgbwfuse.sensor.black import BlackLevel
from rgbwfuse.sensor.cfa import COLORS, WHITE, Cell
from rgbwfuse.sensor.sensor import Plane, Sensor

_MIN_STANDARD_ERRORS = 4
_MIN_DIFFERENCE = 0.25  # DN; a smaller one is lost in the rounding of the result
_MIN_UNCLIPPED_FRACTION = 0.99  # subtracting offsets from clipped frames would spread their clip level
_DECIMALS = 2


class BlackFit(NamedTuple):
    """The black level at one gain."""

    level: BlackLevel  # the simplest one that explains the dark frames
    error: float  # the standard error of its `reference`, in DN
    offsets: Mapping[Plane | None, Array]  # by `CaptureSeries.plane`, any tile to subtract before measuring noise


def _is_significant(difference: Array | float, error: Array | float) -> bool:
    return bool(np.any(np.abs(difference) > np.maximum(_MIN_STANDARD_ERRORS * error, _MIN_DIFFERENCE)))


def _round_level(value: float) -> float:
    return max(round(float(value), _DECIMALS), 0)


def _get_site_channels(sensor: Sensor, plane: Plane, period: int) -> Array:
    if plane == "white":
        return np.full((period, period), WHITE)
    return (sensor.cell if plane == "mosaic" else Cell.parse(sensor.pattern)).tiled(period, period)


def fit_black_level(dark: DarkFrames, gain: float, sensor: Sensor, default_plane: Plane) -> BlackFit:
    """Return a scalar, else per-channel, else per-site black level. `default_plane` is for series that name none."""
    series_list = [measurement.series for measurement in dark.series_list]
    planes = [series.plane or default_plane for series in series_list]
    channels = np.array([_get_site_channels(sensor, plane, series_list[0].period) for plane in planes])
    means, _, errors, unclipped_fractions = np.swapaxes(dark.sites, 0, 1)
    masks = {COLORS[channel]: channels == channel for channel in np.unique(channels)}
    channel_means = {name: float(means[mask].mean()) for name, mask in masks.items()}
    channel_errors = {name: float(np.linalg.norm(errors[mask]) / mask.sum()) for name, mask in masks.items()}

    is_single_mosaic = set(planes) == {"mosaic"} or (sensor.cell.is_bayer and set(planes) == {"bayer"})
    if is_single_mosaic and any(
        _is_significant(means[mask] - channel_means[name], errors[mask]) for name, mask in masks.items()
    ):
        level = BlackLevel([list(map(_round_level, row)) for row in means.mean(0)], gain)
    elif "G" in masks and any(
        _is_significant(channel_means[name] - channel_means["G"], np.hypot(channel_errors[name], channel_errors["G"]))
        for name in masks
    ):
        by_channel = {"W": channel_means["G"]} | channel_means
        level = BlackLevel({name: _round_level(value) for name, value in by_channel.items()}, gain)
    else:
        level = BlackLevel(_round_level(dark.black), gain)

    has_offsets = not level.is_uniform and unclipped_fractions.min() >= _MIN_UNCLIPPED_FRACTION
    offsets = {series.plane: means[index] - level.reference for index, series in enumerate(series_list) if has_offsets}
    return BlackFit(level, channel_errors.get("G") or channel_errors.get("W", 0), offsets)


def select_black_levels(fits: Mapping[float, BlackFit]) -> tuple[BlackLevel, ...]:
    """Return the levels of `fits`, or none if one number describes all channels and gains."""
    lowest = fits[min(fits)]
    depends_on_gain = any(
        _is_significant(fit.level.reference - lowest.level.reference, np.hypot(fit.error, lowest.error))
        for fit in fits.values()
    )
    is_needed = depends_on_gain or not all(fit.level.is_uniform for fit in fits.values())
    return tuple(fit.level for fit in fits.values()) if is_needed else ()
