"""Running a detector on a benchmark, and recording the result with its protocol."""

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from facetrain.core.detections import Detections
from facetrain.core.errors import FacetrainError
from facetrain.core.file_io import write_file
from facetrain.core.image_io import read_image
from facetrain.core.parallel import thread_map
from facetrain.core.sample import Sample
from facetrain.evaluation.benchmarks.base import Benchmark, Score
from facetrain.evaluation.detection_records import find_records_file, read_detection_records
from facetrain.evaluation.metrics.bootstrap import write_matches
from facetrain.evaluation.metrics.landmarks import compute_landmark_metrics
from facetrain.evaluation.metrics.masks import compute_mask_metrics
from facetrain.evaluation.predictions import Predictions
from facetrain.evaluation.reporting.plots import plot_curves
from facetrain.inference.detector import Detector
from facetrain.storage.run_directory import RunDirectory
from facetrain.version import __version__

log = logging.getLogger(__name__)
log.addHandler(logging.NullHandler())  # else `logging` prints the warnings of a Python API call to standard error

PredictionOrError = Detections | FacetrainError  # an image's detections, or the error from reading it


@dataclass(frozen=True)
class EvaluationResult:
    """The score on all samples of a benchmark, and the settings that produced it."""

    benchmark: Benchmark
    predictions: Predictions
    score: Score
    protocol: dict[str, Any]
    unreadable_images: list[str] = field(default_factory=list)
    has_landmarks: bool = False  # in the predictions

    @property
    def partial(self) -> bool:
        return self.benchmark.official_image_count not in (None, len(self.benchmark.samples))

    @property
    def title(self) -> str:
        title, image_count = self.benchmark.title, len(self.benchmark.samples)
        if self.partial:
            return f"PARTIAL {title}: {image_count} of {self.benchmark.official_image_count} images"
        return f"{title}, {image_count} images"

    @property
    def notes(self) -> list[str]:
        notes, sample = list(self.benchmark.notes), self.benchmark.samples[0]
        if self.partial:
            notes.append(f"{self.title}. Do not compare this with published figures.")
        if self.unreadable_images:
            notes.append(f"{len(self.unreadable_images)} images could not be read; their faces count as missed.")
        class_ids = zip(sample.class_names, self.predictions.map_classes(sample), strict=True)
        if self.predictions.class_names and (names := [name for name, class_id in class_ids if class_id < 0]):
            predicted_names = ", ".join(self.predictions.class_names)
            notes.append(f"The predicted classes ({predicted_names}) do not include the labels' {', '.join(names)}.")
        return notes

    def format_summary(self) -> str:
        lines = [f"{self.title}: {format_metrics(self.score.metrics)}"]
        lines += [f"ap50 by class: {format_metrics(self.score.ap50_by_class)}"] if self.score.ap50_by_class else []
        return "\n".join([*lines, *self.notes])

    def to_record(self) -> dict[str, Any]:
        """Return the content of `metrics.json`."""
        return {
            **self.score.metrics,
            **({"ap50_by_class": self.score.ap50_by_class} if self.score.ap50_by_class else {}),
            "images": len(self.benchmark.samples),
            "partial": self.partial,
            "notes": self.notes,
            "unreadable": self.unreadable_images,
            "problems": list(self.benchmark.problems),
            "protocol": describe_protocol(self.benchmark.title, self.protocol),
        }

    def save(self, directory: Path, **extra_fields: Any) -> None:
        """Write the curves, the matches, the plot and, last, `metrics.json` with `extra_fields` added."""
        run, benchmark = RunDirectory(directory), self.benchmark
        for name, text in self.score.files.items():
            write_file(directory / name, text)
        if self.score.matches:
            write_matches(run.matches, self.score.matches, [sample.name for sample in benchmark.samples])
        plot_curves(run.curve_plot, self.title, benchmark.axis_labels, benchmark.x_limit, self.score.curves)
        write_metrics(directory, self.to_record() | extra_fields)


