"""Rank many submissions."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rgbwfuse.challenge.overwrite import check_outside_splits
from rgbwfuse.datasets.dataset import read_dataset
from rgbwfuse.datasets.selection import log_scored_frames
from rgbwfuse.datasets.sensor_resolution import SensorLike
from rgbwfuse.errors import ErrorCollector, RgbwError
from rgbwfuse.report import tables
from rgbwfuse.report.collector import ReportPlan, check_report_options
from rgbwfuse.report.regions import parse_regions, to_region_list
from rgbwfuse.report.writer import COST_PLOT_NAMES, get_report_names, write_report
from rgbwfuse.runtime.distributed import DistributedContext
from rgbwfuse.scoring.cache import RenderCache
from rgbwfuse.scoring.costs import read_cost
from rgbwfuse.scoring.evaluation import Evaluation, check_ground_truth, get_scene_gains
from rgbwfuse.scoring.leaderboard import build_leaderboard
from rgbwfuse.scoring.ranking_state import RANKING_STATE_NAME, RankingState, read_ranking_state
from rgbwfuse.scoring.results import Result
from rgbwfuse.scoring.runs import compute_run_means, merge_run_costs
from rgbwfuse.scoring.scorer import Scorer
from rgbwfuse.scoring.teams import Submissions, assign_team_names, parse_explicit_names, read_team_submissions
from rgbwfuse.storage.atomic_write import write_file
from rgbwfuse.storage.files import PathLike
from rgbwfuse.storage.inputs import track_inputs
from rgbwfuse.storage.output_directory import OutputDirectory, lock_output_directory
from rgbwfuse.storage.output_manifest import read_output_manifest


@dataclass(frozen=True)
class Ranking:
    """The result of `rank`.

    Args:
        board: The leaderboard's rows, best first and broken submissions last. Each has "rank", "team" and "note". A
            scored one also has its mean scores, the ranking score's 95% interval and its value at each gain, and the
            costs in any readme: "self-reported runtime (s)", "device", "parameters", "multiply-adds per pixel".
            If any team has several runs, "runs" counts them, each score is the mean over runs, and "M4 std",
            "PSNR std" and so on are sample standard deviations over runs (None for a single run).
        results: By team, best first, each frame's scores, averaged over the team's runs.
        broken: By team, the reason that its submission could not be scored.
        runs: By team, best first, the scores of each run in the order given.

    Example:
        >>> ranking = rgbwfuse.rank(["team-b", "absent.zip"], "DATASET", "my-standings", report=False)
        >>> [(row["rank"], row["team"]) for row in ranking.board]
        [(1, 'team-b'), (None, 'absent')]
        >>> ranking.broken
        {'absent': 'broken: absent.zip: No such file or directory'}
    """

    board: list[dict[str, Any]]
    results: dict[str, Result]
    broken: dict[str, str]
    runs: dict[str, list[Result]] = field(default_factory=dict)


class _RankingJob(NamedTuple):
    """`state` has this ranking's teams and settings, and the scores of the previous ranking, which it may extend."""

    directory: Path
    state: RankingState
    extends: bool
    previous_files: dict[str, Path]


def _migrate_manifest(output: OutputDirectory) -> None:
    """Add the files of a format 1 ranking, which has no output manifest, so that a new team may replace them."""
    if RANKING_STATE_NAME not in read_output_manifest(output.path) and (output.path / RANKING_STATE_NAME).is_file():
        names = (*tables.TABLE_FILE_NAMES, tables.GAIN_TABLE_NAME, RANKING_STATE_NAME, "report.html", "crops.png")
        output.register_files(name for name in names if (output.path / name).is_file())


@contextmanager
def _open_ranking_directory(
    out: Path, submissions: Submissions, report: bool, regions: list[str], full_frames: bool, force: bool
) -> Iterator[_RankingJob]:
    with lock_output_directory(out, "rank", force) as output:
        previous = read_ranking_state(out, force)
        retained = RankingState() if force else previous
        known_names = retained.get_explicit_names()
        names_by_path = known_names | {
            path: name or known_names.get(path) for path, name in parse_explicit_names(submissions).items()
        }
        state = RankingState(
            teams=assign_team_names(names_by_path),
            named=list(dict.fromkeys(filter(None, names_by_path.values()))),
            scores=previous.scores,
            regions=regions or retained.regions,
            full_frames=full_frames or retained.full_frames,
            crops=retained.crops,
        )
        extends = 0 < len(known_names) < len(names_by_path)
        output.force = force or extends
        if output.force:
            _migrate_manifest(output)
        report_names = (*get_report_names(state.full_frames), *COST_PLOT_NAMES) if report else ()
        replaced = output.check((*tables.TABLE_FILE_NAMES, tables.GAIN_TABLE_NAME, RANKING_STATE_NAME, *report_names))
        yield _RankingJob(output.staging_directory, state, extends, {name: out / name for name in replaced})
        output.commit(mutable_names=[RANKING_STATE_NAME])


