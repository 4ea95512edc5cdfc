"""The interface of a data set, and the hold-out split."""

import re
import zlib
from collections.abc import Sequence
from typing import Protocol

from facetrain.core.errors import FacetrainError
from facetrain.core.sample import Sample
from facetrain.datasets.duplicates import find_duplicate_groups

ROBOFLOW_SUFFIX = re.compile(r"\.rf\.[0-9a-f]{32}")  # all that differs between the augmented copies of one image
HOLD_OUT_FRACTION = 0.1


class Dataset(Protocol):
    """Its constructor takes `root` and `download`."""

    demo: bool  # synthetic, so its scores do not apply to photographs
    problems: Sequence[str]  # the labels that `splits` excluded, by file and line
    notes: Sequence[str]  # how the labels were interpreted

    def read_splits(self) -> tuple[list[Sample], list[Sample] | None]:
        """Read the training samples, and the validation samples if there are any."""


def split_hold_out(samples: Sequence[Sample], group_duplicates: bool = True) -> tuple[list[Sample], list[Sample]]:
    """Split by a hash of the file name, so that an image stays in its split when other images are added.

    With `group_duplicates`, byte-identical files are all in the split of the one with the shortest name.
    """
    names = [ROBOFLOW_SUFFIX.sub("", sample.path.name.casefold()) for sample in samples]
    if group_duplicates:
        names = _unify_duplicate_names(samples, names)
    train, held_out = list[Sample](), list[Sample]()
    for sample, name in zip(samples, names, strict=True):
        is_held_out = zlib.crc32(name.encode(errors="surrogateescape")) < HOLD_OUT_FRACTION * 2**32
        (held_out if is_held_out else train).append(sample)
    if not (train and held_out):
        raise FacetrainError(
            f"{len(set(names))} distinct images are too few to hold some out; add images, or a validation split"
        )
    return train, held_out


def _unify_duplicate_names(samples: Sequence[Sample], names: list[str]) -> list[str]:
    """Give one name to all images that are connected by identical content or by being Roboflow's copies."""
    if not (groups := find_duplicate_groups(samples)):
        return names
    from scipy.cluster.hierarchy import DisjointSet

    components, first_copies = DisjointSet(range(len(samples))), dict[str, int]()
    for first, *others in groups:
        for index in others:
            components.merge(first, index)
    for index, sample in enumerate(samples):
        if ROBOFLOW_SUFFIX.search(sample.path.name.casefold()):
            components.merge(first_copies.setdefault(names[index], index), index)
    shortest: dict[int, str] = {}
    for index in sorted(range(len(names)), key=lambda index: (len(names[index]), names[index])):
        shortest.setdefault(components[index], names[index])
    return [shortest[components[index]] for index in range(len(names))]
