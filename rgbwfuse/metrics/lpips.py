"""LPIPS version 0.1 (Zhang et al. 2018), with the calibrated heads of the `lpips` package."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rgbwfuse.arrays import RgbImage
from rgbwfuse.formats.tensors import load_weights, read_packaged
from rgbwfuse.kernels.convolution import Conv3x3, apply_conv2d
from rgbwfuse.metrics.reduction import sum_over_tiles
from rgbwfuse.runtime.construction import skip_weight_allocation
from rgbwfuse.runtime.device import disable_inference_mode
from rgbwfuse.runtime.eager import is_eager_inference
from rgbwfuse.runtime.tiling import Tile, split_into_tiles
from rgbwfuse.runtime.transfer import upload_image

MIN_LPIPS_SIZE = 32
LAYER_COUNT = 5  # whose features are compared
_SHIFT, _SCALE = (-0.030, -0.088, -0.188), (0.458, 0.448, 0.450)
# By backbone: the index and the stride of each layer whose output is compared.
_TAP_STRIDES = {"alex": {1: 4, 4: 8, 6: 16, 8: 16, 10: 16}, "vgg": {2: 1, 7: 2, 14: 4, 21: 8, 28: 16}}
_TILE_SIZE_AND_HALO = {"alex": (1216, 96), "vgg": (448, 96)}
_BYTES_PER_PIXEL = {"alex": 120, "vgg": 1300}  # of a tile: the target's features and a prediction's widest layers
_STRIP_FLOATS = 2**17  # of features compared at once on the CPU


class _AlexNetConv1(nn.Conv2d):
    """11x11 with stride 4, then ReLU. On packed 4x4 blocks it is a 3x3 filter, which the Winograd kernels support."""

    def __init__(self) -> None:
        super().__init__(3, 64, 11, 4, 2)

    def forward(self, x: Tensor) -> Tensor:
        if not is_eager_inference(x):
            return super().forward(x).relu_()
        bottom, right = (3 - (length + 5) % 4 for length in x.shape[2:])  # to the end of the last filter's third block
        packed, weight = _pack_blocks(F.pad(x, (2, right, 2, bottom))), _pack_blocks(F.pad(self.weight, (0, 1, 0, 1)))
        return apply_conv2d(packed, weight, self.bias, relu=True)[:, :, 1:-1, 1:-1]


def _pack_blocks(x: Tensor) -> Tensor:
    """Return (N, C, H, W) `x` as channels-last (N, 16 C, H / 4, W / 4)."""
    return x.unflatten(3, (-1, 4)).unflatten(2, (-1, 4)).permute(0, 2, 4, 3, 5, 1).flatten(3).permute(0, 3, 1, 2)


class _AlexNetConv2(nn.Conv2d):
    """5x5, then ReLU."""

    def __init__(self) -> None:
        super().__init__(64, 192, 5, padding=2)

    def forward(self, x: Tensor) -> Tensor:
        return apply_conv2d(x, self.weight, self.bias, relu=True)


def build_layers(backbone: str) -> list[nn.Module]:
    """Return the layers at torchvision's indices. `nn.Identity` replaces each ReLU that is fused into a convolution."""

    def make_conv(inputs: int, outputs: int) -> list[nn.Module]:
        return [Conv3x3(inputs, outputs, relu=True), nn.Identity()]

    if backbone == "alex":
        layers = [_AlexNetConv1(), nn.Identity(), nn.MaxPool2d(3, 2)]
        layers += [_AlexNetConv2(), nn.Identity(), nn.MaxPool2d(3, 2)]
        return layers + make_conv(192, 384) + make_conv(384, 256) + make_conv(256, 256)
    layers, inputs = [], 3
    for width, depth in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(depth):
            layers, inputs = layers + make_conv(inputs, width), width
        layers.append(nn.MaxPool2d(2))
    return layers[:-1]


def _make_standardization() -> Tensor:
    """Return (2, 3, 1, 1): the factor and the offset that map an image in 0..1 to the backbone's input."""
    shift, scale = torch.tensor([_SHIFT, _SCALE], dtype=torch.float32, device="cpu")[..., None, None]
    return torch.stack([2 / scale, (1 + shift) / scale])


def _normalize(image: Tensor, standardization: Tensor) -> Tensor:
    return (image * standardization[0]).sub_(standardization[1])


def _normalize_render(image: Tensor, standardization: Tensor) -> Tensor:
    """Return `_normalize` of (N, 3, H, W) in 0..255. It works on interleaved rows, which a CPU can vectorize."""
    factors, offsets = standardization.flatten(1).repeat(1, image.shape[3])
    rows = image.permute(0, 2, 3, 1).flatten(2).to(torch.float32, copy=True)
    return rows.mul_(factors / 255).sub_(offsets).unflatten(2, (-1, 3)).permute(0, 3, 1, 2)


