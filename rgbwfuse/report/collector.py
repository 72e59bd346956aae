"""The options of a report, and the collection of each scene's crops, overview and histograms while it is scored."""

import math
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path

import cv2
import numpy as np

from rgbwfuse.arrays import Array, RawImage, RgbImage
from rgbwfuse.datasets.gains import Gain
from rgbwfuse.errors import RgbwError
from rgbwfuse.formats.image import encode_image
from rgbwfuse.formats.raw import read_raw_values
from rgbwfuse.inference.classical import interpolate_to_bayer
from rgbwfuse.isp.demosaicnet import RECEPTIVE_RADIUS
from rgbwfuse.isp.pipeline import ISP_VERSION, render
from rgbwfuse.metrics.kld import compute_histograms
from rgbwfuse.report.crops import FrameCrops, ImageCrops, SceneCrops
from rgbwfuse.report.regions import Box, Region, format_frame_name
from rgbwfuse.report.selection import select_crops
from rgbwfuse.scoring.evaluation import SceneContext
from rgbwfuse.storage.atomic_write import write_file

FULL_FRAME_DIRECTORY = "report-frames"
_DIGEST_LENGTH = 24  # hexadecimal digits; 96 bits make a collision negligible
_SPOOL_PREFIX = ".scene-"
_MAX_OVERVIEW_SIZE = 600  # pixels
_MAX_BIN_COUNT = 1024


def choose_crop_size(image_count: int) -> int:
    """Return the crop size in pixels for a report of `image_count` images. 240 images of pure noise fit in 40 MB."""
    return 192 if image_count <= 100 else 128


@dataclass(frozen=True)
class ReportPlan:
    """What a report shows. As the `observer` of an `Evaluation`, it collects the crops."""

    staging_directory: Path  # new and empty; it receives the report's files
    regions: Sequence[Region] = ()  # the rows of the crop figure; if empty, they are selected automatically
    full_frames: bool = False  # whether to store whole images beside the page
    # From the report that this one replaces: unchanged files by relative path, and automatic crops by frame name.
    previous_files: Mapping[str, Path] = field(default_factory=dict)
    previous_boxes: Mapping[str, Sequence[tuple[int, int, int, int]]] = field(default_factory=dict)

    def open_scene(self, context: SceneContext) -> SceneCollector:
        return SceneCollector(self, context)

    def pop_scenes(self) -> Iterator[SceneCrops]:
        """Yield the scenes that this run spooled, in index order, and delete their temporary files."""
        for path in sorted(self.staging_directory.glob(f"{_SPOOL_PREFIX}*")):
            yield pickle.loads(path.read_bytes())
            path.unlink()


def check_report_options(report: bool, regions: Sequence[str], full_frames: bool) -> None:
    """Raise if `regions` or `full_frames` is set although no `report` is written."""
    if (regions or full_frames) and not report:
        option = "`region`" if regions else "`full_frames`"
        raise RgbwError(f"{option} applies to the report, so it requires `out` and `report`")


