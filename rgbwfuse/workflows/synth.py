"""Write a dataset, or a challenge's three, in the challenge's layout."""

from collections.abc import Sequence
from pathlib import Path

from rgbwfuse.challenge.assignment import assign_sources, compute_quotas
from rgbwfuse.challenge.grouping import group_sources
from rgbwfuse.challenge.overwrite import (
    SECRET_PATH,
    archive_replaced_splits,
    check_output_directory,
    check_roles_unchanged,
    resolve_secret,
)
from rgbwfuse.challenge.split import encode_split_metadata, log_split, plan_split
from rgbwfuse.datasets.sensor_resolution import (
    SensorLike,
    SensorOptions,
    apply_skip_cfa_check,
    apply_track,
    describe_sensor_origin,
    resolve_sensor,
)
from rgbwfuse.datasets.summary import describe_noise, log_summary
from rgbwfuse.errors import ErrorCollector, RgbwError
from rgbwfuse.formats.noise_json import read_noise
from rgbwfuse.formats.sensor_toml import SENSOR_FILE, encode_dataset_metadata
from rgbwfuse.formats.tables import encode_csv
from rgbwfuse.progress import format_count, log, track_progress
from rgbwfuse.sensor.noise import NoiseProfile
from rgbwfuse.sensor.presets import DEFAULT_NOISE, FUSION, TRACK_GAINS
from rgbwfuse.sensor.sensor import Sensor
from rgbwfuse.simulation.dataset_layout import build_clip_plans, build_scene_plans
from rgbwfuse.simulation.dataset_writer import DatasetWriter, list_frame_files
from rgbwfuse.simulation.readout import Flaws
from rgbwfuse.simulation.sources import Source, find_sources
from rgbwfuse.simulation.video import split_videos
from rgbwfuse.storage.atomic_write import write_file
from rgbwfuse.storage.files import PathLike, as_paths
from rgbwfuse.storage.inputs import track_inputs
from rgbwfuse.storage.output_directory import open_output_directory
from rgbwfuse.storage.split_roles import SOURCES_FILE

# Increment it when equal settings give other pixels. A challenge's scene names then change, so that a submission
# for the earlier frames is never scored against the new ones.
_SIMULATOR_VERSION = 2


def _resolve_output_sensor(sources: Sequence[Source], sensor: SensorLike) -> tuple[Sensor, str]:
    """Return the sensor to simulate and its origin.

    Unless `sensor` names a task, the task is fusion, with the levels of the first source that has a sensor.
    """
    options = SensorOptions.from_value(sensor)
    source_sensor = next((source.sensor for source in sources if source.sensor), None)
    if source_sensor and not options.selects_task:
        source_sensor = apply_track(source_sensor, FUSION)
    return resolve_sensor(options, source_sensor), describe_sensor_origin(options, source_sensor)


def _check_video_options(has_videos: bool, frames: int | None, split: Sequence[float] | None) -> None:
    if frames is not None and not (isinstance(frames, int) and frames > 0):
        raise RgbwError(f"`frames` must be a positive integer, not {frames}")
    if frames is not None and not has_videos:
        raise RgbwError("`frames` limits the clips that are made from videos, and no source is a video")
    if has_videos and split is not None:
        raise RgbwError("`split` makes a challenge of stills, so it takes no videos")


