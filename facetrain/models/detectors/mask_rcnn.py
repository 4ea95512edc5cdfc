"""Mask R-CNN (He et al., 2017)."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from facetrain.models.detectors.dense import DenseOutput
from facetrain.models.detectors.downscaled_pass import CandidateTensors
from facetrain.models.detectors.two_stage import TwoStageDetector
from facetrain.models.layers import build_conv
from facetrain.models.roi.pooling import RoIAlign
from facetrain.models.roi.proposals import LabeledBoxes, Proposals
from facetrain.models.roi.top_k import MIN_PROPOSAL_COUNT, POSITIVE_IOU_THRESHOLD, PRIORS_PER_PROPOSAL, match_proposals

MIN_SCORE = 0.02  # benchmarks discard lower scores
MAX_PRIOR_COUNT = 2.0**23  # float32 holds every integer up to twice this


class MaskHead(nn.Module):
    """RoIAlign, `depth` convolutions and a transposed one. Returns logits `[M, 2 * roi_size, 2 * roi_size]`."""

    def __init__(self, channels: Sequence[int], strides: Sequence[int], roi_size: int, width: int, depth: int) -> None:
        super().__init__()
        self.extractor = RoIAlign(channels, strides, roi_size)
        widths = [channels[0], *[width] * depth]
        layers = [
            *(build_conv(in_channels, width) for in_channels in widths[:-1]),
            nn.ConvTranspose2d(widths[-1], width, 2, 2),
        ]
        self.body = nn.Sequential(*(module for layer in layers for module in (layer, nn.ReLU())))
        self.predictor = build_conv(width, 1, 1)

    def forward(self, images: Tensor, levels: Sequence[Tensor], proposals: Proposals) -> Tensor:
        return self.predictor(self.body(self.extractor(images, levels, proposals).values))[:, 0].float()


class MaskDetector(TwoStageDetector):
    """Adds a mask head, which runs on the positive proposals in training and on the final boxes at inference.

    A mask for every prior would be too large, so the candidates are only the highest scores of each image.

    Args:
        mask_head: Called with the channels and strides of the levels.
        arguments: Those of `TwoStageDetector`.
    """

    def __init__(self, mask_head: Callable[[Sequence[int], Sequence[int]], nn.Module], **arguments: Any) -> None:
        super().__init__(**arguments)
        self.mask_head = mask_head(self.channels, self.priors.strides)

    @property
    def output_names(self) -> tuple[str, ...]:
        return *super().output_names, "masks"

    def forward(self, images: Tensor, targets: LabeledBoxes | None = None) -> DenseOutput:
        output = super().forward(images, targets)
        if not (rois := output.rois) or targets is None:
            return output
        ious, face_indices = match_proposals(rois.proposals, targets, ~targets.ignore)
        is_positive = ious >= POSITIVE_IOU_THRESHOLD
        positives = Proposals(rois.proposals.image_indices[is_positive], rois.proposals.boxes[is_positive])
        extras = {
            "mask_logits": self.mask_head(images, output.levels, positives),
            "mask_boxes": positives.boxes,
            "mask_face_indices": face_indices[is_positive],
        }
        return replace(output, rois=replace(rois, extras=extras))

    def refine_candidates(self, images: Tensor, levels: Sequence[Tensor], dense: CandidateTensors) -> CandidateTensors:
        candidates = super().refine_candidates(images, levels, dense)
        batch_size, prior_count = dense["scores"].shape
        is_kept = candidates["scores"] >= MIN_SCORE
        candidates["scores"] = candidates["scores"] * is_kept
        # The kept rows first, then padding, both in prior order: every runtime then returns the same order.
        priorities = is_kept.float() * MAX_PRIOR_COUNT - torch.arange(prior_count, device=images.device)
        count = torch.sym_min(prior_count, MIN_PROPOSAL_COUNT + prior_count // PRIORS_PER_PROPOSAL)
        prior_indices = priorities.topk(count).indices
        image_indices = torch.arange(batch_size, device=images.device)[:, None].expand_as(prior_indices)
        candidates = {name: values[image_indices, prior_indices] for name, values in candidates.items()}
        logits = self.mask_head(images, levels, Proposals(image_indices.flatten(), candidates["boxes"].flatten(0, 1)))
        return candidates | {"masks": logits.sigmoid().unflatten(0, prior_indices.shape)}
