"""The backend of static-shape exports, whatever their runtime.

The number of proposals depends on the image, so a two-stage detector is exported as two networks. This module does
what an application does between them: select proposals and resample their crops.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import cv2
import numpy as np

from facetrain.core.boxes import compute_box_areas, compute_box_centers
from facetrain.core.errors import FacetrainError, get_first_line
from facetrain.core.nms import compute_nms_indices
from facetrain.inference.backends.base import Candidates
from facetrain.storage.model_spec import METADATA_KEY, ModelSpec

DENSE_STAGE, ROI_STAGE = "dense", "roi_head"
STAGE_INPUT_NAMES = {DENSE_STAGE: ("pixels",), ROI_STAGE: ("crop", "proposal")}

# Runs the named stage on float32 inputs with a batch axis of 1, images as NHWC, and returns its outputs by name.
StageRunner = Callable[[str, Mapping[str, np.ndarray]], dict[str, np.ndarray]]


@dataclass(frozen=True)
class RoISettings:
    """The arguments of a network's `ThresholdSelector` and `CropExtractor`."""

    score_threshold: float
    iou: float
    max_proposals: int
    crop_scale: float
    crop_size: int
    min_face_size: float


@dataclass(frozen=True)
class StaticManifest:
    """The JSON record of a static-shape export. `output_names` has an entry for each stage."""

    spec: ModelSpec
    output_names: Mapping[str, list[str]]
    roi: RoISettings | None

    def to_json(self) -> str:
        roi = self.roi and {
            "score_threshold": self.roi.score_threshold,
            "iou": self.roi.iou,
            "max_proposals": self.roi.max_proposals,
            "crop_scale": self.roi.crop_scale,
            "crop_size": self.roi.crop_size,
            "min_face_size": self.roi.min_face_size,
        }
        record = {METADATA_KEY: json.loads(self.spec.to_json()), "outputs": self.output_names, "roi": roi}
        return json.dumps(record, indent=2) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes, source: object) -> "StaticManifest":
        try:
            record = json.loads(text)
            keys = ("score_threshold", "iou", "max_proposals", "crop_scale", "crop_size", "min_face_size")
            roi = record["roi"] and RoISettings(*(record["roi"][key] for key in keys))
            return cls(ModelSpec.from_json(json.dumps(record[METADATA_KEY]), source), dict(record["outputs"]), roi)
        except (ValueError, TypeError, KeyError) as error:
            raise FacetrainError(f"{source} has damaged metadata ({get_first_line(error)}); export it again") from error


class StaticBackend:
    """Returns the same `Candidates` as the ONNX file of the same input size."""

    def __init__(self, manifest: StaticManifest, run_stage: StageRunner, runtime: str, threads: int) -> None:
        self.spec, self.roi = manifest.spec, manifest.roi
        self.run_stage, self.runtime, self.threads = run_stage, runtime, threads

    def __call__(self, images: np.ndarray) -> Candidates:
        (pixels,) = images.astype(np.float32)
        outputs = self.run_stage(DENSE_STAGE, {"pixels": pixels[None]})
        boxes, scores = outputs["boxes"].reshape(-1, 4), outputs["scores"].ravel()
        if self.roi:
            outputs = self._refine_proposals(pixels, boxes, scores, self.roi)
        columns = {name: values.reshape(1, len(scores), -1) for name, values in outputs.items()}
        landmarks = columns["landmarks"].reshape(1, -1, 5, 2) if "landmarks" in columns else None
        class_ids = columns["class_logits"].argmax(axis=2) if "class_logits" in columns else None
        return Candidates(columns["boxes"], columns["scores"][..., 0], landmarks, class_ids)

    def _refine_proposals(
        self, pixels: np.ndarray, boxes: np.ndarray, scores: np.ndarray, roi: RoISettings
    ) -> dict[str, np.ndarray]:
        indices = np.flatnonzero(scores >= roi.score_threshold)
        indices = indices[np.argsort(-scores[indices], kind="stable")]
        indices = indices[compute_nms_indices(boxes[indices], roi.iou)][: roi.max_proposals]
        outputs = {"boxes": boxes.copy()}
        for index in indices if len(indices) else [0]:  # one call is needed for the output shapes
            inputs = {
                "crop": _resample_crop(pixels, boxes[index, None], roi),
                "proposal": np.r_[boxes[index], scores[index]],
            }
            for name, values in self.run_stage(ROI_STAGE, {name: inputs[name][None] for name in inputs}).items():
                if name not in outputs:
                    outputs[name] = np.zeros((len(scores), values.size), np.float32)
                outputs[name][index] = values.ravel()
        outputs["scores"] *= bool(len(indices))
        return outputs


def _resample_crop(pixels: np.ndarray, box: np.ndarray, roi: RoISettings) -> np.ndarray:
    """Sample the square around `box [1, 4]` bilinearly, padding with 0."""
    step = roi.crop_scale * max(max(compute_box_areas(box)[0], 1) ** 0.5, roi.min_face_size) / roi.crop_size
    x, y = compute_box_centers(box)[0] - 0.5 - step * (roi.crop_size - 1) / 2
    matrix, flags = np.array([[step, 0, x], [0, step, y]]), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(pixels, matrix, (roi.crop_size, roi.crop_size), flags=flags)
