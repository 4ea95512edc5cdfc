"""The boxes that blurring covers in the frames without a detection."""

import numpy as np
import pytest

from facetrain.core.boxes import compute_intersections
from facetrain.tracking.gap_filling import fill_detection_gaps


def fill_gaps(boxes_by_frame):
    frames = ((index, index / 30, np.array(boxes, float).reshape(-1, 4)) for index, boxes in enumerate(boxes_by_frame))
    indices, boxes = zip(*fill_detection_gaps(frames, radius=3), strict=True)
    assert indices == tuple(range(len(boxes_by_frame)))
    return boxes


@pytest.mark.parametrize("speed", [0, 10, 35])
def test_a_face_is_fully_covered_during_a_gap(speed):
    expected = np.array([[[speed * index, 0, speed * index + 40, 40]] for index in range(14)], float)
    actual = fill_gaps([[] if index in (0, 5, 6, 13) else boxes for index, boxes in enumerate(expected)])
    for index in range(1, 13) if speed else range(14):
        assert compute_intersections(expected[index], actual[index]).max() == 40 * 40


@pytest.mark.parametrize("positions", [[0, 0, 0, 0, 33, 66, 100, 100], range(0, 400, 50)], ids=["jump", "fast"])
def test_the_path_across_a_gap_is_covered_after_a_jump_and_at_high_speed(positions):
    expected = np.array([[[left, 0, left + 40, 40]] for left in positions], float)
    actual = fill_gaps([[] if index in (4, 5) else boxes for index, boxes in enumerate(expected)])
    assert compute_intersections(expected[5], actual[5]).max() == 40 * 40


def test_a_box_is_held_for_the_radius_on_both_sides():
    actual = fill_gaps([[0, 0, 40, 40] if index == 5 else [] for index in range(11)])
    assert list(map(len, actual)) == [0, 0, 1, 1, 1, 1, 1, 1, 1, 0, 0]


def test_a_face_stays_covered_if_its_track_moves_to_a_neighbor():
    actual = fill_gaps([[0, 0, 40, 40], *[[30, 0, 70, 40]] * 5])
    assert [[0, 0, 40, 40] in boxes.tolist() for boxes in actual] == [True] * 4 + [False] * 2
