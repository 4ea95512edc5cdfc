"""Geometry of `[N, 4]` boxes, x1 y1 x2 y2, on NumPy."""

import numpy as np

BOXES_PER_STRIP = 128


def compute_box_sizes(boxes: np.ndarray) -> np.ndarray:
    """Width and height, `[N, 2]`."""
    return boxes[:, 2:] - boxes[:, :2]


def compute_box_centers(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, :2] + boxes[:, 2:]) / 2


def compute_box_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def convert_from_xywh(rows: np.ndarray) -> np.ndarray:
    return np.concatenate([rows[:, :2], rows[:, :2] + rows[:, 2:4]], axis=1)


def convert_to_xywh(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([boxes[:, :2], compute_box_sizes(boxes)], axis=1)


def convert_to_inclusive(boxes: np.ndarray) -> np.ndarray:
    """Boxes as the benchmarks measure them: the last row and column of pixels count too."""
    return boxes + np.array([0, 0, 1, 1], boxes.dtype)


def clip_boxes(boxes: np.ndarray, width: float, height: float) -> np.ndarray:
    return np.minimum(np.maximum(boxes, 0), np.array([width, height, width, height], boxes.dtype))


def transform_box_extents(boxes: np.ndarray, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Centers and half sizes, `[..., N, 2]`, under affines `[..., 2, 3]`.

    They bound each box's inscribed ellipse, as rotating its corners would overestimate a face.
    """
    linear, shift = matrix[..., :2].mT.astype(np.float32), matrix[..., None, :, 2].astype(np.float32)
    return compute_box_centers(boxes) @ linear + shift, np.sqrt(compute_box_sizes(boxes) ** 2 @ linear**2) / 2


def compute_intersections(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The pairwise intersection areas, `[len(a), len(b)]`."""
    width = np.minimum(a[:, 2, None], b[:, 2]) - np.maximum(a[:, 0, None], b[:, 0])
    height = np.minimum(a[:, 3, None], b[:, 3]) - np.maximum(a[:, 1, None], b[:, 1])
    return np.maximum(width, 0) * np.maximum(height, 0)


def compute_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Intersection over union, `[len(a), len(b)]`; 0 for boxes without area."""
    intersections = compute_intersections(a, b)
    return intersections / np.maximum(compute_box_areas(a)[:, None] + compute_box_areas(b) - intersections, 1e-12)


def find_best_matches(a: np.ndarray, b: np.ndarray, max_iou: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
    """For each box of `a`, return the index of the first box of `b` with the highest IoU, and that IoU.

    IoUs are clamped to `max_iou`, and `b` must not be empty. A large `a` is processed in vertical strips, each
    against only the boxes of `b` that reach it.
    """
    if len(a) <= BOXES_PER_STRIP:
        ious = np.minimum(compute_iou(a, b), max_iou)
        return ious.argmax(axis=1), ious.max(axis=1)
    indices, ious, order = np.empty(len(a), np.intp), np.empty(len(a), a.dtype), np.argsort(a[:, 0])
    for strip in np.array_split(order, -(-len(a) // BOXES_PER_STRIP)):
        is_near = (b[:, 2] > a[strip[0], 0]) & (b[:, 0] < a[strip, 2].max())
        is_near[0] = True  # the match of a box that overlaps nothing
        strip_indices, ious[strip] = find_best_matches(a[strip], b[is_near], max_iou)
        indices[strip] = np.flatnonzero(is_near)[strip_indices]
    return indices, ious
