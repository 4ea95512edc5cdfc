"""Measuring an export's AP and latency on each runtime, and selecting the runtimes on which it keeps its AP."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from facetrain.core.image_io import get_sample_image_path, read_image
from facetrain.evaluation.benchmarks.base import Benchmark
from facetrain.evaluation.evaluator import evaluate_detector
from facetrain.evaluation.profiling.latency import fit_image_to_frame, measure_interleaved
from facetrain.inference.backend_detector import BackendDetector
from facetrain.inference.backends.base import Backend
from facetrain.inference.backends.onnx import open_graph_backend
from facetrain.inference.backends.sessions import SESSIONS, OpenVinoSession, OrtSession, is_runtime_available

AP_TOLERANCE = 0.01
# OpenVINO compiles for each image size, which costs seconds at the start and a third of its speed on mixed sizes.
MIN_OPENVINO_SPEEDUP = 1.3
TIMED_IMAGE_SIZE, TIMED_ROUNDS = (480, 640), 30


@dataclass(frozen=True)
class RuntimeTrial:
    precision: str
    runtime: str
    milliseconds: float
    metrics: dict[str, float]

    def is_accurate(self, reference: "RuntimeTrial") -> bool:
        return all(self.metrics[name] >= value - AP_TOLERANCE for name, value in reference.metrics.items())


def open_onnx_backends(float_graph: bytes, int8_graph: bytes | None) -> list[tuple[str, Backend]]:
    """Return the float graph on ONNX Runtime, then the graph to be written on each installed runtime."""
    precision, graph = ("int8", int8_graph) if int8_graph else ("float", float_graph)
    graphs = {("float", OrtSession.runtime): float_graph}
    graphs |= {(precision, runtime): graph for runtime in filter(is_runtime_available, SESSIONS)}
    return [(key[0], open_graph_backend(graph, "the export", 1, "cpu", key[1])) for key, graph in graphs.items()]


def run_trials(backends: Sequence[tuple[str, Backend]], benchmark: Benchmark) -> list[RuntimeTrial]:
    """`backends` are pairs of a precision and a backend. The first is the reference, and the last is the export."""
    image = fit_image_to_frame(read_image(get_sample_image_path("astronaut.png")), *TIMED_IMAGE_SIZE)
    calls = {index: partial(BackendDetector(backend), image) for index, (_, backend) in enumerate(backends)}
    latencies, trials = measure_interleaved(calls, TIMED_ROUNDS), []
    for index, (precision, backend) in enumerate(backends):
        score = evaluate_detector(benchmark.create_detector(backend), benchmark).score
        metrics = {name: score.metrics[name] for name in score.matches}
        trials.append(RuntimeTrial(precision, backend.runtime, latencies[index], metrics))
    return trials


def select_accurate_runtimes(trials: Sequence[RuntimeTrial]) -> list[str]:
    """Return the runtimes on which the export keeps every AP of the reference, in order of preference."""

    def compute_cost(trial: RuntimeTrial) -> float:
        return trial.milliseconds * (MIN_OPENVINO_SPEEDUP if trial.runtime == OpenVinoSession.runtime else 1)

    accurate = [trial for trial in trials if trial.precision == trials[-1].precision and trial.is_accurate(trials[0])]
    return [trial.runtime for trial in sorted(accurate, key=compute_cost)]


def compute_int8_speedups(trials: Sequence[RuntimeTrial]) -> dict[str, float]:
    """Return, for each runtime, the reference's latency divided by the int8 file's."""
    int8_trials = (trial for trial in trials if trial.precision == "int8")
    return {trial.runtime: round(trials[0].milliseconds / trial.milliseconds, 2) for trial in int8_trials}
