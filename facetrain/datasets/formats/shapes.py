"""The shapes that drawing tools export, reduced to boxes and landmarks."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from facetrain.datasets.formats.base import DirectoryDataset
from facetrain.datasets.formats.records import Record

LANDMARK_NAMES = ("left_eye", "right_eye", "nose", "left_mouth", "right_mouth")  # left and right in the image
IGNORE_FLAGS = ("ignore", "difficult")
SHAPE_ERRORS = (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError)  # of a malformed shape

Box = tuple[float, float, float, float]
Point = Sequence[float]


@dataclass(slots=True)
class Shape:
    """An area, which has a `box`, and `points` if it is a polygon; or else points or a line.

    Attributes:
        line: Its line number or entry index in the label file.
        group: Shared by the shapes of one object, or None.
        is_outline: The area is not a rectangle, and may be a part of an object or repeat its rectangle.
        is_line: The points are not landmarks.
    """

    label: str
    line: int
    group: Hashable = None
    box: Box | None = None
    points: Sequence[Point] = ()
    ignore: bool = False
    is_outline: bool = False
    is_line: bool = False


def add_shapes(dataset: DirectoryDataset, record: Record, shapes: Sequence[Shape]) -> None:
    """Add an object to `record` for each area, and the landmarks that are in its group or inside its box."""
    areas = [shape for shape in shapes if shape.box]
    if any(shape.group is not None for shape in areas):
        areas = _merge_outlines(areas)
    for shape in areas:
        if len(shape.points) > 2:
            record.polygons[len(record.labels)] = shape.points
        record.add_box(shape.label, shape.line, shape.box or (), shape.ignore)
    if len(areas) == len(shapes):
        return
    single_points = defaultdict(list)
    for shape in shapes:
        if shape.box or not any(math.isfinite(x) for x, _ in shape.points):
            continue
        if (index := _find_owner(areas, shape)) is None:
            if dataset.is_face_class(shape.label) and _find_landmark_index(shape.label) is None:
                reason = f"a point or line is in no box; draw one, or omit {shape.label!r} from data.classes"
                dataset.reject_object(record, shape.line, reason)
        elif len(shape.points) == 1:
            single_points[index].append(shape)
        elif len(shape.points) == len(LANDMARK_NAMES) and not shape.is_line:
            record.landmarks[index] = [value for point in shape.points for value in point]
    for index, point_shapes in single_points.items():
        if points := _order_points(point_shapes):
            record.landmarks[index] = [value for point in points for value in point]


def parse_points(pairs: Iterable[Iterable[str | float]]) -> list[Point]:
    return [(float(x), float(y)) for x, y in pairs]


def bound_points(points: Sequence[Point]) -> Box:
    xs, ys = zip(*points, strict=True)
    return (math.nan,) * 4 if math.isnan(sum(xs) + sum(ys)) else (min(xs), min(ys), max(xs), max(ys))


def compute_polygon_area(points: Sequence[Point]) -> float:
    return cv2.contourArea(np.array(points, np.float32)) if len(points) > 2 else 0.0


def bound_ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> Box:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    half_width, half_height = math.hypot(radius_x * cos, radius_y * sin), math.hypot(radius_x * sin, radius_y * cos)
    return x - half_width, y - half_height, x + half_width, y + half_height


def bound_rotated_box(box: Box, degrees: float, pivot: Point) -> Box:
    """Bound `box` after a clockwise rotation about `pivot`."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    offsets = [(x - pivot[0], y - pivot[1]) for x in box[::2] for y in box[1::2]]
    return bound_points([(pivot[0] + x * cos - y * sin, pivot[1] + x * sin + y * cos) for x, y in offsets])


def _merge_outlines(areas: list[Shape]) -> list[Shape]:
    """Merge the outlines with one label and group into the rectangle that has these too, or else into their union.

    The merged shape has the largest of the polygons.
    """
    merged, targets = [], {(shape.label, shape.group): shape for shape in areas if not shape.is_outline}
    for shape in areas:
        is_part = shape.is_outline and shape.group is not None
        target = targets.setdefault((shape.label, shape.group), shape) if is_part else shape
        if target is shape:
            merged.append(shape)
            continue
        target.points = max(target.points, shape.points, key=compute_polygon_area)
        if target.is_outline:
            target.box = bound_points(np.array([target.box, shape.box]).reshape(4, 2).tolist())
    return merged


def _find_owner(areas: Sequence[Shape], shape: Shape) -> int | None:
    """Return the index of the area in the group of `shape`; else, of those around its centroid, the most central."""
    if shape.group is not None:
        for index, area in enumerate(areas):
            if area.group == shape.group:
                return index
    points = [point for point in shape.points if math.isfinite(point[0])]
    x, y = (sum(values) / len(points) for values in zip(*points, strict=True))
    distances = {
        index: abs(box[0] + box[2] - 2 * x) + abs(box[1] + box[3] - 2 * y)
        for index, area in enumerate(areas)
        if (box := area.box) and box[0] <= x <= box[2] and box[1] <= y <= box[3]
    }
    return min(distances, key=distances.__getitem__, default=None)


def _order_points(shapes: Sequence[Shape]) -> list[Point] | None:
    """Order single points by their labels; without such labels, five points are in the order of `LANDMARK_NAMES`."""
    named = [(index, shape.points[0]) for shape in shapes if (index := _find_landmark_index(shape.label)) is not None]
    if len(points := dict(named)) == len(named) and (len(points) > 1 or len(points) == len(shapes)):
        return [points.get(index, (math.nan, math.nan)) for index in range(len(LANDMARK_NAMES))]
    return [shape.points[0] for shape in shapes] if len(shapes) == len(LANDMARK_NAMES) else None


def _find_landmark_index(label: str) -> int | None:
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", label)}
    if "nose" in words:
        return 2
    is_left, is_right = bool(words & {"left", "l"}), bool(words & {"right", "r"})
    if is_left == is_right or not words & {"eye", "mouth", "lip"}:
        return None
    return (0 if "eye" in words else 3) + is_right
