"""Start or resume a training run."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rgbwfuse.datasets.sensor_resolution import SensorLike, apply_skip_cfa_check, describe_sensor_origin, resolve_sensor
from rgbwfuse.datasets.summary import log_summary
from rgbwfuse.errors import RgbwError
from rgbwfuse.formats.tables import encode_csv
from rgbwfuse.progress import format_count, log
from rgbwfuse.runtime.device import Device, resolve_device
from rgbwfuse.runtime.distributed import DistributedContext
from rgbwfuse.sensor.sensor import Sensor
from rgbwfuse.simulation.patch_dataset import PatchDataset
from rgbwfuse.simulation.sources import Source, infer_source_sensor
from rgbwfuse.storage.atomic_write import clear_staging_paths, create_staging_path, write_file
from rgbwfuse.storage.files import PathLike, as_paths
from rgbwfuse.storage.inputs import track_inputs
from rgbwfuse.storage.output_directory import lock_output_directory
from rgbwfuse.training import run as files
from rgbwfuse.training.loop import TrainingLoop
from rgbwfuse.training.recipe import Recipe, build_sensor_overrides, load_recipe
from rgbwfuse.training.run import Run, restore_run
from rgbwfuse.training.setup import build_initial_model, check_process_count, configure_torch
from rgbwfuse.training.step import TrainingState
from rgbwfuse.training.tensorboard import TensorBoardLogger
from rgbwfuse.training.validation import Validator, split_sources


@track_inputs()
def train(
    method: PathLike,
    out: PathLike,
    data: PathLike | Sequence[PathLike] = (),
    *,
    sensor: SensorLike = None,
    settings: Mapping[str, Any] | None = None,
    device: Device = None,
    force: bool = False,
    skip_cfa_check: bool = False,
) -> Run:
    """Train a network. Ctrl-C and SIGTERM save the run, then raise `KeyboardInterrupt` or `SystemExit`.

    Args:
        method: A network's name, `package.module:Class`, or a recipe file.
        out: The run directory.
        data: Datasets, photographs or camera raws, instead of the recipe's.
        sensor: The sensor whose task is learned. By default that of the datasets, or else the challenge's fusion.
        settings: Changes to the recipe, by dotted key.
        device: By default CUDA if present, else the CPU.
        force: Replace an earlier run in `out`, once the new one has finished or been stopped by a signal.
        skip_cfa_check: Do not compare the pixel statistics of raw frames with the sensor's CFA pattern.

    Returns:
        The finished run. Its `model` is the checkpoint to fuse with.

    Example:
        >>> train("nafnet", "run", "photos", sensor="rgbw-remosaic", settings={"steps": 2}).finished
        True
    """
    if isinstance(method, nn.Module):
        raise RgbwError("a run must be able to build its network again, so name its class: 'package.module:Class'")
    overrides = build_sensor_overrides(apply_skip_cfa_check(sensor, skip_cfa_check))
    if sources := as_paths(data):
        overrides["data.sources"] = sources
    recipe = load_recipe(method, {**overrides, **(settings or {})})
    return _run_training(recipe, Path(out), resolve_device(device), force=force, is_resumed=False)


@track_inputs()
def resume(run: PathLike, *, settings: Mapping[str, Any] | None = None, device: Device = None) -> Run:
    """Resume a run from its last save. On the CPU the result is bit-identical to that of an uninterrupted run.

    Args:
        run: The run directory.
        settings: Changes to its recipe, by dotted key.
        device: By default CUDA if present, else the CPU.

    Example:
        >>> _ = rgbwfuse.train("nafnet", "run", "photos", settings={"steps": 1, "validation.patches": 0})
        >>> resume("run", settings={"steps": 2}).step
        2
    """
    if not Path(run, files.SETTINGS).is_file():
        raise RgbwError(f"{run}: is not a run directory; it has no {files.SETTINGS}")
    recipe = load_recipe(Path(run, files.SETTINGS), settings)
    check_data = not any(key.startswith(("data.sources", "validation")) for key in settings or {})
    return _run_training(recipe, Path(run), resolve_device(device), force=True, is_resumed=True, check_data=check_data)


def _encode_scene_list(training_sources: list[Source], validation_sources: list[Source]) -> bytes:
    splits = {"validation": validation_sources, "training": training_sources}
    rows = [{"source": source.label, "use": split} for split, sources in splits.items() for source in sources]
    return encode_csv(rows or [{"source": "generated", "use": "training"}]).encode(errors="replace")


def _log_run_summary(recipe: Recipe, sensor: Sensor, sources: list[Source]) -> None:
    """Log the task, and the sensor and noise that were resolved for the training `sources`."""
    log.info("Training %s for %s on %s", recipe.method, sensor.task, format_count(len(sources), "source"))
    profile = recipe.data.noise or ("the sensor's profile" if sensor.noise else "the default profile")
    noise = f"simulated from {profile}"
    if not recipe.data.noise and any(source.has_inputs for source in sources):
        noise = f"measured in each dataset's noisy frames, otherwise {noise}"
    implied_sensor = next((source.sensor for source in sources if source.sensor), None)
    origin = describe_sensor_origin(recipe.data.options, implied_sensor)
    log_summary(sensor, origin, len(sources) + recipe.data.generated, noise=noise)


def _run_training(
    recipe: Recipe, directory: Path, device: torch.device, force: bool, is_resumed: bool, check_data: bool = False
) -> Run:
    """Return the run in `directory`, trained to its end. With `check_data` the sources must match its scene list."""
    context = DistributedContext.join(device)
    check_process_count(recipe, context.size)
    with configure_torch(recipe, device), ExitStack() as stack:
        sources, validation_sources = split_sources(recipe, directory)
        options = recipe.data.options
        sensor = resolve_sensor(options, infer_source_sensor([*sources, *validation_sources], options))
        scene_list = _encode_scene_list(sources, validation_sources)
        if check_data and (directory / files.SCENES).read_bytes() != scene_list:
            raise RgbwError(f"{directory}: the data is not as {files.SCENES} lists it; give `data` again to continue")
        has_saved_state = is_resumed and (directory / files.STATE).exists()
        model, recipe = build_initial_model(recipe, sensor, device, use_init=not has_saved_state)
        state = TrainingState(model, recipe, device, context)
        # These exist in the main process only, so they are not the results of `run_on_main_process`.
        output = pending_output = validator = tensorboard = None

        def lock_directory() -> Path:
            """Return a scratch directory. An earlier run stays until this one has finished or been stopped."""
            nonlocal output, pending_output
            output = stack.enter_context(lock_output_directory(directory, "train", force, create=True))
            for name in files.NAMES:
                clear_staging_paths(directory, name)
            scratch = stack.enter_context(create_staging_path(directory, directory, "train"))
            scratch.mkdir()
            if not is_resumed and output.check(files.NAMES):
                pending_output = output
            return scratch

        scratch = context.run_on_main_process(lock_directory)
        run = restore_run(directory, state) if is_resumed else Run(directory)
        _log_run_summary(recipe, sensor, sources)
        dataset = PatchDataset(
            sources, recipe.data, recipe.augment, seed=recipe.seed, length=2**62, sensor=sensor, scratch=scratch
        )
        stack.callback(dataset.close)

        def start_run() -> None:
            nonlocal validator, tensorboard
            assert output
            if validation_sources:
                validator = Validator(validation_sources, recipe, sensor, device, scratch)
                run.noisy = validator(None)
            if recipe.tensorboard:
                tensorboard = stack.enter_context(closing(TensorBoardLogger(output, len(run.log))))
            destination = directory if is_resumed else output.staging_directory
            write_file(destination / files.SETTINGS, recipe.to_toml())
            write_file(destination / files.SCENES, scene_list)
            if not (is_resumed or pending_output):
                output.commit(mutable_names=files.NAMES)

        context.run_on_main_process(start_run)
        TrainingLoop(recipe, run, state, dataset, context, validator, tensorboard, pending_output).run()
    return run
