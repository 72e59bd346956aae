"""Score any number of submissions against one dataset, scene by scene, rendering each ground truth frame once."""

import math
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Protocol

import torch

from rgbwfuse.arrays import RawImage, RgbImage
from rgbwfuse.datasets.dataset import Dataset, Scene
from rgbwfuse.datasets.gains import Gain
from rgbwfuse.datasets.submission import Submission, read_submission
from rgbwfuse.errors import ErrorCollector, prefix_errors
from rgbwfuse.formats.raw import read_raw_values
from rgbwfuse.isp.pipeline import ISP_VERSION
from rgbwfuse.metrics.protocol import RenderedBatch
from rgbwfuse.runtime.distributed import DistributedContext
from rgbwfuse.runtime.frame_scheduler import map_frames
from rgbwfuse.runtime.prefetch import read_ahead
from rgbwfuse.runtime.scheduler import map_parallel
from rgbwfuse.runtime.transfer import download_image, upload_image
from rgbwfuse.scoring.cache import RenderCache, compute_frame_key
from rgbwfuse.scoring.results import Result
from rgbwfuse.scoring.scorer import Scorer
from rgbwfuse.sensor.color import ColorProfile
from rgbwfuse.storage.files import PathLike

type SceneShapes = Mapping[str, tuple[int, ...]]


class RenderedFrame(NamedTuple):
    raw: RawImage
    rgb: RgbImage


class SceneContext(NamedTuple):
    """A scene whose scoring begins. `team_count` and `frame_count` describe the whole evaluation."""

    dataset: Dataset
    scene_index: int
    ground_truth: RenderedFrame
    device: torch.device
    team_count: int
    frame_count: int


class SceneObserver(Protocol):
    """Receives one scene's frames from each team's first run, in the order of these methods."""

    def add_frame(self, gain: Gain, predictions: Iterable[RawImage]) -> None: ...
    def add_prediction(self, team: str, gain: Gain, prediction: RawImage, rgb: RgbImage | None) -> None: ...
    def close(self) -> None: ...


class EvaluationObserver(Protocol):
    def open_scene(self, context: SceneContext) -> SceneObserver: ...


class _Prediction(NamedTuple):
    raw: RawImage
    digest: str


class _LoadedScene(NamedTuple):
    """The files that scoring a scene starts with. `prefetched` has the first submission's predictions, if any."""

    scene_index: int
    profile: ColorProfile
    target: RawImage
    target_key: str
    prefetched: list[dict[Gain, _Prediction]]


class _ScoredFrame(NamedTuple):
    submission_index: int
    scene: str
    gain: Gain
    digest: str
    scores: dict[str, float]


class EvaluationResult(NamedTuple):
    """By team, the `runs` in the order of its submissions, and the `repeated_scenes`, which are equal across gains."""

    runs: dict[str, list[Result]]
    scores_by_digest: dict[str, dict[str, float]]
    repeated_scenes: dict[str, set[str]]


def get_scene_gains(dataset: Dataset) -> dict[str, Sequence[Gain]]:
    """Return the gains at which each scene of `dataset` is scored."""
    return {scene.name: dataset.get_gains(scene) for scene in dataset.scenes}


def check_ground_truth(dataset: Dataset, scorer: Scorer, errors: ErrorCollector) -> SceneShapes:
    """Return each scene's (H, W) shape, and add to `errors` whatever prevents scoring against `dataset`."""
    shapes = dataset.check(errors, truth=True, info=True)
    for scene in dataset.scenes:
        with errors.collect(), prefix_errors(scene.truth):
            if shape := shapes.get(scene.name):
                scorer.check_shapes(shape, shape)
    return shapes


def read_scorable_submission(path: PathLike, dataset: Dataset, scorer: Scorer) -> tuple[Submission, SceneShapes]:
    """Return the submission in `path` and the scenes' shapes. Raise its errors and those of `dataset` together."""
    errors = ErrorCollector()
    shapes = check_ground_truth(dataset, scorer, errors)
    with errors.collect():
        submission = read_submission(path, dataset, shapes)
    errors.raise_if_any()
    return submission, shapes


