"""Clips: raw frames in order, from one file for each frame or from a multi-frame file."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from rgbwfuse.arrays import RawImage
from rgbwfuse.datasets.clips import group_clips
from rgbwfuse.datasets.dataset import build_dataset
from rgbwfuse.datasets.discovery import exclude_outputs
from rgbwfuse.datasets.frame_reader import build_record, resolve_file_sensor
from rgbwfuse.datasets.naming import Plane
from rgbwfuse.datasets.numbering import format_frame_name
from rgbwfuse.datasets.records import FrameRecord
from rgbwfuse.datasets.selection import select_records
from rgbwfuse.datasets.sensor_resolution import SensorLike
from rgbwfuse.errors import ErrorCollector, RgbwError, prefix_errors
from rgbwfuse.estimation.validation import make_validated_frame
from rgbwfuse.formats.multi_frame import MultiFrameFile, open_multi_frame_file
from rgbwfuse.formats.npz import open_npz
from rgbwfuse.formats.raw import DUMP_SUFFIXES, read_raw_values
from rgbwfuse.formats.video import VIDEO_SUFFIXES
from rgbwfuse.progress import format_count
from rgbwfuse.sensor.color import ColorProfile
from rgbwfuse.sensor.frame import Frame, make_frame
from rgbwfuse.sensor.sensor import Sensor
from rgbwfuse.storage.files import File, PathLike, is_directory_or_zip, list_files

_LabeledPlanes = Sequence[tuple[str, RawImage]]  # the planes of one frame, each with its label for messages


@dataclass(frozen=True)
class Clip:
    """One sequence of frames. `color_scene` is the scene name of the XML with the clip's color profile."""

    records: Sequence[FrameRecord]
    color_scene: str
    sensor: Sensor
    read_planes: Callable[[], Iterable[_LabeledPlanes]]

    def read_frames(self) -> Iterator[Frame]:
        """Yield one frame at a time. Only the first is checked against the CFA pattern, which cannot change."""
        shape = None
        for labeled_planes in self.read_planes():
            labels, planes = zip(*labeled_planes, strict=True)
            build_frame = make_frame if shape else make_validated_frame
            shape = shape or planes[0].shape
            for label, plane in labeled_planes:
                _check_size(label, plane, shape)
            with prefix_errors(" and ".join(labels)):
                frame = build_frame(planes, self.sensor)
            yield frame


@dataclass(frozen=True)
class ClipCollection:
    """The clips at some paths, the files that were listed there, and a color profile stored with the frames."""

    clips: Sequence[Clip]
    sensor: Sensor
    sensor_origin: str
    files: Sequence[File] = ()
    profile: ColorProfile | None = None

    @property
    def records(self) -> list[FrameRecord]:
        return [record for clip in self.clips for record in clip.records]


def _check_size(label: str, plane: RawImage, shape: tuple[int, ...]) -> None:
    if plane.shape != shape:
        raise RgbwError(f"{label}: is {plane.shape[1]}x{plane.shape[0]}, but the clip starts at {shape[1]}x{shape[0]}")


def _read_record_planes(records: Sequence[FrameRecord], sensor: Sensor) -> Iterator[_LabeledPlanes]:
    for record in records:
        yield [(str(file), read_raw_values(file, sensor)) for file in record.files]


def _check_file_sizes(files: Sequence[File], sensor: Sensor, problems: ErrorCollector) -> None:
    """Read the dumps whose byte size differs from the first one's, to report a truncated frame before fusing."""
    if outliers := [file for file in files if file.suffix in DUMP_SUFFIXES and file.size != files[0].size]:
        shape = read_raw_values(files[0], sensor).shape
        for file in outliers:
            with problems.collect():
                _check_size(str(file), read_raw_values(file, sensor), shape)


