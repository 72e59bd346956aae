"""Recipes: every setting of a training run."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from rgbwfuse.datasets.sensor_resolution import SensorLike, SensorOptions
from rgbwfuse.errors import prefix_errors
from rgbwfuse.formats.sensor_toml import MAX_SENSOR_BYTES, SensorConfig, parse_active_area, parse_size
from rgbwfuse.metrics.lpips import LAYER_COUNT, MIN_LPIPS_SIZE
from rgbwfuse.networks.checkpoint import migrate_lite
from rgbwfuse.networks.registry import is_import_path
from rgbwfuse.sensor.presets import NOISE_PROFILES, SENSORS
from rgbwfuse.sensor.sensor import Sensor
from rgbwfuse.simulation.augmentation import Augmentation
from rgbwfuse.simulation.readout import Probability
from rgbwfuse.simulation.sampling import Sampling
from rgbwfuse.storage.config import ConfigModel, apply_overrides, read_toml
from rgbwfuse.storage.files import PathLike

Count = Annotated[int, Field(ge=1, le=10**9)]
NonNegative = Annotated[float, Field(ge=0)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Backbone = Literal["alex", "vgg"]
_PIXEL_LOSSES = ("l1", "charbonnier", "psnr")
_MIN_LPIPS_SIZES = {"alex": MIN_LPIPS_SIZE, "vgg": 16}  # pixels; the last layer's output is then 1x1
DEFAULT_STEPS = 2000
PRETRAINED_INITS = ("lite", "lite-fusion", "large", "live")  # "lite" is the pretrained weights for the run's own task
_PATH_KEYS = {"data": ("sources", "noise", "sensor"), "validation": ("sources",), "loss": ("lpips_weights",)}
_PRESETS = {"noise": tuple(NOISE_PROFILES), "sensor": tuple(SENSORS), "init": PRETRAINED_INITS}


class Data(Sampling):
    """The sources and the sensor. The keys from `sensor` on are the command line's options of those names."""

    sources: tuple[str, ...] = ()
    batch: Annotated[int, Field(ge=1, le=65536)] = 8  # over all processes and accumulation steps
    workers: Annotated[int, Field(ge=0, le=256)] | None = None  # unset: 0 on the CPU; for a GPU, by core count
    reuse: Annotated[int, Field(ge=1, le=64)] = 1  # how often each patch is used, on average
    scored_between: Annotated[int, Field(ge=0, le=62)] = 2  # frames of a clip in the loss, beside its first and last
    sensor: str | SensorConfig | None = None
    track: str | None = None
    pattern: str | None = None
    black: float | None = None
    white: int | None = None
    size: Annotated[tuple[int, int] | None, BeforeValidator(parse_size)] = None
    packing: str | None = None
    stride: int | None = None
    byte_order: str | None = None
    offset: int | None = None
    active_area: Annotated[tuple[int, int, int, int] | None, BeforeValidator(parse_active_area)] = None
    skip_cfa_check: bool | None = None
    cell: str | None = None

    @property
    def options(self) -> SensorOptions:
        values: dict[str, Any] = {option.name: getattr(self, option.name) for option in fields(SensorOptions)}
        if isinstance(self.sensor, SensorConfig):
            values["sensor"] = self.sensor.build_sensor()
        return SensorOptions(**values)


def build_sensor_overrides(sensor: SensorLike) -> dict[str, Any]:
    """Return `sensor` as recipe overrides by dotted key."""
    values = {name: value for name, value in vars(SensorOptions.from_value(sensor)).items() if value is not None}
    if isinstance(values.get("sensor"), Sensor):
        if values["sensor"].skip_cfa_check:  # a sensor table does not store it
            values["skip_cfa_check"] = True
        values["sensor"] = SensorConfig.from_sensor(values["sensor"]).model_dump(exclude_none=True)
    return {f"data.{name}": value for name, value in values.items()}


def _make_term_validator(*terms: str) -> AfterValidator:
    def check(name: str) -> str:
        if name not in terms and not is_import_path(name):
            raise ValueError(f"is not a loss here; choose from {', '.join(terms)}, or give package.module:function")
        return name

    return AfterValidator(check)


_RawTerm = Annotated[str, _make_term_validator(*_PIXEL_LOSSES, "grain", "grid")]
_IspTerm = Annotated[str, _make_term_validator(*_PIXEL_LOSSES, "ssim", "lpips", "texture")]


class Loss(ConfigModel):
    """Weights of the terms on the raw frame and through the ISP."""

    raw: dict[_RawTerm, NonNegative] = Field(default_factory=dict)
    isp: dict[_IspTerm, NonNegative] = Field(default_factory=dict)
    demosaic: Literal["malvar", "bilinear", "menon", "net"] = "malvar"
    lpips: Backbone = "alex"
    lpips_weights: str | None = None  # the backbone's file; it needs only the first `lpips_layers` blocks
    lpips_share: Annotated[float, Field(gt=0, le=1)] = 1  # of each batch's patches, since the backbone is costly
    lpips_layers: Annotated[int, Field(ge=1, le=LAYER_COUNT)] = LAYER_COUNT
    lpips_shrink: Annotated[int, Field(ge=1, le=4)] = 1  # the factor by which the images are downscaled for it
    psnr_floor: Annotated[float, Field(gt=0)] = 1e-8  # added to each patch's MSE
    toe: Annotated[float, Field(gt=0, le=0.1)] = 0.001  # added before the ISP's gamma curves, to bound their slope

    @model_validator(mode="after")
    def _check_terms(self) -> Self:
        if not self.model_fields_set & {"raw", "isp"}:
            vars(self).update(raw={"psnr": 0.1}, isp={"psnr": 1.0})  # as defaults, so they do not count as explicit
        if not any((*self.raw.values(), *self.isp.values())):
            raise ValueError("needs at least one term with a weight above 0")
        return self


