"""The files under a data set's root, and matching label files and the names in them to images."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from pathlib import Path, PurePosixPath

from facetrain.core.errors import FacetrainError
from facetrain.core.file_io import PREFETCH_FILE_COUNT, prefetch_files
from facetrain.core.image_io import IMAGE_SUFFIXES
from facetrain.core.listing import get_suffix, walk_directory

SPLIT_WORDS = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("val", "valid", "validation"), "val"
)
# Directory names that state a file type, and so differ between an image and its label file.
FILE_TYPE_DIRECTORY = re.compile(r"(?i)(jpeg)?images?|imgs?|labels?|annotations?|anns?|xmls?|txts?|jsons?")


def normalize_name(name: str) -> str:
    """Return a path or class name independent of letter case, Unicode form and path separator."""
    return unicodedata.normalize("NFC", name.strip().replace("\\", "/")).casefold()


def get_stem(name: str) -> str:
    return name.rpartition("/")[2].rpartition(".")[0]


@lru_cache(maxsize=4096)
def find_split_word(text: str) -> str | None:
    """Return the split of the first word in `text` that names one, as in `train2017/` or `instances_val`."""
    return next((SPLIT_WORDS[word] for word in re.findall("[a-z]+", text.lower()) if word in SPLIT_WORDS), None)


def get_pairing_key(name: str) -> tuple[str, str]:
    """Return the key that an image and its label file share, as `images/a/1.jpg` and `labels/a/1.txt` do."""
    directory, _, file_name = name.rpartition("/")
    return _normalize_directory(directory), normalize_name(file_name.rpartition(".")[0])


class FileIndex:
    """Files are named by their POSIX path relative to `root`. No name in a label file can select a file outside it.

    Args:
        files: Default: all the files under `root`.
    """

    def __init__(self, root: str | Path, files: Iterable[str] | None = None) -> None:
        self.root = Path(root).expanduser().absolute()
        if not self.root.is_dir():
            raise FacetrainError(f"{root} is not a directory; name the directory of the images and their labels")
        self.files = list(walk_directory(self.root) if files is None else files)
        self._prefix, self._suffixes = str(self.root).rstrip("/") + "/", list(map(get_suffix, self.files))
        self._prefetched_blocks: set[int] = set()
        self.images = self.list_by_suffix(*IMAGE_SUFFIXES)

    def get_path(self, name: str) -> str:
        """Return the absolute path as a string, which is much cheaper to build and to open than a `Path`."""
        return self._prefix + name

    def prefetch_path(self, name: str) -> str:
        """Return `get_path(name)` of a file that is about to be read, and prefetch the files listed near it."""
        if (block_index := self._block_indices[name]) not in self._prefetched_blocks:
            self._prefetched_blocks.add(block_index)
            start = block_index * PREFETCH_FILE_COUNT
            prefetch_files(map(self.get_path, self.files[start : start + PREFETCH_FILE_COUNT]))
        return self.get_path(name)

    def list_by_suffix(self, *suffixes: str) -> list[str]:
        suffix_set = set(suffixes)
        return [name for name, suffix in zip(self.files, self._suffixes, strict=True) if suffix in suffix_set]

    def list_by_name(self, *file_names: str) -> list[str]:
        candidates = self.list_by_suffix(*map(get_suffix, file_names))
        return [name for name in candidates if name.rpartition("/")[2].lower() in file_names]

    @cached_property
    def image_set(self) -> set[str]:
        return set(self.images)

    @cached_property
    def image_directories(self) -> set[str]:
        """Every directory that contains an image at any depth. The root is "."."""
        directories = map(PurePosixPath, {name.rpartition("/")[0] for name in self.images})
        return {str(path) for directory in directories for path in (directory, *directory.parents)}

    @cached_property
    def _block_indices(self) -> dict[str, int]:
        return {name: index // PREFETCH_FILE_COUNT for index, name in enumerate(self.files)}

    @cached_property
    def _images_by_stem(self) -> dict[str, list[str]]:
        return _group_by_key((normalize_name(get_stem(name)) for name in self.images), self.images)

    @cached_property
    def _images_by_key(self) -> dict[tuple[str, str], list[str]]:
        return _group_by_key(map(get_pairing_key, self.images), self.images)

    def pair_with_images(self, label_names: list[str]) -> Iterator[tuple[str, list[str]]]:
        """Yield each label file with its candidate images: those with its pairing key, or else those with its stem.

        A match by stem is skipped if another file matches the image by key, so a backup of the labels is not read.
        """
        keys = list(map(get_pairing_key, label_names))
        paired_images = {image for key in keys for image in self._images_by_key.get(key, ())}
        for label_name, key in zip(label_names, keys, strict=True):
            images = self._images_by_key.get(key) or self._images_by_stem.get(key[1], [])
            if key in self._images_by_key or not images:
                yield label_name, images
            elif unpaired_images := [image for image in images if image not in paired_images]:
                yield label_name, select_nearest_images(unpaired_images, label_name)

    def find_images(self, stated_path: str, label_name: str) -> list[str]:
        """Return the best matches for a path in the file `label_name`. It may be stale, or lack its suffix."""
        path = normalize_name(stated_path)
        has_suffix = get_suffix(path) in IMAGE_SUFFIXES
        images = self._images_by_stem.get(get_stem(path) if has_suffix else path.rpartition("/")[2], [])
        if len(images) < 2:
            return images
        parts = path.split("/")[::-1]
        names = [normalize_name(image if has_suffix else image.rpartition(".")[0]) for image in images]
        images = _select_best(images, [_count_common_parts(parts, name.split("/")[::-1]) for name in names])
        images = select_nearest_images(images, label_name)
        # `a.jpg` means `images/a.jpg` rather than `images/more/a.jpg`.
        outermost = min(images, key=lambda image: image.count("/"))
        directory, depth = outermost[: outermost.rfind("/") + 1], outermost.count("/")
        is_unique = all(image.startswith(directory) and image.count("/") > depth for image in {*images} - {outermost})
        return [outermost] if is_unique else images


@lru_cache(maxsize=4096)
def _normalize_directory(directory: str) -> str:
    parts = normalize_name(directory).split("/")
    return "/".join(part for part in parts if part and not FILE_TYPE_DIRECTORY.fullmatch(part))


def _group_by_key[Key](keys: Iterable[Key], names: Sequence[str]) -> dict[Key, list[str]]:
    groups = defaultdict(list)
    for key, name in zip(keys, names, strict=True):
        groups[key].append(name)
    return dict(groups)


def select_nearest_images(images: list[str], label_name: str) -> list[str]:
    """Return the images that share the most directories with the label file; of those, the ones in its split."""
    if len(images) < 2:
        return images
    images = _select_best(images, [_count_common_parts(label_name.split("/"), image.split("/")) for image in images])
    split = find_split_word(label_name)
    return _select_best(images, [find_split_word(image.rpartition("/")[0]) == split for image in images])


def _count_common_parts(first: list[str], second: list[str]) -> int:
    mismatches = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(mismatches, min(len(first), len(second)))


def _select_best(images: list[str], scores: list[int]) -> list[str]:
    max_score = max(scores)
    return [image for image, score in zip(images, scores, strict=True) if score == max_score]
