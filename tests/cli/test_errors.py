"""The exceptions that the command line reports in one line."""

import errno
from unittest import mock

import pytest
import torch

from tests.support import run_cli, run_cli_expecting_error


@pytest.mark.parametrize(
    "side_effect", [MemoryError, torch.OutOfMemoryError, lambda *_, **__: torch.empty(2**60, dtype=torch.uint8)]
)
def test_a_failed_allocation_gives_one_line(side_effect):
    with mock.patch("rgbwfuse.check", side_effect=side_effect):
        assert run_cli_expecting_error("check", "dataset").startswith("Error: out of memory;")


def test_another_runtime_error_is_not_reported_as_out_of_memory():
    with mock.patch("rgbwfuse.check", side_effect=RuntimeError("allocate a port")), pytest.raises(RuntimeError):
        run_cli("check", "dataset")


def test_an_os_error_inside_a_writing_command_names_its_own_path_and_cause(photos, tmp_path):
    error = PermissionError(errno.EACCES, "Permission denied", "/data/frames/3")
    with mock.patch("rgbwfuse.simulation.dataset_writer.encode_bin", side_effect=error):
        message = run_cli_expecting_error("synth", photos, "--out", tmp_path / "out")
    assert message.endswith("Error: /data/frames/3: Permission denied\n")
    assert not list(tmp_path.iterdir())
