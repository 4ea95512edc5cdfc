"""Track identities and box filtering, on synthetic detections along known paths."""

import numpy as np
import pytest

from facetrain import Detections
from facetrain.tracking import tracker as tracker_module
from facetrain.tracking.tracker import Tracker

SIZE = 50


def create_detections(centers, scores=0.9):
    centers = np.array(centers, np.float32).reshape(-1, 2)
    return Detections(np.hstack([centers - SIZE / 2, centers + SIZE / 2]), np.full(len(centers), scores, np.float32))


@pytest.mark.parametrize("seed", range(10))
def test_ids_survive_a_crossing_during_a_five_frame_gap(seed):
    rng, tracker = np.random.default_rng(seed), Tracker(0.5)
    speed, crossing_index = rng.uniform(4, 15), rng.integers(13, 18)
    for index in range(30):
        offset = speed * (index - crossing_index)
        centers = np.array([[offset, 0], [-offset, 10]]) + rng.normal(0, 1, (2, 2))
        order = np.arange(0) if 13 <= index < 18 else rng.permutation(2) if index else np.arange(2)
        assert tracker.update(create_detections(centers[order]), index / 30).track_ids.tolist() == (order + 1).tolist()


def test_a_fast_face_keeps_its_id_when_frames_are_dropped():
    tracker = Tracker(0.5)
    for index in (0, 1, 2, 6, 7, 15, 16, 19):
        assert tracker.update(create_detections([60 * index, 0]), index / 30).track_ids.tolist() == [1]


def test_a_low_score_continues_a_confirmed_track_and_starts_none():
    tracker, scores = Tracker(0.5), [0.3, 0.9, 0.3, 0.9, 0.3, 0.1, 0.9]
    actual = [
        tracker.update(create_detections([0, 0], score), i / 30).track_ids.tolist() for i, score in enumerate(scores)
    ]
    assert actual == [[], [1], [], [1], [1], [], [1]]


@pytest.mark.parametrize(("gap_seconds", "distance", "expected_id"), [(0.9, 0, 1), (1.2, 0, 2), (0.1, 4 * SIZE, 2)])
def test_a_long_gap_or_a_jump_starts_a_new_track(gap_seconds, distance, expected_id):
    tracker = Tracker(0.5)
    for index in range(-5, 1):
        tracker.update(create_detections([0, 0]), 1 + index / 30)
    tracker.update(Detections.empty(), 1 + gap_seconds / 2)
    assert tracker.update(create_detections([distance, 0]), 1 + gap_seconds).track_ids.tolist() == [expected_id]
    assert (1 in tracker.active_ids) == (gap_seconds < 1)


def test_boxes_match_a_matrix_kalman_filter_and_have_less_jitter_than_the_detections():
    rng, tracker = np.random.default_rng(0), Tracker(0.5)
    times = rng.uniform(0.02, 0.05, 80).cumsum()
    expected = 100 * times
    measured = expected + rng.normal(0, 2, 80)
    actual = np.array(
        [
            tracker.update(create_detections([x, 0]), t).boxes[0, 0] + SIZE / 2
            for x, t in zip(measured, times, strict=True)
        ]
    )
    assert np.std(actual - expected) < 0.8 * np.std(measured - expected)

    measurement_variance = tracker_module.MEASUREMENT_STD[0] ** 2
    state, covariance = (
        np.array([measured[0], 0]),
        np.diag([measurement_variance, tracker_module.INITIAL_VELOCITY_STD[0] ** 2]),
    )
    for index, step in enumerate(np.diff(times), 1):
        transition = np.array([[1, step], [0, 1]])
        noise = tracker_module.VELOCITY_CHANGE_STD[0] ** 2 * np.array([[step**3 / 3, step**2 / 2], [step**2 / 2, step]])
        state, covariance = transition @ state, transition @ covariance @ transition.T + noise
        gain = covariance[:, 0] / (covariance[0, 0] + measurement_variance)
        state, covariance = state + gain * (measured[index] - state[0]), covariance - np.outer(gain, covariance[0])
        assert actual[index] == pytest.approx(state[0], abs=1e-3)
