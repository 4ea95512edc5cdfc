"""The WIDER FACE benchmark: Easy, Medium and Hard if their lists are available, else AP over all faces."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from facetrain.core.boxes import compute_box_sizes
from facetrain.core.errors import FacetrainError
from facetrain.core.file_io import locate_file, name_write_errors
from facetrain.core.sample import Sample, create_missing_landmarks
from facetrain.datasets.public import wider_subsets
from facetrain.datasets.public.text_records import read_blocks
from facetrain.datasets.public.wider import WiderFace
from facetrain.datasets.public.wider_subsets import SUBSETS, GroundTruth, get_image_key
from facetrain.evaluation.benchmarks.base import Benchmark, Score, format_curves
from facetrain.evaluation.metrics.average_precision import compute_wider_curves
from facetrain.evaluation.predictions import Predictions, format_block, parse_block


class WiderBenchmark(Benchmark):
    """Scores `samples`, which are `dataset`'s validation split or images held out of its training split."""

    def __init__(
        self, dataset: WiderFace, samples: Sequence[Sample], official_truths: dict[str, GroundTruth] | None = None
    ) -> None:
        self.samples, self.notes = samples, []
        if official_truths is None and not dataset.demo and wider_subsets.has_official_names(s.name for s in samples):
            official_truths = self._load_official_truths(dataset)
        truths_by_key = {name.casefold(): truth for name, truth in (official_truths or {}).items()}
        unlisted_names = [sample.name for sample in samples if get_image_key(sample.name) not in truths_by_key]
        if not unlisted_names:
            self.title, self.subsets = "WIDER FACE", list(SUBSETS)
            self.official_image_count = wider_subsets.VALIDATION_IMAGE_COUNT
            self.truths = [truths_by_key[get_image_key(sample.name)] for sample in samples]
            return
        self.truths = list(map(_convert_to_truth, samples))
        self.title, self.subsets = ("Demo scenes", ["demo_ap"]) if dataset.demo else ("All faces", ["ap_all"])
        if dataset.demo:
            self.notes.append("DEMO data: composed scenes. This is not WIDER FACE AP.")
        elif not self.notes:
            self.notes.append(
                f"ap_all is AP over all faces: {unlisted_names[0]} is not in WIDER's Easy, Medium and Hard lists."
            )

    @classmethod
    def open(cls, root: Path | None, images: bool) -> "WiderBenchmark":
        """Open the validation split of `root`."""
        dataset = WiderFace(root)
        return cls(dataset, dataset.read_samples("val", images))

    @classmethod
    def open_subsets(cls, dataset: WiderFace, root: Path | None) -> "WiderBenchmark | None":
        """Open, without images, a directory that has the `.mat` files and no label files; None for any other."""
        directory = None if dataset.store.has_part("wider_face_split") else wider_subsets.find_subsets(dataset.store)
        if not (directory and (root is None or directory.is_relative_to(dataset.store.search_directories[0]))):
            return None
        truths = wider_subsets.read_subsets(directory)
        return cls(dataset, [_convert_to_sample(f"{stem}.jpg", truth) for stem, truth in truths.items()], truths)

    def _load_official_truths(self, dataset: WiderFace) -> dict[str, GroundTruth] | None:
        directory = wider_subsets.find_subsets(dataset.store)
        reason = "downloading is off; `eval` fetches them with -o data.download=true"
        if directory is None and dataset.store.download:
            try:
                directory = wider_subsets.fetch_subsets()
            except FacetrainError as error:
                reason = str(error)
        if directory is None:
            expected_directory = dataset.store.search_directories[0] / "eval_tools" / "ground_truth"
            self.notes.append(
                "ap_all is AP over all faces, not Easy, Medium or Hard. Those need wider_{easy,medium,hard}_val.mat "
                f"from WIDER's eval_tools.zip in {expected_directory}; {reason}."
            )
        return wider_subsets.read_subsets(directory) if directory else None

    def score(self, predictions: Predictions, indices: Sequence[int] | None = None) -> Score:
        truths = self.truths if indices is None else [self.truths[index] for index in indices]
        subsets = dict(zip(self.subsets, compute_wider_curves(predictions.rows, truths), strict=True))
        curves = {name: curve for name, (curve, _) in subsets.items()}
        metrics = {name: curve.ap for name, curve in curves.items()}
        return Score(
            metrics,
            sum(metrics.values()) / len(metrics),
            curves.get("medium", curves[self.subsets[0]]).best_threshold,
            *format_curves(curves, metrics),
            matches={name: matches for name, (_, matches) in subsets.items()},
        )

    def read_predictions(self, path: Path) -> Predictions:
        if not path.is_dir():
            raise FacetrainError(f"{path} is not a directory; WIDER predictions are a directory of <event>/<image>.txt")
        return Predictions([_read_prediction_file(locate_file(path, name)) for name in self.list_prediction_files()])

    def write_predictions(self, predictions: Predictions, directory: Path) -> None:
        for name, sample, rows in zip(self.list_prediction_files(), self.samples, predictions.rows, strict=True):
            with name_write_errors(path := directory / name):  # `write_file` would call fsync 3,226 times
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(format_block(sample.name, rows), encoding="utf-8")

    def list_prediction_files(self) -> list[str]:
        return name_prediction_files([sample.name for sample in self.samples])


def name_prediction_files(image_names: Sequence[str]) -> list[str]:
    """Replace each suffix with .txt; or append .txt, if two names differ only in their suffix."""
    names = [f"{wider_subsets.get_image_stem(name)}.txt" for name in image_names]
    return names if len(set(names)) == len(names) else [f"{name}.txt" for name in image_names]


def _read_prediction_file(path: Path) -> np.ndarray:
    if not path.exists():
        raise FacetrainError(f"{path} is missing; write a file with a count of 0 for an image without detections")
    blocks = read_blocks(path)
    if len(blocks) > 1:
        raise FacetrainError(f"{path} holds {len(blocks)} records; write one image in each file")
    return parse_block(blocks[0], (5,)) if blocks else np.zeros((0, 5))


def _convert_to_truth(sample: Sample) -> GroundTruth:
    sample = sample.select(np.isfinite(sample.boxes).all(axis=1))
    is_counted = ~sample.ignore & (compute_box_sizes(sample.boxes) > 0).all(axis=1)
    return GroundTruth(sample.boxes.astype(float), is_counted[None])


def _convert_to_sample(name: str, truth: GroundTruth) -> Sample:
    landmarks = create_missing_landmarks(len(truth.boxes))
    return Sample(name, Path(name), truth.boxes.astype(np.float32), landmarks, ~truth.counted[-1])
