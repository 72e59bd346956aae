"""Live: the network for video. It is causal, and with no history it is a small `lite`.

Its state is a running mean of the stabilized planes. A small gate weights that mean for each block, and the U-Net
denoises the new mean given the current frame. No output is fed back, so errors cannot accumulate.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from rgbwfuse.kernels.convolution import Conv3x3
from rgbwfuse.kernels.pointwise import fuse_pointwise
from rgbwfuse.networks.layers import stabilized
from rgbwfuse.networks.layers.stabilized import BLOCK_SIZE, CONTEXT_PLANE_COUNT, PLANE_COUNT, StabilizedFrame
from rgbwfuse.networks.lite import LiteConfig, StabilizedNetwork, compute_coarse_details
from rgbwfuse.runtime.device import disable_autocast

_MAX_DECAY = 6 / 7  # an effective length of 13 frames, about that of a training clip
_GATE_WIDTH = 16


class RecurrentState(NamedTuple):
    """The running mean of the stabilized planes, and each block's effective frame count. Zeros mean no history."""

    mean: Tensor
    frames: Tensor

    @staticmethod
    def create_empty(height: int, width: int) -> RecurrentState:
        """Return a state without history, for one frame of this size on the CPU."""
        stride = 2 * BLOCK_SIZE
        shapes = (1, PLANE_COUNT, height // 2, width // 2), (1, 1, height // stride, width // stride)
        return RecurrentState(*(torch.zeros(shape, dtype=torch.float32, device="cpu") for shape in shapes))


type AlignFunction = Callable[[StabilizedFrame, RecurrentState], RecurrentState]


def _compute_log_energy(energy: Tensor) -> Tensor:
    """Return a log energy that is near 0 for unit noise, and finite for zero."""
    return (energy + 0.1).log()


@fuse_pointwise(BLOCK_SIZE)
def _compute_gate_features(level: Tensor, mean: Tensor, past: Tensor, frames: Tensor) -> Tensor:
    """Return the gate's features for each block: its change, relative to the change expected from noise alone."""
    change, confidence = level - past, frames / (frames + 1)
    shift = stabilized.compute_block_means(change) * confidence.sqrt() * BLOCK_SIZE
    energy = stabilized.compute_block_means(change.square()) * confidence
    # Small motion is harmless where the history has no texture.
    variance = stabilized.compute_block_means(past.square()) - stabilized.compute_block_means(past).square()
    texture = stabilized.compute_white_mean(variance).clip(0, None) * frames
    planes = [
        stabilized.apply_soft_clip(shift),
        stabilized.apply_soft_clip(stabilized.compute_white_mean(shift) * 2).abs(),
        stabilized.apply_soft_clip((stabilized.compute_bayer_mean(shift.square()) + 1e-3).sqrt()),
        _compute_log_energy(stabilized.compute_bayer_mean(energy)) * 2,
        _compute_log_energy(stabilized.compute_white_mean(energy)) * 2,
        (texture + 0.5).log() / 2,
        (frames + 1).log() - 1,
        confidence,
        stabilized.compute_brightness(mean),
    ]
    return torch.cat(planes, 1)


@fuse_pointwise(BLOCK_SIZE)
def _update_running_mean(
    level: Tensor, past: Tensor, frames: Tensor, history_weight: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the new state and its block means. Where `history_weight` is 1, all frames have equal weight."""
    decay = history_weight * (frames / (frames + 1)).clip(None, _MAX_DECAY)
    merged = level + (past - level) * stabilized.upsample_nearest(decay)
    variance = (1 - decay).square() + decay.square() / frames.clip(1, None)
    return merged, 1 / variance, stabilized.compute_block_means(merged)


@fuse_pointwise(BLOCK_SIZE)
def _encode(
    level: Tensor,
    mean: Tensor,
    negative_mean: Tensor,
    merged: Tensor,
    frames: Tensor,
    merged_mean: Tensor,
    middle: Tensor,
    conditioning: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return `lite`'s encoding of the running mean, followed by the current frame's difference from it."""
    smooth, scale = stabilized.upsample_bilinear(merged_mean), frames.sqrt()
    innovation, shift = level - merged, (mean - merged_mean) * BLOCK_SIZE
    detail = stabilized.compute_guided_detail((merged - smooth) * stabilized.upsample_nearest(scale), smooth)
    fine = [detail, stabilized.apply_soft_clip(innovation)]
    blocks = [
        stabilized.compute_guided_detail(middle, merged_mean),
        stabilized.compute_context_features(merged_mean, negative_mean, conditioning),
        stabilized.apply_soft_clip(torch.cat([shift[:, :4], stabilized.compute_white_mean(shift) * 2], 1)),
        frames.log() - 1,
        2 / scale - 1,
        _compute_log_energy(stabilized.compute_white_mean(stabilized.compute_block_means(innovation.square()))),
    ]
    return torch.cat(fine, 1), torch.cat(blocks, 1)


@fuse_pointwise(BLOCK_SIZE)
def _decode(
    level: Tensor,
    mean: Tensor,
    merged: Tensor,
    frames: Tensor,
    merged_mean: Tensor,
    output: Tensor,
    weights: Tensor,
    conditioning: Tensor,
) -> Tensor:
    """Return the Bayer frame. The last four planes of `output` blend toward the current frame to remove ghosting."""
    estimate = stabilized.reconstruct_bayer(merged, merged_mean, output, stabilized.upsample_nearest(1 / frames.sqrt()))
    deghosted = estimate + (level - merged)[:, :4] * (output[:, 12:] + 0.1).clip(0, 1)
    return stabilized.to_bayer(level, mean, deghosted, weights, conditioning)


class _Merged(NamedTuple):
    """A `RecurrentState`, and the block means of its mean."""

    mean: Tensor
    frames: Tensor
    block_means: Tensor


class Live(StabilizedNetwork):
    SIZES: ClassVar = {"small": LiteConfig(widths=(32, 48, 64), encoders=(2, 2, 4), decoders=(2, 2), gated=False)}
    tile = 1216
    halo = 32
    takes_state = True

    def __init__(self, config: LiteConfig) -> None:
        super().__init__(config, (2 * PLANE_COUNT, 2 * PLANE_COUNT + CONTEXT_PLANE_COUNT, PLANE_COUNT), 16)
        hidden = (Conv3x3(_GATE_WIDTH, _GATE_WIDTH, relu=True) for _ in range(3))
        self.gate = nn.Sequential(*hidden, Conv3x3(_GATE_WIDTH, 1))

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compile the per-frame stages separately. The time to compile `forward` would grow with the clip length."""
        for name in ("compute_stabilized_frame", "_merge_history", "_denoise"):
            setattr(self, name, torch.compile(getattr(self, name), *args, **kwargs))

    def _merge(self, frame: StabilizedFrame, past: RecurrentState | None) -> _Merged:
        if past is None:
            return _Merged(frame.level, torch.ones_like(frame.mean[:, :1]), frame.mean)
        return self._merge_history(frame, past)

    def _merge_history(self, frame: StabilizedFrame, past: RecurrentState) -> _Merged:
        # The gate is recurrent and tiny, so mixed precision training leaves it in float32.
        with disable_autocast(frame.level.device) if self.training else nullcontext():
            gate_logits = self.gate(_compute_gate_features(frame.level, frame.mean, *past)).float()
        history_weight = (gate_logits.sigmoid() * 1.1 - 0.05).clip(0, 1)  # reaches exactly 0 at a scene cut
        return _Merged(*_update_running_mean(frame.level, *past, history_weight))

    def _denoise(self, frame: StabilizedFrame, merged: _Merged, conditioning: Tensor) -> Tensor:
        middle, coarse = compute_coarse_details(merged.block_means, merged.frames.sqrt())
        output = self.core(*_encode(*frame, *merged, middle, conditioning), coarse).float()
        return _decode(frame.level, frame.mean, *merged, output, self.compute_blend_weights(conditioning), conditioning)

    def step(
        self,
        bayer: Tensor,
        white: Tensor,
        noise: Tensor,
        grain: Tensor,
        past: RecurrentState | None,
        align: AlignFunction | None = None,
    ) -> tuple[Tensor, RecurrentState]:
        """Return one frame's output and the next state. `align` registers `past` to this frame."""
        conditioning = stabilized.pack_noise_conditioning(noise, grain)
        frame = self.compute_stabilized_frame(bayer, white, conditioning)
        merged = self._merge(frame, align(frame, past) if align and past else past)
        return self._denoise(frame, merged, conditioning), RecurrentState(merged.mean, merged.frames)

    def forward(
        self, bayer: Tensor, white: Tensor, noise: Tensor, grain: Tensor, frame_indices: Sequence[int] = (0,)
    ) -> Tensor:
        """Return the outputs at `frame_indices` of (N, T, H, W) clips. The U-Net runs only on those frames."""
        conditioning = stabilized.pack_noise_conditioning(noise, grain)
        past, frames, merges = None, [], []
        for index in range(max(frame_indices) + 1):
            current = slice(index, index + 1)
            frames.append(self.compute_stabilized_frame(bayer[:, current], white[:, current], conditioning))
            merges.append(self._merge(frames[-1], past))
            past = RecurrentState(merges[-1].mean, merges[-1].frames)
        if len(frame_indices) == 1:
            return self._denoise(frames[-1], merges[-1], conditioning)
        frame, merged = (
            map(torch.cat, zip(*(parts[index] for index in frame_indices), strict=True)) for parts in (frames, merges)
        )
        conditioning = conditioning.repeat(len(frame_indices), 1, 1, 1)
        results = self._denoise(StabilizedFrame(*frame), _Merged(*merged), conditioning)
        return torch.cat(results.chunk(len(frame_indices)), 1)
