"""The split rules of version 0.3.1 and earlier, with which the runs that those versions began are resumed."""

import posixpath
import re

from facetrain.core.file_io import read_lines
from facetrain.core.sample import Sample
from facetrain.datasets.file_index import FileIndex, find_split_word, get_stem, normalize_name
from facetrain.datasets.formats.base import DirectoryDataset, choose_run_splits
from facetrain.datasets.formats.splits import PRECEDENCE
from facetrain.datasets.formats.yolo import Yolo

LIST_FILES = ("train.txt", "val.txt", "valid.txt", "validation.txt", "test.txt")


def read_legacy_splits(dataset: DirectoryDataset) -> tuple[list[Sample], list[Sample] | None]:
    """`dataset.read_splits()`, where any split word in a name denotes a split and an image needs a label file."""
    file_index, listed = FileIndex(dataset.root), dict[str, str]()
    for config_name, config in list(dataset.configs.items())[:1] if isinstance(dataset, Yolo) else ():
        for split in ("train", "test", "val"):
            entries = config[split] if isinstance(config.get(split), list) else [config.get(split)]
            tails = [re.sub(r"^(\.{1,2}/)+", "", normalize_name(entry)) for entry in entries if isinstance(entry, str)]
            prefixes = tuple(posixpath.join(normalize_name(posixpath.dirname(config_name)), tail, "") for tail in tails)
            listed |= {image: split for image in file_index.images if normalize_name(image).startswith(prefixes)}
    for name in file_index.list_by_name(*LIST_FILES):
        for _, line in read_lines(file_index.root / name):
            if len(images := file_index.find_images(line, name)) == 1:
                listed[images[0]] = find_split_word(get_stem(name)) or "train"

    by_split: dict[str, list[Sample]] = {"train": [], "val": [], "test": []}
    samples, subsets = dataset.read_samples()
    for image, sample in sorted(samples.items()):
        subset_split = max(map(find_split_word, subsets.get(image, ())), key=PRECEDENCE.index, default=None)
        by_split[listed.get(image) or subset_split or find_split_word(posixpath.dirname(image)) or "train"].append(
            sample
        )
    return choose_run_splits(by_split)
