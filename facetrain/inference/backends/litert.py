"""Running a LiteRT export: one `.tflite` file, with a signature for each stage and the manifest in its metadata."""

import struct
import threading
from collections.abc import Mapping

import numpy as np

from facetrain.core.errors import FacetrainError, get_first_line, require_module
from facetrain.core.parallel import get_cpu_count
from facetrain.inference.backends.static import StageRunner, StaticBackend, StaticManifest
from facetrain.storage.model_spec import METADATA_KEY

FILE_IDENTIFIER = b"TFL3"  # at byte 4


def open_litert_backend(content: bytes, source: object, threads: int | None = None) -> StaticBackend:
    if (manifest := read_litert_manifest(content, source)) is None:
        raise FacetrainError(f"{source} is truncated, or is not an export of facetrain; export it again")
    threads = threads or get_cpu_count()
    try:
        run_stage = create_stage_runner(content, threads)
    except (ValueError, RuntimeError) as error:
        raise FacetrainError(f"LiteRT cannot load {source} ({get_first_line(error)}); export it again") from error
    return StaticBackend(StaticManifest.from_json(manifest, source), run_stage, "litert", threads)


def create_stage_runner(content: bytes, threads: int) -> StageRunner:
    from ai_edge_litert.interpreter import Interpreter

    interpreter, lock = Interpreter(model_content=content, num_threads=threads), threading.Lock()
    signatures = {stage: interpreter.get_signature_runner(stage) for stage in interpreter.get_signature_list()}

    def run_stage(stage: str, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        with lock:  # an interpreter is not thread-safe
            return signatures[stage](**inputs)

    return run_stage


def read_litert_manifest(content: bytes, source: object) -> bytes | None:
    """Return None for a damaged file and for one of another producer."""
    require_module("ai_edge_litert", str(source))
    from ai_edge_litert.schema_py_generated import Model

    try:
        model = Model.GetRootAs(content)
        for entry in map(model.Metadata, range(model.MetadataLength())):
            if entry.Name() == METADATA_KEY.encode():
                return model.Buffers(entry.Buffer()).DataAsNumpy().tobytes()
    except (struct.error, TypeError, ValueError, AttributeError):
        pass
    return None
