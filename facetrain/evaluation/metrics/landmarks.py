"""The distance between predicted and labeled landmarks."""

from collections.abc import Sequence

import numpy as np

from facetrain.core.boxes import compute_box_areas, find_best_matches
from facetrain.core.detections import Detections
from facetrain.core.sample import Sample
from facetrain.evaluation.metrics.average_precision import MATCH_IOU_THRESHOLD


def compute_landmark_metrics(samples: Sequence[Sample], detections: Sequence[Detections]) -> dict[str, float]:
    """Return the mean over faces of the mean point distance, in two normalizations, each with its face count.

    `landmark_error` divides by the square root of the box area, and `landmark_nme` by the distance between the labeled
    eyes. Each face is matched to the detection with the highest IoU; unmatched faces are excluded.
    """
    errors, inter_ocular_errors = [], []
    for sample, predicted in zip(samples, detections, strict=True):
        if predicted.landmarks is None or not len(predicted):
            continue
        faces = sample.select(_has_landmarks(sample))
        indices, ious = find_best_matches(faces.boxes, predicted.boxes)
        faces, indices = faces.select(ious >= MATCH_IOU_THRESHOLD), indices[ious >= MATCH_IOU_THRESHOLD]
        distances = np.nanmean(np.linalg.norm(predicted.landmarks[indices] - faces.landmarks, axis=2), axis=1)
        eye_distances = np.linalg.norm(faces.landmarks[:, 0] - faces.landmarks[:, 1], axis=1)
        errors += (distances / np.sqrt(compute_box_areas(faces.boxes))).tolist()
        inter_ocular_errors += (distances[eye_distances > 0] / eye_distances[eye_distances > 0]).tolist()
    metrics = {"landmark_error": float(np.mean(errors)), "landmark_faces": len(errors)} if errors else {}
    if inter_ocular_errors:
        metrics |= {"landmark_nme": float(np.mean(inter_ocular_errors)), "landmark_nme_faces": len(inter_ocular_errors)}
    return metrics


def explain_missing_landmark_metrics(
    samples: Sequence[Sample], metrics: dict[str, float], has_predicted_landmarks: bool
) -> str | None:
    """Return why `metrics` lacks a result of `compute_landmark_metrics`; None if it has them all."""
    if "landmark_nme" in metrics:
        return None
    if "landmark_error" in metrics:
        return "landmark_nme is not computed: no detected face has two distinct labeled eyes."
    if not any(_has_landmarks(sample).any() for sample in samples):
        reason = "the labels of these images have no landmarks"
    elif not has_predicted_landmarks:
        reason = "the predictions have no landmarks"
    else:
        reason = "no face with labeled landmarks was detected"
    return f"Landmark error is not computed: {reason}."


def _has_landmarks(sample: Sample) -> np.ndarray:
    return ~sample.ignore & np.isfinite(sample.landmarks).any(axis=(1, 2))
