"""One list of classes for all the datasets of a run."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from facetrain.core.errors import FacetrainError
from facetrain.core.sample import Sample
from facetrain.objectives.assigners.base import UNKNOWN_CLASS_ID


def merge_class_names(samples: Sequence[Sample], configured_names: Sequence[str]) -> tuple[str, ...]:
    """Return `configured_names` or, without any, the samples' classes in order. Names match case-insensitively."""
    names: dict[str, str] = {}
    for dataset_names in dict.fromkeys(sample.class_names for sample in samples):
        for name in dataset_names:
            names.setdefault(name.casefold(), name)
    if configured_names and sorted(map(str.casefold, configured_names)) != sorted(names):
        raise FacetrainError(
            f"class_names is {list(configured_names)}, but the data has the classes {list(names.values())}; "
            "check data.root, data.classes and data.multi_class"
        )
    if len(names) == 1:
        raise FacetrainError(f"multi_class=true needs two or more classes, but the data has only {[*names.values()]}")
    return tuple(configured_names or names.values())


def remap_class_ids(samples: Sequence[Sample], class_names: tuple[str, ...]) -> list[Sample]:
    """Return `samples` with `class_ids` that index `class_names`. A face without a class gets `UNKNOWN_CLASS_ID`."""
    class_ids = {name.casefold(): class_id for class_id, name in enumerate(class_names)}

    @cache
    def build_lookup_table(source_names: tuple[str, ...]) -> np.ndarray:
        return np.array([*(class_ids[name.casefold()] for name in source_names), UNKNOWN_CLASS_ID])

    def remap_sample(sample: Sample) -> Sample:
        source_ids = np.full(len(sample.boxes), UNKNOWN_CLASS_ID) if sample.class_ids is None else sample.class_ids
        return replace(sample, class_ids=build_lookup_table(sample.class_names)[source_ids], class_names=class_names)

    return [sample if sample.class_names == class_names else remap_sample(sample) for sample in samples]
