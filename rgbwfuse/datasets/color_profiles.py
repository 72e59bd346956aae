"""Find the color profiles to render frames with."""

from collections.abc import Container, Iterable, Sequence
from pathlib import Path

from rgbwfuse.arrays import RawImage
from rgbwfuse.datasets.naming import match_scenes, parse_name
from rgbwfuse.errors import ErrorCollector
from rgbwfuse.formats.camera_raw import RAW_SUFFIXES
from rgbwfuse.formats.imginfo import read_profile
from rgbwfuse.progress import format_count, log
from rgbwfuse.sensor.color import ColorProfile, estimate_gray_world
from rgbwfuse.sensor.sensor import Sensor
from rgbwfuse.storage.files import File, PathLike, list_files


def _match_profile_files(scenes: Iterable[str], files: Iterable[File], suffixes: Container[str]) -> dict[str, File]:
    """Map each of `scenes` to its file among the `files` that have one of `suffixes`."""
    file_by_scene = {parse_name(file).scene: file for file in files if file.suffix in suffixes}
    return {scene: file_by_scene[name] for scene, name in match_scenes(scenes, file_by_scene).items()}


def find_color_profiles(path: Path, scenes: Sequence[str]) -> dict[str, File]:
    """Return the nearest XML of each scene: beside `path`, or in an ImgInfo directory up to four levels above it."""
    path = path.absolute()
    profile_files: dict[str, File] = {}
    for directory in [path, *path.parents][:5]:
        if len(profile_files) == len(set(scenes)) or not directory.is_dir():
            continue
        candidates = list(directory.glob("imginfo*", case_sensitive=False))
        if directory in (path, path.parent):
            candidates += directory.glob("[!.]*.xml", case_sensitive=False)
        files = (file for candidate in candidates for file in list_files(candidate, ErrorCollector()))
        profile_files = _match_profile_files(scenes, files, [".xml"]) | profile_files
    return profile_files


class ColorProfileLookup:
    """The profiles of `scenes`, whose frames are `files`, listed from `path`.

    `info` is a dataset, one XML file or camera raw, or "none" for no correction. Without it the XML is searched for
    near the frames, and a scene that has none gets a gray-world balance.
    """

    def __init__(self, path: PathLike, files: Sequence[File], info: PathLike | None, scenes: Sequence[str]) -> None:
        if info == "none" or (info and Path(info).suffix.lower() in (".xml", *RAW_SUFFIXES)):
            self._profiles = dict.fromkeys(scenes, ColorProfile() if info == "none" else read_profile(info))
            return
        problems, self._profiles = ErrorCollector(), {}
        files = list_files(info, problems) if info else files
        use_camera_raws = info and not any(file.suffix == ".xml" for file in files)
        profile_files = _match_profile_files(scenes, files, RAW_SUFFIXES if use_camera_raws else [".xml"])
        if not info:
            profile_files |= find_color_profiles(Path(path), [scene for scene in scenes if scene not in profile_files])
        for scene, file in profile_files.items():
            with problems.collect():
                self._profiles[scene] = read_profile(file)
        missing = [scene for scene in dict.fromkeys(scenes) if scene not in profile_files]
        problems += [f"{info}: no XML for scene {scene}" for scene in missing if info]
        problems.raise_if_any()
        if missing:
            subject = f"{format_count(len(missing), 'scene')}, such as {missing[0]}"
            log.info("No color profile for %s: using gray-world white balance and no CCM. See `info`.", subject)

    def get_profile(self, scene: str, bayer: RawImage, sensor: Sensor) -> ColorProfile:
        return self._profiles.get(scene) or estimate_gray_world(bayer, sensor.pattern, sensor.levels)
