"""Compact image fingerprints, and the test of whether two of them show the same content.

SIFT keypoints (Lowe 2004) propose an alignment, and the correlation of the aligned thumbnails verifies it. Images
with too few keypoints, such as smooth ones, are aligned by their borders instead.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from rgbwfuse.arrays import Array
from rgbwfuse.sensor.pattern import DIHEDRAL_TRANSFORMS

_THUMBNAIL_SIZE = 192  # of the longer axis
_MIN_THUMBNAIL_SIZE = 16  # of the shorter axis
_MAX_KEYPOINT_COUNT = 150
_COARSE_SIZE = 8
_MIN_COARSE_CORRELATION = 0.8
_MAX_DISTANCE_RATIO = 0.8  # Lowe's ratio test
_MIN_INLIER_COUNT = 4
_MAX_REPROJECTION_ERROR = 3.0  # in thumbnail pixels
_MIN_OVERLAP_FRACTION = 0.3  # of the smaller image, after alignment
_MAX_SCALE_RATIO = 4.0
_BANDS = ((1.0, 3.0), (2.5, 4.0))  # sigmas of the differences of Gaussians; the coarser band tolerates noise
_TILE_SIZE = 12
_FULL_WEIGHT_ENERGY = 1.0  # in squared 8-bit levels; a tile with less holds mostly quantization noise
_CLIP_LEVEL = 254
_MAX_REFINEMENT = 0.3  # by which ECC may change a coefficient of the linear transform


@dataclass(frozen=True, eq=False)
class Fingerprint:
    """What near-duplicate detection keeps of one image, about 50 kB."""

    pixel_digest: bytes  # the SHA-256 of the full-size pixel values
    thumbnail: Array  # (H, W) uint8, stretched to the full range; all zero for a constant image
    points: Array  # (N, 2) float32 keypoint positions (x, y) in `thumbnail`
    descriptors: Array  # (N, 128) uint8 SIFT descriptors

    def compute_local_vectors(self) -> Array:
        """Return (N, 64) keypoint descriptors that are equal for an image and its mirror image."""
        symmetric = self.descriptors.astype(np.float32) + _flip_descriptors(self.descriptors)
        return np.sqrt(symmetric[:, :64])

    def compute_global_vectors(self) -> Array:
        """Return (8, 64) descriptors of the whole image, one for each rotation and reflection."""
        coarse = _compute_coarse_image(self.thumbnail)
        return np.array([transform.apply(coarse).ravel() for transform in DIHEDRAL_TRANSFORMS])


def compute_fingerprint(luminance: Array) -> Fingerprint:
    """Return the fingerprint of an (H, W) gamma-encoded image, whose scale and offset do not matter."""
    luminance = np.ascontiguousarray(luminance, np.float32)
    scale = _THUMBNAIL_SIZE / max(luminance.shape)
    height, width = (max(round(length * scale), _MIN_THUMBNAIL_SIZE) for length in luminance.shape)
    resized = cv2.resize(luminance, (width, height), interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)
    thumbnail = np.zeros((height, width), np.uint8)
    if np.ptp(luminance) > 0:
        cv2.normalize(resized, thumbnail, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
    detector = cv2.SIFT.create(nfeatures=_MAX_KEYPOINT_COUNT, contrastThreshold=0.01)
    keypoints, descriptors = detector.detectAndCompute(thumbnail, None)
    return Fingerprint(
        hashlib.sha256(luminance.data).digest(),
        thumbnail,
        np.array([keypoint.pt for keypoint in keypoints], np.float32).reshape(-1, 2),
        descriptors.astype(np.uint8) if keypoints else np.empty((0, 128), np.uint8),
    )


def compute_similarity(first: Fingerprint, second: Fingerprint) -> float:
    """Return the correlation of the two images' detail under their best alignment: 1 for copies, 0 with none."""
    alignments = [*_align_by_keypoints(first, second), *_align_by_borders(first, second)]
    correlations = (_compute_detail_correlation(image, second.thumbnail, matrix) for image, matrix in alignments)
    return max(correlations, default=0.0)


def _flip_descriptors(descriptors: Array) -> Array:
    """Return the SIFT descriptors (4 rows, 4 columns, 8 orientations) that the mirrored image would give."""
    return descriptors.reshape(-1, 4, 4, 8)[:, ::-1, :, -np.arange(8)].reshape(-1, 128)


def _compute_coarse_image(thumbnail: Array) -> Array:
    """Return a square reduction of `thumbnail` with mean 0 and norm 1, or zeros for a constant one."""
    coarse: Array = cv2.resize(thumbnail.astype(np.float32), (_COARSE_SIZE,) * 2, interpolation=cv2.INTER_AREA)
    coarse -= coarse.mean()
    return coarse / max(float(np.linalg.norm(coarse)), 1e-6)


