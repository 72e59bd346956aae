"""Simulate a raw clip from a video: one illuminant and one set of artifacts, with new noise in each frame."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import cv2
import numpy as np

from rgbwfuse.arrays import Array
from rgbwfuse.errors import ErrorCollector
from rgbwfuse.formats.camera_raw import RAW_SUFFIXES
from rgbwfuse.formats.image import SCENE_IMAGE_SUFFIXES
from rgbwfuse.formats.raw import DUMP_SUFFIXES
from rgbwfuse.formats.video import VIDEO_SUFFIXES, read_video
from rgbwfuse.progress import format_count, log
from rgbwfuse.sensor.levels import RawLevels
from rgbwfuse.sensor.noise import NO_NOISE, NoiseModel
from rgbwfuse.simulation.capture import Capture, CaptureConditions, to_linear
from rgbwfuse.simulation.conversion import SimulationSettings, check_min_size
from rgbwfuse.simulation.readout import Flaws, simulate_readout
from rgbwfuse.storage.files import File, PathLike, list_files

_METERED_FRAMES = 30  # about one second, which is longer than a fade from black
_STILL_SUFFIXES = (*SCENE_IMAGE_SUFFIXES, *RAW_SUFFIXES, *DUMP_SUFFIXES)


def split_videos(paths: Sequence[PathLike], out: PathLike) -> tuple[list[File], list[PathLike]]:
    """Return the videos among `paths`, and the other paths.

    A clip takes far more disk space than a still, so a directory's videos are used only if it has no stills. Earlier
    outputs in the directory `out` do not count as stills.
    """
    videos: dict[str, File] = {}
    other_paths = []
    for path in paths:
        problems, files = ErrorCollector(), []
        with problems.collect():
            files = list_files(path, problems)
        video_files = [file for file in files if file.suffix in VIDEO_SUFFIXES]
        stills = (file for file in files if file.suffix in _STILL_SUFFIXES)
        if video_files and all(file.written_by and file.lies_in(out) for file in stills):
            problems.raise_if_any()
            videos |= {os.path.realpath(file.label): file for file in video_files}
            continue
        other_paths.append(path)
        if video_files:
            video_count = format_count(len(video_files), "video")
            log.info("%s: skipped %s among the stills; name one to use it.", path, video_count)
    for file in videos.values():
        check_min_size(next(read_video(file)), file)
    return list(videos.values()), other_paths


def simulate_video(video: File, settings: SimulationSettings, rng: np.random.Generator) -> Iterator[Capture]:
    """Yield the capture of each frame, under one illuminant and an exposure that is metered on the first frames."""
    means = [cv2.mean(to_linear(frame))[:3] for frame in islice(read_video(video), _METERED_FRAMES)]
    conditions, grain = CaptureConditions.sample(np.mean(means, 0), rng), settings.sample_grain_scale(rng)
    for frame in read_video(video):
        yield conditions.simulate_capture(frame, settings.sensor, rng, grain)


@dataclass(frozen=True)
class ClipReadout:
    """The artifacts of one clip, each with a constant magnitude.

    `temporal` artifacts are sampled for each frame. The others are sampled from `seed`, so they are equal in all
    frames: `static` has those that apply after the noise, and the two offsets are in read noise standard deviations.
    """

    temporal: Flaws
    static: Flaws
    black_error: float
    column_noise: float
    seed: int

    @staticmethod
    def sample(flaws: Flaws, rng: np.random.Generator) -> ClipReadout:
        return ClipReadout(
            Flaws.parse({name: flaws.draw(name, rng) for name in ("row_noise", "tails")}),
            Flaws.parse({"stuck": flaws.draw("stuck", rng), "low_black": flaws.low_black}),
            flaws.draw("black_error", rng) * float(rng.choice([-1, 1])),
            flaws.draw("column_noise", rng),
            int(rng.integers(2**63)),
        )

    def simulate_frame(
        self, clean: Sequence[Array], noise: NoiseModel, levels: RawLevels, rng: np.random.Generator, poisson: bool
    ) -> list[Array]:
        """Return one frame's noisy planes, as `simulate_readout` does."""
        static_rng = np.random.default_rng(self.seed)
        offsets = static_rng.normal(self.black_error, self.column_noise, clean[0].shape[1]) * noise.read**0.5
        shifted = [plane + offsets.astype(np.float32) for plane in clean]
        noisy = simulate_readout(shifted, [noise] * len(clean), levels, self.temporal, rng, poisson=poisson)
        if not (any(self.static.stuck) or self.static.low_black):
            return noisy
        return simulate_readout(noisy, [NO_NOISE] * len(clean), levels, self.static, static_rng)
