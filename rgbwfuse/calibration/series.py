"""A series: the captures of one plane at one gain and light level, read one at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from rgbwfuse.arrays import Array, RawImage
from rgbwfuse.calibration.pair import BINS, measure_pair
from rgbwfuse.datasets.camera_capture import read_camera_values
from rgbwfuse.errors import RgbwError, prefix_errors
from rgbwfuse.estimation.cfa_detection import has_cfa_pattern, is_mosaic
from rgbwfuse.estimation.clipped_gaussian import estimate_unclipped_moments
from rgbwfuse.formats.camera_raw import RAW_SUFFIXES
from rgbwfuse.formats.raw import Shape, read_raw_values
from rgbwfuse.sensor.black import subtract_offsets
from rgbwfuse.sensor.levels import MAX_RAW_VALUE
from rgbwfuse.sensor.sensor import Plane, Sensor
from rgbwfuse.storage.files import File

_COMMON_PERIOD = 4  # serves monochrome, Bayer, Quad and RGBW alike, so the CFA pattern need not be known
_MIN_PERIOD_COUNT = 4  # along each axis of a frame
_SAMPLE_PIXELS = 2**18  # measure a variance to 0.3%
_SAMPLE_ROWS = 256  # measure the standard deviation of row noise to 5% in each pair
_MIN_CLIPPED_FRACTION = 0.9  # of the pixels at one raw value, in a frame that is clipped except for defects
_MIN_STANDARD_ERRORS = 4
_MIN_CLIPPED_COUNT = 50  # pixels at one raw value, for it to count as a clip level


@dataclass(frozen=True)
class CaptureSeries:
    """`plane` is None where the files' names do not say it. `sensor` says how to read them.

    `black_offsets` is a repeating tile that is subtracted from each frame, to give all channels one black level.
    """

    files: Sequence[File]
    gain: float
    plane: Plane | None
    sensor: Sensor
    black_offsets: Array | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return str(PurePath(self.files[0].label).parent)

    @property
    def period(self) -> int:
        """A multiple of the CFA period."""
        return max(self.sensor.cell.side, _COMMON_PERIOD)

    def read_frames(self) -> Iterator[RawImage]:
        shape = None
        for file in self.files:
            read = read_camera_values if file.suffix in RAW_SUFFIXES else read_raw_values
            frame = read(file, self.sensor, shape)
            shape = frame.shape
            if self.black_offsets is not None:
                frame = subtract_offsets(frame, self.black_offsets, self.sensor.white)
            yield frame


class MeanVarianceSamples(NamedTuple):
    """The mean raw value, temporal variance and independent sample count of groups of pixels."""

    level: Array
    variance: Array
    samples: Array

    def merge_samples(self) -> MeanVarianceSamples:
        """Return all points merged into one."""
        return self._merge_groups(np.zeros(len(self.level), int))

    def merge_clusters(self) -> MeanVarianceSamples:
        """Return one point for each cluster of levels within one noise standard deviation, as in a flat field."""
        groups, group, upper_bound = np.zeros(len(self.level), int), -1, -np.inf
        for index in np.argsort(self.level):
            if self.level[index] > upper_bound:
                group, upper_bound = group + 1, self.level[index] + self.variance[index] ** 0.5
            groups[index] = group
        return self._merge_groups(groups)

    def correct_clipping(self, floor: float) -> tuple[MeanVarianceSamples, Array]:
        """Return the points as they were before clipping at `floor`, and the unclipped fraction of each."""
        level, variance, fraction = estimate_unclipped_moments(self.level, self.variance, floor)
        return MeanVarianceSamples(level, variance, self.samples * fraction**2), fraction

    def _merge_groups(self, groups: Array) -> MeanVarianceSamples:
        samples = np.bincount(groups, self.samples)
        level, variance = (np.bincount(groups, values * self.samples) / samples for values in self[:2])
        return MeanVarianceSamples(level, variance, samples)

    @staticmethod
    def concatenate(parts: Sequence[MeanVarianceSamples]) -> MeanVarianceSamples:
        return MeanVarianceSamples(*map(np.concatenate, zip(*parts, strict=True)))


@dataclass(frozen=True)
class SeriesStatistics:
    series: CaptureSeries
    shape: Shape
    points: MeanVarianceSamples  # photon transfer, without row noise
    row_variance: float  # of the row offsets
    row_error: float  # the standard error of `row_variance` if there is no row noise
    row_offsets: Array  # of the last pair, to plot
    floor: int  # the raw value at which pixels clip from below, or 0
    ceiling: int | None  # the raw value at which they clip from above, if any
    max_value: int  # of all pixels, defective ones included
    has_cfa: bool
    is_mosaic: bool

    @property
    def level(self) -> float:
        """The mean raw value."""
        return float(self.points.merge_samples().level[0])

    @property
    def noise_std(self) -> float:
        """The standard deviation of the noise, in DN."""
        return float(self.points.merge_samples().variance[0] ** 0.5)

    @property
    def contrast(self) -> float:
        """The standard deviation of the scene in DN, without noise and per-pixel fixed patterns."""
        return float(np.average((self.points.level - self.level) ** 2, weights=self.points.samples) ** 0.5)


def measure_series(series: CaptureSeries) -> SeriesStatistics:
    """Return the statistics of the differences between successive captures, on a sample of their rows."""
    if len(series.files) < 2:
        raise RgbwError(f"{series.files[0]}: has no repeat at its gain in its directory; give at least two captures")
    frames = series.read_frames()
    frame = next(frames)
    height, width = frame.shape
    if min(height, width) < _MIN_PERIOD_COUNT * series.period:
        raise RgbwError(f"{series.files[0]}: {width}x{height} is too small to measure; capture larger frames")
    step = max(min(frame.size // _SAMPLE_PIXELS, height // _SAMPLE_ROWS), 1) | 1  # odd, to visit every color
    previous, max_value = frame[::step].copy(), int(frame.max())
    bins, histogram, row_sums = np.zeros((3, BINS)), np.zeros(MAX_RAW_VALUE + 1), np.zeros(2)
    for previous_file, file, frame in zip(series.files, series.files[1:], frames, strict=False):
        rows = frame[::step].copy()
        with prefix_errors(f"{previous_file} and {file}"):
            _check_distinct(previous, rows)
            pair = measure_pair(previous, rows, series.period)
        bins += pair.bins
        histogram += np.bincount(pair.values, minlength=len(histogram))
        weights = (pair.row_errors + 1e-9) ** -2
        row_sums += weights.sum(), (weights * (pair.row_offsets**2 - pair.row_errors)).sum()
        previous, max_value = rows, max(max_value, int(frame.max()))

    count, levels, variances = bins[:, bins[0] > 0]
    pair_count = len(series.files) - 1
    independent = 2 * pair_count / (3 * pair_count - 1)  # successive differences share a frame
    raw, has_cfa = np.flatnonzero(histogram), has_cfa_pattern(frame)
    return SeriesStatistics(
        series=series,
        shape=(height, width),
        points=MeanVarianceSamples(levels / count, variances / count, count * independent).merge_clusters(),
        row_variance=float(row_sums[1] / row_sums[0]),
        row_error=float((2 / independent / row_sums[0]) ** 0.5),
        row_offsets=pair.row_offsets,
        floor=int(raw[0]) if len(raw) > 2 and _is_clip_level(histogram[raw]) else 0,
        ceiling=int(raw[-1]) if _is_clip_level(histogram[raw[::-1]]) else None,
        max_value=max_value,
        has_cfa=has_cfa,
        is_mosaic=has_cfa and is_mosaic(frame, None if series.sensor.cell.is_bayer else series.sensor.cell),
    )


def _check_distinct(first: RawImage, second: RawImage) -> None:
    """Raise if two captures are identical, unless clipping has removed their noise."""
    if np.array_equal(first, second) and np.bincount(first.ravel()).max() < _MIN_CLIPPED_FRACTION * first.size:
        raise RgbwError("are identical; give separate captures of one still scene")


def _is_clip_level(counts: Array) -> bool:
    """Return whether the first of the histogram `counts` significantly exceeds the next, which noise does not cause."""
    following = counts[1:2].sum()
    return bool(counts[0] >= max(_MIN_CLIPPED_COUNT, following + _MIN_STANDARD_ERRORS * (2 * following) ** 0.5))
