"""The rewrites of an int8 graph change none of its outputs."""

import numpy as np
import onnx
from support.helpers import REPO

from facetrain.core.image_io import get_sample_image_path, read_image
from facetrain.export import quantization
from facetrain.export.int8_rewrites import rewrite_for_channels_last
from facetrain.inference.backends.sessions import OrtSession


def test_rewritten_kestrel_has_the_same_outputs(monkeypatch):
    portrait = read_image(get_sample_image_path("astronaut.png"))
    monkeypatch.setattr(quantization, "rewrite_for_channels_last", lambda model: model)
    float_model = onnx.load(REPO / "tests/compatibility/fixtures/0.3.1/kestrel/model.onnx")
    model = quantization.quantize_model(float_model, [portrait[None]])
    rewritten = rewrite_for_channels_last(model)
    operators = [{node.op_type for node in graph.node} for graph in (model.graph, rewritten.graph)]
    assert "Resize" in operators[0] - operators[1] and "MatMul" in operators[1] - operators[0]
    images = np.stack([portrait[:160, 128:352], portrait[32:192, 96:320]])
    expected, actual = (OrtSession(graph.SerializeToString(), "graph", 1)(images) for graph in (model, rewritten))
    for actual_values, expected_values in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_values, expected_values, rtol=1e-4, atol=1e-3)
