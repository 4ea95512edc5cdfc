"""The proposal selection and sampling of the R-CNN family."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_iou

from facetrain.models.roi.proposals import LabeledBoxes, Proposals, ProposalSelector, compute_batched_nms_indices

MIN_PROPOSAL_COUNT, PRIORS_PER_PROPOSAL, PRE_NMS_FACTOR = 32, 256, 6
POSITIVE_IOU_THRESHOLD, POSITIVE_FRACTION = 0.5, 0.25
PLACEHOLDER_BOX = (-9e3, -9e3, -8e3, -8e3)


@dataclass
class TopKSelector(ProposalSelector):
    """Selects the highest scores of each image after NMS. The count grows with the image, so crowds are not capped.

    Training adds the labeled boxes, and samples `proposals_per_image`, of which at most a quarter are positive.
    """

    proposals_per_image: int
    score_threshold: float = 0.02
    nms_iou_threshold: float = 0.7

    def select_proposals(self, boxes: Tensor, scores: Tensor) -> tuple[Proposals, Tensor, Tensor]:
        return self._select_top(boxes, scores, self.score_threshold, MIN_PROPOSAL_COUNT)

    def sample_training_proposals(
        self, images: Tensor, boxes: Tensor, scores: Tensor, targets: LabeledBoxes | None
    ) -> Proposals:
        proposals, _, is_valid = self._select_top(boxes, scores, 0, MIN_PROPOSAL_COUNT + self.proposals_per_image)
        image_indices, boxes = proposals.image_indices[is_valid], proposals.boxes[is_valid]
        if targets is None:
            return Proposals(image_indices, boxes)
        is_face = ~targets.ignore
        boxes = torch.cat([boxes, targets.boxes[is_face]])
        order = torch.randperm(len(boxes)).to(boxes.device)  # each step seeds the CPU generator only
        image_indices, boxes = torch.cat([image_indices, targets.image_indices[is_face]])[order], boxes[order]
        is_positive = match_proposals(Proposals(image_indices, boxes), targets, is_face)[0] >= POSITIVE_IOU_THRESHOLD

        is_in_image = image_indices == torch.arange(len(images), device=boxes.device)[:, None]  # [N, M]
        positives, negatives = is_in_image & is_positive, is_in_image & ~is_positive
        positives &= positives.cumsum(dim=1) <= int(POSITIVE_FRACTION * self.proposals_per_image)
        negatives &= negatives.cumsum(dim=1) <= self.proposals_per_image - positives.sum(dim=1, keepdim=True)
        is_sampled = (positives | negatives).any(dim=0)
        return Proposals(image_indices[is_sampled], boxes[is_sampled])

    def _select_top(
        self, boxes: Tensor, scores: Tensor, score_threshold: float, min_count: int
    ) -> tuple[Proposals, Tensor, Tensor]:
        batch_size, prior_count = scores.shape
        count = min_count + prior_count // PRIORS_PER_PROPOSAL
        scores, prior_indices = scores.topk(torch.sym_min(prior_count, PRE_NMS_FACTOR * count))
        image_indices = torch.arange(batch_size, device=scores.device)[:, None].expand_as(scores)
        indices, boxes = image_indices * prior_count + prior_indices, boxes.flatten(0, 1)
        # Boxes under the threshold become identical, so NMS discards them in one pass.
        nms_boxes = torch.where(scores[..., None] > score_threshold, boxes[indices], scores.new_tensor(PLACEHOLDER_BOX))
        keep = compute_batched_nms_indices(
            nms_boxes.flatten(0, 1), scores.flatten(), image_indices.flatten(), self.nms_iou_threshold
        )
        is_kept = torch.zeros_like(scores.flatten()).index_fill(0, keep, 1).view_as(scores)
        scores, order = (scores * is_kept).topk(torch.sym_min(prior_count, count))
        indices = indices.gather(1, order).flatten()
        proposals = Proposals(image_indices.gather(1, order).flatten(), boxes[indices])
        return proposals, indices, scores.flatten() > score_threshold


def match_proposals(proposals: Proposals, targets: LabeledBoxes, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return each proposal's highest IoU with a target of its image that is in `mask`, and that target's index."""
    is_eligible = (proposals.image_indices[:, None] == targets.image_indices) & mask
    ious, indices = F.pad(box_iou(proposals.boxes, targets.boxes) * is_eligible, (0, 1)).max(dim=1)  # never empty
    return ious, indices
