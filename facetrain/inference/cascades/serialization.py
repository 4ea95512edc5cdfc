"""`detector.json`: a whole sliding-window detector, or the settings of a cascade beside its ONNX files."""

import hashlib
import json
from collections.abc import Callable, Sequence
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np

from facetrain.core.errors import FacetrainError, get_first_line
from facetrain.core.file_io import write_file
from facetrain.core.parsing import read_json
from facetrain.inference.backends.base import Backend
from facetrain.inference.backends.onnx import open_graph_backend
from facetrain.inference.backends.sessions import SESSIONS, OrtSession, Session
from facetrain.inference.cascades.base import PyramidScales
from facetrain.inference.cascades.external_proposals import BoxProposer, ModelFiles, ProposalCascade
from facetrain.inference.cascades.haar import HaarCascade, Stage
from facetrain.inference.cascades.hog import HogTemplate
from facetrain.inference.cascades.mtcnn import STAGE_NAMES, Mtcnn
from facetrain.inference.cascades.sliding_window import Classifier, SlidingWindow
from facetrain.storage.model_spec import METADATA_KEY, ModelSpec
from facetrain.storage.run_directory import RunDirectory

SETTINGS_NAME, GRAPH_NAME = RunDirectory.cascade.name, RunDirectory.float_model.name
STAGE_FILE_NAMES = tuple(f"{name}.onnx" for name in STAGE_NAMES)
ROI_STAGE_NAME, PROPOSER_PREFIX = "roi_stage.onnx", "proposer."

FileReader = Callable[[str], bytes | None]  # the content of a file by its name; None if it is missing


def encode_cascade(cascade: Backend) -> ModelFiles:
    """Return the cascade's files, with `SETTINGS_NAME` last."""
    record: dict[str, Any] = {METADATA_KEY: json.loads(cascade.spec.to_json())}
    files: ModelFiles = {}
    if isinstance(cascade, ProposalCascade):
        files = {PROPOSER_PREFIX + name: content for name, content in cascade.proposer.files.items()}
        files[ROI_STAGE_NAME] = cascade.roi_stage.graph
        record["files"] = {name: _compute_digest(content) for name, content in files.items()}
    elif isinstance(cascade, Mtcnn):
        graphs = [network.graph for network in cascade.networks if isinstance(network, Session)]
        files = dict(zip(STAGE_FILE_NAMES, graphs, strict=True))
        record |= _encode_scales(cascade.scales)
        record |= {"passes": list(cascade.stage_thresholds), "mtcnn": list(map(_compute_digest, graphs))}
    else:
        assert isinstance(cascade, SlidingWindow)
        record |= _encode_scales(cascade.scales) | {"aspect": cascade.aspect} | _encode_classifier(cascade.classifier)
    return files | {SETTINGS_NAME: (json.dumps(record, default=lambda array: array.tolist()) + "\n").encode()}


def write_cascade(cascade: Backend, directory: Path) -> Path:
    """Write `detector.json` last, so that it never refers to missing files, and return its path."""
    for name, content in encode_cascade(cascade).items():
        write_file(directory / name, content)
    return directory / SETTINGS_NAME


def read_cascade(path: Path, threads: int | None = None, device: str = "auto", runtime: str = "auto") -> Backend:
    def read_sibling(name: str) -> bytes | None:
        return path.with_name(name).read_bytes() if path.with_name(name).is_file() else None

    return _decode_cascade(read_json(path), read_sibling, path, threads, device, runtime)


def open_proposer(files: ModelFiles, source: object, threads: int | None, device: str) -> BoxProposer:
    if SETTINGS_NAME not in files:
        return BoxProposer(open_graph_backend(files[GRAPH_NAME], source, threads, device, OrtSession.runtime), files)
    record = json.loads(files[SETTINGS_NAME])
    return BoxProposer(_decode_cascade(record, files.get, source, threads, "cpu", "auto"), files)


def _decode_cascade(
    record: Any, read_file: FileReader, source: object, threads: int | None, device: str, runtime: str
) -> Backend:
    def read_verified_file(name: str, sha256: str) -> bytes:
        if (content := read_file(name)) is None or _compute_digest(content) != sha256:
            raise FacetrainError(f"{name} is missing, or does not match {source}; copy the whole directory")
        return content

    try:
        spec = ModelSpec.from_json(json.dumps(record[METADATA_KEY]), source)
        if "files" in record:
            if runtime not in ("auto", OrtSession.runtime):
                raise FacetrainError(f"{source} runs only on {OrtSession.runtime}; leave the runtime at auto")
            files = {name: read_verified_file(name, sha256) for name, sha256 in record["files"].items()}
            roi_stage = OrtSession(files.pop(ROI_STAGE_NAME), source, threads, device)
            files = {name.removeprefix(PROPOSER_PREFIX): content for name, content in files.items()}
            return ProposalCascade(open_proposer(files, source, threads, device), roi_stage, spec)
        scales = PyramidScales(record["scales"]["smallest"], record["scales"]["factor"])
        if "mtcnn" in record:
            graphs = list(starmap(read_verified_file, zip(STAGE_FILE_NAMES, record["mtcnn"], strict=True)))
            sessions = open_stage_networks(graphs, source, threads, device, runtime)
            return Mtcnn(sessions, scales, record["passes"], spec, sessions[0].runtime, sessions[0].threads)
        if runtime != "auto" or device == "cuda":
            raise FacetrainError(f"{source} is no network, and runs on NumPy; leave the runtime and the device at auto")
        return SlidingWindow(_decode_classifier(record), scales, record["aspect"], spec)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise FacetrainError(
            f"{source} is damaged, or holds no detector ({get_first_line(error)}); check it"
        ) from error


def open_stage_networks(
    graphs: Sequence[bytes], source: object, threads: int | None, device: str = "cpu", runtime: str = "auto"
) -> list[Session]:
    session_class = SESSIONS.get(OrtSession.runtime if runtime == "auto" else runtime)
    if session_class is None:
        raise FacetrainError(f"{source} is stored as ONNX files, which {runtime} does not run; use another runtime")
    return [session_class(graph, source, threads, device) for graph in graphs]


def _encode_scales(scales: PyramidScales) -> dict[str, Any]:
    return {"scales": {"smallest": scales.min_face_size, "factor": scales.factor}}


def _encode_classifier(classifier: Classifier) -> dict[str, Any]:
    if isinstance(classifier, HogTemplate):
        return {"hog": {"weights": classifier.weights, "bias": classifier.bias, "cell": classifier.cell}}
    assert isinstance(classifier, HaarCascade)
    stages = [
        {"features": stage.features, "cuts": stage.thresholds, "gains": stage.gains, "least": stage.min_sum}
        for stage in classifier.stages
    ]
    return {"haar": {"stages": stages, "slope": classifier.slope}}


def _decode_classifier(record: dict[str, Any]) -> Classifier:
    if "hog" in record:
        return HogTemplate(np.array(record["hog"]["weights"], np.float32), record["hog"]["bias"], record["hog"]["cell"])
    stages = []
    for stage in record["haar"]["stages"]:
        features, thresholds, weights = (np.array(stage[key], np.float32) for key in ("features", "cuts", "gains"))
        stages.append(Stage(features, thresholds, weights, stage["least"]))
    return HaarCascade(stages, float(record["haar"]["slope"]))


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
