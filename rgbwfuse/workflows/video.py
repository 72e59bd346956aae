"""Fuse clips, into frames or into a preview."""

from collections.abc import Callable, Generator, Sequence
from functools import partial
from pathlib import Path

from rgbwfuse.arrays import RawImage
from rgbwfuse.datasets.camera_listing import find_camera_raws
from rgbwfuse.datasets.clip_files import Clip, ClipCollection, find_clips
from rgbwfuse.datasets.color_profiles import ColorProfileLookup
from rgbwfuse.datasets.gains import Gain
from rgbwfuse.datasets.manifest import MANIFEST_NAME
from rgbwfuse.datasets.naming import format_result_name
from rgbwfuse.datasets.sensor_resolution import SensorLike, apply_skip_cfa_check
from rgbwfuse.datasets.submission_writer import check_gain_is_unstated
from rgbwfuse.datasets.summary import describe_noise, log_summary
from rgbwfuse.errors import RgbwError
from rgbwfuse.formats.camera_raw import RAW_SUFFIXES
from rgbwfuse.formats.raw import DUMP_SUFFIXES, PLANE_SUFFIXES, encode_bin
from rgbwfuse.formats.video import VIDEO_SUFFIXES, check_fps, open_output_video
from rgbwfuse.inference.batch import Timings, time_fusion, write_submission
from rgbwfuse.inference.camera_batch import CameraBatch
from rgbwfuse.inference.fuser import Noise, check_gain_is_used
from rgbwfuse.inference.loading import Method, load_fuser
from rgbwfuse.inference.stream import Stream
from rgbwfuse.isp.preview import render_preview
from rgbwfuse.progress import format_count, log, track_progress
from rgbwfuse.runtime.device import Device
from rgbwfuse.runtime.distributed import DistributedContext
from rgbwfuse.runtime.prefetch import read_ahead, write_behind
from rgbwfuse.sensor.color import ColorProfile
from rgbwfuse.sensor.frame import Frame
from rgbwfuse.sensor.noise import NoiseModel
from rgbwfuse.sensor.sensor import Sensor
from rgbwfuse.storage.atomic_write import write_file
from rgbwfuse.storage.files import PathLike, as_paths
from rgbwfuse.storage.inputs import track_inputs

DEFAULT_FPS = 30.0
_FILE_SUFFIXES = (*DUMP_SUFFIXES, *PLANE_SUFFIXES, *RAW_SUFFIXES, *VIDEO_SUFFIXES, ".npz", ".gif")
type _Write = Callable[[Clip, str, RawImage, Sensor], None]
type _FuseClips = Callable[[Sequence[Clip], _Write], Timings]


def _check_output(out: PathLike, info: PathLike | None, fps: float | None) -> bool:
    """Raise for options that do not apply to `out`, and return whether it is a preview."""
    suffix = Path(out).suffix.lower()
    if suffix == ".mp4":
        check_fps(DEFAULT_FPS if fps is None else fps)
        return True
    if suffix in _FILE_SUFFIXES:
        raise RgbwError(f"{out}: a clip fuses to a directory or .zip of frames, or to an .mp4 preview")
    for option, value in {"info": info, "fps": fps}.items():
        if value is not None:
            raise RgbwError(f"`{option}` is for a preview, so it needs an `out` that ends in .mp4")
    return False


def _fuse_clips(stream: Stream, uses_gain: bool, default_gain: Gain, clips: Sequence[Clip], write: _Write) -> Timings:
    """Call `write` with each clip, result name, result and sensor in order. Return each fusion time in seconds."""

    def read_frames() -> Generator[Frame]:
        for clip in clips:
            yield from clip.read_frames()

    timings: Timings = {}
    jobs = [(clip, record) for clip in clips for record in clip.records]
    with read_ahead(read_frames()) as frames, write_behind(write) as enqueue:
        for (clip, record), frame in zip(track_progress(jobs, "Fusing"), frames, strict=True):
            name = format_result_name(record.scene, record.gain)
            gain = default_gain if record.gain is None else record.gain
            if record is clip.records[0]:
                stream.reset()
            fused, timings[name] = time_fusion(partial(stream.fuse, frame, gain=gain if uses_gain else None))
            enqueue(clip, name, fused, clip.sensor.get_output_sensor(gain))
    return timings


def _prepare_fusion(collection: ClipCollection, method: Method, noise: Noise, gain: float | None) -> _FuseClips:
    """Validate the options, log the summary line, and return `_fuse_clips` bound to a new stream."""
    sensor, records = collection.sensor, collection.records
    gains = [record.gain for record in records]
    check_gain_is_used(gain, noise, sensor)
    check_gain_is_unstated(gain, gains)
    stream = Stream(method, sensor, noise=noise, gain=gain)
    clip_count = len(collection.clips)
    origin, noise_source = collection.sensor_origin, describe_noise(noise, sensor)
    log_summary(sensor, origin, len(records), clip_count=clip_count, gains=[gain, *gains], noise=noise_source)
    if 1 < clip_count == len(records):
        log.info("Every clip has one frame; to declare longer clips, list the frames in %s", MANIFEST_NAME)
    has_noise_profile = not isinstance(noise, NoiseModel) and (noise or sensor.noise) is not None
    return partial(_fuse_clips, stream, has_noise_profile or sensor.has_black_by_gain, gain)


