"""FDDB (Jain and Learned-Miller, 2010): ten folds of images with ellipses around the faces."""

from pathlib import Path

import numpy as np

from facetrain.core.download import Remote
from facetrain.core.errors import FacetrainError
from facetrain.core.file_io import locate_file, read_lines
from facetrain.core.sample import Sample, create_missing_landmarks
from facetrain.datasets.public.archives import ArchiveStore
from facetrain.datasets.public.text_records import Block, read_blocks
from facetrain.datasets.public.wider import check_image_names

IMAGE_COUNT = 2845
FOLD_COUNT = 10
_SITE_URL = "http://vis-www.cs.umass.edu/fddb"
PARTS = {
    "FDDB-folds": Remote("FDDB-folds.tgz", (f"{_SITE_URL}/FDDB-folds.tgz",), ("md5:4cf9badc939a3398a0d6f3a3c8540f55",)),
    "originalPics": Remote(
        "originalPics.tar.gz",
        ("http://tamaraberg.com/faceDataset/originalPics.tar.gz", f"{_SITE_URL}/originalPics.tar.gz"),
        ("md5:cf414253ac596cd858daae0cc321d793",),
    ),
}


class FDDB:
    """`FDDB-folds/`, with `2002/` and `2003/` beside it or inside `originalPics/`."""

    def __init__(self, root: str | Path | None = None, download: bool = True) -> None:
        self.store = ArchiveStore("fddb", PARTS, root, download, "from any copy of FDDB")

    def read_samples(self) -> list[Sample]:
        """Read the folds that exist. `attributes["ellipse"]` is `[N, 5]`: radii, angle, center."""
        fold_directory = self.store.ensure_extracted("FDDB-folds")
        year_directory = self.store.find_path("2002", "2003")
        image_directory = year_directory.parent if year_directory else self.store.ensure_extracted("originalPics")
        samples = []
        for fold in range(1, FOLD_COUNT + 1):
            list_path, label_path = (
                locate_file(fold_directory, f"FDDB-fold-{fold:02}{suffix}.txt") for suffix in ("", "-ellipseList")
            )
            if not list_path.exists() and not label_path.exists():
                continue
            blocks = {block.name: block for block in read_blocks(label_path)}
            for name in (
                [text.replace("\\", "/") for _, text in read_lines(list_path)] if list_path.exists() else blocks
            ):
                if name not in blocks:
                    raise FacetrainError(
                        f"{list_path} lists {name}, which {label_path.name} lacks; restore the two files"
                    )
                samples.append(_create_sample(blocks[name], locate_file(image_directory, f"{name}.jpg")))
        check_image_names((sample.name for sample in samples), fold_directory)
        return samples


def _create_sample(block: Block, path: Path) -> Sample:
    ellipses = block.parse_rows((6, 5))[:, :5]
    if not (np.abs(ellipses) < 1e4).all():
        raise FacetrainError(f"{block.source}: an ellipse of {block.name} has a value out of range; restore the file")
    major_radius, minor_radius, angle, x, y = ellipses.T
    half_width = np.hypot(major_radius * np.cos(angle), minor_radius * np.sin(angle))
    half_height = np.hypot(major_radius * np.sin(angle), minor_radius * np.cos(angle))
    boxes = np.stack([x - half_width, y - half_height, x + half_width, y + half_height], axis=1, dtype=np.float32)
    ignore = np.zeros(len(boxes), bool)
    return Sample(
        block.name, path, boxes, create_missing_landmarks(len(boxes)), ignore, None, {"ellipse": ellipses}, block.source
    )
