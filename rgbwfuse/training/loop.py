"""The training loop: steps, validation and saves."""

import signal
import time
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from rgbwfuse.metrics.scores import select_ranking_metric
from rgbwfuse.networks.checkpoint import ModelInfo, save_model
from rgbwfuse.progress import log, open_progress_bar
from rgbwfuse.runtime.distributed import DistributedContext
from rgbwfuse.simulation.patch_dataset import PatchDataset
from rgbwfuse.storage.atomic_write import write_file
from rgbwfuse.storage.output_directory import OutputDirectory
from rgbwfuse.training import run as files
from rgbwfuse.training.batches import open_batches
from rgbwfuse.training.curves import plot_training
from rgbwfuse.training.finetune import get_training_config
from rgbwfuse.training.monitor import Monitor, describe_row
from rgbwfuse.training.optimizers import compute_learning_rate
from rgbwfuse.training.recipe import Recipe
from rgbwfuse.training.run import Run, save_run
from rgbwfuse.training.signals import defer_signals
from rgbwfuse.training.step import TrainingState, seed_torch
from rgbwfuse.training.tensorboard import TensorBoardLogger
from rgbwfuse.training.validation import Validator

_LOG_ROW_COUNT = 500
_MIN_SCORE_RATIO = 1.002  # over the initial weights; a smaller improvement is within the sampling error


class _StepStatus(NamedTuple):
    """What each process reports after a step. All processes use the main process's clock."""

    seconds: float
    is_save_due: bool
    is_stopping: bool


class TrainingLoop:
    """Trains `state` until `run` has the recipe's length. Only the main process has the last three arguments.

    `pending_output` holds an earlier run. Files go to its staging directory until this run ends or is stopped.
    """

    def __init__(
        self,
        recipe: Recipe,
        run: Run,
        state: TrainingState,
        dataset: PatchDataset,
        context: DistributedContext,
        validator: Validator | None,
        tensorboard: TensorBoardLogger | None,
        pending_output: OutputDirectory | None,
    ) -> None:
        self._recipe, self._run, self._state, self._dataset, self._context = recipe, run, state, dataset, context
        self._validator, self._tensorboard, self._pending_output = validator, tensorboard, pending_output

    @property
    def _directory(self) -> Path:
        return self._pending_output.staging_directory if self._pending_output else self._run.folder

    def run(self) -> None:
        if self._recipe.init and not self._run.step:
            self._context.run_on_main_process(self._validate_initial_weights)
        with open_batches(self._dataset, self._recipe, self._run.step, self._state.device, self._context) as batches:
            first_batches = list(islice(batches, self._recipe.optimizer.accumulate))
            start_time = time.monotonic()
            self._state.prepare(first_batches)  # before the run's clock starts
            if self._recipe.compile or self._recipe.cuda_graph:
                log.info("Prepared the training step in %.0f s", time.monotonic() - start_time)
            with defer_signals() as signals:
                self._run_steps(chain(first_batches, batches), signals)
        curves_path = self._directory / files.CURVES
        self._context.run_on_main_process(lambda: write_file(curves_path, plot_training(self._run.log)))

    def _run_steps(self, batches: Iterator[dict[str, Tensor]], signals: list[int]) -> None:
        recipe, run, context = self._recipe, self._run, self._context
        monitor = Monitor(self._state, recipe.data.batch, run.step, run.seconds)
        start_time, save_time = time.monotonic() - run.seconds, time.monotonic()
        progress = recipe.compute_progress(run.step, run.seconds)
        with open_progress_bar(f"Training {recipe.method}") as update_progress_bar:
            while progress < 1:
                seed_torch(hash((recipe.seed, run.step, context.rank)) % 2**63, self._state.device)
                learning_rate = compute_learning_rate(recipe.optimizer, progress)
                with monitor.data_timer.measure_wait():
                    micro_batches = list(islice(batches, recipe.optimizer.accumulate))
                self._state.step(micro_batches, learning_rate, run.step)
                now = time.monotonic()
                is_save_due = now - save_time >= recipe.save_seconds
                statuses = context.gather(_StepStatus(now - start_time, is_save_due, bool(signals)))
                run.step, run.seconds = run.step + 1, statuses[0].seconds
                previous_progress, progress = progress, recipe.compute_progress(run.step, run.seconds)
                should_validate, should_log = (
                    int(progress * count) > int(previous_progress * count)
                    for count in (recipe.validation.times, _LOG_ROW_COUNT)
                )
                run.finished = progress >= 1
                should_stop = any(status.is_stopping for status in statuses)
                should_log = should_log or should_validate or should_stop
                should_save = should_validate or should_stop or statuses[0].is_save_due
                if should_log or should_save or run.step % monitor.check_interval == 0:
                    monitor.check_divergence(run.step, run.finished)
                if should_log:
                    row = monitor.collect_row(run.step, time.monotonic() - start_time, context.size)
                    run.log.append({"step": run.step, "seconds": run.seconds, "lr": learning_rate, **row})
                    update_progress_bar(progress, describe_row(run.log[-1]))
                if should_validate:
                    context.run_on_main_process(self._validate)
                if should_save:
                    context.run_on_main_process(partial(self._save, is_last=run.finished or should_stop))
                    save_time = time.monotonic()
                if should_stop:
                    log.info("Saved at step %d. Resume with: rgbwfuse train --resume %s", run.step, run.folder)
                    signals.append(signal.SIGTERM)  # for a process that did not receive a signal itself
                    return

    def _write_model(self, name: str) -> None:
        recipe = self._recipe
        info = ModelInfo(
            method=recipe.method,
            config=recipe.network,
            cell=str(self._dataset.sensor.grid.cell),
            patch=recipe.data.patch,
            step=self._run.step,
            lessons=get_training_config(recipe),
        )
        save_model(self._directory / name, self._state.ema_network, info)

    def _validate_initial_weights(self) -> None:
        """Validate the initial weights, which may remain the best of the run."""
        if self._validator:
            self._run.log.append({"step": 0, "seconds": 0})
            self._validate()

    def _validate(self) -> None:
        run = self._run
        if self._validator is None:
            return
        scores = self._validator(self._state.ema_network)
        run.log[-1] |= scores
        metric = select_ranking_metric(scores)
        log.info("Step %d: validation PSNR %.2f dB (noisy input %.2f)", run.step, scores["PSNR"], run.noisy["PSNR"])
        start_is_best = run.log[0]["step"] == 0 and run.log[0].get(metric) == run.best.get(metric)
        if scores[metric] > run.best.get(metric, -float("inf")) * (_MIN_SCORE_RATIO if start_is_best else 1):
            run.best = scores
            self._write_model(files.BEST)

    def _save(self, is_last: bool) -> None:
        for name in (files.LAST,) if self._run.best else (files.LAST, files.BEST):
            self._write_model(name)
        save_run(self._run, self._state, self._directory)
        if self._pending_output and is_last:
            self._pending_output.commit(mutable_names=files.NAMES)
            self._pending_output = None
        if self._tensorboard and not self._pending_output:
            self._tensorboard.write_rows(self._run.log)
