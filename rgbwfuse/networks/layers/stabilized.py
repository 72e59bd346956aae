"""Pre- and post-processing of `lite` and `live`, without weights and in operators that `fuse_pointwise` compiles.

The *stabilized planes* (`level`) are the eight packed planes, four Bayer and then four white, after the Anscombe
transform, so that their noise has unit variance. A *block* is 4x4 of their samples, or 8x8 pixels of the frame.
A *detail* is a stabilized plane minus its local mean.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from rgbwfuse.kernels.pointwise import fuse_pointwise
from rgbwfuse.sensor.noise import PIXELS_PER_BIN, apply_anscombe, invert_anscombe

BLOCK_SIZE = 4
PLANE_COUNT, CONTEXT_PLANE_COUNT = 8, 16
_MIN_SHOT, _MIN_READ = 2e-6, 1e-8  # keep the stabilized planes of a noiseless frame finite
_TYPICAL_SIGNAL, _NEAR_SATURATION = 0.1, 0.85  # fractions of the white level
_MAX_DETAIL = 12  # sigmas; bounds the backbone's input, so that eight bits resolve the noise on any sensor
_DARK_SIGMAS = 3  # sigmas above black, beyond which clipping at black has no effect
_NOISE_SIGMAS = 2.5  # noise exceeds it in under 1% of pixels
# In noise variances: the energy of a block up to which its correction is whole, and that from which it is none.
_MAX_NOISE_ENERGY, _MIN_TEXTURE_ENERGY = 2, 5
_MIN_DEFECT = 24  # sigmas; at low noise, a hot pixel is larger
_MAX_PIXEL_ENERGY = 16  # in noise variances
# The noise's standard deviation at `_TYPICAL_SIGNAL`: `attenuate_in_texture` fades out from the first to the second.
_MAX_LOW_NOISE, _MIN_HIGH_NOISE = 0.0065, 0.0095
_MAX_COLOR_RATIO = 2  # of a Bayer plane's detail to white's
_UNCLIPPED_NEGATIVE_MEAN = 0.4  # the mean of max(-x, 0) for unit Gaussian noise


class NoiseParameters(NamedTuple):
    """Shot and read variance of values in 0..1, as numbers or (N, 1, 1, 1) tensors."""

    shot: Any
    read: Any

    def compute_variance(self, signal: Any) -> Any:
        return self.shot * signal + self.read


def pack_noise_conditioning(noise: Tensor, grain: Tensor) -> Tensor:
    """Concatenate `noise` and `grain`, each (N, 2) shot and read variance, into one (N, 4, 1, 1) tensor."""
    return torch.cat([noise, grain], 1)[:, :, None, None]


def compute_total_noise(conditioning: Tensor) -> NoiseParameters:
    shot = conditioning[:, 0:1] + conditioning[:, 2:3] + _MIN_SHOT
    read = conditioning[:, 1:2] + conditioning[:, 3:4] + _MIN_READ
    return NoiseParameters(shot, read)


def compute_noise_fraction(conditioning: Tensor, signal: Any = _TYPICAL_SIGNAL) -> Tensor:
    """Return the fraction of the variance at `signal` that is to be removed."""
    removed = NoiseParameters(conditioning[:, 0:1], conditioning[:, 1:2])
    return removed.compute_variance(signal) / compute_total_noise(conditioning).compute_variance(signal)


def compute_block_means(x: Tensor) -> Tensor:
    return F.avg_pool2d(x, BLOCK_SIZE)


def upsample_bilinear(blocks: Tensor) -> Tensor:
    return F.interpolate(blocks, scale_factor=float(BLOCK_SIZE), mode="bilinear")


def upsample_nearest(blocks: Tensor) -> Tensor:
    return F.interpolate(blocks, scale_factor=float(BLOCK_SIZE), mode="nearest")


def compute_bayer_mean(x: Tensor) -> Tensor:
    return x[:, :4].mean(1, keepdim=True)


def compute_white_mean(x: Tensor) -> Tensor:
    return x[:, 4:].mean(1, keepdim=True)


def compute_brightness(mean: Tensor) -> Tensor:
    """Return the log brightness of the white planes, on a scale of about -1..1."""
    return (compute_white_mean(mean).clip(0, None) + 1).log() / 2 - 1


class StabilizedFrame(NamedTuple):
    """The stabilized planes, their block means, and the block means of their negative parts, which clipping removes."""

    level: Tensor
    mean: Tensor
    negative_mean: Tensor


@fuse_pointwise(2 * BLOCK_SIZE)
def compute_stabilized_planes(bayer: Tensor, white: Tensor, conditioning: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the fields of `StabilizedFrame`."""
    planes = torch.cat([F.pixel_unshuffle(bayer, 2), F.pixel_unshuffle(white, 2)], 1)
    level = apply_anscombe(planes, *compute_total_noise(conditioning))
    return level, compute_block_means(level), compute_block_means((-level).clip(0, None))