def _compute_distance_map(predicted: Tensor, expected: Tensor, head: Tensor) -> Tensor:
    """Return the squared distance, weighted by `head`, between (..., C) features normalized to unit length."""
    predicted_norm = torch.linalg.vector_norm(predicted, dim=-1, keepdim=True) + 1e-10
    expected_norm = torch.linalg.vector_norm(expected, dim=-1, keepdim=True) + 1e-10
    return (predicted / predicted_norm).addcdiv_(expected, expected_norm, value=-1).square_() @ head


def _sum_distances(predicted: Tensor, expected: Tensor, head: Tensor) -> Tensor:
    """Return (2, N): the sum of the distances between (N, H, W, C) features, and the number of positions."""
    row_floats = max(predicted.shape[2:].numel(), 1)
    row_count = _STRIP_FLOATS // row_floats + 1 if predicted.is_cpu else max(predicted.shape[1], 1)
    strips = zip(predicted.split(row_count, 1), expected.split(row_count, 1), strict=True)
    distances = torch.cat([_compute_distance_map(*strip, head) for strip in strips], 1).flatten(1)
    return torch.stack([distances.sum(1), distances.new_full((len(distances),), distances.shape[1])])


class Lpips(nn.Module):
    """`backbone` is "alex" or "vgg"; `tensors` holds its convolutions under torchvision's names.

    With a `layer_count` below `LAYER_COUNT` the backbone ends early, and `tensors` need not hold the rest of it.
    """

    standardization: Tensor

    @disable_inference_mode()
    def __init__(self, backbone: str, tensors: Mapping[str, Tensor], layer_count: int = LAYER_COUNT) -> None:
        super().__init__()
        self.backbone, self._tap_indices = backbone, tuple(_TAP_STRIDES[backbone])[:layer_count]
        with skip_weight_allocation():
            features = nn.Sequential(*build_layers(backbone)).float()
        self.features = features[: self._tap_indices[-1] + 1]
        unused = features[len(self.features) :].state_dict(prefix="features.")
        load_weights(self, {name: tensor for name, tensor in tensors.items() if name not in unused})
        heads = read_packaged("lpips", f"lpips/weights/v0.1/{backbone}.pth")
        self.heads = nn.ParameterList(heads[f"lin{index}.model.1.weight"].flatten() for index in range(layer_count))
        self.requires_grad_(False).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.register_buffer("standardization", _make_standardization(), persistent=False)

    def _iterate_features(self, x: Tensor) -> Iterator[Tensor]:
        """Yield the (N, H, W, C) features of each compared layer for the normalized image `x`."""
        for index, layer in enumerate(self.features):
            x = layer(x)
            if index in self._tap_indices:
                yield x.permute(0, 2, 3, 1)

    def _extract_features(self, image: Tensor) -> list[Tensor]:
        """Return the features of (N, 3, H, W) in 0..1 in its own dtype. The backbone may have a narrower one."""
        x = _normalize(image, self.standardization).to(self.features[0].weight.dtype)  # type: ignore[arg-type]
        return [features.to(image.dtype) for features in self._iterate_features(x)]

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        """Return the (N) differentiable distances between (N, 3, H, W) images in 0..1."""
        layers = zip(self._extract_features(prediction), self._extract_features(target), self.heads, strict=True)
        return torch.stack([_compute_distance_map(*layer).mean((1, 2)) for layer in layers]).sum(0)

    def compute_render_distances(self, predictions: Sequence[Tensor], target: Tensor) -> Tensor:
        """Return the (len(predictions), N) distances between (N, 3, H, W) images in 0..255, of any size.

        Tiling is exact, and the features of `target` are computed once.
        """
        strides = _TAP_STRIDES[self.backbone].values()

        def iterate_tile_features(images: Tensor, tile: Tile) -> Iterator[Tensor]:
            layers = self._iterate_features(_normalize_render(images[..., *tile.outer], self.standardization))
            for layer, stride in zip(layers, strides, strict=True):
                rows, columns = (slice(span.start // stride, span.stop // stride) for span in tile.inner)
                yield layer[:, rows, columns]

        def sum_tile(tile: Tile) -> Tensor:
            expected = list(iterate_tile_features(target, tile))
            features = (iterate_tile_features(prediction, tile) for prediction in predictions)
            sums = [list(map(_sum_distances, layers, expected, self.heads, strict=True)) for layers in features]
            return torch.stack([torch.stack(layer_sums) for layer_sums in sums])

        tiles = split_into_tiles(target.shape[2:], *_TILE_SIZE_AND_HALO[self.backbone], 16)
        bytes_per_pixel = len(target) * _BYTES_PER_PIXEL[self.backbone]
        totals, position_counts = sum_over_tiles(sum_tile, tiles, target.device, bytes_per_pixel).unbind(2)
        return (totals / position_counts).sum(1)

    def compute_distances(self, predictions: Sequence[RgbImage], target: RgbImage) -> list[float]:
        """Return `compute_render_distances` of (H, W, 3) arrays."""
        *batches, target_batch = (upload_image(image, self.heads[0].device) for image in (*predictions, target))
        return self.compute_render_distances(batches, target_batch)[:, 0].tolist()
