"""OpenCV's face detector as a `Detector`, for benchmarks."""

import threading
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from facetrain.core.boxes import convert_from_xywh
from facetrain.core.detections import Detections
from facetrain.core.errors import FacetrainError
from facetrain.inference.detector import Detector


class OpenCVDetector(Detector):
    """`cv2.FaceDetectorYN` at native size. It returns the square root of a score, which is squared here."""

    def __init__(self, path: Path, threshold: float, iou: float) -> None:
        self.settings = {"weights": str(path), "score_threshold": threshold, "suppression_iou": iou}
        self.lock = threading.Lock()
        try:
            self.model = cv2.FaceDetectorYN.create(str(path), "", (320, 320), threshold**0.5, iou)
            self.detect(np.zeros((64, 64, 3), np.uint8))
        except cv2.error as error:
            raise FacetrainError(
                f"cv2.FaceDetectorYN cannot run {path}; give it a YuNet file or an --opencv one"
            ) from error

    @property
    def protocol(self) -> dict[str, Any]:
        return self.settings | {"runtime": f"cv2.FaceDetectorYN {cv2.__version__}", "size": "native"}

    def detect(self, image: np.ndarray) -> Detections:
        with self.lock:
            self.model.setInputSize(image.shape[1::-1])
            _, result = self.model.detect(cv2.cvtColor(image, cv2.COLOR_RGB2BGR))
        rows = np.zeros((0, 15), np.float32) if result is None else np.asarray(result)
        return Detections(convert_from_xywh(rows), rows[:, 14] ** 2, rows[:, 4:14].reshape(-1, 5, 2))