@track_inputs()
def rank(
    submissions: Submissions,
    truth: PathLike,
    out: PathLike,
    *,
    scorer: Scorer | None = None,
    sensor: SensorLike = None,
    gains: Sequence[float] | None = None,
    report: bool = True,
    regions: Sequence[str] = (),
    full_frames: bool = False,
    force: bool = False,
    skip_cfa_check: bool = False,
) -> Ranking:
    """Rank submissions by M4, or by PSNR where the scorer has no LPIPS, and write the tables and the report.

    New teams join a ranking that is already in `out`, which keeps its regions and full frames. Frames that were scored
    there before are not scored again. A broken submission is listed with its reason, and the others are scored.

    Args:
        submissions: Directories or zips. A team is named after its file, or its directory if file names are equal.
            "NAME=PATH", or a mapping from names to paths, names them. Submissions with the same name, or a list of
            paths in a mapping, are runs of one team, such as training seeds.
        truth: A dataset with ground truth, or a platform's `ref/` directory.
        out: The directory for `leaderboard.csv`, `.json`, `.md` and `.tex`, `leaderboard-gains.tex`, `frames.csv` and
            the report.
        scorer: Selects the LPIPS network and the device. By default the official one.
        sensor: The sensor of the frames. By default the one that the dataset records, or else the challenge's.
        gains: The gains to score, in dB. By default the dataset's.
        report: Write `report.html`, the figure `crops` and, if any readme states a cost, the plot `cost`. The last
            two come as PNG and PDF.
        regions: The figure's crops, each "SCENE:X,Y,W,H" in pixels from the top left. By default, where the
            submissions differ most.
        full_frames: Write lossless full frames to `report-frames/`, so that the report can show any part.
        force: Replace the ranking in `out` with one of exactly these submissions and options.
        skip_cfa_check: Do not compare pixel statistics with the sensor's CFA pattern.

    Returns:
        The leaderboard, and each team's scores by frame.

    Example:
        >>> ranking = rgbwfuse.rank(["Ours=submission.zip", "team-b"], "DATASET", "my-ranking")
        >>> sorted(ranking.results)
        ['Ours', 'team-b']
        >>> len(rgbwfuse.rank(["team-c"], "DATASET", "my-ranking").board)
        3
        >>> rgbwfuse.rank({"Ours": ["submission.zip", "team-b"]}, "DATASET", "my-seeds", report=False).board[0]["runs"]
        2
    """
    check_outside_splits(Path(out))
    check_report_options(report, regions, full_frames)
    dataset = read_dataset(truth, sensor, gains, skip_cfa_check=skip_cfa_check)
    scorer = scorer or Scorer()
    problems = ErrorCollector()
    shapes = check_ground_truth(dataset, scorer, problems)
    problems.raise_if_any()
    scene_gains = get_scene_gains(dataset)
    parse_regions(regions, shapes, scene_gains)  # raises for an invalid region before `out` is modified
    context = DistributedContext.join(scorer.device)
    with context.enter_on_main_process(
        _open_ranking_directory(Path(out), submissions, report, to_region_list(regions), full_frames, force)
    ) as job:
        state = job.state
        runs_by_team, broken = read_team_submissions(state.teams, dataset, shapes)
        figure_regions = parse_regions(state.regions, shapes, scene_gains)
        plan = None
        if report:
            plan = ReportPlan(job.directory, figure_regions, state.full_frames, job.previous_files, state.crops)
        all_runs = [run for runs in runs_by_team.values() for run in runs]
        evaluation = Evaluation(dataset, shapes, all_runs, scorer, RenderCache(), plan, state.scores)
        if job.extends and not state.scores.keys() <= evaluation.compute_digests():
            raise RgbwError(
                f"{out}: its submissions, ground truth or settings have changed; pass `force` with all submissions"
            )
        costs = {team: merge_run_costs([read_cost(run.readmes) for run in runs]) for team, runs in runs_by_team.items()}
        log_scored_frames(dataset)
        evaluated = evaluation.run(context)
        board = build_leaderboard(evaluated.runs, broken, costs, evaluated.repeated_scenes)
        ranked_runs = {row["team"]: evaluated.runs[row["team"]] for row in board if row["rank"]}

        def write_files() -> None:
            tables.write_tables(job.directory, board, ranked_runs)
            stored_state = state.model_dump() | {"scores": evaluated.scores_by_digest}
            if plan:
                first_run_scores = {team: runs[0].frames for team, runs in ranked_runs.items()}
                stored_state["crops"] = write_report(plan, board, first_run_scores)
            write_file(job.directory / RANKING_STATE_NAME, json.dumps(stored_state))

        context.run_on_main_process(write_files)
    return Ranking(board, {team: compute_run_means(runs) for team, runs in ranked_runs.items()}, broken, ranked_runs)
