"""The commands' options and their help."""

from unittest import mock

import click
import pytest

from rgbwfuse.cli import main
from tests.support import run_cli, run_cli_expecting_error


@pytest.mark.parametrize("name", main.commands)
def test_every_option_has_help(name):
    options = [option for option in main.commands[name].params if isinstance(option, click.Option)]
    assert [option.name for option in options if not (option.help or "").partition("[default")[0].strip()] == []


@pytest.mark.parametrize("name", main.commands)
def test_help_fits_80_columns(name):
    assert max(map(len, run_cli(name, "--help").splitlines())) <= 80


def test_no_summary_is_truncated_in_the_list_of_commands():
    assert "..." not in run_cli("--help").partition("Commands:")[2]


def test_train_has_separate_options_for_the_network_size_and_the_dump_size():
    with mock.patch("rgbwfuse.train", return_value=mock.Mock(best=None, step=1)) as train:
        run_cli("train", "nafnet", "--out", "run", "--size", "paper", "--dump-size", "64x32")
    assert train.call_args.kwargs["settings"].items() >= {"size": "paper", "data.size": "64x32"}.items()


def test_train_rejects_a_frame_size_as_the_network_size():
    assert "'small', 'paper'" in run_cli_expecting_error("train", "nafnet", "--out", "run", "--size", "64x32")
