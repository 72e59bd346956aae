"""Networks as users write them, which tests name as `tests.networks.user_networks:Class`."""

import torch
from torch import nn
from torch.nn import functional as F


class PackedUNet(nn.Module):
    """A raw denoiser with pooling and batch normalization. It does not store its constructor's arguments."""

    def __init__(self, in_channels=8, width=4):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(in_channels, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())
        self.middle = nn.Conv2d(width, width, 3, padding=1)
        self.decoder = nn.Conv2d(2 * width, 4, 1)

    def forward(self, x):
        skip = self.encoder(x)
        coarse = F.interpolate(self.middle(F.max_pool2d(skip, 2)), scale_factor=2)
        return x[:, :4] + 0.1 * self.decoder(torch.cat([skip, coarse], 1))


class UndeclaredNet(nn.Module):
    """It needs four planes, and does not declare that."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 1)

    def forward(self, x):
        return self.conv(x)


class BlockStack(nn.Module):
    def __init__(self, depth=1, width=8):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Conv2d(8, 8, 1) for _ in range(depth)))
        self.tail = nn.Sequential(nn.Conv2d(8, width, 1), nn.Conv2d(width, 4, 1))

    def forward(self, x):
        return self.tail(self.blocks(x))


def get_import_path(network_class):
    return f"{__name__}:{network_class.__name__}"


class LazyNetwork(BlockStack):
    def __init__(self):
        super().__init__()
        self.tail = nn.LazyConv2d(4, 1)


class ExtraStateNetwork(BlockStack):
    def get_extra_state(self):
        return {"version": 1}
