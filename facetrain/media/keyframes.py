"""Choosing the frames that blurring searches thoroughly, and propagating their boxes by template matching."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import cv2
import numpy as np

from facetrain.core.boxes import compute_box_centers, compute_box_sizes, compute_iou

THUMBNAIL_SIZE = (32, 18)
SCENE_CHANGE_RATIO = 0.3  # of the mean absolute difference inner_frames two thumbnails to their mean brightness
TEMPLATE_SIZE = 24  # samples across a box
SEARCH_RADIUS = 32  # in those samples, for each frame
MIN_CORRELATION = 0.3  # below it, a box stays where it was
MATCH_IOU_THRESHOLD = 0.6


class SearchedFrame[Payload](NamedTuple):
    """A frame's `luma [H, W]` and the `boxes [N, 4]` detected in it, with the caller's `payload`."""

    payload: Payload
    luma: np.ndarray
    boxes: np.ndarray
    is_keyframe: bool


def mark_keyframes[Frame](
    frames: Iterable[Frame], get_luma: Callable[[Frame], np.ndarray], interval: int
) -> Iterator[tuple[Frame, bool]]:
    """Each frame, and whether it is the first or the last of a scene, or `interval` frames after a keyframe."""
    with_thumbnails = ((frame, _make_thumbnail(get_luma(frame))) for frame in frames)
    distance = interval
    for current, following in pairwise(chain(with_thumbnails, [None])):
        assert current is not None
        ends_scene = following is None or _is_scene_change(current[1], following[1])
        is_keyframe = ends_scene or distance >= interval
        distance = interval if ends_scene else 1 if is_keyframe else distance + 1
        yield current[0], is_keyframe


def propagate_keyframe_boxes[Payload](frames: Iterable[SearchedFrame[Payload]]) -> Iterator[tuple[Payload, np.ndarray]]:
    """Each frame's boxes, with those of the keyframes before and after it, moved to their position in it.

    The first and the last frame must be keyframes. The frames after one are held until the next arrives.
    """
    segment: list[SearchedFrame[Payload]] = []
    for frame in frames:
        segment.append(frame)
        if not frame.is_keyframe:
            continue
        inner_frames = segment[1:-1]
        forward, backward = (
            _propagate_boxes(segment[0], inner_frames),
            _propagate_boxes(frame, inner_frames[::-1])[::-1],
        )
        for inner_frame, *propagated_boxes in zip(inner_frames, forward, backward, strict=True):
            boxes = inner_frame.boxes
            for candidates in propagated_boxes:
                boxes = np.concatenate(
                    [boxes, candidates[~(compute_iou(candidates, boxes) > MATCH_IOU_THRESHOLD).any(axis=1)]]
                )
            yield inner_frame.payload, boxes
        # The caller may now overwrite the frame's pixels.
        segment = [frame._replace(luma=frame.luma.copy())]
        yield frame.payload, frame.boxes


def _make_thumbnail(luma: np.ndarray) -> np.ndarray:
    return cv2.resize(luma[::4, ::4].astype(np.float32), THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)


def _is_scene_change(before: np.ndarray, after: np.ndarray) -> bool:
    return bool(np.abs(before - after).mean() > SCENE_CHANGE_RATIO * (before.mean() + after.mean()) / 2)


def _propagate_boxes(keyframe: SearchedFrame, frames: Sequence[SearchedFrame]) -> np.ndarray:
    """The keyframe's boxes in each of the consecutive `frames`, `[F, N, 4]`.

    Each box follows the best match of its pixels in the keyframe. Normalized correlation works at any exposure and
    orientation, where the detector may not.
    """
    propagated_boxes = np.empty((len(frames), len(keyframe.boxes), 4), np.float32)
    for box_index, (center, size) in enumerate(
        zip(compute_box_centers(keyframe.boxes), compute_box_sizes(keyframe.boxes), strict=True)
    ):
        step = max(1.0, float(size.max()) / TEMPLATE_SIZE)
        template = _sample_square(keyframe.luma, center, step, TEMPLATE_SIZE)
        for frame_index, frame in enumerate(frames):
            region = _sample_square(frame.luma, center, step, TEMPLATE_SIZE + 2 * SEARCH_RADIUS)
            _, correlation, _, location = cv2.minMaxLoc(cv2.matchTemplate(region, template, cv2.TM_CCOEFF_NORMED))
            if correlation >= MIN_CORRELATION:
                center = center + (np.array(location) - SEARCH_RADIUS) * step
            propagated_boxes[frame_index, box_index] = np.concatenate([center - size / 2, center + size / 2])
    return propagated_boxes


def _sample_square(luma: np.ndarray, center: np.ndarray, step: float, size: int) -> np.ndarray:
    """`size` x `size` values around `center`, `step` pixels apart, each the mean of four samples."""
    left, top = center - 0.5 - step * (size - 0.5) / 2
    matrix = np.array([[step / 2, 0, left], [0, step / 2, top]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    samples = cv2.warpAffine(luma, matrix, (2 * size, 2 * size), flags=flags, borderMode=cv2.BORDER_REPLICATE)
    return cv2.resize(samples, (size, size), interpolation=cv2.INTER_AREA)
