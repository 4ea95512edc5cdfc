"""Multi-face tracking: ByteTrack's association stages (Zhang et al., 2022) over a constant-velocity Kalman filter.

Two things differ from the paper. The filter advances by seconds, so dropped frames and variable frame rates need no
special case. Pairs are ranked by likelihood and not by IoU, because a small face often moves by more than its size.
"""

from dataclasses import replace

import numpy as np

from facetrain.core.boxes import compute_box_centers, compute_box_sizes
from facetrain.core.detections import Detections

LOW_SCORE_RATIO = 0.4  # of `threshold`; a detection between the two can only continue a track
MAX_GAP_SECONDS = 1.0  # without a detection, after which a track ends
MAX_UNCONFIRMED_GAP_SECONDS = 0.25  # the same for a track that has only one detection
# Standard deviations of the center's x and y and of the width and height, in units of the box's size.
MEASUREMENT_STD = np.array([0.05, 0.05, 0.08, 0.08])
INITIAL_VELOCITY_STD = np.array([8.0, 8.0, 1.0, 1.0])  # per second
VELOCITY_CHANGE_STD = np.array([3.0, 3.0, 0.25, 0.25])  # per second, accumulated over one second
MAX_SQUARED_DISTANCE = 36  # Mahalanobis; above the chi-squared bound, as detection errors are heavy-tailed
MAX_JUMP = 0.6  # in box sizes; a track detected in the previous frame may deviate so far, as under camera shake
MAX_DISPLACEMENT = 2.0  # from the predicted center, in box sizes, however uncertain the prediction is

TRACK_DTYPE = np.dtype(
    [
        ("id", np.int64),
        ("detection_count", np.int64),
        ("detection_time", float),
        ("is_lost", bool),  # it had no detection in the previous frame
        # Each of the four coordinates has an independent filter. Variances are in units of the box's size, squared.
        ("position", float, 4),
        ("velocity", float, 4),
        ("position_variance", float, 4),
        ("covariance", float, 4),
        ("velocity_variance", float, 4),
    ]
)


