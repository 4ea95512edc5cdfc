"""`class_ids` stay with their boxes through every NMS variant, tiling and test-time augmentation."""

import json

import cv2
import numpy as np
import pytest

from facetrain.core.boxes import compute_box_centers
from facetrain.core.nms import SUPPRESSIONS
from facetrain.inference.backend_detector import BackendDetector
from facetrain.inference.backends.base import Candidates
from facetrain.inference.tta.multi_scale import MultiScaleDetector
from facetrain.inference.tta.rotation import RotatedDetector
from facetrain.storage.model_spec import ModelSpec

CLASS_NAMES = ("red", "green", "blue")


class ColorBackend:
    """Detects each colored square twice: with its channel as the class, and with a wrong class and a lower score."""

    runtime, threads = "test", 1

    def __init__(self, suppression):
        self.spec = ModelSpec(1, suppression=suppression, class_names=CLASS_NAMES)

    def __call__(self, images):
        rows = [(0, 0, 0, 0, 0, 0)]
        for channel in range(3):
            x, y, width, height = cv2.boundingRect((images[0, ..., channel] > 127).astype(np.uint8))
            box = x, y, x + width, y + height
            rows += [(*box, 0.6, (channel + 1) % 3), (*box, 0.9, channel)] * bool(width)
        table = np.array([rows], np.float32)
        return Candidates(table[..., :4], table[..., 4], class_ids=table[..., 5].astype(np.int64))


def assert_classes_match_colors(detector, width):
    image = np.zeros((120, width, 3), np.uint8)
    for channel, left in enumerate((10, width // 2 - 20, width - 50)):
        image[40:80, left : left + 40, channel] = 255
    faces = detector(image)
    assert faces.class_ids[np.argsort(compute_box_centers(faces.boxes)[:, 0])].tolist() == [0, 1, 2]
    assert detector.class_names == CLASS_NAMES


@pytest.mark.parametrize("suppression", SUPPRESSIONS)
@pytest.mark.parametrize("width", [300, 4000], ids=["one_pass", "tiles"])
def test_a_cluster_has_the_class_of_its_top_box(suppression, width):
    assert_classes_match_colors(BackendDetector(ColorBackend(suppression)), width)


def test_classes_survive_test_time_augmentation():
    assert_classes_match_colors(MultiScaleDetector(BackendDetector(ColorBackend("blend"))), 300)
    assert_classes_match_colors(RotatedDetector(4, ColorBackend("blend")), 300)


def test_class_names_are_stored_only_for_a_multi_class_model():
    spec = ModelSpec(32, class_names=list(CLASS_NAMES))
    assert ModelSpec.from_json(spec.to_json(), "file") == spec
    assert "class_names" not in json.loads(ModelSpec(32).to_json())
