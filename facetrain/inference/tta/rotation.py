"""Detecting faces at any angle by running an upright detector on rotated views of the image."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import cv2
import numpy as np

from facetrain.core.alignment import LANDMARK_TEMPLATE, build_rotation_matrix, fit_similarity_transform
from facetrain.core.boxes import compute_box_centers, compute_iou, transform_box_extents
from facetrain.core.detections import Detections
from facetrain.core.errors import FacetrainError
from facetrain.core.image_io import MAX_PIXELS
from facetrain.core.image_ops import convert_to_pixel_centers, rotate_quarter_turns
from facetrain.core.nms import apply_nms
from facetrain.inference.backend_detector import BackendDetector

DEFAULT_VIEW_COUNT, MAX_VIEW_COUNT = 8, 72
NMS_IOU_THRESHOLD = 0.3

Rotations = bool | int | Sequence[float]


def parse_view_angles(rotations: Rotations) -> list[float]:
    """Return the angles, in degrees, for the `rotations` argument of `facetrain.load`."""
    count = DEFAULT_VIEW_COUNT if rotations is True else rotations
    if isinstance(count, int) and 1 <= count <= MAX_VIEW_COUNT:
        return [360 * index / count for index in range(count)]
    angles: list = list(count) if isinstance(count, list | tuple | range | np.ndarray) else []
    if 1 <= len(angles) <= MAX_VIEW_COUNT and all(isinstance(a, Real) and abs(float(a)) <= 360 for a in angles):
        return [float(angle) for angle in angles]
    raise FacetrainError(f"rotations must be a number of views from 1 to {MAX_VIEW_COUNT}, or a list of their degrees")


class RotatedDetector(BackendDetector):
    """Detects faces near each angle of `rotations`. The other arguments are those of `BackendDetector`."""

    def __init__(self, rotations: Rotations, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.angles = parse_view_angles(rotations)

    @property
    def protocol(self) -> dict[str, Any]:
        return super().protocol | {"rotations": self.angles}

    def detect_unclipped(self, image: np.ndarray) -> Detections:
        detect_upright = super().detect_unclipped
        pooled = Detections.merge([detect_in_view(detect_upright, image, angle) for angle in self.angles])
        faces = apply_nms(pooled, NMS_IOU_THRESHOLD)
        angles = np.array([_estimate_angle(faces[index], pooled) for index in range(len(faces))], np.float32)
        return replace(faces, angles=180 - (180 - angles) % 360)


def _estimate_angle(face: Detections, pooled: Detections) -> float:
    """Fit the landmarks. Without them, average the nearby views that detected the face, weighted by their odds."""
    if face.landmarks is not None:
        return math.degrees(math.atan2(*fit_similarity_transform(face.landmarks[0], LANDMARK_TEMPLATE)[::-1, 0]))
    duplicates = pooled[compute_iou(face.boxes, pooled.boxes)[0] > NMS_IOU_THRESHOLD]
    assert face.angles is not None and duplicates.angles is not None
    differences = (duplicates.angles - face.angles[0] + 180) % 360 - 180
    odds = duplicates.scores / (1.001 - duplicates.scores) * (np.abs(differences) < 90)
    return float(face.angles[0] + differences @ odds / max(odds.sum(), 1e-12))


def detect_in_view(detect: Callable[[np.ndarray], Detections], image: np.ndarray, angle: float) -> Detections:
    """Run `detect` on the view in which faces at `angle` degrees are upright. The result is in `image`'s pixels."""
    view, matrix = rotate_image(image, angle)
    faces = transform_detections(detect(view), cv2.invertAffineTransform(matrix))
    angles = np.full(len(faces), angle, np.float32) + (0 if faces.angles is None else faces.angles)
    centers = compute_box_centers(faces.boxes)
    is_inside: Any = ((centers >= 0) & (centers <= image.shape[1::-1])).all(axis=1)  # the rest is the black padding
    return replace(faces, angles=angles)[is_inside]


def rotate_image(image: np.ndarray, angle: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the whole image, rotated so that a face at `angle` is upright, and that affine transform `[2, 3]`."""
    linear, size = build_rotation_matrix(angle), np.array(image.shape[1::-1])
    width, height = np.ceil(np.abs(linear) @ size - 1e-6).astype(int).tolist()
    if width * height > 2.5 * MAX_PIXELS:
        raise FacetrainError(f"a {size[0]} x {size[1]} image is too long to rotate by {angle:g} degrees; split it")
    matrix = np.column_stack([linear, ((width, height) - linear @ size) / 2])
    if angle % 90 == 0:
        return rotate_quarter_turns(image, int(angle // 90)), matrix
    return cv2.warpAffine(image, convert_to_pixel_centers(matrix), (width, height)), matrix


def transform_detections(faces: Detections, matrix: np.ndarray) -> Detections:
    """Apply the affine transform `matrix [2, 3]` to the boxes, landmarks and masks."""
    centers, half_sizes = transform_box_extents(faces.boxes, matrix)
    points = None if faces.landmarks is None else (faces.landmarks @ matrix[:, :2].T + matrix[:, 2]).astype(np.float32)
    masks = None if faces.masks is None else np.empty_like(faces.masks)
    if masks is not None and faces.masks is not None:
        size = masks.shape[-1]
        for index, (mask, box) in enumerate(zip(faces.masks, faces.boxes, strict=True)):
            linear = matrix[:, :2] * (box[2:] - box[:2]) / np.maximum(2 * half_sizes[index, :, None], 1e-6)
            about_center = np.column_stack([linear, (1 - linear.sum(axis=1)) * size / 2])
            masks[index] = cv2.warpAffine(mask, convert_to_pixel_centers(about_center), (size, size))
    return replace(faces, boxes=np.hstack([centers - half_sizes, centers + half_sizes]), landmarks=points, masks=masks)
