"""Proposal selectors choose the dense predictions that a second stage evaluates."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torchvision.ops import box_iou, nms

BATCH_NMS_OFFSET = 20_000.0  # exceeds any input size, so boxes of different images cannot overlap
NMS_IOU_THRESHOLD = 0.4
MIN_PRIORS_PER_PROPOSAL = 8  # bounds the cost of an image that is full of faces
MIN_TRAINING_PROPOSAL_COUNT, PRE_NMS_FACTOR = 8, 8
MAX_STATIC_NMS_COUNT, CLUSTER_NMS_ITERATIONS = 384, 3  # the count is per image


class LabeledBoxes(Protocol):
    """The fields of `objectives.Targets` that a network may read."""

    boxes: Tensor
    ignore: Tensor
    image_indices: Tensor
    valid: Tensor | None


@dataclass(frozen=True)
class Proposals:
    """M regions of a batch."""

    image_indices: Tensor  # [M]
    boxes: Tensor  # [M, 4], xyxy pixels


class ProposalSelector(ABC):
    """Both methods take the dense `boxes [N, K, 4]` and `scores [N, K]`."""

    @abstractmethod
    def select_proposals(self, boxes: Tensor, scores: Tensor) -> tuple[Proposals, Tensor, Tensor]:
        """Return the proposals for inference, their indices among the `N * K` priors, and a mask without padding."""

    @abstractmethod
    def sample_training_proposals(
        self, images: Tensor, boxes: Tensor, scores: Tensor, targets: LabeledBoxes | None
    ) -> Proposals:
        """Return the proposals of one training step on uint8 `images [N, H, W, 3]`."""


@dataclass
class ThresholdSelector(ProposalSelector):
    """Selects every prediction that reaches `score_threshold` and survives NMS.

    Training takes `proposals_per_megapixel`: a uniform sample of those, then the rest in descending score order.
    """

    score_threshold: float
    proposals_per_megapixel: int

    has_static_shapes = True  # in training

    def select_proposals(self, boxes: Tensor, scores: Tensor) -> tuple[Proposals, Tensor, Tensor]:
        image_indices, boxes, scores = _flatten_batch(boxes, scores)
        is_candidate = scores >= self.score_threshold
        # Runtimes cannot convolve an empty batch, so the first prior is padding if there is no candidate.
        is_candidate = torch.cat([is_candidate[:1] | ~is_candidate.any(), is_candidate[1:]])
        indices = is_candidate.nonzero()[:, 0]
        keep = compute_batched_nms_indices(boxes[indices], scores[indices], image_indices[indices], NMS_IOU_THRESHOLD)
        indices = indices[keep]
        indices = indices[: 1 + scores.shape[0] // MIN_PRIORS_PER_PROPOSAL]
        torch._check(indices.shape[0] > 0)
        return Proposals(image_indices[indices], boxes[indices]), indices, scores[indices] >= self.score_threshold

    def sample_training_proposals(
        self, images: Tensor, boxes: Tensor, scores: Tensor, targets: LabeledBoxes | None
    ) -> Proposals:
        count = max(MIN_TRAINING_PROPOSAL_COUNT, round(self.proposals_per_megapixel * images[..., 0].numel() / 1e6))
        image_indices, flat_boxes, flat_scores = _flatten_batch(boxes, scores)
        top_scores, indices = flat_scores.topk(min(len(flat_scores), PRE_NMS_FACTOR * count))
        if scores.is_cpu and not torch.compiler.is_compiling() and (targets is None or targets.valid is None):
            kept = compute_batched_nms_indices(
                flat_boxes[indices], top_scores, image_indices[indices], NMS_IOU_THRESHOLD
            )
            keep = torch.zeros_like(indices, dtype=torch.bool).index_fill(0, kept, True)
        else:  # the same mask with static shapes, which is slower on a CPU
            prior_indices = scores.topk(min(scores.shape[1], len(indices), MAX_STATIC_NMS_COUNT)).indices
            image_boxes = boxes.gather(1, prior_indices[..., None].expand(-1, -1, 4))
            image_keep = compute_cluster_nms_mask(image_boxes, NMS_IOU_THRESHOLD)
            keep = torch.zeros_like(scores, dtype=torch.bool).scatter(1, prior_indices, image_keep).flatten()[indices]
        random_priorities = 1 + torch.rand_like(top_scores)[(keep.cumsum(0) - 1).clamp(min=0)]
        priorities = torch.where(top_scores >= self.score_threshold, random_priorities, top_scores).where(keep, -1)
        ranks = torch.arange(count, device=indices.device) % keep.sum().clamp(min=1)
        indices = indices[priorities.argsort(descending=True)[ranks]]
        return Proposals(image_indices[indices], flat_boxes[indices])


def compute_cluster_nms_mask(boxes: Tensor, iou_threshold: float) -> Tensor:
    """NMS with static shapes (Zheng et al., 2021): the keep mask of `boxes [N, M, 4]` in descending score order.

    It equals NMS unless a chain of boxes that overlap in turn is longer than `CLUSTER_NMS_ITERATIONS + 1`.
    """
    overlaps = (box_iou(boxes, boxes) > iou_threshold).triu(1)
    keep = ~overlaps.any(dim=1)
    for _ in range(CLUSTER_NMS_ITERATIONS - 1):
        keep = ~(overlaps & keep[..., None]).any(dim=1)
    return keep


def compute_batched_nms_indices(boxes: Tensor, scores: Tensor, image_indices: Tensor, iou_threshold: float) -> Tensor:
    """Equals `torchvision.ops.batched_nms`, which branches on the box count and so fails in `torch.export`."""
    return nms(boxes + BATCH_NMS_OFFSET * image_indices[:, None], scores, iou_threshold)


def _flatten_batch(boxes: Tensor, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the image index, box and score of each of the `N * K` priors."""
    image_indices = torch.arange(scores.shape[0], device=scores.device)[:, None].expand_as(scores)
    return image_indices.flatten(), boxes.flatten(0, 1), scores.flatten()
