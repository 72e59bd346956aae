"""Denoise a directory of camera raws, as stills or as clips."""

from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from functools import partial
from pathlib import Path, PurePosixPath

from rgbwfuse.arrays import RawImage
from rgbwfuse.datasets.camera_capture import CameraCapture
from rgbwfuse.datasets.camera_listing import CameraListing
from rgbwfuse.datasets.clips import group_clips
from rgbwfuse.datasets.records import FrameRecord
from rgbwfuse.datasets.summary import log_summary
from rgbwfuse.errors import ErrorCollector, RgbwError
from rgbwfuse.formats.camera_raw import RAW_SUFFIXES, develop_raw
from rgbwfuse.formats.video import open_output_video
from rgbwfuse.inference.batch import Timings, gather_timings, time_fusion
from rgbwfuse.inference.camera import build_noisy_frame, describe_camera_noise, encode_camera_result, prepare_display
from rgbwfuse.inference.fuser import Noise, check_gain_is_used, run_fuser
from rgbwfuse.inference.loading import Method, load_fuser, resolve_fuser
from rgbwfuse.inference.stream import Stream
from rgbwfuse.isp.preview import render_preview
from rgbwfuse.progress import track_progress
from rgbwfuse.runtime.device import Device, resolve_device
from rgbwfuse.runtime.distributed import DistributedContext
from rgbwfuse.sensor.sensor import Sensor
from rgbwfuse.storage.atomic_write import open_output_zip, write_file
from rgbwfuse.storage.files import PathLike
from rgbwfuse.storage.output_directory import open_output_directory

type _Clip = Sequence[FrameRecord]


def _get_output_names(records: Sequence[FrameRecord]) -> dict[FrameRecord, str]:
    """Return each input's path with the suffix .dng. Paths that differ only in their suffix keep that too."""
    parts = {record: [part for part in record.files[0].parts if part not in ("/", "..")] for record in records}
    paths = {record: PurePosixPath(*parts[record]) for record in records}
    stems = {record: str(path.with_suffix("")) for record, path in paths.items()}
    counts = Counter(stem.casefold() for stem in stems.values())
    return {record: f"{paths[record] if counts[stem.casefold()] > 1 else stem}.dng" for record, stem in stems.items()}


class CameraBatch:
    """The validated camera raws of `listing`, and a method for them. The arguments are those of `fuse_dataset`.

    With `is_video` the frames form clips, and each goes through a `Stream`.
    """

    def __init__(
        self,
        listing: CameraListing,
        method: Method,
        noise: Noise,
        device: Device,
        grain: float = 0.0,
        seed: int = 0,
        *,
        is_video: bool,
    ) -> None:
        self._listing, self._noise, self._grain, self._seed, self._is_video = listing, noise, grain, seed, is_video
        self._method = load_fuser(method, device=device)
        self._device = resolve_device(device)
        self._output_names = _get_output_names(listing.records)
        problems = ErrorCollector()
        self._clips = group_clips(listing.records, problems) if is_video else [[record] for record in listing.records]
        self._check_captures(problems)

    def _check_captures(self, problems: ErrorCollector) -> None:
        """Read every file, raise all errors at once, and log the summary line."""
        records, default_gain = self._listing.records, self._listing.default_gain
        summaries: dict[tuple[Sensor, str, str], None] = {}
        for record in track_progress(records, "Checking"):
            with problems.collect():
                capture = self._listing.read_capture(record)
                check_gain_is_used(default_gain, self._noise, capture.declared_sensor)
                summaries[capture.sensor, capture.sensor_origin, describe_camera_noise(capture, self._noise)] = None
        problems.raise_if_any()
        sensor, origin, noise_source = next(iter(summaries))
        if len(summaries) > 1:
            origin += "; that of the first frame, and each has its own"
        clip_count = len(self._clips) if self._is_video else 0
        gains = [default_gain, *(record.gain for record in records)]
        log_summary(sensor, origin, len(records), clip_count=clip_count, gains=gains, noise=noise_source)

    def _read_clip(self, clip: _Clip) -> Generator[CameraCapture]:
        """Yield the captures, each shifted to the first black level that occurred with its white level.

        Phones update the black level in every frame, and a `Stream` drops its history when the sensor changes.
        """
        black_by_white: dict[int, float] = {}
        for capture in map(self._listing.read_capture, clip):
            yield capture.shift_black_level(black_by_white.setdefault(capture.sensor.white, capture.sensor.black))

    def _fuse_clips(self, clips: Sequence[_Clip]) -> Iterator[tuple[str, CameraCapture, RawImage, float]]:
        """Yield the output name, the capture, the result and the fusion time in seconds of each frame in order."""
        stream = Stream(self._method) if self._is_video else None
        jobs = [(record, record is clip[0]) for clip in clips for record in clip]
        captures = (capture for clip in clips for capture in self._read_clip(clip))
        for (record, is_first), capture in zip(track_progress(jobs, "Fusing"), captures, strict=True):
            fuser = resolve_fuser(self._method, capture.sensor)
            frame = build_noisy_frame(capture, self._noise, fuser)
            if stream and is_first:
                stream.reset()
            fuse = partial(stream.fuse, frame) if stream else partial(run_fuser, fuser, frame, self._grain, self._seed)
            yield self._output_names[record], capture, *time_fusion(fuse)

    def write_dngs(self, out: PathLike, force: bool) -> Timings:
        """Write one DNG for each input to the directory or zip `out`. Return the fusion times by output name."""
        suffix = Path(out).suffix.lower()
        if suffix in RAW_SUFFIXES:
            raise RgbwError(f"{out}: a directory of camera raws fuses to a directory or a .zip, not to one file")

        def fuse_shard(context: DistributedContext, directory: Path) -> Timings:
            timings = {}
            for name, capture, bayer, seconds in self._fuse_clips(context.shard(self._clips)):
                write_file(directory / name, encode_camera_result(capture, bayer, "dng", self._device))
                timings[name] = seconds
            return timings

        if suffix == ".zip":
            output = open_output_zip(out, "fuse", force)
        else:
            output = open_output_directory(out, "fuse", force, list(self._output_names.values()))
        context = DistributedContext.join(self._device)
        with context.enter_on_main_process(output) as directory:
            return gather_timings(fuse_shard, context, directory)

    def write_preview(self, out: PathLike, fps: float, force: bool) -> Timings:
        """Write the clips in turn to the `.mp4` file `out`. Return the fusion times by the name of each frame's DNG."""
        first = self._listing.read_capture(self._clips[0][0])
        height, width = develop_raw(first.image, first.file).mosaic.shape
        timings = {}
        with open_output_video(out, (width, height), fps, force) as add_image:
            for name, capture, bayer, seconds in self._fuse_clips(self._clips):
                raw = develop_raw(capture.build_image(bayer), capture.file)
                if raw.mosaic.shape != (height, width):
                    raise RgbwError(f"{capture.file}: is not {width}x{height}, as the preview's first frame is")
                add_image(render_preview(*prepare_display(raw)))
                timings[name] = seconds
        return timings
