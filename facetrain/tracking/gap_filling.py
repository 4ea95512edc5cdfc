"""Covering a face in the frames in which the detector misses it."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from facetrain.core.boxes import compute_box_sizes, compute_iou
from facetrain.core.detections import Detections
from facetrain.tracking.tracker import Tracker

MATCH_IOU_THRESHOLD = 0.5  # above it, the margin that blurring adds to one box covers the other
MAX_PAIR_DISTANCE = 3  # in sizes of the smaller box


def fill_detection_gaps[Payload](
    frames: Iterable[tuple[Payload, float, np.ndarray]], radius: int
) -> Iterator[tuple[Payload, np.ndarray]]:
    """For each `(payload, timestamp, boxes [N, 4])`, yield the payload and the boxes to cover, `radius` frames later.

    A box is held for `radius` frames before it appears and after it disappears. Within a gap in a track, the whole
    path between the track's boxes before and after the gap is covered, as is that between two nearby boxes.
    """
    tracker, payloads, window = Tracker(threshold=0), deque[Payload](), deque[Detections](maxlen=2 * radius + 1)

    def pop_frame() -> tuple[Payload, np.ndarray]:
        index, neighbors = len(window) - len(payloads), list(window)
        earlier, later = neighbors[max(0, index - radius) : index][::-1], neighbors[index + 1 : index + 1 + radius]
        return payloads.popleft(), _collect_boxes(neighbors[index], earlier, later)

    for payload, timestamp, boxes in frames:
        payloads.append(payload)
        tracked = tracker.update(Detections(boxes, np.ones(len(boxes))), timestamp)
        window.append(replace(tracked, boxes=boxes))  # a filtered box could lag behind the face
        if len(payloads) > radius:
            yield pop_frame()
    while payloads:
        yield pop_frame()


def _collect_boxes(current: Detections, earlier: Sequence[Detections], later: Sequence[Detections]) -> np.ndarray:
    """`earlier` and `later` are ordered by their distance from `current`."""
    ended_boxes, started_boxes = _find_unmatched_boxes(current, earlier), _find_unmatched_boxes(current, later)
    current_boxes, last_boxes, next_boxes = map(_index_nearest_boxes, ([current], earlier, later))
    gap_ids = sorted((last_boxes.keys() & next_boxes.keys()) - current_boxes.keys())
    tracked_pairs = np.array([last_boxes[track_id] + next_boxes[track_id] for track_id in gap_ids]).reshape(-1, 8)
    corners = np.concatenate([tracked_pairs, _pair_nearby_boxes(ended_boxes, started_boxes)]).reshape(-1, 4, 2)
    paths = np.unique(np.hstack([corners.min(axis=1), corners.max(axis=1)]), axis=0)
    return np.concatenate([current.boxes, ended_boxes, started_boxes, paths])


def _find_unmatched_boxes(current: Detections, neighbors: Sequence[Detections]) -> np.ndarray:
    """The boxes of `neighbors` that match none in the adjacent frame towards `current`."""
    unmatched = (
        farther.boxes[compute_iou(farther.boxes, nearer.boxes).max(axis=1, initial=0) <= MATCH_IOU_THRESHOLD]
        for nearer, farther in pairwise([current, *neighbors])
    )
    return np.concatenate([current.boxes[:0], *unmatched])


def _pair_nearby_boxes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Pairs `[P, 8]` that may be one face whose track broke, as under camera shake: up to two for each of `first`."""
    sizes = np.minimum.outer(*(compute_box_sizes(boxes).max(axis=1, initial=1) for boxes in (first, second)))
    is_near = np.abs(first[:, None] - second).max(axis=2, initial=0) < MAX_PAIR_DISTANCE * sizes
    rows, columns = np.nonzero(is_near & (is_near.cumsum(axis=1) <= 2))
    return np.hstack([first[rows], second[columns]])


def _index_nearest_boxes(frames: Sequence[Detections]) -> dict[int, list[float]]:
    """For each track, its box in the first of `frames` that has one."""
    boxes: dict[int, list[float]] = {}
    for detections in reversed(frames):
        assert detections.track_ids is not None
        boxes.update(zip(detections.track_ids.tolist(), detections.boxes.tolist(), strict=True))
    return boxes
