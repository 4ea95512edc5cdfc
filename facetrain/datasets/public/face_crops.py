"""Face crops and scenes without faces, as sliding-window courses distribute them, with the CMU+MIT test set."""

import re
from collections import defaultdict
from pathlib import Path, PurePosixPath

import numpy as np

from facetrain.core.errors import FacetrainError
from facetrain.core.file_io import read_lines
from facetrain.core.parsing import parse_numbers
from facetrain.core.sample import Sample, create_missing_landmarks
from facetrain.datasets.file_index import FileIndex
from facetrain.datasets.formats.registry import suggest_format
from facetrain.datasets.image_info import read_image_info

LABEL_FILE = "ground_truth_bboxes.txt"
SCENE_DIRECTORY, CROP_DIRECTORY = re.compile(r"(?i)non.?face|negative|background"), re.compile(r"(?i)face|positive")


class FaceCrops:
    """Directories are recognized by name, as `train_non_face_scenes/` and `caltech_faces/`, or by `LABEL_FILE`.

    Args:
        download: Unused; every data set accepts it.
    """

    demo = False

    def __init__(self, root: str | Path | None = None, download: bool = True) -> None:
        if root is None:
            raise FacetrainError("face crops and CMU+MIT are not downloaded; name them with data.root=DIR or -d DIR")
        self.file_index = FileIndex(root)
        self.root = self.file_index.root
        self.problems: list[str] = []
        self.notes: list[str] = []
        # The course's extra test scenes have a label file too.
        self.label_names = sorted(self.file_index.list_by_name(LABEL_FILE), key=lambda name: "extra" in name.lower())

    def read_splits(self) -> tuple[list[Sample], list[Sample] | None]:
        self.problems, crops, scenes = [], [], []
        test_prefixes = tuple(map(_get_directory_prefix, self.label_names))
        for name in (name for name in self.file_index.images if not name.startswith(test_prefixes)):
            if SCENE_DIRECTORY.search(directory := name.rpartition("/")[0]):
                scenes.append(self._create_sample(name, []))
            elif CROP_DIRECTORY.search(directory):
                if (info := read_image_info(self.root / name)).error:
                    self.problems.append(info.error)
                else:
                    crops.append(self._create_sample(name, [[0, 0, info.width, info.height]]))
        if not (crops and scenes):
            raise FacetrainError(
                f"{self.root} needs a directory of crops with 'face' in its name, and one of scenes with 'non_face'; "
                f"{suggest_format(self.root, 'face_crops', self.file_index.files)}"
            )
        return crops + scenes, self.read_test_scenes() if self.label_names else None

    def read_test_scenes(self) -> list[Sample]:
        """Read every image in or under the label file's directory. One that the file omits has no faces."""
        if not self.label_names:
            remedy = suggest_format(self.root, "", self.file_index.files)
            raise FacetrainError(f"{self.root} holds no {LABEL_FILE}; {remedy}")
        label_name, boxes = self.label_names[0], defaultdict(list)
        path, prefix = self.root / label_name, _get_directory_prefix(label_name)
        for line, text in read_lines(path):
            stated_name, *values = text.rsplit(maxsplit=4)
            if len(box := parse_numbers(" ".join(values))) != 4 or not np.isfinite(box).all():
                raise FacetrainError(f"{path}:{line}: expected an image and xmin ymin xmax ymax, got {text[:60]!r}")
            images = [name for name in self.file_index.find_images(stated_name, label_name) if name.startswith(prefix)]
            if len(images := [name for name in images if name.endswith(f"/{stated_name}")] or images) != 1:
                raise FacetrainError(f"{path}:{line}: {len(images)} images match {stated_name}; there must be one")
            boxes[images[0]].append(box)
        if not boxes:
            raise FacetrainError(f"{path} lists no face; restore it")
        return [
            self._create_sample(name, boxes[name], prefix) for name in self.file_index.images if name.startswith(prefix)
        ]

    def _create_sample(self, name: str, boxes: list[list[float]], prefix: str = "") -> Sample:
        labels = np.array(boxes, np.float32).reshape(-1, 4), create_missing_landmarks(len(boxes))
        return Sample(name.removeprefix(prefix), self.root / name, *labels, np.zeros(len(boxes), bool))


def _get_directory_prefix(name: str) -> str:
    return name.removesuffix(PurePosixPath(name).name)
