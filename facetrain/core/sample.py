"""The annotated image that every label format is read into."""

from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

LINE_LOCATION = "{source}:{line}"
POLYGON_VERTEX_COUNT = 64


class ImageInfo(NamedTuple):
    """What one pass over the start and the end of an image file gives.

    Attributes:
        width: Of the displayed image, as is `height`.
        orientation: The EXIF orientation, from 1 to 8.
        tail_checksum: The CRC-32 of the end of the file, which selects the candidates for duplicates.
        error: The reason why the file cannot be decoded, if it cannot.
    """

    width: int
    height: int
    orientation: int
    byte_count: int
    tail_checksum: int
    error: str | None = None


@dataclass(frozen=True, eq=False)
class Sample:
    """One annotated image. Coordinates are float32 pixels of the displayed image, with its EXIF orientation applied.

    Attributes:
        name: The image's name in the data set; unique within a split.
        path: The image file.
        boxes: `[N, 4]`, xyxy, not clipped.
        landmarks: `[N, 5, 2]`, NaN where missing.
        ignore: `[N]`, true for a region that is neither a positive nor a negative.
        size: Width and height, if known.
        attributes: Further labels by name, with one row for each face.
        source: The label file, for messages.
        lines: `[N]`, the line number or entry index of each face in `source`.
        confidence: `[N]`, the target score of each face; None means 1.
        is_labeled: False for an image without annotations, whose faces are unknown.
        weight: The relative sampling frequency in training.
        class_ids: `[N]` integers, indices into `class_names`, with -1 for an unknown class; None for a single class.
        class_names: The classes of the whole data set, in one order for all of its samples.
        polygons: `[N, POLYGON_VERTEX_COUNT, 2]`, the outline of each face or NaN; None if no face has one.
        image_info: Of `path`, if the reader has read it.
        location_format: How a message cites `source` and one of `lines`.
    """

    name: str
    path: Path
    boxes: np.ndarray
    landmarks: np.ndarray
    ignore: np.ndarray
    size: tuple[int, int] | None = None
    attributes: dict[str, np.ndarray] = field(default_factory=dict)
    source: Path | None = None
    lines: np.ndarray | None = None
    confidence: np.ndarray | None = None
    is_labeled: bool = True
    weight: float = 1.0
    class_ids: np.ndarray | None = None
    class_names: tuple[str, ...] = ()
    polygons: np.ndarray | None = None
    image_info: ImageInfo | None = None
    location_format: str = LINE_LOCATION

    def select(self, indices: np.ndarray) -> "Sample":
        """Return the same image with the faces that `indices`, a boolean mask or an index array, selects."""
        return replace(
            self,
            boxes=self.boxes[indices],
            landmarks=self.landmarks[indices],
            ignore=self.ignore[indices],
            attributes={name: values[indices] for name, values in self.attributes.items()},
            lines=None if self.lines is None else self.lines[indices],
            confidence=None if self.confidence is None else self.confidence[indices],
            class_ids=None if self.class_ids is None else self.class_ids[indices],
            polygons=None if self.polygons is None else self.polygons[indices],
        )


@lru_cache(maxsize=1024)
def create_missing_landmarks(face_count: int) -> np.ndarray:
    """Return a read-only `[face_count, 5, 2]` array of NaN with zero strides."""
    return np.broadcast_to(np.float32("nan"), (face_count, 5, 2))
