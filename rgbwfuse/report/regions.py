"""Parse and validate the regions that the user selects for the crop figure."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rgbwfuse.datasets.gains import GAIN_NUMBER_PATTERN, Gain, format_gain, parse_gain, sort_gains
from rgbwfuse.datasets.naming import match_scenes
from rgbwfuse.errors import ErrorCollector, RgbwError, prefix_errors
from rgbwfuse.scoring.evaluation import SceneShapes

MAX_REGION_SIZE = 1024  # pixels; the page embeds each region of every team, and the figure puts them side by side
_REGION_PATTERN = re.compile(r"(.+):" + ",".join([r"\s*([0-9]{1,9})\s*"] * 4), re.DOTALL)
_FRAME_NAME_PATTERN = re.compile(rf"(.+)_({GAIN_NUMBER_PATTERN})db", re.IGNORECASE | re.DOTALL)

type SceneGains = Mapping[str, Sequence[Gain]]


class Box(NamedTuple):
    """A rectangle in pixels, from the top left corner of the frame."""

    x: int
    y: int
    width: int
    height: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.y, self.y + self.height), slice(self.x, self.x + self.width)


class Region(NamedTuple):
    """A box in the frame of `scene` at `gain`."""

    scene: str
    gain: Gain
    box: Box


def format_frame_name(scene: str, gain: Gain) -> str:
    """Return the name of a frame as a region states it, such as `rgbw_007_24db`."""
    return scene if gain is None else f"{scene}_{gain}db"


def _find_frame(name: str, scene_gains: SceneGains) -> tuple[str, Gain]:
    """Return the scene and the gain of a frame `name`. A scene name alone means the scene's highest gain."""
    scenes = list(scene_gains)
    requested_gain = None
    if name not in scenes and (match := _FRAME_NAME_PATTERN.fullmatch(name)):
        name = match[1]
        requested_gain = parse_gain(match[2])
    scene = name if name in scenes else match_scenes([name], scenes, require_tag=False).get(name)
    if scene is None:
        raise RgbwError(f"the dataset has no scene {name}; its first scene is {scenes[0]}")
    gains = [gain for gain in sort_gains(scene_gains[scene]) if requested_gain in (None, gain)]
    if not gains:
        raise RgbwError(f"{scene} has no frame{format_gain(requested_gain)} that is scored")
    return scene, gains[-1]


def _parse_region(text: str, shapes: SceneShapes, scene_gains: SceneGains) -> Region:
    match = _REGION_PATTERN.fullmatch(unicodedata.normalize("NFC", text)) if isinstance(text, str) else None
    if not match:
        raise RgbwError(f"expected SCENE:X,Y,W,H in pixels, such as {next(iter(shapes))}:0,0,64,64")
    scene, gain = _find_frame(match[1], scene_gains)
    box = Box(*map(int, match.groups()[1:]))
    height, width = shapes[scene]
    if not (0 < box.width <= MAX_REGION_SIZE and 0 < box.height <= MAX_REGION_SIZE):
        raise RgbwError(f"width and height must be from 1 to {MAX_REGION_SIZE}; `full_frames` shows whole frames")
    if box.x + box.width > width or box.y + box.height > height:
        raise RgbwError(f"extends outside {scene}, which is {width}x{height}")
    return Region(scene, gain, box)


def parse_regions(texts: Sequence[str], shapes: SceneShapes, scene_gains: SceneGains) -> list[Region]:
    """Parse each "SCENE:X,Y,W,H" and validate it against the scenes' (H, W) `shapes`. Raise all errors at once.

    SCENE alone means the scene's highest gain. A frame name, such as `rgbw_007_24db`, selects another.
    """
    errors = ErrorCollector()
    regions = []
    for text in to_region_list(texts):
        with errors.collect(), prefix_errors(f"`region` {text}"):
            regions.append(_parse_region(text, shapes, scene_gains))
    errors.raise_if_any()
    return regions


def to_region_list(regions: Sequence[str]) -> list[str]:
    """Return `regions` as a list. A single string is one region."""
    return [regions] if isinstance(regions, str) else list(regions)
