"""Resolve camera raws, passed by path or listed from a directory, into frame records and captures."""

from collections.abc import Sequence

from rgbwfuse.datasets.camera_capture import CameraCapture, read_capture
from rgbwfuse.datasets.gains import Gain
from rgbwfuse.datasets.manifest import MANIFEST_NAME, find_manifest_row, read_manifests
from rgbwfuse.datasets.naming import add_parent_directory, get_capture_directory, parse_name
from rgbwfuse.datasets.records import FrameRecord
from rgbwfuse.datasets.sensor_resolution import SensorLike, find_sensor_metadata
from rgbwfuse.datasets.summary import log_skipped_files
from rgbwfuse.errors import RgbwError
from rgbwfuse.storage.files import METADATA_SUFFIXES, File


def read_camera_file(file: File, sensor: SensorLike, gain: Gain = None) -> CameraCapture:
    """Read a camera raw that was passed by path, with the `sensor.toml` beside it, if there is one.

    Its gain is `gain`, else the one in a manifest beside it, else the one in its name.
    """
    if gain is None:
        row = find_manifest_row(file)
        gain = row.gain if row and row.gain is not None else parse_name(add_parent_directory(file)).gain
    return read_capture(file, sensor, None if file.member else find_sensor_metadata(file.label), gain)


def build_camera_records(files: Sequence[File], camera_raws: Sequence[File]) -> list[FrameRecord]:
    """Return a record for each row of the manifests among the listed `files`, or else for each of `camera_raws`.

    Every other file is logged as skipped.
    """
    records = []
    for index, row in enumerate(read_manifests(files)):
        if row.white_path:
            raise RgbwError(f"{row.path}: is a camera raw, so it cannot have a white_path in {MANIFEST_NAME}")
        name = parse_name(row.path)
        gain = name.gain if row.gain is None else row.gain
        records.append(FrameRecord(row.path, None, name.scene, gain, False, row.directory, row.clip, index))
    reason = f"not listed in {MANIFEST_NAME}" if records else "not a camera raw"
    if not records:
        for file in camera_raws:
            name = parse_name(file)
            records.append(FrameRecord(file, None, name.scene, name.gain, False, get_capture_directory(file)))
    used_files = {record.path for record in records}
    unused_files = (file for file in files if file not in used_files and file.suffix not in METADATA_SUFFIXES)
    log_skipped_files(unused_files, reason)
    return records
