"""From a network to the content of its files: export, verify against the network, quantize and score."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from onnx import load_model_from_string

from facetrain.core.errors import FacetrainError, require_module
from facetrain.core.sample import Sample
from facetrain.evaluation.benchmarks.base import Benchmark
from facetrain.export import graphs, quantization, runtime_trials
from facetrain.export.formats import onnx
from facetrain.export.formats.ncnn import convert_to_ncnn
from facetrain.export.formats.opencv import export_opencv
from facetrain.export.nms_graph import append_nms
from facetrain.export.options import ExportOptions
from facetrain.export.parity import verify_candidates, verify_detections
from facetrain.export.runtime_trials import RuntimeTrial
from facetrain.export.static_stages import trace_static_stages
from facetrain.inference.backends.base import Backend
from facetrain.inference.backends.litert import open_litert_backend
from facetrain.inference.backends.onnx import open_graph_backend
from facetrain.inference.backends.proposal_threshold import raise_proposal_threshold
from facetrain.inference.backends.runtime_selection import SPEEDUPS_KEY
from facetrain.models.checkpoints import LoadedNetwork

DEFAULT_STATIC_SIZE = (480, 640)
REQUIRED_MODULES = {"onnx": (), "ncnn": ("ncnn", "pnnx"), "litert": ("ai_edge_litert",)}


class ExportData(NamedTuple):
    calibration_samples: Sequence[Sample]
    benchmark: Benchmark


@dataclass(frozen=True)
class ExportedModel:
    """`content` is that of the one file, or of each file by name. `trials` is empty without `ExportData`."""

    content: bytes | dict[str, bytes]
    trials: Sequence[RuntimeTrial] = ()


def export_network(weights: LoadedNetwork, options: ExportOptions, data: ExportData | None = None) -> ExportedModel:
    """Raise `FacetrainError` unless the float export matches the network on its runtime. int8 needs `data`."""
    for name in REQUIRED_MODULES[options.format]:
        require_module(name, f"--format {options.format}")
    stride = weights.spec.stride
    if options.size and (options.size[0] % stride or options.size[1] % stride):
        raise FacetrainError(
            f"this model's height and width must be multiples of {stride}, got {options.size[0]}x{options.size[1]}"
        )
    if options.threshold is not None:
        weights = replace(weights, spec=replace(weights.spec, threshold=float(options.threshold)))
    return (_export_onnx_file if options.format == "onnx" else _export_static_files)(weights, options, data)


def _export_onnx_file(weights: LoadedNetwork, options: ExportOptions, data: ExportData | None) -> ExportedModel:
    model, spec = export_opencv(weights) if options.opencv else onnx.export_onnx(weights, options.size)
    trials = []
    if data:
        float_graph, int8_graph = graphs.serialize_with_spec(model, spec), None
        if options.int8:
            batches = quantization.load_calibration_batches(data.calibration_samples, spec)
            model = quantization.quantize_model(model, batches)
            int8_graph = graphs.serialize_with_spec(model, spec)
        trials = runtime_trials.run_trials(runtime_trials.open_onnx_backends(float_graph, int8_graph), data.benchmark)
        origin = spec.origin | {"int8": options.int8, SPEEDUPS_KEY: runtime_trials.compute_int8_speedups(trials)}
        spec = replace(spec, runtimes=runtime_trials.select_accurate_runtimes(trials), origin=origin)
    content = graphs.serialize_with_spec(model, spec)
    if options.nms:
        reference = raise_proposal_threshold(content, spec.threshold)
        content = graphs.serialize_with_spec(*append_nms(load_model_from_string(reference), spec))
        verify_detections(*(open_graph_backend(g, "the export", 1, "cpu", "onnxruntime") for g in (content, reference)))
    return ExportedModel(content, trials)


def _export_static_files(weights: LoadedNetwork, options: ExportOptions, data: ExportData | None) -> ExportedModel:
    height, width = options.size or (size + -size % weights.spec.stride for size in DEFAULT_STATIC_SIZE)
    origin = weights.spec.origin | {"parameters": weights.network.parameter_count, "int8": options.int8}
    spec = replace(weights.spec, input_size=[height, width], runtimes=[options.format], origin=origin)
    model = trace_static_stages(weights.network, spec)
    content: bytes | dict[str, bytes]
    if options.format == "ncnn":
        content, backend = convert_to_ncnn(model)
    else:
        from facetrain.export.formats.litert import convert_to_litert

        backend = open_litert_backend(content := convert_to_litert(model), "the export", threads=1)
    verify_candidates(backend, weights)
    if not data:
        return ExportedModel(content)
    backends: list[tuple[str, Backend]] = [("float", backend)]
    if options.int8:
        content = convert_to_litert(model, quantization.load_calibration_batches(data.calibration_samples, spec))
        backends.append(("int8", open_litert_backend(content, "the export", threads=1)))
    return ExportedModel(content, runtime_trials.run_trials(backends, data.benchmark))
