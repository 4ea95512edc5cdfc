"""The base class of the directory formats: class selection, splits, caching, and reporting rejected labels."""

import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from facetrain.core.errors import FacetrainError
from facetrain.core.sample import LINE_LOCATION, ImageInfo, Sample, create_missing_landmarks
from facetrain.datasets.base import split_hold_out
from facetrain.datasets.cache import Metadata, read_with_cache
from facetrain.datasets.file_index import FileIndex, normalize_name
from facetrain.datasets.formats.orientation import LABEL_ORIENTATIONS, orient_samples
from facetrain.datasets.formats.records import Record, RecordTable, standardize_landmark_order
from facetrain.datasets.formats.splits import UNLISTED, SplitDefinition, assign_splits, read_list_files
from facetrain.datasets.image_info import read_image_info, swap_if_transposed
from facetrain.datasets.process_pool import ChunkMapper, open_process_pool

SPLIT_NAMES = ("train", "val", "test", "all")
MASK_DIRECTORY = re.compile(r"(?i)(^|/)Segmentation(Class|Object)[^/]*/")  # VOC's masks, named like their images


class DirectoryDataset(ABC):
    """A directory of images and label files. A subclass implements `read_records`, and is listed in `registry.py`.

    Args:
        classes: The classes that are faces; the others become background. Default: all.
        download: Unused; every data set accepts it.
        label_orientation: Whether coordinates refer to the "displayed" image, with its EXIF orientation applied, or to
            its "stored" pixels. None is "displayed", and reports the images whose labels may mean either.
        multi_class: Set `class_ids` and `class_names` in the samples.

    Attributes:
        class_names: With `multi_class`, in the order of `classes`, or else sorted. Reading the labels sets it, and
            the following attributes.
        image_ids: The id of each image, in a format that has ids.
        category_ids: The id of each face class, in a format that has ids. The class with the most boxes is first.
        test_samples: Never trained on.
    """

    format: str  # the value of `data=`
    signatures: tuple[tuple[str, bytes], ...]  # a suffix, and a regular expression for the start of such a label file
    location_format = LINE_LOCATION
    demo = False

    def __init__(
        self,
        root: str | Path | FileIndex | None = None,
        classes: Sequence[object] | str | None = None,
        download: bool = True,
        label_orientation: str | None = None,
        multi_class: bool = False,
    ) -> None:
        if root is None:
            raise FacetrainError(f"data={self.format} needs a directory; name it with data.root=DIR, or -d DIR")
        if label_orientation not in LABEL_ORIENTATIONS:
            raise FacetrainError(f"data.label_orientation must be displayed or stored, got {label_orientation!r}")
        if not isinstance(multi_class, bool):
            raise FacetrainError(f"data.multi_class must be true or false, got {multi_class!r}")
        self.file_index = root if isinstance(root, FileIndex) else FileIndex(root)
        self.file_index.images = [
            name
            for name in self.file_index.images
            if "segmentation" not in name.lower() or not MASK_DIRECTORY.search(name)
        ]
        self.root, self.label_orientation, self.multi_class = self.file_index.root, label_orientation, multi_class
        names = classes if isinstance(classes, list | tuple) else [classes]
        self.classes = None if classes is None else list(dict.fromkeys(normalize_name(str(name)) for name in names))
        self.problems: list[str] = []
        self.notes: list[str] = []
        self.class_names: tuple[str, ...] = ()
        self.image_ids: dict[str, object] = {}
        self.category_ids: dict[str, object] = {}
        self.test_samples: list[Sample] = []
        self._rejected_images: set[str] = set()
        self._image_infos: dict[str, ImageInfo] = {}
        self._pending_image_infos: Iterator[dict[str, ImageInfo]] = iter(())
        self._map_chunks: ChunkMapper | None = None

    @abstractmethod
    def read_records(self) -> Iterator[Record]:
        """Yield the record of each labeled image, and call `reject_image` for one with an invalid label."""

    def read_split_definitions(self) -> list[SplitDefinition]:
        """Read the files that list the images of a split, such as `train.txt`."""
        return read_list_files(self.file_index)

    def select_background(self, unlabeled_images: list[str], splits: dict[str, str], listed: set[str]) -> list[str]:
        """Return those of `unlabeled_images` that the format defines as having no objects.

        Args:
            splits: The split of every image.
            listed: The images that a split definition names.
        """
        return []

    def reject_image(self, image: str | None, problem: object) -> None:
        """Exclude a whole image, as a face whose label cannot be read would be learned as background."""
        self.problems.append(str(problem))
        self._rejected_images.update([image] if image else [])

    def reject_object(self, record: Record, line: int, reason: str) -> None:
        location = self.location_format.format(source=self.root / record.source, line=line)
        self.reject_image(record.image, f"{location}: {reason}")

    def require_one_image(self, images: list[str], source: str, stated_name: str = "it") -> str | None:
        """Return the only one of `images` that match a name in the file `source`, or report that there is not one."""
        if len(images) == 1:
            return images[0]
        reason = f"{' and '.join(images[:2])} both match {stated_name}; rename one"
        self.problems.append(f"{self.root / source}: {reason if images else f'no image matches {stated_name}'}")
        self._rejected_images.update(images)
        return None

    def find_image(self, stated_name: str, source: str) -> str | None:
        return self.require_one_image(self.file_index.find_images(stated_name, source), source, stated_name)

    def get_image_info(self, image: str) -> ImageInfo:
        while image not in self._image_infos:
            infos = next(self._pending_image_infos, None)
            self._image_infos |= infos or self._read_image_infos([image])
        return self._image_infos[image]

    def get_label_size(self, image: str) -> tuple[int, int] | None:
        """Return the size that normalized coordinates refer to; None if the image is unreadable, which rejects it."""
        info = self.get_image_info(image)
        if info.error:
            self.reject_image(image, info.error)
            return None
        size = info.width, info.height
        return swap_if_transposed(size, info.orientation) if self.label_orientation == "stored" else size

    def is_face_class(self, name: str) -> bool:
        return self.classes is None or normalize_name(name) in self.classes

    def read_splits(self) -> tuple[list[Sample], list[Sample] | None]:
        """Test images are never trained on. They serve for validation if there is no validation split."""
        by_split = self._load_splits()
        if by_split["train"] and by_split["val"] and by_split["test"]:
            self.notes.append(f"The {len(by_split['test'])} images of the test split are not used.")
        return choose_run_splits(by_split)

    def select_split(self, name: str) -> list[Sample]:
        """Return the samples of the split `name`: "train", "val", "test" or "all".

        Without a validation split, "val" is what a run validates on: the test split, or else the held-out images.
        """
        if name not in SPLIT_NAMES:
            raise FacetrainError(f"split must be one of {', '.join(SPLIT_NAMES)}, got {name!r}")
        by_split = self._load_splits()
        by_split["all"] = [sample for samples in by_split.values() for sample in samples]
        if name in ("train", "val") and not by_split["val"]:
            if by_split["test"]:
                by_split["val"] = by_split["test"]
            else:
                by_split["train"], by_split["val"] = split_hold_out(by_split["train"])
        if not by_split[name]:
            raise FacetrainError(f"{self.root} has no {name} split; choose another split, or all")
        return by_split[name]

    def read_samples(self) -> tuple[dict[str, Sample], dict[str, set[str]]]:
        """Return the sample of each image with valid labels, and the subsets that label files put each image in."""
        self.problems, self.notes, self._rejected_images, self._image_infos = [], [], set(), {}
        with self._start_workers():
            table = RecordTable(self.read_records())
            self.class_names = table.list_class_names(self.classes) if self.multi_class else ()
            record_samples = self._create_samples(table)
        samples, subsets = dict[str, Sample](), defaultdict[str, set[str]](set)
        for record, sample in zip(table.records, record_samples, strict=True):
            if record.subset:
                subsets[record.image].add(record.subset)
            samples[sample.name] = (
                self._merge_samples(samples[sample.name], sample) if sample.name in samples else sample
            )
        if not (valid_samples := [sample for image, sample in samples.items() if image not in self._rejected_images]):
            from facetrain.datasets.formats.registry import suggest_format  # it imports this module

            details = "; ".join([*self.problems[:1], suggest_format(self.root, self.format, self.file_index.files)])
            raise FacetrainError(
                f"{self.root} holds no image with {self.format} labels: the labels were not found; {details}"
            )
        class_note = table.describe_classes(self.classes, self.is_face_class)
        valid_samples, orientation_notes = orient_samples(valid_samples, self.label_orientation)
        valid_samples, order_notes = standardize_landmark_order(valid_samples)
        self.notes += [class_note, *orientation_notes, *order_notes]
        return {sample.name: sample for sample in valid_samples}, subsets

    @contextmanager
    def _start_workers(self) -> Iterator[None]:
        """In a large data set, workers read the image headers while this process parses the labels."""
        with open_process_pool(self, len(self.file_index.images)) as self._map_chunks:
            try:
                if self._map_chunks:
                    self._pending_image_infos = self._map_chunks(type(self)._read_image_infos, self.file_index.images)
                yield
            finally:
                self._map_chunks, self._pending_image_infos = None, iter(())

    def _read_image_infos(self, images: Sequence[str]) -> dict[str, ImageInfo]:
        return {image: read_image_info(self.file_index.prefetch_path(image)) for image in images}

    def _load_splits(self) -> dict[str, list[Sample]]:
        key = (type(self), str(self.root), self.classes, self.label_orientation, self.multi_class)
        paths = list(map(self.file_index.get_path, self.file_index.files))
        samples, metadata = read_with_cache(key, paths, self._read_split_samples)
        self.problems, self.notes = metadata["problems"], metadata["notes"]
        self.image_ids, self.category_ids = metadata["image_ids"], metadata["category_ids"]
        self.class_names = samples[0].class_names
        by_split: dict[str, list[Sample]] = {"train": [], "val": [], "test": [], UNLISTED: []}
        for sample, split in zip(samples, metadata["splits"], strict=True):
            by_split[split].append(sample)
        self.test_samples = by_split["test"] if by_split["train"] or by_split["val"] else []
        return by_split

    def _read_split_samples(self) -> tuple[list[Sample], Metadata]:
        """Return the samples in the order of their names, and their splits with all else that reading them gives."""
        samples, subsets = self.read_samples()
        definitions, images = self.read_split_definitions(), self.file_index.images
        self.problems += [problem for definition in definitions for problem in definition.problems]
        splits, unrecognized_names = assign_splits(images, definitions, subsets)

        unlabeled_images = [image for image in images if image not in samples and image not in self._rejected_images]
        listed = {image for definition in definitions for image in definition.images}
        background = (Record(image, image) for image in self.select_background(unlabeled_images, splits, listed))
        samples |= {sample.name: sample for sample in self._create_samples(RecordTable(background))}
        self.problems += [
            f"{self.root / image}: no label file describes it" for image in unlabeled_images if image not in samples
        ]

        names = sorted(samples)
        if unlisted := [name for name in names if splits[name] == UNLISTED]:
            sources = ", ".join(dict.fromkeys(definition.source for definition in definitions))
            if len(unlisted) == len(samples):
                raise FacetrainError(f"{self.root}: no image in {sources} has labels; correct the paths there")
            self.notes.append(f"{len(unlisted)} images, such as {unlisted[0]}, are in no split of {sources}.")
        if unrecognized_names:
            self.notes.append(
                f"Not taken as a split: {', '.join(unrecognized_names[:5])}. To make one, name it val or test."
            )
        return [samples[name] for name in names], {
            "splits": [splits[name] for name in names],
            "problems": self.problems,
            "notes": self.notes,
            "image_ids": self.image_ids,
            "category_ids": self.category_ids,
        }

    def _create_samples(self, table: RecordTable) -> list[Sample]:
        class_names = self.class_names if self.multi_class else None
        return table.create_samples(
            self.file_index, self.is_face_class, self.get_image_info, class_names, self.location_format
        )

    def _merge_samples(self, first: Sample, second: Sample) -> Sample:
        """Of two samples of one image, return the one with more landmarks. Their boxes must agree."""
        if first.boxes.shape != second.boxes.shape or not np.allclose(
            np.sort(first.boxes, axis=0), np.sort(second.boxes, axis=0), rtol=0, atol=0.5, equal_nan=True
        ):
            problem = f"{first.source} and {second.source} give {first.name} different boxes; keep one record of it"
            self.reject_image(first.name, problem)
        return max(first, second, key=lambda sample: np.isfinite(sample.landmarks).sum())


