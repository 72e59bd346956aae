"""The command line. Commands import what they need when they run, so that `--help` is quick."""

import io
import logging
import signal
import sys
from functools import partial
from importlib import import_module
from typing import Any

import click

from rgbwfuse.cli.common import is_main_process
from rgbwfuse.cli.messages import replace_parameter_names
from rgbwfuse.errors import RgbwError
from rgbwfuse.progress import log, show_progress
from rgbwfuse.runtime.launch import enable_distribution
from rgbwfuse.storage.inputs import track_inputs

_COMMANDS = (
    *("demo", "fuse", "score", "view", "train", "curves", "methods"),
    *("synth", "calibrate", "check", "rank", "compare", "bundle", "export"),
)


def _is_out_of_memory(error: Exception) -> bool:
    """Return whether `error` is a failed allocation. Torch's CPU allocator has no exception type of its own."""
    torch = sys.modules.get("torch")
    error_types = (MemoryError, torch.OutOfMemoryError) if torch else MemoryError
    return isinstance(error, error_types) or "DefaultCPUAllocator" in str(error)


class _Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # in the order of `_COMMANDS`, not sorted

    def invoke(self, ctx: click.Context) -> Any:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")  # for file names that the console cannot encode
        try:
            with track_inputs(), enable_distribution():
                return super().invoke(ctx)
        except KeyboardInterrupt:
            raise SystemExit(128 + signal.SIGINT) from None
        except RgbwError as error:
            raise click.ClickException(replace_parameter_names(str(error), self, ctx.invoked_subcommand)) from error
        except BrokenPipeError:
            raise
        except OSError as error:
            message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
            raise click.ClickException(message) from error
        except (MemoryError, RuntimeError) as error:
            if not _is_out_of_memory(error):
                raise
            raise click.ClickException("out of memory; try a smaller frame, batch or OMP_NUM_THREADS") from error


def _format_record(command_name: str | None, record: logging.LogRecord) -> logging.LogRecord:
    message = replace_parameter_names(record.getMessage(), main, command_name)
    return logging.makeLogRecord(vars(record) | {"msg": message, "args": ()})


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 80})
@click.version_option(package_name="rgbwfuse")
def main() -> None:
    """RGBW fusion and denoising: train baselines, score submissions and view
    Bayer frames. Run `rgbwfuse COMMAND --help` for a command's options.

    \b
    Examples:
      rgbwfuse demo
      rgbwfuse fuse DATASET --out submission.zip
      rgbwfuse score submission.zip --truth DATASET
    """
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwinding removes staging files
    if is_main_process():
        show_progress()
        log.handlers[0].addFilter(partial(_format_record, click.get_current_context().invoked_subcommand))


for _name in _COMMANDS:
    main.add_command(getattr(import_module(f"rgbwfuse.cli.{_name}"), _name))
