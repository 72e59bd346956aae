"""Convert listed files into frame records and ground truth: from a manifest where there is one, else from the names."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from rgbwfuse.datasets.manifest import MANIFEST_NAME, ManifestRow, read_manifests
from rgbwfuse.datasets.naming import (
    PLATFORM_GROUND_TRUTH_DIRECTORY,
    ParsedFilename,
    Plane,
    assign_plane,
    find_plane_word,
    get_capture_directory,
    match_scenes,
    parse_name,
    remove_plane,
)
from rgbwfuse.datasets.numbering import format_frame_name
from rgbwfuse.datasets.records import FrameRecord
from rgbwfuse.datasets.summary import log_skipped_files
from rgbwfuse.errors import ErrorCollector
from rgbwfuse.formats.raw import DUMP_SUFFIXES, select_frame_files
from rgbwfuse.formats.sensor_toml import SENSOR_FILE
from rgbwfuse.storage.files import METADATA_SUFFIXES, File

_DEFAULT_SCENE = "frame"  # for a path that states only a gain or a plane
type _Names = dict[File, ParsedFilename]


@dataclass(frozen=True)
class Listing:
    """The input frames of a directory, and the scene name of each ground truth frame and color profile in it."""

    records: list[FrameRecord]
    ground_truth: dict[File, str]
    color_profiles: dict[File, str]


def exclude_outputs(files: Sequence[File]) -> list[File]:
    """Return `files` without a platform's submission and the outputs of rgbwfuse, except a calibrated sensor."""
    if any(file.parts[0] == "ref" for file in files):
        files = [file for file in files if file.parts[0] != "res"]
    source_files = [
        file
        for file in files
        if file.written_by in (None, "synth")
        or (file.written_by, file.parts[-1]) == ("calibrate", SENSOR_FILE)
        or parse_name(file).role == "truth"
    ]
    if not select_frame_files(source_files):
        return list(files)
    excluded_files = set(files).difference(source_files)
    fused_frames = (file for file in files if file in excluded_files and file.suffix in DUMP_SUFFIXES)
    log_skipped_files(fused_frames, "output of an earlier command")
    return source_files


def _find_white_files(names: _Names) -> dict[File, File]:
    """Map each Bayer file to the white file whose path differs from its own only in the plane."""

    def get_key(file: File) -> tuple[str, ...]:
        return tuple(filter(None, (remove_plane(part).casefold() for part in (*file.parts[:-1], file.stem))))

    white_by_key = {get_key(file): file for file, name in names.items() if name.plane == "white"}
    bayer_keys = {file: get_key(file) for file, name in names.items() if name.plane == "bayer"}
    return {file: white_by_key[key] for file, key in bayer_keys.items() if key in white_by_key}


def _has_platform_layout(files: Sequence[File], names: _Names, inputs_only: bool) -> bool:
    """Return whether a directory named "img" holds ground truth, as on the hosting platforms, rather than inputs."""
    inputs = [file for file, name in names.items() if name.role == "input"]
    if any(PLATFORM_GROUND_TRUTH_DIRECTORY in map(str.casefold, file.parts[-3:-1]) for file in inputs):
        return False
    return not inputs_only or bool(inputs) or any("imginfo" in map(str.casefold, file.parts) for file in files)


def _parse_names(files: Sequence[File], inputs_only: bool, planes: Mapping[File, Plane]) -> _Names:
    """Return the parsed name of every frame in `files`. Each convention applies only where the listing follows it."""
    frames = select_frame_files(files)
    names = {file: parse_name(file) for file in frames}
    if not _has_platform_layout(files, names, inputs_only):
        names = {file: parse_name(file, img_is_ground_truth=False) for file in frames}
    if planes:
        return {file: assign_plane(name, planes[file]) for file, name in names.items()}
    if not (inputs_only or any(name.role == "truth" for name in names.values())):
        return names
    names_with_words = {
        file: name if name.role == "truth" else assign_plane(name, find_plane_word(file))
        for file, name in names.items()
    }
    unmarked_names = {file: name for file, name in names_with_words.items() if not names[file].plane}
    return names_with_words if _find_white_files(unmarked_names) else names


def _select_inputs(names: _Names, inputs_only: bool) -> set[File]:
    """Return the input files. The other frames are ground truth.

    A frame without a role is an input only if no ground truth is needed, the inputs are mosaics, and no input has
    the same scene.
    """
    inputs = {file for file, name in names.items() if name.role == "input"}
    if not inputs_only or any(names[file].plane for file in inputs):
        return inputs
    unmarked = {file: name.scene for file, name in names.items() if name.role is None}
    matched_scenes = set(match_scenes((names[file].scene for file in inputs), unmarked.values()).values())
    return inputs | {file for file, scene in unmarked.items() if scene not in matched_scenes}


def _make_scene_names_unique(scenes: Mapping[File, str], variants: Mapping[File, object]) -> dict[File, str]:
    """Return `scenes` prefixed with as many directory names as make them unique, such as "take1_frame7".

    Files with different `variants` (gain and plane) may share a scene.
    """
    directories = {file: get_capture_directory(file) for file in scenes}

    def count_distinct(depth: int) -> int:
        return len({(directories[file][:depth], scenes[file].casefold(), variants.get(file)) for file in scenes})

    max_depth = max(map(len, directories.values()), default=0)
    distinct_count = count_distinct(max_depth)
    depth = next(depth for depth in range(max_depth + 1) if count_distinct(depth) == distinct_count)
    common_depth = sum(len({parts[:end] for parts in directories.values()}) == 1 for end in range(1, depth + 1))
    return {
        file: "_".join(filter(None, (*directories[file][common_depth:depth], scene))) or _DEFAULT_SCENE
        for file, scene in scenes.items()
    }


