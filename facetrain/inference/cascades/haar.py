"""Viola and Jones's detector: Haar features on an integral image, and a cascade that drops most windows early."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from facetrain.core.errors import FacetrainError
from facetrain.inference.cascades.sliding_window import MIN_LOGIT

HAAR_WINDOW_SIZE, WINDOW_STRIDE = 24, 2
MIN_CONTRAST = 6.0  # a window's standard deviation, in gray levels; a window with less is rejected
BANDS = {1: [1], 2: [1, -1], 3: [1, -2, 1]}  # the weights of a feature's rectangles along one axis
CORNERS_PER_CHUNK = 1 << 18  # corners read at a time, which stay in the processor's cache


def compute_corner_weights(features: np.ndarray) -> np.ndarray:
    """Return each feature's weights on a window's integral image, `[F, HAAR_WINDOW_SIZE + 1, HAAR_WINDOW_SIZE + 1]`.

    A feature is a row of left, top, the width and height of one rectangle, and the rectangle counts in x and y.
    """
    weights = np.zeros((len(features), HAAR_WINDOW_SIZE + 1, HAAR_WINDOW_SIZE + 1), np.float32)
    for feature_weights, (left, top, width, height, x_count, y_count) in zip(weights, features.tolist(), strict=True):
        rows, columns = top + height * np.arange(y_count + 1), left + width * np.arange(x_count + 1)
        feature_weights[np.ix_(rows, columns)] = np.outer(
            *(np.diff(BANDS[count], prepend=0, append=0) for count in (y_count, x_count))
        )
    return weights


def compute_integral_images(patches: np.ndarray) -> np.ndarray:
    """Return the flattened integral image of each grayscale window, divided by its contrast."""
    sums = np.pad(patches.cumsum(axis=1, dtype=np.float32).cumsum(axis=2), ((0, 0), (1, 0), (1, 0)))
    contrast = np.maximum(patches.std(axis=(1, 2), dtype=np.float32), MIN_CONTRAST)
    return sums.reshape(len(patches), -1) / contrast[:, None]


@dataclass(frozen=True)
class Stage:
    """S stumps. Each adds its `gain` to a window's sum if its feature is above its `threshold`."""

    features: np.ndarray  # [S, 6]
    thresholds: np.ndarray
    gains: np.ndarray
    min_sum: float  # the minimum sum, over this stage and those before it, of an accepted window

    @cached_property
    def corners(self) -> tuple[np.ndarray, np.ndarray]:
        """The indices in a flattened integral image that the stage reads, and each feature's weights on them."""
        weights = compute_corner_weights(self.features.astype(int)).reshape(len(self.features), -1)
        indices = np.flatnonzero(weights.any(axis=0))
        return indices, weights[:, indices]

    def compute_votes(self, corners: np.ndarray, contrast: np.ndarray | float = 1.0) -> np.ndarray:
        """The stage's sum for N windows, from the values at their corners, `[len(used), N]`."""
        return self.gains @ (self.corners[1] @ corners > self.thresholds[:, None] * contrast).astype(np.float32)


@dataclass(frozen=True)
class HaarCascade:
    """An accepted window's logit is `MIN_LOGIT`, plus `slope` times its sum's margin over the last threshold."""

    stages: Sequence[Stage]
    slope: float = 1.0
    window_size = HAAR_WINDOW_SIZE

    def __post_init__(self) -> None:
        if any(not len(stage.corners[1]) == len(stage.thresholds) == len(stage.gains) for stage in self.stages):
            raise FacetrainError("each stump of a cascade needs a feature, a cut and a gain")

    def scan(self, gray: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        pixels = gray.astype(np.float32)
        sums, row_stride = cv2.integral(pixels, sdepth=cv2.CV_64F), gray.shape[1] + 1
        mean, mean_square = (
            box_filter(pixels, -1, (HAAR_WINDOW_SIZE, HAAR_WINDOW_SIZE), anchor=(0, 0))[
                : 1 - HAAR_WINDOW_SIZE : WINDOW_STRIDE, : 1 - HAAR_WINDOW_SIZE : WINDOW_STRIDE
            ]
            for box_filter in (cv2.boxFilter, cv2.sqrBoxFilter)
        )
        variance = mean_square - mean * mean
        rows, columns = np.nonzero(variance >= MIN_CONTRAST**2)
        origins, contrast = (rows * row_stride + columns) * WINDOW_STRIDE, np.sqrt(variance[rows, columns])
        totals, min_total = np.zeros(len(origins), np.float32), 0.0
        for stage in self.stages:
            y, x = np.divmod(stage.corners[0], HAAR_WINDOW_SIZE + 1)
            offsets, chunk_size, min_total = (y * row_stride + x)[:, None], CORNERS_PER_CHUNK // len(y), stage.min_sum
            for chunk in (slice(start, start + chunk_size) for start in range(0, len(origins), chunk_size)):
                totals[chunk] += stage.compute_votes(sums.take(offsets + origins[chunk]), contrast[chunk])
            keep = np.flatnonzero(totals >= min_total)
            origins, contrast, totals = origins[keep], contrast[keep], totals[keep]
        logits = MIN_LOGIT + self.slope * (totals - min_total)
        return np.column_stack([origins % row_stride, origins // row_stride]), logits

    def compute_sums(self, integrals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For windows given by their `integrals`: the sum over all stages, and whether each passes them all."""
        totals, is_accepted = np.zeros(len(integrals), np.float32), np.ones(len(integrals), bool)
        for stage in self.stages:
            totals += stage.compute_votes(integrals[:, stage.corners[0]].T)
            is_accepted &= totals >= stage.min_sum
        return totals, is_accepted
