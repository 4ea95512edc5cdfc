"""The labels of one image as a reader parses them, and their conversion to samples."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from facetrain.core.errors import FacetrainError
from facetrain.core.sample import POLYGON_VERTEX_COUNT, ImageInfo, Sample, create_missing_landmarks
from facetrain.datasets.cache import split_rows
from facetrain.datasets.file_index import FileIndex, normalize_name

ROW_LENGTH = 6  # line, ignore, x1, y1, x2, y2
MAX_ORDER_IMAGES = 500  # from which the order of the landmarks is inferred


@dataclass(slots=True)
class Record:
    """One image's objects of all classes. Paths are relative to the root.

    Attributes:
        source: The label file.
        size: Width and height, if the label file states them.
        subset: The name of the image's group in the label file, which may denote a split.
        labels: The class name of each object.
        values: `ROW_LENGTH` numbers for each object.
        landmarks: Ten coordinates by the index of the object, with NaN for a missing point.
        polygons: The vertices of an outline, `[V, 2]`, by the index of the object.
    """

    image: str
    source: str
    size: tuple[int, int] | None = None
    subset: str | None = None
    labels: list[str] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    landmarks: dict[int, Sequence[float]] = field(default_factory=dict)
    polygons: dict[int, Sequence[Sequence[float]]] = field(default_factory=dict)

    def add_box(self, label: str, line: int, box: Iterable[float], ignore: bool = False) -> None:
        """`box` is xyxy in pixels. `line` is the object's line number or entry index in `source`."""
        self.labels.append(label)
        self.values += (line, ignore, *box)


class RecordTable:
    """The objects of many records in flat columns, so that NumPy is called per data set and not per image.

    Attributes:
        class_counts: The number of objects by class name, from the first record of each image.
    """

    def __init__(self, records: Iterable[Record]) -> None:
        self.records, self.object_counts, self.class_counts = list[Record](), list[int](), Counter[str]()
        self.landmarks: dict[int, np.ndarray] = {}  # `[N, 5, 2]` by record index
        self.polygons: dict[int, np.ndarray] = {}
        labels, values, images = list[str](), array("d"), set[str]()
        for record in records:
            if record.image not in images:
                images.add(record.image)
                self.class_counts.update(record.labels)
            if record.landmarks:
                landmarks = self.landmarks[len(self.records)] = np.full((len(record.labels), 5, 2), np.nan, np.float32)
                landmarks.reshape(-1, 10)[list(record.landmarks)] = list(record.landmarks.values())
            if record.polygons:
                polygons = np.full((len(record.labels), POLYGON_VERTEX_COUNT, 2), np.nan, np.float32)
                polygons[list(record.polygons)] = list(map(_resample_polygon, record.polygons.values()))
                self.polygons[len(self.records)] = polygons
            labels += record.labels
            values.fromlist(record.values)
            self.records.append(Record(record.image, record.source, record.size, record.subset))
            self.object_counts.append(len(record.labels))
        self.labels = list(dict.fromkeys(labels))
        indices = {label: index for index, label in enumerate(self.labels)}
        self.label_indices = np.fromiter(map(indices.__getitem__, labels), np.intp, len(labels))
        self.rows = np.array(values).reshape(-1, ROW_LENGTH)

    def list_class_names(self, selected_names: Sequence[str] | None) -> tuple[str, ...]:
        """Return the classes that have an object which is not ignored: in the order of `selected_names`, or sorted."""
        names = {self.labels[index].strip() for index in np.unique(self.label_indices[self.rows[:, 1] == 0])} - {""}
        names_by_key = {normalize_name(name): name for name in sorted(names)}
        return tuple(names_by_key[key] for key in selected_names or sorted(names_by_key) if key in names_by_key)

    def create_samples(
        self,
        file_index: FileIndex,
        is_face_class: Callable[[str], bool],
        get_image_info: Callable[[str], ImageInfo],
        class_names: tuple[str, ...] | None,
        location_format: str,
    ) -> list[Sample]:
        """Return a sample for each record, with its objects of a face class. `class_names` is None for one class."""
        is_face = np.array(list(map(is_face_class, self.labels)), bool)[self.label_indices]
        record_indices = np.repeat(np.arange(len(self.records)), self.object_counts)
        face_counts = np.bincount(record_indices[is_face], minlength=len(self.records)).tolist()
        face_masks = split_rows(is_face, self.object_counts) if self.landmarks or self.polygons else []
        landmarks = {index: points[face_masks[index]] for index, points in self.landmarks.items()}
        rows = self.rows[is_face]
        with np.errstate(over="ignore"):  # sample validation reports an infinite value
            boxes = split_rows(rows[:, 2:].astype(np.float32), face_counts)
        lines, ignore = split_rows(rows[:, 0].astype(np.int32), face_counts), split_rows(rows[:, 1] > 0, face_counts)
        class_ids = None
        if class_names is not None:
            indices = {normalize_name(name): index for index, name in enumerate(class_names)}
            ids_by_label = np.array([indices.get(normalize_name(label), -1) for label in self.labels], np.int64)
            class_ids = split_rows(ids_by_label[self.label_indices[is_face]], face_counts)

        samples, get_source_path = [], cache(file_index.root.joinpath)
        for index, record in enumerate(self.records):
            info = get_image_info(record.image)
            sample = Sample(
                record.image,
                file_index.root / record.image,
                boxes[index],
                landmarks[index] if index in landmarks else create_missing_landmarks(face_counts[index]),
                ignore[index],
                record.size or (None if info.error or info.orientation != 1 else (info.width, info.height)),
                source=get_source_path(record.source),
                lines=lines[index],
                class_ids=class_ids[index] if class_ids else None,
                class_names=class_names or (),
                polygons=self.polygons[index][face_masks[index]] if index in self.polygons else None,
                image_info=info,
                location_format=location_format,
            )
            samples.append(sample)
        return samples

    def describe_classes(self, selected_names: Sequence[str] | None, is_face_class: Callable[[str], bool]) -> str:
        """Return a note with the object count of each class. A name in `selected_names` without objects is an error."""

        def format_counts(names: Iterable[str]) -> str:
            return ", ".join(f"{name} ({self.class_counts[name]})" for name in sorted(names))

        if unknown_names := sorted(set(selected_names or ()) - set(map(normalize_name, self.class_counts))):
            raise FacetrainError(
                f"no box is of class {unknown_names[0]!r}; "
                f"set data.classes to some of {format_counts(self.class_counts)}"
            )
        face_names = set(filter(is_face_class, self.class_counts))
        background = format_counts(self.class_counts.keys() - face_names)
        return f"Classes taken as faces: {format_counts(face_names)}." + f" As background: {background}." * bool(
            background
        )


