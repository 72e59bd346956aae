"""`sensor.toml`: a sensor's description, which also serves as a dataset's metadata."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli_w
from pydantic import AliasChoices, BeforeValidator, Field, StrictInt

from rgbwfuse.errors import RgbwError, prefix_errors
from rgbwfuse.formats.noise_json import decode_noise_model, encode_noise_model
from rgbwfuse.sensor.black import BlackLevel
from rgbwfuse.sensor.levels import RawLevels
from rgbwfuse.sensor.noise import MAX_GAIN_DB, NO_NOISE, NoiseModel, NoiseProfile
from rgbwfuse.sensor.packing import DUMP_KEYS, DumpFormat
from rgbwfuse.sensor.presets import SENSORS
from rgbwfuse.sensor.sensor import Mode, Plane, Sensor
from rgbwfuse.storage.atomic_write import write_file
from rgbwfuse.storage.config import ConfigModel, read_toml
from rgbwfuse.storage.files import File, PathLike

SENSOR_FILE = "sensor.toml"
MAX_SENSOR_BYTES = 16 * 2**20  # allows half a million defective pixels
_Coordinate = Annotated[StrictInt, Field(ge=0, le=2**20)]
_Area = tuple[StrictInt, StrictInt, StrictInt, StrictInt]


def parse_size(size: Any) -> Any:
    """Return (width, height) from text such as 1800x1200. Other types are returned unchanged."""
    if not isinstance(size, str):
        return size
    try:
        width, height = map(int, size.lower().split("x"))
    except ValueError:
        raise RgbwError(f"{size!r} is not a size such as 1800x1200") from None
    return width, height


def parse_active_area(area: Any) -> Any:
    """Return (x, y, width, height) from text such as 0,2,1920,1080. Other types are returned unchanged."""
    if not isinstance(area, str):
        return area
    try:
        x, y, width, height = map(int, area.split(","))
    except ValueError:
        raise RgbwError(f"{area!r} is not an active area X,Y,W,H such as 0,2,1920,1080") from None
    return x, y, width, height


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number, not true or false")
    return value


_NOT_BOOLEAN = BeforeValidator(_reject_boolean)
_Number = Annotated[float, _NOT_BOOLEAN]


class _NoiseConfig(ConfigModel):
    shot: _Number
    read: _Number


class _NoiseAtGain(_NoiseConfig):
    gain: _Number
    # Formats 1 and 2 name it `row`, which in `NoiseModel` is a variance.
    row_std: Annotated[_Number | None, Field(ge=0, validation_alias=AliasChoices("row_std", "row"))] = None

    def build_model(self) -> NoiseModel:
        return decode_noise_model(self.shot, self.read, self.row_std or 0)


class _DumpConfig(ConfigModel):
    size: Annotated[tuple[int, int] | None, BeforeValidator(parse_size)] = None
    packing: str = "u16"
    stride: int | None = None
    byte_order: str | None = None
    offset: StrictInt | None = None
    active_area: Annotated[_Area | None, BeforeValidator(parse_active_area)] = None

    def build_format(self) -> DumpFormat:
        with prefix_errors("dump"):
            if self.size is None and self.active_area is None:
                raise RgbwError("size is required, unless active_area is the only key")
            return DumpFormat(self.size, **self.model_dump(exclude={"size"}, exclude_none=True))


class _BlackLevelConfig(ConfigModel):
    gain: _Number | None = None
    value: Any  # `BlackLevel` validates it, with one message in place of one for each member of a union

    @staticmethod
    def encode_level(level: BlackLevel) -> dict[str, Any]:
        value = level.reference if level.is_uniform else dict(level.channels) or list(map(list, level.pattern))
        return {"gain": level.gain, "value": value}


class SensorConfig(ConfigModel):
    """The keys of the file. With `gains` it is a dataset's metadata.

    Format 2 adds `black_levels`, `dump.byte_order`, `dump.offset`, `dump.active_area` and fractional `gains`, and
    format 3 `noise.row_std`. A sensor is written in the earliest format that has its keys, because `synth` derives its
    random seeds from this text.
    """

    format: Literal[1, 2, 3] = 3
    cell: str
    mode: Mode = "binned"
    pattern: str | None = None
    black: Annotated[int | float, _NOT_BOOLEAN]
    white: Annotated[int, _NOT_BOOLEAN]
    gains: tuple[Annotated[int | float, Field(ge=0, le=MAX_GAIN_DB)], ...] | None = None
    measured_on: Literal["binned", "single", "any"] | None = None
    grain: _NoiseConfig | None = None
    dump: _DumpConfig | None = None
    black_levels: tuple[_BlackLevelConfig, ...] | None = None
    noise: tuple[_NoiseAtGain, ...] | None = None
    stuck: dict[Plane, tuple[tuple[_Coordinate, _Coordinate], ...]] | None = None

    @classmethod
    def from_sensor(cls, sensor: Sensor, gains: tuple[float, ...] | None = None) -> SensorConfig:
        table: dict[str, Any] = {"cell": str(sensor.cell), "mode": sensor.mode, "gains": gains}
        table |= {"black": sensor.black, "white": sensor.white, "stuck": dict(sensor.stuck) or None}
        if not sensor.binned:
            table["pattern"] = str(sensor.pattern)
        if sensor.grain != NO_NOISE:
            table["grain"] = {"shot": sensor.grain.shot, "read": sensor.grain.read}
        if sensor.dump:
            table["dump"] = {key: value for key in DUMP_KEYS if (value := getattr(sensor.dump, key))}
        if sensor.black_levels:
            table["black_levels"] = list(map(_BlackLevelConfig.encode_level, sensor.black_levels))
        has_new_dump_keys = not table.get("dump", {}).keys() <= {"size", "packing", "stride"}
        has_fractional_gains = any(gain % 1 for gain in gains or ())
        table["format"] = 2 if sensor.black_levels or has_new_dump_keys or has_fractional_gains else 1
        if profile := sensor.noise:
            table["measured_on"] = profile.measured_on
            table["noise"] = [
                {"gain": gain, **encode_noise_model(model.in_codes_of(sensor.levels))}
                for gain, model in profile.gains.items()
            ]
            if profile.has_row_noise:
                table["format"] = 3
        return cls.parse(table)

    def build_sensor(self) -> Sensor:
        levels, profile = RawLevels(self.black, self.white), None
        if self.noise:
            models = {noise.gain: noise.build_model() for noise in self.noise}
            if len(models) < len(self.noise):
                raise RgbwError("noise: a gain is repeated")
            profile = NoiseProfile(models, levels, self.measured_on or "single")
        grain = NoiseModel(self.grain.shot, self.grain.read) if self.grain else NO_NOISE
        dump = self.dump.build_format() if self.dump else None
        with prefix_errors("black_levels"):
            black_levels = [BlackLevel(level.value, level.gain) for level in self.black_levels or ()]
        defects = self.stuck or {}
        return Sensor(
            self.cell, self.black, self.white, self.mode, self.pattern, grain, profile, defects, dump, black_levels
        )


def read_sensor(source: Sensor | File | PathLike) -> Sensor:
    """Return a preset, or the sensor in a `sensor.toml`.

    Args:
        source: "fusion", "rgbw-remosaic", "quad-remosaic", or the path of a file.

    Example:
        >>> print(read_sensor("quad-remosaic"))
        cell RRGG/RRGG/GGBB/GGBB, full to RGGB, black 64, white 1023
    """
    if isinstance(source, Sensor):
        return source
    if not isinstance(source, File):
        if not isinstance(source, str | os.PathLike):
            raise RgbwError(f"a sensor is a Sensor, a preset's name or a file's path, not {type(source).__name__}")
        if source in SENSORS:
            return SENSORS[str(source)]
        if not Path(source).exists():
            raise RgbwError(f"{source}: is neither a sensor file nor a preset ({', '.join(SENSORS)})")
    table = read_toml(source, MAX_SENSOR_BYTES)
    with prefix_errors(source):
        return SensorConfig.parse(table).build_sensor()


def encode_sensor(sensor: Sensor, gains: tuple[float, ...] | None = None) -> str:
    table = SensorConfig.from_sensor(sensor, gains).model_dump(exclude_none=True)
    defect_lines = [f"{plane} = {list(map(list, pixels))}\n" for plane, pixels in table.pop("stuck", {}).items()]
    return tomli_w.dumps(table) + ("\n[stuck]  # x, y\n" + "".join(defect_lines) if defect_lines else "")


def encode_dataset_metadata(sensor: Sensor, gains: Sequence[float]) -> str:
    """Return a dataset's `sensor.toml`, without `dump` (its frames have headers) or noise (methods estimate it)."""
    return encode_sensor(replace(sensor, noise=None, stuck=(), dump=None, black_levels=()), tuple(gains))


def encode_output_metadata(sensor: Sensor, gains: Sequence[float]) -> str:
    """Return the `sensor.toml` of frames that were fused from `sensor`. They have one black level at each gain."""
    black_levels = tuple(BlackLevel(level.reference, level.gain) for level in sensor.black_levels)
    return encode_sensor(replace(sensor, noise=None, stuck=(), dump=None, black_levels=black_levels), tuple(gains))


def write_sensor(path: PathLike, sensor: Sensor) -> None:
    """Write a `sensor.toml`, replacing any file at `path`.

    Example:
        >>> write_sensor("mine.toml", rgbwfuse.Sensor("RG/GB", black=256, white=4095))
        >>> read_sensor("mine.toml").white
        4095
    """
    write_file(path, encode_sensor(sensor))
