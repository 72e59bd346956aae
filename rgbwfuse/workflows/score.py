"""Score one submission."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from rgbwfuse.challenge.overwrite import check_outside_splits
from rgbwfuse.datasets.dataset import read_dataset
from rgbwfuse.datasets.selection import log_scored_frames
from rgbwfuse.datasets.sensor_resolution import SensorLike
from rgbwfuse.report.collector import ReportPlan, check_report_options
from rgbwfuse.report.regions import parse_regions
from rgbwfuse.report.writer import get_report_names, write_report
from rgbwfuse.runtime.distributed import DistributedContext
from rgbwfuse.scoring import results
from rgbwfuse.scoring.cache import RenderCache
from rgbwfuse.scoring.evaluation import Evaluation, get_scene_gains, read_scorable_submission
from rgbwfuse.scoring.flicker import add_flicker
from rgbwfuse.scoring.results import Result
from rgbwfuse.scoring.scorer import Scorer
from rgbwfuse.storage.files import PathLike
from rgbwfuse.storage.inputs import track_inputs
from rgbwfuse.storage.output_directory import open_output_directory


@track_inputs()
def score(
    submission: PathLike,
    truth: PathLike,
    out: PathLike | None = None,
    *,
    scorer: Scorer | None = None,
    sensor: SensorLike = None,
    gains: Sequence[float] | None = None,
    report: bool = True,
    regions: Sequence[str] = (),
    full_frames: bool = False,
    cache: bool = True,
    force: bool = False,
    skip_cfa_check: bool = False,
) -> Result:
    """Return the challenge's scores of a submission. Every file is checked first, and all errors are raised at once.

    Args:
        submission: A directory or zip with one Bayer frame for each scene and gain.
        truth: A dataset with ground truth, or a platform's `ref/` directory.
        out: A directory for `scores.txt`, `scores.json`, `frames.csv` and the report. By default nothing is written.
        scorer: Selects the LPIPS network and the device. By default the official one.
        sensor: The sensor of the frames. By default the one that the dataset records, or else the challenge's.
        gains: The gains to score, in dB. By default the dataset's.
        report: Write `report.html`, and the figure as `crops.png` and `crops.pdf`.
        regions: The figure's crops, each "SCENE:X,Y,W,H" in pixels from the top left. By default, where the
            submission differs most from the ground truth.
        full_frames: Write lossless full frames to `report-frames/`, so that the report can show any part.
        cache: Keep the ground truth's renders on disk for the next call. Only the CPU uses it.
        force: Replace the files of an earlier `score` in `out`.
        skip_cfa_check: Do not compare pixel statistics with the sensor's CFA pattern.

    Returns:
        Each frame's scores, and their means. A clip's frames have `Flicker` too.

    Example:
        >>> result = rgbwfuse.score("submission.zip", "DATASET", "my-scores", regions=["001:16,8,48,48"])
        >>> result.by_gain[24]["PSNR"] > result.by_gain[42]["PSNR"]
        True
    """
    if out:
        check_outside_splits(Path(out))
    report = report and bool(out)
    check_report_options(report, regions, full_frames)
    dataset = read_dataset(truth, sensor, gains, skip_cfa_check=skip_cfa_check)
    scorer = scorer or Scorer()
    predictions, shapes = read_scorable_submission(submission, dataset, scorer)
    figure_regions = parse_regions(regions, shapes, get_scene_gains(dataset))
    context = DistributedContext.join(scorer.device)
    names = results.SCORE_FILE_NAMES + (get_report_names(full_frames) if report else ())
    output = open_output_directory(out, "score", force, names) if out else nullcontext()
    with context.enter_on_main_process(output) as directory:
        plan = ReportPlan(directory, figure_regions, full_frames) if report else None
        log_scored_frames(dataset)
        evaluation = Evaluation(dataset, shapes, [predictions], scorer, RenderCache() if cache else None, plan)
        (run,) = evaluation.run(context).runs[predictions.team]
        result = Result(add_flicker(run.frames, dataset, predictions))
        if directory:
            context.run_on_main_process(lambda: result.write(directory))
        if plan:
            context.run_on_main_process(lambda: write_report(plan, result.table(), {predictions.team: result.frames}))
    return result
