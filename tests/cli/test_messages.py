"""The library's parameter names are printed as options."""

from unittest import mock

import pytest

from rgbwfuse import RgbwError
from rgbwfuse.cli import main
from rgbwfuse.cli.messages import replace_parameter_names
from rgbwfuse.progress import log
from tests.support import run_cli, run_cli_expecting_error


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("pass `force`", "pass --force"),
        ("pass `force=True`", "pass --force"),
        ("`packing=raw12` or `skip_cfa_check`", "--packing raw12 or --skip-cfa-check"),
        ("`active_area=0,2,64,32`", "--active-area 0,2,64,32"),
    ],
)
def test_a_parameter_becomes_an_option(message, expected):
    assert replace_parameter_names(message, main) == expected


@pytest.mark.parametrize(
    "message", ["call `fuse_files`", "no `path` column", "run `rgbwfuse train`", "force", "`force"]
)
def test_other_text_is_unchanged(message):
    assert replace_parameter_names(message, main, "view") == message


@pytest.mark.parametrize(("command_name", "expected"), [("train", "--dump-size WxH"), ("fuse", "--size WxH")])
def test_the_option_of_the_running_command_takes_precedence(command_name, expected):
    assert replace_parameter_names("`size=WxH`", main, command_name) == expected


def test_an_error_names_the_option():
    with mock.patch("rgbwfuse.train", side_effect=RgbwError("give `size=WxH`")):
        assert run_cli_expecting_error("train", "nafnet", "--out", "run") == "Error: give --dump-size WxH\n"


def test_a_log_line_names_the_option():
    with mock.patch("rgbwfuse.check", lambda **options: log.info("100%% of `%s`", "gains") or ""):
        assert run_cli("check", "dataset", stream="stderr") == "100% of --gains\n"