class PerImageDataset(DirectoryDataset):
    """A format with a label file of type `suffix` for each image, which can be parsed without reading the image."""

    suffix: str

    @abstractmethod
    def read_record(self, name: str, images: list[str]) -> Record | None:
        """Read the file `name`, whose stem matches `images`. Return None for a file of another kind."""

    def read_records(self) -> Iterator[Record]:
        pairs = self.file_index.pair_with_images(self.file_index.list_by_suffix(self.suffix))
        if not self._map_chunks:
            yield from self._read_files(pairs)
            return
        for records, problems, rejected_images in self._map_chunks(type(self)._read_files_in_worker, list(pairs)):
            self.problems += problems
            self._rejected_images |= rejected_images
            yield from records

    def select_paired_image(self, images: list[str], source: str, stated_name: str) -> str | None:
        """Return the image of the file `source`. `stated_name` is often stale, so the file's stem has priority."""
        if len(images) != 1:
            stated_images = self.file_index.find_images(stated_name, source)
            images = [image for image in stated_images if image in images or not images] or images
        return self.require_one_image(images, source)

    def _read_files(self, pairs: Iterable[tuple[str, list[str]]]) -> Iterator[Record]:
        for name, images in pairs:
            try:
                if record := self.read_record(name, images):
                    yield record
            except FacetrainError as error:
                self.reject_image(images[0] if images else None, error)

    def _read_files_in_worker(self, pairs: Sequence[tuple[str, list[str]]]) -> tuple[list[Record], list[str], set[str]]:
        self.problems, self._rejected_images = [], set()
        return list(self._read_files(pairs)), self.problems, self._rejected_images


def choose_run_splits(by_split: dict[str, list[Sample]]) -> tuple[list[Sample], list[Sample] | None]:
    """Return the first two of train, val and test that have images, as the training and the validation images."""
    splits = [by_split[name] for name in ("train", "val", "test") if by_split[name]]
    return splits[0] if splits else [], splits[1] if len(splits) > 1 else None


def list_unlabeled_samples(root: str | Path) -> list[Sample]:
    """Return a sample without annotations for each image under `root`."""
    file_index = FileIndex(root)
    if not file_index.images:
        raise FacetrainError(f"{root} holds no image; check the path")
    no_faces = np.zeros((0, 4), np.float32), create_missing_landmarks(0), np.zeros(0, bool)
    return [
        Sample(name, path := file_index.root / name, *no_faces, is_labeled=False, image_info=read_image_info(path))
        for name in file_index.images
    ]
