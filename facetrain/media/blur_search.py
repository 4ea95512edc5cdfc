"""Finding the faces to cover. A false negative costs more than a false positive, so the search favors recall."""

import cv2
import numpy as np

from facetrain.core.boxes import compute_box_sizes
from facetrain.core.detections import Detections
from facetrain.core.image_ops import resize_image
from facetrain.core.nms import apply_nms
from facetrain.inference.backend_detector import BackendDetector, restore_scale
from facetrain.inference.tta.rotation import RotatedDetector, detect_in_view

# Thresholds, as ratios to the detector's own. A large false positive destroys more of the image than a small one, so
# past `SMALL_FACE_SIZE` pixels the ratio grows with each doubling of a box's size.
THOROUGH_RATIO, QUICK_RATIO, MAX_RATIO, RATIO_PER_DOUBLING = 0.13, 0.5, 0.6, 0.25
ROTATED_RATIO = 1.0  # most of what a rotated view adds below that is background
SMALL_FACE_SIZE = 64
EXTRA_SCALES = (0.7, 0.35)  # a blurred or occluded face often scores higher in a smaller copy
EXTRA_ANGLES = (90, 180, 270)
DARK_MEAN, NORMALIZED_MEAN, MAX_GAIN = 50, 110, 64  # the means are gray levels
NMS_IOU_THRESHOLD = 0.6  # above it, the margin of the box that is kept covers the other


class BlurSearch:
    """Searches with `detector` below its threshold. Threads may share it.

    A `RotatedDetector` brings its own views, which replace `EXTRA_ANGLES`.
    """

    def __init__(self, detector: BackendDetector) -> None:
        self.threshold, self.detector = detector.threshold, detector.at_threshold(THOROUGH_RATIO * detector.threshold)
        self.extra_angles = () if isinstance(detector, RotatedDetector) else EXTRA_ANGLES

    def search(self, image: np.ndarray, thorough: bool) -> tuple[Detections, np.ndarray]:
        """The detections of the first pass, down to the lowest threshold, and the boxes `[N, 4]` to cover.

        A dark image is also searched with normalized exposure. `thorough` adds the extra scales and angles.
        """
        detect = self.detector.detect
        exposures = [image] if (normalized := normalize_exposure(image)) is None else [image, normalized]
        first_passes = list(map(detect, exposures))
        passes = [self._filter_by_score(faces, THOROUGH_RATIO if thorough else QUICK_RATIO) for faces in first_passes]
        for exposure in exposures if thorough else ():
            for resized in (resize_image(exposure, scale) for scale in EXTRA_SCALES):
                passes.append(self._filter_by_score(restore_scale(detect(resized), resized, exposure), THOROUGH_RATIO))
            for angle in self.extra_angles:
                passes.append(self._filter_by_score(detect_in_view(detect, exposure, angle), ROTATED_RATIO))
        return first_passes[0], apply_nms(Detections.merge(passes), NMS_IOU_THRESHOLD).boxes

    def _filter_by_score(self, faces: Detections, min_ratio: float) -> Detections:
        doublings = np.log2(np.maximum(compute_box_sizes(faces.boxes).max(axis=1) / SMALL_FACE_SIZE, 1))
        ratios = np.maximum(np.minimum(THOROUGH_RATIO + RATIO_PER_DOUBLING * doublings, MAX_RATIO), min_ratio)
        return Detections(faces.boxes, faces.scores)[faces.scores >= ratios * self.threshold]


def normalize_exposure(image: np.ndarray) -> np.ndarray | None:
    """A brightened copy of a dark RGB image; None for any other."""
    mean = float(image[::8, ::8].mean())
    if mean >= DARK_MEAN:
        return None
    return cv2.convertScaleAbs(image, alpha=NORMALIZED_MEAN / max(mean, NORMALIZED_MEAN / MAX_GAIN))
