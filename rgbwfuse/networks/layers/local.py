"""Local statistics in place of global ones (TLC, Chu et al. 2022).

A layer with a global receptive field is trained only on patches. On a frame it uses a window of 1.5 patches.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rgbwfuse.arrays import ceil_div


class GlobalLayer(nn.Module):
    """`window` is None in training. Once `patch_over_probe` is set, the next input determines it."""

    window: int | None = None
    patch_over_probe: int | None = None

    def get_window_size(self, x: Tensor) -> int | None:
        """Return the window size, or None where it would cover all of (N, C, H, W)."""
        if self.patch_over_probe:
            self.window, self.patch_over_probe = max(x.shape[-1] * self.patch_over_probe * 3 // 2, 1), None
        return self.window if self.window and self.window < max(x.shape[-2:]) else None

    def apply_in_windows(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Apply `function` in evenly spaced windows, and blend them where they overlap."""
        window_size = self.get_window_size(x)
        if window_size is None:
            return function(x)

        def split_axis(length: int) -> list[tuple[slice, Tensor]]:
            size = min(window_size, length)
            count = ceil_div(length - size, max(window_size * 3 // 4, 1))
            ramp = torch.arange(1, size + 1, device=x.device, dtype=torch.float32)
            starts = [index * (length - size) // max(count, 1) for index in range(count + 1)]
            return [(slice(start, start + size), ramp.minimum(ramp.flip(0)) / size) for start in starts]

        weight = x.new_zeros(x.shape[-2:], dtype=torch.float32)
        total = weight[:0]
        for rows, row_weights in split_axis(x.shape[-2]):
            for columns, column_weights in split_axis(x.shape[-1]):
                output = function(x[..., rows, columns])
                total = weight.new_zeros(*output.shape[:2], *weight.shape) if not len(total) else total
                total[..., rows, columns] += output * (row_weights[:, None] * column_weights)
                weight[rows, columns] += row_weights[:, None] * column_weights
        return (total / weight).to(x.dtype)


class LocalMean(GlobalLayer):
    """The global average, or on a frame a sliding mean over complete windows with its edges repeated."""

    def forward(self, x: Tensor) -> Tensor:
        window_size = self.get_window_size(x)
        if window_size is None:
            return x.mean((2, 3), keepdim=True)
        height, width = x.shape[2:]
        rows, columns = min(window_size, height), min(window_size, width)
        sums = F.pad(x.float().cumsum(2), (0, 0, 1, 0))
        sums = F.pad((sums[:, :, rows:] - sums[:, :, :-rows]).cumsum(3), (1, 0))
        mean = (sums[..., columns:] - sums[..., :-columns]) / (rows * columns)
        return F.pad(mean, ((columns - 1) // 2, columns // 2, (rows - 1) // 2, rows // 2), "replicate").to(x.dtype)


def convert_to_local_windows(network: nn.Module, run_probe: Callable[[], object], patch_over_probe: int) -> None:
    """Set each global layer's window. `run_probe` runs `network` on 1 / `patch_over_probe` of its patch size."""
    layers = [module for module in network.modules() if isinstance(module, GlobalLayer)]
    for layer in layers:
        layer.patch_over_probe = patch_over_probe
    if layers:
        run_probe()
