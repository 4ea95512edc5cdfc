"""What a detector returns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from facetrain.core.boxes import clip_boxes, compute_box_sizes

MIRRORED_LANDMARKS = [1, 0, 2, 4, 3]  # a horizontal flip swaps the eyes, and the mouth corners


@dataclass(frozen=True, eq=False)
class Detections:
    """The faces in one image, by descending score. Coordinates are float32, in the image's own pixels.

    Attributes:
        boxes: `[N, 4]`, x1 y1 x2 y2.
        scores: `[N]`, descending.
        landmarks: `[N, 5, 2]`, x y of the eyes, the nose and the mouth's corners, image-left first; or None.
        angles: `[N]`, each face's rotation from upright, in degrees counter-clockwise from -180 to 180; or None.
        class_ids: `[N]` integers, indices into the detector's `class_names`; or None for a single-class model.
        track_ids: `[N]` integers that identify a face across the frames of a video; or None.
        masks: float32 `[N, S, S]`, the probability of "face" on a grid that spans each row's box; or None.
    """

    boxes: np.ndarray
    scores: np.ndarray
    landmarks: np.ndarray | None = None
    angles: np.ndarray | None = None
    class_ids: np.ndarray | None = None
    track_ids: np.ndarray | None = None
    masks: np.ndarray | None = None

    @classmethod
    def empty(cls) -> "Detections":
        return cls(np.zeros((0, 4), np.float32), np.zeros(0, np.float32))

    @classmethod
    def merge(cls, parts: Sequence["Detections"]) -> "Detections":
        """Concatenate one or more results of the same detector, and sort them by descending score."""
        if len(parts) == 1:
            return parts[0]
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        present = ([array for array in column if array is not None] for column in columns)
        boxes, scores, *rest = (np.concatenate(arrays) if arrays else None for arrays in present)
        assert boxes is not None and scores is not None
        merged = cls(boxes, scores, *rest)
        return merged[np.argsort(-merged.scores, kind="stable")]

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: int | slice | np.ndarray) -> "Detections":
        """Select by index, slice, mask or array of indices. The result is always a `Detections`."""
        rows = [index] if isinstance(index, int | np.integer) else index
        return Detections(**{name: column[rows] for name, column in vars(self).items() if column is not None})

    def scale_and_translate(
        self, scale: tuple[float, float] = (1, 1), shift: tuple[float, float] = (0, 0)
    ) -> "Detections":
        """Every point p becomes p * scale + shift."""
        factor, offset = np.array(scale * 2, np.float32), np.array(shift * 2, np.float32)
        points = None if self.landmarks is None else self.landmarks * factor[:2] + offset[:2]
        return replace(self, boxes=self.boxes * factor + offset, landmarks=points)

    def flip_horizontally(self, width: int) -> "Detections":
        """The same faces in the horizontally flipped image."""
        faces = self.scale_and_translate((-1, 1), (width, 0))
        points = None if faces.landmarks is None else faces.landmarks[:, MIRRORED_LANDMARKS]
        angles = None if self.angles is None else -self.angles
        masks = None if self.masks is None else self.masks[..., ::-1].copy()
        return replace(self, boxes=faces.boxes[:, [2, 1, 0, 3]], landmarks=points, angles=angles, masks=masks)

    def clip_to_image(self, width: int, height: int) -> "Detections":
        """Clip the boxes to the image, and drop those that are then under one pixel in width or height."""
        boxes = clip_boxes(self.boxes, width, height)
        masks = None if self.masks is None else _resample_masks(self.masks, self.boxes, boxes)
        return replace(self, boxes=boxes, masks=masks)[(boxes[:, 2:] - boxes[:, :2] >= 1).all(axis=1)]


def _resample_masks(masks: np.ndarray, boxes: np.ndarray, new_boxes: np.ndarray) -> np.ndarray:
    """The nearest values of `masks`, which span `boxes`, on grids that span `new_boxes`."""
    size = masks.shape[-1]
    points = new_boxes[:, :2, None] + compute_box_sizes(new_boxes)[..., None] * (np.arange(size) + 0.5) / size
    fractions = (points - boxes[:, :2, None]) / np.maximum(compute_box_sizes(boxes), 1e-6)[..., None]  # [N, 2, S]
    columns, rows = (fractions * size).clip(0, size - 1).astype(int).transpose(1, 0, 2)
    return masks[np.arange(len(masks))[:, None, None], rows[:, :, None], columns[:, None]]
