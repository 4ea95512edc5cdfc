"""Writing a self-contained data set from a detector's output, for people to correct."""

import csv
import io
import os
import posixpath
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from facetrain.core.boxes import compute_box_sizes
from facetrain.core.errors import FacetrainError
from facetrain.core.file_io import WriteError, name_write_errors
from facetrain.core.image_io import read_image, write_image
from facetrain.core.parallel import get_cpu_count, thread_map
from facetrain.core.sample import Sample, create_missing_landmarks
from facetrain.datasets.file_index import FILE_TYPE_DIRECTORY, get_pairing_key
from facetrain.datasets.image_info import read_image_info
from facetrain.datasets.validation import MIN_BOX_SIZE
from facetrain.datasets.writers import LABEL_WRITERS, get_image_directory
from facetrain.inference.backend_detector import BackendDetector
from facetrain.loading import load
from facetrain.media.jobs.inputs import find_inputs
from facetrain.storage.model_zoo import find_most_accurate_model

REVIEW_FILE, README_FILE = "review.csv", "README.txt"
MARKER_FILE = ".facetrain-label"  # excludes a result from the inputs of a later call
COPIED_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")  # which every labeling tool opens
CANDIDATE_THRESHOLD_RATIO = 0.5  # a detection from this fraction of the threshold may be a missed face


class ReviewEntry(NamedTuple):
    """How likely the labels of `image`, a path relative to the output directory, are to need a correction.

    Attributes:
        candidate_count: The detections that score just under the threshold, and so are not labels.
        uncertainty: The sum of a term for each detection that is 1 at the threshold, and falls linearly to 0 at the
            score 1 and at the lowest score of a candidate. An image without faces gets 1 more.
    """

    image: str
    face_count: int
    candidate_count: int
    uncertainty: float


@dataclass(frozen=True)
class LabelingResult:
    """`review` has an entry for each image, the most uncertain first. `problems` names each skipped file."""

    directory: Path
    description: str
    review: list[ReviewEntry]
    problems: list[str]


