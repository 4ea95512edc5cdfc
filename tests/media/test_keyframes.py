"""Which frames get a thorough search, and the propagation of boxes between them."""

import cv2
import numpy as np
import pytest
from support.helpers import PORTRAIT

from facetrain.core.boxes import compute_iou
from facetrain.media.keyframes import SearchedFrame, mark_keyframes, propagate_keyframe_boxes

NO_BOXES = np.zeros((0, 4), np.float32)


def render_frame(left, top, gain=1.0):
    """A sideways face of 48 x 40 pixels on a gray background, and its box."""
    luma, face = np.full((240, 640), 90, np.uint8), cv2.imread(str(PORTRAIT), cv2.IMREAD_GRAYSCALE)[110:335, 170:355]
    luma[top : top + 40, left : left + 48] = cv2.resize(np.rot90(face), (48, 40), interpolation=cv2.INTER_AREA)
    return (luma * gain).astype(np.uint8), np.array([[left, top, left + 48, top + 40]], np.float32)


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ([], []),
        ([100], [0]),
        ([100] * 11, [0, 4, 8, 10]),
        ([100] * 6 + [200] * 6, [0, 4, 5, 6, 10, 11]),
        ([3] * 3 + [6] * 3, [0, 2, 3, 5]),
    ],
)
def test_keyframes_lie_at_intervals_and_on_both_sides_of_a_scene_change(levels, expected):
    marked = list(mark_keyframes(range(len(levels)), lambda index: np.full((72, 128), levels[index], np.uint8), 4))
    assert [index for index, _ in marked] == list(range(len(levels)))
    assert [index for index, is_keyframe in marked if is_keyframe] == expected


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("detected_index", [0, 11])
@pytest.mark.parametrize("gain", [1, 0.03])
def test_a_box_of_one_keyframe_is_propagated_along_a_random_path(seed, detected_index, gain):
    rng = np.random.default_rng(seed)
    positions = np.column_stack([rng.integers(0, 45, 12).cumsum(), 80 + rng.integers(-25, 25, 12)])
    lumas, expected = zip(*(render_frame(left, top, gain) for left, top in positions), strict=True)
    frames = (
        SearchedFrame(index, luma, expected[index] if index == detected_index else NO_BOXES, index in (0, 11))
        for index, luma in enumerate(lumas)
    )
    indices, actual = zip(*propagate_keyframe_boxes(frames), strict=True)
    assert indices == tuple(range(12))
    assert min(compute_iou(actual[index], expected[index])[0, 0] for index in range(1, 11)) > 0.8


def test_propagation_adds_no_box_where_the_frame_has_its_own_and_survives_overwritten_frames():
    frames = [SearchedFrame(index, *render_frame(10 * index, 50), index % 3 == 0) for index in range(7)]
    for index, boxes in propagate_keyframe_boxes(frames):
        np.testing.assert_array_equal(boxes, frames[index].boxes)
        frames[index].luma[:] = 0
