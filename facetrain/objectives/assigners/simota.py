"""SimOTA (Ge et al., 2021): a face is assigned the priors that already predict it best."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from facetrain.core.errors import FacetrainError
from facetrain.models.constants import create_constant
from facetrain.models.detectors.dense import DenseOutput
from facetrain.objectives.assigners.base import (
    Assigner,
    Assignment,
    Targets,
    build_assignment,
    compute_areas,
    compute_paired_iou,
)

OUTSIDE_COST = 1e3  # exceeds any other cost, so that a prior outside its face is chosen last


@dataclass
class SimOTA(Assigner):
    """Assigns each face its k lowest-cost priors, where k is the sum of the IoUs of its best predictions.

    Attributes:
        radius: Candidates lie within this many cells of the face's center, on every level.
        top_k: The number of IoUs that are summed.
        iou_weight: The weight of the box cost; the score cost has weight 1.
        sizes: The minimum and maximum face size of each level, in pixels. Without it, the finest level is assigned
            the large faces before the others have learned anything, and keeps them.
        min_positives: The minimum of k.
    """

    radius: float = 2.5
    top_k: int = 10
    iou_weight: float = 3.0
    sizes: Sequence[Sequence[float]] | None = None
    min_positives: int = 1

    has_static_shapes = True

    def match(self, output: DenseOutput, targets: Targets) -> Assignment:
        priors, types, half_sizes = output.priors, output.priors.anchor_types, targets.sizes / 2
        # The candidates of a small face are limited to the cells around it.
        radius = torch.minimum(self.radius * types.strides, half_sizes[:, None] + types.strides / 2)
        if self.sizes:
            if len(self.sizes) != len(priors.shapes):
                raise FacetrainError(
                    f"assigner.sizes needs a range for each of this model's {len(priors.shapes)} levels"
                )
            min_sizes, max_sizes = create_constant(self.sizes, radius.device)[types.level_indices].unbind(1)
            sizes = compute_areas(targets.sizes).sqrt()[:, None]
            radius = torch.where(((min_sizes <= sizes) & (sizes < max_sizes))[..., None], radius, -1)
        radius = torch.where(targets.row_mask[:, None, None], radius, -1)
        column_count = len(types.sizes) * int(2 * self.radius + 1) ** 2 if targets.is_padded else None
        prior_indices, is_candidate = priors.tabulate_near(targets.centers, radius, column_count)  # [F, C]
        index = targets.image_indices[:, None], prior_indices
        ious = compute_paired_iou(output.decoded(*index), targets.boxes[:, None])
        distances = (priors.centers[prior_indices] - targets.centers[:, None]).abs()
        costs = -F.logsigmoid(output.logits[index]) / 2 - self.iou_weight * (ious + 1e-7).log()
        costs = costs + OUTSIDE_COST * (distances >= half_sizes[:, None]).any(dim=2)

        top_k, device = min(self.top_k, ious.shape[1]), ious.device
        positive_counts = (ious * is_candidate).topk(top_k).values.sum(dim=1, keepdim=True).floor()
        quality, columns = torch.where(is_candidate, -costs, -torch.inf).topk(top_k)
        keep = torch.arange(top_k, device=device) < positive_counts.clamp(min=self.min_positives)
        face_indices, quality = torch.arange(len(targets), device=device)[:, None], quality.where(keep, -torch.inf)
        return build_assignment(output, targets, face_indices, prior_indices.gather(1, columns), quality)
