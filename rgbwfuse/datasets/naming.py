"""The file naming convention: the scene, gain, plane and role that a path states."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from rgbwfuse.datasets.gains import Gain, find_gain, remove_gain
from rgbwfuse.errors import RgbwError
from rgbwfuse.storage.files import File

type Plane = Literal["bayer", "white"]
type Role = Literal["input", "truth"]
_PLANE_MARK = re.compile(r"[ _-]?dbin_?([bc])(?![a-z])", re.IGNORECASE)
_PLANE_WORD = re.compile(r"(?:^|[ _.-]|(?<=[0-9]))(bayer|white)(?![a-z])", re.IGNORECASE)
_PLANE_BY_WORD: dict[str, Plane] = {"bayer": "bayer", "dbinb": "bayer", "white": "white", "dbinc": "white"}
_GROUND_TRUTH_DIRECTORY = re.compile(r"(?<![a-z])(gt|truth)(?![a-z])", re.IGNORECASE)
PLATFORM_GROUND_TRUTH_DIRECTORY = "img"
_INPUT_DIRECTORY = re.compile(r"(?<![a-z])inputs?(?![a-z])", re.IGNORECASE)
# These words describe the file format, so they do not identify a scene.
_FORMAT_WORDS = {"half", "full", "res", "halfres", "fullres", "bayer", "gt", "truth", "img", "info", "imginfo"}
_SYNTHETIC_TAG = re.compile(r"[cfhjkmnpqrstvwxz]{6}")  # the random tag in the scene names that `synth` generates
_SEPARATORS = " _.-"


@dataclass(frozen=True)
class ParsedFilename:
    """The facts that a path states. `role` is None if it marks the frame as neither input nor ground truth."""

    scene: str
    plane: Plane | None
    role: Role | None
    _gain: Gain
    _gain_error: str | None

    @property
    def gain(self) -> Gain:
        """The gain in dB. An invalid gain raises only on access, because a manifest or an argument may override it."""
        if self._gain_error:
            raise RgbwError(self._gain_error)
        return self._gain


def parse_name(file: File, img_is_ground_truth: bool = True) -> ParsedFilename:
    """Return the facts in `file.parts`. The gain comes from the stem, else from the nearest directory that has one.

    `img_is_ground_truth` gives a directory named "img" the meaning that it has on the hosting platforms.
    """
    mark = _PLANE_MARK.search(file.stem)
    plane = _PLANE_BY_WORD[f"dbin{mark[1].lower()}"] if mark else None
    stem = _PLANE_MARK.sub("", file.stem)
    gain, gain_error = None, None
    try:
        gains = map(find_gain, (stem, *file.parts[-2::-1]))
        gain = next((candidate for candidate in gains if candidate is not None), None)
    except RgbwError as error:
        gain_error = f"{file}: {error}; rename it, or state gain_db in a frames.csv"
    directories = [directory.casefold() for directory in file.parts[-3:-1]]
    is_in_img_directory = img_is_ground_truth and PLATFORM_GROUND_TRUTH_DIRECTORY in directories
    is_in_ground_truth_directory = is_in_img_directory or any(map(_GROUND_TRUTH_DIRECTORY.search, directories))
    role: Role | None = None
    if is_in_ground_truth_directory and plane != "white" and not gain and not gain_error:
        role = "truth"
    elif plane or gain is not None or gain_error or any(map(_INPUT_DIRECTORY.search, directories)):
        role = "input"
    return ParsedFilename(unicodedata.normalize("NFC", remove_gain(stem)), plane, role, gain, gain_error)


def find_plane_word(file: File) -> Plane | None:
    """Return the plane that the parent directory's name states, else the word "bayer" or "white" in the stem."""
    words = [*file.parts[-2:-1], *reversed(_PLANE_WORD.findall(file.stem))]
    return next((_PLANE_BY_WORD[word.lower()] for word in words if word.lower() in _PLANE_BY_WORD), None)


def assign_plane(name: ParsedFilename, plane: Plane | None) -> ParsedFilename:
    """Return `name` as an input of `plane`. A name with a DbinB or DbinC mark is returned unchanged."""
    if plane is None or name.plane:
        return name
    return replace(name, scene=remove_plane(name.scene), plane=plane, role="input")


def remove_plane(text: str) -> str:
    """Return `text` without DbinB, DbinC and the words "bayer" and "white"."""
    return _PLANE_WORD.sub("", _PLANE_MARK.sub("", text)).strip(_SEPARATORS)


def get_capture_directory(file: File) -> tuple[str, ...]:
    """Return the directory parts of `file` without gains and planes, which do not distinguish captures."""
    parts = (remove_plane(remove_gain(part)) for part in file.parts[:-1])
    return tuple(filter(None, parts))


def add_parent_directory(file: File) -> File:
    """Return `file` with its parent directory in `parts`, because that directory may state the gain."""
    if len(file.parts) > 1 or file.member:
        return file
    return File(file.label, Path(file.label).absolute().parts[-2:], file.size)


def format_result_name(scene: str, gain: Gain) -> str:
    return f"{scene}.bin" if gain is None else f"{scene}_{gain:g}db.bin"


def _extract_numbers(name: str) -> tuple[str, ...]:
    return tuple(digits.lstrip("0") for digits in re.findall("[0-9]+", name))


def _extract_words(name: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+", name.casefold())) - _FORMAT_WORDS


def _has_compatible_words(name: str, scene: str, require_tag: bool) -> bool:
    name_words, scene_words = _extract_words(name), _extract_words(scene)
    if require_tag and any(map(_SYNTHETIC_TAG.fullmatch, name_words ^ scene_words)):
        return False
    return name_words <= scene_words or name_words >= scene_words


def match_scenes(names: Iterable[str], scenes: Iterable[str], require_tag: bool = True) -> dict[str, str]:
    """Map each of `names` to the scene with the same name, ignoring case.

    Otherwise a name maps to the only scene that has the same numbers and a subset or superset of its words:
    `RGBW_7_half` and `007` match `rgbw_007_halfres`, and `valid_007` does not match `train_007`. With `require_tag`,
    the tag of a synthetic scene must be in both names, since every synthetic dataset numbers its scenes from 1.
    """
    scene_by_casefold = {scene.casefold(): scene for scene in scenes}
    scenes_by_numbers = defaultdict(list)
    for scene in scene_by_casefold.values():
        scenes_by_numbers[_extract_numbers(scene)].append(scene)
    matches = {}
    for name in set(names):
        if name.casefold() in scene_by_casefold:
            matches[name] = scene_by_casefold[name.casefold()]
        elif numbers := _extract_numbers(name):
            same_numbers = scenes_by_numbers[numbers]
            candidates = [scene for scene in same_numbers if _has_compatible_words(name, scene, require_tag)]
            if len(candidates) == 1:
                matches[name] = candidates[0]
    return matches
