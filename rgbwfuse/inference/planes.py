"""Move planes and frames between devices, and flip, normalize and quantize raw tensors.

`arrays.py` defines a plane.
"""

import torch
from torch import Tensor

from rgbwfuse.arrays import ArrayOrTensor
from rgbwfuse.kernels.elementwise import map_pixels
from rgbwfuse.runtime.buffers import allocate_tensor
from rgbwfuse.runtime.device import CPU
from rgbwfuse.runtime.tiling import Slices
from rgbwfuse.runtime.transfer import upload_array
from rgbwfuse.sensor.frame import Frame
from rgbwfuse.sensor.layout import fill_margins
from rgbwfuse.sensor.levels import RawLevels, normalize_in_place, round_to_range
from rgbwfuse.sensor.pattern import DihedralTransform


def as_tensor(plane: ArrayOrTensor) -> Tensor:
    """Return `plane` as a tensor. It may share the memory of an array."""
    return plane if isinstance(plane, Tensor) else upload_array(plane, CPU)


def get_frame_device(frame: Frame) -> torch.device:
    return torch.device(frame.planes[0].device)


def move_plane(raw: ArrayOrTensor, device: torch.device) -> ArrayOrTensor:
    """Return the raw values `raw` as a plane on `device`. They pass to and from the host as uint16."""
    if device.type != "cpu":
        return as_tensor(raw).to(device).int()
    return raw.to(torch.uint16).cpu().numpy() if isinstance(raw, Tensor) else raw


def move_frame(frame: Frame, device: torch.device) -> Frame:
    if get_frame_device(frame) == device:
        return frame
    return frame.replace_planes([move_plane(plane, device) for plane in frame.planes])


def convert_like_input(fused: ArrayOrTensor, source: object) -> ArrayOrTensor:
    """Return the plane `fused` as a uint16 tensor on the device of `source` if that is a tensor, else as an array."""
    return as_tensor(fused).to(torch.uint16).to(source.device) if isinstance(source, Tensor) else move_plane(fused, CPU)


def _flip(x: Tensor, dihedral: DihedralTransform) -> Tensor:
    axes = [axis for axis, is_flipped in enumerate((dihedral.flip_rows, dihedral.flip_columns)) if is_flipped]
    signed = x.view(torch.int16) if x.dtype == torch.uint16 else x  # torch cannot flip uint16
    return signed.flip(axes).view(x.dtype) if axes else x


def apply_dihedral(x: Tensor, dihedral: DihedralTransform) -> Tensor:
    """Return `dihedral.apply` for an (H, W) tensor. Unlike an array, a flipped tensor is a copy."""
    return _flip(x, dihedral).T if dihedral.transpose else _flip(x, dihedral)


def invert_dihedral(x: Tensor, dihedral: DihedralTransform) -> Tensor:
    return _flip(x.T if dihedral.transpose else x, dihedral)


def normalize_crop(raw: Tensor, region: Slices, levels: RawLevels, period: int) -> Tensor:
    """Return `levels.to_unit` of a `region` of the (H, W) `raw`, as (1, 1, height, width).

    Where `region` starts below 0 or ends beyond `raw`, its part inside `raw` is reflected.
    """
    rows, columns = (
        (max(-span.start, 0), max(span.stop - size, 0)) for span, size in zip(region, raw.shape, strict=True)
    )
    source = raw[tuple(slice(max(span.start, 0), span.stop) for span in region)]
    crop = allocate_tensor(tuple(span.stop - span.start for span in region), torch.float32, raw.device)
    interior = crop[rows[0] : rows[0] + source.shape[0], columns[0] : columns[0] + source.shape[1]]
    map_pixels(normalize_in_place, source, interior, levels.black, levels.span)
    fill_margins(crop.numpy() if crop.is_cpu else crop, rows, columns, period)  # NumPy indexes small crops faster
    return crop[None, None]


def _quantize(normalized: Tensor, black: float, span: float, white: int) -> Tensor:
    return round_to_range(normalized * span + black, white)


def quantize_crop(normalized: Tensor, out: Tensor, levels: RawLevels) -> Tensor:
    """Write `levels.to_codes` of the (H, W) `normalized` to the uint16 `out`, and return `out`."""
    return map_pixels(_quantize, normalized, out, levels.black, levels.span, levels.white)
