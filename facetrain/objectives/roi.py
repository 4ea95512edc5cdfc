"""The loss of kestrel's second stage."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from facetrain.models.roi.base import RoIOutput
from facetrain.models.roi.crops import compute_square_sizes
from facetrain.objectives.assigners.base import Targets, compute_paired_iou
from facetrain.objectives.classification import compute_class_id_loss
from facetrain.objectives.normalization import compute_loss_normalizer
from facetrain.objectives.regression import compute_diou_loss

MATCH_IOU_THRESHOLD, IGNORE_IOU_THRESHOLD = 0.35, 0.15  # of a proposal with a face, and with an ignored region


@dataclass(frozen=True)
class RoILoss:
    """A proposal that matches a face regresses its box and landmarks; its target score is the refined box's IoU.

    Attributes:
        box_weight: The weight of the DIoU loss; the score loss has weight 1.
        landmark_weight: The weight of the mean absolute error, relative to the face size.
    """

    box_weight: float = 0.5
    landmark_weight: float = 2.0

    has_static_shapes = True

    def __call__(self, rois: RoIOutput, targets: Targets) -> dict[str, Tensor]:
        if not targets.is_padded:
            targets = targets.pad_rows(len(targets) + 1)  # a batch may have no face
        is_candidate = (rois.proposals.image_indices[:, None] == targets.image_indices) & targets.row_mask
        iou_matrix = compute_paired_iou(rois.proposals.boxes[:, None], targets.boxes) * is_candidate
        ious, face_indices = iou_matrix.max(dim=1)
        is_counted = ~(targets.ignore[face_indices] & (ious >= IGNORE_IOU_THRESHOLD))
        is_positive = is_counted & (ious >= MATCH_IOU_THRESHOLD)
        faces = targets[face_indices].filter_rows(is_positive)

        target_scores = compute_paired_iou(rois.boxes.detach(), faces.boxes) * faces.confidence
        class_loss = F.binary_cross_entropy_with_logits(rois.logits, target_scores, is_counted.float(), reduction="sum")
        box_loss = (compute_diou_loss(rois.boxes, faces.boxes) * is_positive).sum()
        terms = {
            "roi_class": class_loss * compute_loss_normalizer(is_counted.sum()),
            "roi_box": self.box_weight * box_loss * compute_loss_normalizer(is_positive.sum()),
        }
        if rois.landmarks is not None:
            is_labeled = faces.landmarks.isfinite()
            errors = (rois.landmarks - faces.landmarks.nan_to_num()).abs() * is_labeled
            total = (errors / compute_square_sizes(faces.boxes)[..., None]).sum()
            terms["roi_landmarks"] = self.landmark_weight * total * compute_loss_normalizer(is_labeled.sum())
        if rois.class_id_logits is not None:
            terms["roi_class_id"] = compute_class_id_loss(rois.class_id_logits, faces)
        return terms
