"""SPPnet and Fast R-CNN: a second stage on proposals that it does not train."""

from dataclasses import replace
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn

from facetrain.configuration.compose import Config
from facetrain.core.errors import FacetrainError
from facetrain.inference.cascades.external_proposals import ModelFiles
from facetrain.inference.cascades.serialization import open_proposer
from facetrain.models.backend import fuse_batch_norm
from facetrain.models.coders import BoxCoder
from facetrain.models.detectors.dense import DenseDetector, DenseOutput
from facetrain.models.detectors.two_stage import TwoStageDetector

MAX_LOGIT = 200  # finite, for the retention loss; in float32 the sigmoid of its negative is still exactly 0


class BackendProposer:
    """A detector that runs outside torch, on the CPU. Copies of a network share it."""

    def __init__(self, files: ModelFiles) -> None:
        self.proposer = open_proposer(files, "the proposer", torch.get_num_threads(), "cpu")

    def __deepcopy__(self, memo: dict) -> Self:
        return self

    def propose_boxes(self, images: Tensor) -> tuple[Tensor, Tensor]:
        boxes, scores = self.proposer.propose_boxes(images.cpu().numpy())
        return torch.tensor(boxes, device=images.device), torch.tensor(scores, device=images.device)


class ProposerSource(Protocol):
    def load_proposer(self) -> tuple[DenseDetector | BackendProposer, Config]: ...


class _PixelCoder(BoxCoder):
    def decode(self, offsets: Tensor, centers: Tensor, sizes: Tensor) -> Tensor:
        return offsets


class ExternalProposalDetector(TwoStageDetector):
    """The proposals come from a frozen detector that shares no features with this one, which has no dense head.

    Args:
        proposer: That detector, or its source. Checkpoints store it whole, so they do not depend on the source.
        arguments: Those of `TwoStageDetector`.
    """

    def __init__(
        self, proposer: DenseDetector | BackendProposer | ProposerSource, head: None = None, **arguments: Any
    ) -> None:
        if head is not None:
            raise FacetrainError("a detector with model.proposer has no dense head; set model.head=null")
        super().__init__(head=lambda *_: nn.Identity(), **arguments)
        if not isinstance(proposer, DenseDetector | BackendProposer):
            proposer, config = proposer.load_proposer()
            self.embedded_config = {"proposer": config}
        if isinstance(proposer, DenseDetector):
            proposer, self.stride = fuse_batch_norm(proposer), max(self.stride, proposer.stride)
        self.proposer, self.is_one_graph = proposer, isinstance(proposer, DenseDetector)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if isinstance(self.proposer, DenseDetector):
            self.proposer.eval()
        return self

    def predict_dense(self, images: Tensor) -> DenseOutput:
        levels = self.extract_features(self.normalize_images(images))
        if isinstance(self.proposer, DenseDetector):
            return replace(self.proposer(images), levels=levels, landmarks=None, class_id_logits=None)
        boxes, scores = self.proposer.propose_boxes(images)
        logits = scores.logit().clamp(-MAX_LOGIT, MAX_LOGIT)
        return DenseOutput(logits, boxes, None, self.priors(levels), _PixelCoder(), {}, levels)
