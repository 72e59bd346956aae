"""Read a run's statistics from the device at intervals: detect divergence, and produce the rows of the log."""

from rgbwfuse.errors import RgbwError
from rgbwfuse.training.batches import DataWaitTimer
from rgbwfuse.training.step import TrainingState

_ACCELERATOR_CHECK_INTERVAL = 100  # steps; on the CPU a check is free, so every step has one
_ACCELERATOR_MAX_FAILURE_STREAK = 25  # consecutive non-finite steps; half precision can overflow on single batches


class Monitor:
    """Accumulates statistics from `first_step` and `first_seconds`, the run's step count and duration so far."""

    def __init__(self, state: TrainingState, batch_size: int, first_step: int, first_seconds: float) -> None:
        self._state, self._batch_size, self._first_step = state, batch_size, first_step
        is_cpu = state.device.type == "cpu"
        self.check_interval = 1 if is_cpu else _ACCELERATOR_CHECK_INTERVAL
        self._max_failure_streak = 1 if is_cpu else _ACCELERATOR_MAX_FAILURE_STREAK
        self.data_timer = DataWaitTimer(state.device)
        self._row_step, self._row_seconds = first_step, first_seconds
        self._loss_sum = self._finite_count = self._wait_seconds = 0.0

    def check_divergence(self, step: int, is_last: bool) -> None:
        """Wait for the device, and raise if too many steps up to `step`, or all of a run's, were not finite."""
        statistics = self._state.read_statistics()
        streak = int(statistics.failure_streak)
        if streak >= self._max_failure_streak or (is_last and streak == step - self._first_step):
            failed_step = step - streak + 1
            raise RgbwError(f"the loss or its gradient is not finite at step {failed_step}; try a lower optimizer.lr")
        self._loss_sum += statistics.loss_sum
        self._finite_count += statistics.finite_count
        self._wait_seconds += self.data_timer.read_seconds()

    def collect_row(self, step: int, seconds: float, process_count: int) -> dict[str, float]:
        """Return the log's measurements since the previous row. Call `check_divergence` first."""
        step_count, duration = step - self._row_step, max(seconds - self._row_seconds, 1e-9)
        row = {"loss": self._loss_sum / self._finite_count} if self._finite_count else {}
        row["patches_per_second"] = step_count * self._batch_size / duration
        row["data_wait_fraction"] = min(self._wait_seconds / duration, 1)
        row["skipped_steps"] = step_count - int(self._finite_count) // process_count
        self._row_step, self._row_seconds = step, seconds
        self._loss_sum = self._finite_count = self._wait_seconds = 0.0
        return row


def describe_row(row: dict[str, float]) -> str:
    """Format a row of the log for the progress display."""
    parts = [f"step {row['step']}"]
    if "loss" in row:
        parts.append(f"loss {row['loss']:.4f}")
    parts.append(f"{row['patches_per_second']:,.0f} patches/s, {row['data_wait_fraction']:.0%} waiting for data")
    if row["skipped_steps"]:
        parts.append(f"{row['skipped_steps']} non-finite steps skipped")
    return ", ".join(parts)