def standardize_landmark_order(samples: list[Sample]) -> tuple[list[Sample], list[str]]:
    """Put the eye and the mouth corner on the image's left first. Most faces are upright, so the majority decides."""
    landmarks = [sample.landmarks for sample in samples if sample.landmarks.flags.writeable][:MAX_ORDER_IMAGES]
    x = np.concatenate(landmarks)[..., 0] if landmarks else np.zeros((0, 5))
    swap_eyes, swap_mouth = (np.nansum(np.sign(x[:, right] - x[:, right - 1])) < 0 for right in (1, 4))
    if not (swap_eyes or swap_mouth):
        return samples, []
    order = [*([1, 0] if swap_eyes else [0, 1]), 2, *([4, 3] if swap_mouth else [3, 4])]
    note = "The landmarks list the image's right side first, and were put in the usual order."
    return [replace(sample, landmarks=sample.landmarks[:, order]) for sample in samples], [note]


def parse_size(width: object, height: object) -> tuple[int, int] | None:
    """Return None for a size that is missing or, as some tools write it, zero."""
    try:
        size = round(float(str(width))), round(float(str(height)))
    except (ValueError, OverflowError):
        return None
    return size if min(size) > 0 else None


def parse_keypoints(values: Sequence[float]) -> list[float]:
    """Return ten coordinates from five of `x, y, visibility`, as COCO and YOLO have them. Visibility 0 gives NaN."""
    return [values[start + axis] if values[start + 2] > 0 else np.nan for start in range(0, 15, 3) for axis in (0, 1)]


def _resample_polygon(vertices: Sequence[Sequence[float]]) -> np.ndarray:
    """Return `POLYGON_VERTEX_COUNT` vertices: evenly spaced ones if there are more, else with the last repeated."""
    indices = np.arange(POLYGON_VERTEX_COUNT) * max(len(vertices), POLYGON_VERTEX_COUNT) // POLYGON_VERTEX_COUNT
    return np.array(vertices, np.float32).take(indices, axis=0, mode="clip")
