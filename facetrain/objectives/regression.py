"""Losses on the boxes and landmarks of the positives."""

from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor

from facetrain.models.detectors.dense import DenseOutput
from facetrain.objectives.assigners.base import Assignment, compute_areas
from facetrain.objectives.normalization import compute_loss_normalizer


class BoxLoss(ABC):
    def __init__(self, weight: float = 1.0) -> None:
        self.weight = weight

    @abstractmethod
    def __call__(self, output: DenseOutput, assignment: Assignment) -> Tensor:
        """Return one unweighted value for each positive, `[P]`. Those of padding rows must be finite."""


class SmoothL1(BoxLoss):
    """On the four offsets: quadratic within `beta`, linear beyond."""

    def __init__(self, weight: float = 1.0, beta: float = 1.0) -> None:
        super().__init__(weight)
        self.beta = beta

    def __call__(self, output: DenseOutput, assignment: Assignment) -> Tensor:
        priors = output.priors.centers[assignment.prior_indices], output.priors.sizes[assignment.prior_indices]
        target = output.coder.encode(assignment.faces.boxes, *priors)
        return F.smooth_l1_loss(output.boxes[assignment.index], target, reduction="none", beta=self.beta).sum(dim=1)


class DIoU(BoxLoss):
    """Distance-IoU loss (Zheng et al., 2020)."""

    def __call__(self, output: DenseOutput, assignment: Assignment) -> Tensor:
        return compute_diou_loss(output.decoded(*assignment.index), assignment.faces.boxes)


def compute_diou_loss(a: Tensor, b: Tensor) -> Tensor:
    """Equals `torchvision.ops.distance_box_iou_loss` on `[P, 4]` boxes, whose boolean indexing has dynamic shapes."""
    (a_min, a_max), (b_min, b_max) = a.chunk(2, dim=1), b.chunk(2, dim=1)
    intersection = compute_areas((torch.minimum(a_max, b_max) - torch.maximum(a_min, b_min)).clamp(min=0))
    union = compute_areas(a_max - a_min) + compute_areas(b_max - b_min) - intersection
    squared_distance = (a_min + a_max - b_min - b_max).square().sum(dim=1) / 4
    squared_diagonal = (torch.maximum(a_max, b_max) - torch.minimum(a_min, b_min)).square().sum(dim=1)
    return 1 - intersection / (union + 1e-7) + squared_distance / (squared_diagonal + 1e-7)


class EIoU(BoxLoss):
    """YuNet's extended IoU (Peng and Yu, 2021): the intersection of disjoint boxes is negative, with a gradient."""

    BETA = 0.1

    def __call__(self, output: DenseOutput, assignment: Assignment) -> Tensor:
        predicted, target = output.decoded(*assignment.index), assignment.faces.boxes
        origin = torch.minimum(predicted[:, :2], target[:, :2])
        start = torch.maximum(predicted[:, :2], target[:, :2]) - origin
        end = torch.minimum(predicted[:, 2:], target[:, 2:]) - origin
        intersection = (
            compute_areas(end)
            + compute_areas(torch.minimum(start, end))
            - (start * torch.maximum(start, end).flip(1)).sum(dim=1)
        )
        union = (
            compute_areas(predicted[:, 2:] - predicted[:, :2]) + compute_areas(assignment.faces.sizes) - intersection
        )
        error = 1 - intersection / (union + 1e-6)
        return F.smooth_l1_loss(error, torch.zeros_like(error), reduction="none", beta=self.BETA)


class LandmarkLoss:
    """Smooth L1 on the offsets of the labeled points, per five labeled points."""

    def __init__(self, weight: float, beta: float) -> None:
        self.weight, self.beta = weight, beta

    def __call__(self, offsets: Tensor, output: DenseOutput, assignment: Assignment) -> Tensor:
        priors = output.priors.centers[assignment.prior_indices], output.priors.sizes[assignment.prior_indices]
        target = output.coder.encode_points(assignment.faces.landmarks, *priors)
        is_labeled = target.isfinite()
        errors = torch.where(is_labeled, offsets[assignment.index] - target.nan_to_num(), 0)
        total = F.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="sum", beta=self.beta)
        return total * compute_loss_normalizer(is_labeled.sum() / 10)
