"""The FDDB benchmark: discrete and continuous ROC curves, in the format of the official tool."""

import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from facetrain.core.file_io import write_file
from facetrain.core.image_io import read_image_size
from facetrain.core.sample import Sample
from facetrain.datasets.public import fddb
from facetrain.evaluation.benchmarks.base import Benchmark, Curve, Score
from facetrain.evaluation.metrics.fddb_overlap import compute_pixel_iou
from facetrain.evaluation.predictions import Predictions, format_block, read_block_files

REPORTED_FALSE_POSITIVES = 1000
MATCH_IOU_THRESHOLD = 0.5


class FddbBenchmark(Benchmark):
    """All available folds, concatenated and scored once."""

    title, official_image_count = "FDDB", fddb.IMAGE_COUNT
    axis_labels, x_limit = ("False positives", "True positive rate"), 2000.0
    prediction_file = "pred_fddb_res.txt"

    def __init__(self, samples: Sequence[Sample]) -> None:
        self.samples, self.notes = samples, []

    def score(self, predictions: Predictions, indices: Sequence[int] | None = None) -> Score:
        samples = self.select_samples(indices)
        increments = np.concatenate(
            [_compute_increments(*pair) for pair in zip(samples, predictions.rows, strict=True)]
        )
        thresholds, threshold_indices = np.unique(increments[:, 0], return_inverse=True)
        counts, true_counts, iou_sums = (
            np.bincount(threshold_indices, weights, len(thresholds))[::-1].cumsum()[::-1]
            for weights in (None, *increments[:, 1:].T)
        )
        if not all(map(len, predictions.rows)):  # the official tool then adds a threshold that no score reaches
            thresholds = np.append(thresholds, sys.float_info.max)
            counts, true_counts, iou_sums = (np.append(values, 0) for values in (counts, true_counts, iou_sums))
        face_count = max(1, sum(len(sample.boxes) for sample in samples))
        false_counts = (counts - true_counts).round().astype(int)
        return _create_score(true_counts / face_count, iou_sums / face_count, false_counts, thresholds)

    def read_predictions(self, path: Path) -> Predictions:
        """`path` is a file, or a directory with `prediction_file` or with a `fold-NN-out.txt` for each fold."""
        file = path / self.prediction_file if path.is_dir() else path
        files = sorted(path.glob("*fold*.[tT][xX][tT]")) if path.is_dir() and not file.exists() else [file]
        return read_block_files(path, files, [sample.name for sample in self.samples], (5, 6))

    def write_predictions(self, predictions: Predictions, directory: Path) -> None:
        blocks = map(format_block, (sample.name for sample in self.samples), predictions.rows)
        write_file(directory / self.prediction_file, "".join(blocks))


def _compute_increments(sample: Sample, rows: np.ndarray) -> np.ndarray:
    """Return `[N, 3]`: each score, and the true positives and IoU that its row adds to the optimal assignment."""
    from scipy.optimize import linear_sum_assignment

    rows = rows[np.argsort(-rows[:, -1], kind="stable")]
    increments = np.zeros((len(rows), 3))
    increments[:, 0] = rows[:, -1]
    if not len(rows):
        return increments
    ious = compute_pixel_iou(sample.attributes["ellipse"], rows, read_image_size(sample.path))
    overlapping_indices = np.flatnonzero(ious.any(axis=0))  # no other row can change the assignment
    ious, true_count, iou_sum = ious[:, overlapping_indices], 0, 0.0
    for row_count, row_index in enumerate(overlapping_indices.tolist(), 1):
        assigned_ious = ious[linear_sum_assignment(ious[:, :row_count], maximize=True)].tolist()
        previous = true_count, iou_sum
        true_count, iou_sum = sum(iou > MATCH_IOU_THRESHOLD for iou in assigned_ious), sum(assigned_ious)
        increments[row_index, 1:] = true_count - previous[0], iou_sum - previous[1]
    return increments


def _create_score(
    discrete: np.ndarray, continuous: np.ndarray, false_counts: np.ndarray, thresholds: np.ndarray
) -> Score:
    """All arrays are in ascending threshold order."""
    indices = np.flatnonzero(false_counts <= REPORTED_FALSE_POSITIVES)
    discrete_rate, continuous_rate = (
        float(rates[indices[0]]) if len(indices) else 0.0 for rates in (discrete, continuous)
    )
    lines = list(zip(discrete.tolist(), continuous.tolist(), false_counts.tolist(), thresholds.tolist(), strict=True))
    return Score(
        {
            "dist_roc": discrete_rate,
            "cont_roc": continuous_rate,
            "dist_roc_end": float(discrete[0]),
            "cont_roc_end": float(continuous[0]),
            "false_positives_end": int(false_counts[0]),
        },
        overall=discrete_rate,
        curves=[
            Curve(f"discrete {discrete_rate:.3f} at {REPORTED_FALSE_POSITIVES}", false_counts, discrete),
            Curve(f"continuous {continuous_rate:.3f} at {REPORTED_FALSE_POSITIVES}", false_counts, continuous),
        ],
        files={
            "DiscROC.txt": "".join(f"{rate:g} {count} {threshold:g}\n" for rate, _, count, threshold in lines),
            "ContROC.txt": "".join(f"{rate:g} {count}\n" for _, rate, count, _ in lines),
        },
    )
