"""Conversion from a mask over a box to the pixels of an image."""

from typing import NamedTuple

import cv2
import numpy as np

from facetrain.core.boxes import clip_boxes

MASK_THRESHOLD = 0.5


class MaskPatch(NamedTuple):
    """A binary mask whose top-left pixel is at `(left, top)` in an image."""

    left: int
    top: int
    pixels: np.ndarray  # bool [rows, columns]


def rasterize_mask(mask: np.ndarray, box: np.ndarray, width: int, height: int) -> MaskPatch:
    """Return the pixels of a `width` x `height` image that are in `box` and in `mask [S, S]`, which spans `box`."""
    left, top, right, bottom = clip_boxes(box[None].round(), width, height)[0].astype(int).tolist()
    return MaskPatch(left, top, resample_mask(mask, box, (left, top, right, bottom)))


def resample_mask(mask: np.ndarray, box: np.ndarray, window: tuple[int, int, int, int]) -> np.ndarray:
    """Threshold `mask [S, S]`, which spans `box`, at the pixel centers of `window`, x1 y1 x2 y2."""
    left, top, right, bottom = window
    if right <= left or bottom <= top:
        return np.zeros((0, 0), bool)
    scale = (box[2:] - box[:2]) / len(mask)
    matrix = np.column_stack([np.diag(scale), box[:2] - (left, top) + scale / 2 - 0.5])
    size = right - left, bottom - top
    return cv2.warpAffine(mask.astype(np.float32), matrix, size, borderMode=cv2.BORDER_REPLICATE) >= MASK_THRESHOLD
