"""Write the report: the page, the crop figure and the cost plot."""

import heapq
from collections.abc import Mapping, Sequence

from rgbwfuse.formats.tables import Rows
from rgbwfuse.report.collector import FULL_FRAME_DIRECTORY, ReportPlan
from rgbwfuse.report.crops import CropRow, SceneCrops
from rgbwfuse.report.page import encode_page_end, encode_page_start, encode_scene
from rgbwfuse.report.regions import Box, Region, format_frame_name
from rgbwfuse.storage.atomic_write import write_file

COST_PLOT_NAMES = ("cost.png", "cost.pdf")
_PAGE_NAME = "report.html"
_DEFAULT_ROW_COUNT = 4  # rows of the crop figure if the user selects no region


def get_report_names(full_frames: bool) -> tuple[str, ...]:
    """Return the paths to check in the output directory before scoring. One path represents all full frames."""
    names = (_PAGE_NAME, "crops.png", "crops.pdf")
    return (*names, f"{FULL_FRAME_DIRECTORY}/frame.png") if full_frames else names


def _update_crop_rows(rows: list[CropRow], scene: SceneCrops, regions: Sequence[Region]) -> list[CropRow]:
    """Return the crop figure's `rows` after `scene`: the user's `regions`, or else the scenes of largest variance."""
    if regions:
        return rows + [scene.get_crop_row(region) for region in regions if region.scene == scene.name]
    frame = max(scene.frames, key=lambda frame: frame.variance)
    row = scene.get_crop_row(Region(scene.name, frame.gain, frame.automatic_boxes[0]))
    return heapq.nlargest(_DEFAULT_ROW_COUNT, [*rows, row], key=lambda row: row.variance)


def _encode_figures(rows: Sequence[CropRow], leaderboard: Rows, frame_scores: Mapping[str, Rows]) -> dict[str, bytes]:
    """Return the crop figure and the cost plot as PNG and PDF, by file name."""
    # These modules import matplotlib, which scoring without a report does not need.
    from rgbwfuse.report.cost_plot import draw_cost_plot
    from rgbwfuse.report.crop_figure import draw_crop_figure
    from rgbwfuse.report.fonts import NO_BREAK_SPACE, FontFallback, encode_figure

    prefixes = {row["team"]: f"{row['rank']}.{NO_BREAK_SPACE}" for row in leaderboard if row.get("rank")}
    labels = {team: prefixes.get(team, "") + team for team in frame_scores}
    fonts = FontFallback([*frame_scores, *(row.region.scene for row in rows)])
    contents = encode_figure(draw_crop_figure(rows, labels, frame_scores, fonts), "crops")
    if cost_plot := draw_cost_plot(leaderboard, labels, fonts):
        contents |= encode_figure(cost_plot, "cost")
    return contents


def write_report(plan: ReportPlan, leaderboard: Rows, frame_scores: Mapping[str, Rows]) -> dict[str, list[Box]]:
    """Write the report to the staging directory of `plan`, and return the `previous_boxes` of a later plan.

    `leaderboard` has the ranked teams, or the mean scores of one submission. `frame_scores` is by team, best first.
    Each spooled scene is read once.
    """
    rows: list[CropRow] = []
    scene_names = []
    automatic_boxes = {}
    with (plan.staging_directory / _PAGE_NAME).open("w", encoding="utf-8") as page:
        page.write(encode_page_start(plan.full_frames))
        for scene in plan.pop_scenes():
            page.write(encode_scene(scene))
            rows = _update_crop_rows(rows, scene, plan.regions)
            scene_names.append(scene.name)
            for frame in scene.frames:
                automatic_boxes[format_frame_name(scene.name, frame.gain)] = frame.automatic_boxes
        rows_by_region = {row.region: row for row in rows}
        rows = [rows_by_region[region] for region in plan.regions] or rows
        figures = _encode_figures(rows, leaderboard, frame_scores)
        cost_plot = figures.get(COST_PLOT_NAMES[0])
        page.write(encode_page_end(leaderboard, frame_scores, scene_names, rows[0].region, cost_plot, plan.full_frames))
    for name, content in figures.items():
        write_file(plan.staging_directory / name, content)
    return automatic_boxes
