"""Boxes from a label file, which `--labels` renders in place of a detector's."""

import json
import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from facetrain.core.detections import Detections
from facetrain.core.errors import FacetrainError
from facetrain.core.file_io import compute_digest, read_lines
from facetrain.media.jobs.records import parse_covered_boxes, parse_faces

log = logging.getLogger(__name__)

MAX_LOGGED_PROBLEMS = 10


class FrameLabels(NamedTuple):
    faces: Detections
    covered_boxes: np.ndarray
    size: tuple[int, int] | None


class Labels:
    """The content of `path`: a `.jsonl` file of records, or labels of `image_paths` in any dataset format."""

    def __init__(self, path: Path, image_paths: Sequence[Path]) -> None:
        self.path, self._resolve_path = path, cache(os.path.realpath)
        self.class_names: Sequence[str] = ()
        self._frames: dict[tuple[str, int | None], FrameLabels] = {}
        if path.suffix.lower() == ".jsonl":
            self._read_records()
        else:
            self._read_dataset(image_paths)

    def get_faces(self, path: Path, frame_index: int | None, size: tuple[int, int]) -> tuple[Detections, np.ndarray]:
        """The faces and the boxes to cover. A missing label is an error, as the copy would show every face."""
        subject = path if frame_index is None else f"frame {frame_index} of {path}"
        if (labels := self._frames.get((self._resolve_path(path), frame_index))) is None:
            raise FacetrainError(f"{self.path} has no valid entry for {subject}; add one, even if it has no face")
        if labels.size not in (None, size):
            raise FacetrainError(f"{subject} has the size {size}, but {self.path} states {labels.size}; label it again")
        return labels.faces.clip_to_image(*size), labels.covered_boxes

    def _read_records(self) -> None:
        class_ids, has_blurred_regions = dict[str, int](), False
        for line_number, line in read_lines(self.path):
            try:
                if "error" in (record := json.loads(line)):
                    continue
                faces = parse_faces(record["faces"], class_ids)
                size = (record["width"], record["height"]) if "width" in record else None
                key = self._resolve_path(record["path"]), record.get("frame")
                if key in self._frames:
                    raise ValueError("an earlier line has the same path and frame")
                self._frames[key] = FrameLabels(faces, parse_covered_boxes(record, faces), size)
                has_blurred_regions |= bool(record.get("blurred"))
            except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
                cause = f"the key {error} is missing" if isinstance(error, KeyError) else error
                raise FacetrainError(f"{self.path}:{line_number} is not a valid record: {cause}; correct it") from error
        self.class_names = list(class_ids)
        if has_blurred_regions:
            log.info("Blurring covers both `faces` and `blurred` of %s; to show a face, delete it from both", self.path)

    def _read_dataset(self, image_paths: Sequence[Path]) -> None:
        from facetrain.datasets.formats.registry import read_label_samples  # slow to import

        samples, problems = read_label_samples(self.path, image_paths, multi_class=True)
        for problem in problems[:MAX_LOGGED_PROBLEMS]:
            log.warning("%s", problem)
        if problems[MAX_LOGGED_PROBLEMS:]:
            log.warning("and %d more problems in %s", len(problems) - MAX_LOGGED_PROBLEMS, self.path)
        for sample in samples:
            self.class_names = sample.class_names
            scores = np.ones(len(sample.boxes), np.float32)
            faces = Detections(sample.boxes, scores, sample.landmarks, class_ids=sample.class_ids)
            self._frames[self._resolve_path(sample.path), None] = FrameLabels(faces, sample.boxes, sample.size)
        self._match_copies([sample.path for sample in samples], image_paths)

    def _match_copies(self, labeled_paths: Sequence[Path], image_paths: Sequence[Path]) -> None:
        """Give an image without labels those of its only byte-identical copy, such as `facetrain label` makes."""
        paths_by_size = defaultdict(list)
        for path in labeled_paths:
            with suppress(OSError):
                paths_by_size[path.stat().st_size].append(path)
        get_digest = cache(compute_digest)
        for path in image_paths:
            if (key := (self._resolve_path(path), None)) not in self._frames:
                with suppress(OSError):  # the job reports an unreadable input
                    candidates = paths_by_size.get(path.stat().st_size, [])
                    copies = [copy for copy in candidates if get_digest(copy) == get_digest(path)]
                    if len(copies) == 1:
                        self._frames[key] = self._frames[self._resolve_path(copies[0]), None]
