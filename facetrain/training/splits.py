"""From a config's datasets to validated training samples and a benchmark."""

import logging
import time
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from facetrain.configuration.compose import Config, instantiate_config
from facetrain.configuration.schema import TrainConfig
from facetrain.core.errors import FacetrainError
from facetrain.core.file_io import write_file
from facetrain.core.sample import Sample
from facetrain.datasets.base import Dataset
from facetrain.datasets.duplicates import exclude_duplicates
from facetrain.datasets.formats.base import DirectoryDataset, list_unlabeled_samples
from facetrain.datasets.public.wider_subsets import has_official_names
from facetrain.datasets.validation import filter_valid_samples
from facetrain.evaluation.benchmarks.base import Benchmark
from facetrain.evaluation.training_history import write_training_images
from facetrain.loading import load
from facetrain.storage.run_directory import RunDirectory
from facetrain.training.class_names import merge_class_names, remap_class_ids
from facetrain.training.stored_split import StoredSplit

log = logging.getLogger(__name__)

MAX_LOGGED_PROBLEMS = 5


def open_dataset(node: Config) -> Dataset:
    """`root` bypasses OmegaConf, because a path may contain `${`."""
    return instantiate_config({key: value for key, value in node.items() if key != "root"}, root=node["root"])


@dataclass(frozen=True)
class DatasetSplits:
    """All the data of a run.

    Attributes:
        problems: One line for each excluded image or box.
        held_out: Whether the validation images were taken from the training split.
        ready_time: `time.monotonic()` after downloading and reading the labels; the budget starts then.
        class_names: What the training samples' `class_ids` index; empty for a single class.
    """

    train: list[Sample]
    benchmark: Benchmark
    problems: list[str]
    notes: list[str]
    held_out: bool
    is_demo: bool
    ready_time: float
    stored_split: StoredSplit = field(default_factory=StoredSplit)
    class_names: tuple[str, ...] = ()

    @classmethod
    def load(cls, config: TrainConfig) -> "DatasetSplits":
        """Download, read, split and validate the datasets of `config`."""
        datasets = [open_dataset(node) for node in (config.data, *(entry.data for entry in config.mix.values()))]
        dataset, stored_split = datasets[0], StoredSplit.read(config.run_dir)
        (train, validation), *mixed_splits = map(stored_split.read_dataset, datasets)
        held_out = validation is None or config.hold_out or stored_split.held_out_names is not None
        if validation is None or held_out:
            train, validation = stored_split.hold_out(train if config.hold_out else train + (validation or []))
        benchmark = instantiate_config(config.benchmark, dataset=dataset, samples=validation)
        ready_time = time.monotonic()

        duplicate_problems: list[str] = []
        reserved = validation + (dataset.test_samples if isinstance(dataset, DirectoryDataset) else [])

        def exclude_reserved(samples: list[Sample]) -> list[Sample]:
            if stored_split.is_legacy:
                return _exclude_same_paths(samples, validation)
            samples, messages = exclude_duplicates(samples, reserved)
            duplicate_problems.extend(messages)
            return samples

        # WIDER's official splits share a few images, and its published protocol trains on them.
        if isinstance(dataset, DirectoryDataset) or not has_official_names(sample.name for sample in validation):
            train = exclude_reserved(train)
        train, problems = filter_valid_samples(_select_fraction(train, config.train_share))
        problems = [*(line for dataset in datasets for line in dataset.problems), *problems, *benchmark.problems]
        main_visit_count = _count_visits(train, config) if config.mix else 0
        for (samples, _), entry in zip(mixed_splits, config.mix.values(), strict=True):
            samples, mixed_problems = filter_valid_samples(exclude_reserved(samples))
            weight = entry.weight * main_visit_count / max(1, _count_visits(samples, config))
            train, problems = train + [replace(sample, weight=weight) for sample in samples], problems + mixed_problems
        if config.unlabelled:
            samples, image_problems = filter_valid_samples(exclude_reserved(list_unlabeled_samples(config.unlabelled)))
            train, problems = train + samples, problems + image_problems

        problems = list(dict.fromkeys(duplicate_problems + problems))
        if not any((~sample.ignore).any() for sample in train):
            raise FacetrainError(f"no training image has a usable face; {(problems or ['check data.root'])[0]}")
        if not any(sample.path.is_file() for sample in validation):
            raise FacetrainError(f"all validation images are missing, such as {validation[0].path}; check data.root")
        notes = [note for dataset in datasets for note in dataset.notes]
        class_names = merge_class_names(train, config.class_names)
        train = remap_class_ids(train, class_names)
        data = cls(train, benchmark, problems, notes, held_out, dataset.demo, ready_time, stored_split, class_names)
        if config.landmarks is True and not (data.has_landmarks or _can_pseudo_label_landmarks(config)):
            raise FacetrainError("this data has no landmarks to learn; use data=retinaface, or landmarks=false")
        return data

    @cached_property
    def has_landmarks(self) -> bool:
        return any(np.isfinite(sample.landmarks).any() for sample in self.train)

    def describe_origin(self, config: TrainConfig) -> dict[str, object]:
        """Return the `ModelSpec.origin` of a model that `config` trains on this data."""
        origin = {"model": config.name, "training_images": len(self.train), "demo": self.is_demo, "seed": config.seed}
        weights = {"init": config.init, "teacher": config.teacher}
        return origin | {key: Path(path).name for key, path in weights.items() if path}

    def write_report(self, run: RunDirectory) -> None:
        """Log the split sizes, and list the training, held-out and excluded images in `run`."""
        face_count = sum(int((~sample.ignore).sum()) for sample in self.train)
        validation = self.benchmark.samples
        log.info("%d training images with %d faces; %d for validation", len(self.train), face_count, len(validation))
        for note in self.notes:
            log.info("%s", note)
        self.stored_split.write(run, validation if self.held_out else None)
        write_training_images(self.train, run.path)
        if self.problems:
            write_file(run.data_problems, "\n".join(self.problems) + "\n")
            log.warning("%d images or boxes are left out; %s lists them all", len(self.problems), run.data_problems)
        for problem in self.problems[:MAX_LOGGED_PROBLEMS]:
            log.warning("  %s", problem)
        for note in self.benchmark.notes:
            if note not in self.notes:
                log.warning("%s", note)


def _select_fraction(samples: list[Sample], fraction: float) -> list[Sample]:
    """Select the same samples for every seed, in their order. A larger fraction gives a superset."""
    ranks = np.random.default_rng(0).permutation(len(samples))
    return [sample for sample, rank in zip(samples, ranks, strict=True) if rank < fraction * len(samples)]


def _count_visits(samples: list[Sample], config: TrainConfig) -> float:
    """Return the expected number of image reads in an epoch over `samples`."""
    return (
        sum(map(instantiate_config(config.augment).compute_visit_weight, samples)) if config.augment else len(samples)
    )


def _exclude_same_paths(samples: list[Sample], validation: list[Sample]) -> list[Sample]:
    names = {sample.path.name for sample in validation}
    paths = {sample.path.resolve() for sample in validation}
    return [sample for sample in samples if sample.path.name not in names or sample.path.resolve() not in paths]


def _can_pseudo_label_landmarks(config: TrainConfig) -> bool:
    """Whether the teacher or, without one, the initial weights predict landmarks."""
    weights = config.teacher or config.init
    return bool(weights) and load(weights, device="cpu")(np.zeros((32, 32, 3), np.uint8)).landmarks is not None