def _build_records_from_names(names: _Names, problems: ErrorCollector) -> list[FrameRecord]:
    gains, gain_problems = {}, ErrorCollector()
    for file, name in names.items():
        with gain_problems.collect():
            gains[file] = name.gain
    gain_problems.raise_if_any()
    variants = {file: (gains[file], name.plane == "white") for file, name in names.items()}
    scenes = _make_scene_names_unique({file: name.scene for file, name in names.items()}, variants)
    records: dict[object, FrameRecord] = {}
    for file, name in names.items():
        key = (scenes[file].casefold(), gains[file])
        record = records.get(key) or FrameRecord(None, None, scenes[file], gains[file], is_pair=False)
        if duplicate := record.white_path if name.plane == "white" else record.path:
            problems.append(f"{file}: is a duplicate of {duplicate}")
        elif name.plane == "white":
            records[key] = replace(record, white_path=file, is_pair=True)
        else:
            is_pair = record.is_pair or name.plane is not None
            records[key] = replace(record, path=file, is_pair=is_pair, directory=get_capture_directory(file))
    return list(records.values())


def _build_records_from_rows(rows: Sequence[ManifestRow], names: _Names) -> list[FrameRecord]:
    """Return a record for each row. The file name supplies a gain or a white frame that the row omits."""
    white_files = _find_white_files(names)
    implied_white_files = {white_files.get(row.path) for row in rows if row.white_path is None}
    rows = [row for row in rows if row.white_path or row.path not in implied_white_files]
    row_names = {row.path: names.get(row.path) or parse_name(row.path) for row in rows}
    gains = {row.path: row_names[row.path].gain if row.gain is None else row.gain for row in rows}
    scenes = _make_scene_names_unique({file: name.scene for file, name in row_names.items()}, gains)
    frame_counts = Counter((scene.casefold(), gains[file]) for file, scene in scenes.items())
    records = []
    for index, row in enumerate(rows):
        scene, gain, plane = scenes[row.path], gains[row.path], row_names[row.path].plane
        if frame_counts[scene.casefold(), gain] > 1:
            scene = format_frame_name(scene, index + 1)
        white_path = row.white_path or white_files.get(row.path)
        is_pair = bool(white_path or plane)
        record = FrameRecord(row.path, white_path, scene, gain, is_pair, row.directory, row.clip, index)
        is_unpaired_white = plane == "white" and white_path is None
        records.append(replace(record, path=None, white_path=row.path) if is_unpaired_white else record)
    return records


def _read_input_rows(files: Sequence[File], names: _Names, inputs_only: bool) -> list[ManifestRow]:
    """Return the manifest rows, or none if they list clean frames: every frame, without white frames or gains."""
    is_ground_truth_only = not inputs_only and all(name.role == "truth" for name in names.values())
    rows = read_manifests(files, must_exist=not is_ground_truth_only)
    if inputs_only:
        return rows
    has_inputs = any(row.white_path or row.gain is not None or parse_name(row.path).role == "input" for row in rows)
    return rows if has_inputs or names.keys() - {row.path for row in rows} else []


def classify_files(
    files: Sequence[File], problems: ErrorCollector, inputs_only: bool, planes: Mapping[File, Plane] | None
) -> Listing:
    """Return the frame records, ground truth and color profiles among `files`, and log each file that is skipped.

    `problems` receives the duplicates. With `inputs_only`, frames without a role may be inputs. `planes` has the plane
    of every file, if the caller has separate Bayer and white directories.
    """
    names = _parse_names(files, inputs_only, planes or {})
    rows = _read_input_rows(files, names, inputs_only)
    records = _build_records_from_rows(rows, names)
    declared_files = {file for record in records for file in record.files}
    names = {file: name for file, name in names.items() if file not in declared_files}
    other_files = [file for file in files if file not in names and file not in declared_files]
    log_skipped_files((file for file in other_files if file.suffix not in METADATA_SUFFIXES), "not a raw frame format")

    inputs = _select_inputs(names, inputs_only)
    manifest_directories = {row.directory for row in rows}
    unlisted = {
        file for file in inputs if any(file.parts[:depth] in manifest_directories for depth in range(len(file.parts)))
    }
    log_skipped_files((file for file in names if file in unlisted), f"not listed in {MANIFEST_NAME}")
    input_names = {file: name for file, name in names.items() if file in inputs and file not in unlisted}
    records += _build_records_from_names(input_names, problems)

    ground_truth = {file: name.scene or _DEFAULT_SCENE for file, name in names.items() if file not in inputs}
    if inputs_only:
        log_skipped_files((file for file in ground_truth if names[file].role is None), "read as ground truth")
    color_profiles = {file: parse_name(file).scene for file in files if file.suffix == ".xml"}
    if len({record.directory[:1] for record in records}) > 1:  # each capture directory may have its own
        ground_truth = _make_scene_names_unique(ground_truth, {})
        color_profiles = _make_scene_names_unique(color_profiles, {})
    return Listing(records, ground_truth, color_profiles)
