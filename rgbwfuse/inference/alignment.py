"""Register the recurrent state of `live` to the current frame.

Optical flow on downsampled white planes gives each block an integer displacement in state samples (Bayer tiles). One
Lucas-Kanade step then estimates the remainder, up to one pixel per axis, and the state is interpolated by it. Motion is
measured against the state itself, so errors do not accumulate. The constants were tuned on simulated clips.
"""

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rgbwfuse.arrays import Array
from rgbwfuse.kernels.pointwise import fuse_pointwise
from rgbwfuse.kernels.tracer import get_neighbor
from rgbwfuse.networks.layers.stabilized import (
    BLOCK_SIZE,
    PLANE_COUNT,
    StabilizedFrame,
    compute_block_means,
    compute_color_ratio,
    compute_white_mean,
    upsample_nearest,
)
from rgbwfuse.networks.live import RecurrentState
from rgbwfuse.runtime.buffers import allocate_like

_DOWNSAMPLING = 2  # state samples per pixel of the optical flow images
_MIN_FLOW_SIZE = 16  # of those images
_MAX_GRAY_LEVELS_PER_SIGMA = 6  # finer quantization would only resolve noise
_MEDIAN_SIZE = 5  # blocks; the median filter removes flow outliers
_WINDOW_SIZE = 5  # blocks in the Lucas-Kanade window
_MIN_GRADIENT_ENERGY = 0.03  # (sigmas per pixel)^2; regularizes the flow toward zero in flat areas


@fuse_pointwise(BLOCK_SIZE)
def _downsample_white(level: Tensor) -> Tensor:
    return compute_white_mean(F.avg_pool2d(level, _DOWNSAMPLING))


