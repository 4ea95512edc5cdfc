"""Matched faces and false positives at IoU 0.5: operating points, recall by group and the confusion matrix."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypedDict

import numpy as np

from facetrain.core.boxes import compute_box_sizes, convert_from_xywh, find_best_matches
from facetrain.core.errors import FacetrainError
from facetrain.core.sample import Sample
from facetrain.evaluation.metrics.average_precision import MATCH_IOU_THRESHOLD
from facetrain.evaluation.metrics.coco_matching import match_predictions
from facetrain.evaluation.metrics.intervals import compute_recall_interval
from facetrain.evaluation.predictions import Predictions
from facetrain.evaluation.reporting.tables import escape_markdown, format_markdown_table

HEIGHT_BOUNDS = (16, 32, 64, 128, 256, 512)
HEIGHT_NAMES = ("under 16", *(f"{low} to {2 * low}" for low in HEIGHT_BOUNDS[:-1]), "512 and over")
WIDER_ATTRIBUTES = {
    "blur": ("clear", "some", "heavy"),
    "occlusion": ("none", "partial", "heavy"),
    "pose": ("typical", "atypical"),
    "illumination": ("normal", "extreme"),
}


class OperatingPoint(NamedTuple):
    threshold: float
    precision: float
    recall: float
    false_positive_count: int


class GroupRecall(TypedDict):
    """`low` and `high` bound the 95% confidence interval of `recall`."""

    faces: int
    images: int
    median_height: float
    recall: float
    low: float
    high: float


RecallByGroup = dict[str, dict[str, GroupRecall]]  # by attribute, then by its value


class ConfusionMatrix(TypedDict):
    """`counts[label][prediction]` has one more row for false positives, and one more column for missed faces."""

    classes: list[str]
    counts: list[list[int]]


class BoxTable(NamedTuple):
    """Boxes of all images. For a face, the score and the class are those of its matched prediction, or -inf and -1."""

    image_indices: np.ndarray
    boxes: np.ndarray
    scores: np.ndarray
    predicted_class_ids: np.ndarray
    best_ious: np.ndarray  # of a face with any prediction; of a false positive with any face


@dataclass(frozen=True)
class ErrorAnalysis:
    """Every labeled face and every false positive, matched without regard to class."""

    samples: Sequence[Sample]
    predictions: Predictions
    faces: BoxTable
    false_positives: BoxTable

    @classmethod
    def match(cls, samples: Sequence[Sample], predictions: Predictions) -> "ErrorAnalysis":
        if any(rows.shape[1] != 5 for rows in predictions.rows):
            raise FacetrainError("--report and --groups need boxes, and these predictions are ellipses; omit them")
        pairs = [_match_image(index, sample, predictions) for index, sample in enumerate(samples)]
        tables = (BoxTable(*map(np.concatenate, zip(*parts, strict=True))) for parts in zip(*pairs, strict=True))
        return cls(samples, predictions, *tables)

    @cached_property
    def _curve(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The scores of true positives, descending, with the cumulative true and false positive counts."""
        true_keys = np.sort(-self.faces.scores[np.isfinite(self.faces.scores)])
        keys, false_keys = np.unique(true_keys), np.sort(-self.false_positives.scores)
        return -keys, np.searchsorted(true_keys, keys, "right"), np.searchsorted(false_keys, keys, "right")

    def _get_point(self, index: int) -> OperatingPoint:
        threshold, true_count, false_count = (column[index].item() for column in self._curve)
        precision, recall = true_count / (true_count + false_count), true_count / len(self.faces.scores)
        return OperatingPoint(threshold, precision, recall, false_count)

    def find_precision_point(self, min_precision: float) -> OperatingPoint | None:
        """Return the point with the highest recall among those that reach `min_precision`."""
        _, true_counts, false_counts = self._curve
        indices = np.flatnonzero(true_counts >= min_precision * (true_counts + false_counts) - 1e-9)
        return self._get_point(int(indices[-1])) if len(indices) else None

    def find_best_f1_point(self) -> OperatingPoint | None:
        _, true_counts, false_counts = self._curve
        f1 = 2 * true_counts / (true_counts + false_counts + len(self.faces.scores))
        return self._get_point(int(f1.argmax())) if len(f1) else None

    @cached_property
    def _is_counted(self) -> np.ndarray:
        return np.concatenate([_find_counted_faces(sample) for sample in self.samples])

    def _gather_face_values(self, arrays: Sequence[np.ndarray | None]) -> np.ndarray:
        """Convert one array for each sample to one value for each row of `faces`. None gives -1."""
        pairs = zip(arrays, self.samples, strict=True)
        values = [np.full(len(sample.boxes), -1) if array is None else array for array, sample in pairs]
        return np.concatenate(values)[self._is_counted]

    def compute_group_recalls(self, threshold: float, labels: Mapping[str, np.ndarray]) -> RecallByGroup:
        """Return recall by height, by the WIDER attributes that the samples have, and by `FaceGroups.labels`."""
        heights, is_detected = compute_box_sizes(self.faces.boxes)[:, 1], self.faces.scores >= threshold
        groupings: dict[str, tuple[np.ndarray, Sequence[str]]] = {
            "height in pixels": (np.searchsorted(HEIGHT_BOUNDS, heights, "right"), HEIGHT_NAMES)
        }
        for attribute, names in WIDER_ATTRIBUTES.items():
            groupings[attribute] = self._gather_face_values([s.attributes.get(attribute) for s in self.samples]), names
        for attribute, values in labels.items():
            unique_values, group_ids = np.unique(values[self._is_counted], return_inverse=True)
            groupings[attribute] = group_ids, unique_values.tolist()

        recalls: RecallByGroup = {}
        for attribute, (group_ids, group_names) in groupings.items():
            for group_id, name in enumerate(group_names):
                if name and (mask := group_ids == group_id).any():
                    low, high = compute_recall_interval(is_detected[mask], self.faces.image_indices[mask])
                    recalls.setdefault(attribute, {})[name] = {
                        "faces": int(mask.sum()),
                        "images": len(np.unique(self.faces.image_indices[mask])),
                        "median_height": float(np.median(heights[mask])),
                        "recall": float(is_detected[mask].mean()),
                        "low": low,
                        "high": high,
                    }
        return recalls

    def compute_confusion_matrix(self, threshold: float) -> ConfusionMatrix | None:
        """None unless labels and predictions have a class in common. Boxes of unknown class are excluded."""
        predicted_ids, classes = self.predictions.map_classes(self.samples[0]), list(self.samples[0].class_names)
        if not (predicted_ids >= 0).any():
            return None
        order = predicted_ids.tolist() + sorted(set(range(len(self.predictions.class_names))) - set(predicted_ids))
        classes += [self.predictions.class_names[class_id] for class_id in order[len(classes) :]]
        columns = np.array([*map(order.index, range(len(self.predictions.class_names))), -1])  # -1 maps to -1
        false_ids = self.false_positives.predicted_class_ids[self.false_positives.scores >= threshold]
        face_rows = self._gather_face_values([sample.class_ids for sample in self.samples])
        face_columns = np.where(self.faces.scores >= threshold, columns[self.faces.predicted_class_ids], len(classes))
        cells = np.hstack([[face_rows, face_columns], [np.full(len(false_ids), len(classes)), columns[false_ids]]])
        counts = np.zeros((len(classes) + 1, len(classes) + 1), int)
        np.add.at(counts, tuple(cells[:, (cells >= 0).all(axis=0)]), 1)
        return {"classes": classes, "counts": counts.tolist()}


