"""The multi-scale protocol of the published BlazeFace and PyramidBox results: several scales, a flip and box voting."""

import math
from typing import Any, NamedTuple

import numpy as np

from facetrain.core.boxes import compute_box_sizes, convert_to_inclusive
from facetrain.core.detections import Detections
from facetrain.core.errors import FacetrainError
from facetrain.core.nms import apply_box_voting
from facetrain.inference.backend_detector import BackendDetector
from facetrain.inference.detector import Detector

PIXEL_BUDGET = 2_777_088  # determines the largest scale
VOTE_IOU = 0.3
MAX_FACES = 750
MIN_DOWNSCALED_FACE_SIZE, MAX_UPSCALED_FACE_SIZE = 30, 100


class ScalePass(NamedTuple):
    scale: float
    flip: bool = False
    keep_all_sizes: bool = False


def plan_passes(height: int, width: int) -> list[ScalePass]:
    """Return PaddleDetection's schedule for an image of this size."""
    max_scale = math.floor(100 * math.sqrt(PIXEL_BUDGET / (height * width))) / 100 - 0.3
    max_scale = round(max(0.1, max_scale - 0.1 * sum(max_scale >= bound for bound in (1.5, 2, 3, 4, 5))), 2)
    small_scale = 0.5 if max_scale >= 0.75 else max_scale / 2
    large_scales = [min(2, max_scale) if max_scale > 1 else (small_scale + max_scale) / 2]
    if max_scale > 2:
        large_scales += [*(2.0**power for power in range(2, math.ceil(math.log2(max_scale)))), max_scale]
    pyramid_scales = [0.25, *(scale for scale in (0.75, 1.25, 1.5, 1.75) if scale <= max_scale)]
    base_passes = [ScalePass(min(max_scale, 1), flip, keep_all_sizes=True) for flip in (False, True)]
    return base_passes + [ScalePass(scale) for scale in (small_scale, *large_scales, *pyramid_scales)]


class MultiScaleDetector(Detector):
    """Runs a detector on each pass of `plan_passes`, and merges the results by box voting."""

    def __init__(self, detector: BackendDetector) -> None:
        if detector.spec.input_size:
            raise FacetrainError("a file of one fixed size cannot be run at several scales; export it without --size")
        self.detector, self.workers, self.class_names = detector, detector.workers, detector.class_names

    @property
    def protocol(self) -> dict[str, Any]:
        voting = {"scales": "multi_scale", "flip": True, "vote_iou": VOTE_IOU, "max_faces": MAX_FACES}
        return self.detector.protocol | voting

    def detect(self, image: np.ndarray) -> Detections:
        pooled = Detections.merge([self._run_pass(image, scale_pass) for scale_pass in plan_passes(*image.shape[:2])])
        return apply_box_voting(pooled, VOTE_IOU)[:MAX_FACES]

    def _run_pass(self, image: np.ndarray, scale_pass: ScalePass) -> Detections:
        if scale_pass.flip:
            return self._run_pass(image[:, ::-1], scale_pass._replace(flip=False)).flip_horizontally(image.shape[1])
        detections = self.detector.detect_at_scale(image, scale_pass.scale)
        if scale_pass.keep_all_sizes:
            return detections
        sizes = compute_box_sizes(convert_to_inclusive(detections.boxes))
        if scale_pass.scale > 1:
            return detections[sizes.min(axis=1) < MAX_UPSCALED_FACE_SIZE]
        return detections[sizes.max(axis=1) > MIN_DOWNSCALED_FACE_SIZE]
