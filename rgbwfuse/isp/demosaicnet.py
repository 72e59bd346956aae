"""DemosaicNet (Gharbi et al. 2016) with its author's weights, padded as the challenge pads it. Does not clip."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rgbwfuse.formats.tensors import load_weights, read_tensors
from rgbwfuse.kernels.convolution import Conv3x3, Conv3x3Stack, apply_projected_conv
from rgbwfuse.kernels.strided import StridedConv, TransposedConv2x2
from rgbwfuse.runtime.construction import skip_weight_allocation
from rgbwfuse.runtime.device import disable_inference_mode
from rgbwfuse.runtime.padding import pad_reflect
from rgbwfuse.sensor.pattern import BayerPattern

# The tensors of bayer.pth in the author's package demosaicnet 0.0.14, which cannot be installed from wheels alone.
WEIGHTS_PATH = Path(__file__).with_name("weights") / "demosaicnet.safetensors"
RECEPTIVE_RADIUS = 32  # pixels that one output depends on, in each direction
# Inference memory of a tile: 64 planes at a quarter of the area, some at full size, and a few threads' strips.
BYTES_PER_PIXEL = 210
_SITES = BayerPattern.GRBG.sites
_MIN_WEIGHT_MAGNITUDE = 1e-20  # inactive channels have weights near 1e-33, whose subnormal products are slow


class DemosaicNet(nn.Module):
    """(N, 1, H, W) GRBG to (N, 3, H, W)."""

    def __init__(self) -> None:
        super().__init__()
        self.pack_mosaic = StridedConv(1, 4, 2)
        self.convs = Conv3x3Stack(4, 64, depth=14)
        self.gate = Conv3x3(64, 128, relu=True, large_tiles=True)
        self.residual_predictor = StridedConv(64, 12)
        self.upsampler = TransposedConv2x2(12, 6)  # the first three planes stay zero, for the mosaic to be written into
        self.post_conv = Conv3x3(6, 64, relu=True)
        self.output = StridedConv(64, 3)

    def forward(self, mosaic: Tensor) -> Tensor:
        features = self.convs(self.pack_mosaic(mosaic))
        planes = self.upsampler(apply_projected_conv(features, self.gate, self.residual_predictor, gated=True))
        del features  # its buffer is then free for the next layer
        for row, column, color in _SITES:
            planes[:, color, row::2, column::2] = mosaic[:, 0, row::2, column::2]
        return apply_projected_conv(planes, self.post_conv, self.output)


def _convert_outer_layers(tensors: dict[str, Tensor]) -> None:
    """Convert, in place, the original weights for three sparse input planes and grouped upsampling to dense layers."""
    sparse = tensors["pack_mosaic.weight"]
    packing = sparse.new_zeros(4, 1, 2, 2)
    for row, column, color in _SITES:
        packing[:, 0, row, column] = sparse[:, color, row, column]
    grouped, upsampling = tensors["upsampler.weight"], sparse.new_zeros(12, 6, 2, 2)
    for channel in range(12):
        upsampling[channel, 3 + channel // 4] = grouped[channel, 0]
    tensors["pack_mosaic.weight"], tensors["upsampler.weight"] = packing, upsampling
    tensors["upsampler.bias"] = F.pad(tensors["upsampler.bias"], (3, 0))


@cache
@disable_inference_mode()
def load_demosaicnet(device: torch.device, dtype: torch.dtype = torch.float32) -> DemosaicNet:
    layers = {f"conv{index + 1}": f"convs.{index}" for index in range(14)} | {"conv15": "gate"}
    tensors = {}
    for name, tensor in read_tensors(WEIGHTS_PATH)[0].items():
        layer, parameter = name.split(".")[-2:]
        tensors[f"{layers.get(layer, layer)}.{parameter}"] = tensor.where(tensor.abs() > _MIN_WEIGHT_MAGNITUDE, 0)
    _convert_outer_layers(tensors)
    with skip_weight_allocation():
        network = DemosaicNet().float()
    load_weights(network, tensors)
    return network.requires_grad_(False).to(device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]


def _apply_network(mosaic: Tensor, network: DemosaicNet, top: int, left: int) -> Tensor:
    """Return the demosaiced `mosaic`, after padding it to GRBG by `top` rows and `left` columns.

    The padding is a reflection, except that RGGB and BGGR replicate their bottom or right edge.
    """
    if top and left:
        padded = pad_reflect(mosaic, 1, 1, 1, 1)
    else:
        padded = F.pad(pad_reflect(mosaic, top, 0, left, 0), (0, left, 0, top), "replicate")
    height, width = mosaic.shape[-2:]
    image = network(padded.to(network.output.weight.dtype))
    return image[..., top : top + height, left : left + width].to(mosaic.dtype)


def build_network_demosaic(
    pattern: BayerPattern, device: torch.device, dtype: torch.dtype
) -> Callable[[Tensor], Tensor]:
    """Return DemosaicNet as a function from (N, 1, H, W) to (N, 3, H, W). It computes in `dtype` internally."""
    top, left = pattern.offset_to(BayerPattern.GRBG)
    return partial(_apply_network, network=load_demosaicnet(device, dtype), top=top, left=left)
