"""WIDER FACE's average precision, as its MATLAB kit computes it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from facetrain.core.boxes import convert_from_xywh, convert_to_inclusive, find_best_matches
from facetrain.datasets.public.wider_subsets import GroundTruth
from facetrain.evaluation.metrics.bootstrap import THRESHOLD_COUNT, Matches

MATCH_IOU_THRESHOLD = 0.5
F1_TOLERANCE = 0.002


class PrecisionRecall(NamedTuple):
    """A curve at descending score thresholds."""

    precision: np.ndarray
    recall: np.ndarray
    thresholds: np.ndarray

    @classmethod
    def from_counts(
        cls, true_counts: np.ndarray, prediction_counts: np.ndarray, face_count: int, thresholds: np.ndarray
    ) -> "PrecisionRecall":
        return cls(true_counts / np.maximum(prediction_counts, 1), true_counts / max(face_count, 1), thresholds)

    @property
    def ap(self) -> float:
        envelope = np.maximum.accumulate(self.precision[::-1])[::-1]
        return float(np.diff(self.recall, prepend=0) @ envelope)

    @property
    def best_threshold(self) -> float | None:
        """The center of the range of thresholds that maximize F1; None if there is no true positive.

        On a small or easy set that range is wide, and its upper bound is merely the lowest score of a face.
        """
        f1 = self.precision * self.recall / np.maximum(self.precision + self.recall, 1e-12)
        is_best = f1 >= f1.max() - F1_TOLERANCE
        lower_bound = 0 if is_best[-1] else self.thresholds[is_best].min()
        return float(self.thresholds[is_best].max() + lower_bound) / 2 if f1.any() else None


class RankedPredictions(NamedTuple):
    """The predictions of all images, by descending score."""

    image_indices: np.ndarray
    scores: np.ndarray
    face_indices: np.ndarray  # into the concatenated faces of all images; -1 if unmatched
    is_first_match: np.ndarray


def compute_wider_curves(
    rows_by_image: Sequence[np.ndarray], truths: Sequence[GroundTruth]
) -> list[tuple[PrecisionRecall, Matches]]:
    """Return a curve for each subset of `truths`. Rows are x y w h score, in any order."""
    image_indices, scores, face_indices, is_first_match = rank_predictions(rows_by_image, truths, MATCH_IOU_THRESHOLD)
    low, high = (scores[-1], scores[0]) if len(scores) else (0.0, 1.0)
    normalized_scores = (scores - low) / (high - low) if high > low else np.ones(len(scores))
    thresholds = 1 - np.arange(1, THRESHOLD_COUNT + 1) / THRESHOLD_COUNT
    kept_counts = np.searchsorted(-normalized_scores, -thresholds, side="right")
    threshold_indices = np.repeat(np.arange(THRESHOLD_COUNT), np.diff(kept_counts, prepend=0))
    face_image_indices = np.repeat(np.arange(len(truths)), [len(truth.boxes) for truth in truths])

    curves = []
    for is_counted in np.concatenate([truth.counted for truth in truths], axis=1):
        matches_counted_face = np.append(is_counted, False)[face_indices]  # index -1 reads the appended value
        is_true, is_scored = matches_counted_face & is_first_match, matches_counted_face | (face_indices < 0)
        true_counts, counts = (np.append(0, np.cumsum(flags))[kept_counts] for flags in (is_true, is_scored))
        curve = PrecisionRecall.from_counts(true_counts, counts, is_counted.sum(), low + thresholds * (high - low))
        face_counts = np.bincount(face_image_indices[is_counted], minlength=len(truths))
        matches = Matches(image_indices[is_scored], threshold_indices[is_scored], is_true[is_scored], face_counts)
        curves.append((curve, matches))
    return curves


def rank_predictions(
    rows_by_image: Sequence[np.ndarray], truths: Sequence[GroundTruth], min_iou: float
) -> RankedPredictions:
    """Match each prediction to the face with the highest IoU, whether or not it is counted or already matched."""
    rows, row_counts = np.concatenate(rows_by_image), list(map(len, rows_by_image))
    boxes, face_indices = convert_to_inclusive(convert_from_xywh(rows)), np.full(len(rows), -1)
    row_offset = face_offset = 0
    for row_count, truth in zip(row_counts, truths, strict=True):
        if row_count and len(truth.boxes):
            span = slice(row_offset, row_offset + row_count)
            indices, ious = find_best_matches(boxes[span], convert_to_inclusive(truth.boxes))
            face_indices[span] = np.where(ious >= min_iou, face_offset + indices, -1)
        row_offset, face_offset = row_offset + row_count, face_offset + len(truth.boxes)
    order, is_first_match = np.argsort(-rows[:, 4], kind="stable"), np.zeros(len(rows), bool)
    is_first_match[np.unique(face_indices[order], return_index=True)[1]] = True
    image_indices = np.repeat(np.arange(len(truths)), row_counts)
    return RankedPredictions(image_indices[order], rows[order, 4], face_indices[order], is_first_match)
