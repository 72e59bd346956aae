"""List the camera raws of a directory or zip."""

from collections.abc import Sequence
from dataclasses import dataclass

from rgbwfuse.datasets.camera import build_camera_records
from rgbwfuse.datasets.camera_capture import CameraCapture, read_capture, select_camera_raws
from rgbwfuse.datasets.records import FrameRecord
from rgbwfuse.datasets.sensor_resolution import DatasetMetadata, SensorLike, find_sensor_metadata
from rgbwfuse.datasets.submission_writer import check_gain_is_unstated
from rgbwfuse.errors import ErrorCollector, RgbwError
from rgbwfuse.formats.camera_raw import RAW_SUFFIXES
from rgbwfuse.storage.files import File, PathLike, is_directory_or_zip, list_files


@dataclass(frozen=True)
class CameraListing:
    """The `records` of camera raws, with the sensor options, the sensor file and the default gain that apply."""

    records: list[FrameRecord]
    sensor: SensorLike
    metadata: DatasetMetadata | None
    default_gain: float | None

    def read_capture(self, record: FrameRecord) -> CameraCapture:
        gain = self.default_gain if record.gain is None else record.gain
        return read_capture(record.files[0], self.sensor, self.metadata, gain)


def find_camera_raws(
    paths: Sequence[PathLike], out: PathLike, sensor: SensorLike, gains: Sequence[float] | None, gain: float | None
) -> CameraListing | None:
    """Return the camera raws at `paths` with `gains`, without earlier results in `out`. None means other frames."""
    if len(paths) != 1:
        for path in paths:
            if not is_directory_or_zip(path) and File.of(path).suffix in RAW_SUFFIXES:
                raise RgbwError(f"{path}: is a camera raw; give the directory that holds the sequence")
        return None
    problems = ErrorCollector()
    files = list_files(paths[0], problems)
    files = [file for file in files if not (file.written_by == "fuse" and file.lies_in(out))] or files
    if not (camera_raws := select_camera_raws(files)):
        return None
    problems.raise_if_any()
    records = build_camera_records(files, camera_raws)
    check_gain_is_unstated(gain, [record.gain for record in records])
    missing_gains = sorted(set(gains or ()) - {record.gain for record in records})
    ErrorCollector(f"{paths[0]}: holds no camera raws at {missing:g} dB" for missing in missing_gains).raise_if_any()
    records = [record for record in records if not gains or record.gain in gains]
    return CameraListing(records, sensor, find_sensor_metadata(paths[0], files), gain)
