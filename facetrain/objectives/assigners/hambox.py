"""HAMBox's online mining of high-quality anchors (Liu et al., 2020)."""

from dataclasses import dataclass

import torch

from facetrain.models.detectors.dense import DenseOutput
from facetrain.objectives.assigners.base import (
    Assigner,
    Assignment,
    Targets,
    compute_paired_iou,
    flatten_prior_indices,
    rank_within_groups,
)
from facetrain.objectives.assigners.max_iou import find_overlapping_anchors


@dataclass
class HAMBox(Assigner):
    """Matches by IoU, then compensates faces that have too few anchors with anchors that regress to them well.

    Attributes:
        threshold: The minimum IoU of a matched anchor with its face.
        anchors_per_face: A face with fewer matches is compensated up to this count.
        compensation_iou_threshold: The IoU that a compensated anchor's predicted box must exceed.
        ignore_iou_threshold: An unassigned anchor whose predicted box reaches this IoU is ignored.
    """

    threshold: float = 0.35
    anchors_per_face: int = 3
    compensation_iou_threshold: float = 0.8
    ignore_iou_threshold: float = 0.5

    needs_anchors = True

    def match(self, output: DenseOutput, targets: Targets) -> Assignment:
        face_indices, prior_indices, ious = find_overlapping_anchors(output.priors, targets, self.threshold)
        ranks = rank_within_groups(flatten_prior_indices(output, targets, face_indices, prior_indices), ious)
        keep = (ious >= self.threshold) & (ranks == 0)
        matched_faces, matched_priors = face_indices[keep], prior_indices[keep]
        is_matched = torch.zeros_like(output.logits, dtype=torch.bool)
        is_matched[targets.image_indices[matched_faces], matched_priors] = True

        # Only anchors within one cell of a face's box are candidates for compensation.
        radius = targets.sizes[:, None] / 2 + output.priors.anchor_types.strides
        face_indices, prior_indices, _ = output.priors.near(targets.centers, radius)
        index = targets.image_indices[face_indices], prior_indices
        ious = compute_paired_iou(output.decoded(*index), targets.boxes[face_indices])
        keep = (ious >= min(self.ignore_iou_threshold, self.compensation_iou_threshold)) & ~is_matched[index]
        face_indices, prior_indices, ious = face_indices[keep], prior_indices[keep], ious[keep]
        ignored = torch.zeros_like(is_matched)
        ignored[targets.image_indices[face_indices], prior_indices] = True

        ranks = rank_within_groups(flatten_prior_indices(output, targets, face_indices, prior_indices), ious)
        keep = (ious > self.compensation_iou_threshold) & (ranks == 0)
        face_indices, prior_indices, ious = face_indices[keep], prior_indices[keep], ious[keep]
        missing_counts = self.anchors_per_face - torch.bincount(matched_faces, minlength=len(targets))
        keep = rank_within_groups(face_indices, ious) < missing_counts[face_indices]
        face_indices = torch.cat([matched_faces, face_indices[keep]])
        compensated = torch.arange(len(face_indices), device=face_indices.device) >= len(matched_faces)
        return Assignment(torch.cat([matched_priors, prior_indices[keep]]), targets[face_indices], ignored, compensated)