@dataclass
class Evaluation:
    """Scores `submissions`, of which those with the same team are its runs.

    Frames whose digests are in `known_scores` are not scored again. Background threads read and hash the files. Renders
    leave the scorer's device only for an `observer`, so `cache` is used only on the CPU.
    """

    dataset: Dataset
    shapes: SceneShapes
    submissions: Sequence[Submission]
    scorer: Scorer
    cache: RenderCache | None = None
    observer: EvaluationObserver | None = None
    known_scores: Mapping[str, dict[str, float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._scorer_key = self.scorer.compute_key()
        self._first_runs: dict[str, Submission] = {}
        for submission in self.submissions:
            self._first_runs.setdefault(submission.team, submission)
        self._frame_count = sum(map(len, get_scene_gains(self.dataset).values()))

    def compute_digests(self) -> set[str]:
        """Return the digest of each frame of each submission, without scoring it."""
        digests: set[str] = set()
        for scene in self.dataset.scenes:
            target = self.dataset.truth(scene)
            target_key = self._compute_target_key(scene, target)
            for submission in self.submissions:
                predictions = self._load_predictions(submission, scene, target_key)
                digests.update(prediction.digest for prediction in predictions.values())
        return digests

    def _compute_target_key(self, scene: Scene, target: RawImage) -> str:
        """Return the digest of `target` and its render settings. Stored rankings depend on their order and `repr`."""
        sensor = self.dataset.sensor
        settings = scene.profile(), sensor.pattern, sensor.levels, "net", ISP_VERSION, self.scorer.device.type
        return compute_frame_key(target, *settings)

    def run(self, context: DistributedContext) -> EvaluationResult:
        """Score every frame of every submission."""
        scene_indices = [index for index, scene in enumerate(self.dataset.scenes) if self.dataset.get_gains(scene)]
        pixel_count = max(map(math.prod, self.shapes.values()))

        def score_shard() -> list[_ScoredFrame]:
            shard = context.shard(scene_indices)
            with read_ahead(self._load_scene(index) for index in shard) as loaded_scenes:
                lock = threading.Lock()

                def score_next_scene(_: int) -> list[_ScoredFrame]:
                    with lock:
                        loaded = next(loaded_scenes, None)  # None if another thread got the reader's exception
                    return self._score_scene(loaded) if loaded else []

                scored_scenes = map_frames(score_next_scene, shard, pixel_count, self.scorer.device, "Scoring")
            return [frame for scene in scored_scenes for frame in scene]

        frames = [frame for shard in context.run_and_gather(score_shard) for frame in shard]
        frames.sort(key=lambda frame: (frame.scene, frame.gain or 0))
        rows_by_submission: list[list[dict[str, Any]]] = [[] for _ in self.submissions]
        for frame in frames:
            row = {"scene": frame.scene, "gain": frame.gain, **frame.scores}
            rows_by_submission[frame.submission_index].append(row)
        runs: dict[str, list[Result]] = {}
        for submission, rows in zip(self.submissions, rows_by_submission, strict=True):
            runs.setdefault(submission.team, []).append(Result(rows))
        scores_by_digest = {frame.digest: frame.scores for frame in frames}
        return EvaluationResult(runs, scores_by_digest, self._find_repeated_scenes(frames))

    def _find_repeated_scenes(self, frames: Sequence[_ScoredFrame]) -> dict[str, set[str]]:
        """Return by team the scenes for which one of its runs has the same pixels at two or more gains."""
        repeated_scenes = defaultdict(set)
        gain_counts = Counter((frame.submission_index, frame.scene, frame.digest) for frame in frames)
        for (submission_index, scene, _), gain_count in gain_counts.items():
            if gain_count > 1:
                repeated_scenes[self.submissions[submission_index].team].add(scene)
        return dict(repeated_scenes)

    def _read_prediction(self, submission: Submission, scene: Scene, gain: Gain) -> RawImage:
        return read_raw_values(submission.frames[scene.name, gain], self.dataset.sensor, self.shapes[scene.name])

    def _load_predictions(self, submission: Submission, scene: Scene, target_key: str) -> dict[Gain, _Prediction]:
        frames = ((gain, self._read_prediction(submission, scene, gain)) for gain in self.dataset.get_gains(scene))
        return {gain: _Prediction(raw, compute_frame_key(raw, target_key, self._scorer_key)) for gain, raw in frames}

    def _load_scene(self, scene_index: int) -> _LoadedScene:
        scene = self.dataset.scenes[scene_index]
        target = self.dataset.truth(scene)
        target_key = self._compute_target_key(scene, target)
        prefetched = [self._load_predictions(first, scene, target_key) for first in self.submissions[:1]]
        return _LoadedScene(scene_index, scene.profile(), target, target_key, prefetched)

    def _render_target(self, loaded: _LoadedScene) -> RenderedBatch:
        device = self.scorer.device
        render = partial(self.scorer.render_frame, loaded.target, loaded.profile, self.dataset.sensor)
        if not self.cache or device.type != "cpu":
            return render()
        rgb = self.cache.fetch(loaded.target_key, loaded.target.shape, lambda: download_image(render().rgb))
        return RenderedBatch(upload_image(loaded.target, device), upload_image(rgb, device))

    def _open_observer(self, loaded: _LoadedScene, target: RenderedBatch) -> SceneObserver | None:
        if not self.observer:
            return None
        scene, runs = self.dataset.scenes[loaded.scene_index], self._first_runs.values()
        frame = RenderedFrame(loaded.target, download_image(target.rgb))
        context = SceneContext(
            self.dataset, loaded.scene_index, frame, self.scorer.device, len(runs), self._frame_count
        )
        observer = self.observer.open_scene(context)
        for gain in self.dataset.get_gains(scene):
            observer.add_frame(gain, (self._read_prediction(run, scene, gain) for run in runs))
        return observer

    def _score_scene(self, loaded: _LoadedScene) -> list[_ScoredFrame]:
        scene, sensor = self.dataset.scenes[loaded.scene_index], self.dataset.sensor
        render = partial(self.scorer.render_frame, profile=loaded.profile, sensor=sensor)
        target = self._render_target(loaded)
        observer = self._open_observer(loaded, target)
        frames = []

        def score_submission(submission_index: int, predictions: dict[Gain, _Prediction]) -> None:
            submission = self.submissions[submission_index]
            unscored = {gain: raw for gain, (raw, digest) in predictions.items() if digest not in self.known_scores}
            renders = dict(zip(unscored, map_parallel(render, unscored.values(), self.scorer.device), strict=True))
            measured = self.scorer.measure(list(renders.values()), target, sensor.levels)
            new_scores = dict(zip(unscored, measured, strict=True))
            for gain, (raw, digest) in predictions.items():
                scores = new_scores[gain].as_dict() if gain in new_scores else self.known_scores[digest]
                frames.append(_ScoredFrame(submission_index, scene.name, gain, digest, scores))
                if observer and submission is self._first_runs[submission.team]:
                    rgb = download_image(renders[gain].rgb) if gain in renders else None
                    observer.add_prediction(submission.team, gain, raw, rgb)

        loads = (self._load_predictions(other, scene, loaded.target_key) for other in self.submissions[1:])
        with read_ahead(loads) as later_predictions:
            for index, predictions in enumerate(chain(loaded.prefetched, later_predictions)):
                score_submission(index, predictions)
        if observer:
            observer.close()
        return frames
