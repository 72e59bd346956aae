"""Copy arrays to a device."""

import numpy as np
import torch
from torch import Tensor

from rgbwfuse.arrays import Array


def upload_array(array: Array, device: torch.device) -> Tensor:
    """Return `array` as a tensor on `device`, without waiting for a CUDA stream. On the CPU it may share memory."""
    return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(device, non_blocking=device.type == "cuda")


def upload_image(image: Array, device: torch.device) -> Tensor:
    """Return the (H, W) or (H, W, C) `image` as a channels-last (1, C, H, W) tensor of the same dtype on `device`."""
    return upload_array(np.atleast_3d(image), device)[None].permute(0, 3, 1, 2)


def download_image(batch: Tensor) -> Array:
    """Return the (1, C, H, W) `batch` as a contiguous (H, W, C) array."""
    return batch[0].permute(1, 2, 0).contiguous().cpu().numpy()
