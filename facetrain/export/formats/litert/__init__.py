"""LiteRT files, written with the flatbuffer schema of `ai-edge-litert`.

No converter installs beside this project's dependencies: litert-torch and onnx2tf need other versions of torch,
NumPy or their own compiler. So `conversion` translates the few ONNX operators that static stages use.
"""

from collections.abc import Iterable

import numpy as np

from facetrain.export.formats.litert.conversion import convert_graph
from facetrain.export.formats.litert.graph import serialize_model
from facetrain.export.formats.litert.quantization import quantize_subgraph
from facetrain.export.static_stages import StaticModel
from facetrain.inference.backends.static import DENSE_STAGE
from facetrain.storage.model_spec import METADATA_KEY


def convert_to_litert(model: StaticModel, calibration_batches: Iterable[np.ndarray] | None = None) -> bytes:
    """Return the `.tflite` file. With uint8 `calibration_batches`, the trunk of the dense stage is int8."""
    subgraphs = {stage: convert_graph(graph) for stage, graph in model.graphs.items()}
    if calibration_batches is not None:
        feeds = ({"pixels": images.astype(np.float32)} for images in calibration_batches)
        subgraphs[DENSE_STAGE] = quantize_subgraph(subgraphs[DENSE_STAGE], feeds)
    return serialize_model(subgraphs, {METADATA_KEY: model.manifest.to_json()})
