"""Rotation matrices, and the similarity transform between two sets of landmarks."""

import math

import numpy as np

# The five landmark positions that ArcFace (Deng et al., 2019) and most later recognizers expect in a 112-pixel crop.
TEMPLATE_SIZE = 112
LANDMARK_TEMPLATE = np.array(
    [[38.2946, 51.6963], [73.5318, 51.5014], [56.0252, 71.7366], [41.5493, 92.3655], [70.7299, 92.2041]]
)


def build_rotation_matrix(degrees: float) -> np.ndarray:
    """The `[2, 2]` matrix that rotates an image clockwise by `degrees`."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return np.array([[cos, -sin], [sin, cos]])


def fit_similarity_transform(points: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The least-squares similarity `[2, 3]` from `points` to `target`: a linear regression in complex numbers."""
    complex_points, complex_target = points.astype(float) @ (1, 1j), target @ (1, 1j)
    centered = complex_points - complex_points.mean()
    slope = np.vdot(centered, complex_target) / max(np.vdot(centered, centered).real, 1e-6) or 1
    offset = complex_target.mean() - slope * complex_points.mean()
    return np.array([[slope.real, -slope.imag, offset.real], [slope.imag, slope.real, offset.imag]])
