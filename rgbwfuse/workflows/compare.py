"""Score RGB images against references with the challenge's metrics."""

from contextlib import nullcontext
from itertools import takewhile
from pathlib import Path

from rgbwfuse.errors import ErrorCollector, prefix_errors
from rgbwfuse.formats.image import PHOTO_SUFFIXES, check_depth, has_same_profile, log_skipped_images, read_photo
from rgbwfuse.progress import log, track_progress
from rgbwfuse.scoring.image_scores import compare_pictures
from rgbwfuse.scoring.results import SCORE_FILE_NAMES, Result
from rgbwfuse.scoring.scorer import Scorer
from rgbwfuse.storage.files import File, PathLike, list_files
from rgbwfuse.storage.inputs import track_inputs
from rgbwfuse.storage.output_directory import open_output_directory


def _index_images(path: PathLike, problems: ErrorCollector) -> dict[str, File]:
    """Return the images at `path` by their case-folded path below their common directory, without the suffix."""
    files = [file for file in list_files(path, problems) if file.written_by in (None, "view")]
    log_skipped_images(files)
    files = [file for file in files if file.suffix in PHOTO_SUFFIXES]
    if not files:
        problems.append(f"{path}: holds no images")
    directories = [file.parts[:-1] for file in files]
    common_depth = len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*directories, strict=False))))
    images: dict[str, File] = {}
    for file in files:
        first = images.setdefault("/".join((*file.parts[common_depth:-1], file.stem)).casefold(), file)
        if first is not file:
            problems.append(f"{file}: has the same name as {first}")
    return images


@track_inputs()
def compare(
    results: PathLike,
    references: PathLike,
    out: PathLike | None = None,
    *,
    scorer: Scorer | None = None,
    ssim: str = "challenge",
    lpips_star: bool = False,
    depth: int | None = None,
    force: bool = False,
) -> Result:
    """Score RGB images against references, in sRGB, as `compare_pictures` does.

    A pair whose color profiles differ is named in a warning, since one of the two has often lost its profile.

    Args:
        results: A directory or zip of images, or one image.
        references: The same for the references. Images are paired by name, whatever their suffix or case.
        out: A directory for scores.txt, scores.json and frames.csv.
        scorer: Holds the LPIPS network. The default is the official one.
        ssim: "challenge" or "skimage".
        lpips_star: Report LPIPS times 1000.
        depth: The bit depth of the data in 16-bit files, such as 10.
        force: Replace earlier scores in `out`.

    Returns:
        A row of scores for each pair, PSNR in dB, and their means.

    Example:
        >>> compare("photos", "photos", scorer=Scorer("none")).mean["PSNR"]
        80.0
    """
    check_depth(depth)
    scorer, problems = scorer or Scorer(), ErrorCollector()
    predictions, targets = _index_images(results, problems), _index_images(references, problems)
    if all(Path(path).suffix.lower() in PHOTO_SUFFIXES for path in (results, references)):
        predictions = dict(zip(targets, predictions.values(), strict=False))
    unpaired_files = [file for name, file in predictions.items() if name not in targets]
    problems += [f"{file}: has no reference in {references}" for file in unpaired_files]
    problems += [f"{file}: has no result in {results}" for name, file in targets.items() if name not in predictions]
    for name in sorted(predictions.keys() & targets.keys()):
        prediction, target = predictions[name], targets[name]
        with problems.collect():
            shapes = read_photo(prediction, depth).shape, read_photo(target, depth).shape
            with prefix_errors(prediction):
                scorer.check_shapes(*shapes)
            if not has_same_profile(prediction, target):
                log.warning("%s and %s differ in color profile; each is converted to sRGB", prediction, target)
    problems.raise_if_any()
    with open_output_directory(out, "compare", force, SCORE_FILE_NAMES) if out else nullcontext() as staging_directory:
        rows = []
        for name in track_progress(list(targets), "Comparing"):
            pair = read_photo(predictions[name], depth), read_photo(targets[name], depth)
            scores = compare_pictures(*pair, scorer=scorer, ssim=ssim, lpips_star=lpips_star)
            rows.append({"name": "/".join(targets[name].parts), **scores})
        if staging_directory:
            Result(rows).write(staging_directory)
    return Result(rows)
