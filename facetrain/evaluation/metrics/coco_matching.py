"""COCOeval's matching and accumulation for one category, in memory that is linear in the number of boxes.

COCOeval holds an IoU matrix for each image. The tests compare the results of the two.
"""

import numpy as np

from facetrain.core.boxes import convert_from_xywh, convert_to_xywh, find_best_matches

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
REPORTED_THRESHOLDS = {"ap50": 0, "ap75": 5}  # indices into `IOU_THRESHOLDS`
RECALL_THRESHOLDS = np.linspace(0, 1, 101)
MIN_CANDIDATE_IOU = 0.49  # below the lowest threshold by more than any rounding error


def match_predictions(
    rows: np.ndarray, faces: np.ndarray, regions: np.ndarray, thresholds: np.ndarray = IOU_THRESHOLDS
) -> tuple[np.ndarray, np.ndarray]:
    """Assign each prediction to the unmatched face with the highest IoU, or else to an ignored region.

    Args:
        rows: `[N, 5]`, x y w h score, in descending score order.
        faces: `[F, 4]`, xyxy.
        regions: `[R, 4]`, xyxy. A region takes any number of predictions, by the fraction of each that it covers.
        thresholds: `[T]`, each at least 0.5.

    Returns:
        The index of each prediction's face or -1, and whether it is ignored; both `[T, N]`.
    """
    from pycocotools.mask import iou

    face_indices, coverage = np.full((len(thresholds), len(rows)), -1, np.int32), np.zeros(len(rows))
    boxes = np.ascontiguousarray(rows[:, :4], float)
    if len(rows) and len(faces):
        face_boxes, order = convert_to_xywh(faces).astype(float), np.argsort(faces[:, 0])
        is_matched, threshold_indices = np.zeros((len(thresholds), len(faces)), bool), np.arange(len(thresholds))
        candidates = np.flatnonzero(
            find_best_matches(convert_from_xywh(boxes), convert_from_xywh(face_boxes))[1] >= MIN_CANDIDATE_IOU
        )
        # At an IoU of 0.5, the left edges of two boxes are at most one box width apart.
        limits = boxes[candidates, :1] + boxes[candidates, 2:3] * [-1.1, 1.1]
        for index, (start, stop) in zip(candidates, np.searchsorted(face_boxes[order, 0], limits), strict=True):
            nearby = np.sort(order[start:stop])[::-1]  # of two faces with equal IoU, COCOeval takes the later
            overlaps = iou(boxes[index, None], face_boxes[nearby], np.zeros(len(nearby), np.uint8))
            overlaps = np.where(is_matched[:, nearby], 0, overlaps)
            best, is_true = nearby[overlaps.argmax(axis=1)], overlaps.max(axis=1) >= thresholds
            face_indices[is_true, index] = best[is_true]
            is_matched[threshold_indices[is_true], best[is_true]] = True
    for region in convert_to_xywh(regions).astype(float) if len(rows) else ():
        coverage = np.fmax(coverage, iou(boxes, region[None], [1])[:, 0])
    return face_indices, (face_indices < 0) & (coverage >= thresholds[:, None])


def interpolate_precision(scores: np.ndarray, is_true: np.ndarray, face_count: int) -> tuple[np.ndarray, np.ndarray]:
    """The precision and the score at each of `RECALL_THRESHOLDS`; 0 beyond the highest recall. `scores` descend."""
    true_counts = is_true.cumsum()
    precision = true_counts / (np.arange(1, len(scores) + 1) + np.spacing(1))
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    indices = np.searchsorted(true_counts / max(face_count, 1), RECALL_THRESHOLDS)
    return np.append(envelope, 0)[indices], np.append(scores, 0)[indices]
