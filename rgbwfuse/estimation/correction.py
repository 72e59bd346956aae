"""Correct the levels of a frame and its sensor artifacts: defective pixels and row noise."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from rgbwfuse.arrays import Array, ArrayOrTensor, ceil_div, copy_as_float32, copy_to_device_of, get_namespace
from rgbwfuse.errors import RgbwError
from rgbwfuse.estimation.neighbors import (
    find_same_color_neighbors,
    get_plane_colors,
    get_signal_planes,
    has_white_signal,
)
from rgbwfuse.estimation.plateaus import detect_white_level
from rgbwfuse.estimation.row_noise import estimate_row_offsets
from rgbwfuse.sensor.cfa import WHITE
from rgbwfuse.sensor.frame import Frame, RgbwFrame
from rgbwfuse.sensor.sensor import Sensor

_MEDIAN_NEIGHBOR_COUNT = 4
_BAND_PIXELS = 2**22  # bounds the temporary memory


def replace_white_level(frame: Frame, white_level: int) -> Frame:
    """Return `frame` with the sensor's white level set to `white_level`. Noise and grain keep their size in DN."""
    if white_level == frame.levels.white:
        return frame
    planes = frame.planes
    if isinstance(frame, RgbwFrame) and not has_white_signal(frame):  # its constant may be above `white_level`
        planes = frame.bayer, frame.white.clip(None, white_level)
    sensor = replace(frame.sensor, white=white_level, grain=replace(frame.sensor.grain, levels=None))
    return frame.replace_planes(planes, sensor)


def detect_frame_white_level(frame: Frame) -> int:
    """Return the level at which `frame` saturates, which may be below the white level that its sensor states."""
    return detect_white_level(get_signal_planes(frame), frame.levels.black, frame.levels.white)


def correct_levels(frame: Frame) -> Frame:
    """Return `frame` with one black level and with the white level at which it saturates.

    A method takes a plateau below the white level for a noise-free surface, and uses a clipped white frame as a guide.
    """
    frame = frame.correct_black_level()
    return replace_white_level(frame, detect_frame_white_level(frame))


def correct_artifacts(frame: Frame, detected: Sequence[Array] = ()) -> list[ArrayOrTensor]:
    """Return the planes in DN without the artifacts that `frame.sensor` and `frame.noise` declare, as floats if any.

    `detected` holds, for each plane, the rows and columns of defective pixels that the sensor does not list.
    """
    planes: list[ArrayOrTensor] = list(frame.planes)
    has_row_noise = frame.noise is not None and frame.noise.row
    if not (frame.sensor.stuck or has_row_noise or any(map(len, detected))):
        return planes
    planes = list(map(copy_as_float32, planes))
    defects = _locate_listed_defects(frame.sensor, planes[0].shape)
    for index, (plane, colors) in enumerate(zip(planes, get_plane_colors(frame), strict=True)):
        _replace_defects(plane, colors, np.concatenate([defects[index], *detected[index : index + 1]]))
    if has_row_noise:
        for plane, offsets in zip(planes, estimate_row_offsets(planes, frame), strict=True):
            _subtract_row_offsets(plane, copy_to_device_of(plane, offsets[:, None]), frame.levels.white)
    return planes


def _subtract_row_offsets(plane: ArrayOrTensor, offsets: ArrayOrTensor, white: int) -> None:
    """Subtract the (H, 1) `offsets` in place from the pixels of `plane` that are not saturated."""
    row_count = ceil_div(_BAND_PIXELS, plane.shape[1])
    for top in range(0, len(plane), row_count):
        band = plane[top : top + row_count]
        band -= offsets[top : top + row_count] * (band < white)


def _locate_listed_defects(sensor: Sensor, shape: tuple[int, ...]) -> list[Array]:
    """Return the (N, 2) rows and columns of the defective pixels that `sensor` lists, for each plane of `shape`."""
    listed = {plane: np.array(pixels)[:, ::-1] for plane, pixels in sensor.stuck}
    mosaic, bayer, white = (listed.get(plane, np.zeros((0, 2), int)) for plane in ("mosaic", "bayer", "white"))
    if sensor.binned:
        assert sensor.cell.binning
        blocks = (mosaic - sensor.cell.binning.offset).clip(0) // 2
        is_white = sensor.cell.colours[tuple((mosaic % sensor.cell.side).T)] == WHITE
        bayer = np.concatenate([bayer, mosaic if sensor.cell.is_bayer else blocks[~is_white]])
        white = np.concatenate([white, blocks[is_white]])
    planes = [bayer, white] if sensor.binned else [mosaic]
    if any((pixels >= shape).any() or (pixels < 0).any() for pixels in planes):
        raise RgbwError(
            f"the sensor lists defective pixels outside this {shape[1]}x{shape[0]} frame; "
            "it was calibrated on frames of another size"
        )
    return planes


def _replace_defects(plane: ArrayOrTensor, colors: Array, defects: Array) -> None:
    """Replace each of `defects`, in place, by the median of the nearest valid pixels of its color."""
    if not len(defects):
        return
    rows, columns = defects.T
    neighbor_rows, neighbor_columns = find_same_color_neighbors(colors, plane.shape, rows, columns)
    is_valid = ~np.isin(neighbor_rows * plane.shape[1] + neighbor_columns, rows * plane.shape[1] + columns)
    is_used = is_valid & (is_valid.cumsum(1) <= _MEDIAN_NEIGHBOR_COUNT)
    used_count, xp, upload = is_used.sum(1), get_namespace(plane), partial(copy_to_device_of, plane)
    neighbors = xp.where(upload(is_used), plane[upload(neighbor_rows), upload(neighbor_columns)], np.inf)
    order, indices = neighbors.argsort(1), np.flatnonzero(used_count)  # a defect without valid neighbors is kept
    selected, middle_ranks = upload(indices), ((used_count[indices] - 1) // 2, used_count[indices] // 2)
    lower, upper = (neighbors[selected, order[selected, upload(rank)]] for rank in middle_ranks)
    plane[upload(rows[indices]), upload(columns[indices])] = (lower + upper) / 2