def _find_clips_in_directories(
    paths: Sequence[PathLike], sensor: SensorLike, gains: Sequence[float] | None
) -> ClipCollection:
    problems = ErrorCollector()
    listings = [list_files(path, problems) for path in paths]
    sources = [[file for file in exclude_outputs(listing) if file.suffix != ".xml"] for listing in listings]
    plane_names: tuple[Plane, ...] = ("bayer", "white") if len(sources) == 2 else ()
    planes = {file: plane for plane, files in zip(plane_names, sources, strict=False) for file in files}
    source_files = [file for files in sources for file in files]
    dataset = build_dataset(paths[0], source_files, problems, sensor, gains, inputs_only=True, planes=planes)
    clips = []
    for records in group_clips(select_records(dataset, gains), problems):
        for record in records:
            with problems.collect(), prefix_errors(dataset.root):
                record.check_complete()
        files = [file for record in records for file in record.files]
        with problems.collect():
            _check_file_sizes(files, dataset.sensor, problems)
        for file in files:  # another thread reads them later, but they must never be overwritten
            file.note_as_input()
        read_planes = partial(_read_record_planes, records, dataset.sensor)
        clips.append(Clip(records, records[0].scene, dataset.sensor, read_planes))
    problems.raise_if_any()
    listed_files = [file for listing in listings for file in listing]
    return ClipCollection(clips, dataset.sensor, dataset.sensor_origin, listed_files)


def _read_stack_planes(stacks: Sequence[MultiFrameFile], sensor: Sensor) -> Iterator[_LabeledPlanes]:
    for planes in zip(*(stack.read_frames(sensor.levels) for stack in stacks), strict=True):
        yield [(str(stack.file), plane) for stack, plane in zip(stacks, planes, strict=True)]


def _find_clip_in_files(files: Sequence[File], sensor: SensorLike) -> ClipCollection:
    for file in files:
        if file.suffix in VIDEO_SUFFIXES:
            raise RgbwError(f"{file}: is an ordinary video, with no raw frames; `rgbwfuse synth` makes a clip from it")
    record, profile = build_record(files), None
    files = record.files
    if [file.suffix for file in files] == [".npz"]:
        (bayer_member, white_member), profile = open_npz(files[0])
        record = replace(record, path=bayer_member, white_path=white_member, is_pair=True)
        files = [files[0], white_member]  # the sensor file is beside the archive
    resolved_sensor, sensor_origin = resolve_file_sensor(files, sensor)
    stacks = [open_multi_frame_file(file, resolved_sensor.dump) for file in record.files]
    frame_count = len(stacks[0])
    if len(stacks[-1]) != frame_count:
        white_frames = format_count(len(stacks[1]), "frame")
        raise RgbwError(f"{record.white_path}: holds {white_frames}, but {record} {frame_count:,}")
    clip_name = record.scene or "clip"
    records = [
        replace(record, scene=format_frame_name(clip_name, index + 1), clip=clip_name, index=index)
        for index in range(frame_count)
    ]
    clip = Clip(records, record.scene, resolved_sensor, partial(_read_stack_planes, stacks, resolved_sensor))
    return ClipCollection([clip], resolved_sensor, sensor_origin, profile=profile)


def find_clips(
    paths: Sequence[PathLike], sensor: SensorLike = None, gains: Sequence[float] | None = None
) -> ClipCollection:
    """Return the clips in a directory, zip or dump, or in a Bayer and a white one. No frame is decoded yet."""
    if len(paths) not in (1, 2):
        raise RgbwError("give one directory of numbered frames, one dump of many frames, or a Bayer and a white one")
    dumps = [File.of(path) for path in paths if not is_directory_or_zip(path)]
    if not dumps:
        return _find_clips_in_directories(paths, sensor, gains)
    if len(dumps) < len(paths):
        raise RgbwError(f"{dumps[0]}: give the Bayer and the white frames alike, as two directories or as two dumps")
    if gains:
        raise RgbwError(f"`gains` requires a directory or zip as input, but {dumps[0]} is a single raw file")
    return _find_clip_in_files(dumps, sensor)
