"""The interface from an image to its faces, for users, validation and benchmarks alike."""

from abc import ABC, abstractmethod
from typing import Any, overload

import numpy as np

from facetrain.core.detections import Detections
from facetrain.core.image_io import ImageLike, convert_to_rgb
from facetrain.core.parallel import thread_map


class Detector(ABC):
    """Detects faces. It keeps no state between calls, so threads may share it."""

    workers = 1  # the number of concurrent calls that uses every core
    class_names: tuple[str, ...] = ()  # indexed by `Detections.class_ids`; empty for a single-class model

    @abstractmethod
    def detect(self, image: np.ndarray) -> Detections:
        """Return the faces in an RGB uint8 `[H, W, 3]` array."""

    @property
    @abstractmethod
    def protocol(self) -> dict[str, Any]:
        """Every setting that the result depends on."""

    @overload
    def __call__(self, image: ImageLike) -> Detections: ...

    @overload
    def __call__(self, image: list[Any] | tuple[Any, ...]) -> list[Detections]: ...

    def __call__(self, image: ImageLike | list[Any] | tuple[Any, ...]) -> Detections | list[Detections]:
        """Detect in a path, encoded bytes, a binary file, a PIL image or an RGB uint8 array. A list gives a list."""
        if isinstance(image, list | tuple):
            return list(thread_map(lambda item: self.detect(convert_to_rgb(item)), image, self.workers))
        return self.detect(convert_to_rgb(image))
