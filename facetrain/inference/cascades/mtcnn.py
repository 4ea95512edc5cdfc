"""MTCNN (Zhang et al., 2016): a tiny network proposes windows on a pyramid, and two larger ones refine them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from facetrain.core.boxes import compute_box_sizes
from facetrain.core.detections import Detections
from facetrain.core.errors import FacetrainError
from facetrain.core.nms import compute_nms_indices
from facetrain.core.pyramid import Pyramid
from facetrain.inference.cascades.base import Cascade, PyramidScales, build_square_windows, make_square_boxes
from facetrain.storage.model_spec import ModelSpec

# uint8 RGB [N, H, W, 3] to scores [N, rows, columns], offsets [N, rows, columns, 4] and optional landmarks [..., 10].
StageNetwork = Callable[[np.ndarray], Sequence[np.ndarray]]

STAGE_NAMES, STAGE_INPUT_SIZES = ("pnet", "rnet", "onet"), (12, 24, 48)
PROPOSAL_STRIDE = 2  # the first network's stride
LEVEL_NMS_IOU, STAGE_NMS_IOU = 0.5, 0.7  # IoU
BATCH_PIXELS = 1 << 16  # of patches in one call, whose maps then stay in the processor's cache


class ScoredWindows(NamedTuple):
    """Windows and a network's predictions for them. NMS is applied before the offsets."""

    windows: np.ndarray
    scores: np.ndarray
    offsets: np.ndarray

    def apply_nms(self, iou: float) -> "ScoredWindows":
        order = np.argsort(-self.scores, kind="stable")
        keep_indices = order[compute_nms_indices(self.windows[order], iou)]
        return ScoredWindows(*(column[keep_indices] for column in self))

    def decode_detections(self) -> Detections:
        return Detections(decode_boxes(self.offsets, self.windows), self.scores)


@dataclass
class Mtcnn(Cascade):
    """Runs the first one, two or all three `networks`. `stage_thresholds[i]` is the minimum score after network i."""

    networks: Sequence[StageNetwork]
    scales: PyramidScales
    stage_thresholds: Sequence[float]
    spec: ModelSpec
    runtime: str
    threads: int

    def __post_init__(self) -> None:
        if len(self.stage_thresholds) != 2 or not all(0.01 <= score < 1 for score in self.stage_thresholds):
            raise FacetrainError(
                "MTCNN's stage_thresholds must be two scores from 0.01 to 1, for its first two networks"
            )

    def detect_windows(self, image: np.ndarray) -> Detections:
        pyramid = Pyramid(image)
        faces = self._propose_windows(pyramid)
        for stage_index in range(1, len(self.networks)):
            faces = self._refine_windows(stage_index, pyramid, make_square_boxes(faces.boxes))
        return faces

    def _propose_windows(self, image: Pyramid) -> Detections:
        parts = [ScoredWindows(*(np.zeros(shape, np.float32) for shape in ((0, 4), 0, (0, 4))))]
        for level, scale_factors in self.scales.generate_levels(image, STAGE_INPUT_SIZES[0]):
            (scores,), (offsets,), *_ = self.networks[0](level[None])
            rows, columns = np.nonzero(scores >= self.stage_thresholds[0])
            windows = (
                build_square_windows(PROPOSAL_STRIDE * np.column_stack([columns, rows]), STAGE_INPUT_SIZES[0])
                * scale_factors
            )
            parts.append(ScoredWindows(windows, scores[rows, columns], offsets[rows, columns]).apply_nms(LEVEL_NMS_IOU))
        return (
            ScoredWindows(*map(np.concatenate, zip(*parts, strict=True))).apply_nms(STAGE_NMS_IOU).decode_detections()
        )

    def _refine_windows(self, stage_index: int, image: Pyramid, windows: np.ndarray) -> Detections:
        size = STAGE_INPUT_SIZES[stage_index]
        # One additional blank patch, so that the outputs have their shapes even when there is no window.
        patches = np.concatenate([image.resample_patches(windows, size), np.zeros((1, size, size, 3), np.uint8)])
        batches = np.array_split(patches, len(patches) * size**2 // BATCH_PIXELS + 1)
        columns = zip(*map(self.networks[stage_index], batches), strict=True)
        scores, offsets, *points = (np.concatenate(column)[:-1, 0, 0] for column in columns)
        if stage_index < len(self.stage_thresholds):
            is_accepted = scores >= self.stage_thresholds[stage_index]
            return (
                ScoredWindows(windows[is_accepted], scores[is_accepted], offsets[is_accepted])
                .apply_nms(STAGE_NMS_IOU)
                .decode_detections()
            )
        landmarks = decode_points(points[0], windows) if points else None
        return Detections(decode_boxes(offsets, windows), scores, landmarks)


def decode_boxes(offsets: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """Offsets move each corner by a fraction of the window's width or height."""
    return windows + offsets * np.tile(compute_box_sizes(windows), 2)


def encode_boxes(boxes: np.ndarray, windows: np.ndarray) -> np.ndarray:
    return (boxes - windows) / np.tile(compute_box_sizes(windows), 2)


def decode_points(values: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """From five x and then five y, as fractions of the window, to `[N, 5, 2]`."""
    return windows[:, None, :2] + values.reshape(-1, 2, 5).mT * compute_box_sizes(windows)[:, None]


def encode_points(points: np.ndarray, windows: np.ndarray) -> np.ndarray:
    return ((points - windows[:, None, :2]) / compute_box_sizes(windows)[:, None]).mT.reshape(-1, 10)
