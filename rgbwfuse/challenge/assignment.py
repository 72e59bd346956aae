"""Assign groups of sources to splits, and held-out groups to gains, by the secret."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rgbwfuse.challenge.secret import compute_keyed_hash
from rgbwfuse.errors import RgbwError
from rgbwfuse.simulation.sources import Source
from rgbwfuse.storage.split_roles import HELD_OUT_ROLES, TEST, TRAIN, VALID

type Group = Sequence[Source]


@dataclass(frozen=True)
class Assignment:
    """A source's split, and the gains in dB at which its scene is written. `group_index` is shared by duplicates."""

    source: Source
    role: str
    gains: tuple[int, ...]
    group_index: int


def compute_quotas(fractions: Sequence[float], source_count: int) -> dict[str, int]:
    """Return the number of sources, at least 1, for each held-out split. Training takes the remainder."""
    if len(fractions) != 3 or not all(0 < fraction < math.inf for fraction in fractions):
        raise RgbwError("`split` takes three fractions above 0, for training, validation and test, such as 70,15,15")
    valid_count, test_count = (max(round(source_count * fraction / sum(fractions)), 1) for fraction in fractions[1:])
    if valid_count + test_count >= source_count:
        raise RgbwError(
            f"`split`: {source_count} is too few sources to leave one for training; give more, or other fractions"
        )
    return {VALID: valid_count, TEST: test_count}


def assign_sources(
    groups: Sequence[Group], quotas: Mapping[str, int], gains: Sequence[int], secret: bytes, all_gains: bool
) -> list[Assignment]:
    """Return an assignment for each source: those of train, valid and test in turn, each shuffled by `secret`.

    Unless `all_gains` is set, a held-out group has one gain. Otherwise the prediction for its lowest gain could be
    submitted for the others.
    """
    groups_by_role = _assign_roles(groups, quotas, secret)
    scene_counts: Counter[int] = Counter()
    assignments: list[Assignment] = []
    group_index = 0
    for role, role_groups in groups_by_role.items():
        if all_gains or role not in HELD_OUT_ROLES:
            group_gains = [tuple(gains)] * len(role_groups)
        else:
            group_gains = [(gain,) for gain in _assign_gains(role_groups, gains, secret, scene_counts)]
        role_assignments = []
        for group, assigned_gains in zip(role_groups, group_gains, strict=True):
            group_index += 1
            role_assignments += [Assignment(source, role, assigned_gains, group_index) for source in group]
        assignments += sorted(role_assignments, key=lambda item: _hash_group([item.source], secret, "order"))
    return assignments


def _hash_group(group: Group, secret: bytes, purpose: str) -> int:
    return min(compute_keyed_hash(secret, f"{purpose} {source.digest}") for source in group)


def _assign_roles(groups: Sequence[Group], quotas: Mapping[str, int], secret: bytes) -> dict[str, list[Group]]:
    """Fill each held-out split as near to its quota as whole groups allow.

    The smallest groups are held out first, because the inputs of duplicates could be averaged to reduce their noise.
    """
    if len(groups) < 3:
        largest = max(groups, key=len)
        raise RgbwError(
            f"`split` needs at least 3 unrelated sources, but found {len(groups)}: {len(largest)} sources, such as "
            f"{largest[0].label} and {largest[1].label}, are near-duplicates or frames of one clip; add sources, or "
            "pass `skip_similarity_check` if they only look alike"
        )
    remaining = sorted(groups, key=lambda group: (-len(group), _hash_group(group, secret, "order")))
    groups_by_role: dict[str, list[Group]] = {TRAIN: remaining, VALID: [], TEST: []}
    for role, reserved_group_count in ((TEST, 2), (VALID, 1)):
        source_count = 0
        while len(remaining) > reserved_group_count:
            if source_count and source_count + len(remaining[-1]) / 2 >= quotas[role]:
                break
            source_count += len(remaining[-1])
            groups_by_role[role].append(remaining.pop())
    return groups_by_role


def _assign_gains(groups: Sequence[Group], gains: Sequence[int], secret: bytes, totals: Counter[int]) -> list[int]:
    """Return a gain for each of one split's `groups`, and add the scenes at each gain to `totals`.

    Each group in turn takes the gain with the fewest scenes in this split, and then in all splits.
    """
    shuffled_gains = sorted(gains, key=lambda gain: compute_keyed_hash(secret, f"gain order {gain}"))
    order = sorted(range(len(groups)), key=lambda i: (-len(groups[i]), _hash_group(groups[i], secret, "gain")))
    split_counts: Counter[int] = Counter()
    assigned_gains = [0] * len(groups)
    for index in order:
        gain = min(shuffled_gains, key=lambda gain: (split_counts[gain], totals[gain]))
        assigned_gains[index] = gain
        split_counts[gain] += len(groups[index])
        totals[gain] += len(groups[index])
    return assigned_gains
