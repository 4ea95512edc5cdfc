import numpy as np
import onnx
import pytest
from support.exports import KESTREL_PATH

from facetrain.core.image_io import read_image
from facetrain.export.formats.onnx import name_proposal_threshold
from facetrain.inference.backend_detector import BackendDetector
from facetrain.inference.backends.proposal_threshold import raise_proposal_threshold
from facetrain.inference.backends.sessions import OrtSession
from facetrain.loading import open_graph_backend


@pytest.fixture(scope="module")
def graph():
    model = onnx.load(KESTREL_PATH)
    if not any(tensor.name == "proposal_threshold" for tensor in model.graph.initializer):
        name_proposal_threshold(model.graph, 0.1)
    return model.SerializeToString()


@pytest.mark.parametrize(("score_threshold", "expected"), [(0.02, 0.1), (0.4, 0.1), (0.5, 0.2), (0.99, 0.3)])
def test_the_proposal_threshold_follows_the_score_threshold(score_threshold, expected, graph):
    tensors = onnx.load_model_from_string(raise_proposal_threshold(graph, score_threshold)).graph.initializer
    (value,) = (onnx.numpy_helper.to_array(tensor) for tensor in tensors if tensor.name == "proposal_threshold")
    assert value == pytest.approx(expected)


def test_loading_at_the_default_threshold_opens_one_session(graph, monkeypatch):
    sessions, open_session = [], OrtSession._open
    monkeypatch.setattr(OrtSession, "_open", lambda session: sessions.append(session) or open_session(session))
    BackendDetector(open_graph_backend(graph, "kestrel", runtime="onnxruntime"))
    assert len(sessions) == 1 and sessions[0].graph != graph


def test_a_higher_threshold_refines_fewer_proposals_and_keeps_the_faces(graph, mini):
    detector = BackendDetector(open_graph_backend(graph, "kestrel", threads=1), 0.5, "native")
    low_detector = detector.at_threshold(0.02)
    images = [read_image(path)[:480, :640] for path in sorted(mini.glob("WIDER_val/images/*/*.jpg"))[::16]]
    batch = np.stack([image for image in images if image.shape[:2] == (480, 640)])
    high_count, low_count = (np.count_nonzero(d.thresholded_backend(batch).scores) for d in (detector, low_detector))
    assert high_count < 0.8 * low_count
    expected_count = sum((faces.scores >= 0.5).sum() for faces in low_detector(images))
    assert sum(map(len, detector(images))) >= 0.97 * expected_count > 5
