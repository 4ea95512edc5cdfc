from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.exports import KESTREL_PATH, assert_same_predictions, build_kestrel_nms_graph
from support.helpers import PORTRAIT, create_random_boxes

import facetrain
from facetrain.core.nms import SUPPRESSIONS
from facetrain.export.graphs import serialize_with_spec
from facetrain.export.nms_graph import append_nms
from facetrain.export.parity import verify_detections
from facetrain.inference.backends.base import Candidates
from facetrain.inference.backends.sessions import OrtSession
from facetrain.loading import open_graph_backend
from facetrain.storage.model_spec import ModelSpec


def build_constant_model(candidates):
    """A graph that ignores its input, and returns `candidates`."""
    arrays = [onnx.numpy_helper.from_array(array, f"{name}_values") for name, array in candidates.columns.items()]
    nodes = [onnx.helper.make_node("Identity", [f"{name}_values"], [name]) for name in candidates.columns]
    outputs = [
        onnx.helper.make_tensor_value_info(name, array.data_type, array.dims)
        for name, array in zip(candidates.columns, arrays, strict=True)
    ]
    images = onnx.helper.make_tensor_value_info("images", onnx.TensorProto.UINT8, [1])
    graph = onnx.helper.make_graph(nodes, "constant", [images], outputs, arrays)
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)], ir_version=10)


@pytest.mark.parametrize("suppression", ["nms", "blend", "blend_whole"])
@pytest.mark.parametrize("seed", range(4))
def test_the_graph_equals_host_nms_for_each_image_of_a_batch(suppression, seed):
    rng, spec = np.random.default_rng(seed), ModelSpec(1, 0.25, suppression, 0.4)
    boxes = np.stack([create_random_boxes(rng, 90, 300, 220) for _ in range(3)])
    scores = rng.random((3, 90), np.float32) * np.float32([[1], [0.2], [0.5]])  # the second image has no face
    boxes[0, 0], scores[0, 0] = (900, 900, 950, 950), 0.25  # a score equal to the threshold passes
    landmarks = rng.random((3, 90, 5, 2), np.float32) * 300 if seed % 2 else None
    candidates = Candidates(boxes, scores, landmarks, rng.integers(3, size=(3, 90)))
    graph = serialize_with_spec(*append_nms(build_constant_model(candidates), spec))
    rows, class_ids = OrtSession(graph, "graph", 1, "cpu")(np.zeros(1, np.uint8))

    counts = []
    for index in range(3):
        order = np.argsort(-scores[index])[: (scores[index] >= 0.25).sum()]
        expected = SUPPRESSIONS[suppression](candidates.select_detections(index, order), 0.4)
        counts.append(len(expected))
        points = np.zeros((len(expected), 10)) if landmarks is None else expected.landmarks.reshape(-1, 10)
        expected_rows = np.column_stack([expected.boxes, expected.scores, points])
        np.testing.assert_allclose(rows[index, : len(expected)], expected_rows, atol=1e-3)
        np.testing.assert_array_equal(class_ids[index, : len(expected)], expected.class_ids)
        assert not rows[index, len(expected) :].any()
    assert min(counts[0], counts[2]) > counts[1] == 0 and rows.shape == (3, max(counts), 15)


def test_a_file_with_nms_loads_and_detects_as_one_without():
    Path("nms.onnx").write_bytes(build_kestrel_nms_graph())
    onnx.checker.check_model("nms.onnx", full_check=True)
    detector = facetrain.load("nms.onnx")
    assert len(detector(PORTRAIT)) == 1 and len(detector(np.zeros((8, 8, 3), np.uint8))) == 0
    assert_same_predictions(detector(PORTRAIT), facetrain.load(KESTREL_PATH)(PORTRAIT))


def test_a_threshold_below_that_of_the_graph_is_reported(command):
    Path("nms.onnx").write_bytes(build_kestrel_nms_graph())
    assert "drops scores below" in command("detect", PORTRAIT, "-w", "nms.onnx", "--threshold", "0.1").err


def test_verification_rejects_a_graph_that_drops_a_face():
    reference = open_graph_backend(KESTREL_PATH.read_bytes(), "kestrel")
    graph = serialize_with_spec(*append_nms(onnx.load(KESTREL_PATH), replace(reference.spec, threshold=1.0)))
    with pytest.raises(facetrain.FacetrainError, match="boxes differ"):
        verify_detections(open_graph_backend(graph, "graph"), reference)
