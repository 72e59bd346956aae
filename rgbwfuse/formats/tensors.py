"""Tensor files, identified by content. An unrestricted pickle is loaded only if its SHA-256 is on an allowlist."""

import hashlib
import io
import json
import pickle
import threading
from collections import Counter
from collections.abc import Mapping
from importlib.metadata import distribution
from pathlib import Path
from typing import IO, Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from rgbwfuse.errors import RgbwError, prefix_errors
from rgbwfuse.formats.state_dict_search import (
    KEY_SEPARATOR,
    StateDict,
    find_state_dict,
    flatten_tensors,
    normalize_key,
    split_name,
)
from rgbwfuse.storage.atomic_write import write_file
from rgbwfuse.storage.files import MAX_MEMBER_BYTES, File, PathLike

_METADATA_KEY = "rgbwfuse"
_ZIP_START, _PICKLE_START = b"PK\x03\x04", b"\x80"
_SAFETENSORS_JSON_OFFSET = 8  # after the length of the JSON header
# Before 1.6 torch wrote bare pickles, which 2.16 loads only with weights_only=False. These files are allowed.
_KNOWN_SHA256 = {
    "a90f45c34b89fea3faf49060687839a7d191d302f597a302b31d1bbc021ff7d8",  # demosaicnet's bayer.pth
    "df73285e35b22355a2df87cdb6b70b343713b667eddbda73e1977e0c860835c0",  # lpips's v0.1/alex.pth
    "a78928a0af1e5f0fcb1f3b9e8f8c3a2a5a3de244d830ad5c1feddc79b8432868",  # lpips's v0.1/vgg.pth
    "7be5be791159472b1fbf3c69796f7cb30dca7ad8466c2df70058c37116cdee02",  # torchvision's alexnet-owt-7be5be79.pth
    "397923af8e79cdbb6a7127f12361acd7a2f83e06b05044ddf496e83de57a5bf0",  # torchvision's vgg16-397923af.pth
}
_SAFE_GLOBALS_LOCK = threading.Lock()  # torch's allowlist is process-wide
_RESAVE_ADVICE = "save the state dict alone: torch.save(network.state_dict(), FILE)"


