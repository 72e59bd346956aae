"""Group the sources that show the same content, and so must go to the same split."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from scipy.cluster.hierarchy import DisjointSet

from rgbwfuse.challenge.duplicates import LIKELY_SIMILARITY, link_equal_keys, link_near_duplicates
from rgbwfuse.challenge.fingerprint import compute_fingerprint
from rgbwfuse.errors import ErrorCollector
from rgbwfuse.formats.camera_raw import RAW_SUFFIXES
from rgbwfuse.progress import track_progress
from rgbwfuse.simulation.sources import Source

_FRAME_NUMBER = re.compile(r"(?<![a-z])frames?[ _.-]?[0-9]", re.IGNORECASE)


def group_sources(sources: Sequence[Source], skip_similarity_check: bool = False) -> list[list[Source]]:
    """Return a partition of `sources` in which copies, versions of one photograph and one clip's frames are together.

    With `skip_similarity_check`, pixels join two sources only if they are equal. The partition does not depend on
    the order of `sources`.
    """
    sources = sorted(sources, key=lambda source: (source.digest, source.label))
    problems, fingerprints = ErrorCollector(), []
    for source in track_progress(sources, "Comparing sources"):
        with problems.collect():
            fingerprints.append(compute_fingerprint(source.read_luminance()))
    problems.raise_if_any()
    if skip_similarity_check:
        pixel_links = list(link_equal_keys(fingerprint.pixel_digest for fingerprint in fingerprints))
    else:
        pixel_links = link_near_duplicates(fingerprints, LIKELY_SIMILARITY)
    paths = [Path(source.label).absolute() for source in sources]
    groups = DisjointSet(range(len(sources)))
    for link in (*pixel_links, *_find_equal_stem_pairs(paths), *link_equal_keys(map(_get_clip_key, sources))):
        groups.merge(*link)
    return [[sources[index] for index in sorted(indices)] for indices in groups.subsets()]


def _find_equal_stem_pairs(paths: Sequence[Path]) -> Iterator[tuple[int, int]]:
    """Link files with one stem that are in one directory, or of which some but not all are camera raws."""
    stems = [path.stem.casefold() for path in paths]
    yield from link_equal_keys((path.parent, stem) for path, stem in zip(paths, stems, strict=True))
    raw_stems = {path.stem.casefold() for path in paths if path.suffix.lower() in RAW_SUFFIXES}
    other_stems = {path.stem.casefold() for path in paths if path.suffix.lower() not in RAW_SUFFIXES}
    paired_stems = raw_stems & other_stems
    yield from link_equal_keys(stem if stem in paired_stems else None for stem in stems)


def _get_clip_key(source: Source) -> str | None:
    """Return the declared clip of `source`, or else the one that a name such as `walk_frame012` states."""
    path = Path(source.label).absolute()
    frame_number = _FRAME_NUMBER.search(path.stem)
    if source.clip is None and frame_number:
        return str(path.parent / f"{path.stem[: frame_number.start()].casefold()}#")
    return source.clip
