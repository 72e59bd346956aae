"""The organizer's secret, from which every random choice of a challenge is derived."""

import hmac
import re
import secrets
from pathlib import Path

from rgbwfuse.errors import RgbwError, prefix_errors
from rgbwfuse.storage.files import PathLike

_SECRET_BYTES = 32


def generate_secret() -> bytes:
    return secrets.token_bytes(_SECRET_BYTES)


def read_secret(path: PathLike) -> bytes:
    """Read a `secret.txt`. It is not registered as an input, because `synth` with `force` rewrites it unchanged."""
    with prefix_errors(path, OSError), Path(path).open(encoding="ascii", errors="replace") as stream:
        text = stream.read(4 * _SECRET_BYTES).strip()
        if not re.fullmatch("[0-9a-f]" * 2 * _SECRET_BYTES, text):
            raise RgbwError(f"is not a secret from `synth --split`, which is {2 * _SECRET_BYTES} hexadecimal digits")
    return bytes.fromhex(text)


def compute_keyed_hash(secret: bytes, message: str) -> int:
    """Return the HMAC-SHA-256 of `message` as an integer."""
    return int.from_bytes(hmac.digest(secret, message.encode(), "sha256"))
