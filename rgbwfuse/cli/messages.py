"""Translate the library's messages for the command line: `force` becomes --force."""

import re

import click

_PARAMETER_PATTERN = re.compile(r"`(?P<name>\w+)(?:=(?P<value>[^`]+))?`")


def replace_parameter_names(message: str, group: click.Group, command_name: str | None = None) -> str:
    """Return `message` with each `name` or `name=value` written as an option, if a command of `group` has it.

    An option of the command `command_name` that stores its value as `name` takes precedence.
    """
    options = [option for command in group.commands.values() for option in command.params]
    flags = {flag[2:].replace("-", "_"): flag for option in options for flag in option.opts if flag.startswith("--")}
    if command_name:
        parameters = group.commands[command_name].params
        flags |= {str(option.name): option.opts[0] for option in parameters if isinstance(option, click.Option)}

    def format_option(match: re.Match[str]) -> str:
        if (flag := flags.get(match["name"])) is None:
            return match[0]
        return flag if match["value"] in (None, "True") else f"{flag} {match['value']}"

    return _PARAMETER_PATTERN.sub(format_option, message)
