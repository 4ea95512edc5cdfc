"""The second-stage loss of the R-CNN family (Girshick, 2015)."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from facetrain.models.coders import BoxCoder
from facetrain.models.detectors.dense import DenseOutput
from facetrain.models.roi.base import RoIOutput
from facetrain.models.roi.top_k import POSITIVE_IOU_THRESHOLD, match_proposals
from facetrain.objectives.assigners.base import Targets
from facetrain.objectives.classification import compute_class_id_loss
from facetrain.objectives.dense import Objective
from facetrain.objectives.normalization import compute_loss_normalizer

IGNORE_IOU_THRESHOLD = 0.3  # of a negative proposal with an ignored region


@dataclass(frozen=True)
class FastRCNNLoss:
    """Cross-entropy on all proposals, and smooth L1 with `beta` on the positives' offsets; both are per proposal.

    Attributes:
        landmark_weight: The weight of the mean absolute landmark error, relative to the face size.
    """

    beta: float = 1 / 9
    landmark_weight: float = 4.0

    def __call__(self, rois: RoIOutput, targets: Targets) -> dict[str, Tensor]:
        assert rois.box_offsets is not None
        ious, face_indices = match_proposals(rois.proposals, targets, ~targets.ignore)
        is_positive = ious >= POSITIVE_IOU_THRESHOLD
        is_counted = is_positive | (match_proposals(rois.proposals, targets, targets.ignore)[0] < IGNORE_IOU_THRESHOLD)
        faces = targets[face_indices[is_positive]]

        top_left, bottom_right = rois.proposals.boxes[is_positive].chunk(2, dim=1)
        target_offsets = BoxCoder().encode(faces.boxes, (top_left + bottom_right) / 2, bottom_right - top_left)
        box_loss = F.smooth_l1_loss(rois.box_offsets[is_positive], target_offsets, reduction="sum", beta=self.beta)
        class_loss = F.binary_cross_entropy_with_logits(
            rois.logits, is_positive.float(), is_counted.float(), reduction="sum"
        )
        normalizer = compute_loss_normalizer(is_counted.sum())
        terms = {"roi_class": class_loss * normalizer, "roi_box": box_loss * normalizer}
        if rois.landmarks is not None:
            is_labeled = faces.landmarks.isfinite()
            errors = (rois.landmarks[is_positive] - faces.landmarks.nan_to_num()).abs() / faces.sizes[:, None]
            total = self.landmark_weight * (errors * is_labeled).sum()
            terms["roi_landmarks"] = total * compute_loss_normalizer(is_labeled.sum())
        if rois.class_id_logits is not None:
            terms["roi_class_id"] = compute_class_id_loss(rois.class_id_logits[is_positive], faces)
        return terms


@dataclass(frozen=True)
class RoIObjective(Objective):
    """Only `roi_loss`, for a detector whose proposal network is frozen."""

    def __call__(self, output: DenseOutput, targets: Targets) -> dict[str, Tensor]:
        assert output.rois
        return self.roi_loss(output.rois, targets)

    def check(self, output: DenseOutput) -> None:
        """The dense losses are unused, so any proposal network is compatible."""
