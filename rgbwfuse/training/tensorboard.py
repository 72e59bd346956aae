"""Write a run's log as TensorBoard events."""

from collections.abc import Mapping, Sequence
from typing import Any

from rgbwfuse.errors import prefix_errors
from rgbwfuse.storage.output_directory import OutputDirectory
from rgbwfuse.training.run import TENSORBOARD, list_event_files


class TensorBoardLogger:
    """Creates its event file on the first write. The first `written_count` rows of the log are in an earlier file."""

    def __init__(self, output: OutputDirectory, written_count: int) -> None:
        with prefix_errors("tensorboard", ImportError, cause="needs `pip install rgbwfuse[tensorboard]`"):
            from torch.utils.tensorboard import SummaryWriter
        self._writer_class, self._output, self._written_count = SummaryWriter, output, written_count
        self._writer: Any = None

    def write_rows(self, log: Sequence[Mapping[str, float]]) -> None:
        directory = self._output.path
        if self._writer is None:
            previous_files = list_event_files(directory)
            self._writer = self._writer_class(directory / TENSORBOARD)
            self._output.register_files(list_event_files(directory) - previous_files)
        for row in log[self._written_count :]:
            for name, value in row.items():
                self._writer.add_scalar(name, value, row["step"])
        self._written_count = len(log)

    def close(self) -> None:
        if self._writer:
            self._writer.close()
