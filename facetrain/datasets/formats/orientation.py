"""Labels of images with an EXIF orientation, which tools draw either on the displayed image or on its stored pixels."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from facetrain.core.detections import MIRRORED_LANDMARKS
from facetrain.core.image_io import TRANSPOSED_ORIENTATIONS
from facetrain.core.sample import Sample
from facetrain.datasets.image_info import get_image_info, swap_if_transposed

LABEL_ORIENTATIONS = (None, "displayed", "stored")
ORIENTATION_REMEDY = (
    "set data.label_orientation=stored if your labeling tool ignored EXIF, or data.label_orientation=displayed if not"
)
# EXIF orientations by the axes of the stored pixels that they flip. `TRANSPOSED_ORIENTATIONS` then transpose.
FLIPS_X, FLIPS_Y = {2, 3, 7, 8}, {3, 4, 6, 7}
MIRRORS = {2, 4, 5, 7}


def orient_samples(samples: Iterable[Sample], label_orientation: str | None) -> tuple[list[Sample], list[str]]:
    """Return `samples` in the coordinates of their displayed images, and a note if some labels are ambiguous."""
    oriented, ambiguous_names = [], []
    for sample in samples:
        info = get_image_info(sample)
        size, orientation = (info.width, info.height), info.orientation
        if orientation == 1 or sample.size not in (None, size, swap_if_transposed(size, orientation)):
            oriented.append(sample)
        elif label_orientation == "stored":
            oriented.append(
                transform_labels(replace(sample, size=size), orientation, swap_if_transposed(size, orientation))
            )
        elif label_orientation == "displayed":
            oriented.append(replace(sample, size=size))
        else:
            oriented.append(sample)
            # A stated size tells the two apart, unless they are equal.
            if len(sample.boxes) and (sample.size is None or size == swap_if_transposed(size, orientation)):
                ambiguous_names.append(sample.name)
    if not ambiguous_names:
        return oriented, []
    return oriented, [
        f"{len(ambiguous_names)} images, such as {ambiguous_names[0]}, have an EXIF rotation, and their labels were "
        f"read as drawn on the rotated image, which may be wrong; {ORIENTATION_REMEDY}."
    ]


def transform_labels(sample: Sample, orientation: int, stored_size: tuple[int, int]) -> Sample:
    """Map the boxes, landmarks and polygons of `sample` from stored pixels to pixels of the displayed image."""
    is_flipped = np.array([orientation in FLIPS_X, orientation in FLIPS_Y])

    def transform_points(points: np.ndarray) -> np.ndarray:
        points = np.where(is_flipped, np.array(stored_size, np.float32) - points, points)
        return points[..., ::-1].copy() if orientation in TRANSPOSED_ORIENTATIONS else points

    corners = sample.boxes.reshape(-1, 2, 2)
    return replace(
        sample,
        boxes=transform_points(np.where(is_flipped, corners[:, ::-1], corners)).reshape(-1, 4),
        landmarks=transform_points(sample.landmarks)[:, MIRRORED_LANDMARKS if orientation in MIRRORS else slice(None)],
        polygons=None if sample.polygons is None else transform_points(sample.polygons),
    )
