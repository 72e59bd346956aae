"""Group repeated captures into series."""

from collections import defaultdict
from collections.abc import Sequence

from rgbwfuse.calibration.series import CaptureSeries
from rgbwfuse.datasets.camera_capture import select_camera_raws
from rgbwfuse.datasets.declared_gains import get_frame_gain, read_declared_gains
from rgbwfuse.datasets.gains import Gain
from rgbwfuse.datasets.naming import add_parent_directory, parse_name
from rgbwfuse.datasets.summary import log_skipped_files
from rgbwfuse.errors import ErrorCollector, RgbwError
from rgbwfuse.formats.camera_raw import read_raw_image
from rgbwfuse.formats.raw import UNKNOWN_SUFFIX_REASON, find_unrecognized_dumps, select_frame_files
from rgbwfuse.sensor.sensor import Plane, Sensor
from rgbwfuse.storage.files import File, PathLike

_MAX_OTHER_ISO_RATIO = 0.25  # files at other ISO speeds for each file at the most frequent one


def find_series(
    path: PathLike,
    files: Sequence[File],
    sensor: Sensor,
    default_gain: float | None,
    requested_gains: Sequence[float] | None,
) -> list[CaptureSeries]:
    """Return the frames among `files`, which were listed from `path`, grouped by gain, plane and directory."""
    groups: dict[tuple[float, Plane | None, tuple[str, ...]], list[File]] = defaultdict(list)
    declared_gains = read_declared_gains(path, files, must_exist=True)
    raws_by_gain: dict[Gain, list[File]] = defaultdict(list)
    for file in select_camera_raws(files):
        raws_by_gain[declared_gains.get(file)].append(file)
    frames = [file for raws in raws_by_gain.values() for file in _select_by_iso(raws)] or select_frame_files(files)
    log_skipped_files(find_unrecognized_dumps(files, frames, sensor.dump), UNKNOWN_SUFFIX_REASON)
    if not frames:
        raise RgbwError(f"{path}: holds no .bin frames, dumps, camera raws, or single-channel images")
    gains = {file: get_frame_gain(file, declared_gains) for file in frames}
    if default_gain is not None and None not in gains.values():
        raise RgbwError("`gain` is for captures whose names state none and that have none in frames.csv; give `gains`")
    for file, gain in gains.items():
        if gain is None and default_gain is None and declared_gains:
            raise RgbwError(f"{file}: has no gain in frames.csv, unlike other captures; list it there, or give `gain`")
        plane = parse_name(add_parent_directory(file)).plane
        groups[(default_gain or 0) if gain is None else gain, plane, file.parts[:-1]].append(file)
    missing_gains = set(requested_gains or ()) - {gain for gain, _, _ in groups}
    ErrorCollector(f"{path}: holds no captures at {gain} dB" for gain in sorted(missing_gains)).raise_if_any()
    return [
        CaptureSeries(series_files, gain, plane, sensor)
        for (gain, plane, _), series_files in groups.items()
        if not requested_gains or gain in requested_gains
    ]


def _select_by_iso(camera_raws: Sequence[File]) -> list[File]:
    """Return the `camera_raws` that have the modal ISO speed of the gain in their path, and log the others.

    A burst may end in a frame with another exposure. Raises if a gain has no dominant ISO speed.
    """
    files_by_gain: dict[float | None, dict[int | None, list[File]]] = defaultdict(lambda: defaultdict(list))
    for file in camera_raws:
        files_by_gain[parse_name(file).gain][read_raw_image(file).iso].append(file)
    selected = []
    for files_by_iso in files_by_gain.values():
        modal_iso = max(files_by_iso, key=lambda iso: len(files_by_iso[iso]))
        modal_files = files_by_iso.pop(modal_iso)
        other_files = [file for files in files_by_iso.values() for file in files]
        if len(other_files) > _MAX_OTHER_ISO_RATIO * len(modal_files):
            raise RgbwError(
                f"{other_files[0]}: has ISO {next(iter(files_by_iso))}, but {modal_files[0]} has ISO {modal_iso}; "
                "put each ISO speed in a directory that is named by its gain, such as 0db and 12db"
            )
        log_skipped_files(other_files, f"not at ISO {modal_iso}")
        selected += modal_files
    return selected
