"""Crop samplers: each draws the window of an image that becomes one square crop."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.random import Generator

from facetrain.core.boxes import compute_box_areas, compute_box_centers, compute_box_sizes, compute_intersections

MAX_CLOSE_UP_ZOOM = 2.5
MAX_EDGE_INSET = 0.25  # of a truncated face's size, between its center and the window's edge

ImageSize = tuple[float, float]  # width, height


class Window(NamedTuple):
    """A rectangle in image pixels. It may extend beyond the image."""

    left: float
    top: float
    width: float
    height: float

    def compute_matrix(self, crop_size: int, flip: bool, degrees: float = 0) -> np.ndarray:
        """Return the affine `[2, 3]` from this window to a square of `crop_size` pixels, rotated about its center."""
        scale_x, scale_y = (-crop_size if flip else crop_size) / self.width, crop_size / self.height
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        x, y = self.left + self.width / 2, self.top + self.height / 2
        rows = (cos * scale_x, sin * scale_y), (-sin * scale_x, cos * scale_y)
        return np.array([[a, b, crop_size / 2 - a * x - b * y] for a, b in rows])


class CropSampler(Protocol):
    def __call__(self, boxes: np.ndarray, image_size: ImageSize, crop_size: int, rng: Generator, /) -> Window:
        """Draw a window for a crop of `crop_size` pixels. `boxes` is `[N, 4]` in xyxy pixels, and N may be 0."""


@dataclass(frozen=True)
class FaceWindow:
    """Data-anchor sampling for small crops: scales one face to a log-uniform size and crops around it.

    Attributes:
        min_face_size: Lower bound of that size, in pixels.
        max_face_ratio: Its upper bound, as a fraction of the crop size.
        max_zoom: Upper bound of the scale factor.
        background_probability: Probability of a window at a uniform position, at the same scale.
        min_face_ratio: A second lower bound, as a fraction of the crop size, so it differs between a mosaic's tiles.
        native_scale_probability: Probability of a window at a uniform position and about the image's own scale.
        max_aspect_ratio: Upper bound of the change in aspect ratio.
        close_up_probability: Probability of a window on part of the largest face. If `augment.max_face` is below
            `min_close_up_size`, such crops are negatives that contain facial parts.
        min_close_up_size: The minimum size of the face in a close-up, in pixels.
        truncation_probability: Probability that an edge of the window cuts off a quarter to a half of the face.
    """

    min_face_size: float = 8
    max_face_ratio: float = 0.6
    max_zoom: float = 2.0
    background_probability: float = 0.1
    min_face_ratio: float = 0.0
    native_scale_probability: float = 0.0
    max_aspect_ratio: float = 1.0
    close_up_probability: float = 0.0
    min_close_up_size: float = 200
    truncation_probability: float = 0.0

    def __call__(self, boxes: np.ndarray, image_size: ImageSize, crop_size: int, rng: Generator) -> Window:
        if not len(boxes) or (self.native_scale_probability and rng.random() < self.native_scale_probability):
            return _sample_square(image_size, crop_size * math.exp(rng.uniform(-0.5, 1)), rng)
        is_close_up = self.close_up_probability and rng.random() < self.close_up_probability
        if is_close_up and (window := self._sample_close_up(boxes, crop_size, rng)):
            return window
        x1, y1, x2, y2 = boxes[rng.integers(len(boxes))].tolist()
        face_size = math.sqrt((x2 - x1) * (y2 - y1))
        high = min(self.max_face_ratio * crop_size, self.max_zoom * face_size)
        padding_limit = face_size * crop_size / max(image_size) / 1.5  # below it, the crop is mostly padding
        low = min(high, max(self.min_face_size, self.min_face_ratio * crop_size, padding_limit))
        extent = crop_size * face_size / math.exp(rng.uniform(math.log(low), math.log(high)))
        if rng.random() < self.background_probability:
            return _sample_square(image_size, extent, rng)
        aspect = self.max_aspect_ratio ** (rng.random() - 0.5) if self.max_aspect_ratio != 1 else 1
        width, height = extent * aspect, extent / aspect
        left = _sample_enclosing_offset(x1, x2, width, image_size[0], rng)
        top = _sample_enclosing_offset(y1, y2, height, image_size[1], rng)
        if self.truncation_probability and rng.random() < self.truncation_probability:
            if rng.random() < 0.5:
                left = _sample_truncating_offset(x1, x2, width, rng)
            else:
                top = _sample_truncating_offset(y1, y2, height, rng)
        return Window(left, top, width, height)

    def _sample_close_up(self, boxes: np.ndarray, crop_size: int, rng: Generator) -> Window | None:
        box = boxes[compute_box_areas(boxes).argmax(), None]
        face_size = math.sqrt(compute_box_areas(box)[0])
        if MAX_CLOSE_UP_ZOOM * face_size < self.min_close_up_size:
            return None
        max_factor = min(3, MAX_CLOSE_UP_ZOOM * face_size / self.min_close_up_size)
        extent = crop_size * face_size / (self.min_close_up_size * max_factor ** rng.random())
        left, top = compute_box_centers(box)[0] + rng.uniform(-0.3, 0.3, 2) * face_size - extent / 2
        return Window(left, top, extent, extent)


@dataclass(frozen=True)
class DataAnchor:
    """PyramidBox's data-anchor sampling, as in PaddleDetection: scales a face to about a smaller anchor's size.

    The last of `scales` is only the upper bound of the previous one. A window must contain `min_visible_fraction` of
    some face.
    """

    scales: Sequence[float] = (16, 32, 64, 128)
    attempts: int = 10
    min_visible_fraction: float = 0.2

    def __call__(self, boxes: np.ndarray, image_size: ImageSize, crop_size: int, rng: Generator) -> Window:
        for _ in range(self.attempts if len(boxes) else 0):
            x1, y1, x2, y2 = boxes[rng.integers(len(boxes))].tolist()
            face_size = math.sqrt((x2 - x1) * (y2 - y1))
            max_index = min(int(np.searchsorted(self.scales, face_size)), len(self.scales) - 2)
            index = int(rng.integers(max_index + 1))
            low, high = self.scales[index] / 2, 2 * self.scales[index]
            target_size = low + rng.random() * ((min(high, 2 * face_size) if index == max_index else high) - low)
            extent = (x2 - x1) * crop_size / target_size
            if extent < max(image_size):
                left, top = np.array([x1, y1]) + rng.random(2) * np.array([x2 - x1 - extent, y2 - y1 - extent])
            else:
                left, top, _, _ = _sample_square(image_size, extent, rng)
            intersections = compute_intersections(np.array([[left, top, left + extent, top + extent]]), boxes)[0]
            if (intersections >= self.min_visible_fraction * compute_box_areas(boxes)).any():
                return Window(left, top, extent, extent)
        return Window(0, 0, *image_size)


@dataclass(frozen=True)
class SquareCrop:
    """A random square that contains a whole face: the largest possible, or one of `proposals` smaller ones."""

    min_size_ratio: float = 0.3  # relative to the image's shorter dimension
    proposals: int = 4
    attempts: int = 50

    def __call__(self, boxes: np.ndarray, image_size: ImageSize, crop_size: int, rng: Generator) -> Window:
        centers, half_sizes = compute_box_centers(boxes), compute_box_sizes(boxes) / 2
        for proposal_index in rng.permutation(self.proposals + 1):
            extents = min(image_size) * rng.uniform(self.min_size_ratio if proposal_index else 1, 1, self.attempts)
            if window := _find_enclosing_square(centers, half_sizes, image_size, extents, rng):
                return window
        return Window(0, 0, *image_size)


@dataclass(frozen=True)
class ScaledSquare:
    """A square of one of `factors` times the shorter dimension that contains a face's center (YuNet, SCRFD)."""

    factors: Sequence[float]
    attempts: int = 250

    def __call__(self, boxes: np.ndarray, image_size: ImageSize, crop_size: int, rng: Generator) -> Window:
        extent = min(image_size) * rng.choice(self.factors)
        extents = np.full(self.attempts, extent)
        window = _find_enclosing_square(compute_box_centers(boxes), np.zeros(2), image_size, extents, rng)
        return window or _sample_square(image_size, extent, rng)


