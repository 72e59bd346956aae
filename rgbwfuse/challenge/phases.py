"""Check that the phases of a competition share no scene with each other or with its public training data."""

from collections.abc import Iterable, Sequence

from rgbwfuse.challenge.duplicates import CERTAIN_SIMILARITY, LIKELY_SIMILARITY, link_equal_keys, link_near_duplicates
from rgbwfuse.challenge.fingerprint import compute_fingerprint
from rgbwfuse.datasets.dataset import Dataset
from rgbwfuse.errors import ErrorCollector, RgbwError
from rgbwfuse.progress import log, track_progress
from rgbwfuse.simulation.sources import read_frame_luminance
from rgbwfuse.storage.files import File
from rgbwfuse.storage.split_roles import TRAIN, RoleResolver

_RULE = "phases and training data must not overlap"


def _list_ground_truth(dataset: Dataset) -> list[File]:
    return [scene.truth for scene in dataset.scenes if scene.truth]


def check_phase_role(dataset: Dataset) -> None:
    """Raise if a phase's `dataset` is a challenge's public training split, or mixes several splits."""
    files = _list_ground_truth(dataset)
    resolver = RoleResolver(files)
    roles = sorted({role for file in files if (role := resolver.find_role(file.label))})
    if len(roles) > 1:
        raise RgbwError(
            f"{dataset.root}: mixes the {' and '.join(roles)} splits of a challenge in one phase; "
            "give the directory that `synth --split` wrote, or one split for each phase"
        )
    if roles == [TRAIN]:
        raise RgbwError(f"{dataset.root}: is a challenge's train split, whose ground truth is public")


def check_disjoint(datasets: Sequence[Dataset], skip_similarity_check: bool = False) -> None:
    """Raise if two of `datasets` have equal ground truth frames or, unless that check is skipped, near-duplicates.

    A match that is likely but not certain is logged as a warning.
    """
    if len(datasets) < 2:
        return
    frames = [(index, file) for index, dataset in enumerate(datasets) for file in _list_ground_truth(dataset)]
    fingerprints = [
        compute_fingerprint(read_frame_luminance(file, datasets[index].sensor, is_bayer=True))
        for index, file in track_progress(frames, "Comparing scenes")
    ]

    def describe_overlaps(links: Iterable[tuple[int, int]]) -> list[str]:
        pairs = ((frames[first], frames[second]) for first, second in links)
        return [
            f"{second_file}: shows the same scene as {first_file}"
            for (first_index, first_file), (second_index, second_file) in pairs
            if first_index != second_index
        ]

    equal = describe_overlaps(link_equal_keys(fingerprint.pixel_digest for fingerprint in fingerprints))
    ErrorCollector(f"{overlap}, but {_RULE}" for overlap in equal).raise_if_any()
    likely = [] if skip_similarity_check else describe_overlaps(link_near_duplicates(fingerprints, LIKELY_SIMILARITY))
    if likely:
        certain = describe_overlaps(link_near_duplicates(fingerprints, CERTAIN_SIMILARITY))
        hint = "if they only look alike, pass `skip_similarity_check`"
        ErrorCollector(f"{overlap}, but {_RULE}; {hint}" for overlap in certain).raise_if_any()
    for overlap in likely:
        log.warning("%s, or a similar one; check them, because %s.", overlap, _RULE)
