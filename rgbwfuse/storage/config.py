"""Typed settings read from TOML or JSON tables."""

import tomllib
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from rgbwfuse.errors import RgbwError, prefix_errors
from rgbwfuse.storage.files import File, PathLike

MAX_TEXT_BYTES = 2**20


class ConfigModel(BaseModel):
    """Frozen settings that reject unknown keys and non-finite numbers."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, table: Any) -> Self:
        """Return the validated `table`. If its `format` is newer than the class's, only that error is reported."""
        if "format" in cls.model_fields and isinstance(table, dict):
            check_format_version(table.get("format"), cls.model_fields["format"].default)
        try:
            return cls.model_validate(table)
        except ValidationError as error:
            problems = []
            for detail in error.errors():
                cause = "is not a known setting" if detail["type"] == "extra_forbidden" else detail["msg"]
                key = ".".join(map(str, detail["loc"]))
                problems.append(f"{key}: {cause}".removeprefix(": ").replace("Value error, ", ""))
            raise RgbwError(*problems) from error


def check_format_version(version: object, supported_version: int) -> None:
    if isinstance(version, int) and version > supported_version:
        raise RgbwError(
            f"has format version {version}, so a newer release wrote it; "
            f"this one reads {supported_version}: upgrade rgbwfuse"
        )


def read_toml(source: File | PathLike, limit: int = MAX_TEXT_BYTES) -> dict[str, Any]:
    content = File.of(source).read(limit)
    with prefix_errors(source, ValueError, RecursionError, cause="is not valid TOML in UTF-8"):
        return tomllib.loads(content.decode("utf-8-sig"))


def parse_override(text: str) -> tuple[str, Any]:
    """Return the key and value of `key=value`. A value that is not valid TOML is returned as a string."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals):
        raise RgbwError(f"{text}: write it as key=value, such as optimizer.lr=0.001")
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError, RecursionError:
        return key, value


def apply_overrides(table: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    """Set each dotted key of `overrides` in the nested `table`, creating the sections that it lacks."""
    for key, value in overrides.items():
        *sections, name = key.split(".")
        parent = table
        for section in sections:
            parent = parent.setdefault(section, {})
            if not isinstance(parent, dict):
                raise RgbwError(f"{key}: {section} is a value, not a section")
        parent[name] = dict(value) if isinstance(value, dict) else value