class SceneCollector:
    """The `SceneObserver` of a report."""

    def __init__(self, plan: ReportPlan, context: SceneContext) -> None:
        self._plan = plan
        self._context = context
        self._dataset = context.dataset
        self._scene = context.dataset.scenes[context.scene_index]
        self._ground_truth = context.ground_truth
        self._color_profile = self._scene.profile()
        self._user_boxes = [region.box for region in plan.regions if region.scene == self._scene.name]
        self._frames: dict[Gain, FrameCrops] = {}

    def add_frame(self, gain: Gain, predictions: Iterable[RawImage]) -> None:
        """Select the crops in which `predictions` differ most. A single one is compared with the ground truth."""
        frames = [*predictions, self._ground_truth.raw] if self._context.team_count == 1 else predictions
        crop_size = choose_crop_size(self._context.frame_count * (self._context.team_count + 2))
        frame_name = format_frame_name(self._scene.name, gain)
        previous_boxes = [Box(*box) for box in self._plan.previous_boxes.get(frame_name, ())]
        automatic_boxes, variance = select_crops(frames, self._dataset.sensor.levels, crop_size, previous_boxes)
        boxes = list(dict.fromkeys(self._user_boxes + automatic_boxes))
        noisy_input = self._read_noisy_input(gain)
        ground_truth_crops = self._crop_image(self._ground_truth.raw, self._ground_truth.rgb, boxes)
        input_crops = None if noisy_input is None else self._crop_image(noisy_input, None, boxes)
        self._frames[gain] = FrameCrops(gain, boxes, automatic_boxes, variance, ground_truth_crops, input_crops)

    def add_prediction(self, team: str, gain: Gain, prediction: RawImage, rgb: RgbImage | None) -> None:
        """Add the crops and the histogram of `prediction`. If `rgb` is None, only the crops are rendered."""
        frame = self._frames[gain]
        frame.predictions[team] = self._crop_image(prediction, rgb, frame.boxes)
        frame.histograms[team] = self._compute_histogram(prediction)

    def close(self) -> None:
        """Write the scene to a temporary file, so that memory does not grow with the scene count in any process."""
        height, width = self._ground_truth.raw.shape
        scale = min(_MAX_OVERVIEW_SIZE / max(height, width), 1)
        overview_size = (max(round(width * scale), 1), max(round(height * scale), 1))
        overview: Array = cv2.resize(self._ground_truth.rgb, overview_size, interpolation=cv2.INTER_AREA)
        histogram = self._compute_histogram(self._ground_truth.raw)
        scene = SceneCrops(self._scene.name, width, height, overview, histogram, list(self._frames.values()))
        spool_path = self._plan.staging_directory / f"{_SPOOL_PREFIX}{self._context.scene_index:09d}"
        spool_path.write_bytes(pickle.dumps(scene))

    def _crop_image(self, raw: RawImage, rgb: RgbImage | None, boxes: list[Box]) -> ImageCrops:
        # A crop is copied, because a view would keep the whole image in memory.
        crops = [self._render_crop(raw, box) if rgb is None else rgb[box.slices].copy() for box in boxes]
        return ImageCrops(crops, self._write_full_frame(raw, rgb) if self._plan.full_frames else None)

    def _write_full_frame(self, raw: RawImage, rgb: RgbImage | None) -> str:
        """Return the page-relative URL of the PNG. It is a content hash, so none is rendered twice or cached stale."""
        settings = (self._color_profile, self._dataset.sensor.pattern, self._dataset.sensor.levels, ISP_VERSION)
        digest = sha256(repr((raw.shape, settings)).encode() + raw.tobytes()).hexdigest()
        url = f"{FULL_FRAME_DIRECTORY}/{digest[:_DIGEST_LENGTH]}.png"
        path = self._plan.staging_directory / url
        if not path.exists():
            if previous_path := self._plan.previous_files.get(url):
                write_file(path, previous_path.read_bytes())
            else:
                write_file(path, encode_image(self._render(raw) if rgb is None else rgb))
        return url

    def _read_noisy_input(self, gain: Gain) -> RawImage | None:
        try:
            if self._dataset.has_pairs and gain in self._scene.colour:
                raw = read_raw_values(self._scene.colour[gain], self._dataset.sensor)
            else:
                raw = interpolate_to_bayer(self._dataset.frame(self._scene, gain))
        except RgbwError:  # scoring needs no input, so the report omits one that is missing or unreadable
            return None
        return raw if raw.shape == self._ground_truth.raw.shape else None

    def _render(self, raw: RawImage) -> RgbImage:
        return render(raw, self._color_profile, sensor=self._dataset.sensor, device=self._context.device)

    def _render_crop(self, raw: RawImage, box: Box) -> RgbImage:
        """Render `box` with a margin of the demosaicing network's receptive field, aligned to the CFA."""
        rows, columns = box.slices
        top, left = (max(span.start - RECEPTIVE_RADIUS, 0) // 2 * 2 for span in box.slices)
        bottom, right = ((span.stop + RECEPTIVE_RADIUS + 1) // 2 * 2 for span in box.slices)
        rgb = self._render(raw[top:bottom, left:right])
        return rgb[rows.start - top : rows.stop - top, columns.start - left : columns.stop - left]

    def _compute_histogram(self, raw: RawImage) -> Array:
        counts = compute_histograms(raw, self._dataset.sensor.levels)
        level_count = counts.shape[1]
        bin_width = math.ceil(level_count / _MAX_BIN_COUNT)
        return np.add.reduceat(counts, np.arange(0, level_count, bin_width), axis=1)
