"""Losses on the scores. Each returns one value for each prior, `[N, K]`; the `Objective` weights and sums them."""

from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import sigmoid_focal_loss

from facetrain.models.detectors.dense import DenseOutput
from facetrain.objectives.assigners.base import UNKNOWN_CLASS_ID, Assignment, Targets, scatter_positives
from facetrain.objectives.normalization import compute_loss_normalizer


class ClassLoss(ABC):
    required_extras: tuple[str, ...] = ()  # keys of `DenseOutput.extras`
    has_static_shapes = False  # see `assigners.base`

    @abstractmethod
    def __call__(self, output: DenseOutput, assignment: Assignment, quality: Tensor) -> Tensor:
        """`quality` is `[P]`: the IoU of each positive's predicted box with its face."""


def build_soft_targets(output: DenseOutput, assignment: Assignment, values: Tensor | float = 1.0) -> Tensor:
    """As `scatter_positives`, with `values` multiplied by each face's `confidence`."""
    return scatter_positives(output, assignment, values * assignment.faces.confidence)


def compute_class_id_loss(logits: Tensor, targets: Targets) -> Tensor:
    """Return the mean cross-entropy of `logits [P, class_count]` over the P `targets` whose class is known."""
    class_ids = targets.class_ids
    if class_ids is None:
        class_ids = torch.full_like(targets.image_indices, UNKNOWN_CLASS_ID)
    total = F.cross_entropy(logits, class_ids, ignore_index=UNKNOWN_CLASS_ID, reduction="sum")
    return total * compute_loss_normalizer((class_ids != UNKNOWN_CLASS_ID).sum())


def _compute_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, target, reduction="none")


class MinedSoftmax(ClassLoss):
    """Cross-entropy on the positives and on each image's hardest negatives.

    An image without faces is mined as if it had one positive, so that its false positives contribute.
    """

    has_static_shapes = True

    def __init__(self, negatives_per_positive: int = 3) -> None:
        self.negatives_per_positive = negatives_per_positive

    def __call__(self, output: DenseOutput, assignment: Assignment, quality: Tensor) -> Tensor:
        positives = scatter_positives(output, assignment)
        negative_counts = positives.sum(dim=1, keepdim=True).clamp(min=1) * self.negatives_per_positive
        negative_logits = output.logits.detach().masked_fill(positives.bool() | assignment.ignored, -torch.inf)
        prior_count = negative_logits.shape[1]
        max_count = prior_count if assignment.faces.is_padded else min(int(negative_counts.max()), prior_count)
        hard_indices = negative_logits.topk(max_count).indices
        is_mined = torch.arange(hard_indices.shape[1], device=hard_indices.device) < negative_counts
        mask = positives.bool() | torch.zeros_like(assignment.ignored).scatter(1, hard_indices, is_mined)
        return _compute_cross_entropy(output.logits, build_soft_targets(output, assignment)) * mask


class Focal(ClassLoss):
    """Focal loss (Lin et al., 2017)."""

    has_static_shapes = True

    def __init__(self, alpha: float = 0.25, gamma: float = 2.0) -> None:
        self.alpha, self.gamma = alpha, gamma

    def __call__(self, output: DenseOutput, assignment: Assignment, quality: Tensor) -> Tensor:
        return sigmoid_focal_loss(output.logits, build_soft_targets(output, assignment), self.alpha, self.gamma)


class QualityFocal(ClassLoss):
    """Quality focal loss (Li et al., 2020): the target score is the IoU of the predicted box.

    Args:
        beta: The focusing exponent.
        background_weight: The weight of the negatives. Crops around faces have far less background than whole images.
    """

    has_static_shapes = True

    def __init__(self, beta: float = 2.0, background_weight: float = 1.0) -> None:
        self.beta, self.background_weight = beta, background_weight

    def __call__(self, output: DenseOutput, assignment: Assignment, quality: Tensor) -> Tensor:
        target = build_soft_targets(output, assignment, quality)
        weights = (output.logits.sigmoid() - target).abs().pow(self.beta)
        weights = weights * torch.where(target > 0, 1.0, self.background_weight)
        return _compute_cross_entropy(output.logits, target) * weights


class Objectness(ClassLoss):
    """YuNet's loss: the objectness target marks the positives, and the class target of a positive is its IoU."""

    required_extras = ("objectness", "class_logits")
    has_static_shapes = True

    def __call__(self, output: DenseOutput, assignment: Assignment, quality: Tensor) -> Tensor:
        objectness, class_logits = (output.extras[name].squeeze(2) for name in self.required_extras)
        quality_losses = _compute_cross_entropy(class_logits[assignment.index], quality)
        objectness_losses = _compute_cross_entropy(objectness, build_soft_targets(output, assignment))
        return objectness_losses + scatter_positives(output, assignment, quality_losses)
