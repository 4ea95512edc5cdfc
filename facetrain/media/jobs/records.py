"""The lines of `detections.jsonl`: converting detections to them, and back."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from facetrain.core.boxes import compute_iou
from facetrain.core.detections import Detections
from facetrain.media.blur import MARGIN, expand_boxes, round_to_pixels

Record = dict[str, Any]

DUPLICATE_IOU_THRESHOLD = 0.9


def serialize_faces(faces: Detections, class_names: Sequence[str]) -> list[Record]:
    """The `faces` of a record. A face has no key for a value that is unknown."""
    columns = {"box": _round_values(faces.boxes, 2), "score": _round_values(faces.scores, 4)}
    if faces.landmarks is not None:
        columns["landmarks"] = _round_values(faces.landmarks, 2)
    if faces.angles is not None:
        columns["angle"] = _round_values(faces.angles, 1)
    if faces.class_ids is not None and class_names:
        columns["class"] = [class_names[index] if index >= 0 else None for index in faces.class_ids.tolist()]
    if faces.track_ids is not None:
        columns["track_id"] = [track_id if track_id >= 0 else None for track_id in faces.track_ids.tolist()]
    rows = (zip(columns, row, strict=True) for row in zip(*columns.values(), strict=True))
    return [{key: value for key, value in row if value is not None} for row in rows]


def serialize_covered_boxes(boxes: np.ndarray, width: int, height: int) -> list[list[int]]:
    """The `blurred` of a record: the pixels that blurring `boxes` replaces, margin included, as x1 y1 x2 y2."""
    regions = round_to_pixels(expand_boxes(boxes), width, height)
    return [region for region in regions.tolist() if region[2] > region[0] and region[3] > region[1]]


def parse_faces(rows: list[Record], class_ids: dict[str, int]) -> Detections:
    """The inverse of `serialize_faces`. Only `box` is required. New class names are added to `class_ids`."""

    def parse_column(key: str, default: Any, dtype: type = np.float32) -> np.ndarray | None:
        if not any(key in row for row in rows):
            return None
        return np.array([row.get(key, default) for row in rows], dtype).reshape(len(rows), *np.shape(default))

    names = [row.get("class") for row in rows]
    ids = [class_ids.setdefault(str(name), len(class_ids)) if name else -1 for name in names]
    return Detections(
        _parse_boxes([row["box"] for row in rows]),
        np.array([float(row.get("score", 1)) for row in rows], np.float32),
        parse_column("landmarks", np.full((5, 2), np.nan)),
        parse_column("angle", 0),
        np.array(ids) if any(names) else None,
        parse_column("track_id", -1, np.int64),
    )


def parse_covered_boxes(record: Record, faces: Detections) -> np.ndarray:
    """The boxes, without a margin, that cover the record's `blurred` regions and its `faces`."""
    regions = _parse_boxes(record.get("blurred", []))
    if not len(regions):
        return faces.boxes
    # A quarter of a pixel inwards, so that rounding outwards gives the same region again.
    boxes = expand_boxes(regions + np.array([0.25, 0.25, -0.25, -0.25]), -MARGIN / (1 + 2 * MARGIN))
    limits = np.array([0, 0, record["width"], record["height"]])
    boxes = np.where(regions == limits, limits, boxes)  # clipping may have removed the margin, and part of the box
    is_duplicate = compute_iou(faces.boxes, boxes).max(axis=1) > DUPLICATE_IOU_THRESHOLD
    return np.concatenate([boxes, faces.boxes[~is_duplicate]])


def _round_values(column: np.ndarray, digit_count: int) -> list[Any]:
    """Each row as lists, or None for one that has a NaN."""
    is_known = np.isfinite(column).all(axis=tuple(range(1, column.ndim))).tolist()
    rows = column.astype(float).round(digit_count).tolist()
    return [row if is_row_known else None for row, is_row_known in zip(rows, is_known, strict=True)]


def _parse_boxes(rows: list[Any]) -> np.ndarray:
    for row in rows:
        if np.shape(row) != (4,) or not (np.isfinite(row).all() and row[0] < row[2] and row[1] < row[3]):
            raise ValueError(f"a box must be [x1, y1, x2, y2] with x1 < x2 and y1 < y2, got {row}")
    return np.array(rows, np.float32).reshape(-1, 4)
