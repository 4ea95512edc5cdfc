"""`facetrain.evaluate_model`."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from facetrain.core.errors import FacetrainError
from facetrain.core.file_io import write_file
from facetrain.core.parsing import read_json
from facetrain.datasets.formats.base import SPLIT_NAMES
from facetrain.datasets.formats.registry import DIRECTORY_FORMATS
from facetrain.evaluation.benchmarks import wider_submission
from facetrain.evaluation.benchmarks.base import SCORE_FLOOR
from facetrain.evaluation.benchmarks.registry import PREDICTION_FILES, Selection, open_benchmark
from facetrain.evaluation.evaluator import describe_protocol, evaluate_detector, evaluate_files, write_metrics
from facetrain.evaluation.face_groups import FaceGroups, read_face_groups
from facetrain.evaluation.metrics.landmarks import explain_missing_landmark_metrics
from facetrain.evaluation.metrics_record import MetricsRecord
from facetrain.evaluation.reporting.error_analysis import ErrorAnalysis, format_group_recalls
from facetrain.evaluation.reporting.page import REPORT_NAME, recommend_threshold, write_report
from facetrain.evaluation.run_lookup import find_default_weights, read_training_history
from facetrain.evaluation.training_history import TrainingHistory
from facetrain.inference.backend_detector import BackendDetector
from facetrain.inference.detector import Detector
from facetrain.inference.tta.multi_scale import MultiScaleDetector
from facetrain.loading import find_artifact
from facetrain.storage.output_directory import OutputDirectory
from facetrain.storage.run_directory import RunDirectory

SCORED_IMAGES_NAME = "scored_images.json"  # beside the predictions of a model, which cover only these images
DEFAULT_PRECISION = 0.9
INFERENCE_OPTIONS = ("threshold", "suppression", "iou")

PathLike = str | os.PathLike[str]


def evaluate_model(
    weights: PathLike | None = None,
    *,
    mode: str = "widerface",
    dataset_directory: PathLike | None = None,
    split: str | None = None,
    predictions: PathLike | None = None,
    output_directory: PathLike | None = None,
    size: str | int | None = None,
    multi_scale: bool = False,
    device: str = "auto",
    runtime: str = "auto",
    data_options: Mapping[str, Any] | None = None,
    inference_options: Mapping[str, Any] | None = None,
    report: bool = False,
    precision: float | None = None,
    groups: PathLike | None = None,
    recall_threshold: float | None = None,
    verbose: bool = False,
) -> MetricsRecord:
    """Score a model or prediction files, as `facetrain eval` does, and return the content of `metrics.json`.

    Args:
        weights: As for `facetrain.load`. Default: the newest finished run under `output/`, else kestrel.
        mode: "widerface", "fddb", "cmu_mit", "retinaface", or the format of your labels, such as "coco".
        split: "train", "val", "test" or "all". Default: the validation images that the weights were not trained on.
            On WIDER FACE, "test" writes the submission archive and computes no metric.
        predictions: Files to score instead of `weights`.
        output_directory: Receives the predictions, curves and `metrics.json`. Default: no file is written.
        size: As for `facetrain.load`. Default: "native" on a public benchmark, "auto" on your labels.
        data_options: Any of `classes`, `label_orientation` and `download`.
        inference_options: Any of `threshold` (the minimum score of a prediction), `suppression` and `iou`.
        report: Also write `report.html`.
        precision: The precision to recommend a threshold for. Default: 0.9.
        groups: A CSV file of per-face labels to report recall by.
        recall_threshold: The score threshold of the recall by group and the report. Default: that for `precision` if
            it is set or there is no model, else the model's.
        verbose: Print the progress and the results.
    """

    def print_message(message: str) -> None:
        if verbose:
            print(message, flush=True)

    root, predictions_path, output_path = (
        None if path is None else Path(path) for path in (dataset_directory, predictions, output_directory)
    )
    needs_analysis = report or any(value is not None for value in (precision, groups, recall_threshold))
    is_submission = (mode, split) == ("widerface", "test")
    if split not in (None, *SPLIT_NAMES):
        raise FacetrainError(f"split must be one of {', '.join(SPLIT_NAMES)}, got {split!r}")
    if predictions_path and (weights or multi_scale or size not in (None, "native")):
        raise FacetrainError("--predictions runs no model; omit --weights, --size and --multi_scale")
    if is_submission and (predictions_path or needs_analysis):
        raise FacetrainError("WIDER's test split has no public labels; omit --predictions, --report and --groups")
    if output_path is None and (report or is_submission):
        raise FacetrainError("a report or a submission archive needs an output_directory")
    if output_path and (RunDirectory(output_path).is_started or RunDirectory(output_path).last_checkpoint.exists()):
        raise FacetrainError(f"{output_path} is a run, whose metrics.json would be lost; choose another directory")
    for name, value in (("precision", precision), ("recall_threshold", recall_threshold)):
        if value is not None and not 0 <= value <= 1:
            raise FacetrainError(f"{name} must be in [0, 1], got {value}")

    data_options, source_directory = dict(data_options or {}), _find_source_directory(predictions_path)
    detector: Detector | None = None
    if predictions_path:
        names = read_json(source_directory / SCORED_IMAGES_NAME) if source_directory else None
        selection = Selection(split, names=names)
    else:
        size = size or ("auto" if mode in DIRECTORY_FORMATS and not multi_scale else "native")
        model, history = _load_model(weights, size, mode in DIRECTORY_FORMATS, device, runtime, inference_options or {})
        detector, selection = MultiScaleDetector(model) if multi_scale else model, Selection(split, history)
        if recall_threshold is None and precision is None:
            recall_threshold = model.spec.threshold
        print_message(f"Evaluating {model.source['weights']}")
    if is_submission:
        assert detector and output_path
        record, message = _create_submission(detector, root, data_options.get("download"), output_path, verbose)
        print_message(message)
        return cast(MetricsRecord, record)

    if mode in DIRECTORY_FORMATS and (detector is None or detector.class_names):
        data_options.setdefault("multi_class", True)
    benchmark = open_benchmark(mode, root, report or detector is not None, selection, **data_options)
    face_groups = FaceGroups() if groups is None else read_face_groups(Path(groups), benchmark.samples)
    file_names = [RunDirectory.metrics.name, RunDirectory.curve_plot.name, *[REPORT_NAME] * report]
    file_names += benchmark.list_prediction_files() if detector else []
    output = OutputDirectory(output_path, "eval", file_names) if output_path else None

    if predictions_path:
        result = evaluate_files(predictions_path, benchmark)
    else:
        assert detector
        result = evaluate_detector(detector, benchmark, verbose)
    landmark_note = explain_missing_landmark_metrics(benchmark.samples, result.score.metrics, result.has_landmarks)
    benchmark.notes += filter(None, [landmark_note, *face_groups.notes])
    print_message(result.format_summary())
    record, precision = result.to_record(), DEFAULT_PRECISION if precision is None else precision
    if needs_analysis:
        analysis = ErrorAnalysis.match(benchmark.samples, result.predictions)
        record |= _summarize_errors(analysis, face_groups, recall_threshold, precision)
        print_message("\n" + format_group_recalls(record["recall_by_group"], record["recall_threshold"]))
        print_message(recommend_threshold(analysis, precision))
    if output:
        holds_input = source_directory is not None and source_directory.resolve() == output.path.resolve()
        with output.stage_files(keep_earlier=holds_input) as directory:
            if detector:
                benchmark.write_predictions(result.predictions, directory)
                write_file(directory / SCORED_IMAGES_NAME, json.dumps([sample.name for sample in benchmark.samples]))
            result.save(directory, **record)
            if report:
                write_report(directory, result, analysis, precision, record)
        print_message(f"Written to {output.path}" + f", with {REPORT_NAME}" * report + output.describe_archive())
    return cast(MetricsRecord, record)


def _find_source_directory(predictions_path: Path | None) -> Path | None:
    """Return the output directory of an earlier `eval` of a model, if `predictions_path` is it or its predictions."""
    is_file = predictions_path and predictions_path.name in PREDICTION_FILES
    directory = predictions_path.parent if predictions_path and is_file else predictions_path
    return directory if directory and (directory / SCORED_IMAGES_NAME).exists() else None


def _load_model(
    weights: PathLike | None, size: str | int, clip: bool, device: str, runtime: str, options: Mapping[str, Any]
) -> tuple[BackendDetector, TrainingHistory]:
    if unknown_keys := options.keys() - INFERENCE_OPTIONS:
        raise FacetrainError(f"inference_options takes {', '.join(INFERENCE_OPTIONS)}, got {min(unknown_keys)!r}")
    artifact = find_artifact(weights or find_default_weights(), runtime, device)
    # Throughput is higher with one image on each core than with all cores on one image.
    backend = artifact.open_backend(None if artifact.uses_torch else 1, device, runtime)
    backend.spec = replace(backend.spec, **{key: value for key, value in options.items() if key != "threshold"})
    detector = BackendDetector(backend, options.get("threshold", SCORE_FLOOR), size, clip, artifact.provenance)
    return detector, read_training_history(artifact.path, backend.spec.origin)


def _create_submission(
    detector: Detector, root: Path | None, download: bool | None, output_path: Path, show_progress: bool
) -> tuple[dict[str, Any], str]:
    """Write the archive and a `metrics.json` with its protocol. Return that record, and a message for the user."""
    output = OutputDirectory(output_path, "eval", [RunDirectory.metrics.name, wider_submission.ARCHIVE_NAME])
    samples = wider_submission.list_test_samples(root, root is None if download is None else download)
    is_partial = len(samples) != wider_submission.TEST_IMAGE_COUNT
    notes = ["WIDER's test labels are private: send the archive to the benchmark's authors for scoring."]
    notes += [f"PARTIAL: {len(samples)} of {wider_submission.TEST_IMAGE_COUNT} test images."] * is_partial
    record = {"images": len(samples), "partial": is_partial, "notes": notes, "unreadable": [], "problems": []}
    record["protocol"] = describe_protocol("WIDER FACE test", detector.protocol)
    with output.stage_files() as directory:
        wider_submission.write_submission(directory / wider_submission.ARCHIVE_NAME, detector, samples, show_progress)
        write_metrics(directory, record)
    location = f"Written to {output_path / wider_submission.ARCHIVE_NAME}{output.describe_archive()}"
    return record, "\n".join([*notes, location])


def _summarize_errors(
    analysis: ErrorAnalysis, face_groups: FaceGroups, threshold: float | None, precision: float
) -> dict[str, Any]:
    """Return the fields of `metrics.json` that depend on a score threshold."""
    if threshold is None:
        point = analysis.find_precision_point(precision) or analysis.find_best_f1_point()
        threshold = point.threshold if point else 0.0
    recalls = analysis.compute_group_recalls(threshold, face_groups.labels)
    matrix = analysis.compute_confusion_matrix(threshold)
    return {"recall_threshold": threshold, "recall_by_group": recalls} | (
        {"confusion_matrix": matrix} if matrix else {}
    )
