"""Reading the `detections.jsonl` of `facetrain detect` as predictions."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from facetrain.core.detections import Detections
from facetrain.core.errors import FacetrainError, get_first_line
from facetrain.core.file_io import read_lines
from facetrain.core.sample import Sample
from facetrain.evaluation.predictions import MAX_COORDINATE
from facetrain.media.jobs.records import Record, parse_faces

RECORDS_NAME = "detections.jsonl"

PathParts = tuple[str, ...]


def find_records_file(path: Path) -> Path | None:
    """Return `path` if it is a JSON Lines file, or the `RECORDS_NAME` in that directory."""
    if path.is_dir():
        return path / RECORDS_NAME if (path / RECORDS_NAME).is_file() else None
    return path if path.suffix.lower() == ".jsonl" else None


def read_detection_records(
    path: Path, samples: Sequence[Sample]
) -> tuple[list[Detections | FacetrainError], list[str]]:
    """Return each sample's detections or recorded error, and the class names. Records of other files are skipped.

    A record belongs to the sample whose path has the longest common suffix with its own, so `detect` may have run
    in another working directory, or on a copy of the data set.
    """
    records: dict[PathParts, Detections | FacetrainError] = {}
    class_ids: dict[str, int] = {}
    for line_number, line in read_lines(path):
        try:
            record = json.loads(line)
            if "frame" not in record:
                parts = tuple(part for part in split_path(record["path"]) if part != "..")
                records[parts] = (
                    FacetrainError(record["error"]) if "error" in record else _parse_faces(record["faces"], class_ids)
                )
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
            raise FacetrainError(
                f"{path}:{line_number}: not a record with a path and faces that have a box and a score "
                f"({type(error).__name__}: {get_first_line(error)}); run `facetrain detect` again"
            ) from error
    by_suffix = defaultdict(list)
    for parts in records:
        for start in range(len(parts)):
            by_suffix[parts[start:]].append(parts)
    samples_by_record: dict[PathParts, Sample] = {}
    for sample in samples:
        if (first := samples_by_record.setdefault(_find_record(path, sample, by_suffix), sample)) is not sample:
            raise FacetrainError(
                f"{path} has one record that matches both {first.name} and {sample.name}; "
                "run `facetrain detect` on the directory of the whole data set"
            )
    return [records[parts] for parts in samples_by_record], list(class_ids)


def _find_record(path: Path, sample: Sample, by_suffix: dict[PathParts, list[PathParts]]) -> PathParts:
    parts = split_path(str(sample.path))
    suffix = next((parts[start:] for start in range(len(parts)) if parts[start:] in by_suffix), ())
    covers_name = len(suffix) >= len(split_path(sample.name))
    matches = by_suffix.get(suffix, [])
    matches = [suffix] if suffix in matches else matches if covers_name else []
    if len(matches) != 1:
        raise FacetrainError(
            f"{path} has {len(matches) or 'no'} records for {sample.name}, and every scored image needs one; "
            "run `facetrain detect` on the images of this data set, or choose them with --split"
        )
    return matches[0]


def split_path(text: str) -> PathParts:
    return PurePosixPath(text.replace("\\", "/")).parts


def _parse_faces(rows: list[Record], class_ids: dict[str, int]) -> Detections:
    faces = parse_faces(rows, class_ids)
    if not (np.abs(np.append(faces.boxes, faces.scores)) < MAX_COORDINATE).all():
        raise ValueError("a value is NaN or out of range")
    if faces.landmarks is not None and np.isnan(faces.landmarks).any():
        faces = replace(faces, landmarks=None)
    return faces[np.argsort(-faces.scores, kind="stable")]
