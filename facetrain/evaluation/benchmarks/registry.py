"""Opening a directory as the benchmark that `--eval_mode` names, and choosing the images to score."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from facetrain.core.errors import FacetrainError
from facetrain.core.sample import Sample
from facetrain.datasets.base import split_hold_out
from facetrain.datasets.formats.base import DirectoryDataset
from facetrain.datasets.formats.registry import DIRECTORY_FORMATS
from facetrain.datasets.formats.retinaface import RetinaFace
from facetrain.datasets.public.face_crops import FaceCrops
from facetrain.datasets.public.fddb import FDDB
from facetrain.datasets.public.wider import WiderFace
from facetrain.evaluation.benchmarks.base import Benchmark
from facetrain.evaluation.benchmarks.cmu_mit import CmuMitBenchmark
from facetrain.evaluation.benchmarks.coco import CocoBenchmark
from facetrain.evaluation.benchmarks.fddb import FddbBenchmark
from facetrain.evaluation.benchmarks.wider import WiderBenchmark
from facetrain.evaluation.training_history import TrainingHistory

TRAINABLE_MODES = ("widerface", "retinaface", *DIRECTORY_FORMATS)
DATASETS: dict[str, Any] = {"widerface": WiderFace, "fddb": FDDB, "cmu_mit": FaceCrops, "retinaface": RetinaFace}
DATASETS |= DIRECTORY_FORMATS
MODES = tuple(DATASETS)
PREDICTION_FILES = tuple(benchmark.prediction_file for benchmark in (CocoBenchmark, FddbBenchmark, CmuMitBenchmark))

DIRECTORY_OPTIONS = ("classes", "label_orientation", "multi_class")

AnyDataset = DirectoryDataset | WiderFace | FDDB | FaceCrops


@dataclass(frozen=True)
class Selection:
    """Which images of a data set to score. By default its validation split or, if it has none, all of them.

    Attributes:
        split: "train", "val", "test" or "all". No image of it is excluded.
        history: Of the models to score. Without `split`, the images that they were trained on are excluded.
        names: Without `split`, the names of exactly the images to score.
    """

    split: str | None = None
    history: TrainingHistory = field(default_factory=TrainingHistory)
    names: Collection[str] | None = None


def open_benchmark(
    mode: str, root: Path | None, images: bool, selection: Selection | None = None, **options: Any
) -> Benchmark:
    """Open the selected images of a data set.

    Args:
        images: Whether the image files are needed, and not only the labels.
        options: Of the data set's reader, such as `classes`. `download` is true by default only without a `root`.
    """
    dataset, selection = _open_dataset(mode, root, options), selection or Selection()
    if mode == "widerface" and not images and selection.split in (None, "val"):
        assert isinstance(dataset, WiderFace)
        if benchmark := WiderBenchmark.open_subsets(dataset, root):
            return benchmark
    if selection.split:
        samples = _select_split(dataset, selection.split, selection.history, images)
        trained_count = len(selection.history.find_trained(samples))
        note = f"{trained_count} of these images were trained on, so the score is inflated." if trained_count else None
        return _create_benchmark(dataset, samples, note)
    train, val = _read_splits(dataset, images)
    if selection.names is None:
        return _create_unseen_benchmark(dataset, train, val, selection.history)
    names = set(selection.names)
    samples = [sample for sample in val or train if sample.name in names]
    if len(samples) < len(names):
        samples = [
            sample for sample in _select_split(dataset, "all", selection.history, images) if sample.name in names
        ]
    if len(samples) < len(names):
        raise FacetrainError(
            f"the predictions are for {len(names)} images, of which the data set has {len(samples)}; "
            "check -d, or choose the images with --split"
        )
    return _create_benchmark(dataset, samples)


def open_splits(mode: str, root: Path, history: TrainingHistory, **options: Any) -> tuple[list[Sample], Benchmark]:
    """Return calibration images, and a benchmark of other images that `history` was not trained on."""
    dataset = _open_dataset(mode, root, options)
    assert not isinstance(dataset, FDDB)
    train, val = dataset.read_splits()
    val = history.find_held_out(train, val) or val or split_hold_out(train)[1]
    validation_samples = set(val)
    train = [sample for sample in train if sample not in validation_samples]
    return train, _create_unseen_benchmark(dataset, [], val, history)


def _open_dataset(mode: str, root: Path | None, options: dict[str, Any]) -> AnyDataset:
    if mode not in DATASETS:
        raise FacetrainError(f"mode must be one of {', '.join(MODES)}, got {mode!r}")
    options = {"download": root is None} | {key: value for key, value in options.items() if value is not None}
    if unsupported := options.keys() - {"download", *(DIRECTORY_OPTIONS if mode in DIRECTORY_FORMATS else ())}:
        raise FacetrainError(f"{mode} labels do not take data.{min(unsupported)}; omit it")
    return DATASETS[mode](root, **options)


def _read_splits(dataset: AnyDataset, images: bool) -> tuple[list[Sample], list[Sample] | None]:
    """As `dataset.read_splits()`, but a public benchmark's training split is not read, as it may be absent."""
    if isinstance(dataset, FDDB):
        return [], dataset.read_samples()  # the images are always needed, since regions are clipped to their size
    if isinstance(dataset, FaceCrops):
        return [], dataset.read_test_scenes()
    if type(dataset) is not WiderFace:
        return dataset.read_splits()
    if dataset.locate_label_file("train").exists() and not dataset.locate_label_file("val").exists():
        return dataset.read_samples("train", images), None
    return [], dataset.read_samples("val", images)