@dataclass(frozen=True)
class OneOf:
    """Delegates to one of `crops`, chosen uniformly."""

    crops: Sequence[CropSampler]

    def __call__(self, boxes: np.ndarray, image_size: ImageSize, crop_size: int, rng: Generator) -> Window:
        return self.crops[int(rng.integers(len(self.crops)))](boxes, image_size, crop_size, rng)


@dataclass(frozen=True)
class Expand:
    """With `probability`, applies `crop` to the image at a random offset on a canvas up to `max_ratio` times larger."""

    crop: CropSampler
    max_ratio: float = 4.0
    probability: float = 0.5

    def __call__(self, boxes: np.ndarray, image_size: ImageSize, crop_size: int, rng: Generator) -> Window:
        ratio = rng.uniform(1, self.max_ratio) if rng.random() < self.probability else 1
        x, y = rng.random(2) * (ratio - 1) * np.array(image_size)
        canvas_size = ratio * image_size[0], ratio * image_size[1]
        window = self.crop(boxes + np.array([x, y, x, y]), canvas_size, crop_size, rng)
        return window._replace(left=window.left - x, top=window.top - y)


def _sample_square(image_size: ImageSize, extent: float, rng: Generator) -> Window:
    """Draw a square inside the image. On an axis where `extent` is the larger, the square contains the image."""
    left, top = rng.random(2) * (np.array(image_size) - extent)
    return Window(left, top, extent, extent)


def _sample_enclosing_offset(start: float, end: float, extent: float, length: float, rng: Generator) -> float:
    """Draw the offset of an interval of `extent` that contains [start, end] and overlaps [0, length] maximally."""
    first, last = sorted((end - extent, start))
    low, high = sorted((0, length - extent))
    return min(max(rng.uniform(first, last), low), high)


def _sample_truncating_offset(start: float, end: float, extent: float, rng: Generator) -> float:
    """Draw the offset of an interval of `extent` that begins or ends in [start, end] and contains its center."""
    center, inset = (start + end) / 2, rng.uniform(0, MAX_EDGE_INSET) * (end - start)
    return center - inset if rng.random() < 0.5 else center + inset - extent


def _find_enclosing_square(
    centers: np.ndarray, half_sizes: np.ndarray, image_size: ImageSize, extents: np.ndarray, rng: Generator
) -> Window | None:
    """Draw a square for each of `extents`, and return the first that contains one of the given boxes."""
    for extent in extents if len(centers) else ():
        window = _sample_square(image_size, extent, rng)
        window_center = np.array([window.left, window.top]) + extent / 2
        if (np.abs(centers - window_center) + half_sizes <= extent / 2).all(axis=1).any():
            return window
    return None
