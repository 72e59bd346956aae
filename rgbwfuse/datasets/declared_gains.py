"""The gains that `frames.csv` declares, for commands that read single frames and not a dataset."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from rgbwfuse.datasets.gains import Gain
from rgbwfuse.datasets.manifest import MANIFEST_NAME, read_manifests
from rgbwfuse.datasets.naming import add_parent_directory, parse_name
from rgbwfuse.storage.files import File, PathLike, is_directory_or_zip
from rgbwfuse.storage.output_manifest import read_output_manifest


def read_declared_gains(path: PathLike, files: Sequence[File], must_exist: bool) -> dict[File, Gain]:
    """Return the gain by file from the manifests among `files`, or from the one beside `path` if that is a frame."""
    if not is_directory_or_zip(path):
        manifest = Path(path).with_name(MANIFEST_NAME)
        if manifest.is_file() and MANIFEST_NAME not in read_output_manifest(manifest.parent):
            files, must_exist = [*files, File.of(manifest)], False
    rows = read_manifests(files, must_exist)
    return {file: row.gain for row in rows if row.gain is not None for file in (row.path, row.white_path) if file}


def get_frame_gain(file: File, declared_gains: Mapping[File, Gain]) -> Gain:
    """Return the declared gain of `file`, else the one in its path, else None."""
    return declared_gains[file] if file in declared_gains else parse_name(add_parent_directory(file)).gain
