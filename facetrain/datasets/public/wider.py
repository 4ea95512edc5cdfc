"""WIDER FACE (Yang et al., 2016), and any directory in its layout."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path

import numpy as np

from facetrain.core.boxes import convert_from_xywh
from facetrain.core.download import Remote
from facetrain.core.errors import FacetrainError
from facetrain.core.file_io import PREFETCH_FILE_COUNT, locate_file, prefetch_files
from facetrain.core.listing import walk_directory
from facetrain.core.sample import Sample, create_missing_landmarks
from facetrain.datasets.cache import Metadata, read_with_cache
from facetrain.datasets.image_info import read_image_info
from facetrain.datasets.public.archives import ArchiveStore
from facetrain.datasets.public.text_records import Block, read_blocks

ATTRIBUTES = ("blur", "expression", "illumination", "invalid", "occlusion", "pose")
DEMO_MARKER = "DEMO.txt"

_HUGGING_FACE_URL = "https://huggingface.co/datasets/CUHK-CSE/wider_face/resolve/main/data"
_BAIDU_URL = "https://dataset.bj.bcebos.com/wider_face"
_CHECKSUMS = {
    "WIDER_train": ("sha256:e23b76129c825cafae8be944f65310b2e1ba1c76885afe732f179c41e5ed6d59",),
    "WIDER_val": ("sha256:f9efbd09f28c5d2d884be8c0eaef3967158c866a593fc36ab0413e4b2a58a17a",),
    "wider_face_split": (
        "sha256:c7561e4f5e7a118c249e0a5c5c902b0de90bbf120d7da9fa28d99041f68a8a5c",
        "md5:a4a898d6193db4b9ef3260a68bad0dc7",  # Baidu's copy differs from the official one
    ),
}
PARTS = {
    name: Remote(f"{name}.zip", (f"{_HUGGING_FACE_URL}/{name}.zip", f"{_BAIDU_URL}/{name}.zip"), checksums)
    for name, checksums in _CHECKSUMS.items()
}


class WiderFace:
    """`wider_face_split/wider_face_{train,val}_bbx_gt.txt`, with images under `WIDER_{train,val}/images/`."""

    problems: Sequence[str] = ()  # an invalid line is an error
    notes: Sequence[str] = ()

    def __init__(self, root: str | Path | None = None, download: bool = True) -> None:
        self.store = ArchiveStore("wider_face", PARTS, root, download, "or train on data=demo")
        self.demo = self.store.find_path(DEMO_MARKER) is not None

    def read_splits(self) -> tuple[list[Sample], list[Sample] | None]:
        return self.read_samples("train"), self.read_samples("val") if self.locate_label_file("val").exists() else None

    def locate_label_file(self, split: str) -> Path:
        return locate_file(self.store.ensure_extracted("wider_face_split"), f"wider_face_{split}_bbx_gt.txt")

    def locate_images(self, split: str) -> Path:
        return locate_file(self.store.ensure_extracted(f"WIDER_{split}"), "images")

    def read_samples(self, split: str, images: bool = True) -> list[Sample]:
        """Read the labels of `split`. Without `images`, the image files are neither located nor downloaded."""
        path = self.locate_label_file(split)
        if images and path.is_file():
            return load_label_file(parse_wider_labels, path, self.locate_images(split))
        return parse_wider_labels(path, None)


def load_label_file(parse: Callable[[Path, Path], list[Sample]], path: Path, image_directory: Path) -> list[Sample]:
    """Return `parse(path, image_directory)` with the `image_info` of each sample, through the cache."""

    def read_samples() -> tuple[list[Sample], Metadata]:
        samples = []
        for block in batched(parse(path, image_directory), PREFETCH_FILE_COUNT):
            prefetch_files(sample.path for sample in block)
            for sample in block:
                info = read_image_info(sample.path)
                size = sample.size or (None if info.error else (info.width, info.height))
                samples.append(replace(sample, size=size, image_info=info))
        return samples, {}

    names = walk_directory(image_directory, include_hidden=True) if image_directory.is_dir() else ()
    dependencies = [str(path), *(f"{image_directory}/{name}" for name in names)]
    return read_with_cache((parse.__module__, str(path), str(image_directory)), dependencies, read_samples)[0]


def check_image_names(names: Iterable[str], source: Path) -> None:
    """Reject an empty list, a repeated name, and a path outside the image directory."""
    counts = Counter(names)
    if not counts:
        raise FacetrainError(f"{source} lists no image; check that it is the right file")
    for name, count in counts.items():
        if count > 1:
            raise FacetrainError(f"{source} lists {name} {count} times; keep one record for each image")
        if name.startswith("/") or ":" in name[:2] or ".." in name.split("/"):
            raise FacetrainError(f"{source} lists {name}, which is outside the image directory; use a path within it")


def parse_wider_labels(path: Path, image_directory: Path | None) -> list[Sample]:
    blocks = read_blocks(path)
    check_image_names((block.name for block in blocks), path)
    return [_create_sample(block, image_directory) for block in blocks]


def _create_sample(block: Block, image_directory: Path | None) -> Sample:
    rows = block.parse_rows((4 + len(ATTRIBUTES), 4)).astype(np.float32)
    attributes = dict(zip(ATTRIBUTES, rows.T[4:], strict=False))
    return Sample(
        block.name,
        locate_file(image_directory, block.name) if image_directory else Path(block.name),
        convert_from_xywh(rows),
        create_missing_landmarks(len(rows)),
        attributes["invalid"] == 1 if attributes else np.zeros(len(rows), bool),
        attributes=attributes,
        source=block.source,
        lines=np.array([line_number for line_number, _ in block.lines], np.int32),
    )
