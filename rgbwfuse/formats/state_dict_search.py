"""Find one network's state dict among the tensors of a training checkpoint.

Wrapper keys and module prefixes are both parts of a dotted name, so `{"state_dict": {"model.conv.weight": x}}` has
the tensor `state_dict.model.conv.weight`, and its network is under the prefix `state_dict.model.`.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import Tensor

from rgbwfuse.errors import RgbwError
from rgbwfuse.progress import log

KEY_SEPARATOR = "::"  # FILE::KEY selects the tensors under KEY
_BASICSR_PREFIXES = ("params_ema.", "params.")  # BasicSR stores both, and evaluates the first
_MAX_VISIT_COUNT = 8  # of one container: several keys may refer to one state dict, and a pickle may contain cycles

type StateDict = dict[str, Tensor]


def flatten_tensors(stored: object) -> StateDict:
    """Return the tensors in nested dicts, lists and tuples by dotted name. Other values are omitted."""
    visit_counts: Counter[int] = Counter()

    def iterate_tensors(value: object, prefix: str) -> Iterator[tuple[str, Tensor]]:
        if isinstance(value, dict | list | tuple) and visit_counts[id(value)] < _MAX_VISIT_COUNT:
            visit_counts[id(value)] += 1
            for key, child in value.items() if isinstance(value, dict) else enumerate(value):
                if isinstance(child, Tensor):
                    yield f"{prefix}{key}", child
                else:
                    yield from iterate_tensors(child, f"{prefix}{key}.")

    return dict(iterate_tensors(stored, ""))


def normalize_key(key: str) -> str:
    """Return `key` without the parts that `torch.compile` inserts for each compiled module."""
    return ".".join(part for part in key.split(".") if part != "_orig_mod")


def split_name(name: str) -> list[tuple[str, str]]:
    """Return every split of the dotted `name` into a prefix, which is empty or ends in a dot, and a key."""
    starts = [0, *(index + 1 for index, character in enumerate(name) if character == ".")]
    return [(name[:start], name[start:]) for start in starts]


def _find_prefixes(names: Collection[str], keys: Collection[str]) -> list[str]:
    """Return the prefixes under which most of `keys` occur. One inside another is a submodule, and is omitted."""
    match_counts = Counter(prefix for name in names for prefix, key in split_name(name) if key in keys)
    max_count = max(match_counts.values(), default=0)
    prefixes = {prefix for prefix, count in match_counts.items() if count == max_count}
    return sorted(prefix for prefix in prefixes if prefixes.isdisjoint(outer for outer, _ in split_name(prefix)[:-1]))


def _get_shapes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {key: tensor.shape for key, tensor in tensors.items()}


def _has_equal_tensors(first: StateDict, second: StateDict) -> bool:
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def _select_unique(candidates: dict[str, StateDict]) -> StateDict:
    """Return the state dict among `candidates` by prefix, or raise if they differ and no convention selects one."""
    for basicsr_prefix in _BASICSR_PREFIXES:
        candidates = {key: value for key, value in candidates.items() if key.startswith(basicsr_prefix)} or candidates
    (prefix, state_dict), *others = candidates.items()
    if not all(_has_equal_tensors(state_dict, other) for _, other in others):
        keys = [prefix.removesuffix(".") for prefix in candidates]
        raise RgbwError(
            f"holds {len(keys)} different state dicts that match the network, under {', '.join(keys)}; "
            f"select one by appending its key to the path, as in FILE{KEY_SEPARATOR}{keys[0]}"
        )
    if prefix:
        log.info("Using the weights under the checkpoint's key %s", prefix.removesuffix("."))
    return state_dict


def _group_by_prefix(tensors: StateDict, keys: Collection[str]) -> dict[str, StateDict]:
    groups: dict[str, StateDict] = {prefix: {} for prefix in _find_prefixes(tensors, keys)}
    for name, tensor in tensors.items():
        for prefix, key in split_name(name):
            if prefix in groups:
                groups[prefix][key] = tensor
    return groups


def find_state_dict(tensors: StateDict, marker_keys: Collection[str]) -> StateDict:
    """Return the state dict that has `marker_keys`, without its prefix, or `tensors` if there is none."""
    return _select_unique(_group_by_prefix(tensors, marker_keys) or {"": tensors})


def match_state_dict(tensors: StateDict, expected: Mapping[str, Tensor]) -> StateDict:
    """Return the state dict with the keys and shapes of `expected`, or else the closest, which will not load."""
    expected_keys = {normalize_key(key): key for key in expected}
    candidates = {
        prefix: {expected_keys.get(key, key): tensor for key, tensor in group.items()}
        for prefix, group in _group_by_prefix(tensors, expected_keys).items()
    }
    if expected and not candidates:
        raise RgbwError(
            f"has none of the network's keys, such as {next(iter(expected))}; its first is {next(iter(tensors))}"
        )
    matches = {prefix: group for prefix, group in candidates.items() if _get_shapes(group) == _get_shapes(expected)}
    return _select_unique(matches) if matches else next(iter(candidates.values()), tensors)
