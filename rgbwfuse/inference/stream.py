"""Fuse the frames of a video sequentially."""

import weakref
from contextlib import ExitStack
from functools import partial

from rgbwfuse.arrays import ArrayOrTensor
from rgbwfuse.estimation.correction import detect_frame_white_level, replace_white_level
from rgbwfuse.estimation.neighbors import get_signal_planes
from rgbwfuse.estimation.noise_tracker import NoiseTracker
from rgbwfuse.formats.noise_json import read_noise
from rgbwfuse.inference.fuser import Noise, apply_declared_noise, build_frame, run_fuser
from rgbwfuse.inference.history import History
from rgbwfuse.inference.loading import Method, load_fuser, resolve_fuser
from rgbwfuse.inference.mean_correction import denoise_unbiased
from rgbwfuse.inference.planes import convert_like_input, move_frame
from rgbwfuse.inference.protocol import BaseFuser
from rgbwfuse.runtime.buffers import enable_buffer_pool
from rgbwfuse.runtime.device import Device
from rgbwfuse.sensor.frame import Frame
from rgbwfuse.sensor.noise import NoiseModel, NoiseProfile
from rgbwfuse.sensor.sensor import Sensor


class Stream:
    """The implementation of `rgbwfuse.Stream`, for a resolved `sensor`."""

    def __init__(
        self,
        method: Method = "live",
        sensor: Sensor | None = None,
        *,
        noise: Noise = None,
        gain: float | None = None,
        device: Device = None,
        skip_cfa_check: bool = False,
    ) -> None:
        self._fuser = load_fuser(method, device=device)
        self._sensor, self._gain, self._skip_cfa_check = sensor, gain, skip_cfa_check
        self._noise = noise if isinstance(noise, NoiseModel | NoiseProfile | None) else read_noise(noise)
        exit_stack = ExitStack()
        exit_stack.enter_context(enable_buffer_pool())
        weakref.finalize(self, exit_stack.close)
        self.reset()

    def reset(self) -> None:
        """Discard the history and the noise estimate."""
        self._history, self._tracker = History(), NoiseTracker()
        self._layout: tuple[Sensor, tuple[int, ...]] | None = None
        self._white_level = 0  # none is detected yet

    def fuse(
        self, bayer: ArrayOrTensor | Frame, white: ArrayOrTensor | None = None, *, gain: float | None = None
    ) -> ArrayOrTensor:
        """Return the next fused frame.

        Args:
            bayer: (H, W) raw values of a binned Bayer frame or of a mosaic, as an array or tensor; or a frame from
                `read_frame`.
            white: (H, W) raw values of the white frame that goes with a Bayer frame.
            gain: This frame's gain in dB, for a noise profile or black levels. By default the stream's.

        Returns:
            New uint16 raw values with the pattern and levels of `sensor.get_output_sensor(gain)`.
            They are a tensor on the device of `bayer` if that is a tensor, and otherwise an array.
        """
        frame = build_frame(bayer, white, self._sensor, check_cfa=False)
        layout = frame.sensor, frame.planes[0].shape
        if layout != self._layout:
            frame = build_frame(bayer, white, self._sensor, check_cfa=not self._skip_cfa_check)
        fuser = resolve_fuser(self._fuser, frame.sensor).select_for_frame(frame)
        frame = move_frame(frame, fuser.frame_device)
        frame = apply_declared_noise(frame, self._noise, self._gain if gain is None else gain, fuser)
        if layout != self._layout:  # only now, so that a rejected frame leaves the history intact
            self.reset()
            self._layout = layout
        fused = self._fuse_next(fuser, frame) if fuser.is_stateful else run_fuser(fuser, frame)
        return convert_like_input(fused, bayer)

    def _fuse_next(self, fuser: BaseFuser, frame: Frame) -> ArrayOrTensor:
        frame = self._apply_white_level(frame)
        frame = frame.with_noise(frame.noise or self._tracker(frame))
        return denoise_unbiased(partial(fuser.fuse_next, history=self._history), frame)

    def _apply_white_level(self, frame: Frame) -> Frame:
        """Return `frame` with the level at which the clip saturates, which holds until a pixel exceeds it."""
        previous = self._white_level
        if 0 < previous < frame.levels.white and all(plane.max() <= previous for plane in get_signal_planes(frame)):
            return replace_white_level(frame, previous)
        self._white_level = detect_frame_white_level(frame)
        if self._white_level != previous:  # the state is normalized by the white level
            self._history, self._tracker = History(), NoiseTracker()
        return replace_white_level(frame, self._white_level)
