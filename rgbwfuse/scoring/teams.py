"""Assign each submission of a ranking to a team, and read each team's submissions."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from rgbwfuse.datasets.dataset import Dataset
from rgbwfuse.datasets.submission import Submission, infer_team_name, read_submission
from rgbwfuse.errors import RgbwError
from rgbwfuse.progress import log
from rgbwfuse.storage.files import PathLike, as_paths

_MAX_LISTED_ERRORS = 3  # in a broken submission's note; the log has all of them

type Submissions = Sequence[PathLike] | Mapping[str, PathLike | Sequence[PathLike]]


def _split_name(submission: PathLike) -> tuple[str | None, PathLike]:
    """Return the name and path in NAME=PATH. Both may contain "=", so the split whose path exists is preferred."""
    if not isinstance(submission, str) or os.path.lexists(submission):
        return None, submission
    splits = [(submission[: match.start()], submission[match.end() :]) for match in re.finditer("(?<!^)=", submission)]
    for name, path in splits:
        if os.path.lexists(path):
            return name, path
    return splits[0] if splits and os.sep not in splits[0][0] else (None, submission)


def _list_named_paths(submissions: Submissions) -> Iterator[tuple[str | None, PathLike]]:
    if not isinstance(submissions, Mapping):
        yield from map(_split_name, as_paths(submissions))
        return
    for name, runs in submissions.items():
        paths = as_paths(runs)
        if not paths:
            raise RgbwError(f"{name}: has no runs; expected a path or a list of paths")
        yield from ((name, path) for path in paths)


def parse_explicit_names(submissions: Submissions) -> dict[str, str | None]:
    """Return by absolute path the name that the user gave each submission, or None."""
    names: dict[str, str | None] = {}
    for name, path in _list_named_paths(submissions):
        if name is not None and not (name.strip() and path):
            raise RgbwError(f"{name}={path}: write a named submission as NAME=PATH")
        absolute_path = os.path.abspath(path)
        if name and names.get(absolute_path) not in (None, name):
            raise RgbwError(f"{path}: is named both {names[absolute_path]} and {name}")
        names[absolute_path] = name or names.get(absolute_path)
    return names


def _make_unique_names(paths: Sequence[str], used_names: Collection[str]) -> list[str]:
    """Return names for `paths` with equal file names, from the nearest parent directories that differ."""
    components = [(infer_team_name(path), *(parent.name for parent in Path(path).parents[:-1])) for path in paths]
    stops = range(1, max(map(len, components)) + 1)
    stop = next((stop for stop in stops if len({parts[:stop] for parts in components}) == len(components)), 1)
    start = next((count for count in range(stop) if len({parts[: count + 1] for parts in components}) > 1), 0)
    short_names = ["/".join(reversed(parts[start:stop])) for parts in components]
    if all(name and name not in used_names for name in short_names):
        return short_names
    return ["/".join(reversed(parts[:stop])) for parts in components]


def assign_team_names(explicit_names: Mapping[str, str | None]) -> dict[str, list[str]]:
    """Return the paths of each team's runs. Only submissions with the same explicit name are runs of one team.

    A submission without a name is named after its file, or after its directories if other files have the same name.
    """
    paths_by_name = defaultdict(list)
    for path, name in explicit_names.items():
        if name is None:
            paths_by_name[infer_team_name(path)].append(path)
    names = {path: name for path, name in explicit_names.items() if name}
    names |= {paths[0]: name for name, paths in paths_by_name.items() if len(paths) == 1}
    for paths in paths_by_name.values():
        if len(paths) > 1:
            names |= zip(paths, _make_unique_names(paths, names.values()), strict=True)
    teams: dict[str, list[str]] = {}
    for path in explicit_names:
        runs = teams.setdefault(names[path], [])
        if runs and not (explicit_names[path] and explicit_names[runs[0]]):
            raise RgbwError(
                f"{path} and {runs[0]} would be the same team; write NAME=PATH with two names for two teams, "
                "or with one name for two runs of a team"
            )
        runs.append(path)
    return teams


def _format_reason(error: RgbwError, path: str, label: str | None) -> str:
    """Return the note for a broken submission, without the organizer's directories: leaderboards are published."""
    file = Path(path).name
    messages = [text.replace(f"{path}: ", "").replace(path + os.sep, "").replace(path, file) for text in error.problems]
    if unlisted := messages[_MAX_LISTED_ERRORS:]:
        messages[_MAX_LISTED_ERRORS:] = [f"and {len(unlisted)} more"]
    return "broken: " + (f"{label}: " if label else "") + "; ".join(messages)


def read_team_submissions(
    teams: Mapping[str, Sequence[str]], dataset: Dataset, shapes: Mapping[str, tuple[int, ...]]
) -> tuple[dict[str, list[Submission]], dict[str, str]]:
    """Return by team the runs that can be scored, and the reason for each other team.

    One broken run breaks its team, because a mean over the remaining runs would not be the requested one.
    """
    runs_by_team: dict[str, list[Submission]] = {}
    broken: dict[str, str] = {}
    for team, paths in teams.items():
        runs = []
        for run_number, path in enumerate(paths, 1):
            try:
                runs.append(replace(read_submission(path, dataset, shapes), team=team))
            except RgbwError as error:
                log.info("%s", error)
                file = Path(path).name
                label = f"run {run_number}, {file}" if len(paths) > 1 else file
                broken.setdefault(team, _format_reason(error, path, None if label == team else label))
        if team not in broken:
            runs_by_team[team] = runs
    if not runs_by_team:
        raise RgbwError("no submission can be scored", *(f"{team}: {reason}" for team, reason in broken.items()))
    return runs_by_team, broken
