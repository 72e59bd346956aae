"""Plan the scenes and metadata files of a challenge's three splits."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from rgbwfuse.challenge.assignment import Assignment
from rgbwfuse.challenge.overwrite import SECRET_PATH, SOURCES_PATH
from rgbwfuse.challenge.secret import compute_keyed_hash
from rgbwfuse.datasets.held_out import format_digest
from rgbwfuse.formats.sensor_toml import SENSOR_FILE, encode_dataset_metadata
from rgbwfuse.formats.tables import encode_csv
from rgbwfuse.progress import format_count, log
from rgbwfuse.sensor.sensor import Sensor
from rgbwfuse.simulation.dataset_layout import DatasetLayout, PlannedScene
from rgbwfuse.storage.split_roles import HELD_OUT_ROLES, ORGANIZER_DIRECTORY, ROLE_FILE, TRAIN, encode_role


def plan_split(assignments: Sequence[Assignment], sensor: Sensor, secret: bytes, settings: str) -> list[PlannedScene]:
    """Return a plan for each assignment. Scene names and their order reveal nothing about the sources.

    The random streams depend on `settings`, because one noise field at two strengths could be subtracted out. The
    name, the capture and the noise each have their own stream, so that a published one reveals nothing of another.
    """
    plans = []
    for number, assignment in enumerate(assignments, 1):
        source, role = assignment.source, assignment.role
        name_rng, capture_rng, noise_rng = (
            np.random.default_rng(compute_keyed_hash(secret, f"{purpose} {source.digest} {settings}"))
            for purpose in ("name", "capture", "noise")
        )
        layout = DatasetLayout(sensor, role)
        directories = (TRAIN, None) if role == TRAIN else (f"{ORGANIZER_DIRECTORY}/{role}", role)
        name = layout.sample_scene_name(number, name_rng)
        plans.append(PlannedScene(source, name, layout, assignment.gains, capture_rng, noise_rng, *directories))
    return plans


def encode_split_metadata(
    plans: Sequence[PlannedScene], assignments: Sequence[Assignment], secret: bytes
) -> dict[str, str]:
    """Return, by relative path, the secret, the source list, and each split's sensor file and role."""
    texts, rows = {SECRET_PATH: f"{secret.hex()}\n"}, []
    plans_by_directory = defaultdict(list)
    for plan, assignment in zip(plans, assignments, strict=True):
        row: dict[str, object] = {"scene": plan.name, "source": plan.source.label, "split": assignment.role}
        rows.append(row | {"group": assignment.group_index, "digest": format_digest(plan.source.digest)})
        for directory in plan.directories:
            plans_by_directory[directory].append(plan)
    for directory, directory_plans in plans_by_directory.items():
        layout = directory_plans[0].layout
        gains = sorted({gain for plan in directory_plans for gain in plan.gains})
        texts[f"{directory}/{SENSOR_FILE}"] = encode_dataset_metadata(layout.sensor, gains)
        texts[f"{directory}/{ROLE_FILE}"] = encode_role(layout.split)
    return texts | {SOURCES_PATH: encode_csv(rows)}


def log_split(assignments: Sequence[Assignment]) -> None:
    """Log the size of each split and, if any sources are related, how many groups it has."""
    group_indices = defaultdict(list)
    for assignment in assignments:
        group_indices[assignment.role].append(assignment.group_index)
    sizes = []
    for role, indices in group_indices.items():
        group_count = len(set(indices))
        grouping = f" in {format_count(group_count, 'group')} of related sources" if group_count < len(indices) else ""
        sizes.append(f"{role} has {format_count(len(indices), 'scene')}{grouping}")
    log.info("Split: %s.", "; ".join(sizes))
    if any(len(set(group_indices[role])) < len(group_indices[role]) for role in HELD_OUT_ROLES):
        log.warning(
            "Participants can average the inputs of related held-out scenes. To prevent that, keep one source of each "
            "group in %s and make a new challenge.",
            SOURCES_PATH,
        )
