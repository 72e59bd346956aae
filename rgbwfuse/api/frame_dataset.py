"""A dataset's whole frames as a torch `Dataset`."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rgbwfuse.arrays import Array, RawImage
from rgbwfuse.datasets.dataset import read_dataset
from rgbwfuse.datasets.gains import Gain, format_gain, format_gains
from rgbwfuse.datasets.naming import format_result_name
from rgbwfuse.datasets.sensor_resolution import SensorLike
from rgbwfuse.errors import ErrorCollector, RgbwError
from rgbwfuse.estimation.noise import estimate_noise
from rgbwfuse.sensor.frame import Frame
from rgbwfuse.sensor.levels import RawLevels
from rgbwfuse.sensor.noise import NoiseModel
from rgbwfuse.storage.files import PathLike


def _normalize_noise(model: NoiseModel, levels: RawLevels) -> Array:
    normalized = model.in_codes_of(levels).rescaled(1 / levels.span)
    return np.array([normalized.shot, normalized.read], np.float32)


class FrameDataset(torch.utils.data.Dataset[dict[str, Tensor | str]]):
    """The recorded frames of a dataset, whole: one item for each scene and gain, for validation in your own loop.

    An item has the keys, units and CFA layout of a `PatchDataset` item, with (1, H, W) frames. A sensor with another
    layout loses up to one CFA tile at its edges. `noise` is from the sensor's profile, or else estimated. `truth` is
    present if the dataset has ground truth, and `gains` and `ccm` if it has color profiles. `name` is the frame's file
    name in a submission, and `gain_db` its gain, which is NaN if unknown.

    Args:
        root: A dataset's directory or zip.
        gains: In dB. By default those that `score` uses.
        sensor: By default that of its `sensor.toml`, or else the challenge's track that its names point to.

    Example:
        >>> frames = FrameDataset("DATASET", gains=[42])
        >>> len(frames), tuple(frames[0]["truth"].shape), frames[0]["gain_db"].item()
        (3, (1, 80, 128), 42.0)
    """

    def __init__(self, root: PathLike, gains: Sequence[float] | None = None, *, sensor: SensorLike = None) -> None:
        self._dataset = dataset = read_dataset(root, sensor, gains)
        scenes = [scene for scene in dataset.scenes if scene.records]
        self._frames = [(scene, gain) for scene in scenes for gain in dataset.get_gains(scene) if gain in scene.records]
        problems = ErrorCollector(dataset.problems)
        absent_gains = [gain for gain in gains or () if gain not in dataset.input_gains]
        problems.extend(f"{root}: holds no input frames{format_gain(gain)}" for gain in absent_gains)
        problems.raise_if_any()
        if not self._frames:
            raise RgbwError(f"{root}: holds no input frames{format_gains(dataset.gains)}")
        self._has_ground_truth = any(scene.truth for scene in scenes)
        self._has_color_profiles = any(scene.info for scene in scenes)
        self._transform = dataset.sensor.routes_to(dataset.sensor.network_grid)[0]

    def __len__(self) -> int:
        return len(self._frames)

    def _normalize_plane(self, plane: RawImage, levels: RawLevels) -> Array:
        return levels.to_unit(np.ascontiguousarray(self._transform.crop(plane)))[None]

    @staticmethod
    def _get_noise(frame: Frame, gain: Gain) -> NoiseModel:
        sensor = frame.sensor
        return sensor.noise.at(gain, sensor.binned) if sensor.noise else estimate_noise(frame)

    def __getitem__(self, index: int) -> dict[str, Tensor | str]:
        dataset, (scene, gain) = self._dataset, self._frames[index]
        frame = dataset.frame(scene, gain).correct_black_level(gain)
        planes = zip(("bayer", "white") if frame.sensor.binned else ("mosaic",), frame.planes, strict=True)
        item = {name: self._normalize_plane(plane, frame.levels) for name, plane in planes}
        if self._has_ground_truth:
            item["truth"] = self._normalize_plane(dataset.truth(scene), dataset.sensor.levels)
        if self._has_color_profiles:
            profile = scene.profile()
            item |= {"gains": profile.gains, "ccm": profile.ccm}
        item["noise"] = _normalize_noise(self._get_noise(frame, gain), frame.levels)
        item["grain"] = _normalize_noise(frame.sensor.frame_grain, frame.levels)
        item["gain_db"] = np.array(math.nan if gain is None else gain, np.float32)
        tensors: dict[str, Tensor | str] = {name: torch.from_numpy(values) for name, values in item.items()}
        return tensors | {"name": format_result_name(scene.name, gain)}
