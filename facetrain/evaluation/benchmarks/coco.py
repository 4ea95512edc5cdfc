"""COCO's average precision, for users' own labels."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from facetrain.core.boxes import compute_box_areas
from facetrain.core.errors import FacetrainError
from facetrain.core.file_io import write_file
from facetrain.core.parsing import read_json
from facetrain.core.sample import Sample
from facetrain.datasets.file_index import get_stem, normalize_name
from facetrain.datasets.formats.base import DirectoryDataset
from facetrain.datasets.validation import filter_valid_samples, validate_sample
from facetrain.evaluation.benchmarks.base import Benchmark, Score, format_curves
from facetrain.evaluation.metrics.average_precision import PrecisionRecall
from facetrain.evaluation.metrics.bootstrap import THRESHOLD_COUNT, Matches
from facetrain.evaluation.metrics.coco_matching import (
    IOU_THRESHOLDS,
    RECALL_THRESHOLDS,
    REPORTED_THRESHOLDS,
    interpolate_precision,
    match_predictions,
)
from facetrain.evaluation.predictions import MAX_COORDINATE, Predictions

RankedMatches = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]  # the arguments of `Matches.from_scores`


class CocoBenchmark(Benchmark):
    """Class-agnostic AP at IoU 0.5, 0.75 and 0.5 to 0.95, and AP50 by class, with no limit on boxes per image."""

    title, size, prediction_file = "Your labels", "auto", "predictions.json"

    def __init__(self, dataset: DirectoryDataset, samples: Sequence[Sample]) -> None:
        self.image_ids, self.category_ids = dataset.image_ids, dataset.category_ids
        self.dataset_images = dataset.file_index.images
        valid_samples, problems = filter_valid_samples(samples)
        valid_by_name = {sample.name: sample for sample in valid_samples}
        repaired_samples = (_repair_sample(sample, valid_by_name.get(sample.name)) for sample in samples)
        self.samples, self.problems = list(filter(None, repaired_samples)), [*dataset.problems, *problems]
        if all(sample.ignore.all() for sample in self.samples):
            raise FacetrainError(f"no image to score has a valid face; {(self.problems or ['check the labels'])[0]}")
        self.notes = list(dataset.notes)
        if self.problems:
            self.notes.append(f"{len(self.problems)} images or labels are invalid; `facetrain inspect` lists them.")

    def score(self, predictions: Predictions, indices: Sequence[int] | None = None) -> Score:
        samples = self.select_samples(indices)
        ranked = self._match_images(samples, predictions.rows, IOU_THRESHOLDS)
        precision, thresholds = np.stack(list(map(_interpolate_precision, ranked)), axis=1)
        metrics = {name: float(precision[index].mean()) for name, index in REPORTED_THRESHOLDS.items()}
        metrics["ap"] = float(precision.mean())
        curves = {
            name: PrecisionRecall(precision[index], RECALL_THRESHOLDS * (precision[index] > 0), thresholds[index])
            for name, index in REPORTED_THRESHOLDS.items()
        }
        matches = {name: Matches.from_scores(*ranked[index]) for name, index in REPORTED_THRESHOLDS.items()}
        ap50_by_class = {}
        for name, class_matches in self._match_classes(samples, predictions).items():
            ap50_by_class[name] = float(_interpolate_precision(class_matches)[0].mean())
            matches[name_class_metric(name)] = Matches.from_scores(*class_matches)
        if ap50_by_class:
            metrics["map50"] = sum(ap50_by_class.values()) / len(ap50_by_class)
        return Score(
            metrics,
            metrics.get("map50", metrics["ap50"]),
            _select_threshold(ranked[0]),
            *format_curves(curves, metrics),
            matches=matches,
            ap50_by_class=ap50_by_class,
        )

    def _match_images(
        self, samples: Sequence[Sample], rows_by_image: Sequence[np.ndarray], iou_thresholds: np.ndarray
    ) -> list[RankedMatches]:
        """Return, for each of `iou_thresholds`, the predictions that are not ignored, by descending score."""
        parts = []
        for image_index, (sample, rows) in enumerate(zip(samples, rows_by_image, strict=True)):
            rows = rows[np.argsort(-rows[:, 4], kind="stable")]
            faces, regions = sample.boxes[~sample.ignore], sample.boxes[sample.ignore]
            face_indices, is_ignored = match_predictions(rows, faces, regions, iou_thresholds)
            parts.append((np.full(len(rows), image_index), rows[:, 4], face_indices >= 0, is_ignored))
        image_indices, scores, is_true, is_ignored = (np.concatenate(part, -1) for part in zip(*parts, strict=True))
        image_ids = np.array([self.image_ids.get(sample.name, sample.name) for sample in samples])
        _, ranks = np.unique(image_ids.astype(str) if image_ids.dtype == object else image_ids, return_inverse=True)
        order = np.lexsort((ranks[image_indices], -scores))  # COCOeval breaks ties in score by image id
        face_counts = np.array([np.count_nonzero(~sample.ignore) for sample in samples])
        orders = (order[~flags[order]] for flags in is_ignored)
        return [(image_indices[o], scores[o], flags[o], face_counts) for o, flags in zip(orders, is_true, strict=True)]

    def _match_classes(self, samples: Sequence[Sample], predictions: Predictions) -> dict[str, RankedMatches]:
        """Match each labeled class at IoU 0.5. A face of unknown class is an ignored region in every class."""
        predicted_ids, matches = predictions.map_classes(samples[0]), {}
        for class_id, name in enumerate(samples[0].class_names if (predicted_ids >= 0).any() else ()):
            class_samples = [_select_class(sample, class_id) for sample in samples]
            rows = [
                rows[(class_ids == predicted_ids[class_id]) & (class_ids >= 0)]
                for rows, class_ids in zip(predictions.rows, predictions.class_ids, strict=True)
            ]
            if not all(sample.ignore.all() for sample in class_samples):
                (matches[name],) = self._match_images(class_samples, rows, IOU_THRESHOLDS[:1])
        return matches

    def read_predictions(self, path: Path) -> Predictions:
        """Entries of the data set's other images are skipped, so one file serves every split.

        Classes come from `category_name`, or else from `category_id` if the entries use several of the set's ids.
        """
        path = path / self.prediction_file if path.is_dir() else path
        rows_by_name: dict[str, list[list[float]]] = {sample.name: [] for sample in self.samples}
        known_images = {*self.dataset_images, *rows_by_name}
        names_by_id = self._index_by_id(self.dataset_images) | self._index_by_id(list(rows_by_name))
        classes_by_id = {_format_id(category_id): name for name, category_id in self.category_ids.items()}
        entries, class_indices, has_names = read_json(path), dict[str, int](), False
        for index, entry in enumerate(entries if isinstance(entries, list) else [{}]):
            try:
                x, y, width, height, score = map(float, (*entry["bbox"], entry["score"]))
                name = entry.get("file_name")
                name = name if name in known_images else names_by_id.get(_format_id(entry.get("image_id")))
            except (KeyError, TypeError, ValueError, OverflowError) as error:
                raise FacetrainError(
                    f"{path}: entry {index} needs an image_id, a bbox of four numbers and a score"
                ) from error
            if name is None:
                raise FacetrainError(
                    f"{path}: entry {index} has image_id {entry.get('image_id')}, which identifies no single image "
                    "of the data set; check that the predictions are for this data set"
                )
            if not all(abs(value) < MAX_COORDINATE for value in (x, y, width, height, score)):
                raise FacetrainError(f"{path}: entry {index} has a value that is NaN or out of range; correct it")
            has_names |= "category_name" in entry
            class_name = entry.get("category_name", classes_by_id.get(_format_id(entry.get("category_id"))))
            class_id = (
                class_indices.setdefault(normalize_name(str(class_name)), len(class_indices)) if class_name else -1
            )
            if name in rows_by_name:
                rows_by_name[name].append([x, y, width, height, score, class_id])
        if entries and not any(rows_by_name.values()):
            raise FacetrainError(f"{path} has entries only for images that are not scored; choose theirs with --split")
        tables = [np.array(rows).reshape(-1, 6) for rows in rows_by_name.values()]
        predictions = Predictions([table[:, :5] for table in tables])
        if not has_names and len(class_indices) < 2:
            return predictions
        return Predictions(predictions.rows, [table[:, 5].astype(int) for table in tables], tuple(class_indices))

    def _index_by_id(self, names: Sequence[str]) -> dict[str, str | None]:
        """Return each image's name by its id, or else by its stem; None for a key that several images share."""
        index: dict[str, str | None] = {}
        for keys in (map(get_stem, names), (self.image_ids.get(name, name) for name in names)):
            groups = defaultdict(list)
            for key, name in zip(keys, names, strict=True):
                groups[_format_id(key)].append(name)
            index |= {key: group[0] if len(group) == 1 else None for key, group in groups.items()}
        return index

    def write_predictions(self, predictions: Predictions, directory: Path) -> None:
        """A class that has no id in the labels gets the category id -1."""
        category_ids = {normalize_name(name): value for name, value in self.category_ids.items()}
        categories = [
            {"category_id": category_ids.get(normalize_name(name), -1), "category_name": name}
            for name in predictions.class_names
        ]
        categories.append({"category_id": next(iter(category_ids.values()), 1)})  # at index -1, for no class
        class_ids = predictions.class_ids or [np.full(len(rows), -1) for rows in predictions.rows]
        entries = [
            {"image_id": self.image_ids.get(sample.name, sample.name), "file_name": sample.name}
            | categories[class_id]
            | {"bbox": box, "score": score}
            for sample, rows, image_class_ids in zip(self.samples, predictions.rows, class_ids, strict=True)
            for (*box, score), class_id in zip(rows.tolist(), image_class_ids, strict=True)
        ]
        write_file(directory / self.prediction_file, json.dumps(entries))


