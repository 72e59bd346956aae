"""Select the frames of a dataset that a command processes, and log those that it omits."""

from collections.abc import Sequence

from rgbwfuse.datasets.clips import find_clip_scenes
from rgbwfuse.datasets.dataset import Dataset
from rgbwfuse.datasets.gains import Gain, format_gain, format_gains
from rgbwfuse.datasets.records import FrameRecord
from rgbwfuse.datasets.summary import log_skipped_files, log_summary
from rgbwfuse.errors import ErrorCollector, RgbwError
from rgbwfuse.progress import format_count, log
from rgbwfuse.sensor.presets import FUSION


def _log_skipped_records(records: Sequence[FrameRecord], reason: str) -> None:
    log_skipped_files((file for record in records for file in record.files), reason)


def select_records(dataset: Dataset, gains: Sequence[float] | None) -> list[FrameRecord]:
    """Return the records to fuse: those at `gains`, or by default all but the challenge's 0 dB ground truth."""
    if not dataset.records:
        raise RgbwError(f"{dataset.root}: holds no white frames (*DbinC.bin) or mosaics, so there is nothing to fuse")
    unused_ground_truth = [scene.truth for scene in dataset.scenes if scene.truth and not scene.records]
    log_skipped_files(unused_ground_truth, "ground truth of a scene without inputs")
    if gains:
        absent_gains = [gain for gain in gains if gain not in dataset.input_gains]
        ErrorCollector(f"{dataset.root}: holds no frames{format_gain(gain)}" for gain in absent_gains).raise_if_any()
        _log_skipped_records([record for record in dataset.records if record.gain not in gains], "not in `gains`")
        return [record for record in dataset.records if record.gain in gains]
    noisy_scenes = {record.scene for record in dataset.records if record.gain}

    def is_ground_truth(record: FrameRecord) -> bool:
        is_declared = record.index is not None
        return dataset.sensor == FUSION and record.gain == 0 and record.scene in noisy_scenes and not is_declared

    reason = "0 dB is the ground truth for the fusion preset; list 0 in `gains` to fuse them"
    _log_skipped_records(list(filter(is_ground_truth, dataset.records)), reason)
    return [record for record in dataset.records if not is_ground_truth(record)]


def log_missing_gains(dataset: Dataset, gains: Sequence[Gain]) -> None:
    """Log the scenes that lack some of `gains` while other scenes have all, since a file may have been lost."""
    scenes = [scene for scene in dataset.scenes if scene.records]
    incomplete_scenes = [scene.name for scene in scenes if len(dataset.get_gains(scene, gains)) < len(gains)]
    if len(gains) > 1 and 0 < len(incomplete_scenes) < len(scenes):
        scene_count = format_count(len(incomplete_scenes), "scene")
        log.info("%s without inputs at every gain: %s", scene_count, ", ".join(incomplete_scenes))


def log_scored_frames(dataset: Dataset) -> None:
    """Log the summary line for the frames that `dataset` scores, and the inputs that are not scored."""
    unscored_records = [record for record in dataset.records if record.gain not in dataset.gains]
    _log_skipped_records(unscored_records, f"only frames{format_gains(dataset.gains)} are scored")
    log_missing_gains(dataset, dataset.gains)
    frame_count = sum(len(dataset.get_gains(scene)) for scene in dataset.scenes)
    clips = find_clip_scenes(dataset.records, (scene.name for scene in dataset.scenes))
    log_summary(dataset.sensor, dataset.sensor_origin, frame_count, clip_count=len(clips), gains=dataset.gains)
