"""Keep `synth` from losing or publishing the held-out data of a challenge in its output directory."""

import shutil
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from rgbwfuse.challenge.assignment import Assignment
from rgbwfuse.challenge.secret import generate_secret, read_secret
from rgbwfuse.datasets.held_out import list_source_keys, parse_source_rows
from rgbwfuse.errors import ErrorCollector, RgbwError, prefix_errors
from rgbwfuse.progress import log
from rgbwfuse.storage.atomic_write import write_file
from rgbwfuse.storage.files import PathLike
from rgbwfuse.storage.output_manifest import read_output_manifest
from rgbwfuse.storage.split_roles import (
    HELD_OUT_ROLES,
    ORGANIZER_DIRECTORY,
    ROLE_FILE,
    SECRET_FILE,
    SOURCES_FILE,
    TRAIN,
    RoleResolver,
    encode_role,
)

SECRET_PATH = f"{ORGANIZER_DIRECTORY}/{SECRET_FILE}"
SOURCES_PATH = f"{ORGANIZER_DIRECTORY}/{SOURCES_FILE}"


def contains_challenge(directory: Path) -> bool:
    """Return whether `directory` has files from `synth` with `split`, even if its secret has been moved elsewhere."""
    manifest = read_output_manifest(directory)
    has_listed_files = SECRET_PATH in manifest and any((directory / name).exists() for name in manifest)
    return has_listed_files or RoleResolver().is_organizer_directory(directory / ORGANIZER_DIRECTORY)


def check_outside_splits(output_path: Path) -> None:
    """Raise if `output_path` is in a split, where it would be published or scored with that split."""
    if role := RoleResolver().find_role(output_path):
        raise RgbwError(f"{output_path}: lies in the {role} split of a challenge; choose another `out`")


def check_output_directory(output_directory: Path, writes_challenge: bool) -> None:
    """Raise if `synth` would write into a part of a challenge, or replace a challenge by a plain dataset."""
    check_outside_splits(output_directory)
    if RoleResolver().is_organizer_directory(output_directory):
        raise RgbwError(f"{output_directory}: holds a challenge's secret and held-out data; choose another `out`")
    if not writes_challenge and contains_challenge(output_directory):
        raise RgbwError(
            f"{output_directory}: holds a challenge, whose secret and held-out ground truth not even `force` deletes; "
            "pass `split` to regenerate it, or choose another `out`"
        )


def resolve_secret(secret_path: PathLike | None, output_directory: Path) -> bytes:
    """Return the secret in `secret_path`, else that of the challenge in `output_directory`, else a new one."""
    stored_path = output_directory / SECRET_PATH
    if secret_path is None and not contains_challenge(output_directory):
        return generate_secret()
    if secret_path is None and not stored_path.exists():
        raise RgbwError(f"{stored_path}: is missing from this challenge; pass `secret`, or choose another `out`")
    secret = read_secret(stored_path if secret_path is None else secret_path)
    if stored_path.exists() and read_secret(stored_path) != secret:
        raise RgbwError(
            f"{stored_path}: differs from `secret` {secret_path}, and not even `force` replaces it; "
            "choose another `out`"
        )
    return secret


def check_roles_unchanged(assignments: Sequence[Assignment], output_directory: Path) -> None:
    """Raise if `assignments` drop a held-out source of the challenge in `output_directory`, or move a source."""
    if not contains_challenge(output_directory):
        return
    previous_roles = {
        path.stem: role
        for role in HELD_OUT_ROLES
        for path in (output_directory / ORGANIZER_DIRECTORY / role).glob("ImgInfo/*/*.xml")
    }
    new_roles = {
        key: item.role for item in assignments for key in list_source_keys(item.source.label, item.source.digest)
    }
    source_list, problems = output_directory / SOURCES_PATH, ErrorCollector()
    with prefix_errors(source_list, OSError):
        content = source_list.read_bytes()  # not through `File`, which would forbid replacing it
    for row in parse_source_rows(content, source_list):
        previous_role = row.role or previous_roles.get(row.scene, TRAIN)
        new_role = new_roles.get(row.key)
        if new_role is None and previous_role != TRAIN:
            change = f"delete the held-out ground truth of {row.source}, which is not among the sources"
        elif new_role not in (None, previous_role):
            change = f"move {row.source} from {previous_role} to {new_role}"
        else:
            continue
        problems.append(f"{output_directory}: regenerating this challenge would {change}; choose another `out`")
    problems.raise_if_any()


def archive_replaced_splits(output_directory: Path, staging_directory: Path) -> None:
    """Copy the held-out splits to `organiser/replaced/N` if `staging_directory` lacks any of their ground truth."""
    organizer_directory = output_directory / ORGANIZER_DIRECTORY
    pairs = [
        (path, staging_directory / path.relative_to(output_directory))
        for role in HELD_OUT_ROLES
        for path in (organizer_directory / role).glob("GT_bayer/*/*.bin")
    ]
    if all(staged.is_file() and staged.read_bytes() == existing.read_bytes() for existing, staged in pairs):
        return
    candidates = (organizer_directory / "replaced" / str(number) for number in count(1))
    archive_directory = next(path for path in candidates if not path.exists())
    for role in HELD_OUT_ROLES:
        if (organizer_directory / role).is_dir():
            write_file(archive_directory / role / ROLE_FILE, encode_role(role))
            shutil.copytree(organizer_directory / role, archive_directory / role, dirs_exist_ok=True)
    shutil.copyfile(organizer_directory / SOURCES_FILE, archive_directory / SOURCES_FILE)
    log.info("Kept the previous held-out splits in %s.", archive_directory)
