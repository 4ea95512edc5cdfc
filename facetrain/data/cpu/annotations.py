"""Affine transformation of an image's annotations. Pixel (0, 0) spans [0, 1) on both axes."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from facetrain.core.boxes import compute_box_areas, transform_box_extents
from facetrain.core.detections import MIRRORED_LANDMARKS
from facetrain.core.sample import Sample

MIN_VISIBLE_FRACTION = 0.25


class CropAnnotations(NamedTuple):
    """The faces of several square crops, one row per face, with the columns of `Sample`."""

    boxes: np.ndarray
    landmarks: np.ndarray
    ignore: np.ndarray
    crop_indices: np.ndarray
    confidence: np.ndarray
    class_ids: np.ndarray  # -1 if unknown
    polygons: np.ndarray  # with 0 vertices if no sample has polygons
    angles: np.ndarray  # the crop's counterclockwise rotation, in degrees

    def select_rows(self, rows: np.ndarray | slice) -> "CropAnnotations":
        return CropAnnotations(*(column[rows] for column in self))


def concatenate_annotations(parts: Iterable[CropAnnotations]) -> CropAnnotations:
    parts = list(parts)
    vertex_count = max(part.polygons.shape[1] for part in parts)
    for index, part in enumerate(parts):
        if part.polygons.shape[1] < vertex_count:
            parts[index] = part._replace(polygons=np.full((len(part.boxes), vertex_count, 2), np.nan, np.float32))
    return CropAnnotations(*map(np.concatenate, zip(*parts, strict=True)))


def warp_annotations(
    sample: Sample,
    matrices: np.ndarray,
    crop_sizes: np.ndarray,
    min_face_size: float | np.ndarray,
    max_face_size: float = math.inf,
) -> CropAnnotations:
    """Transform `sample` by `matrices [C, 2, 3]`, and clip its boxes to the crops of `crop_sizes [C]` pixels.

    A face is ignored if its center or most of its area is outside the crop, or if it is under `min_face_size`, a
    scalar or `[C]`. A face over `max_face_size` is dropped, which makes it background. A landmark outside the crop
    becomes NaN.
    """
    linear, translation = matrices[:, :, :2].mT.astype(np.float32), matrices[:, None, :, 2].astype(np.float32)
    centers, half_sizes = transform_box_extents(sample.boxes, matrices)  # [C, N, 2]
    radii = crop_sizes[:, None, None].astype(np.float32) / 2
    overlaps = np.abs(centers - radii) < half_sizes + radii
    is_small_enough = half_sizes[..., 0] * half_sizes[..., 1] < max_face_size**2 / 4
    crop_indices, face_indices = np.nonzero(overlaps[..., 0] & overlaps[..., 1] & is_small_enough)

    centers, half_sizes = centers[crop_indices, face_indices], half_sizes[crop_indices, face_indices]
    limits, linear = 2 * radii[crop_indices], linear[crop_indices]
    unclipped = np.concatenate([centers - half_sizes, centers + half_sizes], axis=1)
    boxes = np.minimum(np.maximum(unclipped, 0), limits[:, 0])
    min_sizes = np.broadcast_to(min_face_size, crop_sizes.shape)[crop_indices]
    min_areas = np.maximum(MIN_VISIBLE_FRACTION * compute_box_areas(unclipped), min_sizes**2)
    ignore = sample.ignore[face_indices] | (compute_box_areas(boxes) < min_areas)
    ignore |= ((centers < 0) | (centers > limits[:, 0])).any(axis=1)

    landmarks = sample.landmarks[face_indices] @ linear + translation[crop_indices]
    is_outside = (landmarks < 0) | (landmarks > limits)
    landmarks[is_outside[..., 0] | is_outside[..., 1]] = np.nan
    is_flipped = linear[:, 0, 0] * linear[:, 1, 1] < linear[:, 0, 1] * linear[:, 1, 0]
    landmarks[is_flipped] = landmarks[is_flipped][:, MIRRORED_LANDMARKS]
    confidence = np.ones(len(boxes), np.float32) if sample.confidence is None else sample.confidence[face_indices]
    class_ids = np.full(len(boxes), -1, np.int64) if sample.class_ids is None else sample.class_ids[face_indices]
    polygons = np.empty((len(boxes), 0, 2), np.float32)
    if sample.polygons is not None:
        polygons = sample.polygons[face_indices] @ linear + translation[crop_indices]
    angles = np.degrees(np.arctan2(linear[:, 1, 0], linear[:, 1, 1]))
    return CropAnnotations(boxes, landmarks, ignore, crop_indices, confidence, class_ids, polygons, angles)
