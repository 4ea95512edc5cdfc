"""Adaptive training sample selection (Zhang et al., 2020)."""

import math
from dataclasses import dataclass

import torch

from facetrain.models.detectors.dense import DenseOutput
from facetrain.objectives.assigners.base import (
    Assigner,
    Assignment,
    Targets,
    build_assignment,
    compute_paired_iou,
    rank_within_groups,
    sum_by_group,
)


@dataclass
class ATSS(Assigner):
    """The candidates of a face are its `candidates_per_level` nearest anchors on each level.

    A candidate is positive if it lies inside the face, and its IoU reaches their mean plus one standard deviation.
    """

    candidates_per_level: int = 9

    needs_anchors = True

    def match(self, output: DenseOutput, targets: Targets) -> Assignment:
        priors, types = output.priors, output.priors.anchor_types
        # In cells; the factor makes it sufficient in a corner of the image.
        radius = (self.candidates_per_level / types.index_steps[:, None]).sqrt().ceil() * math.sqrt(2)
        face_indices, prior_indices, type_indices = priors.near(targets.centers, radius * types.strides)
        offsets = priors.centers[prior_indices] - targets.centers[face_indices]
        group_indices = face_indices * len(priors.shapes) + types.level_indices[type_indices]
        keep = rank_within_groups(group_indices, -offsets.square().sum(dim=1)) < self.candidates_per_level
        face_indices, prior_indices, offsets = face_indices[keep], prior_indices[keep], offsets[keep]

        ious = compute_paired_iou(priors.get_boxes(prior_indices), targets.boxes[face_indices])
        counts = torch.bincount(face_indices, minlength=len(targets))
        residuals = ious - (sum_by_group(face_indices, ious, len(targets)) / counts)[face_indices]
        stds = (sum_by_group(face_indices, residuals.square(), len(targets)) / (counts - 1).clamp(min=1)).sqrt()
        keep = (residuals >= stds[face_indices]) & (offsets.abs() < targets.sizes[face_indices] / 2).all(dim=1)
        return build_assignment(output, targets, face_indices[keep], prior_indices[keep], ious[keep])
