"""Pre- and post-processing around the backbone of `lite`, for fusion, as a reference for a DSP or shader port.

Arrays are (planes, rows, columns). Planes 0 to 3 are the packed Bayer frame, and planes 4 to 7 the packed white frame.
"""

from collections.abc import Callable

import cv2
import numpy as np


def pool_average(x: np.ndarray, block_size: int) -> np.ndarray:
    return x.reshape(len(x), -1, block_size, x.shape[2] // block_size, block_size).mean((2, 4))


def upsample_bilinear(x: np.ndarray) -> np.ndarray:
    """Upsample by 4, with half-pixel centers and replicated edges."""
    return np.stack([cv2.resize(plane, None, fx=4, fy=4, interpolation=cv2.INTER_LINEAR) for plane in x])


def subtract_local_mean(x: np.ndarray, window_size: int) -> np.ndarray:
    """Subtract the mean of a square window, excluding any part of the window outside the image."""
    window = (window_size, window_size)
    sums = np.stack([cv2.blur(plane, window, borderType=cv2.BORDER_CONSTANT) for plane in x])
    coverage = cv2.blur(np.ones_like(x[0]), window, borderType=cv2.BORDER_CONSTANT)
    return x - sums / coverage


def compute_color_ratio(mean: np.ndarray) -> np.ndarray:
    return np.minimum((mean[:4].clip(0) + 1) / (mean[4:].clip(0) + 2), 2)


def compute_color_residual(detail: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Return the part of the Bayer detail that the white detail does not predict."""
    return detail[:4] - compute_color_ratio(mean) * detail[4:]


def compute_guided_detail(detail: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Return the color residual and the white detail, soft-clipped to -6..6."""
    x = np.concatenate([compute_color_residual(detail, mean), detail[4:]])
    return x / np.sqrt(4 + x * x / 36)


def fuse_frame(
    run_backbone: Callable[..., np.ndarray],
    bayer: np.ndarray,
    white: np.ndarray,
    noise: tuple[float, float],
    grain: tuple[float, float],
) -> np.ndarray:
    """Return the fused (H, W) Bayer frame, with black at 0 and white at 1.

    Args:
        run_backbone: Maps the keyword arguments `fine`, `middle` and `coarse` to the tensor `output`.
        bayer: (H, W) in the units of the result. H and W are multiples of 16.
        white: The white frame, in the same shape and units.
        noise: Shot and read variance of the noise to remove, in those units.
        grain: Shot and read variance of the residual noise to keep.
    """
    shot = noise[0] + grain[0] + 2e-6
    read = noise[1] + grain[1] + 1e-8

    def invert_anscombe(stabilized: np.ndarray) -> np.ndarray:
        return stabilized * (read**0.5 + shot / 4 * stabilized.clip(0))

    def compute_noise_fraction(signal: np.ndarray | float) -> np.ndarray | float:
        return (noise[0] * signal + noise[1]) / (shot * signal + read)

    # Eight variance-stabilized planes with unit noise, and their means over blocks of 8x8 pixels.
    packed = np.stack([frame[row::2, column::2] for frame in (bayer, white) for row in (0, 1) for column in (0, 1)])
    stabilized = 2 * packed / (np.sqrt(shot * packed.clip(0) + read) + read**0.5)
    mean = pool_average(stabilized, 4)
    negative_mean = pool_average((-stabilized).clip(0), 4)
    upsampled_mean = upsample_bilinear(mean)
    coarse_mean = pool_average(mean, 2)
    white_mean = mean[4:].mean(0)

    # Sixteen context features for each block.
    signal = invert_anscombe(white_mean.clip(0))
    context = [
        *(compute_color_ratio(mean) * 2 - 1.4),
        *(plane.clip(-1, 3) / 2 - 1 for plane in (*mean[:4], white_mean)),
        *(np.minimum(planes.mean(0), 1) / 0.4 for planes in (negative_mean[:4], negative_mean[4:])),
        np.log(white_mean.clip(0) + 1) / 2 - 1,
        np.sqrt(signal + 1e-4) * 2 - 1,
        ((signal - 0.85) * 8).clip(0, 2),
        np.sqrt(1.001 - compute_noise_fraction(signal)) * 3 - 1,
        read / (shot * signal + read) * 2 - 1,
    ]
    detail = stabilized - upsampled_mean
    output = run_backbone(
        fine=compute_guided_detail(detail, upsampled_mean),
        middle=np.concatenate([compute_guided_detail(subtract_local_mean(mean, 3) * 2, mean), context]),
        coarse=compute_guided_detail(subtract_local_mean(coarse_mean, 5) * 4, coarse_mean),
    )

    # The output is an offset, the fraction of each detail to suppress, and the weight of the white guide on the rest.
    suppression = (output[4:8] + 0.3).clip(0, 1)
    guide_weight = (output[8:] + 0.5).clip(0, 1)
    color_residual = compute_color_residual(detail, upsampled_mean)
    correction = 2 * output[:4] - suppression * detail[:4] - (1 - suppression) * guide_weight * color_residual
    planes = invert_anscombe(stabilized[:4] + correction * compute_noise_fraction(0.1) ** 0.5)
    return planes.reshape(2, 2, *planes.shape[1:]).transpose(2, 0, 3, 1).reshape(bayer.shape)
