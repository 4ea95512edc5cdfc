"""Anonymizing faces: replacing a region around each box."""

from collections.abc import Sequence
from typing import Literal, get_args

import cv2
import numpy as np

from facetrain.core.boxes import clip_boxes, compute_box_sizes, convert_to_inclusive, find_best_matches
from facetrain.core.detections import Detections
from facetrain.core.errors import FacetrainError
from facetrain.core.image_io import ImageLike, convert_to_rgb
from facetrain.core.masks import MASK_THRESHOLD, resample_mask

BlurStyle = Literal["blur", "mosaic", "solid"]
BlurShape = Literal["box", "ellipse", "mask"]
RegionShape = Literal["box", "ellipse"] | np.ndarray  # an array is a mask that spans the region

MARGIN = 0.3  # of a box's width and height, on each side; from 0.21, the inscribed ellipse contains the box
CELL_COUNT = 5  # along a region's longer side, which leaves about three across the face
MIN_MASK_IOU = 0.7  # between a box to cover and the detection whose mask it takes


def blur(
    image: ImageLike,
    faces: Detections,
    margin: float = MARGIN,
    style: BlurStyle = "blur",
    shape: BlurShape = "box",
) -> np.ndarray:
    """Return an RGB copy of `image` in which each box of `faces`, expanded by `margin`, is covered.

    It covers only `faces`. `facetrain.detect_files(..., blur=True)` also runs a high-recall search.
    `shape="mask"` covers `faces.masks`, dilated by `margin`.
    """
    validate_blur_options(style, shape)
    canvas = convert_to_rgb(image).copy()
    shapes = select_region_shapes(faces.boxes, shape, faces, margin)
    cover_regions(canvas, expand_boxes(faces.boxes, margin), style, shapes)
    return canvas


def select_region_shapes(
    boxes: np.ndarray, shape: BlurShape, faces: Detections, margin: float = MARGIN
) -> list[RegionShape]:
    """Return the shape of each of `boxes` after its expansion by `margin`.

    With "mask", a box takes the dilated mask of the matching one of `faces`. Without such a mask, it is covered whole.
    """
    shapes: list[RegionShape] = ["box" if shape == "mask" else shape] * len(boxes)
    if shape != "mask" or not len(faces):
        return shapes
    masks = require_masks(faces) >= MASK_THRESHOLD
    radius = max(0, round(margin * masks.shape[1]))
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1, 2 * radius + 1))
    for index, (face_index, iou) in enumerate(zip(*find_best_matches(boxes, faces.boxes), strict=True)):
        if iou >= MIN_MASK_IOU and masks[face_index].any():
            shapes[index] = cv2.dilate(np.pad(masks[face_index], radius).astype(np.uint8), kernel)
    return shapes


def require_masks(faces: Detections) -> np.ndarray:
    if faces.masks is None:
        raise FacetrainError('the blur shape "mask" needs faces.masks; use a mask_rcnn model, or another shape')
    return faces.masks


def validate_blur_options(style: str, shape: str) -> None:
    for name, value, choices in (("style", style, get_args(BlurStyle)), ("shape", shape, get_args(BlurShape))):
        if value not in choices:
            raise FacetrainError(f"the blur {name} must be one of {', '.join(choices)}, got {value!r}")


def expand_boxes(boxes: np.ndarray, margin: float = MARGIN) -> np.ndarray:
    return boxes + np.concatenate([-compute_box_sizes(boxes), compute_box_sizes(boxes)], axis=1) * margin


def round_to_pixels(regions: np.ndarray, width: int, height: int) -> np.ndarray:
    """The pixels of a `width` x `height` image that each region touches, as integer x1 y1 x2 y2."""
    return clip_boxes(convert_to_inclusive(np.floor(regions)), width, height).astype(int)


def cover_regions(
    canvas: np.ndarray, regions: np.ndarray, style: BlurStyle, shapes: Sequence[RegionShape], fill: int = 0
) -> None:
    """Overwrite `regions [N, 4]` of an image or of one plane. `fill` is the value of the solid style.

    The other styles keep only the means of a few cells, so that unlike a Gaussian blur they cannot be deconvolved.
    """
    interpolation = cv2.INTER_NEAREST_EXACT if style == "mosaic" else cv2.INTER_LINEAR
    pixel_regions = round_to_pixels(regions, canvas.shape[1], canvas.shape[0])
    for region, (left, top, right, bottom), shape in zip(regions, pixel_regions.tolist(), shapes, strict=True):
        x1, y1, x2, y2 = region.tolist()
        if not (patch := canvas[top:bottom, left:right]).size:
            continue
        if style == "solid":
            replacement = np.full_like(patch, fill)
        else:
            cell_size = max(2, max(x2 - x1, y2 - y1) / CELL_COUNT)
            grid_size = max(1, round((right - left) / cell_size)), max(1, round((bottom - top) / cell_size))
            step = max(1, int(cell_size / 8))  # 64 samples are enough for a cell's mean
            means = cv2.resize(patch[::step, ::step], grid_size, interpolation=cv2.INTER_AREA)
            replacement = cv2.resize(means, patch.shape[1::-1], interpolation=interpolation)
        if isinstance(shape, np.ndarray):
            is_inside = resample_mask(shape, region, (left, top, right, bottom))
        elif shape == "ellipse":
            x = (2 * np.arange(left, right) + 1 - x1 - x2) / (x2 - x1 + 1)
            y = (2 * np.arange(top, bottom) + 1 - y1 - y2) / (y2 - y1 + 1)
            is_inside = x**2 <= 1 - y[:, None] ** 2
        else:
            patch[:] = replacement
            continue
        np.copyto(patch, replacement, where=is_inside if patch.ndim == 2 else is_inside[..., None])
