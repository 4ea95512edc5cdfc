"""Grayscale training patches for a sliding-window classifier: faces, and mined false positives."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from facetrain.core.boxes import compute_box_areas, compute_box_centers, compute_box_sizes, find_best_matches
from facetrain.core.detections import Detections
from facetrain.core.errors import FacetrainError
from facetrain.core.image_io import read_image
from facetrain.core.parallel import get_cpu_count, thread_map
from facetrain.core.pyramid import Pyramid
from facetrain.core.sample import Sample
from facetrain.inference.cascades.base import build_centered_boxes
from facetrain.inference.cascades.sliding_window import SlidingWindow, convert_to_grayscale

log = logging.getLogger(__name__)

MAX_ZOOM = 1.3  # a face that needs more upscaling is too blurred to train on
MAX_BACKGROUND_IOU = 0.1


def map_images[Result](
    function: Callable[[Sample, np.ndarray, np.random.Generator], Result],
    samples: Sequence[Sample],
    rng: np.random.Generator,
) -> Iterator[Result]:
    """Call `function` on each readable image, in random order and on every core, with a generator per image."""

    def process_image(job: tuple[int, int]) -> list[Result]:
        sample_index, seed = job
        try:
            image = read_image(samples[sample_index].path)
        except FacetrainError as error:
            log.warning("Left out of training: %s", error)
            return []
        return [function(samples[sample_index], image, np.random.default_rng(seed))]

    jobs = zip(rng.permutation(len(samples)).tolist(), rng.integers(2**63, size=len(samples)).tolist(), strict=True)
    with closing(thread_map(process_image, jobs, get_cpu_count())) as results:
        for result in results:
            yield from result


def _collect_patches(
    chunks: Iterator[np.ndarray], max_count: int, window_size: int, is_timed_out: Callable[[], bool]
) -> np.ndarray:
    """Concatenate `chunks` until there are `max_count` patches, or at least one and `is_timed_out()`."""
    patches, patch_count = [np.zeros((0, window_size, window_size), np.uint8)], 0
    for chunk in chunks:
        patches.append(chunk)
        if (patch_count := patch_count + len(chunk)) >= max_count or (patch_count and is_timed_out()):
            break
    return np.concatenate(patches)[:max_count]


def _select_usable_boxes(sample: Sample, window_size: int) -> np.ndarray:
    """Return the boxes that are large enough for the window, without those that WIDER flags for occlusion or pose."""
    is_usable = ~sample.ignore & (compute_box_areas(sample.boxes) >= (window_size / MAX_ZOOM) ** 2)
    for name in {"occlusion", "pose"} & sample.attributes.keys():
        is_usable &= sample.attributes[name] == 0
    return sample.boxes[is_usable]


def compute_median_aspect_ratio(samples: Sequence[Sample], window_size: int) -> float:
    sizes = compute_box_sizes(np.concatenate([_select_usable_boxes(sample, window_size) for sample in samples]))
    if not len(sizes):
        raise FacetrainError(f"no training face is {window_size / MAX_ZOOM:.0f} pixels or more, as this model needs")
    return float(np.median(sizes[:, 0] / sizes[:, 1]))


def sample_face_patches(
    samples: Sequence[Sample],
    window_size: int,
    max_count: int,
    jitter: float,
    rng: np.random.Generator,
    is_timed_out: Callable[[], bool],
) -> np.ndarray:
    """Return each face followed by its mirror image, shifted and scaled by up to `jitter`, as a scan samples them."""

    def crop_faces(sample: Sample, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        boxes = _select_usable_boxes(sample, window_size).repeat(2, axis=0)
        sizes, noise = np.sqrt(compute_box_areas(boxes))[:, None], rng.uniform(-jitter, jitter, (len(boxes), 3))
        windows = build_centered_boxes(compute_box_centers(boxes) + noise[:, :2] * sizes, sizes * (1 + noise[:, 2:]))
        patches = Pyramid(convert_to_grayscale(image)).resample_patches(windows, window_size, cv2.BORDER_REFLECT)
        patches[1::2] = patches[1::2, :, ::-1]
        return patches

    usable_samples = [sample for sample in samples if len(_select_usable_boxes(sample, window_size))]
    return _collect_patches(map_images(crop_faces, usable_samples, rng), max_count, window_size, is_timed_out)


def mine_false_positives(
    detector: SlidingWindow,
    samples: Sequence[Sample],
    max_count: int,
    rng: np.random.Generator,
    is_timed_out: Callable[[], bool],
) -> np.ndarray:
    """Sample background windows that `detector` accepts, in proportion to their odds, from 100 or more images."""
    window_size = detector.classifier.window_size
    scenes = [s for s in samples if s.size and compute_box_areas(s.boxes).sum() < s.size[0] * s.size[1] / 2]
    max_per_image = -(-max_count // min(100, len(scenes) or 1))
    max_per_level = 4 * max_per_image

    def mine_image(sample: Sample, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        # A random flip and shift give each round different windows of the same image.
        is_flipped, shift = rng.random() < 0.5, rng.integers(min(4, *image.shape[:2]))
        patches, priorities = [np.zeros((0, window_size, window_size), np.uint8)], [np.zeros(0)]
        for matches in detector.scan_pyramid(
            np.ascontiguousarray((image[:, ::-1] if is_flipped else image)[shift:, shift:])
        ):
            keys = matches.logits + rng.gumbel(
                size=len(matches.logits)
            )  # the top keys are a sample weighted by the odds
            is_over_limit = len(keys) > max_per_level
            indices = np.argpartition(-keys, max_per_level)[:max_per_level] if is_over_limit else np.arange(len(keys))
            if len(sample.boxes) and len(indices):
                windows = Detections(matches.boxes[indices] + shift, keys[indices])
                boxes = (windows.flip_horizontally(image.shape[1]) if is_flipped else windows).boxes
                indices = indices[find_best_matches(boxes, sample.boxes)[1] < MAX_BACKGROUND_IOU]
            patches.append(
                sliding_window_view(matches.level, (window_size, window_size))[*matches.corners[indices].T[::-1]]
            )
            priorities.append(keys[indices])
        return np.concatenate(patches)[np.argsort(-np.concatenate(priorities))[:max_per_image]]

    return _collect_patches(map_images(mine_image, scenes, rng), max_count, window_size, is_timed_out)
