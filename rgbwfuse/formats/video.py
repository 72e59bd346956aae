"""Read RGB video and write `.mp4` previews, through PyAV, which is imported on first use."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

import cv2
import numpy as np

from rgbwfuse.arrays import Array
from rgbwfuse.errors import RgbwError, prefix_errors
from rgbwfuse.formats.video_color import convert_frame, convert_to_bt709, set_bt709_tags
from rgbwfuse.progress import log
from rgbwfuse.sensor.levels import check_pixels
from rgbwfuse.storage.atomic_write import open_output_file
from rgbwfuse.storage.files import File, PathLike

if TYPE_CHECKING:
    from av import VideoStream
    from av.container import InputContainer, OutputContainer

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".y4m")
_UNDECODABLE = "cannot be decoded as a video"
_INPUT_OPTIONS = {"protocol_whitelist": "none"}  # so that a playlist cannot open other files or URLs
_MICROSECOND = 1e-6  # the unit of a container's duration
_DURATION_TOLERANCE_FRAMES = 2
_CODEC = "libvpx-vp9"  # browsers play it without proprietary decoders, and its encoder is not under the GPL
_ENCODER_OPTIONS = {"crf": "20", "b": "0", "deadline": "realtime", "cpu-used": "8", "row-mt": "1", "lag-in-frames": "0"}
_MAX_DIMENSION = 8190
_MIN_FPS, _MAX_FPS = 0.1, 1000
_MAX_FPS_DENOMINATOR = 1001  # of the NTSC rates


@contextmanager
def _open_video(file: File) -> Iterator[tuple[InputContainer, VideoStream]]:
    """Yield the container and its main video stream. Errors inside the block are prefixed with `file`."""
    import av

    if file.member:
        raise RgbwError(f"{file}: a video cannot be read inside a zip; unpack it")
    with file.open() as content:
        try:
            with av.open(content, "r", container_options=_INPUT_OPTIONS) as container:
                stream = container.streams.best("video")
                if not isinstance(stream, av.VideoStream) or stream.cctx is None:
                    raise RgbwError(_UNDECODABLE)
                check_pixels(stream.cctx.height, stream.cctx.width)
                yield container, stream
        except (av.FFmpegError, OSError) as error:  # FFmpeg seeks before the start of an empty file
            raise RgbwError(_UNDECODABLE) from error


def read_frame_count(source: File | PathLike) -> int:
    """Return a video's frame count without decoding it, and log it if the file ends before its stated duration.

    The packets are counted, because a header's count is absent or wrong with a variable frame rate or an edit list.
    """
    import av

    file, frame_count, end_seconds, end_index = File.of(source), 0, 0.0, 0
    with _open_video(file) as (container, stream):
        with suppress(av.FFmpegError):
            for packet in container.demux():
                if packet.pts is not None and packet.time_base:
                    end_seconds = max(end_seconds, float((packet.pts + (packet.duration or 0)) * packet.time_base))
                if packet.stream is stream and packet.size and not packet.is_discard:
                    frame_count, end_index = frame_count + 1, (packet.dts or 0) + 1
        if container.format.name == "avi":  # timestamps are frame indices, and FFmpeg shortens a truncated duration
            return frame_count + max(stream.frames - end_index, 0)
        stated_seconds = (container.duration or 0) * _MICROSECOND
        if frame_count and stated_seconds > end_seconds * (1 + _DURATION_TOLERANCE_FRAMES / frame_count):
            log.info("%s: states a duration of %.2f s, but ends at %.2f s.", file, stated_seconds, end_seconds)
    return frame_count


def read_video(file: File) -> Iterator[Array]:
    """Yield a video's upright frames as `convert_frame` returns them, up to any damage. Raise if it has none.

    A screen or call recording can change its resolution, so every frame is resized to the first one's.
    """
    import av

    with _open_video(file) as (container, stream):
        stream.cctx.thread_type = "AUTO"
        first_shape = None
        with suppress(av.FFmpegError):
            for frame in container.decode(stream):
                check_pixels(frame.height, frame.width)
                image = np.ascontiguousarray(np.rot90(convert_frame(frame), round(frame.rotation / 90)))
                first_shape = first_shape or image.shape
                yield image if image.shape == first_shape else cv2.resize(image, first_shape[1::-1])
        if first_shape is None:
            raise RgbwError(_UNDECODABLE)


def check_fps(fps: float) -> None:
    if not _MIN_FPS <= fps <= _MAX_FPS:
        raise RgbwError(f"`fps` must lie between {_MIN_FPS} and {_MAX_FPS}, not {fps}")


def _add_preview_stream(container: OutputContainer, size: tuple[int, int], fps: float) -> VideoStream:
    rate = Fraction(fps).limit_denominator(_MAX_FPS_DENOMINATOR)
    stream = cast("VideoStream", container.add_stream(_CODEC, rate, _ENCODER_OPTIONS))
    stream.cctx.width, stream.cctx.height = size
    set_bt709_tags(stream.cctx)
    return stream


@contextmanager
def open_output_video(
    path: PathLike, size: tuple[int, int], fps: float, force: bool
) -> Iterator[Callable[[Array], None]]:
    """Yield a function that appends an (H, W, 3) uint8 BGR frame. The `.mp4` appears at `path` when the block ends."""
    import av

    if max(size) > _MAX_DIMENSION:
        raise RgbwError(f"{path}: a side of {max(size)} is over the limit of {_MAX_DIMENSION}; fuse to a directory")
    convert_write_errors = partial(prefix_errors, path, av.FFmpegError, cause="cannot be written")
    with open_output_file(Path(path), force) as staging_path:
        container = av.open(staging_path, "w", format="mp4", container_options={"movflags": "+faststart"})
        try:
            stream = _add_preview_stream(container, size, fps)

            def append_frame(image: Array) -> None:
                with convert_write_errors():
                    container.mux(stream.encode(convert_to_bt709(image)))

            yield append_frame
            with convert_write_errors():
                container.mux(stream.encode())
                container.close()
        finally:
            with suppress(av.FFmpegError):  # after an earlier error, which is the one to report
                container.close()
