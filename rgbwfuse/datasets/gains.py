"""Parse and format gains in dB, as file names and manifests state them."""

import re
from collections.abc import Iterable

from rgbwfuse.errors import RgbwError
from rgbwfuse.sensor.noise import check_gain

type Gain = int | float | None  # in dB; whole numbers are int, and None is an unknown gain
GAIN_NUMBER_PATTERN = r"[0-9]{1,2}[.,p][0-9]{1,6}|[0-9]{1,3}"
_GAIN_TOKEN = re.compile(
    r"(?P<identifier>(?<![0-9a-z])(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{6,})(?![0-9a-z]))"
    r"|[ _-]?(?P<minus>(?<![^ _=(-])-|(?<=gain)\u2212|(?<![0-9a-z])(?:\u2212|m|minus|neg))?\+?"
    rf"(?<![0-9])(?P<number>{GAIN_NUMBER_PATTERN})[ _]?db(?![0-9a-z])",
    re.IGNORECASE,
)
# After other text or a dot, the digits before the decimal mark may be an index: "scene1.24db", "scene.01.24db".
_UNAMBIGUOUS_DECIMAL_PREFIX = re.compile(r"(?:^|[ _=(+-]|gain)$", re.IGNORECASE)


def parse_gain(number: str) -> int | float:
    """Return the gain of a decimal `number`, whose decimal mark is ".", "," or "p". Raise if it is out of range."""
    value = float(re.sub("[,pP]", ".", number))
    gain = int(value) if value.is_integer() else value
    check_gain(gain)
    return gain


def _parse_gain_token(token: re.Match[str]) -> int | float:
    number = token["number"]
    prefix = token.string[: token.start("number")]
    # A hyphen is a separator in "scene-3db", and a sign in "-3db" and "scene_-3db".
    if token["minus"] or prefix == "-":
        return parse_gain(f"-{number}")
    if not number.isdecimal() and not _UNAMBIGUOUS_DECIMAL_PREFIX.search(prefix):
        raise RgbwError(f"{number}db in its name may be a decimal gain, or an index followed by a gain")
    return parse_gain(number)


def find_gain(text: str) -> Gain:
    """Return the gain in one file stem or directory name, or None. Hexadecimal identifiers and UUIDs state no gain."""
    gains = {_parse_gain_token(token) for token in _GAIN_TOKEN.finditer(text) if token["number"]}
    if len(gains) > 1:
        raise RgbwError(f"{text} states more than one gain ({', '.join(map(str, sorted(gains)))} dB)")
    return next(iter(gains), None)


def remove_gain(text: str) -> str:
    return _GAIN_TOKEN.sub(lambda token: token["identifier"] or "", text)


def format_gain(gain: Gain) -> str:
    """Return a phrase for messages such as " at 24 dB", or "" if `gain` is None."""
    return format_gains([gain])


def format_gains(gains: Iterable[Gain]) -> str:
    """Return a phrase for messages such as " at 24, 42 dB", or "" if every gain is None."""
    known_gains = [gain for gain in sort_gains(gains) if gain is not None]
    return f" at {', '.join(f'{gain:g}' for gain in known_gains)} dB" if known_gains else ""


def sort_gains(gains: Iterable[Gain]) -> list[Gain]:
    """Return the distinct `gains` in ascending order, with None first."""
    return sorted(set(gains), key=lambda gain: -1 if gain is None else gain)
