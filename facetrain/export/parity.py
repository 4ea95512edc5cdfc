"""Comparing an export's outputs with its network's. No file is written unless they match."""

from collections.abc import Iterator

import cv2
import numpy as np

from facetrain.core.errors import FacetrainError, get_first_line
from facetrain.core.image_io import get_sample_image_path, read_image
from facetrain.core.nms import SUPPRESSIONS
from facetrain.inference.backends.base import Backend, Candidates
from facetrain.models.backend import TorchBackend
from facetrain.models.checkpoints import LoadedNetwork
from facetrain.storage.model_spec import ModelSpec

SCORE_TOLERANCE = 1e-3
PIXEL_TOLERANCE = 0.5  # also in degrees, for angles
MAX_COORDINATE_RATIO = 4  # to the image size; beyond it, `exp` magnifies rounding errors to many pixels
MAX_SWAPPED_PRIORS = 2  # where two scores almost tie, rounding decides the proposal or the class
TEST_SHAPES = ((1, 1, 1), (3, 128, 384), (1, 512, 256))  # N, H, W: the smallest input, a batch, a tall image


def verify_candidates(exported: Backend, weights: LoadedNetwork) -> None:
    """Compare every prior's outputs on a portrait. A dynamic graph is run at sizes other than the traced one."""
    reference, compared_count = TorchBackend(weights.network, weights.spec, "cpu"), 0
    for images in _generate_test_batches(exported.spec):
        actual, expected = _run_export(exported, images), reference(images)
        is_compared = (np.abs(expected.boxes) < MAX_COORDINATE_RATIO * max(*images.shape[1:3], 256)).all(axis=2)
        compared_count += int(is_compared.sum())
        if actual.scores.shape == expected.scores.shape:
            is_swapped = np.minimum(actual.scores, expected.scores) == 0
            is_swapped &= actual.scores + expected.scores > SCORE_TOLERANCE
            if actual.class_ids is not None:
                is_swapped |= actual.class_ids != expected.class_ids
            is_compared &= ~is_swapped | (is_swapped.sum() > MAX_SWAPPED_PRIORS)
        for name, values in expected.columns.items():
            _check_close(name, actual.columns.get(name), values, is_compared, images)
    if not compared_count:
        raise FacetrainError("all boxes of this network are far outside the image; train it for longer")


def verify_detections(exported: Backend, reference: Backend) -> None:
    """Compare a graph that includes NMS with `core.nms` applied to the same graph without it."""
    spec = reference.spec
    for images in _generate_test_batches(spec):
        actual, candidates = _run_export(exported, images), reference(images)
        for index, scores in enumerate(candidates.scores):
            order = np.argsort(-scores, kind="stable")[: (scores >= spec.threshold).sum()]
            expected = SUPPRESSIONS[spec.suppression](candidates.select_detections(index, order), spec.iou)
            faces = actual.select_detections(index, np.flatnonzero(actual.scores[index]))
            for name in candidates.columns:
                _check_close(name, getattr(faces, name), getattr(expected, name), slice(None), images)


def _generate_test_batches(spec: ModelSpec) -> Iterator[np.ndarray]:
    portrait = read_image(get_sample_image_path("astronaut.png"))
    for batch_size, *sizes in [(1, *spec.input_size)] if spec.input_size else TEST_SHAPES:
        height, width = (size + -size % spec.stride for size in sizes)
        yield np.stack([cv2.resize(portrait[16 * index :], (width, height)) for index in range(batch_size)])


def _run_export(exported: Backend, images: np.ndarray) -> Candidates:
    try:
        return exported(images)
    except Exception as error:  # the runtimes' exceptions share no base class
        raise FacetrainError(
            f"the export fails at {images.shape[1]}x{images.shape[2]} ({get_first_line(error)}); use the checkpoint"
        ) from error


def _check_close(
    name: str, actual: np.ndarray | None, expected: np.ndarray, rows: np.ndarray | slice, images: np.ndarray
) -> None:
    tolerance = SCORE_TOLERANCE if name in ("scores", "masks") else PIXEL_TOLERANCE
    if actual is None or actual.shape != expected.shape or not np.allclose(actual[rows], expected[rows], 0, tolerance):
        raise FacetrainError(
            f"the export's {name} differ from the network's at {images.shape[1]}x{images.shape[2]}; use the checkpoint"
        )