@track_inputs()
def synth(
    sources: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    sensor: SensorLike = None,
    gains: Sequence[int] | None = None,
    noise: NoiseProfile | PathLike | None = None,
    flaws: Flaws | None = None,
    poisson: bool = False,
    depth: int | None = None,
    frames: int | None = None,
    seed: int = 0,
    split: Sequence[float] | None = None,
    secret: PathLike | None = None,
    all_gains: bool = False,
    skip_similarity_check: bool = False,
    skip_cfa_check: bool = False,
    force: bool = False,
) -> list[str]:
    """Synthesize a dataset with a scene from each still and a clip from each video.

    The same sources and seed give the same bytes.

    Args:
        sources: Photographs, camera raws, Bayer frames, mosaics, datasets or videos, or directories of them. A
            directory's videos are used only if it has no stills.
        out: The directory to write.
        sensor: The sensor to simulate, which also describes sources that record none. By default the challenge's
            fusion.
        gains: In dB. By default those that the sensor's noise was measured at, or else the track's.
        noise: A profile as `read_noise` takes it. By default the sensor's, or else "mipi". Without `noise`, `flaws`
            or `poisson`, a source's own noisy frames are kept.
        flaws: Sensor artifacts, such as row noise and defective pixels.
        poisson: Poisson shot noise instead of Gaussian.
        depth: The bit depth of the data in 16-bit photographs.
        frames: The maximum number of frames to take from each video. By default all.
        seed: With each source's content, it seeds all random sampling.
        split: Proportions such as (70, 15, 15), to write a challenge: `train/`, `valid/` and `test/` for participants,
            the last two without ground truth, and `organiser/` with all held-out data. Sampling then depends on
            `organiser/secret.txt` too, which is generated randomly unless `out` already has one.
            Duplicates, near-duplicates and the frames of one clip go to the same split.
        secret: An earlier challenge's `secret.txt`, to make that challenge again in another directory.
        all_gains: Publish each held-out scene at every gain, as MIPI 2022 did, instead of at one. Participants can
            then submit their prediction for the lowest gain at all of them.
        skip_similarity_check: Group sources only by equal pixels, file names and declared clips.
        skip_cfa_check: Do not compare the pixel statistics of raw sources with their CFA pattern.
        force: Replace an earlier dataset. A challenge is replaced only by one with the same secret, in which every
            source stays in its split. Held-out splits whose ground truth changes are kept in `organiser/replaced/`.

    Returns:
        The scenes' names. Each frame of a clip is a scene.

    Example:
        >>> len(synth("photos", "mosaics", sensor="rgbw-remosaic"))
        3
        >>> _ = synth("photos", "contest", gains=[24], split=(70, 15, 15))
        >>> rgbwfuse.check("contest/test")
        'contest/test: a valid fusion dataset without truth; 1 scene at 24 dB'
    """
    sensor = apply_skip_cfa_check(sensor, skip_cfa_check)
    if seed < 0 or any(gain != int(gain) for gain in gains or ()):
        raise RgbwError("`seed` and `gains` must be integers, 0 or more")
    split_options = {"secret": secret, "all_gains": all_gains, "skip_similarity_check": skip_similarity_check}
    for option, value in split_options.items():
        if value and split is None:
            raise RgbwError(f"`{option}` is for a challenge, so it needs `split`")
    check_output_directory(Path(out), writes_challenge=split is not None)
    videos, stills = split_videos(as_paths(sources), out)
    _check_video_options(bool(videos), frames, split)
    still_sources = find_sources(stills, sensor, depth, out)
    output_sensor, sensor_origin = _resolve_output_sensor(still_sources, sensor)
    keeps_source_noise = not (noise or flaws or poisson)
    profile = read_noise(noise or output_sensor.noise or DEFAULT_NOISE)
    calibrated_gains = output_sensor.noise.gains if output_sensor.noise and not noise else ()
    gains = sorted({round(gain) for gain in gains or calibrated_gains or TRACK_GAINS[output_sensor.mode]})
    models = {gain: profile.added_at(gain, output_sensor.binned).in_codes_of(output_sensor.levels) for gain in gains}
    writer = DatasetWriter(output_sensor, models, flaws or Flaws(), poisson, keeps_source_noise)
    if split is None:
        plans = build_scene_plans(still_sources, output_sensor, gains, seed)
        # The source list is filled in once the clips have been written.
        texts = {SOURCES_FILE: "", SENSOR_FILE: encode_dataset_metadata(output_sensor, gains)}
    else:
        writer.check_inputs_are_noisy()
        quotas = compute_quotas(split, len(still_sources))
        key = resolve_secret(secret, Path(out))
        assignments = assign_sources(group_sources(still_sources, skip_similarity_check), quotas, gains, key, all_gains)
        check_roles_unchanged(assignments, Path(out))
        log_split(assignments)
        plans = plan_split(assignments, output_sensor, key, f"{_SIMULATOR_VERSION} {seed} {writer.describe_settings()}")
        texts = encode_split_metadata(plans, assignments, key)
    clips = build_clip_plans(videos, output_sensor, seed, first=len(plans) + 1)
    problems = ErrorCollector()
    reused_count = 0
    origins = {plan.name: plan.source.label for plan in plans}
    # A clip's length is known only at its end, so the overwrite check uses the paths of its first frame.
    clip_names = [name for clip in clips for name in clip.layout.list_paths(clip.format_scene_name(1), gains)]
    names = [*texts, *list_frame_files(plans), *clip_names]
    with open_output_directory(out, "synth", force, names) as staging_directory:
        for plan in track_progress(plans, "Simulating"):
            with problems.collect():
                reused_count += writer.write_scene(plan, staging_directory)
        problems.raise_if_any()
        for clip in clips:
            origins |= dict.fromkeys(writer.write_clip(clip, frames, staging_directory), clip.video.label)
        if split is None:
            texts[SOURCES_FILE] = encode_csv([{"scene": scene, "source": label} for scene, label in origins.items()])
        for name, text in texts.items():
            write_file(staging_directory / name, text)
        if split is not None:
            (staging_directory / SECRET_PATH).chmod(0o600)
            archive_replaced_splits(Path(out), staging_directory)
    # Logged after the work, because a video's frame count is known only once it has been decoded.
    frame_count = sum(len(plan.gains) for plan in plans) + (len(origins) - len(plans)) * len(gains)
    noise_origin = describe_noise(noise, output_sensor) if noise or output_sensor.noise else "default profile mipi"
    clip_count = len(clips) * len(gains)
    log_summary(output_sensor, sensor_origin, frame_count, clip_count=clip_count, gains=gains, noise=noise_origin)
    if reused_count:
        input_count = format_count(reused_count, "input")
        log.info("Kept the sources' own noise in %s; give `noise` to sample new noise instead.", input_count)
    return list(origins)
