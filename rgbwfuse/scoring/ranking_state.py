"""The state file that lets a finished ranking take more submissions."""

import json
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from rgbwfuse.errors import RgbwError, prefix_errors
from rgbwfuse.storage.config import ConfigModel

RANKING_STATE_NAME = ".ranking.json"


def _migrate_runs(paths: object) -> object:
    """Formats 1 and 2 store one path for each team."""
    return [paths] if isinstance(paths, str) else paths


class RankingState(ConfigModel):
    """The state of a ranking. Format 1 has only `teams` and `scores`, and format 2 has no `crops`."""

    format: Literal[1, 2, 3] = 3
    # The absolute paths of each team's runs.
    teams: dict[str, Annotated[list[str], BeforeValidator(_migrate_runs)]] = Field(default_factory=dict)
    named: list[str] = Field(default_factory=list)  # the teams whose names the user gave
    scores: dict[str, dict[str, float]] = Field(default_factory=dict)  # by the digest of all inputs to a frame's scores
    regions: list[str] = Field(default_factory=list)  # of the crop figure, as the user gave them
    full_frames: bool = False
    # The automatic (x, y, width, height) crops by frame name. They are kept when a team joins, so links stay valid.
    crops: dict[str, list[tuple[int, int, int, int]]] = Field(default_factory=dict)

    def get_explicit_names(self) -> dict[str, str | None]:
        """Return by path the name that the user gave each submission, or None."""
        return {path: team if team in self.named else None for team, paths in self.teams.items() for path in paths}


def read_ranking_state(directory: Path, force: bool) -> RankingState:
    """Return the state in `directory`, or an empty one if the file is missing or, with `force`, corrupt."""
    path = directory / RANKING_STATE_NAME
    try:
        with prefix_errors(path, OSError, ValueError, cause="is damaged; pass `force` to rank afresh"):
            return RankingState.parse(json.loads(path.read_bytes())) if path.exists() else RankingState()
    except RgbwError:
        if not force:
            raise
        return RankingState()
