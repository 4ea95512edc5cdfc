"""YOLO's text file for each image, as Darknet, Ultralytics, LabelImg, CVAT and Roboflow write it."""

import math
import operator
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import batched
from typing import Any

from facetrain.core.errors import FacetrainError
from facetrain.core.file_io import read_lines, read_text
from facetrain.core.parsing import parse_numbers
from facetrain.datasets.formats.base import DirectoryDataset
from facetrain.datasets.formats.records import Record, parse_keypoints
from facetrain.datasets.formats.splits import LIST_FILES, UNLISTED, SplitDefinition, read_list_files
from facetrain.datasets.formats.yolo_config import find_configs, read_config_splits

NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
AUXILIARY_FILE = re.compile(r"(?i)(^|/)(readme|licen[cs]e|classes|trainval)[^/]*$")
BOX_LENGTH, SCORE_LENGTH, POINTS_LENGTH, POSE_LENGTH = ROW_LENGTHS = 5, 6, 15, 20  # of a row, with its class
MAX_BACKGROUND_FRACTION = 0.9  # with more images that lack a label file, the labels were not found


class Yolo(DirectoryDataset):
    """A row is a class, then a center and a size with or without keypoints, or else a polygon; all normalized.

    An image with an empty label file, or with none, is background.
    """

    format = "yolo"
    signatures = ((".txt", rb"\A\W*\d+(\.0+)?([ \t]+[-+.\deE]+){4}"),)

    @cached_property
    def configs(self) -> dict[str, dict[str, Any]]:
        """The content of each `data.yaml`, whatever it is list_by_name, by its path."""
        return find_configs(self.file_index)

    @cached_property
    def first_config(self) -> dict[str, Any]:
        return next(iter(self.configs.values()), {})

    @cached_property
    def label_files(self) -> list[tuple[str, list[str]]]:
        """Each text file, with the images that it may describe."""
        return list(self.file_index.pair_with_images(self.file_index.list_by_suffix(".txt")))

    def read_split_definitions(self) -> list[SplitDefinition]:
        """Those of `data.yaml`, and list files such as `val.txt` for the splits that it does not define."""
        labeled_images = [image for _, images in self.label_files for image in images]
        definitions, notes = read_config_splits(self.file_index, self.configs, labeled_images)
        self.notes += notes
        undefined_splits = {"train", "val", "test"} - {definition.split for definition in definitions}
        return definitions + read_list_files(self.file_index, undefined_splits)

    def select_background(self, unlabeled_images: list[str], splits: dict[str, str], listed: set[str]) -> list[str]:
        """An image must be part of the set: in a split definition, under `images/`, or beside a labeled image.

        A test split without labels is left out. Any other split without labels is an error.
        """
        unlabeled = set(unlabeled_images)
        labeled_images = [image for image in self.file_index.images if image not in unlabeled]
        directories = set(map(posixpath.dirname, labeled_images))
        candidates = [
            image
            for image in unlabeled_images
            if splits[image] != UNLISTED
            and (image in listed or "/images/" in f"/{image.lower()}" or posixpath.dirname(image) in directories)
        ]
        labeled_counts, background = Counter(splits[image] for image in labeled_images), []
        for split in ("train", "val", "test"):
            images = [image for image in candidates if splits[image] == split]
            if len(images) <= MAX_BACKGROUND_FRACTION * (image_count := len(images) + labeled_counts[split]):
                background += images
            elif split != "test":
                raise FacetrainError(
                    f"the labels were not found for {len(images)} of the {image_count} {split} images, such as "
                    f"{self.root / images[0]}; put a .txt file of the same name beside each or under labels/, "
                    "which is empty if the image has no faces"
                )
        if background:
            self.notes.append(f"{len(background)} images without a label file are background, such as {background[0]}.")
        return background

    def read_records(self) -> Iterator[Record]:
        files, class_names = [], self._read_class_names()
        for name, images in self.label_files:
            if not images and self._is_auxiliary_file(name):
                continue
            if (image := self.require_one_image(images, name)) and (size := self.get_label_size(image)):
                try:
                    files.append((image, name, read_text(self.file_index.prefetch_path(name)), size))
                except FacetrainError as error:
                    self.reject_image(image, error)
        has_keypoints = "kpt_shape" in self.first_config
        has_polygons = not has_keypoints and _detect_polygons(text for _, _, text, _ in files)
        for image, name, text, size in files:
            record = Record(image, name)
            for line, row_text in enumerate(text.split("\n"), 1):
                if not (row := parse_numbers(row_text)) and not row_text.strip():
                    continue
                is_polygon = has_polygons and len(row) % 2 == 1 and len(row) > BOX_LENGTH
                has_valid_length = is_polygon or len(row) in ROW_LENGTHS or (has_keypoints and len(row) > BOX_LENGTH)
                if has_valid_length and row[0].is_integer():
                    _add_object(record, class_names.get(row[0]) or str(int(row[0])), line, row, size, is_polygon)
                else:
                    reason = f"expected a class and a box or a polygon, got {row_text.strip()[:60]!r}"
                    self.reject_object(record, line, reason)
            yield record

    def _is_auxiliary_file(self, name: str) -> bool:
        """Whether a text file that matches no image is documentation, class names or a list of images."""
        if AUXILIARY_FILE.search(name) or posixpath.basename(name).lower() in LIST_FILES:
            return True
        try:
            return any(self.file_index.find_images(text, name) for _, text in read_lines(self.root / name))
        except FacetrainError:
            return False

    def _read_class_names(self) -> dict[float, str]:
        names = self.first_config.get("names")
        if names is None and (files := self.file_index.list_by_name(*NAME_FILES)):
            names = [text for _, text in read_lines(self.root / files[0])]
        pairs = names.items() if isinstance(names, dict) else enumerate(names if isinstance(names, list) else [])
        return {
            int(key): str(name) for key, name in pairs if str(key).isdecimal() and not isinstance(name, list | dict)
        }


