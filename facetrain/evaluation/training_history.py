"""Which images a set of weights was trained on, so that it is not scored on them."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from facetrain.core.errors import FacetrainError
from facetrain.core.file_io import compute_digest, read_lines, write_file
from facetrain.core.parsing import read_json, read_yaml
from facetrain.core.sample import Sample
from facetrain.datasets.base import split_hold_out
from facetrain.datasets.formats.base import DirectoryDataset, list_unlabeled_samples
from facetrain.datasets.formats.coco import Coco
from facetrain.datasets.formats.cvat import Cvat
from facetrain.datasets.formats.legacy_splits import read_legacy_splits
from facetrain.datasets.formats.retinaface import RetinaFace, WiderWithLandmarks
from facetrain.datasets.formats.voc import Voc
from facetrain.datasets.formats.yolo import Yolo
from facetrain.datasets.public import wider_subsets
from facetrain.datasets.public.face_crops import FaceCrops
from facetrain.datasets.public.wider import WiderFace
from facetrain.datasets.validation import filter_valid_samples
from facetrain.storage.run_directory import RunDirectory

LEGACY_READERS: dict[str, Any] = {  # of 0.3.1, whose runs list no training images; by the end of `_target_`
    "Coco": Coco,
    "Cvat": Cvat,
    "FaceCrops": FaceCrops,
    "RetinaFace": RetinaFace,
    "Voc": Voc,
    "WiderFace": WiderFace,
    "WiderWithLandmarks": WiderWithLandmarks,
    "Yolo": Yolo,
}


class ImageReference(NamedTuple):
    """An image file as a run recorded it. It may have been moved or deleted since."""

    path: Path
    byte_count: int | None = None


@dataclass(frozen=True)
class RunImages:
    """The images of one run.

    Attributes:
        training: Empty if the run has no list of them and its data set cannot be read any more.
        held_out: The images that it removed from the training split for validation.
        forced_hold_out: The run's `hold_out` setting; if true, the set's own validation split is unseen too.
    """

    training: list[ImageReference]
    held_out: list[ImageReference]
    forced_hold_out: bool


@dataclass(frozen=True)
class TrainingHistory:
    """What is known of the training of one or more models.

    Attributes:
        runs: The runs that produced them, and the runs that those started from.
        training_image_counts: Of the models whose run was not found, the number that each file states.
    """

    runs: Sequence[RunImages] = ()
    training_image_counts: Sequence[int] = ()

    def __add__(self, other: "TrainingHistory") -> "TrainingHistory":
        return TrainingHistory([*self.runs, *other.runs], [*self.training_image_counts, *other.training_image_counts])

    def find_trained(self, samples: Sequence[Sample]) -> set[Sample]:
        # WIDER's own splits share a few images under different names, and its published protocol scores them.
        same_name = wider_subsets.has_official_names(sample.name for sample in samples)
        return _match_references(samples, [image for run in self.runs for image in run.training], same_name)

    def find_held_out(self, train: list[Sample], val: list[Sample] | None) -> list[Sample] | None:
        """The images that a run held out of this data set; None if no run did, or if `val` is unseen as well."""
        samples = train + (val or [])
        for run in self.runs:
            if not run.held_out or (val and run.forced_hold_out):
                continue
            held_out = _match_references(samples, run.held_out)
            is_same_set = not run.training or _match_references(samples, run.training)
            if is_same_set and 2 * len(held_out) >= len(run.held_out):
                return [sample for sample in samples if sample in held_out]
        if val is None and any(len(train) / 2 < count < len(train) for count in self.training_image_counts):
            with suppress(FacetrainError):  # too few images to hold any out
                train, val = split_hold_out(train)
                return val if len(filter_valid_samples(train)[0]) in self.training_image_counts else None
        return None


def write_training_images(samples: Sequence[Sample], run_directory: Path) -> None:
    """Add the path and byte count of each sample to the run's list; a resumed run may have other images."""
    path = RunDirectory(run_directory).training_images
    byte_counts = {
        str(sample.path.absolute()): info.byte_count if (info := sample.image_info) else _get_byte_count(sample.path)
        for sample in samples
    }
    write_file(path, json.dumps((read_json(path) if path.exists() else {}) | byte_counts, indent=0) + "\n")


