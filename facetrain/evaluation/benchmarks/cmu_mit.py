"""The CMU+MIT frontal faces, scored as the sliding-window course projects do: VOC's AP at IoU 0.3."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from facetrain.core.file_io import write_file
from facetrain.core.sample import Sample
from facetrain.datasets.public.face_crops import FaceCrops
from facetrain.datasets.public.wider_subsets import GroundTruth
from facetrain.evaluation.benchmarks.base import Benchmark, Score, format_curves
from facetrain.evaluation.metrics.average_precision import PrecisionRecall, rank_predictions
from facetrain.evaluation.metrics.bootstrap import Matches
from facetrain.evaluation.predictions import Predictions, format_block, read_block_files

MATCH_IOU_THRESHOLD, IMAGE_COUNT = 0.3, 130


class CmuMitBenchmark(Benchmark):
    """Scores `samples`, which are `dataset`'s test scenes or, if it has none, images held out of it."""

    prediction_file = "pred_cmu_mit.txt"

    def __init__(self, dataset: FaceCrops, samples: Sequence[Sample]) -> None:
        self.samples, self.notes = samples, []
        self.title = "CMU+MIT" if dataset.label_names else "Held-out crops and scenes"
        self.official_image_count = IMAGE_COUNT if dataset.label_names else None

    def score(self, predictions: Predictions, indices: Sequence[int] | None = None) -> Score:
        truths = [GroundTruth(s.boxes.astype(float), ~s.ignore[None]) for s in self.select_samples(indices)]
        ranked = rank_predictions(predictions.rows, truths, MATCH_IOU_THRESHOLD)
        is_true = ranked.is_first_match & (ranked.face_indices >= 0)
        face_counts, true_counts = np.array([len(truth.boxes) for truth in truths]), np.append(0, is_true.cumsum())
        thresholds = np.append(ranked.scores.max(initial=1), ranked.scores)
        curve = PrecisionRecall.from_counts(true_counts, np.arange(len(true_counts)), face_counts.sum(), thresholds)
        metrics = {"ap": curve.ap}
        matches = {"ap": Matches.from_scores(ranked.image_indices, ranked.scores, is_true, face_counts)}
        return Score(metrics, curve.ap, curve.best_threshold, *format_curves({"ap": curve}, metrics), matches=matches)

    def read_predictions(self, path: Path) -> Predictions:
        path = path / self.prediction_file if path.is_dir() else path
        return read_block_files(path, [path], self._list_image_names(), (5,))

    def write_predictions(self, predictions: Predictions, directory: Path) -> None:
        blocks = map(format_block, self._list_image_names(), predictions.rows)
        write_file(directory / self.prediction_file, "".join(blocks))

    def _list_image_names(self) -> list[str]:
        """File names, as in the label file; relative paths if the file names are not unique."""
        names = [sample.path.name for sample in self.samples]
        return names if len(set(map(str.casefold, names))) == len(names) else [sample.name for sample in self.samples]
