"""The loss of a `RouterHead`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from facetrain.models.roi.base import RoIOutput
from facetrain.models.roi.top_k import match_proposals
from facetrain.objectives.assigners.base import Targets
from facetrain.objectives.normalization import compute_loss_normalizer
from facetrain.objectives.roi import MATCH_IOU_THRESHOLD, RoILoss


@dataclass(frozen=True)
class RouterLoss:
    """The score term of `RoILoss`, and `angle_weight` times the squared error of the matched proposals' directions.

    The target angle is the rotation that the augmentation applied, so the labeled faces are assumed to be upright.
    """

    angle_weight: float = 1.0

    def __call__(self, rois: RoIOutput, targets: Targets) -> dict[str, Tensor]:
        ious, face_indices = match_proposals(rois.proposals, targets, ~targets.ignore)
        is_matched = ious >= MATCH_IOU_THRESHOLD
        angles = torch.zeros_like(targets.confidence) if targets.angles is None else targets.angles
        angles = angles[face_indices[is_matched]].deg2rad()
        errors = rois.extras["directions"][is_matched] - torch.stack([angles.cos(), angles.sin()], dim=1)
        angle_loss = errors.square().sum() * compute_loss_normalizer(is_matched.sum())
        return {"roi_class": RoILoss()(rois, targets)["roi_class"], "roi_angle": self.angle_weight * angle_loss}
