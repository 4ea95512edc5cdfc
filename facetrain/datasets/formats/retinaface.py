"""Boxes with five landmarks: RetinaFace's `label.txt` and SCRFD's `labelv2.txt`."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from facetrain.core.boxes import convert_from_xywh, find_best_matches
from facetrain.core.errors import FacetrainError
from facetrain.core.file_io import locate_file, read_lines
from facetrain.core.parsing import parse_numbers
from facetrain.core.sample import Sample
from facetrain.datasets.cache import split_rows
from facetrain.datasets.formats.registry import detect_formats, suggest_format
from facetrain.datasets.public.wider import WiderFace, check_image_names, load_label_file

LABEL_DIRECTORIES = ("retinaface/", "retinaface_gt_v1.1/", "labelv2/", "")
MATCH_IOU_THRESHOLD = 0.8
ROW_LENGTHS = (4, 5, 19, 20)  # a box; with an ignore flag; with five of x, y and a flag; with a quality score too


class RetinaFace(WiderFace):
    """`{train,val}/label.txt` or `labelv2.txt`, with images in `images/` beside it or in WIDER's directories.

    Without such a file for validation, WIDER's own validation labels are used if they exist.
    """

    def read_splits(self) -> tuple[list[Sample], list[Sample] | None]:
        train, has_wider_labels = self._read_split("train"), self.store.has_part("wider_face_split")
        if train is None:
            root = self.store.search_directories[0]
            remedy = "unpack RetinaFace's retinaface_gt_v1.1.zip into its retinaface/, or use data=wider_face"
            if not has_wider_labels and detect_formats(root):
                remedy = suggest_format(root, "retinaface")
            raise FacetrainError(f"{root} has no train/label.txt or train/labelv2.txt; {remedy}")
        has_wider_val = has_wider_labels and self.locate_label_file("val").exists()
        return train, self._read_split("val") or (self.read_samples("val") if has_wider_val else None)

    def _read_split(self, split: str) -> list[Sample] | None:
        if (path := _find_label_file(self, split)) is None:
            return None
        directory = locate_file(path.parent, "images")
        return load_label_file(parse_labels, path, directory if directory.is_dir() else self.locate_images(split))


class WiderWithLandmarks(WiderFace):
    """WIDER's own labels. With `landmarks`, they get the points from RetinaFace's label file, if it exists."""

    def __init__(self, root: str | Path | None = None, download: bool = True, landmarks: bool | str = True) -> None:
        super().__init__(root, download)
        self.landmarks = landmarks

    def read_samples(self, split: str, images: bool = True) -> list[Sample]:
        samples, path = super().read_samples(split, images), _find_label_file(self, split)
        if not (self.landmarks and path and images):
            return samples
        sources = {sample.name: sample for sample in parse_labels(path, None)}
        return [_copy_landmarks(sources.get(sample.name), sample) for sample in samples]


def parse_labels(path: Path, image_directory: Path | None) -> list[Sample]:
    """Read either format. An image line that ends in a width and a height is SCRFD's, whose boxes are xyxy."""
    titles, starts, line_numbers, row_texts = [], [], list[int](), list[str]()
    for line_number, text in read_lines(path):
        if text[0] == "#":
            titles.append(_parse_title(text[1:].strip()))
            starts.append(len(row_texts))
        elif titles:
            line_numbers.append(line_number)
            row_texts.append(text)
        else:
            raise _describe_row_error(path, line_number, text)
    check_image_names((name for name, _ in titles), path)
    rows, lengths = _parse_rows(path, line_numbers, row_texts)
    counts = [end - start for start, end in pairwise([*starts, len(rows)])]
    is_xyxy = np.repeat([size is not None for _, size in titles], counts)
    points = rows[:, 4:].reshape(-1, 5, 3)
    is_visible = (points[..., 2] >= 0) & np.isfinite(points[..., 0] + points[..., 1] + points[..., 2])
    columns = (
        np.where(is_xyxy[:, None], rows[:, :4], convert_from_xywh(rows)),
        np.where(is_visible[..., None], points[..., :2], np.float32("nan")),
        (lengths == 5) & (rows[:, 4] == 1),
        np.array(line_numbers, np.int32),
    )
    boxes, landmarks, ignore, lines = (split_rows(column, counts) for column in columns)
    paths = [locate_file(image_directory, name) if image_directory else Path(name) for name, _ in titles]
    return [
        Sample(name, paths[index], boxes[index], landmarks[index], ignore[index], size, source=path, lines=lines[index])
        for index, (name, size) in enumerate(titles)
    ]


def _parse_title(title: str) -> tuple[str, tuple[int, int] | None]:
    name, *values = title.rsplit(maxsplit=2) or [""]
    size = (int(values[0]), int(values[1])) if len(values) == 2 and all(map(str.isdecimal, values)) else None
    return (name if size else title).replace("\\", "/"), size


def _parse_rows(path: Path, line_numbers: Sequence[int], texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the first 19 numbers of each row, `[N, 19]` and padded with -1, and the length of each row."""
    rows, lengths = np.full((len(texts), 19), -1, np.float32), np.array([len(text.split()) for text in texts], int)
    try:
        for length in np.unique(lengths).tolist():
            if length not in ROW_LENGTHS:
                raise ValueError(length)
            indices = np.flatnonzero(lengths == length)
            values = np.loadtxt([texts[index] for index in indices.tolist()], np.float32, comments=None, ndmin=2)
            rows[indices, :length] = values[:, :19]
    except ValueError as error:
        index = next((index for index, text in enumerate(texts) if len(parse_numbers(text)) not in ROW_LENGTHS), 0)
        raise _describe_row_error(path, line_numbers[index], texts[index]) from error
    return rows, lengths


def _describe_row_error(path: Path, line_number: int, text: str) -> FacetrainError:
    return FacetrainError(
        f"{path}:{line_number}: expected '# image' or, after one, 4, 5, 19 or 20 numbers, got {text[:60]!r}; correct it"
    )


def _copy_landmarks(source: Sample | None, target: Sample) -> Sample:
    if source is None or not (len(source.boxes) and len(target.boxes)):
        return target
    indices, ious = find_best_matches(target.boxes, source.boxes)
    is_matched = ious[:, None, None] > MATCH_IOU_THRESHOLD
    return replace(target, landmarks=np.where(is_matched, source.landmarks[indices], np.float32("nan")))


def _find_label_file(dataset: WiderFace, split: str) -> Path | None:
    names = (f"{directory}{split}/{name}" for directory in LABEL_DIRECTORIES for name in ("label.txt", "labelv2.txt"))
    return dataset.store.find_path(*names)
