"""The interface between a network, on any runtime, and the code around it."""

from typing import NamedTuple, Protocol

import numpy as np

from facetrain.core.detections import Detections
from facetrain.storage.model_spec import ModelSpec


class Candidates(NamedTuple):
    """K decoded predictions for each of N images, before NMS, in input pixels. The fields are those of `Detections`."""

    boxes: np.ndarray  # [N, K, 4]
    scores: np.ndarray  # [N, K]
    landmarks: np.ndarray | None = None  # [N, K, 5, 2]
    class_ids: np.ndarray | None = None  # [N, K]
    masks: np.ndarray | None = None  # [N, K, 28, 28]
    angles: np.ndarray | None = None  # [N, K]

    @property
    def columns(self) -> dict[str, np.ndarray]:
        """The fields that are not None."""
        return {name: column for name, column in self._asdict().items() if column is not None}

    def select_detections(self, image_index: int, indices: np.ndarray) -> Detections:
        return Detections(**{name: column[image_index, indices] for name, column in self.columns.items()})


class Backend(Protocol):
    """Runs a network. Several threads may call it at once."""

    spec: ModelSpec
    runtime: str
    threads: int  # the number of cores that one call uses

    def __call__(self, images: np.ndarray) -> Candidates:
        """Run on uint8 RGB `[N, H, W, 3]`, with H and W multiples of `spec.stride`."""