def _detect_polygons(texts: Iterable[str]) -> bool:
    """A row of `POINTS_LENGTH` has five landmarks, or is a heptagon. Most polygons have another odd length."""
    counts = Counter(length for text in texts for length in map(len, map(str.split, text.split("\n"))))
    polygon_count = sum(
        counts[length] for length in counts.keys() - {POINTS_LENGTH} if length % 2 and length > BOX_LENGTH
    )
    return polygon_count > counts[POINTS_LENGTH] / 2


def _add_object(
    record: Record, label: str, line: int, row: list[float], size: tuple[int, int], is_polygon: bool
) -> None:
    width, height = size
    if is_polygon:
        x1, y1, x2, y2 = min(row[1::2]), min(row[2::2]), max(row[1::2]), max(row[2::2])
        record.polygons[len(record.labels)] = [(x * width, y * height) for x, y in batched(row[1:], 2)]
    else:
        x1, y1, x2, y2 = row[1] - row[3] / 2, row[2] - row[4] / 2, row[1] + row[3] / 2, row[2] + row[4] / 2
        if len(row) >= POINTS_LENGTH and len(row) in ROW_LENGTHS:
            record.landmarks[len(record.labels)] = list(map(operator.mul, _parse_landmarks(row), size * 5))
    record.add_box(label, line, (x1 * width, y1 * height, x2 * width, y2 * height))


def _parse_landmarks(row: list[float]) -> list[float]:
    """Without visibility flags, a missing point is negative (YOLOv5-face) or at the origin (Ultralytics)."""
    if len(row) == POSE_LENGTH:
        return parse_keypoints(row[BOX_LENGTH:])
    points = zip(row[BOX_LENGTH::2], row[BOX_LENGTH + 1 :: 2], strict=True)
    return [value for point in points for value in (point if min(point) >= 0 and any(point) else (math.nan, math.nan))]
