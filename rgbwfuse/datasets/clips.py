"""Group frame records into clips."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from operator import attrgetter

from rgbwfuse.datasets.gains import sort_gains
from rgbwfuse.datasets.manifest import MANIFEST_NAME
from rgbwfuse.datasets.numbering import find_consecutive_frames, find_sequences
from rgbwfuse.datasets.records import FrameRecord
from rgbwfuse.errors import ErrorCollector

type _NumberedRecords = Sequence[tuple[int | None, FrameRecord]]  # each with its frame counter, in frame order
_MANIFEST_HINT = f"to declare the order, list the frames in {MANIFEST_NAME}"


def _find_sequence_errors(frames: _NumberedRecords) -> list[str]:
    """Return a message for each gap and each repeated number in the frame counter."""
    errors = []
    for (previous_number, previous_record), (number, record) in pairwise(frames):
        if previous_number is None or number is None:
            continue
        first, last = previous_number + 1, number - 1
        if number == previous_number:
            errors.append(f"{record}: is frame {number}, and so is {previous_record}; {_MANIFEST_HINT}")
        elif first <= last:
            missing = f"frame {first} is" if first == last else f"frames {first} to {last} are"
            errors.append(f"{record}: {missing} missing before it; {_MANIFEST_HINT}")
    return errors


def _split_by_gain(frames: _NumberedRecords) -> list[_NumberedRecords]:
    """Return one clip if the gain changes during `frames`, or one clip for each gain if they are parallel captures."""
    frames_by_gain = defaultdict(list)
    for number, record in frames:
        frames_by_gain[record.gain].append((number, record))
    clips: list[_NumberedRecords] = [frames_by_gain[gain] for gain in sort_gains(frames_by_gain)]
    has_repeated_scenes = len({record.scene for _, record in frames}) < len(frames)
    is_valid_only_by_gain = _find_sequence_errors(frames) and not any(map(_find_sequence_errors, clips))
    return clips if has_repeated_scenes or is_valid_only_by_gain else [frames]


def _group_declared(records: Iterable[FrameRecord]) -> list[list[FrameRecord]]:
    """Return the records of each manifest and clip, in row order."""
    clips = defaultdict(list)
    for record in sorted(records, key=attrgetter("index")):
        clips[record.directory, record.clip].append(record)
    return list(clips.values())


def _group_by_names(records: Sequence[FrameRecord], problems: ErrorCollector) -> list[_NumberedRecords]:
    """Return the clips among the `records` of one directory."""
    records_by_scene = defaultdict(list)
    for record in records:
        records_by_scene[record.scene].append(record)
    clips = []
    for sequence in find_sequences(records_by_scene):
        frames = [(frame.number, record) for frame in sequence for record in records_by_scene.pop(frame.name)]
        clips += _split_by_gain(frames)
    for unnumbered_records in records_by_scene.values():
        problems += [f"{record}: has no frame number in its name; {_MANIFEST_HINT}" for record in unnumbered_records]
    return clips


def group_clips(records: Sequence[FrameRecord], problems: ErrorCollector) -> list[list[FrameRecord]]:
    """Return the clips that `records` form, each in frame order, and add every numbering error to `problems`."""
    clips: list[_NumberedRecords] = []
    for declared in _group_declared(record for record in records if record.index is not None):
        frames = [(None, record) for record in declared]
        clips += _split_by_gain(frames) if declared[0].clip is None else [frames]
    records_by_directory = defaultdict(list)
    for record in records:
        if record.index is None:
            records_by_directory[record.directory].append(record)
    for directory in sorted(records_by_directory):
        clips += _group_by_names(records_by_directory[directory], problems)
    problems += [error for clip in clips for error in _find_sequence_errors(clip)]
    return [[record for _, record in clip] for clip in clips]


def find_clip_scenes(records: Iterable[FrameRecord], scenes: Iterable[str]) -> list[list[str]]:
    """Return the scene names of each clip of two or more frames in a dataset that may also hold numbered stills.

    A clip is declared in the `clip` column of a manifest, or has consecutive numbers after the word "frame".
    """
    declared = _group_declared(record for record in records if record.clip is not None)
    clips = list(dict.fromkeys(tuple(dict.fromkeys(record.scene for record in clip)) for clip in declared))
    declared_scenes = {scene for clip in clips for scene in clip}
    other_scenes = [scene for scene in scenes if scene not in declared_scenes]
    return [list(clip) for clip in clips if len(clip) > 1] + find_consecutive_frames(other_scenes)
