import onnx
import pytest
from support.helpers import REPO

from facetrain.storage.onnx_metadata import read_onnx_metadata

MODEL_PATH = REPO / "tests/compatibility/fixtures/0.1.0/model.onnx"


def test_metadata_equals_what_onnx_wrote():
    model = onnx.load(MODEL_PATH)
    expected = {entry.key: entry.value for entry in model.metadata_props} | {"author": "Zoë", "empty": ""}
    onnx.helper.set_model_props(model, expected)
    assert read_onnx_metadata(model.SerializeToString()) == expected


@pytest.mark.parametrize("graph", [b"", b"not a model", MODEL_PATH.read_bytes()[:999]], ids=["empty", "text", "cut"])
def test_a_damaged_file_has_no_metadata(graph):
    assert read_onnx_metadata(graph) == {}