def label_images(
    paths: Sequence[str | os.PathLike[str]] | str | os.PathLike[str],
    output_directory: str | os.PathLike[str],
    format: str = "coco",
    weights: str | os.PathLike[str] | None = None,
    *,
    threshold: float | None = None,
    size: str | int = "auto",
    landmarks: bool = True,
) -> LabelingResult:
    """Copy images into `output_directory`, and write the faces that a model detects in them as labels.

    Args:
        paths: Image files, directories or glob patterns.
        output_directory: Must be new or empty, so that corrected labels are never replaced.
        format: "coco", "yolo", "voc", "cvat" or "labelme".
        weights: As for `facetrain.load`, like `threshold` and `size`. Default: the most accurate bundled model.
        landmarks: Write them if the model and the format have them.
    """
    if format not in LABEL_WRITERS:
        raise FacetrainError(f"format must be one of {', '.join(LABEL_WRITERS)}, got {format!r}")
    directory = Path(output_directory).expanduser()
    _check_empty(directory)
    images, problems = _list_images([paths] if isinstance(paths, str | os.PathLike) else paths, directory)
    weights = find_most_accurate_model() if weights is None else weights
    detector = load(weights, threshold=threshold, size=size, threads=max(1, get_cpu_count() // len(images)))
    model_name = ascii(Path(weights).name)[1:-1]
    description = f"Model-labelled by facetrain with {model_name} at a score threshold of {detector.threshold:.3g}"

    samples, review = [], []
    with _stage_directory(directory) as staging_directory:
        label_image = partial(_label_image, detector, staging_directory / get_image_directory(format))
        with closing(thread_map(label_image, images, detector.workers)) as results:
            for result in results:
                if isinstance(result, str):
                    problems.append(result)
                else:
                    sample, entry = result
                    samples.append(sample if landmarks else replace(sample, landmarks=sample.landmarks * np.nan))
                    review.append(entry)
        if not samples:
            raise FacetrainError(f"no image could be read; {problems[-1]}")
        review.sort(key=lambda entry: -entry.uncertainty)
        readme = (
            f"{description}.\nNo person has checked the labels. {REVIEW_FILE} lists the most uncertain images first.\n"
        )
        other_files = {README_FILE: readme, REVIEW_FILE: _serialize_review(review), MARKER_FILE: ""}
        for name, text in (*LABEL_WRITERS[format](samples, description), *other_files.items()):
            with name_write_errors(directory / name):
                (path := staging_directory / name).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(text.encode())
    return LabelingResult(directory, description, review, problems)


def _list_images(paths: Sequence[str | os.PathLike[str]], directory: Path) -> tuple[list[tuple[Path, str]], list[str]]:
    """Return each image with the path of its copy without a suffix, and a message for each file of another type."""
    arguments = [Path(path).expanduser().resolve() for path in paths]

    @cache
    def is_earlier_result(parent: Path) -> bool:
        return (parent / MARKER_FILE).exists() and not any(path.is_relative_to(parent.resolve()) for path in arguments)

    images, problems, used_keys = [], [], set()
    for entry in find_inputs(paths, directory, ()):
        if isinstance(entry.source, Path) and any(map(is_earlier_result, entry.source.parents)):
            continue
        if entry.kind != "image" or not isinstance(entry.source, Path):
            problems.append(f"{entry.source} is not an image in a supported format; convert it to JPEG or PNG")
            continue
        # Label files are paired with images by stem, and tools treat directories such as `images/` specially.
        printable_name = "".join(char if char.isprintable() and char != "\\" else "_" for char in entry.name)
        *parents, file_name = (part.strip(". ") or "_" for part in printable_name.split("/"))
        parents = [part for part in parents if not FILE_TYPE_DIRECTORY.fullmatch(part)]
        stem = base_stem = posixpath.join(*parents, posixpath.splitext(file_name)[0])
        copy_count = 1
        while (key := get_pairing_key(f"{stem}.jpg")) in used_keys:
            copy_count += 1
            stem = f"{base_stem}-{copy_count}"
        used_keys.add(key)
        images.append((entry.source, stem))
    if not images:
        raise FacetrainError(f"no image is at {', '.join(map(str, paths))}; name image files, or directories of them")
    return images, problems


def _label_image(
    detector: BackendDetector, directory: Path, source: tuple[Path, str]
) -> tuple[Sample, ReviewEntry] | str:
    """Copy one image into `directory` and detect its faces. Return the error message for an unreadable file."""
    source_path, stem = source
    try:
        image = read_image(source_path)
    except FacetrainError as error:
        return str(error)
    # Labeling tools disagree on whether to apply an EXIF rotation, so such an image is saved upright.
    is_copied = source_path.suffix.lower() in COPIED_SUFFIXES and read_image_info(source_path).orientation == 1
    suffix = source_path.suffix.lower() if is_copied or source_path.suffix.lower() == ".png" else ".jpg"
    path = directory / f"{stem}{suffix}"
    if is_copied:
        with name_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source_path, path)
    else:
        write_image(path, image)
        image = read_image(path)

    threshold, min_score = detector.threshold, CANDIDATE_THRESHOLD_RATIO * detector.threshold
    candidates = detector.at_threshold(min_score).detect(image)
    candidates = candidates[(compute_box_sizes(candidates.boxes) > MIN_BOX_SIZE).all(axis=1)]
    faces = candidates[candidates.scores >= threshold]
    sample = Sample(
        f"{stem}{suffix}",
        path,
        faces.boxes,
        create_missing_landmarks(len(faces)) if faces.landmarks is None else faces.landmarks,
        np.zeros(len(faces), bool),
        (image.shape[1], image.shape[0]),
        class_ids=faces.class_ids,
        class_names=detector.class_names,
    )
    uncertainty = np.interp(candidates.scores, (min_score, threshold, 1), (0, 1, 0)).sum() + (len(faces) == 0)
    name = f"{directory.name}/{sample.name}"  # with this prefix, a spreadsheet never reads it as a formula
    return sample, ReviewEntry(name, len(faces), len(candidates) - len(faces), round(float(uncertainty), 2))


def _serialize_review(review: Sequence[ReviewEntry]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer).writerows([("image", "faces", "candidates", "uncertainty"), *review])
    return buffer.getvalue()


def _check_empty(directory: Path) -> None:
    """Hidden files, such as the staging directory of a killed process, do not count."""
    if directory.exists() and (not directory.is_dir() or any(path.name[0] != "." for path in directory.iterdir())):
        raise FacetrainError(f"{directory} is not an empty directory, and labels are never replaced; choose a new one")


@contextmanager
def _stage_directory(directory: Path) -> Iterator[Path]:
    """Yield a hidden directory whose entries move into `directory` if the block succeeds."""
    is_new = not directory.exists()
    with name_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        staging_directory = Path(tempfile.mkdtemp(".part", f"{MARKER_FILE}.", directory))
    try:
        yield staging_directory
        _check_empty(directory)
        for path in list(staging_directory.iterdir()):
            path.replace(directory / path.name)
    except WriteError as error:
        raise WriteError(directory, error.cause) from error
    finally:
        shutil.rmtree(staging_directory)
        if is_new:
            with suppress(OSError):  # not empty, so the block succeeded
                directory.rmdir()
