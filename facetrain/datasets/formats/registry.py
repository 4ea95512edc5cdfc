"""The directory formats by name, and detecting the format of a directory from the start of its files."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from facetrain.core.errors import FacetrainError
from facetrain.core.listing import get_suffix, walk_directory
from facetrain.core.sample import Sample
from facetrain.datasets.file_index import FileIndex
from facetrain.datasets.formats.base import DirectoryDataset
from facetrain.datasets.formats.coco import Coco
from facetrain.datasets.formats.csv_boxes import Csv
from facetrain.datasets.formats.cvat import Cvat
from facetrain.datasets.formats.label_studio import LabelStudio
from facetrain.datasets.formats.labelme import LabelMe
from facetrain.datasets.formats.open_images import OpenImages
from facetrain.datasets.formats.voc import Voc
from facetrain.datasets.formats.yolo import Yolo

# By the value of `data=` and `--eval_mode`. A format with a less specific signature comes later.
DIRECTORY_FORMATS: dict[str, type[DirectoryDataset]] = {
    reader.format: reader for reader in (Coco, Cvat, Voc, LabelMe, LabelStudio, Yolo, OpenImages, Csv)
}
SIGNATURES = {
    "wider_face": ((".txt", rb"\.(jpe?g|png)\s*\n\s*\d+[ \t\r]*\n\s*\d+\s+\d+\s"),),
    "retinaface": ((".txt", rb"(?m)^\W*# .+\.(jpe?g|png)"),),
    "face_crops": ((".txt", rb"\A\s*[^\n]{1,200}\.(jpe?g|png)([ \t]+-?\d+){4}[ \t]*\r?\n"),),
} | {name: reader.signatures for name, reader in DIRECTORY_FORMATS.items()}
MAX_PROBED_FILES, PROBE_BYTES = 30, 1 << 16


def detect_formats(root: Path, files: Iterable[str] | None = None) -> list[str]:
    """Return the values of `data=` whose signature a sample of `files` matches. Default: the files under `root`."""
    names = list(files if files is not None else walk_directory(root) if root.is_dir() else ())
    prefixes = {}
    for suffix in {suffix for signatures in SIGNATURES.values() for suffix, _ in signatures}:
        candidates = [name for name in names if get_suffix(name) == suffix]
        probed = islice(candidates, 0, None, len(candidates) // MAX_PROBED_FILES + 1)
        prefixes[suffix] = [_read_prefix(root / name) for name in probed]
    return [
        name
        for name, signatures in SIGNATURES.items()
        if any(
            re.search(pattern, prefix, re.IGNORECASE) for suffix, pattern in signatures for prefix in prefixes[suffix]
        )
    ]


def suggest_format(root: Path, failed_format: str, files: Iterable[str] | None = None) -> str:
    """Return the remedy for an error message, when `root` has no labels in `failed_format`."""
    if not (names := [name for name in detect_formats(root, files) if name != failed_format]):
        return "check the path"
    mode = {"wider_face": "widerface", "face_crops": "cmu_mit"}.get(names[0], names[0])
    return f"it looks like another format: use data={names[0]}, or to score on it, --eval_mode {mode}"


def read_label_samples(
    label_path: Path, image_paths: Sequence[Path] = (), **options: Any
) -> tuple[list[Sample], list[str]]:
    """Read a label file or directory in any format, without regard to splits.

    Args:
        image_paths: Images that the labels may describe, besides those under `label_path`.
        options: Arguments of `DirectoryDataset`, such as `classes`.

    Returns:
        A sample for each image that has valid labels, whose `path` is absolute with no links resolved; and a message
        for each label that was rejected or matches no image.
    """
    label_path = _normalize_path(label_path)
    if not label_path.exists():
        raise FacetrainError(f"{label_path} does not exist; name a label file or directory")
    paths = [label_path / name for name in walk_directory(label_path)] if label_path.is_dir() else [label_path]
    paths += map(_normalize_path, image_paths)
    root = Path(os.path.commonpath([label_path.parent, *(path.parent for path in paths)]))
    file_index = FileIndex(root, dict.fromkeys(path.relative_to(root).as_posix() for path in paths))
    if not (names := [name for name in detect_formats(root, file_index.files) if name != "face_crops"]):
        supported = ", ".join(name for name in SIGNATURES if name != "face_crops")
        raise FacetrainError(f"{label_path} has no labels in a supported format ({supported})")
    if names[0] not in DIRECTORY_FORMATS:
        return _read_list_labels(file_index, names[0])
    dataset = DIRECTORY_FORMATS[names[0]](file_index, **options)
    return list(dataset.read_samples()[0].values()), dataset.problems


def _read_list_labels(file_index: FileIndex, label_format: str) -> tuple[list[Sample], list[str]]:
    """Read every label file of WIDER or RetinaFace, which lists many images, for the images in `file_index`."""
    from facetrain.datasets.formats.retinaface import parse_labels  # these import this module
    from facetrain.datasets.public.wider import parse_wider_labels

    parse, samples, problems = parse_labels if label_format == "retinaface" else parse_wider_labels, [], []
    for name in file_index.list_by_suffix(".txt"):
        if label_format in detect_formats(file_index.root, [name]):
            for sample in parse(file_index.root / name, None):
                if len(images := file_index.find_images(sample.name, name)) == 1:
                    samples.append(replace(sample, path=file_index.root / images[0]))
                else:
                    problems.append(f"{sample.source}: {len(images)} images match {sample.name}, not 1")
    return samples, problems


def _normalize_path(path: Path) -> Path:
    return Path(os.path.normpath(path.expanduser().absolute()))


def _read_prefix(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(PROBE_BYTES)
    except OSError:
        return b""
