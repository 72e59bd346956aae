"""Losses on the raw frame and through the ISP. Each is a mean over patches, so a batch can be split."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from rgbwfuse.errors import RgbwError
from rgbwfuse.isp.pipeline import apply_isp, build_demosaic
from rgbwfuse.metrics.backbones import load_lpips
from rgbwfuse.metrics.lpips import Lpips
from rgbwfuse.metrics.ssim import compute_batch_ssim
from rgbwfuse.networks.registry import import_attribute, is_import_path
from rgbwfuse.sensor.cfa import Cell
from rgbwfuse.sensor.pattern import BayerPattern
from rgbwfuse.training.recipe import Loss

Term = Callable[[Tensor, Tensor], Tensor]
_TEXTURE_WINDOW, _TEXTURE_STRIDE = 7, 4
_TEXTURE_EPSILON = 2e-5  # a gradient of about one 8-bit level, squared
_GRAIN_WINDOW, _GRAIN_STRIDE = 6, 3  # in pixels of one color
_GRAIN_EPSILON = 2e-6  # the energy of residual noise of about 2/3 DN at 10 bits
_GRID_WINDOW = 4  # 4x4 tiles along each axis of a window
_GRID_EPSILON = 1e-6  # about 1 DN at 10 bits, squared


def _compute_energy_mismatch(prediction: Tensor, target: Tensor, window: int, stride: int, epsilon: float) -> Tensor:
    """Return the squared log ratio of the inputs' mean squares in each window. `epsilon` is added to both."""
    energies = [F.avg_pool2d(detail * detail, window, stride) + epsilon for detail in (prediction, target)]
    return (energies[0].log() - energies[1].log()).square()


def compute_texture_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """Return the squared log ratio of the images' local gradient energy, for each axis and color.

    A pixel loss rewards smoothing any texture that cannot be localized exactly. This term preserves its energy.
    """

    def compute_gradients(image: Tensor) -> Tensor:
        corner = image[..., 1:, 1:]
        return torch.cat([corner - image[..., :-1, 1:], corner - image[..., 1:, :-1]], 1)

    gradients = compute_gradients(prediction), compute_gradients(target)
    return _compute_energy_mismatch(*gradients, _TEXTURE_WINDOW, _TEXTURE_STRIDE, _TEXTURE_EPSILON)


def compute_grain_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """Return the squared log ratio of two raw frames' local high-frequency energy, at each site of the Bayer tile.

    A 2x2 checkerboard filter cancels ramps and axis-aligned edges, which leaves residual noise and fine texture. On the
    raw frame it also covers highlights, which the ISP clips. Values are clipped at white, as in the saved frame.
    """

    def apply_high_pass(frame: Tensor) -> Tensor:
        return F.pixel_unshuffle(frame.clamp(max=1), 2).diff(dim=2).diff(dim=3)

    details = apply_high_pass(prediction), apply_high_pass(target)
    return _compute_energy_mismatch(*details, _GRAIN_WINDOW, _GRAIN_STRIDE, _GRAIN_EPSILON)


def _make_color_mean_matrix(device: torch.device) -> Tensor:
    """Return the (16, 16) matrix that replaces each site of a 4x4 GBRG tile with the mean over its color."""
    colors = torch.from_numpy(Cell.parse("GBRG").tiled(4, 4).ravel())
    is_same_color = (colors[:, None] == colors).float()
    return (is_same_color / is_same_color.sum(0)).to(device)


def compute_grid_loss(prediction: Tensor, target: Tensor, color_mean_matrix: Tensor) -> Tensor:
    """Return the fraction of a raw GBRG frame's local error that has a period of four pixels within a color.

    A grid or maze artifact is visible at an amplitude at which noise is not.
    """
    error = F.pixel_unshuffle((prediction - target)[..., : target.shape[2] // 4 * 4, : target.shape[3] // 4 * 4], 4)
    means = F.avg_pool2d(error, _GRID_WINDOW).permute(0, 2, 3, 1)
    periodic_energy = (means - means @ color_mean_matrix).square().mean(3)
    return periodic_energy / (F.avg_pool2d(error.detach().square(), _GRID_WINDOW).mean(1) + _GRID_EPSILON)


def _compute_lpips(network: Lpips, fraction: float, downscale: int, prediction: Tensor, target: Tensor) -> Tensor:
    """Return the LPIPS distances of the first `fraction` of the batch, reduced in size by the factor `downscale`."""
    count = math.ceil(fraction * len(target))
    images = [F.avg_pool2d(image[:count], downscale) for image in (prediction, target)]
    return network(*[image.contiguous(memory_format=torch.channels_last) for image in images])


def _import_term(name: str) -> Term:
    """Return the user's loss function `name`, wrapped so that it validates its return value."""
    function = import_attribute(name)

    def compute_term(prediction: Tensor, target: Tensor) -> Tensor:
        value = function(prediction, target)
        if not isinstance(value, Tensor) or not value.requires_grad:
            raise RgbwError(f"{name}: a loss must return a tensor that is computed from the prediction with torch")
        return value

    if not callable(function) or isinstance(function, type):
        raise RgbwError(f"{name}: a loss is a function of the prediction and the target")
    return compute_term


class CompositeLoss:
    """The weighted sum of a recipe's terms. Its constants are on `device`, so a call uploads nothing.

    DemosaicNet and the LPIPS backbone compute in `network_dtype`, and everything else in float32.
    """

    def __init__(self, settings: Loss, device: torch.device, network_dtype: torch.dtype = torch.float32) -> None:
        psnr_floor = settings.psnr_floor
        terms: dict[str, Term] = {
            "l1": lambda a, b: (a - b).abs(),
            "charbonnier": lambda a, b: ((a - b).square() + 1e-6).sqrt(),
            "psnr": lambda a, b: 10 * ((a - b).square().mean((1, 2, 3)) + psnr_floor).log10(),
            "ssim": lambda a, b: 1 - compute_batch_ssim(a, b),
            "texture": compute_texture_loss,
            "grain": compute_grain_loss,
            "grid": partial(compute_grid_loss, color_mean_matrix=_make_color_mean_matrix(device)),
        }
        terms |= {name: _import_term(name) for name in (*settings.raw, *settings.isp) if is_import_path(name)}
        if settings.isp.get("lpips") and (
            network := load_lpips(settings.lpips, settings.lpips_weights, device, settings.lpips_layers, network_dtype)
        ):
            terms["lpips"] = partial(_compute_lpips, network, settings.lpips_share, settings.lpips_shrink)
        self._raw_terms, self._isp_terms = (
            [(weight, terms[name]) for name, weight in weights.items() if weight]
            for weights in (settings.raw, settings.isp)
        )
        self._demosaic = build_demosaic(settings.demosaic, BayerPattern.GBRG, device, network_dtype)
        self._toe = settings.toe

    def __call__(self, prediction: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        frames = prediction, batch["truth"]
        values = [weight * term(*frames).mean() for weight, term in self._raw_terms]
        if self._isp_terms:
            images = [apply_isp(frame, batch["gains"], batch["ccm"], self._demosaic, self._toe) for frame in frames]
            values += [weight * term(*images).mean() for weight, term in self._isp_terms]
        return torch.stack(values).sum()
