"""Released weights check our layers, priors, decoding and scoring against external results."""

import cv2
import numpy as np
import pytest
from support.helpers import PORTRAIT, PORTRAIT_FACE, read_metrics

import facetrain
from facetrain.core.boxes import compute_iou
from facetrain.core.image_io import read_image
from facetrain.inference.opencv_detector import OpenCVDetector
from facetrain.loading import find_artifact

EYES_NOSE_MOUTH = [[222, 192], [306, 188], [266, 228], [230, 274], [305, 271]]


@pytest.mark.parametrize(
    ("weights", "graph"),
    [("yunet_n", "yunet_n_dynamic"), ("yunet_n", "yunet_n_640_640"), ("yunet_s", "yunet_s_640_640")],
)
def test_yunet_in_our_network_equals_its_released_graph(weights, graph, data):
    images = read_image(PORTRAIT)[None, :352, 64:480].copy()
    actual, expected = (
        find_artifact(data / "peers" / "yunet" / name).open_backend()(images)
        for name in (f"{weights}.pth", f"{graph}.onnx")
    )
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.05)
    np.testing.assert_allclose(actual.landmarks, expected.landmarks, atol=0.05)


def test_yunet_scores_as_its_golden_predictions_do(data, mini, golden, command):
    command("eval", "-w", data / "peers/yunet/yunet_n.pth", "-d", mini, "-f", "actual")
    command("eval", "--predictions", golden / "wider" / "yunet_n", "-d", mini, "-f", "expected")
    for subset in ("easy", "medium", "hard"):
        assert read_metrics("actual")[subset] == pytest.approx(read_metrics("expected")[subset], abs=0.002)


def test_the_opencv_file_matches_face_detector_yn(data):
    path, image = data / "peers/yunet/yunet_s_640_640.onnx", cv2.resize(read_image(PORTRAIT), (250, 301))
    actual, expected = facetrain.load(path, size="native")(image), OpenCVDetector(path, 0.5, 0.45)(image)
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.05)
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-3)


@pytest.mark.parametrize("name", ["scrfd_500m_kps", "scrfd_2.5g_kps"])
def test_scrfd_finds_the_face_and_its_landmarks(name, data):
    faces = facetrain.load(data / "peers" / "scrfd" / f"{name}.onnx")(PORTRAIT)
    assert len(faces) == 1 and compute_iou(faces.boxes, PORTRAIT_FACE)[0, 0] > 0.7
    np.testing.assert_allclose(faces.landmarks[0], EYES_NOSE_MOUTH, atol=15)


def test_faceboxes_in_our_network_reaches_its_recall_on_fddb(data, command):
    command(
        "eval", "-e", "fddb", "-w", data / "peers/faceboxes/FaceBoxesProd.pth", "-d", data / "mini/fddb", "--size", "2x"
    )
    assert read_metrics("output/pred")["dist_roc"] > 0.94 and read_metrics("output/pred")["cont_roc"] > 0.7
