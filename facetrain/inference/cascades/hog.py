"""Histograms of oriented gradients, and a linear template over them.

scikit-image's `hog` normalizes block by block in Python, and at cells of three pixels an image's pyramid has very
many blocks. This one works on whole maps.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from facetrain.core.errors import FacetrainError
from facetrain.inference.cascades.sliding_window import MIN_LOGIT

ORIENTATION_COUNT = 18
FEATURES_PER_CELL = ORIENTATION_COUNT + ORIENTATION_COUNT // 2  # with the gradient's sign, and without
SMOOTHING_KERNEL = np.array([1, 4, 1], np.float32) / 6  # a vote also counts in the cells beside its own
NOISE_LEVEL = 4.0  # in gray levels; limits the gain of the normalization
MAX_FEATURE_VALUE = 0.4  # so that one strong edge does not dominate


def compute_hog_map(gray: np.ndarray, cell: int) -> np.ndarray:
    """`[rows, columns, FEATURES_PER_CELL]`: each cell's histogram, normalized by the energy of 3 x 3 cells."""
    rows, columns = gray.shape[0] // cell, gray.shape[1] // cell
    gray = gray[: rows * cell, : columns * cell]
    dx, dy = (cv2.Sobel(gray, cv2.CV_32F, order, 1 - order, ksize=1) for order in (1, 0))
    magnitude, angle = cv2.cartToPolar(dx, dy)
    bins = (angle * np.float32(ORIENTATION_COUNT / (2 * np.pi)) + np.float32(0.5)).astype(np.intp)
    bins[bins == ORIENTATION_COUNT] = 0
    bins += np.arange(columns).repeat(cell) * ORIENTATION_COUNT
    bins += np.arange(rows).repeat(cell)[:, None] * (columns * ORIENTATION_COUNT)
    votes = np.zeros((rows, columns, ORIENTATION_COUNT), np.float32)
    np.add.at(votes.reshape(-1), bins.ravel(), magnitude.ravel())
    signed = cv2.sepFilter2D(votes, -1, SMOOTHING_KERNEL, SMOOTHING_KERNEL)
    unsigned = signed[..., : ORIENTATION_COUNT // 2] + signed[..., ORIENTATION_COUNT // 2 :]
    energy = cv2.blur(np.einsum("ijk,ijk->ij", unsigned, unsigned), (3, 3))
    features = np.concatenate([signed, unsigned], axis=2)
    features *= 1 / np.sqrt(energy + np.float32(NOISE_LEVEL * cell) ** 2)[..., None]
    return np.minimum(features, MAX_FEATURE_VALUE, out=features)


def compute_hog_features(patches: np.ndarray, cell: int) -> np.ndarray:
    """Return a row of features for each grayscale patch of `[N, S, S]`, with reflection padding."""
    margin, cell_count = 2, patches.shape[1] // cell
    padded = np.pad(patches, [(0, 0), *[(margin * cell, margin * cell)] * 2], "reflect")
    maps = compute_hog_map(np.concatenate(padded), cell).reshape(
        len(patches), cell_count + 2 * margin, cell_count + 2 * margin, FEATURES_PER_CELL
    )
    return maps[:, margin:-margin, margin:-margin].reshape(len(patches), -1)


@dataclass(frozen=True)
class HogTemplate:
    """A window's logit is its features times `weights [cells, cells, FEATURES_PER_CELL]`, plus `bias`."""

    weights: np.ndarray
    bias: float
    cell: int

    def __post_init__(self) -> None:
        if (
            self.weights.shape != (len(self.weights), len(self.weights), FEATURES_PER_CELL)
            or not 8 <= self.window_size <= 128
        ):
            raise FacetrainError("a HOG template must be a square of 8 to 128 pixels")

    @property
    def window_size(self) -> int:
        return self.cell * len(self.weights)

    def scan(self, gray: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        features, cell_count = compute_hog_map(gray, self.cell), len(self.weights)
        rows, columns = features.shape[:2]
        # With the map as one long row, each cell of the template is a shift along it.
        flat, count = (
            features.reshape(-1, FEATURES_PER_CELL).T,
            (rows - cell_count) * columns + columns - cell_count + 1,
        )
        logits = np.full(count, self.bias, np.float32)
        for y, row in enumerate(self.weights):
            for x, response in enumerate(row @ flat[:, y * columns : y * columns + count + cell_count - 1]):
                logits += response[x : x + count]
        indices = np.flatnonzero(logits >= MIN_LOGIT)
        indices = indices[indices % columns <= columns - cell_count]
        return np.column_stack([indices % columns, indices // columns]) * self.cell, logits[indices]