def describe_protocol(benchmark_title: str, settings: dict[str, Any]) -> dict[str, Any]:
    return {"benchmark": benchmark_title, "facetrain": __version__} | settings


def write_metrics(directory: Path, record: dict[str, Any]) -> None:
    write_file(RunDirectory(directory).metrics, json.dumps(record, indent=2) + "\n")


def format_metrics(metrics: dict[str, float]) -> str:
    return "  ".join(f"{name} {value if isinstance(value, int) else f'{value:.4f}'}" for name, value in metrics.items())


def predict_samples(detector: Detector, samples: Sequence[Sample]) -> Iterator[PredictionOrError]:
    """Yield the outcome of each sample, in order."""

    def predict_sample(sample: Sample) -> PredictionOrError:
        try:
            image = read_image(sample.path)
        except FacetrainError as error:
            return error
        return detector.detect(image)

    return thread_map(predict_sample, samples, detector.workers)


def track_progress[Item](items: Iterable[Item], image_count: int, is_enabled: bool) -> Iterable[Item]:
    """Show a progress bar on a terminal, if `is_enabled` or the log level is INFO."""
    from tqdm import tqdm

    is_enabled |= log.isEnabledFor(logging.INFO)
    return tqdm(items, "Detecting", image_count, unit="image", leave=False, disable=None if is_enabled else True)


def score_predictions(
    benchmark: Benchmark,
    outcomes: Sequence[PredictionOrError],
    indices: Sequence[int],
    class_names: Sequence[str] | None = None,
) -> tuple[Predictions, Score]:
    """Score the `outcomes` of the samples at `indices`. An unreadable image has no detections.

    `class_names` are the detector's. Default: the labels', as for a model that is trained on this data set.
    """
    detections = [outcome if isinstance(outcome, Detections) else Detections.empty() for outcome in outcomes]
    class_names = benchmark.samples[0].class_names if class_names is None else class_names
    predictions = Predictions.from_detections(detections, class_names)
    score = benchmark.score(predictions, indices)
    samples = benchmark.select_samples(indices)
    metrics = score.metrics | compute_landmark_metrics(samples, detections) | compute_mask_metrics(samples, detections)
    return predictions, replace(score, metrics=metrics)


def evaluate_detector(detector: Detector, benchmark: Benchmark, show_progress: bool = False) -> EvaluationResult:
    """Run `detector` on every image of `benchmark`, and score it."""
    outcomes = track_progress(predict_samples(detector, benchmark.samples), len(benchmark.samples), show_progress)
    return _build_result(benchmark, list(outcomes), detector.class_names, detector.protocol)


def evaluate_files(path: Path, benchmark: Benchmark) -> EvaluationResult:
    """Score predictions in the benchmark's own format, or the records of `facetrain detect`."""
    protocol = {"predictions": str(path)}
    if records_path := find_records_file(path):
        return _build_result(benchmark, *read_detection_records(records_path, benchmark.samples), protocol)
    predictions = benchmark.read_predictions(path)
    return EvaluationResult(benchmark, predictions, benchmark.score(predictions), protocol)


def _build_result(
    benchmark: Benchmark, outcomes: Sequence[PredictionOrError], class_names: Sequence[str], protocol: dict[str, Any]
) -> EvaluationResult:
    pairs = zip(benchmark.samples, outcomes, strict=True)
    errors = {sample.name: outcome for sample, outcome in pairs if isinstance(outcome, FacetrainError)}
    if len(errors) == len(outcomes):
        raise FacetrainError(f"no image of the benchmark can be read: {outcomes[0]}")
    for error in errors.values():
        log.warning("%s", error)
    predictions, score = score_predictions(benchmark, outcomes, range(len(outcomes)), class_names)
    has_landmarks = any(isinstance(outcome, Detections) and outcome.landmarks is not None for outcome in outcomes)
    return EvaluationResult(benchmark, predictions, score, protocol, list(errors), has_landmarks)
