"""Log what a command resolved from its inputs: the summary line, and the files that it skips."""

from collections.abc import Iterable

from rgbwfuse.datasets.gains import format_gains
from rgbwfuse.progress import format_count, log
from rgbwfuse.sensor.noise import NoiseModel, NoiseProfile
from rgbwfuse.sensor.sensor import Sensor
from rgbwfuse.storage.files import File, PathLike


def describe_noise(noise: NoiseModel | NoiseProfile | PathLike | None, sensor: Sensor) -> str:
    """Return the source of the noise model that fusion uses: `noise`, else `sensor.noise`, else an estimate."""
    if isinstance(noise, NoiseModel):
        return f"shot {noise.shot:g}, read {noise.read:g}"
    if isinstance(noise, NoiseProfile):
        return f"profile measured{format_gains(noise.gains)}"
    if noise is not None:
        return f"profile {noise}"
    if sensor.noise is not None:
        return f"the sensor's profile, measured{format_gains(sensor.noise.gains)}"
    return "estimated from the pixels"


def log_summary(
    sensor: Sensor,
    sensor_origin: str,
    frame_count: int,
    *,
    clip_count: int = 0,
    gains: Iterable[float | None] = (),
    noise: str | None = None,
) -> None:
    """Log one line with the facts that a command resolved. Call it after the inputs are validated.

    `clip_count` is 0 for stills. `noise` is from `describe_noise`, or None if the command uses no noise model.
    """
    frames = format_count(frame_count, "frame")
    counts = f"{format_count(clip_count, 'clip')}, {frames}" if clip_count else frames
    noise_part = "" if noise is None else f"; noise: {noise}"
    log.info("Sensor: %s (%s); %s%s%s", sensor, sensor_origin, counts, format_gains(gains), noise_part)


def log_skipped_files(files: Iterable[File], reason: str) -> None:
    """Log the name of every file in `files` with the `reason` for skipping it. Log nothing if there are none."""
    if names := ["/".join(file.parts) for file in files]:
        log.info("Skipped %s (%s): %s", format_count(len(names), "file"), reason, ", ".join(names))