def _align_by_keypoints(first: Fingerprint, second: Fingerprint) -> Iterator[tuple[Array, Array]]:
    """Yield `first`'s thumbnail or its mirror image, each with a 2x3 similarity transform onto `second`'s."""
    if min(len(first.points), len(second.points)) < _MIN_INLIER_COUNT:
        return
    mirrored_points = first.points * (-1, 1) + (first.thumbnail.shape[1] - 1, 0)
    for image, points, descriptors in (
        (first.thumbnail, first.points, first.descriptors),
        (first.thumbnail[:, ::-1], mirrored_points, _flip_descriptors(first.descriptors)),
    ):
        neighbors = cv2.BFMatcher().knnMatch(descriptors.astype(np.float32), second.descriptors.astype(np.float32), 2)
        matches = {
            best.trainIdx: best.queryIdx
            for best, runner_up in neighbors
            if best.distance < _MAX_DISTANCE_RATIO * runner_up.distance
        }
        if len(matches) < _MIN_INLIER_COUNT:
            continue
        matrix, inliers = cv2.estimateAffinePartial2D(
            points[list(matches.values())].astype(np.float32),
            second.points[list(matches)],
            ransacReprojThreshold=_MAX_REPROJECTION_ERROR,
            maxIters=500,
        )
        if matrix is not None and np.count_nonzero(inliers) >= _MIN_INLIER_COUNT:
            yield image, matrix


def _align_by_borders(first: Fingerprint, second: Fingerprint) -> Iterator[tuple[Array, Array]]:
    """Yield `first`'s thumbnail in its best orientation, stretched onto `second`'s and then refined by ECC."""
    correlations = first.compute_global_vectors() @ _compute_coarse_image(second.thumbnail).ravel()
    if correlations.max() < _MIN_COARSE_CORRELATION:
        return
    oriented = np.ascontiguousarray(DIHEDRAL_TRANSFORMS[correlations.argmax()].apply(first.thumbnail))
    image = cv2.resize(oriented, second.thumbnail.shape[::-1])
    identity = np.eye(2, 3, dtype=np.float32)
    yield image, identity
    moving, fixed = (cv2.pyrDown(cv2.pyrDown(thumbnail)) for thumbnail in (image, second.thumbnail))
    criteria = (cv2.TERM_CRITERIA_COUNT, 20, 0)
    try:
        _, matrix = cv2.findTransformECC(moving, fixed, identity.copy(), cv2.MOTION_AFFINE, criteria)
    except cv2.error:  # ECC raises where it does not converge
        return
    if np.abs(matrix - identity)[:, :2].max() < _MAX_REFINEMENT:
        yield image, matrix * (1, 1, 4)


def _extract_detail(image: Array, band: tuple[float, float]) -> Array:
    """Return `image` filtered by the difference of Gaussians with the sigmas in `band`."""
    fine, coarse = (cv2.GaussianBlur(image.astype(np.float32), (0, 0), sigma) for sigma in band)
    return fine - coarse


def _compute_detail_correlation(moving: Array, fixed: Array, matrix: Array) -> float:
    """Return the correlation where `moving`, transformed by `matrix`, overlaps `fixed`; 0 for a small overlap."""
    area_ratio = abs(float(np.linalg.det(matrix[:, :2])))
    if not _MAX_SCALE_RATIO**-2 < area_ratio < _MAX_SCALE_RATIO**2:
        return 0.0
    if area_ratio > 1:  # compare at the lower resolution, at which both have detail
        moving, fixed, matrix, area_ratio = fixed, moving, cv2.invertAffineTransform(matrix), 1 / area_ratio
    size = fixed.shape[::-1]
    overlap = cv2.warpAffine(np.ones(moving.shape, np.uint8), matrix, size, flags=cv2.INTER_NEAREST) > 0
    if overlap.sum() < _MIN_OVERLAP_FRACTION * min(fixed.size, moving.size * area_ratio):
        return 0.0
    warped = cv2.warpAffine(np.ascontiguousarray(moving), matrix, size, borderMode=cv2.BORDER_REFLECT)
    return max(_compute_mean_tile_correlation(warped, fixed, overlap, band) for band in _BANDS)


def _compute_mean_tile_correlation(first: Array, second: Array, mask: Array, band: tuple[float, float]) -> float:
    """Return the mean correlation of the images' detail over the tiles in `mask` where either has some.

    Each tile counts once whatever its contrast, so a shared horizon, border or watermark does not dominate.
    """
    is_clipped = (first >= _CLIP_LEVEL) != (second >= _CLIP_LEVEL)  # in one image only, by another exposure
    first, second = (_extract_detail(image, band) * (mask & ~is_clipped) for image in (first, second))
    tile_counts = [max(length // _TILE_SIZE, 1) for length in mask.shape[::-1]]
    covariance, first_energy, second_energy = (
        cv2.resize(product, tile_counts, interpolation=cv2.INTER_AREA)
        for product in (first * second, first * first, second * second)
    )
    correlations = covariance / np.sqrt(first_energy * second_energy).clip(1e-6)
    weights = (np.maximum(first_energy, second_energy) / _FULL_WEIGHT_ENERGY).clip(0, 1)
    return float((correlations * weights).sum() / max(weights.sum(), 1e-6))