def _compute_highlight_floor(level: Tensor, mean: Tensor, noise: NoiseParameters) -> Tensor:
    """Return a lower bound on the clean Bayer planes, which keeps a point light from being removed as a hot pixel.

    It lies below the input by `_NOISE_SIGMAS`, plus the part of a pixel's detail that no peak in white confirms. Where
    white is saturated it confirms nothing, so a pixel is kept if it is brighter than one hot pixel would make its bin.
    """
    bayer, white, smooth = level[:, :4], level[:, 4:], upsample_bilinear(mean)[:, :4]
    white_peak = (white - compute_white_mean(level)) * (4 / 3)  # above the other three pixels of the tile
    confirmed = (white_peak - _NOISE_SIGMAS).clip(0, None) * _MAX_COLOR_RATIO
    unconfirmed = (bayer - smooth - confirmed).clip(0, None)
    headroom = apply_anscombe(noise.shot * 0 + 1, *noise) - white
    hot_level = apply_anscombe((invert_anscombe(smooth, *noise) + 1) / PIXELS_PER_BIN, *noise)
    is_saturated_light = (_NOISE_SIGMAS + 1 - headroom).clip(0, 1) * (bayer - hot_level - _NOISE_SIGMAS).clip(0, 1)
    return bayer - _NOISE_SIGMAS - unconfirmed * (1 - is_saturated_light)


def to_bayer(level: Tensor, mean: Tensor, estimate: Tensor, weights: Tensor, conditioning: Tensor) -> Tensor:
    """Return the Bayer frame for the stabilized planes `level`, with block means `mean`, blended with `estimate`.

    `weights` is (N, 2, 1, 1): the weight of `estimate`, and 1 to bound it at highlights, or 0.
    """
    noisy, noise = level[:, :4], compute_total_noise(conditioning)
    estimate = estimate + (_compute_highlight_floor(level, mean, noise) - estimate).clip(0, None) * weights[:, 1:]
    return F.pixel_shuffle(invert_anscombe(noisy + (estimate - noisy) * weights[:, :1], *noise), 2)


def apply_soft_clip(detail: Tensor) -> Tensor:
    """Return about `detail / 2` for small values, saturating at half of `_MAX_DETAIL`."""
    return detail / (4 + detail * detail * (4 / _MAX_DETAIL**2)).sqrt()


def compute_color_ratio(mean: Tensor) -> Tensor:
    """Return the ratio of each Bayer plane's detail to white's. It tends to 0.5 in the dark, where noise dominates."""
    bright = mean.clip(0, None)
    return ((bright[:, :4] + 1) / (bright[:, 4:] + 2)).clip(None, _MAX_COLOR_RATIO)


def _subtract_white_detail(detail: Tensor, mean: Tensor) -> Tensor:
    """Return the Bayer details minus their prediction from white. Away from color edges this is mostly noise."""
    return detail[:, :4] - compute_color_ratio(mean) * detail[:, 4:]


def compute_guided_detail(detail: Tensor, mean: Tensor) -> Tensor:
    """Return the eight detail planes that the backbone takes."""
    return apply_soft_clip(torch.cat([_subtract_white_detail(detail, mean), detail[:, 4:]], 1))


