"""The challenge's ISP: gamma, demosaic, white balance, color correction matrix, gamma."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rgbwfuse.arrays import Array, RawImage, RgbImage, as_array
from rgbwfuse.errors import RgbwError
from rgbwfuse.isp.demosaicnet import BYTES_PER_PIXEL, RECEPTIVE_RADIUS, build_network_demosaic
from rgbwfuse.isp.linear import build_linear_demosaic
from rgbwfuse.isp.menon import demosaic_menon
from rgbwfuse.kernels.strips import apply_in_strips
from rgbwfuse.runtime.device import CPU, Device, resolve_device, use_full_precision
from rgbwfuse.runtime.scheduler import map_parallel
from rgbwfuse.runtime.tiling import Tile, split_into_tiles
from rgbwfuse.runtime.transfer import download_image, upload_array, upload_image
from rgbwfuse.sensor.color import GAMMA, ColorProfile
from rgbwfuse.sensor.levels import RawLevels
from rgbwfuse.sensor.pattern import BayerPattern
from rgbwfuse.sensor.presets import FUSION
from rgbwfuse.sensor.sensor import Sensor

ISP_VERSION = 1  # part of a stored score's key: raise it only with a change that is beyond the scores' tolerance
RENDER_VERSION = 4  # part of the render cache's key: raise it with any change to a render, rounding included
TILE_SIZE = 1216
DEMOSAIC_NAMES = ("net", "menon", "malvar", "bilinear")


def _apply_power(x: Tensor, exponent: float) -> Tensor:
    """Return `x` clipped to 0..1, to the power `exponent`. The lower bound avoids the infinite slope at 0."""
    return (x.clamp(1e-15, 1).log() * exponent).exp()


def check_demosaic(name: str) -> None:
    if name not in DEMOSAIC_NAMES:
        raise RgbwError(f"{name!r} is not a demosaic; choose from {', '.join(DEMOSAIC_NAMES)}")


def build_demosaic(
    name: str, pattern: BayerPattern, device: torch.device, network_dtype: torch.dtype = torch.float32
) -> Callable[[Tensor], Tensor]:
    """Return the demosaic `name` from (N, 1, H, W) to (N, 3, H, W), with its constants already on `device`.

    DemosaicNet computes in `network_dtype`; the other algorithms use the input's dtype.
    """
    check_demosaic(name)
    if name == "net":
        return build_network_demosaic(pattern, device, network_dtype)
    if name == "menon":
        return partial(demosaic_menon, pattern=pattern)
    return build_linear_demosaic(name, pattern, device)


def _encode_gamma(x: Tensor, toe: float) -> Tensor:
    return _apply_power(x.clamp_min(0) + toe, 1 / GAMMA)


def _demosaic_encoded(mosaic: Tensor, demosaic: Callable[[Tensor], Tensor], toe: float) -> Tensor:
    """Return gamma-encoded camera RGB."""
    return demosaic(apply_in_strips(lambda strip: _encode_gamma(strip, toe), mosaic))


def apply_isp(mosaic: Tensor, gains: Tensor, ccm: Tensor, demosaic: Callable[[Tensor], Tensor], toe: float) -> Tensor:
    """Return `develop`'s result without argument checks or host-to-device copies. See `build_demosaic`."""
    columns, channel_gains = ccm.reshape(-1, 3, 3, 1, 1).unbind(2), gains.reshape(-1, 3, 1, 1)

    def correct_color(encoded: Tensor) -> Tensor:
        camera = _apply_power(encoded.contiguous(), GAMMA) - toe
        red, green, blue = (camera * channel_gains).clamp(0, 1).split(1, 1)
        return _encode_gamma((red * columns[0]).addcmul(green, columns[1]).addcmul(blue, columns[2]), toe)

    return apply_in_strips(correct_color, _demosaic_encoded(mosaic, demosaic, toe))


