"""Training patches and regression targets for one of MTCNN's networks."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from facetrain.core.boxes import compute_box_centers, compute_box_sizes, find_best_matches
from facetrain.core.detections import Detections
from facetrain.core.image_ops import resize_image
from facetrain.core.pyramid import Pyramid
from facetrain.core.sample import Sample
from facetrain.inference.cascades.base import build_centered_boxes, make_square_boxes
from facetrain.inference.cascades.mtcnn import STAGE_INPUT_SIZES, Mtcnn, encode_boxes, encode_points
from facetrain.training.cascades.patches import map_images

NEGATIVE, PART, POSITIVE = range(3)
MAX_NEGATIVE_IOU, MIN_PART_IOU, MIN_POSITIVE_IOU = 0.3, 0.4, 0.65
MIN_FACE_SIZE, MAX_FACES_PER_IMAGE, WINDOWS_PER_FACE = 12, 12, 8
MAX_NEGATIVES_PER_IMAGE = 96
RANDOM_WINDOW_COUNTS = dict(zip(STAGE_INPUT_SIZES, (48, 8, 2), strict=True))  # per image, beside mined windows
MINING_PIXEL_COUNT = 200_000  # mining runs on a copy of about this size, which is five times as fast


class Examples(NamedTuple):
    patches: np.ndarray  # uint8 [N, size, size, 3]
    labels: np.ndarray  # NEGATIVE, PART or POSITIVE
    box_targets: np.ndarray  # [N, 4]
    landmark_targets: np.ndarray  # [N, 10], NaN where unlabelled


def generate_examples(
    samples: Sequence[Sample], patch_size: int, proposer: Mtcnn | None, rng: np.random.Generator
) -> Iterator[Examples]:
    """Yield each image's examples: random windows, the detections of `proposer`, and windows around its faces."""

    def crop_examples(sample: Sample, image: np.ndarray, rng: np.random.Generator) -> Examples:
        faces = Detections(sample.boxes, sample.ignore, sample.landmarks)
        if rng.random() < 0.5:
            faces, image = faces.flip_horizontally(image.shape[1]), np.ascontiguousarray(image[:, ::-1])
        is_usable = ~sample.ignore & (compute_box_sizes(sample.boxes).max(axis=1, initial=0) >= MIN_FACE_SIZE)
        windows = [_sample_face_windows(rng.permutation(faces.boxes[is_usable])[:MAX_FACES_PER_IMAGE], rng)]
        if proposer:
            resized = resize_image(image, scale := _sample_mining_scale(image, rng))
            windows.insert(0, rng.permutation(make_square_boxes(proposer.detect_windows(resized).boxes / scale)))
        # Random windows come first, so the limit never drops them: a network needs easy negatives too.
        random_count = RANDOM_WINDOW_COUNTS[patch_size] if proposer else MAX_NEGATIVES_PER_IMAGE
        windows.insert(0, _sample_random_windows(image, random_count, rng))
        return _label_windows(Pyramid(image), np.concatenate(windows), faces, is_usable, patch_size)

    return map_images(crop_examples, samples, rng)


def generate_window_scores(samples: Sequence[Sample], cascade: Mtcnn, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield the first network's scores for all the windows of each image."""

    def score_windows(_: Sample, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        pyramid = Pyramid(resize_image(image, _sample_mining_scale(image, rng)))
        levels = cascade.scales.generate_levels(pyramid, STAGE_INPUT_SIZES[0])
        return np.concatenate([np.zeros(1), *(cascade.networks[0](level[None])[0].ravel() for level, _ in levels)])

    return map_images(score_windows, samples, rng)


def _sample_mining_scale(image: np.ndarray, rng: np.random.Generator) -> float:
    return float(min(1, (MINING_PIXEL_COUNT * 3 / image.size) ** 0.5 * rng.uniform(0.7, 1.3)))


def _sample_face_windows(face_boxes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    boxes = face_boxes.repeat(WINDOWS_PER_FACE, axis=0)
    sizes = np.sqrt(compute_box_sizes(boxes).prod(axis=1, keepdims=True))
    noise = rng.choice([0.06, 0.2], (len(boxes), 1)) * rng.standard_normal((len(boxes), 3))
    return build_centered_boxes(compute_box_centers(boxes) + noise[:, :2] * sizes, 1.05 * sizes * np.exp(noise[:, 2:]))


def _sample_random_windows(image: np.ndarray, window_count: int, rng: np.random.Generator) -> np.ndarray:
    sizes = MIN_FACE_SIZE * max(1, min(image.shape[:2]) / MIN_FACE_SIZE / 2) ** rng.random((window_count, 1))
    return build_centered_boxes(rng.random((window_count, 2)) * image.shape[1::-1], sizes)


def _label_windows(
    pyramid: Pyramid, windows: np.ndarray, faces: Detections, is_usable: np.ndarray, patch_size: int
) -> Examples:
    if not len(faces):
        faces, is_usable = Detections(np.zeros((1, 4)), np.zeros(1), np.full((1, 5, 2), np.nan)), np.zeros(1, bool)
    assert faces.landmarks is not None
    face_indices, ious = find_best_matches(windows, faces.boxes.astype(np.float32))
    is_negative, is_on_face = ious < MAX_NEGATIVE_IOU, (ious >= MIN_PART_IOU) & is_usable[face_indices]
    keep = is_negative & (is_negative.cumsum() <= MAX_NEGATIVES_PER_IMAGE)
    keep |= is_on_face & (is_on_face.cumsum() <= 2 * MAX_NEGATIVES_PER_IMAGE)
    windows, face_indices = windows[keep], face_indices[keep]
    return Examples(
        pyramid.resample_patches(windows, patch_size),
        np.digitize(ious[keep], (MIN_PART_IOU, MIN_POSITIVE_IOU)),
        encode_boxes(faces.boxes[face_indices], windows).astype(np.float32),
        encode_points(faces.landmarks[face_indices], windows).astype(np.float32),
    )
