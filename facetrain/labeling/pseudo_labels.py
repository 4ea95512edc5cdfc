"""Distilling boxes and scores: a teacher runs once on each training image, and its detections amend the labels."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from facetrain.core.boxes import find_best_matches
from facetrain.core.detections import Detections
from facetrain.core.sample import Sample, create_missing_landmarks
from facetrain.inference.backend_detector import BackendDetector
from facetrain.loading import find_artifact
from facetrain.loading.artifacts import ModelArtifact

MATCH_IOU_THRESHOLD = 0.5  # from which a detection is a labeled face
NEW_FACE_IOU_THRESHOLD = 0.3  # under which a detection is another face
IGNORE_THRESHOLD_RATIO = 0.5  # a detection from this fraction of the teacher's threshold up to it is ignored


@dataclass(frozen=True)
class PseudoLabeler:
    """Amends the labels of an image with a teacher's detections.

    A labeled face without landmarks gets those of its detection. An unmatched detection is a face in an unlabeled
    image. In a labeled image it is an ignored region, as it may be a missing label.

    Attributes:
        weights: Anything that `facetrain.load` accepts.
        scores: The interpolation weight of a face's target score, from 1 to the teacher's score.
        boxes: The interpolation weight of a labeled box, from the label to the teacher's box.
        only_landmarks: Add no detections.
    """

    weights: str
    scores: float = 0.0
    boxes: float = 0.0
    only_landmarks: bool = False

    @property
    def detector(self) -> BackendDetector:
        artifact = find_artifact(self.weights, "onnxruntime")
        return _load_teacher(artifact, artifact.path.stat().st_mtime_ns)

    def __call__(self, sample: Sample, image: np.ndarray) -> Sample:
        detections = self.detector.detect(image)
        if len(sample.boxes) and len(detections):
            is_new = find_best_matches(detections.boxes, sample.boxes)[1] < NEW_FACE_IOU_THRESHOLD
            sample, detections = self._amend_faces(sample, detections), detections[is_new]
        else:
            sample = replace(sample, confidence=self._compute_confidence(np.zeros(len(sample.boxes))))
        return sample if self.only_landmarks else self._append_faces(sample, detections)

    def _amend_faces(self, sample: Sample, detections: Detections) -> Sample:
        indices, ious = find_best_matches(sample.boxes, detections.boxes)
        matches, is_matched, landmarks = detections[indices], ious >= MATCH_IOU_THRESHOLD, sample.landmarks
        if matches.landmarks is not None:
            is_replaced = is_matched & np.isnan(landmarks).all(axis=(1, 2))
            landmarks = np.where(is_replaced[:, None, None], matches.landmarks, landmarks)
        boxes = sample.boxes + np.float32(self.boxes) * is_matched[:, None] * (matches.boxes - sample.boxes)
        confidence = self._compute_confidence(matches.scores * is_matched)
        return replace(sample, boxes=boxes, landmarks=landmarks, confidence=confidence)

    def _append_faces(self, sample: Sample, detections: Detections) -> Sample:
        count = len(detections)
        new_rows = {
            "boxes": detections.boxes,
            "landmarks": create_missing_landmarks(count) if detections.landmarks is None else detections.landmarks,
            "ignore": (detections.scores < self.detector.spec.threshold) | sample.is_labeled,
            "confidence": self._compute_confidence(detections.scores),
        }
        if sample.class_ids is not None:
            new_rows["class_ids"] = np.full(count, -1)
        if sample.polygons is not None:
            new_rows["polygons"] = np.full((count, *sample.polygons.shape[1:]), np.nan, np.float32)
        columns: dict[str, Any] = {
            name: np.concatenate([getattr(sample, name), rows]) for name, rows in new_rows.items()
        }
        return replace(sample, attributes={}, lines=None, **columns)

    def _compute_confidence(self, scores: np.ndarray) -> np.ndarray:
        return (1 + self.scores * (scores - 1)).astype(np.float32)


@lru_cache(maxsize=1)
def _load_teacher(artifact: ModelArtifact, _mtime_ns: int) -> BackendDetector:
    """Cached outside `PseudoLabeler`, which must stay picklable for the data loader's workers."""
    backend = (
        artifact.open_backend(device="cpu") if artifact.uses_torch else artifact.open_backend(1, "cpu", "onnxruntime")
    )
    return BackendDetector(backend, IGNORE_THRESHOLD_RATIO * backend.spec.threshold)