def _get_preview_size(clips: Sequence[Clip], out: PathLike) -> tuple[int, int]:
    sizes = {next(clip.read_frames()).planes[0].shape[::-1]: clip.records[0].scene for clip in clips}
    if len(sizes) > 1:
        listed_sizes = ", ".join(f"{scene} is {width}x{height}" for (width, height), scene in sizes.items())
        raise RgbwError(f"{out}: a preview has one size, but {listed_sizes}; give one clip at a time")
    ((width, height),) = sizes
    return width, height


def _write_preview(
    clips: Sequence[Clip],
    fuse_clips: _FuseClips,
    colors: ColorProfileLookup | ColorProfile,
    out: PathLike,
    fps: float,
    force: bool,
) -> Timings:
    profiles: dict[str, ColorProfile] = {}
    with open_output_video(out, _get_preview_size(clips, out), fps, force) as add_image:
        if len(clips) > 1:
            log.info("The preview shows %s in turn; `gains` selects among gains.", format_count(len(clips), "clip"))

        def render_frame(clip: Clip, name: str, fused: RawImage, sensor: Sensor) -> None:
            scene = clip.color_scene
            if scene not in profiles:
                profiles[scene] = (
                    colors.get_profile(scene, fused, sensor) if isinstance(colors, ColorProfileLookup) else colors
                )
            add_image(render_preview(fused, profiles[scene], sensor))

        return fuse_clips(clips, render_frame)


@track_inputs()
def fuse_video(
    inputs: PathLike | Sequence[PathLike],
    out: PathLike,
    method: Method = "live",
    *,
    sensor: SensorLike = None,
    gains: Sequence[float] | None = None,
    noise: Noise = None,
    gain: float | None = None,
    info: PathLike | None = None,
    fps: float | None = None,
    device: Device = None,
    force: bool = False,
    skip_cfa_check: bool = False,
) -> dict[str, float]:
    """Fuse clips in order through a `Stream`, which is reset at each clip. Only a few frames are in memory.

    Args:
        inputs: A directory or zip of numbered frames, a dump of many mosaics, or an `.npz`; or a directory or dump of
            Bayer frames and then one of white frames. Numbered camera raws give one DNG each.
        out: A directory or `.zip` for one `.bin` for each frame, or an `.mp4` for a preview.
        method: As for `Stream`.
        sensor: By default that of a `sensor.toml` with the frames, or else the challenge's.
        gains: The gains to fuse from a directory, in dB. By default all.
        noise: A `NoiseModel`, or a profile as `read_noise` takes it. By default the sensor's, or else estimated.
        gain: In dB, to select from a noise profile for frames whose names state none.
        info: The preview's color profile, as for `view`. That of a clip's first frame applies to the whole clip.
        fps: The preview's frame rate. By default 30.
        device: By default CUDA if present, else the CPU.
        force: Replace an earlier result.
        skip_cfa_check: Do not compare pixel statistics with the sensor's CFA pattern.

    Returns:
        The seconds that each frame took to fuse, by the name that it has in a directory.

    Example:
        >>> list(fuse_video(["B.bin", "C.bin"], "frames", "classical"))  # dumps of one frame
        ['B_frame000001.bin']
    """
    paths = as_paths(inputs)
    is_preview = _check_output(out, info, fps)
    fps = fps or DEFAULT_FPS
    fuser = load_fuser(method, device=device)
    run_on_main_process = DistributedContext.join(fuser.device).run_on_main_process
    if listing := find_camera_raws(paths, out, sensor, gains, gain):
        if info:
            raise RgbwError(f"{paths[0]}: holds camera raws, which state their own colors, so `info` cannot apply")
        batch = CameraBatch(listing, fuser, noise, device, is_video=True)
        if is_preview:
            return run_on_main_process(partial(batch.write_preview, out, fps, force))
        return batch.write_dngs(out, force)
    collection = find_clips(paths, apply_skip_cfa_check(sensor, skip_cfa_check), gains)
    fuse_clips = _prepare_fusion(collection, fuser, noise, gain)
    if is_preview:
        scenes = [clip.color_scene for clip in collection.clips]
        colors = (None if info else collection.profile) or ColorProfileLookup(paths[0], collection.files, info, scenes)
        return run_on_main_process(partial(_write_preview, collection.clips, fuse_clips, colors, out, fps, force))

    def fuse_shard(context: DistributedContext, directory: Path) -> Timings:
        def write_frame(clip: Clip, name: str, fused: RawImage, sensor: Sensor) -> None:
            write_file(directory / name, encode_bin(fused, sensor.levels))

        return fuse_clips(context.shard(collection.clips), write_frame)

    scenes = [record.scene for record in collection.records]
    return write_submission(fuse_shard, collection.records, scenes, collection.sensor, gain, out, fuser.device, force)