def format_group_recalls(recalls: RecallByGroup, threshold: float) -> str:
    header = ["Attribute", "Group", "Faces", "Median height", f"Recall at {threshold:g}", "95% interval"]
    cell_formats = "{faces:,}", "{median_height:.0f}", "{recall:.3f}", "{low:.3f} to {high:.3f}"
    rows = [
        [escape_markdown(attribute), escape_markdown(name), *(cell.format_map(group) for cell in cell_formats)]
        for attribute, groups in recalls.items()
        for name, group in groups.items()
    ]
    return format_markdown_table(header, rows)


def _find_counted_faces(sample: Sample) -> np.ndarray:
    return ~sample.ignore & (compute_box_sizes(sample.boxes) > 0).all(axis=1) & np.isfinite(sample.boxes).all(axis=1)


def _match_image(image_index: int, sample: Sample, predictions: Predictions) -> tuple[BoxTable, BoxTable]:
    """Return the faces and the false positives of one image, under COCO's greedy matching."""
    order = np.argsort(-predictions.rows[image_index][:, 4], kind="stable")
    rows = predictions.rows[image_index][order]
    class_ids = predictions.class_ids[image_index][order] if predictions.class_ids else np.full(len(rows), -1)
    boxes, faces = convert_from_xywh(rows), sample.boxes[_find_counted_faces(sample)]
    box_ious, face_ious = np.zeros(len(boxes)), np.zeros(len(faces))
    if len(boxes) and len(faces):
        box_ious, face_ious = find_best_matches(boxes, faces)[1], find_best_matches(faces, boxes)[1]
    regions, iou_thresholds = sample.boxes[sample.ignore], np.array([MATCH_IOU_THRESHOLD])
    (face_indices,), (is_ignored,) = match_predictions(rows, faces, regions, iou_thresholds)
    is_true, is_false = face_indices >= 0, (face_indices < 0) & ~is_ignored
    face_scores, face_class_ids = np.full(len(faces), -np.inf), np.full(len(faces), -1)
    face_scores[face_indices[is_true]], face_class_ids[face_indices[is_true]] = rows[is_true, 4], class_ids[is_true]
    box_columns = np.full(len(rows), image_index), boxes, rows[:, 4], class_ids, box_ious
    return (
        BoxTable(np.full(len(faces), image_index), faces, face_scores, face_class_ids, face_ious),
        BoxTable(*(column[is_false] for column in box_columns)),
    )
