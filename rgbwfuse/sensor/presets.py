"""The challenge's sensor: its three tracks, and the noise that was measured on its data."""

from rgbwfuse.sensor.levels import RawLevels
from rgbwfuse.sensor.noise import NoiseModel, NoiseProfile
from rgbwfuse.sensor.sensor import RGBW_LAYOUT, Sensor

_LEVELS = RawLevels(64, 1023)
_GRAIN = NoiseModel(0.125, 1.0)  # the residual noise of one pixel of a 0 dB capture
_NOISE = {24.0: NoiseModel(1.544, 11.7), 42.0: NoiseModel(12.19, 607.0)}

FUSION = Sensor(RGBW_LAYOUT.cell, _LEVELS.black, _LEVELS.white, grain=_GRAIN)
SENSORS = {
    "fusion": FUSION,
    "rgbw-remosaic": FUSION.in_mode("full"),
    "quad-remosaic": FUSION.with_cell("RRGG/RRGG/GGBB/GGBB", "full"),
}
TRACK_GAINS = {"binned": (24, 42), "full": (0, 24, 42)}
# "mipi" puts the variance of one sensor pixel on every frame; "mipi-binned" halves it where frames are binned.
NOISE_PROFILES = {"mipi": NoiseProfile(_NOISE, _LEVELS, "any"), "mipi-binned": NoiseProfile(_NOISE, _LEVELS, "single")}
DEFAULT_NOISE = NOISE_PROFILES["mipi"]
MEDIAN_GREEN = 93 / _LEVELS.span  # of the challenge's scenes, as a fraction of the signal range


def infer_track(scenes: list[str], has_white: bool) -> Sensor | None:
    """Return the sensor of the track that the names of `scenes` indicate, or None."""
    names = [scene.lower() for scene in scenes]
    if has_white or not names:
        return FUSION if has_white else None
    if all(name.startswith("quad_") for name in names):
        return SENSORS["quad-remosaic"]
    if all("fullres" in name for name in names):
        return SENSORS["rgbw-remosaic"]
    return FUSION if all("halfres" in name for name in names) else None
