"""A `Detector` around a `Backend`: resize, pad, run, threshold and suppress."""

import copy
import logging
from itertools import product
from typing import Any

import numpy as np

from facetrain.core.boxes import compute_box_centers, compute_box_sizes
from facetrain.core.detections import Detections
from facetrain.core.errors import FacetrainError
from facetrain.core.image_ops import resize_image
from facetrain.core.nms import SUPPRESSIONS, apply_nms, find_contained_boxes
from facetrain.core.parallel import get_cpu_count
from facetrain.inference.backends.base import Backend
from facetrain.inference.backends.onnx import NMS_KEY, TwoStageBackend
from facetrain.inference.detector import Detector
from facetrain.inference.tiling import MAX_INPUT_PIXELS, TILE_SIZE, InputSize, split_into_tiles

log = logging.getLogger(__name__)

# At a benchmark's low threshold most priors may pass, so only the top-scoring ones go on to NMS.
MIN_UNLIMITED_THRESHOLD = 0.1
MAX_CANDIDATES_PER_MEGAPIXEL = 5000
PYRAMID_FACTOR = 4  # between the passes of size="auto"


class BackendDetector(Detector):
    """Detects faces with a network or a cascade.

    Args:
        threshold: See `facetrain.load`.
        size: See `facetrain.load`.
        clip: Clip the boxes to the image. Benchmarks score them as predicted.
        source: The provenance of the weights, for `protocol`.
    """

    def __init__(
        self,
        backend: Backend,
        threshold: float | None = None,
        size: str | int = "auto",
        clip: bool = True,
        source: dict[str, str] | None = None,
    ) -> None:
        self.backend, self.spec, self.size, self.clip = backend, backend.spec, InputSize.parse(size), clip
        self.source, self.workers = source or {}, max(1, get_cpu_count() // backend.threads)
        self.class_names = tuple(self.spec.class_names)
        self._set_threshold(self.spec.threshold if threshold is None else threshold)
        self.report_threshold = self.threshold

    def at_threshold(self, threshold: float) -> "BackendDetector":
        """Return a copy with another threshold. A lower one adds faces, and does not move the boxes of the others."""
        detector = copy.copy(self)
        detector._set_threshold(threshold)
        return detector

    def _set_threshold(self, threshold: float) -> None:
        if not (isinstance(threshold, int | float | np.floating) and 0 <= threshold <= 1):
            raise FacetrainError(f"{threshold!r} is not a threshold; give a score from 0 to 1")
        if NMS_KEY in self.spec.origin and threshold < self.spec.threshold:
            log.warning("This file's graph drops scores below %g; export it without --nms", self.spec.threshold)
        self.threshold = threshold
        self.max_candidates_per_megapixel = (
            MAX_CANDIDATES_PER_MEGAPIXEL if threshold < MIN_UNLIMITED_THRESHOLD else None
        )
        # It may omit candidates below `threshold`.
        self.thresholded_backend = (
            self.backend.specialize(threshold) if isinstance(self.backend, TwoStageBackend) else self.backend
        )

    @property
    def protocol(self) -> dict[str, Any]:
        return self.source | {
            "origin": self.spec.origin,
            "runtime": self.backend.runtime,
            "size": "x".join(map(str, self.spec.input_size)) if self.spec.input_size else self.size.text,
            "scales": "pyramid" if self.size.text == "auto" else "one",
            "flip": False,
            "score_threshold": self.threshold,
            "suppression": self.spec.suppression,
            "suppression_iou": self.spec.iou,
            "max_candidates_per_megapixel": self.max_candidates_per_megapixel,
            "max_faces": None,
            "clipped": self.clip,
        }

    def detect(self, image: np.ndarray) -> Detections:
        detections = self.detect_unclipped(image)
        return detections.clip_to_image(image.shape[1], image.shape[0]) if self.clip else detections

    def detect_unclipped(self, image: np.ndarray) -> Detections:
        height, width, _ = image.shape
        if size := self.spec.input_size:
            return self.detect_at_scale(image, min(size[0] / height, size[1] / width))
        if self.size.text == "auto":
            return self._detect_on_pyramid(image)
        return self.detect_at_scale(image, self.size.compute_scale(height, width))

    def detect_at_scale(self, image: np.ndarray, scale: float) -> Detections:
        """Run one pass on `image` resized by `scale`. The result is in the pixels of `image`."""
        if image.shape[0] * image.shape[1] * scale**2 > MAX_INPUT_PIXELS:
            raise FacetrainError(
                f"a {image.shape[1]} x {image.shape[0]} image at scale {scale:.3g} is over the limit of "
                f"{MAX_INPUT_PIXELS // 10**6} megapixels for one pass; use size auto, or a smaller size"
            )
        resized = resize_image(image, scale)
        return restore_scale(self._suppress_candidates(self._predict_candidates(resized)), resized, image)

    def _detect_on_pyramid(self, image: np.ndarray) -> Detections:
        """Detect at native size, and detect faces over `spec.largest_face` recursively in a downscaled copy."""
        detections, max_face_size = self._suppress_candidates(self._predict_in_tiles(image)), self.spec.largest_face
        if min(image.shape[:2]) <= max_face_size:
            return detections
        downscaled = resize_image(image, 1 / PYRAMID_FACTOR)
        large = restore_scale(self._detect_on_pyramid(downscaled), downscaled, image)
        large = large[compute_box_sizes(large.boxes).max(axis=1) > max_face_size]
        if not len(large):
            return detections
        confident_boxes = large.boxes[large.scores >= self.spec.threshold]
        is_contained = np.asarray(find_contained_boxes(detections.boxes, confident_boxes).any(axis=1))
        return apply_nms(Detections.merge([detections[~is_contained], large]), self.spec.iou)

    def _predict_in_tiles(self, image: np.ndarray) -> Detections:
        if max(image.shape) <= TILE_SIZE:
            return self._predict_candidates(image)
        margin = min(TILE_SIZE // 4, self.spec.largest_face + -self.spec.largest_face % self.spec.stride)
        parts = []
        for rows, columns in product(*(split_into_tiles(length, TILE_SIZE, margin) for length in image.shape[:2])):
            candidates = self._predict_candidates(image[rows.pixels, columns.pixels])
            x, y = compute_box_centers(candidates.boxes).T
            is_owned = (columns.low <= x) & (x < columns.high) & (rows.low <= y) & (y < rows.high)
            parts.append(candidates[is_owned].scale_and_translate(shift=(columns.pixels.start, rows.pixels.start)))
        return Detections.merge(parts)

    def _predict_candidates(self, image: np.ndarray) -> Detections:
        padded = self.spec.pad_input(image)
        candidates = self.thresholded_backend(padded[None])
        indices = np.flatnonzero(candidates.scores[0] >= self.threshold)
        limit = self.max_candidates_per_megapixel
        max_count = limit and int(limit * max(1, padded.shape[0] * padded.shape[1] / 1e6))
        order = np.argsort(-candidates.scores[0, indices], kind="stable")
        return candidates.select_detections(0, indices[order[:max_count]])

    def _suppress_candidates(self, candidates: Detections) -> Detections:
        suppress = SUPPRESSIONS[self.spec.suppression]
        faces, is_reported = suppress(candidates, self.spec.iou), candidates.scores >= self.report_threshold
        if is_reported.all():
            return faces
        # Weighted NMS has blended the weaker candidates into the faces at or above `report_threshold`.
        reported_faces = suppress(candidates[is_reported], self.spec.iou)
        return Detections.merge([reported_faces, faces[faces.scores < self.report_threshold]])


def restore_scale(detections: Detections, resized: np.ndarray, image: np.ndarray) -> Detections:
    """Convert from the pixels of `resized` to those of `image`."""
    if resized is image:
        return detections
    return detections.scale_and_translate((image.shape[1] / resized.shape[1], image.shape[0] / resized.shape[0]))
