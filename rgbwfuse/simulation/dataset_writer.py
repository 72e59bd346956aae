"""Simulate planned scenes and clips, and write their files."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from rgbwfuse.arrays import Array
from rgbwfuse.errors import RgbwError
from rgbwfuse.formats.imginfo import write_profile
from rgbwfuse.formats.raw import encode_bin
from rgbwfuse.formats.sensor_toml import encode_dataset_metadata
from rgbwfuse.formats.video import read_frame_count
from rgbwfuse.progress import format_count, log, open_progress_bar
from rgbwfuse.sensor.noise import NO_NOISE, NoiseModel
from rgbwfuse.sensor.sensor import Sensor
from rgbwfuse.simulation.capture import Capture, compute_additional_noise, simulate_from_photo
from rgbwfuse.simulation.conversion import SimulationSettings
from rgbwfuse.simulation.dataset_layout import DatasetLayout, PlannedClip, PlannedScene
from rgbwfuse.simulation.readout import Flaws, simulate_readout
from rgbwfuse.simulation.video import ClipReadout, simulate_video
from rgbwfuse.storage.atomic_write import write_file

_CLEAN_INPUT_ERROR = "the input at {gain} dB would be the held-out ground truth; leave that gain out"


def _write_ground_truth(directory: Path, layout: DatasetLayout, scene: str, capture: Capture) -> None:
    write_file(directory / layout.get_ground_truth_path(scene), encode_bin(capture.truth, layout.sensor.levels))
    write_profile(directory / layout.get_profile_path(scene), capture.profile)


def _write_input(directory: Path, layout: DatasetLayout, scene: str, gain: int, planes: Sequence[Array]) -> None:
    for file, plane in zip(layout.list_input_paths(scene, gain), planes, strict=True):
        write_file(directory / file, encode_bin(plane.astype(np.uint16), layout.sensor.levels))


@dataclass(frozen=True)
class DatasetWriter:
    """`models` is the noise by gain. With `keeps_source_noise`, a source's noisy frames replace simulated ones."""

    sensor: Sensor
    models: Mapping[int, NoiseModel]
    flaws: Flaws
    poisson: bool
    keeps_source_noise: bool

    def write_scene(self, plan: PlannedScene, directory: Path) -> int:
        """Write one scene, and return the number of its inputs that are the source's noisy frames."""
        settings = SimulationSettings(self.sensor, grain=self.flaws.grain)
        scene_directory = directory / plan.directory
        rng, levels = plan.capture_rng, self.sensor.levels
        scene = plan.source.load(settings, rng)
        if not isinstance(scene, Capture):
            scene = simulate_from_photo(scene, self.sensor, rng, settings.sample_grain_scale(rng))
        elif plan.public_directory:
            log.info("%s: its own pixels become held-out ground truth, so keep it unpublished.", plan.source.label)
        _write_ground_truth(scene_directory, plan.layout, plan.name, scene)
        source_inputs = scene.noisy if self.keeps_source_noise else {}
        for gain, model in self.models.items():
            planes: Sequence[Array] | None = source_inputs.get(gain)
            if planes is None:
                clean = list(scene.base_planes)
                noises = compute_additional_noise(model, len(clean), scene.base_noise)
                planes = simulate_readout(clean, noises, levels, self.flaws, plan.noise_rng, poisson=self.poisson)
            if gain not in plan.gains:  # sampled regardless, so that no gain reuses another's random numbers
                continue
            if plan.public_directory and np.array_equal(planes[0], scene.truth):
                raise RgbwError(f"{plan.source.label}: {_CLEAN_INPUT_ERROR.format(gain=gain)}")
            _write_input(scene_directory, plan.layout, plan.name, gain, planes)
        if plan.public_directory:
            for file in plan.layout.list_public_paths(plan.name, plan.gains):
                write_file(directory / plan.public_directory / file, (scene_directory / file).read_bytes())
        return len(source_inputs.keys() & plan.gains)

    def write_clip(self, plan: PlannedClip, limit: int | None, directory: Path) -> list[str]:
        """Write a scene for each of the video's first `limit` frames, and return the scene names."""
        scenes, levels = [], self.sensor.levels
        readout = ClipReadout.sample(self.flaws, plan.rng.spawn(1)[0])
        captures = simulate_video(plan.video, SimulationSettings(self.sensor, grain=self.flaws.grain), plan.rng)
        declared_count = read_frame_count(plan.video.label)
        expected_count = min(declared_count, limit or declared_count)
        with open_progress_bar(f"Simulating {plan.video.parts[-1]}") as update:
            for number, capture in enumerate(islice(captures, limit), 1):
                update(number / max(expected_count, number), f"(frame {number})")
                scenes.append(scene := plan.format_scene_name(number))
                _write_ground_truth(directory, plan.layout, scene, capture)
                for gain, model in self.models.items():
                    planes = readout.simulate_frame(capture.base_planes, model, levels, plan.rng, self.poisson)
                    _write_input(directory, plan.layout, scene, gain, planes)
        if len(scenes) < expected_count:  # FFmpeg stops at damage as it does at the end
            declared_frames = format_count(declared_count, "frame")
            log.info("%s: states %s, but only %d could be decoded.", plan.video, declared_frames, len(scenes))
        return scenes

    def check_inputs_are_noisy(self) -> None:
        """Raise if the input at a gain would equal the ground truth, which a challenge holds out."""
        for gain, model in self.models.items():
            if self.sensor.binned and model == NO_NOISE:
                raise RgbwError(f"`split`: {_CLEAN_INPUT_ERROR.format(gain=gain)}")

    def describe_settings(self) -> str:
        """Return the text that seeds a challenge together with its secret. It must not change between releases."""
        noise = [(gain, model.shot, model.read, model.row) for gain, model in self.models.items()]
        metadata = encode_dataset_metadata(self.sensor, list(self.models))
        return f"{metadata} {noise} {self.flaws.model_dump_json()} {self.poisson}"


def list_frame_files(plans: Sequence[PlannedScene]) -> Iterator[str]:
    """Yield the path of every file of `plans`, relative to the output directory."""
    for plan in plans:
        yield Path(plan.directory, plan.layout.get_ground_truth_path(plan.name)).as_posix()
        for directory in plan.directories:
            for file in plan.layout.list_public_paths(plan.name, plan.gains):
                yield Path(directory, file).as_posix()