def name_class_metric(class_name: str) -> str:
    return f"ap50({class_name})"


def _repair_sample(sample: Sample, valid_sample: Sample | None) -> Sample | None:
    """Return what to score. An unreadable image stays, with its faces missed; one labeled at another size does not.

    If boxes are removed, the attribute `face_index` keeps the indices that the others have in the labels.
    """
    if valid_sample and len(valid_sample.boxes) == len(sample.boxes):
        return valid_sample
    sample = replace(sample, attributes=sample.attributes | {"face_index": np.arange(len(sample.boxes))})
    if validate_sample(replace(sample, size=None))[0]:
        return validate_sample(sample)[0]
    return sample.select(compute_box_areas(sample.boxes) > 0)


def _select_class(sample: Sample, class_id: int) -> Sample:
    class_ids = np.full(len(sample.boxes), -1) if sample.class_ids is None else sample.class_ids
    return replace(sample, ignore=sample.ignore | (class_ids < 0)).select((class_ids == class_id) | (class_ids < 0))


def _format_id(value: object) -> str:
    """Return one key for the ids 1, 1.0 and "1"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _interpolate_precision(matches: RankedMatches) -> tuple[np.ndarray, np.ndarray]:
    _, scores, is_true, face_counts = matches
    return interpolate_precision(scores, is_true, face_counts.sum())


def _select_threshold(matches: RankedMatches) -> float | None:
    _, scores, is_true, face_counts = matches
    thresholds = np.linspace(1, 0, THRESHOLD_COUNT + 1)
    true_counts, counts = (np.searchsorted(-values, -thresholds, "right") for values in (scores[is_true], scores))
    return PrecisionRecall.from_counts(true_counts, counts, face_counts.sum(), thresholds).best_threshold
