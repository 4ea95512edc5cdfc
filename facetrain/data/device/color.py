"""The color transforms of `augment.colour` as affine maps, which a device applies to a whole batch at once.

A map is a 7x7 matrix on `(r, g, b, mean_r, mean_g, mean_b, 1)`, where the means are over the image. Unlike in
albumentations, values are clipped only once, and a hue shift is a rotation about the gray axis.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from facetrain.data.cpu.color import ColorAugmentation

IDENTITY = np.eye(3)
TO_GRAY = np.tile([0.299, 0.587, 0.114], (3, 1))  # ITU-R BT.601 luma in each channel
TO_AVERAGE = np.full((3, 3), 1 / 3)
GRAY_AXIS_CROSS_PRODUCT = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)


def list_unsupported_transforms(color: ColorAugmentation) -> list[str]:
    """Return the names of the transforms that have no affine form."""
    return [
        name
        for name, transform in color.transforms.items()
        if name not in _SAMPLERS
        or getattr(transform, "ensure_safe_range", False)
        or getattr(transform, "method", "weighted_average") != "weighted_average"
    ]


def sample_color_matrix(color: ColorAugmentation, rng: np.random.Generator) -> np.ndarray:
    """Draw one image's composed transform, and return its rows for r, g and b, `[3, 7]`."""
    matrix = np.eye(7)
    for name, transform in color.transforms.items():
        if rng.random() < transform.p:
            matrix = _SAMPLERS[name](transform, rng) @ matrix
    return matrix[:3]


def _build_matrix(linear: np.ndarray, mean_linear: np.ndarray | float = 0.0, bias: float = 0.0) -> np.ndarray:
    """Return the map `pixel -> linear @ pixel + mean_linear @ mean + bias`."""
    matrix = np.eye(7)
    matrix[:3, :3], matrix[:3, 3:6], matrix[3:6, 3:6], matrix[:6, 6] = linear, mean_linear, linear + mean_linear, bias
    return matrix


def _sample_brightness_contrast(transform: Any, rng: np.random.Generator) -> np.ndarray:
    linear, shift = (1 + rng.uniform(*transform.contrast_limit)) * IDENTITY, rng.uniform(*transform.brightness_limit)
    if transform.brightness_by_max:
        return _build_matrix(linear, bias=255 * shift)
    return _build_matrix(linear, shift * TO_AVERAGE)


def _sample_color_jitter(transform: Any, rng: np.random.Generator) -> np.ndarray:
    ranges = transform.brightness, transform.contrast, transform.saturation, transform.hue
    brightness, contrast, saturation, hue = (rng.uniform(*bounds) for bounds in ranges)
    cos, sin = math.cos(math.tau * hue), math.sin(math.tau * hue)
    matrices = [
        _build_matrix(brightness * IDENTITY),
        _build_matrix(contrast * IDENTITY, (1 - contrast) * TO_GRAY),
        _build_matrix(saturation * IDENTITY + (1 - saturation) * TO_GRAY),
        _build_matrix(cos * IDENTITY + sin * GRAY_AXIS_CROSS_PRODUCT + (1 - cos) * TO_AVERAGE),
    ]
    first, second, third, fourth = (matrices[index] for index in rng.permutation(4))
    return fourth @ third @ second @ first


_SAMPLERS: dict[str, Callable[[Any, np.random.Generator], np.ndarray]] = {
    "ColorJitter": _sample_color_jitter,
    "RandomBrightnessContrast": _sample_brightness_contrast,
    "ToGray": lambda *_: _build_matrix(TO_GRAY),
}