def _select_split(dataset: AnyDataset, split: str, history: TrainingHistory, images: bool) -> list[Sample]:
    """Where a run of `history` held images out of this data set, those are "val" and the others are "train"."""
    if isinstance(dataset, DirectoryDataset) and (split in ("test", "all") or not history.runs):
        return dataset.select_split(split)
    train, val = _read_splits(dataset, images)
    if isinstance(dataset, WiderFace) and split in ("train", "all") and not train:
        train = dataset.read_samples("train", images) if dataset.locate_label_file("train").exists() else []
    all_samples = train + (val or [])
    if train and split in ("train", "val"):
        if held_out := history.find_held_out(train, val):
            held_out_samples = set(held_out)
            train, val = [sample for sample in all_samples if sample not in held_out_samples], held_out
        elif isinstance(dataset, DirectoryDataset):
            return dataset.select_split(split)
        elif val is None:
            train, val = split_hold_out(train)
    test = val if isinstance(dataset, FDDB | FaceCrops) else None
    if not (samples := {"train": train, "val": val, "test": test, "all": all_samples}[split]):
        raise FacetrainError(f"the data set has no {split} split with labels; choose another --split")
    return samples


def _create_unseen_benchmark(
    dataset: AnyDataset, train: list[Sample], val: list[Sample] | None, history: TrainingHistory
) -> Benchmark:
    held_out = history.find_held_out(train, val) if train else None
    candidates = held_out or val or train
    trained = history.find_trained(candidates)
    if len(trained) == len(candidates):
        raise FacetrainError(
            f"the weights were trained on all {len(candidates)} images to score; name other images with -d, "
            "or score these anyway with `facetrain eval --split`"
        )
    notes = ["These are the images that the run held out."] if held_out else []
    notes += [f"{len(trained)} images that the weights were trained on are excluded."] if trained else []
    return _create_benchmark(dataset, [sample for sample in candidates if sample not in trained], " ".join(notes))


def _create_benchmark(dataset: AnyDataset, samples: Sequence[Sample], note: str | None = None) -> Benchmark:
    benchmark: Benchmark
    if isinstance(dataset, DirectoryDataset):
        benchmark = CocoBenchmark(dataset, samples)
    elif isinstance(dataset, WiderFace):
        benchmark = WiderBenchmark(dataset, samples)
    else:
        benchmark = FddbBenchmark(samples) if isinstance(dataset, FDDB) else CmuMitBenchmark(dataset, samples)
    benchmark.notes += [note] if note else []
    return benchmark
