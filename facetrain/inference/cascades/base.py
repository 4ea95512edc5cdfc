"""The `Backend` of a detector that classifies windows on an image pyramid."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from facetrain.core.boxes import compute_box_centers, compute_box_sizes
from facetrain.core.detections import Detections
from facetrain.core.errors import FacetrainError
from facetrain.core.pyramid import Pyramid
from facetrain.inference.backends.base import Candidates
from facetrain.storage.model_spec import ModelSpec


class Cascade(ABC):
    """As a `Backend`, it shares thresholding, NMS, tiling and resizing with networks."""

    spec: ModelSpec
    runtime: str
    threads: int

    @abstractmethod
    def detect_windows(self, image: np.ndarray) -> Detections:
        """Return the windows of an RGB image that pass every stage, in any order and before the final NMS."""

    def __call__(self, images: np.ndarray) -> Candidates:
        results = [vars(self.detect_windows(image)) for image in images]
        max_count = max(len(result["scores"]) for result in results)

        def stack_column(name: str) -> np.ndarray:
            arrays = (result[name] for result in results)
            return np.stack([np.pad(a, [(0, max_count - len(a))] + [(0, 0)] * (a.ndim - 1)) for a in arrays])

        return Candidates(**{name: stack_column(name) for name, column in results[0].items() if column is not None})


@dataclass(frozen=True)
class PyramidScales:
    """The image pyramid: it starts where a face of `min_face_size` pixels fills a window, and shrinks by `factor`."""

    min_face_size: float
    factor: float

    def __post_init__(self) -> None:
        if not self.min_face_size >= 8:
            raise FacetrainError(f"scales.min_face_size must be >= 8, got {self.min_face_size}")
        if not 0.3 <= self.factor <= 0.97:
            raise FacetrainError(f"scales.factor must be in [0.3, 0.97], got {self.factor}")

    def generate_levels(self, image: Pyramid, window_size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each level that fits a window, at an even size, and the factors from its boxes to the image's."""
        size = np.array(image.size) * window_size / self.min_face_size
        while (even_size := 2 * np.round(size / 2).astype(int)).min() >= window_size:
            yield image.resize(*even_size.tolist()), np.tile(image.size / even_size, 2).astype(np.float32)
            size *= self.factor


def build_square_windows(corners: np.ndarray, size: int) -> np.ndarray:
    """Squares from their top-left corners, x y."""
    return np.hstack([corners, corners + size]).astype(np.float32)


def build_centered_boxes(centers: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Boxes from their centers and their widths and heights, or the sizes of squares as `[N, 1]`."""
    return np.hstack([centers - sizes / 2, centers + sizes / 2]).astype(np.float32)


def make_square_boxes(boxes: np.ndarray) -> np.ndarray:
    return build_centered_boxes(
        compute_box_centers(boxes), compute_box_sizes(boxes).max(axis=1, keepdims=True, initial=1)
    )