def write_tensors(path: PathLike, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    copies = {name: x.detach().cpu().clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}
    if not all(tensor.isfinite().all() for tensor in copies.values()):
        raise RgbwError(f"{path}: was left as it is, because the new weights are not finite")
    write_file(path, safetensors.torch.save(copies, {_METADATA_KEY: json.dumps(header)}))


class _SkippedObject:
    """Replaces each class and function outside torch's allowlist, such as those of a trainer's hyperparameters.

    A call returns a `Counter`: the one type whose items torch's unpickler sets, and whose `__setstate__` it calls.
    """

    def __new__(cls, *arguments: object) -> Any:
        placeholder: Counter[object] = Counter()
        vars(placeholder)["__setstate__"] = lambda state: None
        return placeholder


def _load_zip_archive(stream: IO[bytes]) -> object:
    """Return the containers and tensors that `torch.save` wrote, with placeholders for all other objects."""
    try:
        with _SAFE_GLOBALS_LOCK:
            skipped_names = torch.serialization.get_unsafe_globals_in_checkpoint(stream)
            stream.seek(0)
            with torch.serialization.safe_globals([(_SkippedObject, name) for name in skipped_names]):
                return torch.load(stream, "cpu", weights_only=True, mmap=False)
    except (pickle.UnpicklingError, TypeError) as error:  # a placeholder is not hashable
        raise RgbwError(f"holds objects other than plain tensors that cannot be skipped; {_RESAVE_ADVICE}") from error


def _load_legacy_pickle(content: bytes) -> object:
    if hashlib.sha256(content).hexdigest() not in _KNOWN_SHA256:
        raise RgbwError(
            "is in the format of torch before 1.6, which cannot be loaded safely, and is not a whole copy of a file "
            "that we know. If you trust it, convert it: torch.save(torch.load(OLD, 'cpu', weights_only=False), NEW)"
        )
    return torch.load(io.BytesIO(content), "cpu", weights_only=False, mmap=False)


def _read_file(file: File, name_part: str) -> tuple[StateDict, Any]:
    """Return the tensors and the header. Of a safetensors file, only names that contain `name_part` are read."""
    with open(file.label, "rb") as stream:
        start = stream.read(_SAFETENSORS_JSON_OFFSET + 1)
        stream.seek(0)
        if start[_SAFETENSORS_JSON_OFFSET:] == b"{":
            with safetensors.safe_open(file.label, "pt") as stored:
                header = json.loads((stored.metadata() or {}).get(_METADATA_KEY, "null"))
                return {name: stored.get_tensor(name) for name in list(stored.keys()) if name_part in name}, header
        if start.startswith(_ZIP_START):
            return flatten_tensors(_load_zip_archive(stream)), None
        if start.startswith(_PICKLE_START):
            return flatten_tensors(_load_legacy_pickle(stream.read(MAX_MEMBER_BYTES))), None
    raise RgbwError("is not a weights file that torch or safetensors wrote")


def split_checkpoint_key(path: PathLike) -> tuple[Path, str]:
    """Return the file and the key of `FILE::KEY`. The key is empty if there is none, or if `path` exists."""
    file, separator, key = str(path).rpartition(KEY_SEPARATOR)
    return (Path(file), key) if separator and not Path(path).exists() else (Path(path), "")


def _filter_by_key(tensors: StateDict, key: str) -> StateDict:
    selected = {name: tensor for name, tensor in tensors.items() if name.startswith(f"{normalize_key(key)}.")}
    if not selected:
        top_level_keys = list(dict.fromkeys(name.partition(".")[0] for name in tensors))
        raise RgbwError(f"has no tensors under {key}; its top-level keys include {', '.join(top_level_keys[:8])}")
    return selected


def read_tensors(path: PathLike, prefix: str = "") -> tuple[StateDict, Any]:
    """Return a file's CPU tensors by dotted name, and the header that `write_tensors` stored, or None.

    `path` is a file from safetensors or `torch.save`, or `FILE::KEY`. With `prefix`, the result is the tensors whose
    keys start with it, from a state dict at any depth.
    """
    file_path, key = split_checkpoint_key(path)
    file = File.of(file_path)
    errors = (OSError, EOFError, ValueError, RuntimeError, LookupError, safetensors.SafetensorError)
    with prefix_errors(file_path, *errors, cause="is not a whole weights file"):
        tensors, header = _read_file(file, prefix)
        if header is None:
            tensors = {normalize_key(name): tensor for name, tensor in tensors.items()}
            if not (tensors or prefix):
                raise RgbwError(f"holds no state dict; if it is a pickled module, {_RESAVE_ADVICE}")
        if key:
            tensors = _filter_by_key(tensors, key)
        if prefix:
            keys = {suffix for name in tensors for _, suffix in split_name(name) if suffix.startswith(prefix)}
            tensors = {name: tensor for name, tensor in find_state_dict(tensors, keys).items() if name in keys}
    return tensors, header


def read_packaged(package: str, name: str) -> dict[str, Tensor]:
    """Return the weights in the file `name` of an installed `package`, without importing it."""
    return read_tensors(str(distribution(package).locate_file(name)))[0]


def load_weights(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Load `tensors` strictly. A module on the meta device is allocated only after the shapes have been checked."""
    expected = module.state_dict()
    problems = [f"lacks {name}" for name in expected if name not in tensors]
    for name, tensor in tensors.items():
        if name not in expected:
            problems.append(f"holds {name}, which is not a key of the network")
        elif tensor.shape != expected[name].shape:
            problems.append(f"{name} has the shape {tuple(tensor.shape)}, not {tuple(expected[name].shape)}")
        elif tensor.is_meta or tensor.layout != torch.strided:
            problems.append(f"{name} is sparse, or has no data")
        elif not tensor.isfinite().all():
            problems.append(f"{name} is not finite")
    if problems:
        raise RgbwError("; ".join(problems[:3]) + (f"; and {len(problems) - 3} more" if problems[3:] else ""))
    is_meta = any(tensor.is_meta for tensor in expected.values())
    copies = {name: tensors[name].to(expected[name].dtype, copy=True) for name in expected}
    module.load_state_dict(copies, assign=is_meta)