def develop(
    mosaic: Tensor,
    gains: Tensor,
    ccm: Tensor,
    pattern: BayerPattern | str = BayerPattern.GBRG,
    demosaic: str = "net",
    toe: float = 0.0,
) -> Tensor:
    """Return the ISP's output for a batch of tensors. It is differentiable.

    Args:
        mosaic: (N, 1, H, W) Bayer frames, with black at 0 and white at 1.
        gains: (3) or (N, 3) white balance gains.
        ccm: (3, 3) or (N, 3, 3) color correction matrix.
        pattern: The frames' Bayer pattern.
        demosaic: "net", "menon", "malvar" or "bilinear".
        toe: Added before each gamma curve. 0.001 bounds the gradient in black; the official ISP has none.

    Returns:
        (N, 3, H, W) display values in 0..1.

    Example:
        >>> tuple(develop(torch.rand(2, 1, 8, 8), torch.ones(3), torch.eye(3), demosaic="malvar").shape)
        (2, 3, 8, 8)
    """
    if not isinstance(mosaic, Tensor) or mosaic.dim() != 4 or mosaic.shape[1] != 1 or not mosaic.is_floating_point():
        raise RgbwError("`develop` takes an (N, 1, H, W) float tensor in 0..1; for raw values call `render`")
    gains, ccm = (torch.as_tensor(values, device=mosaic.device).to(mosaic) for values in (gains, ccm))
    return apply_isp(mosaic, gains, ccm, build_demosaic(demosaic, BayerPattern(pattern), mosaic.device), toe)


def _apply_in_tiles(mosaic: Tensor, process_tile: Callable[[Tensor], Tensor], dtype: torch.dtype) -> Tensor:
    """Return `process_tile` of (N, 1, H, W) `mosaic` as channels-last (N, 3, H, W), cast to `dtype`."""
    count, _, height, width = mosaic.shape
    result = mosaic.new_empty((count, height, width, 3), dtype=dtype).permute(0, 3, 1, 2)

    def run(tile: Tile) -> None:
        result[..., *tile.core] = process_tile(mosaic[..., *tile.outer])[..., *tile.inner]

    tiles = split_into_tiles((height, width), TILE_SIZE, RECEPTIVE_RADIUS, 8)
    with use_full_precision(mosaic.device):
        map_parallel(run, tiles, mosaic.device, lambda tile: count * tile.pixels * BYTES_PER_PIXEL)
    return result


def compute_camera_rgb(mosaic: Array, pattern: BayerPattern, demosaic: str) -> Array:
    """Return (H, W, 3) linear camera RGB from the (H, W) float32 `mosaic` in 0..1."""

    def process_tile(tile: Tensor) -> Tensor:
        return _apply_power(_demosaic_encoded(tile, build_demosaic(demosaic, pattern, CPU), 0), GAMMA)

    return download_image(_apply_in_tiles(upload_image(mosaic, CPU), process_tile, torch.float32))


def render_batch(
    raw: Tensor, gains: Tensor, ccm: Tensor, pattern: BayerPattern, levels: RawLevels, demosaic: str = "net"
) -> Tensor:
    """Return the (N, 3, H, W) uint8 renders of the (N, 1, H, W) raw values `raw`, on the device of the tensors."""
    apply_demosaic = build_demosaic(demosaic, pattern, raw.device)

    def render_tile(tile: Tensor) -> Tensor:
        return apply_isp(levels.to_unit(tile), gains, ccm, apply_demosaic, 0).mul_(255)

    return _apply_in_tiles(raw, render_tile, torch.uint8)


def upload_profile(profile: ColorProfile, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the white balance gains and the color correction matrix of `profile` on `device`."""
    return upload_array(profile.gains, device), upload_array(profile.ccm, device)


def render(
    bayer: RawImage,
    profile: ColorProfile,
    pattern: BayerPattern | str | None = None,
    sensor: Sensor = FUSION,
    demosaic: str = "net",
    device: Device = None,
) -> RgbImage:
    """Return the (H, W, 3) uint8 RGB image of the raw frame `bayer`. `rgbwfuse.render` documents the parameters."""
    torch_device = resolve_device(device)
    raw, bayer_pattern = sensor.levels.check(as_array(bayer)), BayerPattern(pattern or sensor.pattern)
    gains, ccm = upload_profile(profile, torch_device)
    rgb = render_batch(upload_image(raw, torch_device), gains, ccm, bayer_pattern, sensor.levels, demosaic)
    return download_image(rgb)


def render_white(white: RawImage, sensor: Sensor) -> Array:
    """Return the (H, W) uint8 grayscale image of the raw frame `white`, with the ISP's gamma curve."""
    levels = sensor.levels
    curve = _apply_power(torch.from_numpy(levels.to_unit(np.arange(levels.white + 1))), 1 / GAMMA)
    return curve.mul(255).to(torch.uint8).numpy()[levels.check(as_array(white))]
