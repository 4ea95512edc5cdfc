"""WIDER FACE's test split. Its labels are private, so its authors score an archive of predictions."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from facetrain.core.download import Remote
from facetrain.core.errors import FacetrainError
from facetrain.core.file_io import locate_file, open_atomic, read_lines
from facetrain.core.sample import Sample, create_missing_landmarks
from facetrain.datasets.public.archives import ArchiveStore
from facetrain.datasets.public.wider import PARTS, check_image_names
from facetrain.evaluation.benchmarks.wider import name_prediction_files
from facetrain.evaluation.evaluator import predict_samples, track_progress
from facetrain.evaluation.predictions import convert_to_rows, format_block
from facetrain.inference.detector import Detector

ARCHIVE_NAME, TEST_IMAGE_COUNT = "submission.zip", 16_097
TEST_IMAGES = Remote(
    "WIDER_test.zip",
    ("https://huggingface.co/datasets/CUHK-CSE/wider_face/resolve/main/data/WIDER_test.zip",),
    ("sha256:3b0313e11ea292ec58894b47ac4c0503b230e12540330845d70a7798241f88d3",),
)


def list_test_samples(root: Path | None, download: bool) -> list[Sample]:
    """Return an unlabeled sample for each line of the official test list."""
    store = ArchiveStore("wider_face", PARTS | {"WIDER_test": TEST_IMAGES}, root, download, "or use --split val")
    list_path = locate_file(store.ensure_extracted("wider_face_split"), "wider_face_test_filelist.txt")
    if not list_path.is_file():
        raise FacetrainError(f"the data set has no test split: {list_path} is missing; choose another --split")
    names = [name for _, name in read_lines(list_path)]
    check_image_names(names, list_path)
    directory = locate_file(store.ensure_extracted("WIDER_test"), "images")
    no_faces = np.zeros((0, 4), np.float32), create_missing_landmarks(0), np.zeros(0, bool)
    samples = [Sample(name, locate_file(directory, name), *no_faces) for name in names]
    if missing_paths := [sample.path for sample in samples if not sample.path.is_file()]:
        raise FacetrainError(
            f"{len(missing_paths)} of {len(names)} test images are missing, such as {missing_paths[0]}; "
            f"extract {TEST_IMAGES.name} again"
        )
    return samples


def write_submission(path: Path, detector: Detector, samples: Sequence[Sample], show_progress: bool) -> None:
    """Write a ZIP archive of `<event>/<image>.txt`. Its bytes depend only on the detections."""
    file_names = name_prediction_files([sample.name for sample in samples])
    outcomes = track_progress(predict_samples(detector, samples), len(samples), show_progress)
    with open_atomic(path) as file, zipfile.ZipFile(file, "w") as archive:
        for file_name, sample, outcome in zip(file_names, samples, outcomes, strict=True):
            if isinstance(outcome, FacetrainError):
                raise FacetrainError(f"a submission needs every test image: {outcome}")
            content = format_block(sample.name, convert_to_rows(outcome))
            archive.writestr(zipfile.ZipInfo(file_name), content, zipfile.ZIP_DEFLATED)
