"""Detecting only near given boxes, at a fraction of the cost of the full image."""

from dataclasses import replace

import cv2
import numpy as np

from facetrain.core.boxes import compute_box_areas, compute_box_centers, compute_box_sizes
from facetrain.core.detections import Detections
from facetrain.inference.detector import Detector

GRID_SIZE = 32  # regions are aligned to it, so that the network's priors fall where they do in the full image
REGION_MARGIN, MIN_REGION_MARGIN = 0.3, 24  # on each side of a box: a fraction of its size, and pixels
MAX_MATCH_DISTANCE = 4  # in box sizes, between the detections of one face in two keyframes
MAX_ATLAS_FRACTION = 0.8  # of the image's area; above it, the full image is searched


def find_search_regions(boxes: np.ndarray, width: int, height: int) -> np.ndarray:
    """Disjoint integer regions `[M, 4]` of a `width` x `height` image that contain `boxes` with a margin."""
    margins = np.maximum(REGION_MARGIN * compute_box_sizes(boxes).max(axis=1, keepdims=True), MIN_REGION_MARGIN)
    starts, ends = np.floor((boxes[:, :2] - margins) / GRID_SIZE), np.ceil((boxes[:, 2:] + margins) / GRID_SIZE)
    cells = np.hstack([starts, ends]).clip(0).astype(int)
    mask = np.zeros((-(-height // GRID_SIZE), -(-width // GRID_SIZE)), np.uint8)
    while True:  # the bounding boxes of two components can overlap, and are then merged in the next iteration
        for left, top, right, bottom in cells.tolist():
            mask[top:bottom, left:right] = 1
        statistics = cv2.connectedComponentsWithStats(mask, connectivity=4)[2][1:]
        cells = np.hstack([statistics[:, :2], statistics[:, :2] + statistics[:, 2:4]])
        if (compute_box_areas(cells) == statistics[:, cv2.CC_STAT_AREA]).all():
            return np.minimum(cells * GRID_SIZE, [width, height, width, height])


def interpolate_boxes(start_boxes: np.ndarray, end_boxes: np.ndarray, fraction: float) -> np.ndarray:
    """Interpolate between mutual nearest neighbors. The boxes of both sets that have none are kept unchanged."""
    if not (len(start_boxes) and len(end_boxes)):
        return np.concatenate([start_boxes, end_boxes])
    sizes = np.maximum(compute_box_sizes(start_boxes).max(axis=1, keepdims=True), 1)
    distances = np.abs(start_boxes[:, None] - end_boxes).max(axis=2)
    nearest = distances.argmin(axis=1)
    is_matched = distances.argmin(axis=0)[nearest] == np.arange(len(start_boxes))
    is_matched &= distances.min(axis=1) < MAX_MATCH_DISTANCE * sizes[:, 0]
    matched_boxes = (1 - fraction) * start_boxes[is_matched] + fraction * end_boxes[nearest[is_matched]]
    return np.concatenate([matched_boxes, start_boxes[~is_matched], np.delete(end_boxes, nearest[is_matched], axis=0)])


def detect_in_regions(detector: Detector, image: np.ndarray, regions: np.ndarray) -> Detections:
    """Detect in one atlas of `regions [M, 4]`, M >= 1. A call has the fixed cost of about 60,000 pixels."""
    tiles = _pack_tiles(compute_box_sizes(regions))
    width, height = tiles[:, 2:].max(axis=0)
    if width * height > MAX_ATLAS_FRACTION * image.shape[0] * image.shape[1]:
        return detector.detect(image)
    atlas = np.zeros((height, width, 3), np.uint8)
    for (x1, y1, x2, y2), (left, top, right, bottom) in zip(regions.tolist(), tiles.tolist(), strict=True):
        atlas[top:bottom, left:right] = image[y1:y2, x1:x2]
    detections = detector.detect(atlas)
    centers = compute_box_centers(detections.boxes)[:, None]
    rows, tile_indices = np.nonzero(((centers >= tiles[:, :2]) & (centers < tiles[:, 2:])).all(axis=2))
    detections, offsets = detections[rows], (regions - tiles)[tile_indices].astype(np.float32)
    landmarks = None if detections.landmarks is None else detections.landmarks + offsets[:, None, :2]
    return replace(detections, boxes=detections.boxes + offsets, landmarks=landmarks)


def _pack_tiles(sizes: np.ndarray) -> np.ndarray:
    """Boxes `[M, 4]` of the given widths and heights, in rows by descending height, aligned to `GRID_SIZE`."""
    cell_sizes, origins = -(-sizes // GRID_SIZE) * GRID_SIZE, np.zeros_like(sizes)
    max_width, x, y, row_bottom = 2 * np.sqrt(cell_sizes.prod(axis=1).sum()), 0, 0, 0
    for index in np.argsort(-sizes[:, 1], kind="stable"):
        width, height = cell_sizes[index]
        if x and x + width > max_width:
            x, y = 0, row_bottom
        origins[index], x, row_bottom = (x, y), x + width, max(row_bottom, y + height)
    return np.hstack([origins, origins + sizes])
