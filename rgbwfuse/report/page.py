"""Encode report.html, a single offline file that embeds its styles, scripts, scores and crops."""

import base64
import json
from collections.abc import Mapping, Sequence
from importlib.resources import files
from string import Template
from typing import Any

from rgbwfuse.formats.image import encode_image
from rgbwfuse.formats.tables import Rows
from rgbwfuse.metrics.scores import select_ranking_metric
from rgbwfuse.report.columns import describe_columns
from rgbwfuse.report.crops import FrameCrops, ImageCrops, SceneCrops
from rgbwfuse.report.regions import MAX_REGION_SIZE, Region
from rgbwfuse.scoring.columns import get_interval_columns

# In dependency order. They are concatenated into one module.
_SCRIPT_NAMES = (
    *("dom", "data", "view", "links", "table", "scores"),
    *("images", "pane", "viewer", "overview", "histograms", "main"),
)


def _read_asset(name: str) -> str:
    return files("rgbwfuse.report").joinpath("assets", name).read_text("utf-8")


def _encode_data_uri(content: bytes, image_format: str = "png") -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def _encode_data_block(class_name: str, data: Mapping[str, Any]) -> str:
    # With "<" escaped, no team or scene name can close the element.
    content = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return f'<script type="application/json" class="{class_name}">{content}</script>\n'


def _serialize_image(image: ImageCrops) -> dict[str, Any]:
    crops = [_encode_data_uri(encode_image(crop)) for crop in image.crops]
    return {"crops": crops, "fullFrameUrl": image.full_frame_url}


def _serialize_frame(frame: FrameCrops) -> dict[str, Any]:
    return {
        "gain": frame.gain,
        "boxes": frame.boxes,
        "truth": _serialize_image(frame.ground_truth),
        "input": frame.noisy_input and _serialize_image(frame.noisy_input),
        "predictions": [
            {"team": team, **_serialize_image(image), "histogram": frame.histograms[team].tolist()}
            for team, image in frame.predictions.items()
        ],
    }


def encode_page_start(full_frames: bool) -> str:
    """Return the markup and styles. The page may load external images only if `full_frames` is set."""
    image_sources = "data: 'self' file:" if full_frames else "data:"
    return Template(_read_asset("report.html")).substitute(images=image_sources, style=_read_asset("report.css"))


def encode_scene(scene: SceneCrops) -> str:
    """Return the data block of `scene`, which the page parses only while it shows that scene."""
    data = {
        "name": scene.name,
        "size": [scene.width, scene.height],
        "overview": _encode_data_uri(encode_image(scene.overview, ".jpg"), "jpeg"),
        "histogram": scene.histogram.tolist(),
        "frames": list(map(_serialize_frame, scene.frames)),
    }
    return _encode_data_block("scene", data)


def encode_page_end(
    leaderboard: Rows,
    frame_scores: Mapping[str, Rows],
    scene_names: Sequence[str],
    initial_region: Region,
    cost_plot_png: bytes | None,
    full_frames: bool,
) -> str:
    """Return the data block of the scores, and the scripts. `scene_names` has the order of the scenes' blocks."""
    ranking_metric = select_ranking_metric(leaderboard[0])
    frame_rows = [{"team": team, **row} for team, rows in frame_scores.items() for row in rows]
    summary = {
        "rankingMetric": ranking_metric,
        "intervalColumns": get_interval_columns(ranking_metric),
        "teams": list(frame_scores),
        "scenes": scene_names,
        "leaderboard": {"columns": describe_columns(leaderboard), "rows": leaderboard},
        "frames": {"columns": describe_columns(frame_rows), "rows": frame_rows},
        "initialRegion": initial_region._asdict(),
        "costPlot": cost_plot_png and _encode_data_uri(cost_plot_png),
        "fullFrames": full_frames,
        "maxRegionSize": MAX_REGION_SIZE,
    }
    script = "\n".join(_read_asset(f"{name}.js") for name in _SCRIPT_NAMES)
    return f'{_encode_data_block("summary", summary)}<script type="module">\n{script}</script>\n'
