"""Choosing a runtime and a precision from what export recorded in a file.

The choice depends on the file, the installed runtimes and the processor. It never depends on the input or on a
timing at load time, so one image gives the same faces in every job.
"""

from pathlib import Path

import cv2

from facetrain.inference.backends.sessions import OpenVinoSession, OrtSession, is_runtime_available, uses_cuda_provider
from facetrain.storage.model_spec import METADATA_KEY, ModelSpec
from facetrain.storage.onnx_metadata import read_onnx_metadata

SPEEDUPS_KEY = "int8_speedups"  # in `ModelSpec.origin`
MIN_INT8_SPEEDUP = 1.1  # a smaller gain does not justify the loss of AP
CPU_AVX2 = 11  # OpenCV's feature number


def select_runtime(graph: bytes) -> str:
    """Return the first installed runtime that export verified; for a third party's file, ONNX Runtime."""
    return _select_for_spec(read_graph_spec(graph))


def is_int8_preferred(int8_path: Path, runtime: str, device: str) -> bool:
    """Whether export found that this file keeps the AP, and is faster than the float one, where it will run.

    Both runtimes' fast integer kernels need AVX2; int8 has not been measured on other architectures.
    """
    if not (int8_path.is_file() and cv2.checkHardwareSupport(CPU_AVX2)):
        return False
    spec = read_graph_spec(int8_path.read_bytes())
    runtime = _select_for_spec(spec) if runtime == "auto" else runtime
    if spec is None or runtime not in spec.runtimes or (runtime == OrtSession.runtime and uses_cuda_provider(device)):
        return False
    if SPEEDUPS_KEY not in spec.origin:  # only its convolutions are quantized, which is faster only on OpenVINO
        return runtime == OpenVinoSession.runtime
    return spec.origin[SPEEDUPS_KEY].get(runtime, 0) >= MIN_INT8_SPEEDUP


def _select_for_spec(spec: ModelSpec | None) -> str:
    return next(filter(is_runtime_available, spec.runtimes if spec else []), OrtSession.runtime)


def read_graph_spec(graph: bytes) -> ModelSpec | None:
    metadata = read_onnx_metadata(graph)
    return ModelSpec.from_json(metadata[METADATA_KEY], "the ONNX file") if METADATA_KEY in metadata else None
