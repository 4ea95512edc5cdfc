"""Reading the per-face labels of `eval --groups`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from facetrain.core.boxes import find_best_matches
from facetrain.core.errors import FacetrainError
from facetrain.core.parsing import iterate_csv_rows
from facetrain.core.sample import Sample
from facetrain.datasets.formats.csv_columns import normalize_column_name, parse_decimal
from facetrain.evaluation.detection_records import PathParts, split_path
from facetrain.evaluation.metrics.average_precision import MATCH_IOU_THRESHOLD

IMAGE_COLUMNS = ("image", "file", "filename", "imagename", "imagepath", "path")
FACE_COLUMNS = ("face", "faceindex")
BOX_COLUMNS = (("xmin", "ymin", "xmax", "ymax"), ("x1", "y1", "x2", "y2"))
MAX_GROUP_COUNT = 100  # per column; one with more values holds identifiers or measurements


@dataclass(frozen=True)
class FaceGroups:
    """`labels` has, by column name, one string for each box of all samples concatenated; "" if it has no label."""

    labels: dict[str, np.ndarray] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def read_face_groups(path: Path, samples: Sequence[Sample]) -> FaceGroups:
    """Read a CSV file in which a row labels one face, by index or by box, or else all faces of an image."""
    rows = iterate_csv_rows(path)
    header = [name.strip() for name in next(rows, (0, []))[1]]
    image_column, face_columns, label_columns = _classify_columns(path, header)
    images_by_suffix = _index_by_suffix(samples)
    offsets = np.cumsum([0, *(len(sample.boxes) for sample in samples)])
    labels = {column: np.full(offsets[-1], "", object) for column in label_columns}
    spellings = {column: dict[str, str]() for column in label_columns}  # the first of each case-folded value
    row_count = matched_count = 0
    for line_number, cells in rows:
        row_count, cells = row_count + 1, [cell.strip() for cell in cells] + [""] * len(header)
        try:
            if (image_index := _find_image(cells[image_column], samples, images_by_suffix)) is None:
                continue
            indices = offsets[image_index] + _find_faces(samples[image_index], [cells[i] for i in face_columns])
            for column in (column for column in label_columns if cells[column]):
                value = spellings[column].setdefault(cells[column].casefold(), cells[column])
                if other_values := set(labels[column][indices]) - {"", value}:
                    raise ValueError(
                        f"{header[column]} is {value!r} for a face that an earlier row labels {min(other_values)!r}; "
                        "identify each face in a `face` column, or by xmin, ymin, xmax, ymax"
                    )
                labels[column][indices] = value
            matched_count += len(indices) > 0
        except ValueError as error:
            raise FacetrainError(f"{path}:{line_number}: {error}") from error
    if not matched_count:
        raise FacetrainError(f"no row of {path} matches a scored face; image names are like {samples[0].name}")
    skipped_columns = [column for column in label_columns if len(spellings[column]) > MAX_GROUP_COUNT]
    notes = [f"{path}: column {header[i]} is skipped; it has over {MAX_GROUP_COUNT} values." for i in skipped_columns]
    if matched_count < row_count:
        notes.append(f"{path}: {row_count - matched_count} of {row_count} rows match no scored face.")
    return FaceGroups({header[i]: labels[i] for i in label_columns if i not in skipped_columns}, notes)


def _classify_columns(path: Path, header: list[str]) -> tuple[int, list[int], list[int]]:
    """Return the indices of the image column, of the columns that identify a face, and of the label columns."""
    keys = [normalize_column_name(name) for name in header]
    key_names = {*IMAGE_COLUMNS, *FACE_COLUMNS, *(name for names in BOX_COLUMNS for name in names)}
    image_columns = [keys.index(name) for name in IMAGE_COLUMNS if name in keys]
    label_columns = [index for index, key in enumerate(keys) if header[index] and key not in key_names]
    if not (image_columns and label_columns) or len({header[i] for i in label_columns}) < len(label_columns):
        raise FacetrainError(
            f"{path} has the columns {', '.join(header)[:120] or '(none)'}; it needs `image`, optionally `face`, and "
            "label columns with distinct names"
        )
    identifiers = [*([name] for name in FACE_COLUMNS), *BOX_COLUMNS]
    face_names = next((names for names in identifiers if set(names) <= set(keys)), ())
    return image_columns[0], list(map(keys.index, face_names)), label_columns


def _index_by_suffix(samples: Sequence[Sample]) -> dict[PathParts, set[int]]:
    images_by_suffix = defaultdict(set)
    for image_index, sample in enumerate(samples):
        for parts in (split_path(str(sample.path).casefold()), split_path(sample.name.casefold())):
            for start in range(len(parts)):
                images_by_suffix[parts[start:]].add(image_index)
    return images_by_suffix


def _find_image(name: str, samples: Sequence[Sample], images_by_suffix: dict[PathParts, set[int]]) -> int | None:
    """Return the index of the sample whose path ends with `name`, or whose name `name` ends with."""
    parts = split_path(name.casefold())
    for start in range(len(parts)):
        indices = [
            index
            for index in images_by_suffix.get(parts[start:], ())
            if start == 0 or len(parts) - start >= len(split_path(samples[index].name))
        ]
        if len(indices) > 1:
            raise ValueError(
                f"{name} matches {len(indices)} images; write its path, such as {samples[indices[0]].name}"
            )
        if indices:
            return indices[0]
    return None


def _find_faces(sample: Sample, cells: list[str]) -> np.ndarray:
    """Return the indices of the boxes that `cells` identify: all for no cell, else by an index or an xyxy box."""
    indices = np.arange(len(sample.boxes))
    if not any(cells):
        return indices
    try:
        values = np.array([parse_decimal(cell) for cell in cells])
    except ValueError as error:
        raise ValueError(f"expected a face index or a box, got {', '.join(cells)[:60]!r}") from error
    if len(values) == 4:
        if not len(indices):
            return indices
        best_indices, ious = find_best_matches(values[None], sample.boxes)
        return best_indices[ious >= MATCH_IOU_THRESHOLD]
    if "face_index" in sample.attributes:  # invalid boxes were removed
        return indices[sample.attributes["face_index"] == values[0]]
    if values[0] not in indices:
        raise ValueError(f"face is {cells[0]}, and {sample.name} has {len(indices)} faces; count them from 0")
    return values.astype(int)
