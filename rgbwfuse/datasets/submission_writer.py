"""The directory or zip of fused frames that `fuse` writes, and its metadata files."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from rgbwfuse.datasets.gains import Gain
from rgbwfuse.datasets.naming import match_scenes, parse_name
from rgbwfuse.errors import RgbwError
from rgbwfuse.formats.sensor_toml import SENSOR_FILE, encode_output_metadata
from rgbwfuse.sensor.presets import SENSORS
from rgbwfuse.sensor.sensor import Sensor
from rgbwfuse.storage.atomic_write import open_output_zip
from rgbwfuse.storage.files import File, PathLike
from rgbwfuse.storage.output_directory import lock_output_directory

README = "readme.txt"
_SIGNATURE = "Other description : fused with rgbwfuse\n"


def encode_readme(seconds: float, device: torch.device, cost: tuple[int | None, int | None]) -> str:
    """Return the `readme.txt` that `rank` reads. `cost` is the parameter count and the MACs per pixel."""
    lines = {
        "Runtime per image [s]": f"{seconds:.3f}",
        "CPU[1] / GPU[0]": int(device.type == "cpu"),
        "Parameters": cost[0],
        "Multiply-adds per pixel": cost[1],
    }
    return "".join(f"{name} : {value}\n" for name, value in lines.items() if value is not None) + _SIGNATURE


@contextmanager
def open_output_submission(out: PathLike, names: Iterable[str], scenes: Iterable[str], force: bool) -> Iterator[Path]:
    """Yield the staging directory. Raise if `out` has other results for `scenes`, which would be scored too."""
    if Path(out).suffix.lower() == ".zip":
        with open_output_zip(out, "fuse", force) as staging_directory:
            yield staging_directory
        return
    with lock_output_directory(out, "fuse", force) as output:
        files_to_replace = output.check(names)
        existing_names = {path: parse_name(File(str(path), (path.name,), 0)) for path in output.path.glob("[!.]*.bin")}
        matched_scenes = match_scenes((name.scene for name in existing_names.values()), scenes)
        for path, name in existing_names.items():
            is_result = name.scene in matched_scenes and name.role == "input" and not name.plane
            if is_result and path.name not in files_to_replace:
                raise RgbwError(f"{path}: is another run's result, and would be scored too; choose another `out`")
        yield output.staging_directory
        output.commit()


def encode_submission_metadata(sensor: Sensor, gains: Sequence[Gain], default_gain: Gain) -> dict[str, str]:
    """Return the `sensor.toml` of frames fused at `gains`, by file name. A preset's frames need none.

    `default_gain` is that of the frames whose gain is None, which their result names do not state.
    """
    if all(gain is None for gain in gains):
        sensor = sensor.get_output_sensor(default_gain)
    is_preset = any((sensor.grid, sensor.levels) == (preset.grid, preset.levels) for preset in SENSORS.values())
    if is_preset and not sensor.black_levels:
        return {}
    return {SENSOR_FILE: encode_output_metadata(sensor, [gain for gain in gains if gain is not None])}


def check_gain_is_unstated(gain: float | None, input_gains: Iterable[Gain]) -> None:
    if gain is not None and None not in input_gains:
        raise RgbwError("`gain` is for frames whose names state none; to select among a dataset's gains, give `gains`")
