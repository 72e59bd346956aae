"""The file names of a synthetic dataset, and the plan of the scenes to write."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rgbwfuse.datasets.naming import format_result_name
from rgbwfuse.datasets.numbering import format_frame_name
from rgbwfuse.sensor.sensor import Sensor
from rgbwfuse.simulation.sources import Source
from rgbwfuse.storage.files import File
from rgbwfuse.storage.output_manifest import compute_checksum

_TAG_LETTERS, _TAG_LENGTH = "cfhjkmnpqrstvwxz", 6  # no vowels, and no letters of "db"


@dataclass(frozen=True)
class DatasetLayout:
    """The challenge's names for the files of a dataset."""

    sensor: Sensor
    split: str = "train"

    @property
    def _resolution(self) -> str:
        return "half" if self.sensor.binned else "full"

    @property
    def _cfa_name(self) -> str:
        return "Quad" if self.sensor.task == "quad-remosaic" else "RGBW"

    def sample_scene_name(self, number: int, rng: np.random.Generator) -> str:
        """Return a scene name with a random tag, so that different datasets share no name."""
        tag = "".join(rng.choice(list(_TAG_LETTERS), _TAG_LENGTH))
        return f"{self._cfa_name.lower()}_{number:03d}_{tag}_{self._resolution}res"

    def convert_scene_name(self, scene: str) -> str:
        """Return a source's scene name with the CFA name and the resolution of this track."""
        name = scene.replace("halfres", "fullres").replace("fullres", f"{self._resolution}res")
        prefix, _, remainder = name.partition("_")
        return f"{self._cfa_name.lower()}_{remainder}" if remainder and prefix in ("rgbw", "quad") else name

    def get_ground_truth_path(self, scene: str) -> str:
        return f"GT_bayer/{self.split}_bayer_{self._resolution}_gt/{scene}.bin"

    def get_profile_path(self, scene: str) -> str:
        return f"ImgInfo/{self.split}_{self._cfa_name}_{self._resolution}_imgInfo/{scene}.xml"

    def list_input_paths(self, scene: str, gain: int) -> list[str]:
        directory = f"input/{self.split}_{self._cfa_name}_{self._resolution}_input_{gain}dB"
        path = f"{directory}/{format_result_name(scene, gain)}"
        return [f"{path.removesuffix('.bin')}_Dbin{plane}.bin" for plane in "BC"] if self.sensor.binned else [path]

    def list_public_paths(self, scene: str, gains: Sequence[int]) -> list[str]:
        return [self.get_profile_path(scene), *(name for gain in gains for name in self.list_input_paths(scene, gain))]

    def list_paths(self, scene: str, gains: Sequence[int]) -> list[str]:
        return [self.get_ground_truth_path(scene), *self.list_public_paths(scene, gains)]


@dataclass(frozen=True)
class PlannedScene:
    """A scene to write at `gains`: whole into `directory`, and without its ground truth into `public_directory`."""

    source: Source
    name: str
    layout: DatasetLayout
    gains: tuple[int, ...]
    capture_rng: np.random.Generator
    noise_rng: np.random.Generator
    directory: str = ""
    public_directory: str | None = None

    @property
    def directories(self) -> list[str]:
        return [self.directory] if self.public_directory is None else [self.directory, self.public_directory]


@dataclass(frozen=True)
class PlannedClip:
    """A clip to simulate from `video`. Each of its frames is a scene of the dataset."""

    video: File
    name: str
    layout: DatasetLayout
    rng: np.random.Generator

    def format_scene_name(self, number: int) -> str:
        return format_frame_name(self.name, number)


def build_clip_plans(videos: Sequence[File], sensor: Sensor, seed: int, first: int) -> list[PlannedClip]:
    """Return a clip for each video, numbered from `first`. Its random stream depends on the file's content."""
    layout, plans = DatasetLayout(sensor), []
    for number, video in enumerate(videos, first):
        rng = np.random.default_rng([seed, number, compute_checksum(Path(video.label))])
        plans.append(PlannedClip(video, layout.sample_scene_name(number, rng.spawn(1)[0]), layout, rng))
    return plans


def build_scene_plans(sources: Sequence[Source], sensor: Sensor, gains: Sequence[int], seed: int) -> list[PlannedScene]:
    """Return a scene for each source, with the sources' scene names if all of them have a distinct one."""
    layout = DatasetLayout(sensor)
    rngs = [np.random.default_rng([seed, index, source.digest]) for index, source in enumerate(sources)]
    names = [layout.convert_scene_name(source.scene) for source in sources if source.scene]
    if len({name.casefold() for name in names}) != len(sources):
        names = [layout.sample_scene_name(number, rng.spawn(1)[0]) for number, rng in enumerate(rngs, 1)]
    named_sources = zip(sources, names, rngs, strict=True)
    return [PlannedScene(source, name, layout, tuple(gains), rng, rng) for source, name, rng in named_sources]
