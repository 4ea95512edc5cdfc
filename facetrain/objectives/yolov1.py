"""YOLOv1's assignment and sum-squared loss (Redmon et al., 2016, equation 3)."""

import torch
from torch import Tensor

from facetrain.core.errors import FacetrainError
from facetrain.models.detectors.dense import DenseOutput
from facetrain.models.detectors.yolov1 import GridCoder
from facetrain.objectives.assigners.base import Assigner, Assignment, Targets, build_assignment, compute_paired_iou
from facetrain.objectives.classification import ClassLoss, build_soft_targets, scatter_positives
from facetrain.objectives.regression import BoxLoss


class GridCellAssigner(Assigner):
    """Assigns a face to the box with the highest IoU in the cell that contains its center."""

    def match(self, output: DenseOutput, targets: Targets) -> Assignment:
        if not isinstance(output.coder, GridCoder):
            raise FacetrainError("assigner=grid_cell needs a fixed grid; use model=yolov1, or another assigner")
        (grid_size, _), box_count = output.priors.shapes[0], output.priors.generator.per_cell[0]
        columns, rows = (targets.centers * grid_size / output.priors.sizes[0]).long().clamp(0, grid_size - 1).unbind(1)
        first_indices = (rows * grid_size + columns) * box_count
        ious = [
            compute_paired_iou(output.decoded(targets.image_indices, first_indices + box_index), targets.boxes)
            for box_index in range(box_count)
        ]
        quality, box_indices = torch.stack(ious).max(dim=0)
        face_indices = torch.arange(len(targets), device=quality.device)
        return build_assignment(output, targets, face_indices, first_indices + box_indices, quality)


class SquaredConfidenceError(ClassLoss):
    """The confidence regresses the IoU of a positive, and 0 with `background_weight` elsewhere."""

    required_extras = ("confidence",)

    def __init__(self, background_weight: float = 0.5) -> None:
        self.background_weight = background_weight

    def __call__(self, output: DenseOutput, assignment: Assignment, quality: Tensor) -> Tensor:
        errors = (output.extras["confidence"].squeeze(2) - build_soft_targets(output, assignment, quality)).square()
        return errors * torch.where(scatter_positives(output, assignment) > 0, 1.0, self.background_weight)


class SquaredOffsetError(BoxLoss):
    """The sum of the squared errors of the four offsets."""

    def __call__(self, output: DenseOutput, assignment: Assignment) -> Tensor:
        priors = output.priors.centers[assignment.prior_indices], output.priors.sizes[assignment.prior_indices]
        return (
            (output.boxes[assignment.index] - output.coder.encode(assignment.faces.boxes, *priors)).square().sum(dim=1)
        )
