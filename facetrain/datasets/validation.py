"""Removing the images and boxes that cannot be trained on."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from facetrain.core.boxes import clip_boxes, compute_box_sizes
from facetrain.core.sample import Sample
from facetrain.datasets.formats.orientation import ORIENTATION_REMEDY
from facetrain.datasets.image_info import get_image_info

MIN_BOX_SIZE = 2  # pixels; a smaller box is an accidental click


def filter_valid_samples(samples: Iterable[Sample]) -> tuple[list[Sample], list[str]]:
    """Apply `validate_sample` to each sample, and return the valid samples and all the messages."""
    samples, valid_samples, problems = list(samples), [], []
    for sample, is_clean in zip(samples, _find_clean_samples(samples), strict=True):
        valid_sample, messages = (sample, []) if is_clean else validate_sample(sample)
        valid_samples += [valid_sample] if valid_sample else []
        problems += messages
    return valid_samples, problems


def validate_sample(sample: Sample) -> tuple[Sample | None, list[str]]:
    """Return `sample` with its size set and its valid boxes clipped, and a message for each removed box.

    The result is None if the image is unreadable, or if its labels state another size.
    """
    info = get_image_info(sample)
    if info.error:
        return None, [info.error]
    size = info.width, info.height
    if sample.size not in (None, size):
        remedy = f"; if it has an EXIF rotation, {ORIENTATION_REMEDY}" * (sample.size == size[::-1])
        return None, [f"{sample.source}: {sample.name} is labelled as {sample.size} but shows as {size}{remedy}"]
    boxes = clip_boxes(sample.boxes, *size)
    is_valid = (compute_box_sizes(boxes) >= MIN_BOX_SIZE).all(axis=1) & np.isfinite(sample.boxes).all(axis=1)
    clipped = replace(sample, size=size, boxes=boxes, image_info=info)
    if is_valid.all():
        return clipped, []
    return clipped.select(is_valid), [
        _describe_box(sample, index, size) for index in np.flatnonzero(~is_valid).tolist()
    ]


def _find_clean_samples(samples: list[Sample]) -> list[bool]:
    """Return whether `validate_sample` is known to leave each sample unchanged, from one pass over all boxes."""
    if not samples:
        return []
    is_clean = np.array([sample.image_info is not None and sample.size == sample.image_info[:2] for sample in samples])
    image_indices = np.repeat(np.arange(len(samples)), [len(sample.boxes) for sample in samples])
    widths, heights = np.array([sample.size or (0, 0) for sample in samples], np.float32).T
    x1, y1, x2, y2 = np.concatenate([sample.boxes for sample in samples]).T
    is_inside = (x1 >= 0) & (y1 >= 0) & (x2 <= widths[image_indices]) & (y2 <= heights[image_indices])
    is_clean[image_indices[~(is_inside & (x2 >= x1 + MIN_BOX_SIZE) & (y2 >= y1 + MIN_BOX_SIZE))]] = False
    return is_clean.tolist()


def _describe_box(sample: Sample, face_index: int, size: tuple[int, int]) -> str:
    box, location = sample.boxes[face_index], str(sample.source or sample.path)
    if sample.lines is not None:
        location = sample.location_format.format(source=location, line=sample.lines[face_index])
    if not np.isfinite(box).all():
        return f"{location}: a box in {sample.name} has a value that is not a finite number"
    width, height = box[2:] - box[:2]
    if min(width, height) < MIN_BOX_SIZE:
        return f"{location}: a box in {sample.name} is {width:g} x {height:g} pixels"
    return f"{location}: a box lies outside {sample.name}, which is {size[0]} x {size[1]} pixels"
