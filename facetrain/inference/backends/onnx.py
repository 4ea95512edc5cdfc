"""Backends for ONNX graphs."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np

from facetrain.inference.backends.base import Backend, Candidates
from facetrain.inference.backends.proposal_threshold import has_proposal_threshold, raise_proposal_threshold
from facetrain.inference.backends.runtime_selection import read_graph_spec, select_runtime
from facetrain.inference.backends.sessions import SESSIONS, OrtSession, Session
from facetrain.inference.backends.third_party import open_third_party_backend
from facetrain.storage.model_spec import METADATA_KEY, ModelSpec

DETECTIONS_OUTPUT = "detections"  # of a graph with NMS: `[N, M, 15]`, box, score and landmarks
NMS_KEY = "nms"  # in the `ModelSpec.origin` of such a graph


class OnnxBackend:
    """Runs an export of facetrain, whose outputs are decoded in the graph and named as the fields of `Candidates`."""

    def __init__(self, session: Session) -> None:
        self.session, self.threads, self.runtime = session, session.threads, session.runtime
        self.spec = ModelSpec.from_json(session.metadata[METADATA_KEY], session.source)
        self.output_names = [port.name for port in session.outputs]

    def __call__(self, images: np.ndarray) -> Candidates:
        outputs = dict(zip(self.output_names, self.session(images), strict=True))
        if (rows := outputs.pop(DETECTIONS_OUTPUT, None)) is not None:
            outputs |= {"boxes": rows[..., :4], "scores": rows[..., 4]}
            if self.spec.origin[NMS_KEY]["landmarks"]:
                outputs["landmarks"] = rows[..., 5:].reshape(*rows.shape[:2], 5, 2)
        return Candidates(**outputs)


class TwoStageBackend:
    """Runs a graph that has a proposal threshold, with one lazily opened session for each value of it."""

    def __init__(self, graph: bytes, spec: ModelSpec, open_session: Callable[[bytes], Session]) -> None:
        self.graph, self.spec = graph, spec
        self._open_backend = cache(lambda graph: OnnxBackend(open_session(graph)))
        default_backend = self.specialize(spec.threshold)
        self.threads, self.runtime = default_backend.threads, default_backend.runtime

    def specialize(self, threshold: float) -> OnnxBackend:
        """Return a backend that skips the proposals that are unlikely to reach `threshold`."""
        return self._open_backend(raise_proposal_threshold(self.graph, threshold))

    def __call__(self, images: np.ndarray) -> Candidates:
        return self._open_backend(self.graph)(images)


def open_graph_backend(
    graph: bytes, source: object, threads: int | None = None, device: str = "auto", runtime: str = "auto"
) -> Backend:
    """Open a serialized graph of facetrain or of a third party. `source` names it in errors."""
    if runtime == "auto":
        runtime = OrtSession.runtime if device == "cuda" else select_runtime(graph)
    open_session = partial(SESSIONS[runtime], source=source, threads=threads, device=device)
    if has_proposal_threshold(graph) and (spec := read_graph_spec(graph)):
        return TwoStageBackend(graph, spec, open_session)
    session = open_session(graph)
    is_standard_export = METADATA_KEY in session.metadata and session.input.name == "images"
    return OnnxBackend(session) if is_standard_export else open_third_party_backend(session)