def read_runs(weights_path: Path) -> list[RunImages]:
    """The run that holds `weights_path`, then the run that its `init` is in, and so on."""
    runs: dict[Path, RunImages] = {}
    while (run := _find_run(weights_path)) and run[0] not in runs:
        directory, config = run
        runs[directory] = _read_run(directory, config)
        if not Path(config.get("init") or "").is_absolute():  # none, or the name of a bundled model
            break
        weights_path = Path(config["init"])
    return list(runs.values())


def _find_run(path: Path) -> tuple[Path, dict[str, Any]] | None:
    for directory in (path.resolve(), *path.resolve().parents):
        with suppress(FacetrainError, KeyError, TypeError):  # no config.yaml, or that of another program
            config = read_yaml(RunDirectory(directory).config)
            if config["data"]["_target_"] and config["benchmark"]:
                return directory, config
    return None


def _read_run(directory: Path, config: dict[str, Any]) -> RunImages:
    run = RunDirectory(directory)
    names = [name for _, name in read_lines(run.held_out_names)] if run.held_out_names.exists() else []
    held_out = [ImageReference(Path(config["data"].get("root") or directory, name)) for name in names]
    if (path := run.training_images).exists():
        training = [ImageReference(Path(name), byte_count) for name, byte_count in read_json(path).items()]
    else:
        is_legacy = not run.split.exists()
        training = [ImageReference(sample.path) for sample in _reread_training_samples(config, set(names), is_legacy)]
    return RunImages(training, held_out, bool(config.get("hold_out")))


def _reread_training_samples(config: dict[str, Any], held_out_names: set[str], is_legacy: bool) -> Iterator[Sample]:
    """For a run without `training_images.json`: the training images that its config gives today."""
    train, val = _read_splits(config["data"], is_legacy)
    if held_out_names and not config.get("hold_out"):
        train, val = train + val, []  # the run saw no validation split, even if one is recognized now
    validation_paths = {sample.path for sample in val} | {s.path for s in train if s.name in held_out_names}
    for entry in (config.get("mix") or {}).values():
        train += _read_splits(entry["data"], is_legacy)[0]
    with suppress(FacetrainError):
        train += list_unlabeled_samples(config["unlabelled"]) if config.get("unlabelled") else []
    return (sample for sample in train if sample.path not in validation_paths and sample.path.exists())


def _read_splits(node: Mapping[str, Any], is_legacy: bool) -> tuple[list[Sample], list[Sample]]:
    """The splits of a config's data set; empty if it is gone, or has a reader that is not in `LEGACY_READERS`."""
    arguments = {key: value for key, value in node.items() if key != "_target_"} | {"download": False}
    if reader := LEGACY_READERS.get(node["_target_"].rpartition(".")[2]):
        with suppress(FacetrainError):
            dataset = reader(**arguments)
            train, val = (
                read_legacy_splits(dataset)
                if is_legacy and isinstance(dataset, DirectoryDataset)
                else dataset.read_splits()
            )
            return train, val or []
    return [], []


def _match_references(
    samples: Sequence[Sample], references: Sequence[ImageReference], same_name: bool = False
) -> set[Sample]:
    """The samples that are one of `references`, or a copy of one. Only files of equal byte count are read.

    A reference whose file is gone or has changed is matched by its file name and, if known, its byte count.
    With `same_name`, a copy must have the file name of its original.
    """
    if not references:
        return set()
    originals, missing = defaultdict[tuple[str, int | None], list[Path]](list), set()
    for path, byte_count in references:
        current_count = _get_byte_count(path)
        if current_count is not None and byte_count in (None, current_count):
            originals[path.name if same_name else "", current_count].append(path)
        else:
            missing.add((path.name, byte_count))
    paths = {os.path.normpath(reference.path) for reference in references}
    digests: dict[tuple[str, int | None], set[str]] = {}

    def is_match(path: Path) -> bool:
        byte_count = _get_byte_count(path)
        if os.path.normpath(path) in paths or not missing.isdisjoint([(path.name, byte_count), (path.name, None)]):
            return True
        if (key := (path.name if same_name else "", byte_count)) not in originals:
            return False
        if key not in digests:
            digests[key] = set(map(compute_digest, originals[key]))
        return compute_digest(path) in digests[key]

    return {sample for sample in samples if is_match(sample.path)}


def _get_byte_count(path: Path) -> int | None:
    """None for a file that is missing or cannot be read."""
    return path.stat().st_size if os.access(path, os.R_OK) else None
