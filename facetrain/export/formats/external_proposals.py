"""Fast R-CNN or SPPnet as a cascade: the proposer's own files, and a graph that takes its proposals as inputs."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.export import Dim

from facetrain.export.formats.onnx import build_image_axes
from facetrain.export.graphs import trace_module
from facetrain.export.parity import verify_candidates
from facetrain.inference.backends.sessions import OrtSession
from facetrain.inference.cascades.external_proposals import ROI_STAGE_INPUTS, ProposalCascade
from facetrain.inference.cascades.serialization import open_proposer
from facetrain.models.backend import fuse_input_normalization
from facetrain.models.checkpoints import LoadedNetwork
from facetrain.models.detectors.dense import DenseDetector
from facetrain.models.detectors.external_proposals import BackendProposer


class _RoIStage(nn.Module):
    def __init__(self, network: DenseDetector) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor, boxes: Tensor, scores: Tensor) -> tuple[Tensor, ...]:
        levels = self.network.extract_features(self.network.normalize_images(images))
        candidates = self.network.refine_candidates(images, levels, {"boxes": boxes, "scores": scores})
        return tuple(candidates[name] for name in self.network.output_names)


def export_proposal_cascade(weights: LoadedNetwork) -> ProposalCascade:
    """Return a verified cascade that runs on one thread. `weights.network` must have a `BackendProposer`."""
    network, stride = fuse_input_normalization(weights.network).cpu(), weights.spec.stride
    assert isinstance(network.proposer, BackendProposer)
    images = torch.zeros(2, 5 * stride, 7 * stride, 3, dtype=torch.uint8)
    examples = dict(zip(ROI_STAGE_INPUTS, (images, *network.proposer.propose_boxes(images)), strict=True))
    image_axes = build_image_axes(stride)
    row_axes = {0: image_axes[0], 1: Dim("proposals")}
    model = trace_module(_RoIStage(network), examples, network.output_names, image_axes, row_axes, row_axes)
    cascade = ProposalCascade(
        open_proposer(network.proposer.proposer.files, "the proposer", 1, "cpu"),
        OrtSession(model.SerializeToString(), "the exported graph", 1, "cpu"),
        replace(weights.spec, runtimes=[OrtSession.runtime]),
    )
    verify_candidates(cascade, weights)
    return cascade
