"""The images and histograms that the report shows for one scene, as arrays."""

from dataclasses import dataclass, field

from rgbwfuse.arrays import Array, RgbImage
from rgbwfuse.datasets.gains import Gain
from rgbwfuse.report.regions import Box, Region


@dataclass(frozen=True)
class ImageCrops:
    """The crops of one rendered image, one per box of its frame, and the URL of the whole image if it is stored."""

    crops: list[RgbImage]
    full_frame_url: str | None


@dataclass(frozen=True)
class FrameCrops:
    """The crops of one scene at one gain. `predictions` and `histograms` are by team."""

    gain: Gain
    boxes: list[Box]  # the user's regions, then `automatic_boxes`
    automatic_boxes: list[Box]  # selected by the variance between submissions, largest variance first
    variance: float  # its mean in the first automatic box
    ground_truth: ImageCrops
    noisy_input: ImageCrops | None  # None if the dataset has no readable input
    predictions: dict[str, ImageCrops] = field(default_factory=dict)
    histograms: dict[str, Array] = field(default_factory=dict)  # (4, bin_count) raw counts, one row per CFA site


@dataclass(frozen=True)
class CropRow:
    """One row of the crop figure: the pixels of `region` in each image, and the `variance` of its frame."""

    region: Region
    noisy_input: RgbImage | None
    ground_truth: RgbImage
    predictions: dict[str, RgbImage]
    variance: float


@dataclass(frozen=True)
class SceneCrops:
    """The `frames` of one scene, with a downscaled `overview` and the raw `histogram` of its ground truth."""

    name: str
    width: int
    height: int
    overview: RgbImage
    histogram: Array
    frames: list[FrameCrops]

    def get_crop_row(self, region: Region) -> CropRow:
        """Return the crops of `region`, whose box must be one of its frame's `boxes`."""
        frame = next(frame for frame in self.frames if frame.gain == region.gain)
        index = frame.boxes.index(region.box)
        noisy_input = frame.noisy_input.crops[index] if frame.noisy_input else None
        predictions = {team: image.crops[index] for team, image in frame.predictions.items()}
        return CropRow(region, noisy_input, frame.ground_truth.crops[index], predictions, frame.variance)
