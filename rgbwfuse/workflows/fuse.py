"""Fuse files: a dataset into a submission, or one pair or mosaic into one frame."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from rgbwfuse.datasets.camera import read_camera_file
from rgbwfuse.datasets.camera_listing import find_camera_raws
from rgbwfuse.datasets.color_profiles import ColorProfileLookup
from rgbwfuse.datasets.dataset import Dataset, read_dataset
from rgbwfuse.datasets.frame_reader import build_record, read_planes, resolve_file_sensor
from rgbwfuse.datasets.gains import Gain, sort_gains
from rgbwfuse.datasets.naming import format_result_name
from rgbwfuse.datasets.records import FrameRecord
from rgbwfuse.datasets.selection import log_missing_gains, select_records
from rgbwfuse.datasets.sensor_resolution import SensorLike, apply_skip_cfa_check
from rgbwfuse.datasets.submission_writer import check_gain_is_unstated
from rgbwfuse.datasets.summary import describe_noise, log_summary
from rgbwfuse.errors import ErrorCollector, RgbwError
from rgbwfuse.formats.camera_raw import RAW_SUFFIXES
from rgbwfuse.formats.raw import Shape, encode_bin
from rgbwfuse.inference.batch import Timings, time_fusion, write_submission
from rgbwfuse.inference.camera import build_noisy_frame, describe_camera_noise, encode_camera_result
from rgbwfuse.inference.camera_batch import CameraBatch
from rgbwfuse.inference.display import encode_view
from rgbwfuse.inference.fuser import Noise, check_gain_is_used, check_grain, resolve_noise_model, run_fuser
from rgbwfuse.inference.loading import Method, resolve_fuser
from rgbwfuse.progress import track_progress
from rgbwfuse.runtime.device import Device
from rgbwfuse.runtime.distributed import DistributedContext
from rgbwfuse.runtime.frame_scheduler import map_frames
from rgbwfuse.sensor.sensor import Sensor
from rgbwfuse.storage.atomic_write import open_output_file, write_file
from rgbwfuse.storage.files import File, PathLike, as_paths
from rgbwfuse.storage.inputs import track_inputs


def _check_inputs(dataset: Dataset, gains: Sequence[Gain]) -> dict[str, Shape]:
    """Read every input at `gains`, raise all errors at once, and return the shape of each scene's result.

    A scene without any input is an error, except among loose dumps or where a manifest lists the frames.
    """
    has_manifest = any(record.index is not None for record in dataset.records)
    if has_manifest or dataset.input_gains == [None]:
        dataset = replace(dataset, scenes=[scene for scene in dataset.scenes if scene.records])
    problems = ErrorCollector()
    shapes = dataset.check(problems, inputs=gains)
    problems.raise_if_any()
    return shapes


@track_inputs()
def fuse_dataset(
    dataset: PathLike,
    out: PathLike,
    method: Method = None,
    *,
    sensor: SensorLike = None,
    gains: Sequence[float] | None = None,
    noise: Noise = None,
    gain: float | None = None,
    grain: float = 0.0,
    seed: int = 0,
    device: Device = None,
    force: bool = False,
    skip_cfa_check: bool = False,
) -> dict[str, float]:
    """Fuse every input of a dataset into a submission. It needs no ground truth.

    The submission's `readme.txt` states the time per frame, and a network's parameters and multiply-adds.

    Args:
        dataset: A directory or zip of binned pairs, of mosaics, or of camera raws, which give one DNG each.
        out: The directory or `.zip` to write.
        method: As for `load_fuser`. By default the shipped model.
        sensor: By default that of its `sensor.toml`, or else the challenge's.
        gains: The gains to fuse, in dB. By default all, except the fusion preset's 0 dB ground truth.
        noise: A `NoiseModel`, or a profile as `read_noise` takes it. By default the sensor's, or else estimated.
        gain: In dB, to select from a noise profile for frames whose names state none.
        grain: Add grain with this multiple of the standard deviation of the sensor's residual noise.
        seed: The random seed of the grain.
        device: By default CUDA if present, else the CPU.
        force: Replace an earlier submission.
        skip_cfa_check: Do not compare pixel statistics with the sensor's CFA pattern.

    Returns:
        The seconds that each frame took to fuse, by its name.

    Example:
        >>> len(fuse_dataset("DATASET", "results", "classical", gains=[42]))
        3
    """
    check_grain(grain, seed)
    if listing := find_camera_raws([dataset], out, sensor, gains, gain):
        return CameraBatch(listing, method, noise, device, grain, seed, is_video=False).write_dngs(out, force)
    inputs = read_dataset(dataset, sensor, gains, inputs_only=True, skip_cfa_check=skip_cfa_check)
    records = select_records(inputs, gains)
    fused_gains = sort_gains(record.gain for record in records)
    check_gain_is_used(gain, noise, inputs.sensor)
    check_gain_is_unstated(gain, inputs.input_gains)
    shapes = _check_inputs(inputs, fused_gains)
    fuser = resolve_fuser(method, inputs.sensor, device)
    noise_models = {}
    for frame_gain in (gain if record_gain is None else record_gain for record_gain in fused_gains):
        inputs.sensor.get_output_sensor(frame_gain)  # raises before any fusion if the black level needs a gain
        noise_models[frame_gain] = resolve_noise_model(noise, frame_gain, inputs.sensor, fuser)

    def fuse_record(directory: Path, record: FrameRecord) -> tuple[str, float]:
        name = format_result_name(record.scene, record.gain)
        frame_gain = gain if record.gain is None else record.gain
        frame = replace(read_planes(record.files, inputs.sensor), noise=noise_models[frame_gain])
        frame = frame.correct_black_level(frame_gain)
        fused, seconds = time_fusion(partial(run_fuser, fuser, frame, grain, seed))
        write_file(directory / name, encode_bin(fused, frame.levels))
        return name, seconds

    def fuse_shard(context: DistributedContext, directory: Path) -> Timings:
        log_missing_gains(inputs, fused_gains)
        noise_source = describe_noise(noise, inputs.sensor)
        log_summary(inputs.sensor, inputs.sensor_origin, len(records), gains=noise_models, noise=noise_source)
        shard = context.shard(records)
        if not fuser.is_reentrant:
            return dict(fuse_record(directory, record) for record in track_progress(shard, "Fusing"))
        max_pixel_count = max(map(math.prod, shapes.values()))
        start = time.perf_counter()
        timings = dict(map_frames(partial(fuse_record, directory), shard, max_pixel_count, fuser.device, "Fusing"))
        # Concurrent frames overlap in time, so scale their times to sum to the wall-clock time.
        concurrency = max(sum(timings.values()) / (time.perf_counter() - start), 1)
        return {name: seconds / concurrency for name, seconds in timings.items()}

    scenes = [scene.name for scene in inputs.scenes]
    get_cost = partial(fuser.measure_cost, inputs.sensor)
    return write_submission(fuse_shard, records, scenes, inputs.sensor, gain, out, fuser.device, force, get_cost)


@track_inputs()
def fuse_files(
    inputs: PathLike | Sequence[PathLike],
    out: PathLike,
    method: Method = None,
    *,
    sensor: SensorLike = None,
    noise: Noise = None,
    gain: float | None = None,
    grain: float = 0.0,
    seed: int = 0,
    info: PathLike | None = None,
    device: Device = None,
    force: bool = False,
    skip_cfa_check: bool = False,
) -> Sensor:
    """Fuse one capture into one file.

    Args:
        inputs: One mosaic, camera raw or Bayer frame, or a Bayer file and then a white one.
        out: A `.bin`, a `.dng`, or a `.png` through the ISP.
        method: As for `load_fuser`. By default the shipped model.
        sensor: By default that of a `sensor.toml` beside the files or in their dataset, or else the challenge's.
        noise: A `NoiseModel`, or a profile as `read_noise` takes it. By default the sensor's, or else estimated.
        gain: In dB, to select from a noise profile. By default from `frames.csv` or the file's name.
        grain: Add grain with this multiple of the standard deviation of the sensor's residual noise.
        seed: The random seed of the grain.
        info: The color profile of a `.dng` or `.png`, as for `view`.
        device: By default CUDA if present, else the CPU.
        force: Replace `out`.
        skip_cfa_check: Do not compare pixel statistics with the sensor's CFA pattern.

    Returns:
        The sensor that was used, which has the result's pattern and levels.

    Example:
        >>> str(fuse_files(["B.bin", "C.bin"], "fused.dng", info="scene.xml").pattern)
        'GBRG'
    """
    files = list(map(File.of, as_paths(inputs)))
    format = Path(out).suffix.lower().removeprefix(".")
    if len(files) not in (1, 2):
        raise RgbwError("give one dataset, one mosaic, or one Bayer and one white file")
    if format not in ("bin", "dng", "png"):
        raise RgbwError(f"{out}: one capture fuses to one frame, so `out` must end in .bin, .dng or .png")
    if info and format == "bin":
        raise RgbwError("`info` gives the color profile of a .dng or .png; a .bin file has none")
    check_grain(grain, seed)
    capture = profiles = None
    if any(file.suffix in RAW_SUFFIXES for file in files):
        if len(files) > 1:
            raise RgbwError(f"{files[0]}, {files[1]}: a camera raw has no white frame; give one file or a directory")
        if info:
            raise RgbwError(f"{files[0]}: is a camera raw, which states its own colors, so `info` cannot apply")
        capture = read_camera_file(files[0], sensor, gain)
        check_gain_is_used(gain, noise, capture.declared_sensor)
        sensor, sensor_origin, gain = capture.sensor, capture.sensor_origin, capture.gain
        fuser = resolve_fuser(method, sensor, device)
        frame = build_noisy_frame(capture, noise, fuser)
    else:
        record = build_record(files, gain)
        sensor, sensor_origin = resolve_file_sensor(record.files, apply_skip_cfa_check(sensor, skip_cfa_check))
        check_gain_is_used(gain, noise, sensor)
        gain = record.gain
        frame = read_planes(record.files, sensor)
        fuser = resolve_fuser(method, sensor, device)
        frame = replace(frame, noise=resolve_noise_model(noise, gain, sensor, fuser)).correct_black_level(gain)
        profiles = None if format == "bin" else ColorProfileLookup(files[0].label, [], info, [record.scene])
    output_sensor = sensor if capture else frame.sensor
    with open_output_file(out, force) as staging_path:
        noise_source = describe_camera_noise(capture, noise) if capture else describe_noise(noise, sensor)
        log_summary(sensor, sensor_origin, 1, gains=[gain], noise=noise_source)
        fused = run_fuser(fuser, frame, grain, seed)
        del frame  # rendering needs the most memory
        if capture:
            staging_path.write_bytes(encode_camera_result(capture, fused, format, device))
        elif profiles:
            profile = profiles.get_profile(record.scene, fused, output_sensor)
            staging_path.write_bytes(encode_view(fused, profile, output_sensor, format, "net", device))
        else:
            staging_path.write_bytes(encode_bin(fused, output_sensor.levels))
    return output_sensor