class Tracker:
    """Assigns `track_ids`, counted from 1, to the detections of one video.

    Args:
        threshold: The minimum score of a detection that starts a track.

    Attributes:
        min_score: The threshold to detect at. Detections below it are ignored.
    """

    def __init__(self, threshold: float) -> None:
        self.threshold, self.min_score = threshold, LOW_SCORE_RATIO * threshold
        self._tracks, self._next_id, self._timestamp = np.zeros(0, TRACK_DTYPE), 1, 0.0

    @property
    def active_ids(self) -> set[int]:
        """The tracks that a later detection can still continue."""
        return set(self._tracks["id"].tolist())

    def update(self, detections: Detections, timestamp: float) -> Detections:
        """Return the detections that start or continue a track, with `track_ids` and filtered boxes.

        `timestamp` is in seconds and must not decrease.
        """
        self._predict(timestamp)
        detections = detections[detections.scores >= self.min_score]
        measurements = np.hstack([compute_box_centers(detections.boxes), compute_box_sizes(detections.boxes)])
        is_confident = detections.scores >= self.threshold
        track_indices = self._associate(measurements, is_confident)

        is_matched = track_indices >= 0
        self._correct(track_indices[is_matched], measurements[is_matched])
        is_new = is_confident & ~is_matched
        track_indices[is_new] = self._start_tracks(measurements[is_new])
        is_tracked = track_indices >= 0
        tracks = self._tracks[track_indices[is_tracked]]
        centers, sizes = np.hsplit(tracks["position"].astype(np.float32), 2)
        boxes = np.hstack([centers - sizes / 2, centers + sizes / 2])
        return replace(detections[is_tracked], boxes=boxes, track_ids=tracks["id"].copy())

    def _predict(self, timestamp: float) -> None:
        elapsed, tracks = timestamp - self._timestamp, self._tracks
        max_gaps = np.where(tracks["detection_count"] > 1, MAX_GAP_SECONDS, MAX_UNCONFIRMED_GAP_SECONDS)
        tracks["is_lost"] = tracks["detection_time"] < self._timestamp
        tracks = tracks[~tracks["is_lost"] | (timestamp - tracks["detection_time"] <= max_gaps)]
        tracks["velocity"][tracks["is_lost"], 2:] = 0  # an occlusion shrinks a box just before it is lost
        noise = VELOCITY_CHANGE_STD**2 * elapsed
        tracks["position"] += elapsed * tracks["velocity"]
        tracks["position_variance"] += elapsed * (2 * tracks["covariance"] + elapsed * tracks["velocity_variance"])
        tracks["position_variance"] += noise * elapsed**2 / 3
        tracks["covariance"] += elapsed * (tracks["velocity_variance"] + noise / 2)
        tracks["velocity_variance"] += noise
        self._tracks, self._timestamp = tracks, timestamp

    def _associate(self, measurements: np.ndarray, is_confident: np.ndarray) -> np.ndarray:
        """The index of each measurement's track, or -1. Within a stage, the most likely pairs are matched first."""
        tracks, track_indices = self._tracks, np.full(len(measurements), -1)
        sizes = np.maximum(measurements[:, 2:].mean(axis=1, keepdims=True), 1)
        displacements = np.maximum(
            *(np.abs(measurements[:, axis, None] - tracks["position"][:, axis]) for axis in (0, 1))
        )
        rows, columns = np.nonzero(displacements < MAX_DISPLACEMENT * sizes)
        variances = tracks["position_variance"][columns] + MEASUREMENT_STD**2
        residuals = (measurements[rows] - tracks["position"][columns]) / sizes[rows]
        squared_distances = (residuals**2 / variances).sum(axis=1)
        costs = squared_distances + np.log(variances).sum(axis=1)
        is_jump = ~tracks["is_lost"][columns] & (np.abs(residuals).max(axis=1) < MAX_JUMP)
        is_allowed = (squared_distances < MAX_SQUARED_DISTANCE) | is_jump
        is_allowed &= is_confident[rows] | (tracks["detection_count"][columns] > 1)
        order = np.lexsort([costs, ~is_confident[rows]])
        order = order[is_allowed[order]]
        is_track_matched = np.zeros(len(tracks), bool)
        for row, column in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
            if track_indices[row] < 0 and not is_track_matched[column]:
                track_indices[row], is_track_matched[column] = column, True
        return track_indices

    def _correct(self, track_indices: np.ndarray, measurements: np.ndarray) -> None:
        tracks = self._tracks[track_indices]
        variances, residuals = tracks["position_variance"] + MEASUREMENT_STD**2, measurements - tracks["position"]
        position_gains, velocity_gains = tracks["position_variance"] / variances, tracks["covariance"] / variances
        tracks["position"] += position_gains * residuals
        tracks["velocity"] += velocity_gains * residuals
        tracks["velocity_variance"] -= velocity_gains * tracks["covariance"]
        tracks["covariance"] *= 1 - position_gains
        tracks["position_variance"] *= 1 - position_gains
        tracks["detection_count"] += 1
        tracks["detection_time"] = self._timestamp
        self._tracks[track_indices] = tracks

    def _start_tracks(self, measurements: np.ndarray) -> np.ndarray:
        """Append a track for each measurement, and return their indices."""
        tracks, offsets = np.zeros(len(measurements), TRACK_DTYPE), np.arange(len(measurements))
        tracks["id"], tracks["position"] = self._next_id + offsets, measurements
        tracks["detection_count"], tracks["detection_time"] = 1, self._timestamp
        tracks["position_variance"], tracks["velocity_variance"] = MEASUREMENT_STD**2, INITIAL_VELOCITY_STD**2
        indices = len(self._tracks) + offsets
        self._tracks, self._next_id = np.concatenate([self._tracks, tracks]), self._next_id + len(tracks)
        return indices
