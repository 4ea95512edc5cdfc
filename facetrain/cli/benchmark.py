"""Compare models on this machine: parameters, MACs, file size, and network and end-to-end latency.

A MODEL is a bundled one, a run directory, a checkpoint, an ONNX file, a third party's released file, or model=NAME
for an untrained architecture; these run on ONNX Runtime. An ncnn or LiteRT export runs on its own runtime,
openvino=WEIGHTS on OpenVINO, and opencv=FILE in cv2.FaceDetectorYN.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from facetrain.cli.arguments import parse_positive_integer, parse_size
from facetrain.core.errors import FacetrainError
from facetrain.core.image_io import IMAGE_SUFFIXES, get_sample_image_path, read_image
from facetrain.core.listing import get_suffix, walk_directory
from facetrain.evaluation.benchmarks.base import SCORE_FLOOR, Benchmark
from facetrain.evaluation.benchmarks.registry import Selection, open_benchmark
from facetrain.evaluation.evaluator import evaluate_detector
from facetrain.evaluation.profiling.model_comparison import (
    FILE_NAMES,
    ProfiledModel,
    compare_models,
    format_table,
    save_report,
)
from facetrain.evaluation.run_lookup import read_run_metrics, read_training_history
from facetrain.evaluation.training_history import TrainingHistory
from facetrain.inference.backend_detector import BackendDetector
from facetrain.inference.detector import Detector
from facetrain.inference.opencv_detector import OpenCVDetector
from facetrain.loading import export_untrained_graph, find_artifact, open_graph_backend
from facetrain.storage.model_zoo import read_bundled_metrics
from facetrain.storage.output_directory import OutputDirectory
from facetrain.storage.run_directory import RunDirectory

DEFAULT_SIZES = [(128, 128), (320, 320), (640, 640)]
MAX_IMAGE_COUNT = 40
NAME_SUFFIXES = {"opencv": " in OpenCV", "openvino": " on OpenVINO"}


class LoadedModel(NamedTuple):
    """`scoring_detector` keeps boxes down to `SCORE_FLOOR`; a model that is only timed has none."""

    profiled: ProfiledModel
    scoring_detector: Detector | None = None
    history: TrainingHistory = TrainingHistory()


def arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL")
    add("--sizes", type=parse_size, nargs="+", default=DEFAULT_SIZES, metavar="HxW", help="default: 128 320 640")
    add("--threads", type=parse_positive_integer, default=1, help="default: %(default)s")
    add("--rounds", type=parse_positive_integer, default=15, help="timing rounds for each model; default: %(default)s")
    add("--image", type=Path, help=f"an image, or a directory to take {MAX_IMAGE_COUNT} from; default: a portrait")
    add("-d", "--dataset_dir", type=Path, help="score each model on this WIDER directory; default: its stored AP")
    add("--output", type=Path, default=Path("output/benchmark"), help="default: %(default)s")


def run(args: argparse.Namespace) -> None:
    images = _read_images(args.image or get_sample_image_path("astronaut.png"))
    output = OutputDirectory(args.output, "benchmark", FILE_NAMES)
    models = [_load_model(model, args.threads, needs_scoring=bool(args.dataset_dir)) for model in args.models]
    profiled_models = [model.profiled for model in models]
    if args.dataset_dir:  # all models get the same images, which none was trained on
        history = sum((model.history for model in models), TrainingHistory())
        benchmark = open_benchmark("widerface", args.dataset_dir, True, Selection(history=history))
        print(f"Scoring on {len(benchmark.samples)} images.", *benchmark.notes, flush=True)
        profiled_models = [_score_model(model, benchmark) for model in models]
    report = compare_models(profiled_models, images, args.sizes, args.threads, args.rounds)
    print(format_table(report), end="")
    with output.stage_files() as directory:
        save_report(report, directory)
    print(f"Written to {args.output}{output.describe_archive()}")


def _score_model(model: LoadedModel, benchmark: Benchmark) -> ProfiledModel:
    if model.scoring_detector is None:
        return model.profiled
    result = evaluate_detector(model.scoring_detector, benchmark)
    return replace(model.profiled, metrics=result.score.metrics | {"partial": result.partial})


def _read_images(path: Path) -> list[np.ndarray]:
    """The image at `path`, or at most `MAX_IMAGE_COUNT` evenly spaced images under that directory."""
    if not path.is_dir():
        return [read_image(path)]
    if not (names := [name for name in walk_directory(path) if get_suffix(name) in IMAGE_SUFFIXES]):
        raise FacetrainError(f"--image {path} holds no image; name an image or a directory of images")
    count = min(MAX_IMAGE_COUNT, len(names))
    return [read_image(path / names[index * len(names) // count]) for index in range(count)]


def _load_model(model: str, threads: int, needs_scoring: bool) -> LoadedModel:
    prefix, _, value = model.partition("=")
    if prefix == "model":
        untrained_graph = export_untrained_graph(value)
        # The detections of random weights are noise, so a threshold of 1 keeps them out of NMS.
        backend = open_graph_backend(untrained_graph, value, threads, "cpu", "onnxruntime")
        return LoadedModel(ProfiledModel(value, untrained_graph, BackendDetector(backend, 1.0, "native")))
    weights, runtime = (
        Path(value if prefix in NAME_SUFFIXES else model),
        "openvino" if prefix == "openvino" else "onnxruntime",
    )
    artifact = find_artifact(weights, runtime)
    path, graph = artifact.path, artifact.read_onnx_graph()
    if graph:
        backend = open_graph_backend(graph, path, threads, "cpu", runtime)
    else:
        backend = artifact.open_backend(threads, "cpu", runtime if prefix == "openvino" else "auto")

    def build_detector(threshold: float, clip: bool) -> Detector:
        if prefix == "opencv":
            return OpenCVDetector(path, threshold, backend.spec.iou)
        return BackendDetector(backend, threshold, "native", clip, artifact.provenance)

    is_int8 = path.name == RunDirectory.int8_model.name
    run_metrics = {} if is_int8 else read_run_metrics(weights)  # those of the float file
    metrics = {} if prefix in NAME_SUFFIXES else read_bundled_metrics(path) or run_metrics
    name = weights.resolve().name + NAME_SUFFIXES.get(prefix, "")
    profiled = ProfiledModel(name, graph, build_detector(backend.spec.threshold, clip=True), metrics)
    if not needs_scoring:
        return LoadedModel(profiled)
    return LoadedModel(
        profiled, build_detector(SCORE_FLOOR, clip=False), read_training_history(path, backend.spec.origin)
    )
