"""FDDB's IoU: regions are sets of pixels on the image's grid, rounded as the official tool rounds them."""

from typing import NamedTuple

import cv2
import numpy as np

from facetrain.core.boxes import clip_boxes, compute_box_areas, convert_from_xywh, convert_to_inclusive

MAX_RADIUS = 30_000  # OpenCV draws in 16.16 fixed point


class Mask(NamedTuple):
    """A region's pixels within their bounding box."""

    left: int
    top: int
    pixels: np.ndarray  # uint8, 1 inside
    area: int


def rasterize_ellipse(ellipse: np.ndarray, image_size: tuple[int, int]) -> Mask:
    """`ellipse` is a b angle cx cy. The protocol uses OpenCV's fill, which is slightly larger than the ellipse."""
    major_radius, minor_radius, angle, x, y = ellipse[:5].tolist()
    canvas = np.zeros(image_size[::-1], np.uint8)
    radii = int(min(abs(major_radius), MAX_RADIUS)), int(min(abs(minor_radius), MAX_RADIUS))
    center = round(float(np.float32(x))), round(float(np.float32(y)))
    cv2.ellipse(canvas, center, radii, round(np.degrees(angle)), 0, 360, (1,), cv2.FILLED, cv2.LINE_8)
    left, top, width, height = cv2.boundingRect(canvas)
    pixels = canvas[top : top + height, left : left + width].copy()
    return Mask(left, top, pixels, int(np.count_nonzero(pixels)))


def compute_pixel_iou(ellipses: np.ndarray, rows: np.ndarray, image_size: tuple[int, int]) -> np.ndarray:
    """Return `[len(ellipses), len(rows)]`. `rows` holds scored rectangles (5 columns) or ellipses (6)."""
    masks = [rasterize_ellipse(ellipse, image_size) for ellipse in ellipses]
    if rows.shape[1] == 5:
        boxes = np.rint(convert_from_xywh(rows).astype(np.float32)).astype(int)
        boxes = clip_boxes(convert_to_inclusive(boxes), *image_size)
        boxes[:, 2:] = np.maximum(boxes[:, 2:], boxes[:, :2])
        counts, areas = [_count_pixels_in_boxes(mask, boxes) for mask in masks], compute_box_areas(boxes)
    else:
        regions = [rasterize_ellipse(row, image_size) for row in rows]
        counts = [np.array([_count_common_pixels(mask, region) for region in regions]) for mask in masks]
        areas = np.array([region.area for region in regions])
    intersections = np.reshape(counts, (len(ellipses), len(rows)))
    return intersections / np.maximum(np.array([mask.area for mask in masks])[:, None] + areas - intersections, 1)


def _count_pixels_in_boxes(mask: Mask, boxes: np.ndarray) -> np.ndarray:
    if not mask.area:
        return np.zeros(len(boxes))
    sums = cv2.integral(mask.pixels)
    x1, y1, x2, y2 = clip_boxes(boxes - (mask.left, mask.top) * 2, *mask.pixels.shape[::-1]).T
    return sums[y2, x2] - sums[y1, x2] - sums[y2, x1] + sums[y1, x1]


def _count_common_pixels(a: Mask, b: Mask) -> int:
    left, top = max(a.left, b.left), max(a.top, b.top)
    first, second = (mask.pixels[top - mask.top :, left - mask.left :] for mask in (a, b))
    height, width = map(min, first.shape, second.shape)
    return int(np.count_nonzero(first[:height, :width] & second[:height, :width]))
