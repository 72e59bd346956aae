"""Find near-duplicate images without comparing every pair.

Locality-sensitive hashing proposes candidate pairs, and each image has a fixed budget of failed comparisons. Apart
from sorting, time and memory are therefore linear in the number of images.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from rgbwfuse.arrays import Array
from rgbwfuse.challenge.fingerprint import Fingerprint, compute_similarity

# Thresholds on `compute_similarity`. Grouping two unrelated images costs nothing, but rejecting them stops a command.
LIKELY_SIMILARITY = 0.5
CERTAIN_SIMILARITY = 0.8
_HASH_TABLE_COUNT = 16
_HASH_BIT_COUNT = 32
_NEIGHBOR_COUNT = 2  # of each vector in a sorted hash table
_MIN_LOCAL_COSINE = 0.85
_MIN_GLOBAL_COSINE = 0.8
_MAX_FAILURE_COUNT = 4  # for each image and each kind of vector


def link_equal_keys(keys: Iterable[Hashable | None]) -> Iterator[tuple[int, int]]:
    """Yield (first index, later index) for each repeated key other than None."""
    first_indices: dict[Hashable, int] = {}
    for index, key in enumerate(keys):
        if key is not None and first_indices.setdefault(key, index) != index:
            yield first_indices[key], index


def link_near_duplicates(fingerprints: Sequence[Fingerprint], min_similarity: float) -> list[tuple[int, int]]:
    """Return index pairs of similar images: a spanning tree of each group, not every pair in it."""
    links = list(link_equal_keys(fingerprint.pixel_digest for fingerprint in fingerprints))
    groups = DisjointSet(range(len(fingerprints)))
    for link in links:
        groups.merge(*link)
    for compute_vectors, min_cosine in (
        (Fingerprint.compute_local_vectors, _MIN_LOCAL_COSINE),
        (Fingerprint.compute_global_vectors, _MIN_GLOBAL_COSINE),
    ):
        failure_counts: Counter[int] = Counter()
        for first, second in _rank_candidate_pairs(list(map(compute_vectors, fingerprints)), min_cosine):
            has_budget = min(failure_counts[first], failure_counts[second]) < _MAX_FAILURE_COUNT
            if not has_budget or groups.connected(first, second):
                continue
            if compute_similarity(fingerprints[first], fingerprints[second]) >= min_similarity:
                groups.merge(first, second)
                links.append((first, second))
            else:
                failure_counts.update((first, second))
    return links


def _rank_candidate_pairs(vectors_by_image: Sequence[Array], min_cosine: float) -> list[tuple[int, int]]:
    """Return the pairs of images that have close vectors, best first."""
    image_count = len(vectors_by_image)
    image_indices = np.repeat(np.arange(image_count), [len(vectors) for vectors in vectors_by_image])
    if not len(image_indices):
        return []
    vectors = np.concatenate(vectors_by_image)
    vectors -= vectors.mean(0)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-6)
    pair_codes, weights = [], []
    for left, right in _find_hash_neighbors(vectors):
        cosines = np.einsum("ij,ij->i", vectors[left], vectors[right])
        is_close = (cosines > min_cosine) & (image_indices[left] != image_indices[right])
        low, high = np.sort([image_indices[left[is_close]], image_indices[right[is_close]]], axis=0)
        pair_codes.append(low * image_count + high)
        weights.append((cosines[is_close] - min_cosine) ** 2)
    unique_codes, inverse = np.unique(np.concatenate(pair_codes), return_inverse=True)
    votes = np.bincount(inverse, np.concatenate(weights))
    return [divmod(code, image_count) for code in unique_codes[np.argsort(-votes, kind="stable")].tolist()]


def _find_hash_neighbors(vectors: Array) -> Iterator[tuple[Array, Array]]:
    """Yield index arrays of vectors that are adjacent when sorted by a random-hyperplane hash (Charikar 2002)."""
    rng = np.random.default_rng(0)
    for _ in range(_HASH_TABLE_COUNT):
        hyperplanes = rng.standard_normal((vectors.shape[1], _HASH_BIT_COUNT), np.float32)
        hashes = np.packbits(vectors @ hyperplanes > 0, axis=1).view(">u4").ravel()
        order = np.argsort(hashes, kind="stable")
        for offset in range(1, _NEIGHBOR_COUNT + 1):
            yield order[:-offset], order[offset:]