def _estimate_integer_flow(current: Array, past: Array) -> Array:
    """Return the (x, y) offset of each block's content in `past`, in state samples."""
    low, high = current.min(), current.max()
    contrast = min(255 / (high - low + 1), _MAX_GRAY_LEVELS_PER_SIGMA)
    images = [cv2.convertScaleAbs(planes, alpha=contrast, beta=-low * contrast) for planes in (current, past)]
    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
    estimator.setFinestScale(0)
    estimator.setPatchStride(estimator.getPatchSize())
    estimator.setUseMeanNormalization(False)  # noise hides texture, so brightness is the more reliable cue
    flow, scale = estimator.calc(*images, None), _DOWNSAMPLING / BLOCK_SIZE  # type: ignore[call-overload]
    by_block = cv2.resize(flow, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    return np.rint(cv2.medianBlur(by_block, _MEDIAN_SIZE) * _DOWNSAMPLING).astype(np.int32)


def warp_integer(state: RecurrentState, motion: Array) -> RecurrentState:
    """Return `state` with each block read at its (x, y) offset in `motion`. Blocks from outside have no history."""
    _, planes, height, width = state.mean.shape
    tops, lefts = np.ogrid[:height:BLOCK_SIZE, :width:BLOCK_SIZE]
    source_tops, source_lefts = tops + motion[..., 1], lefts + motion[..., 0]
    tops, lefts = source_tops.clip(0, height - BLOCK_SIZE), source_lefts.clip(0, width - BLOCK_SIZE)

    def to_device(values: Array) -> Tensor:
        return torch.from_numpy(values).to(state.mean.device)

    # In channels-last layout each row of a block is contiguous, so the result is a gather of those runs.
    runs = state.mean.permute(0, 2, 3, 1).reshape(-1).unfold(0, BLOCK_SIZE * planes, planes)
    starts = to_device((tops * width + lefts)[:, None] + np.arange(BLOCK_SIZE)[:, None] * width).flatten()
    buffer = allocate_like(state.mean)
    out = None if buffer is None else buffer.permute(0, 2, 3, 1).view(len(starts), -1)
    rows = torch.index_select(runs, 0, starts, out=out)
    block_rows, block_columns = (tops + BLOCK_SIZE // 2) // BLOCK_SIZE, (lefts + BLOCK_SIZE // 2) // BLOCK_SIZE
    nearest = to_device(block_rows * (width // BLOCK_SIZE) + block_columns)
    frames = state.frames.flatten()[nearest] * to_device((tops == source_tops) & (lefts == source_lefts))
    return RecurrentState(rows.view(1, height, width, planes).permute(0, 3, 1, 2), frames[None, None])


@fuse_pointwise(BLOCK_SIZE)
def _compute_gradient_products(level: Tensor, past: Tensor, frames: Tensor) -> Tensor:
    """Return the block means of the products xx, xy, yy, xt and yt of white's gradients, minus the noise."""
    upper_left, upper_right, lower_left, lower_right = (
        (level + past)[:, index : index + 1] for index in range(4, PLANE_COUNT)
    )
    falling, rising = (lower_right - upper_left) / 4, (upper_right - lower_left) / 4
    x, y, t = falling + rising, falling - rising, compute_white_mean(level - past)
    xx, xy, yy, xt, yt = map(compute_block_means, (x * x, x * y, y * y, x * t, y * t))
    noise = (1 + 1 / frames.clip(1, None)) / 4
    return torch.cat([xx - noise, xy, yy - noise, xt, yt], 1)


def _estimate_subpixel_flow(products: Array, applied_flow: Array) -> Array:
    """Return each block's residual (x, y) flow in pixels. `applied_flow` may differ between the blocks of a window."""
    (xx, xy, yy, xt, yt), (dx, dy) = products, applied_flow
    terms = xx, xy, yy, xt + xx * dx + xy * dy, yt + xy * dx + yy * dy, dx, dy
    xx, xy, yy, xt, yt, dx, dy = (cv2.blur(term, (_WINDOW_SIZE, _WINDOW_SIZE)) for term in terms)
    xt, yt = xt - xx * dx - xy * dy, yt - xy * dx - yy * dy  # about the window's mean motion
    xx, yy = xx.clip(0) + _MIN_GRADIENT_ENERGY, yy.clip(0) + _MIN_GRADIENT_ENERGY
    step = np.array([yy * xt - xy * yt, xx * yt - xy * xt]) / (xx * yy - xy * xy).clip(_MIN_GRADIENT_ENERGY**2)
    return (step + np.array([dx, dy]) - applied_flow).clip(-1, 1)


def _interpolate_quadratic(before: Tensor, center: Tensor, after: Tensor, distance: Tensor) -> Tensor:
    """Return the quadratic interpolant at `distance`. Its gain is at most 1 within -1..1, so repeating it is stable."""
    return center + ((after - before) + (after + before - center * 2) * distance) * (distance / 2)


def _warp_axis(mean: Tensor, pixels: Tensor, ratio: Tensor, dy: int, dx: int) -> Tensor:
    """Return `mean` shifted along one axis. Colors are sampled at every second pixel, and take detail from white."""
    before, after = get_neighbor(mean, -dy, -dx), get_neighbor(mean, dy, dx)
    planes, step = range(4, PLANE_COUNT), 2 * dy + dx  # from a tile's first pixel on this axis to its second

    def gather_neighbors(outer: Tensor, from_outer: int) -> Tensor:
        sources = ((outer if index & step == from_outer else mean, index ^ step) for index in planes)
        return torch.cat([source[:, index : index + 1] for source, index in sources], 1)

    white = _interpolate_quadratic(gather_neighbors(before, 0), mean[:, 4:], gather_neighbors(after, step), pixels)
    coarse = _interpolate_quadratic(before, mean, after, pixels / 2)
    return torch.cat([coarse[:, :4] + ratio * (white - coarse[:, 4:]), white], 1)


@fuse_pointwise(BLOCK_SIZE)
def _warp_subpixel(mean: Tensor, pixels: Tensor, blocks: Tensor) -> Tensor:
    """Return `mean` sampled at the (x, y) offsets `pixels`, each in -1..1. The block means `blocks` give the colors."""
    ratio = upsample_nearest(compute_color_ratio(blocks))
    shifted = _warp_axis(mean, upsample_nearest(pixels[:, :1]), ratio, 0, 1)
    return _warp_axis(shifted, upsample_nearest(pixels[:, 1:]), ratio, 1, 0)


def align_state(frame: StabilizedFrame, state: RecurrentState) -> RecurrentState:
    """Return `state`, of batch size 1, registered to the next `frame`."""
    if min(frame.level.shape[2:]) < _MIN_FLOW_SIZE * _DOWNSAMPLING:
        return state
    white_planes = (_downsample_white(planes)[0, 0].cpu().numpy() for planes in (frame.level, state.mean))
    integer_flow = _estimate_integer_flow(*white_planes)
    state = warp_integer(state, integer_flow) if integer_flow.any() else state
    products = _compute_gradient_products(frame.level, *state)[0].contiguous().cpu().numpy()
    pixels = _estimate_subpixel_flow(products, np.ascontiguousarray(2 * integer_flow.transpose(2, 0, 1), np.float32))
    mean = _warp_subpixel(state.mean, torch.from_numpy(pixels)[None].to(state.mean), frame.mean)
    return RecurrentState(mean, state.frames)
