"""Cropping faces: square crops with a margin, and crops aligned by five landmarks."""

import cv2
import numpy as np

from facetrain.core.alignment import LANDMARK_TEMPLATE, TEMPLATE_SIZE, build_rotation_matrix, fit_similarity_transform
from facetrain.core.detections import Detections
from facetrain.core.errors import FacetrainError
from facetrain.core.image_io import ImageLike, convert_to_rgb
from facetrain.core.image_ops import convert_to_pixel_centers, halve_image

MAX_SIZE, MAX_MARGIN = 4096, 10


def crop(image: ImageLike, faces: Detections, size: int = 256, margin: float = 0.25) -> list[np.ndarray]:
    """Return a square RGB crop of `size` pixels around each face. Pixels outside the image are black.

    Faces that have `angles` are rotated upright.

    Args:
        margin: The fraction of the box's longer side that is added on each side.
    """
    validate_crop_options(size, margin)
    pixels, angles = convert_to_rgb(image), [0.0] * len(faces) if faces.angles is None else faces.angles.tolist()
    windows = (compute_square_window(box, size, margin, angle) for box, angle in zip(faces.boxes, angles, strict=True))
    return [warp_image(pixels, window, size) for window in windows]


def align(image: ImageLike, faces: Detections, size: int = TEMPLATE_SIZE) -> list[np.ndarray]:
    """Return an RGB crop of `size` pixels of each face, with its landmarks fitted to ArcFace's template."""
    validate_crop_options(size)
    if faces.landmarks is None:
        raise FacetrainError("this model has no landmarks to align by; use one that has, such as kestrel")
    pixels = convert_to_rgb(image)
    target = (LANDMARK_TEMPLATE + 0.5) * size / TEMPLATE_SIZE  # the template's origin is the center of pixel 0
    return [warp_image(pixels, fit_similarity_transform(points, target), size) for points in faces.landmarks]


def validate_crop_options(size: int, margin: float = 0) -> None:
    if not (isinstance(size, int | np.integer) and 1 <= size <= MAX_SIZE):
        raise FacetrainError(f"the size of a crop must be an integer in [1, {MAX_SIZE}], got {size}")
    if not 0 <= margin <= MAX_MARGIN:
        raise FacetrainError(f"margin must be in [0, {MAX_MARGIN}], got {margin}")


def compute_square_window(box: np.ndarray, size: int, margin: float, angle: float = 0) -> np.ndarray:
    """The affine `[2, 3]` from an image to a square crop around `box`, in which a face at `angle` is upright."""
    x1, y1, x2, y2 = box.tolist()
    linear = build_rotation_matrix(angle) * size / (max(x2 - x1, y2 - y1, 1) * (1 + 2 * margin))
    return np.column_stack([linear, (size - linear @ (x1 + x2, y1 + y2)) / 2])


def warp_image(image: np.ndarray, matrix: np.ndarray, size: int) -> np.ndarray:
    """Apply the affine `matrix` without aliasing. Only the region that maps into the square output is processed."""
    inverse = cv2.invertAffineTransform(matrix)
    corners = np.array([[0, 0, 1], [size, 0, 1], [0, size, 1], [size, size, 1]]) @ inverse.T
    reduction = np.hypot(*inverse[0, :2])
    left, top = np.clip(corners.min(axis=0) - reduction - 2, 0, np.array(image.shape[1::-1]) - 1).astype(int)
    right, bottom = np.clip(corners.max(axis=0) + reduction + 3, (left + 1, top + 1), image.shape[1::-1]).astype(int)
    region, linear = image[top:bottom, left:right], matrix[:, :2]
    offset = matrix[:, 2] + linear @ (left, top)
    while reduction >= 2 and min(region.shape[:2]) >= 2:
        region, linear, reduction = halve_image(region), linear * 2, reduction / 2
    return cv2.warpAffine(region, convert_to_pixel_centers(np.column_stack([linear, offset])), (size, size))
