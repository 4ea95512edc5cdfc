"""Sliding one classifier of grayscale windows over an image pyramid."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import cv2
import numpy as np

from facetrain.core.boxes import compute_box_centers, compute_box_sizes
from facetrain.core.detections import Detections
from facetrain.core.errors import FacetrainError
from facetrain.core.pyramid import Pyramid
from facetrain.inference.cascades.base import Cascade, PyramidScales, build_centered_boxes, build_square_windows
from facetrain.storage.model_spec import ModelSpec

MIN_LOGIT = -4.0  # a score just under the 0.02 that benchmarks keep
WINDOW_TO_MARGIN_RATIO = 6  # a window may extend past the image by this margin


class Classifier(Protocol):
    @property
    def window_size(self) -> int: ...

    def scan(self, gray: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The top-left corners `[N, 2]`, x y, of the windows that reach `MIN_LOGIT`, and their logits."""


class WindowMatches(NamedTuple):
    """The accepted windows of one pyramid level."""

    level: np.ndarray
    corners: np.ndarray  # in the level
    logits: np.ndarray
    boxes: np.ndarray  # in the image


@dataclass
class SlidingWindow(Cascade):
    """A window is as large as its face's box, which is `aspect` times as wide as it is high."""

    classifier: Classifier
    scales: PyramidScales
    aspect: float
    spec: ModelSpec
    runtime, threads = "numpy", 1

    def __post_init__(self) -> None:
        if not 0.2 <= self.aspect <= 5:
            raise FacetrainError(f"faces {self.aspect:.2f} times as wide as high do not fit a square; check the labels")

    def scan_pyramid(self, image: np.ndarray) -> Iterator[WindowMatches]:
        size = self.classifier.window_size
        margin, aspect_factors = size // WINDOW_TO_MARGIN_RATIO, self.aspect ** np.array([0.5, -0.5])
        for level, scale_factors in self.scales.generate_levels(Pyramid(convert_to_grayscale(image)), size):
            padded = cv2.copyMakeBorder(level, margin, margin, margin, margin, cv2.BORDER_REPLICATE)
            corners, logits = self.classifier.scan(padded)
            windows = build_square_windows(corners - margin, size) * scale_factors
            boxes = build_centered_boxes(compute_box_centers(windows), compute_box_sizes(windows) * aspect_factors)
            yield WindowMatches(padded, corners, logits, boxes)

    def detect_windows(self, image: np.ndarray) -> Detections:
        parts = [Detections(matches.boxes, 1 / (1 + np.exp(-matches.logits))) for matches in self.scan_pyramid(image)]
        return Detections.merge([Detections.empty(), *parts])


def convert_to_grayscale(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
