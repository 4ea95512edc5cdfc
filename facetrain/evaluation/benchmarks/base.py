"""The interface of a benchmark, for `eval` and for training."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from facetrain.core.sample import Sample
from facetrain.evaluation.metrics.average_precision import PrecisionRecall
from facetrain.evaluation.metrics.bootstrap import Matches
from facetrain.evaluation.predictions import Predictions
from facetrain.inference.backend_detector import BackendDetector
from facetrain.inference.backends.base import Backend

SCORE_FLOOR = 0.02  # the minimum score of a prediction


@dataclass(frozen=True)
class Curve:
    label: str
    x: np.ndarray
    y: np.ndarray


@dataclass(frozen=True)
class Score:
    """The result of `Benchmark.score`.

    Attributes:
        metrics: Fractions and counts by name.
        overall: The metric to rank models by.
        threshold: The score threshold that maximizes F1, if the benchmark has a precision-recall curve.
        curves: To plot.
        files: The curves as text, by file name.
        matches: For the bootstrap, by metric name.
        ap50_by_class: Empty unless the labels and the predictions have classes in common.
    """

    metrics: dict[str, float]
    overall: float
    threshold: float | None = None
    curves: list[Curve] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    matches: dict[str, Matches] = field(default_factory=dict)
    ap50_by_class: dict[str, float] = field(default_factory=dict)


class Benchmark(ABC):
    """Labeled images, and the protocol to score predictions on them."""

    title: str
    axis_labels = "Recall", "Precision"
    x_limit = 1.0
    samples: Sequence[Sample]
    official_image_count: int | None = None  # of the set that published figures refer to
    notes: list[str]  # caveats of the score
    problems: Sequence[str] = ()  # invalid images and labels
    size = "native"  # the default input size of a detector
    prediction_file: str  # the file that `write_predictions` writes, if it writes only one

    def create_detector(self, backend: Backend, source: dict[str, str] | None = None) -> BackendDetector:
        """Create a detector with the settings of this benchmark's protocol."""
        return BackendDetector(backend, SCORE_FLOOR, self.size, clip=self.size == "auto", source=source)

    def select_samples(self, indices: Sequence[int] | None) -> Sequence[Sample]:
        return self.samples if indices is None else [self.samples[index] for index in indices]

    def list_prediction_files(self) -> list[str]:
        """Return the names of the files that `write_predictions` writes."""
        return [self.prediction_file]

    @abstractmethod
    def score(self, predictions: Predictions, indices: Sequence[int] | None = None) -> Score:
        """Score `predictions`, which are for the samples at `indices`; by default, for all."""

    @abstractmethod
    def read_predictions(self, path: Path) -> Predictions:
        """Read files in the benchmark's format, in the order of `samples`."""

    @abstractmethod
    def write_predictions(self, predictions: Predictions, directory: Path) -> None:
        """Write files that `read_predictions(directory)` and the official tool accept."""


def format_curves(curves: dict[str, PrecisionRecall], aps: dict[str, float]) -> tuple[list[Curve], dict[str, str]]:
    """Return the `curves` and the `files` of a `Score`."""
    plotted_curves, files = [], {}
    for name, (precision, recall, thresholds) in curves.items():
        plotted_curves.append(Curve(f"{name} {aps[name]:.3f}", recall[recall > 0], precision[recall > 0]))
        rows = np.column_stack([thresholds, precision, recall]).tolist()
        lines = ("{:.6f},{:.6f},{:.6f}\n".format(*row) for row in rows)
        files[f"pr_{name}.csv"] = "threshold,precision,recall\n" + "".join(lines)
    return plotted_curves, files
