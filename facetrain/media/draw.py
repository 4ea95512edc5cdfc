"""Drawing detections on their image."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from facetrain.core.detections import Detections
from facetrain.core.image_io import ImageLike, convert_to_rgb
from facetrain.core.masks import MaskPatch, rasterize_mask

Color = tuple[int, int, int]

BOX_COLORS = [(0, 230, 90), (255, 150, 0), (70, 190, 255), (255, 90, 200), (255, 235, 60), (190, 140, 255)]
LANDMARK_COLORS = [(255, 60, 60), (60, 120, 255), (255, 230, 0), (255, 60, 255), (0, 230, 230)]
MIN_LABELED_WIDTH = 32  # on a narrower box, the label would hide the neighboring boxes
MASK_OPACITY = 0.4


def draw(image: ImageLike, faces: Detections, class_names: Sequence[str] = ()) -> np.ndarray:
    """Return an RGB copy of `image` with each face's box, score, landmarks, mask, track id and class name.

    Boxes are colored by class or, for a single class, by track.
    """
    canvas = convert_to_rgb(image).copy()
    color_ids = faces.class_ids if faces.class_ids is not None else faces.track_ids
    for index, (x1, y1, x2, _) in enumerate(faces.boxes.round().astype(int).tolist()):
        color = BOX_COLORS[0 if color_ids is None else color_ids[index] % len(BOX_COLORS)]
        if faces.masks is not None:
            _tint_patch(canvas, rasterize_mask(faces.masks[index], faces.boxes[index], *canvas.shape[1::-1]), color)
        draw_outlines(canvas, faces[index : index + 1], color)
        if x2 - x1 >= MIN_LABELED_WIDTH:
            label = f"{faces.scores[index]:.2f}"
            if class_names and faces.class_ids is not None and faces.class_ids[index] >= 0:
                label = f"{class_names[faces.class_ids[index]]} {label}"
            if faces.track_ids is not None:
                label = f"#{faces.track_ids[index]} {label}"
            thickness = _compute_thickness(canvas, x2 - x1)
            origin, font_scale = (x1, max(y1 - 2 * thickness, 6 * thickness)), 0.25 + thickness / 8
            cv2.putText(
                canvas, label, origin, cv2.FONT_HERSHEY_SIMPLEX, font_scale, color, 1 + thickness // 3, cv2.LINE_AA
            )
    return canvas


def draw_outlines(canvas: np.ndarray, faces: Detections, color: Color) -> None:
    """Draw the boxes, and the landmarks that are not NaN, in place."""
    for index, (x1, y1, x2, y2) in enumerate(faces.boxes.round().astype(int).tolist()):
        thickness = _compute_thickness(canvas, x2 - x1)
        cv2.rectangle(canvas, (x1, y1), (x2, y2), color, thickness)
        points = [] if faces.landmarks is None else faces.landmarks[index].tolist()
        for (x, y), point_color in zip(points, LANDMARK_COLORS, strict=False):
            if math.isfinite(x + y):
                cv2.circle(canvas, (round(x), round(y)), thickness, point_color, cv2.FILLED, cv2.LINE_AA)


def _tint_patch(canvas: np.ndarray, patch: MaskPatch, color: Color) -> None:
    rows, columns = patch.pixels.nonzero()
    pixels = rows + patch.top, columns + patch.left
    canvas[pixels] = (1 - MASK_OPACITY) * canvas[pixels] + MASK_OPACITY * np.array(color)


def _compute_thickness(canvas: np.ndarray, box_width: int) -> int:
    return max(1, min(box_width // 20, round(max(canvas.shape) / 400) + 1))
