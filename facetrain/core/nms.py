"""Non-maximum suppression and its variants. Inputs and outputs are sorted by descending score.

All are class-agnostic: a cluster has the score, the class and every other column of its top-scoring box.
"""

from collections.abc import Callable
from dataclasses import replace

import cv2
import numpy as np

from facetrain.core.boxes import (
    compute_box_areas,
    compute_box_sizes,
    compute_intersections,
    convert_to_inclusive,
    convert_to_xywh,
    find_best_matches,
)
from facetrain.core.detections import Detections

MIN_CONTAINED_FRACTION = 0.7  # of a box's area inside a larger face, for it to count as a part of that face
MIN_CONTAINING_FACE_SIZE = 160  # pixels; a box inside a smaller face is more likely an occluded face


def apply_nms(detections: Detections, iou: float) -> Detections:
    """Greedy NMS: keep the top-scoring box, drop those whose IoU with it exceeds `iou`, and repeat."""
    return detections[compute_nms_indices(detections.boxes, iou)]


def compute_nms_indices(boxes: np.ndarray, iou: float) -> np.ndarray:
    """Return the indices of the boxes that `apply_nms` keeps."""
    ranks = np.arange(len(boxes), 0, -1, dtype=np.float32)  # OpenCV would drop a box whose score is 0
    return np.asarray(cv2.dnn.NMSBoxes(convert_to_xywh(boxes).tolist(), ranks.tolist(), 0, iou), np.intp)


def apply_weighted_nms(detections: Detections, iou: float) -> Detections:
    """As `apply_nms`, but each kept box becomes the score-weighted mean of itself and those that it suppressed."""
    return _compute_cluster_means(detections, detections.boxes, iou)[0]


def apply_weighted_nms_with_containment(detections: Detections, iou: float) -> Detections:
    """As `apply_weighted_nms`, then drop the boxes that are inside a large face with a higher score."""
    faces = apply_weighted_nms(detections, iou)
    if len(faces) < 2 or not (is_large := compute_box_sizes(faces.boxes).max(axis=1) >= MIN_CONTAINING_FACE_SIZE).any():
        return faces
    is_contained = find_contained_boxes(faces.boxes, faces.boxes[is_large])
    return faces[~(is_contained & (faces.scores[:, None] < faces.scores[is_large])).any(axis=1)]


def find_contained_boxes(boxes: np.ndarray, containers: np.ndarray) -> np.ndarray:
    """Return `[len(boxes), len(containers)]`: whether a box is a part of a face, such as an eye in a close-up.

    A box of at least half the container's area is a duplicate of the face, not a part.
    """
    areas = compute_box_areas(boxes)[:, None]
    is_inside = compute_intersections(boxes, containers) > MIN_CONTAINED_FRACTION * areas
    return is_inside & (2 * areas < compute_box_areas(containers))


def apply_min_area_nms(detections: Detections, max_overlap: float) -> Detections:
    """As `apply_nms`, with the intersection over the smaller area as the overlap, so nested boxes are dropped."""
    boxes, areas = detections.boxes, compute_box_areas(detections.boxes)
    remaining, keep_indices = np.arange(len(detections)), []
    while len(remaining):
        index, remaining = remaining[0], remaining[1:]
        intersections = compute_intersections(boxes[index, None], boxes[remaining])[0]
        remaining = remaining[intersections <= max_overlap * np.minimum(areas[index], areas[remaining])]
        keep_indices.append(index)
    return detections[np.array(keep_indices, np.intp)]


def apply_box_voting(detections: Detections, iou: float) -> Detections:
    """Average the pooled results of several passes, and drop every single-box cluster but the last.

    As in the published multi-scale protocol, boxes are inclusive and an IoU equal to `iou` joins a cluster.
    """
    means, vote_counts = _compute_cluster_means(detections, convert_to_inclusive(detections.boxes), iou - 1e-6)
    vote_counts[-1:] += 1
    return means[vote_counts > 1]


SUPPRESSIONS: dict[str, Callable[[Detections, float], Detections]] = {
    "nms": apply_nms,
    "blend": apply_weighted_nms,
    "blend_whole": apply_weighted_nms_with_containment,
    "nested": apply_min_area_nms,
}


def _compute_cluster_means(detections: Detections, boxes: np.ndarray, iou: float) -> tuple[Detections, np.ndarray]:
    """Return the score-weighted mean and the size of each greedy cluster of `boxes`."""
    if not len(detections):
        return detections, np.zeros(0, np.intp)
    keep_indices = compute_nms_indices(boxes, iou)
    cluster_indices, _ = find_best_matches(boxes, boxes[keep_indices], max_iou=iou + 1e-7)
    cluster_indices[keep_indices] = np.arange(len(keep_indices))
    order, sizes = np.argsort(cluster_indices, kind="stable"), np.bincount(cluster_indices)
    points = [] if detections.landmarks is None else [detections.landmarks.reshape(-1, 10)]
    rows = np.concatenate([np.ones((len(detections), 1)), detections.boxes, *points], axis=1)
    sums = np.add.reduceat((rows * np.maximum(detections.scores, 1e-12)[:, None])[order], sizes.cumsum() - sizes)
    means = (sums[:, 1:] / sums[:, :1]).astype(np.float32)
    landmarks = means[:, 4:].reshape(-1, 5, 2).copy() if points else None
    return replace(detections[keep_indices], boxes=means[:, :4].copy(), landmarks=landmarks), sizes
