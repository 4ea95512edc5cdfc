"""Fast R-CNN and SPPnet on the proposals of a detector that cannot be part of their graph."""

from dataclasses import dataclass

import numpy as np

from facetrain.inference.backend_detector import BackendDetector
from facetrain.inference.backends.base import Backend, Candidates
from facetrain.inference.backends.sessions import OrtSession
from facetrain.storage.model_spec import ModelSpec

ModelFiles = dict[str, bytes]  # the content of an ONNX file, or of a cascade's files, by name

ROI_STAGE_INPUTS = ("images", "proposal_boxes", "proposal_scores")
MIN_PROPOSAL_SCORE = 0.02
PIXELS_PER_ROW = 64  # as for priors at stride 8: a proposal selector derives its count from the number of rows
PADDING_BOX = (0, 0, 8, 8)


class BoxProposer:
    """Runs a `backend` that was opened from `files`, and pads its detections to a fixed count."""

    def __init__(self, backend: Backend, files: ModelFiles) -> None:
        self.detector, self.files = BackendDetector(backend, MIN_PROPOSAL_SCORE, "native", clip=False), files

    def propose_boxes(self, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `boxes [N, K, 4]` and `scores [N, K]` for uint8 `images [N, H, W, 3]`. Padding scores 0."""
        shape = len(images), max(1, images[0, ..., 0].size // PIXELS_PER_ROW)
        boxes, scores = np.full((*shape, 4), PADDING_BOX, np.float32), np.zeros(shape, np.float32)
        for index, image in enumerate(images):
            faces = self.detector.detect(image)[: shape[1]]
            boxes[index, : len(faces)], scores[index, : len(faces)] = faces.boxes, faces.scores
        return boxes, scores


@dataclass
class ProposalCascade:
    """A `Backend`. The graph of `roi_stage` maps `ROI_STAGE_INPUTS` to the fields of `Candidates`."""

    proposer: BoxProposer
    roi_stage: OrtSession
    spec: ModelSpec

    def __post_init__(self) -> None:
        self.runtime, self.threads = self.roi_stage.runtime, self.roi_stage.threads

    def __call__(self, images: np.ndarray) -> Candidates:
        inputs = dict(zip(ROI_STAGE_INPUTS, (images, *self.proposer.propose_boxes(images)), strict=True))
        return Candidates(**self.roi_stage.run_named_inputs(inputs))
