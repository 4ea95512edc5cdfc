"""Predictions as benchmarks score them, and the text format that WIDER FACE, FDDB and CMU+MIT share."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from facetrain.core.boxes import convert_to_xywh
from facetrain.core.detections import Detections
from facetrain.core.errors import FacetrainError
from facetrain.core.sample import Sample
from facetrain.datasets.file_index import normalize_name
from facetrain.datasets.public.text_records import Block, read_blocks

MAX_COORDINATE = 1e7


@dataclass(frozen=True)
class Predictions:
    """The values of a benchmark's prediction files, so that a model and the files written for it score the same.

    Attributes:
        rows: For each image, float64 `[N, 5]` x y w h score; or, on FDDB, `[N, 6]` ellipses with a score.
        class_ids: For each image, `[N]` indices into `class_names`, or -1. Empty without `class_names`.
    """

    rows: Sequence[np.ndarray]
    class_ids: Sequence[np.ndarray] = ()
    class_names: tuple[str, ...] = ()

    @classmethod
    def from_detections(cls, detections: Sequence[Detections], class_names: Sequence[str] = ()) -> "Predictions":
        rows = list(map(convert_to_rows, detections))
        if not class_names:
            return cls(rows)
        class_ids = [np.full(len(faces), -1) if faces.class_ids is None else faces.class_ids for faces in detections]
        return cls(rows, class_ids, tuple(class_names))

    def map_classes(self, sample: Sample) -> np.ndarray:
        """Return, for each of `sample.class_names`, the index of that name in `class_names`, or -1."""
        indices = {normalize_name(name): index for index, name in enumerate(self.class_names)}
        return np.array([indices.get(normalize_name(name), -1) for name in sample.class_names], int)


def convert_to_rows(detections: Detections) -> np.ndarray:
    """Return x y w h score, rounded as `format_block` writes them."""
    boxes = convert_to_xywh(detections.boxes.astype(float))
    return np.column_stack([boxes.round(2), detections.scores.astype(float).round(6)])


def format_block(name: str, rows: np.ndarray) -> str:
    return f"{name}\n{len(rows)}\n" + "%.2f %.2f %.2f %.2f %.6f\n" * len(rows) % tuple(rows.ravel().tolist())


def parse_block(block: Block, column_counts: tuple[int, ...]) -> np.ndarray:
    rows = block.parse_rows(column_counts)
    if not (is_valid := (np.abs(rows) < MAX_COORDINATE).all(axis=1)).all():
        line_number, text = block.lines[int(is_valid.argmin())]
        raise FacetrainError(
            f"{block.source}:{line_number}: {text[:60]!r} has a value that is NaN or out of range; correct it"
        )
    return rows


def read_block_files(
    path: Path, files: Sequence[Path], image_names: Sequence[str], column_counts: tuple[int, ...]
) -> Predictions:
    """Read the `files` under `path`, which hold one block for each of `image_names`, in any order."""

    def get_key(name: str) -> str:
        return name.casefold().removesuffix(".jpg")

    blocks: dict[str, Block] = {}
    for block in (block for file in files for block in read_blocks(file)):
        if blocks.setdefault(get_key(block.name), block) is not block:
            raise FacetrainError(f"{block.source} has a second record for {block.name}; keep one")
    if missing_names := [name for name in image_names if get_key(name) not in blocks]:
        raise FacetrainError(
            f"{path} has no record for {missing_names[0]} ({len(missing_names)} images lack one); "
            "write a count of 0 for an image without detections"
        )
    return Predictions([parse_block(blocks[get_key(name)], column_counts) for name in image_names])