class Optimizer(ConfigModel):
    name: Literal["muon", "adamw"] = "muon"
    lr: Annotated[float, Field(gt=0)] = 3e-3
    final_lr: NonNegative = 0
    betas: tuple[Decay, Decay] = (0.9, 0.99)
    weight_decay: NonNegative = 0
    warmup: Probability = 0.02  # like `hold` and `milestones`, a fraction of the run
    hold: Probability = 0
    schedule: Literal["linear", "cosine", "halve", "constant"] = "linear"
    milestones: tuple[Probability, ...] = ()
    clip: NonNegative = 0  # on the gradient's norm; 0 is none
    accumulate: Count = 1
    average: Decay = 0.99  # of the moving average of the weights; 0 is none


class Validation(ConfigModel):
    sources: tuple[str, ...] = ()  # unset: a tenth of the training scenes, at most 8, are held out
    times: Count = 4
    patches: Annotated[int, Field(ge=0, le=10_000)] = 16  # 0 trains on every scene and skips validation
    patch: Annotated[int, Field(ge=32, le=2048, multiple_of=2)] = 128
    lpips: Backbone | Literal["auto", "none"] = "none"  # "auto" is AlexNet if it is available


class Recipe(ConfigModel):
    format: Literal[4] = 4
    method: str
    size: str = "small"
    network: dict[str, Any] = Field(default_factory=dict)
    init: str | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    steps: Count | None = None
    minutes: Annotated[float, Field(gt=0)] | None = None
    precision: Literal["float32", "bfloat16", "float16", "auto"] = "float32"
    compile: bool = False
    cuda_graph: bool = False  # on CUDA, capture the whole step as one graph
    tensorboard: bool = False
    save_seconds: NonNegative = 60
    data: Data = Field(default_factory=Data)
    augment: Augmentation = Field(default_factory=Augmentation)
    loss: Loss = Field(default_factory=Loss)
    optimizer: Optimizer = Field(default_factory=Optimizer)
    validation: Validation = Field(default_factory=Validation)

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.steps and self.minutes:
            raise ValueError("give steps or minutes, not both")
        return self

    @model_validator(mode="after")
    def _check_lpips_patch_size(self) -> Self:
        min_size = _MIN_LPIPS_SIZES[self.loss.lpips] * self.loss.lpips_shrink
        if self.loss.isp.get("lpips") and self.data.patch < min_size:
            raise ValueError(f"data.patch must be at least {min_size} for this LPIPS term")
        return self

    def compute_progress(self, step: int, seconds: float) -> float:
        """Return the completed fraction of the run, from 0 to 1."""
        return min(seconds / (60 * self.minutes) if self.minutes else step / (self.steps or DEFAULT_STEPS), 1)

    def to_toml(self) -> str:
        return tomli_w.dumps(self.model_dump(exclude_none=True))


def _is_preset(key: str, value: str | Path, directory: Path) -> bool:
    """Return whether `value` names a preset for `key`. For `init`, an existing path takes precedence."""
    return value in _PRESETS.get(key, ()) and not (key == "init" and (directory / value).exists())


def _migrate(table: dict[str, Any]) -> dict[str, Any]:
    """Return `table` in the current format. Format 1 had one task, and trained fusion even on mosaics."""
    version = table.get("format")
    if version not in (1, 2, 3):
        return table
    if version == 1 and isinstance(data := table.get("data", {}), dict):
        table = table | {"data": {"track": "fusion"} | data}
    if "method" in table:
        method, network = migrate_lite(version, table["method"], table.get("network", {}))
        table = table | {"method": method, "network": network}
    return table | {"format": 4}


def _resolve_paths(table: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Return `table` with its paths made absolute, relative to `directory`."""
    for section, key in ((table, "init"), *((table.get(name), key) for name in _PATH_KEYS for key in _PATH_KEYS[name])):
        if not isinstance(section, dict):
            continue
        value = section.get(key)
        if key == "sources" and isinstance(value, str | list | tuple):
            paths = [value] if isinstance(value, str) else value
            section[key] = [str((directory / Path(str(path)).expanduser()).resolve()) for path in paths]
        elif isinstance(value, str | Path) and not _is_preset(key, value, directory):
            section[key] = str((directory / Path(value).expanduser()).resolve())
    return table


def load_recipe(source: PathLike, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Return the recipe of a method's name or TOML file, with `overrides` by dotted key. Paths are file-relative."""
    table: dict[str, Any] = {"method": str(source)}
    subject: object = "settings"
    if Path(source).suffix.lower() == ".toml":
        subject, table = source, _migrate(read_toml(source, MAX_SENSOR_BYTES))  # a recipe may hold a sensor
        with prefix_errors(source, OSError, RuntimeError, ValueError):
            table = _resolve_paths(table, Path(source).parent)
    overrides = overrides or {}
    if overrides.keys() & {"steps", "minutes"}:
        table = {key: value for key, value in table.items() if key not in ("steps", "minutes")}
    apply_overrides(table, overrides)
    if not table.keys() & {"steps", "minutes"}:
        table["steps"] = DEFAULT_STEPS
    with prefix_errors(subject, OSError, RuntimeError, ValueError):
        return Recipe.parse(_resolve_paths(table, Path.cwd()))
