"""WIDER's Easy, Medium and Hard lists, which exist only in the `.mat` files of its evaluation kit."""

import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from facetrain.core.boxes import convert_from_xywh
from facetrain.core.download import Remote, download_file, extract_archive, lock_directory
from facetrain.core.errors import FacetrainError, get_first_line
from facetrain.core.file_io import locate_file
from facetrain.datasets.cache import get_cache_directory
from facetrain.datasets.public.archives import ArchiveStore

_MIRROR_URL = (
    "https://raw.githubusercontent.com/ShiqiYu/libfacedetection.train/"
    "0047ac24afb1a50a0c6105001c89d1b5b805dbf1/data/widerface/labelv2/val/gt"
)
_SHA256 = {
    "easy": "c2fb672d16f75653eb89fb8bc437a7d060896a71cd7a65c1a5a3e4479024099c",
    "medium": "4a031970bc132cef5cfacd05068aabcf4fe15d4a31a1e9f4f00eb134fdf449c1",
    "hard": "bb1af19dc5bc4dd9517dd8ae8096326c68175f2c3411763bdd4f23fa98638b78",
}
SUBSETS = {
    name: Remote(f"wider_{name}_val.mat", (f"{_MIRROR_URL}/wider_{name}_val.mat",), (f"sha256:{checksum}",))
    for name, checksum in _SHA256.items()
}
SUBSET_DIRECTORIES = ("eval_tools/ground_truth", "ground_truth", "wider_face_split", "val/gt", "labelv2/val/gt", ".")
OFFICIAL_NAME = re.compile(r"(\d+)--[^/]+/\1_[^/]+")
VALIDATION_IMAGE_COUNT = 3226


@dataclass(frozen=True)
class GroundTruth:
    """One image's faces: `boxes [N, 4]`, and `counted [subsets, N]`, which says whether each counts in each subset."""

    boxes: np.ndarray
    counted: np.ndarray


def get_image_stem(name: str) -> str:
    """Return an image's path without its suffix."""
    return name.rpartition(".")[0] if "." in name.rpartition("/")[2] else name


def get_image_key(name: str) -> str:
    """Return a key that is independent of the suffix and the letter case."""
    return get_image_stem(name).casefold()


def has_official_names(names: Iterable[str]) -> bool:
    return all(OFFICIAL_NAME.fullmatch(name) for name in names)


def find_subsets(store: ArchiveStore) -> Path | None:
    """Return a directory that has the three files, without using the network."""
    directories = [locate_file(root, name) for root in store.search_directories for name in SUBSET_DIRECTORIES]
    if directory := next(filter(_has_subsets, [*directories, _get_default_directory()]), None):
        return directory
    if archive := store.find_path("eval_tools.zip"):
        target = get_cache_directory() / "wider_face" / "eval_tools"
        if not target.exists():
            extract_archive(archive, target)
        return next(filter(_has_subsets, [target / "ground_truth"]), None)
    return None


def fetch_subsets(directory: Path | None = None) -> Path:
    """Download the three files; by default into the cache, so that the data directory may be read-only."""
    directory = directory or _get_default_directory()
    with lock_directory(directory):
        for remote in SUBSETS.values():
            if not (directory / remote.name).exists():
                download_file(remote, directory)
    return directory


def read_subsets(directory: Path) -> dict[str, GroundTruth]:
    """Return the official ground truth of each validation image, by its name without a suffix."""
    easy, *others = (
        _read_mat(
            locate_file(directory, remote.name),
            "gt_list",
            *(() if index else ("event_list", "file_list", "face_bbx_list")),
        )
        for index, remote in enumerate(SUBSETS.values())
    )
    ground_truth = {}
    for event_index, event in enumerate(easy["event_list"][:, 0]):
        counted_lists = [mat["gt_list"][event_index, 0][:, 0] for mat in (easy, *others)]
        images = zip(
            easy["file_list"][event_index, 0][:, 0],
            easy["face_bbx_list"][event_index, 0][:, 0],
            *counted_lists,
            strict=True,
        )
        for image, rows, *face_number_lists in images:
            counted = np.zeros((len(SUBSETS), len(rows) + 1), bool)  # MATLAB counts from 1
            for row, face_numbers in zip(counted, face_number_lists, strict=True):
                row[face_numbers.astype(np.intp).ravel()] = True
            ground_truth[f"{event[0]}/{image[0]}"] = GroundTruth(
                convert_from_xywh(rows.reshape(-1, 4).astype(float)), counted[:, 1:]
            )
    return ground_truth


def _read_mat(path: Path, *names: str) -> dict[str, np.ndarray]:
    from scipy.io.matlab import MatReadError, loadmat

    try:
        content = loadmat(path, variable_names=names)
        return {name: content[name] for name in names}
    except (MatReadError, OSError, ValueError, TypeError, KeyError, IndexError, zlib.error) as error:
        raise FacetrainError(f"{path} is not WIDER's file of that name ({get_first_line(error)}); delete it") from error


def _get_default_directory() -> Path:
    return get_cache_directory() / "wider_face" / "ground_truth"


def _has_subsets(directory: Path) -> bool:
    return all(locate_file(directory, remote.name).is_file() for remote in SUBSETS.values())
