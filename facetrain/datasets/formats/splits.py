"""Assigning images to splits: by list files, by the subsets that label files name, and by directory names."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from facetrain.core.file_io import read_lines
from facetrain.datasets.file_index import SPLIT_WORDS, FileIndex, find_split_word, get_stem
from facetrain.storage.run_directory import RunDirectory

UNLISTED = "unlisted"  # the split of an image that the definition of its own split omits
PRECEDENCE = (None, "train", "test", "val")  # an image that is in several splits belongs to the last
LIST_FILES = (
    *(f"{word}.txt" for word in (*SPLIT_WORDS, "trainval")),
    *(f"autosplit_{split}.txt" for split in ("train", "val", "test")),
)
# Words that may accompany a split's name, as in `obj_train_data`, `val_images` and `person_keypoints_val2017`.
GENERIC_WORD = re.compile(
    r"(image|img|photo|picture|frame|face|label|annotation|ann|anno|instance|keypoint|file|split|set|dataset)s?"
    r"|data|obj|person|coco|voc|yolo|cvat|json|xml|v"
)


@dataclass(frozen=True)
class SplitDefinition:
    """The `images` that the file `source` puts in `split`. Paths are relative to the root."""

    source: str
    split: str
    images: Sequence[str]
    problems: Sequence[str] = ()


def read_list_file(file_index: FileIndex, name: str, split: str) -> SplitDefinition:
    """Read one image path or stem per line. A path that is not relative to the file is matched by its last parts."""
    images, problems = [], []
    for line_number, line in read_lines(file_index.root / name):
        path = posixpath.normpath(posixpath.join(posixpath.dirname(name), line.replace("\\", "/")))
        matches = [path] if path in file_index.image_set else file_index.find_images(line, name)
        if len(matches) == 1:
            images += matches
        else:
            problems.append(
                f"{file_index.root / name}:{line_number}: {len(matches)} images match {line[:100]!r}, not 1"
            )
    return SplitDefinition(name, split, images, problems)


def read_list_files(file_index: FileIndex, splits: Collection[str] = ("train", "val", "test")) -> list[SplitDefinition]:
    """Read every file with a conventional name for one of `splits`, such as `val.txt`, that lists an image."""
    names = file_index.list_by_name(*LIST_FILES)
    # A run that is stored under the root has a `val.txt` too.
    run_directories = {
        posixpath.dirname(name)
        for name in file_index.list_by_name(RunDirectory.config.name)
        if RunDirectory((file_index.root / name).parent).lock.exists()
    }
    # VOC defines detection splits in ImageSets/Main. Its siblings hold the splits of other tasks.
    with_main = tuple(match[1] for name in names if (match := re.fullmatch(r"(.*imagesets/)main/[^/]+", name.lower())))
    definitions = []
    for name in names:
        directory, split = posixpath.dirname(name), find_split_word(get_stem(name)) or "train"
        is_other_task = name.lower().startswith(with_main) and not directory.lower().endswith("/main")
        if split in splits and not is_other_task and directory not in run_directories:
            definitions.append(read_list_file(file_index, name, split))
    return [definition for definition in definitions if definition.images]


def infer_splits(names: Iterable[str]) -> dict[str, str]:
    """Return the split of each of `names` that denotes one.

    A name does if its other words are generic (`val2017`, `obj_train_data`), or if another name differs from it only in
    the split (`WIDER_train` and `WIDER_val`). So `driving_test` and `val_thorens` alone do not.
    """
    by_qualifier: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for name in names:
        words = re.findall(r"[^\W\d_]+", name.lower())
        if len(splits := {SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS}) == 1:
            qualifier = tuple(word for word in words if word not in SPLIT_WORDS and not GENERIC_WORD.fullmatch(word))
            by_qualifier[qualifier][name] = splits.pop()
    return {
        name: split
        for qualifier, group in by_qualifier.items()
        if not qualifier or len(set(group.values())) > 1
        for name, split in group.items()
    }


def assign_splits(
    images: Sequence[str], definitions: Sequence[SplitDefinition], subsets: Mapping[str, Collection[str]]
) -> tuple[dict[str, str], list[str]]:
    """Return the split of each image, and the names that contain "val" or "test" without denoting a split.

    `definitions` come first, then the image's `subsets`, then its outermost directory that denotes a split.
    """
    listed, scopes = dict[str, str](), defaultdict(list)
    for definition in sorted(definitions, key=lambda definition: PRECEDENCE.index(definition.split)):
        listed |= dict.fromkeys(definition.images, definition.split)
        # A definition is complete for its own data set, and says nothing of another one under the same root.
        directories = {posixpath.dirname(name) for name in (definition.source, *definition.images)}
        scopes[definition.split].append(posixpath.join(posixpath.commonpath(directories), ""))

    directory_names = {
        part for directory in {image.rpartition("/")[0] for image in images} for part in directory.split("/")
    }
    subset_names = {name for names in subsets.values() for name in names}
    directory_splits, subset_splits = infer_splits(directory_names), infer_splits(subset_names)
    if "train" in subset_splits.values():  # beside train.json, mafa_val.json is a split too
        subset_splits = {name: split for name in subset_names if (split := find_split_word(name))}

    unrecognized = set[str]()

    @cache
    def infer_split(directory: str, names: frozenset[str]) -> str:
        parts = directory.split("/")
        split = max(map(subset_splits.get, names), key=PRECEDENCE.index, default=None)
        split = split or next(filter(None, map(directory_splits.get, parts)), None)
        if split is None:
            unrecognized.update(name for name in (*parts, *names) if find_split_word(name) in ("val", "test"))
        return UNLISTED if f"{directory}/".startswith(tuple(scopes[split or "train"])) else split or "train"

    splits = {
        image: listed.get(image) or infer_split(image.rpartition("/")[0], frozenset(subsets.get(image, ())))
        for image in images
    }
    return splits, sorted(unrecognized)
