"""Mask AP, against pycocotools on whole-image masks and against values worked out by hand."""

from pathlib import Path

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from facetrain import Detections
from facetrain.core.masks import MaskPatch, rasterize_mask
from facetrain.core.sample import Sample, create_missing_landmarks
from facetrain.evaluation.metrics.masks import compute_mask_metrics, encode_run_lengths

BOXES = np.float32([[10, 10, 66, 66], [80, 10, 136, 66], [150, 10, 178, 38]])
UPPER_HALF = np.repeat(np.float32([1, 0]), 14 * 28).reshape(28, 28)


def create_sample(polygons):
    return Sample(
        "a", Path("a.png"), BOXES, create_missing_landmarks(3), np.zeros(3, bool), (200, 80), polygons=polygons
    )


def test_run_lengths_decode_to_the_pasted_patch():
    rng = np.random.default_rng(0)
    for _ in range(200):
        (left, right), (top, bottom) = np.sort(rng.integers(0, 7, 2)), np.sort(rng.integers(0, 5, 2))
        expected = np.zeros((4, 6), bool)
        expected[top:bottom, left:right] = pixels = rng.random((bottom - top, right - left)) < 0.7
        encoded = coco_mask.frPyObjects(encode_run_lengths(MaskPatch(left, top, pixels), 6, 4), 4, 6)
        reference = coco_mask.encode(np.asfortranarray(expected, np.uint8))
        assert coco_mask.area(encoded) == expected.sum()
        assert not expected.any() or coco_mask.iou([encoded], [reference], [0]) == 1


def test_a_mask_is_clipped_to_the_image():
    left, top, pixels = rasterize_mask(UPPER_HALF, np.float32([-20, -10, 36, 46]), 30, 100)
    assert (left, top, pixels.shape) == (0, 0, (46, 30))
    assert pixels[:18].all() and not pixels[18:].any()
    assert not rasterize_mask(UPPER_HALF, BOXES[0], 5, 5).pixels.size


def test_only_the_matching_mask_is_true_and_a_face_without_a_polygon_is_ignored():
    upper_halves = BOXES[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(3, 4, 2).clip(max=np.float32([200, 38]))
    upper_halves[2] = np.nan
    masks = np.stack([UPPER_HALF, 1 - UPPER_HALF, UPPER_HALF])[[2, 0, 1]]
    detections = Detections(BOXES[[2, 0, 1]], np.float32([0.9, 0.8, 0.7]), masks=masks)
    metrics = compute_mask_metrics([create_sample(upper_halves)] * 2, [detections, detections])
    assert metrics == pytest.approx(dict.fromkeys(["mask_ap50", "mask_ap75", "mask_ap"], 51 / 101))
    assert compute_mask_metrics([create_sample(upper_halves)], [detections[:0]])["mask_ap"] == 0
    assert compute_mask_metrics([create_sample(None)], [detections]) == {}
    assert compute_mask_metrics([create_sample(upper_halves)], [Detections.empty()]) == {}