def compute_context_features(mean: Tensor, negative_mean: Tensor, conditioning: Tensor) -> Tensor:
    """Return `CONTEXT_PLANE_COUNT` features for each block, in about -1..1: color, brightness, noise and clipping."""
    white, total = compute_white_mean(mean), compute_total_noise(conditioning)
    signal = invert_anscombe(white.clip(0, None), *total)
    color = compute_color_ratio(mean) * 2 - 1.4
    darkness = torch.cat([mean[:, :4], white], 1).clip(-1, _DARK_SIGMAS) / 2 - 1
    negative = torch.cat([compute_bayer_mean(negative_mean), compute_white_mean(negative_mean)], 1)
    below_black = negative.clip(None, 1) / _UNCLIPPED_NEGATIVE_MEAN
    exposure, saturation = (signal + 1e-4).sqrt() * 2 - 1, ((signal - _NEAR_SATURATION) * 8).clip(0, 2)
    grain = (1.001 - compute_noise_fraction(conditioning, signal)).sqrt() * 3 - 1
    read = total.read / total.compute_variance(signal) * 2 - 1
    return torch.cat([color, darkness, below_black, compute_brightness(mean), exposure, saturation, grain, read], 1)


def _compute_block_energy(detail: Tensor) -> Tensor:
    """Return each block's mean square over the planes of `detail`, limited so that one defect cannot dominate it."""
    return compute_block_means(detail.square().clip(None, _MAX_PIXEL_ENERGY).mean(1, keepdim=True))


def compute_low_noise_weight(conditioning: Tensor) -> Tensor:
    """Return the (N, 1, 1, 1) weight of `attenuate_in_texture`. At high noise the backbone gains in texture too."""
    std = compute_total_noise(conditioning).compute_variance(_TYPICAL_SIGNAL).sqrt()
    return ((_MIN_HIGH_NOISE - std) / (_MIN_HIGH_NOISE - _MAX_LOW_NOISE)).clip(0, 1)


def attenuate_in_texture(level: Tensor, mean: Tensor, estimate: Tensor, weight: Tensor) -> Tensor:
    """Return `estimate`, moved toward the input in blocks of aliased texture that is far above the noise.

    In such a block white varies from pixel to pixel and does not predict Bayer, so the backbone's own error would
    exceed the noise that it can remove. A correction far above `_MIN_DEFECT`, as of a defective pixel, stays whole.
    `weight` is (N, 1, 1, 1), in 0..1.
    """
    smooth = upsample_bilinear(mean)
    unpredicted = _compute_block_energy(_subtract_white_detail(level - smooth, smooth))
    checkerboard = _compute_block_energy((level[:, 4:5] - level[:, 5:6] - level[:, 6:7] + level[:, 7:8]) / 2)
    energy = unpredicted - (unpredicted - checkerboard).clip(0, None)  # the smaller of the two
    texture = ((energy - _MAX_NOISE_ENERGY) / (_MIN_TEXTURE_ENERGY - _MAX_NOISE_ENERGY)).clip(0, 1)
    correction = estimate - level[:, :4]
    small_correction = correction / (1 + (correction / _MIN_DEFECT).square().square())
    return estimate - small_correction * upsample_nearest(texture * weight)


def reconstruct_bayer(level: Tensor, mean: Tensor, output: Tensor, sigma: Any = 1) -> Tensor:
    """Return the clean stabilized Bayer planes, from the first twelve planes of `output`. `sigma` is the noise level.

    Four planes are a correction. Four weight the removal of a pixel's detail, as in flat areas or at defective pixels,
    and four weight its replacement by white's detail. Large values thus never pass through the backbone.
    """
    smooth = upsample_bilinear(mean)
    detail = level - smooth
    removal_weight, guide_weight = (output[:, 4:8] + 0.3).clip(0, 1), (output[:, 8:12] + 0.5).clip(0, 1)
    removed = removal_weight * detail[:, :4]
    removed = removed + (1 - removal_weight) * guide_weight * _subtract_white_detail(detail, smooth)
    return level[:, :4] - removed + output[:, :4] * (2 * sigma)
