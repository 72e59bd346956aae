"""Collect the backbone's inputs and output gradients on simulated frames, to calibrate int8 quantization."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rgbwfuse.onnx.graph import ExportWrapper
from rgbwfuse.onnx.metadata import NOISE
from rgbwfuse.sensor.color import GAMMA
from rgbwfuse.sensor.sensor import Sensor
from rgbwfuse.simulation.augmentation import Augmentation
from rgbwfuse.simulation.patch_dataset import PatchDataset
from rgbwfuse.simulation.sample_photos import locate_sample_photos
from rgbwfuse.simulation.sampling import Sampling
from rgbwfuse.simulation.sources import find_sources
from rgbwfuse.storage.files import PathLike

_PHOTOS = ("astronaut.png", "coffee.png", "chelsea.png", "rocket.jpg", "motorcycle_left.png", "page.png")
_GENERATED_IMAGE_COUNT = 2
_GAINS, _GAIN_SPREAD = (6, 18, 30, 42), 6  # dB; together they cover 0 to 48
_PATCH_SIZE, _STILL_COUNT = 96, 64
_CLIP_COUNT, _CLIP_FRAME_COUNT = 12, 6
_AUGMENTATION = Augmentation(
    flaw_chance=0.2, stuck=(0, 0.001), low_black=0.2, glints=0.1, darkness=0.05, swap_colours=0.25
)
_GAMMA_TOE = 0.01  # bounds the slope of the gamma curve at black
_MIN_SQUARED_ERROR = 1e-5  # 50 dB; a patch with a higher PSNR gets no higher weight


class CalibrationSample(NamedTuple):
    """The backbone's inputs for one patch, by name, and a gradient for its output. See `_compute_output_gradient`."""

    inputs: dict[str, Tensor]
    output_gradient: Tensor


def _build_patch_dataset(sensor: Sensor, data: Sequence[PathLike], frame_count: int) -> PatchDataset:
    """Return the calibration patches. A calibrated sensor, or a dataset with noisy frames, supplies the gains."""
    sampling = Sampling(
        patch=_PATCH_SIZE,
        frames=frame_count,
        gains=None if sensor.noise else _GAINS,
        gain_spread=_GAIN_SPREAD,
        generated=0 if data else _GENERATED_IMAGE_COUNT,
    )
    sources: Sequence[PathLike] = data or locate_sample_photos(*_PHOTOS)
    length = _STILL_COUNT if frame_count == 1 else _CLIP_COUNT
    return PatchDataset(find_sources(sources, sensor), sampling, _AUGMENTATION, length=length, sensor=sensor)


def _compute_output_gradient(fused: Tensor, target: Tensor, output: Tensor, generator: torch.Generator) -> Tensor:
    """Return the gradient at the backbone's `output` of a sum of the gamma-encoded `fused` pixels with random signs.

    It is scaled so that its square, times a small error variance, estimates the relative increase of the patch's MSE.
    """
    prediction, target = ((values.clip(0, 1) + _GAMMA_TOE) ** (1 / GAMMA) for values in (fused, target))
    squared_error = (prediction.detach() - target).square().mean() + _MIN_SQUARED_ERROR
    signs = torch.randint(2, fused.shape, generator=generator, device=fused.device) * 2 - 1
    return torch.autograd.grad(prediction, output, signs / (squared_error * fused.numel()).sqrt())[0]


def _iterate_samples(
    wrapper: ExportWrapper, clip: dict[str, Tensor], generator: torch.Generator
) -> Iterator[CalibrationSample]:
    state, output_count = wrapper.make_initial_state(_PATCH_SIZE, _PATCH_SIZE), len(wrapper.outputs)
    for target, *planes in zip(*(clip[name] for name in ("truth", *wrapper.model.plane_names)), strict=True):
        results = wrapper([*(plane[None, None].requires_grad_() for plane in planes), clip[NOISE][None], *state])
        state = [tensor.detach() for tensor in results[1:output_count]]
        inputs = dict(zip(wrapper.core_inputs, map(Tensor.detach, results[output_count:-1]), strict=True))
        yield CalibrationSample(inputs, _compute_output_gradient(results[0], target, results[-1], generator))


@torch.enable_grad()
def collect_calibration_samples(
    wrapper: ExportWrapper, sensor: Sensor, data: Sequence[PathLike]
) -> list[CalibrationSample]:
    """Return a sample for each patch of `data`, or else of scikit-image's and generated images.

    A stateful network always gets clips of the latter, since motion cannot be synthesized for every kind of `data`.
    """
    takes_state = wrapper.model.spec.takes_state
    samples: list[CalibrationSample] = []
    generator = torch.Generator().manual_seed(0)
    configurations = [(data, 1)] if data or not takes_state else []
    if takes_state:
        configurations.append(((), _CLIP_FRAME_COUNT))
    for sources, frame_count in configurations:
        patches = _build_patch_dataset(sensor, sources, frame_count)
        for index in range(len(patches)):
            samples += _iterate_samples(wrapper, patches[index], generator)
        patches.close()
    return samples
