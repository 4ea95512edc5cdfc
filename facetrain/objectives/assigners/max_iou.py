"""SSD's matching of anchors to faces by IoU."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from facetrain.models.detectors.dense import DenseOutput
from facetrain.models.priors import PriorGenerator, PriorGrid
from facetrain.objectives.assigners.base import (
    Assigner,
    Assignment,
    Targets,
    build_assignment,
    compute_areas,
    compute_paired_iou,
    find_group_maxima,
    sum_by_group,
)

GREEDY_CANDIDATE_COUNT = 16  # a face gets no best anchor if other faces take this many of its best
STATIC_GREEDY_ITERATIONS = 6  # with padded targets; each resolves one link of a chain of conflicts


@dataclass
class IoUMatcher(Assigner):
    """Matches each face to its best free anchor, then each other anchor to its best face if it reaches `threshold`.

    Attributes:
        threshold: The minimum IoU of that second step.
        max_positives: If set, only this many of a face's best anchors are positive, and its other matches are
            ignored. With a low threshold, small faces then have several anchors without large faces having hundreds.
        ignore_iou_threshold: If set, an anchor that reaches this IoU but not `threshold` is ignored.
    """

    threshold: float = 0.35
    max_positives: int | None = None
    ignore_iou_threshold: float | None = None

    needs_anchors = True
    has_static_shapes = True

    def match(self, output: DenseOutput, targets: Targets) -> Assignment:
        priors, min_iou = output.priors, min(self.threshold, self.ignore_iou_threshold or 1)
        radius = torch.where(targets.row_mask[:, None, None], _compute_search_radius(priors, targets, min_iou), -1)
        column_count = min(len(priors), _bound_candidate_count(priors.generator, min_iou))
        prior_indices, is_candidate = priors.tabulate_near(  # [F, C]
            targets.centers, radius, column_count if targets.is_padded else None
        )
        anchors = priors.get_boxes(prior_indices)
        ious = compute_paired_iou(targets.boxes[:, None], anchors) * is_candidate
        # A small face lies inside many anchors with equal IoU; the distance between the centers breaks the tie.
        dx, dy = (priors.centers[prior_indices] - targets.centers[:, None]).abs().unbind(2)
        priorities = torch.where(ious > 0, ious - 1e-5 * (dx + dy), -torch.inf)
        flat_indices = targets.image_indices[:, None] * len(priors) + prior_indices
        is_best = _match_greedily(flat_indices, priorities, output.logits.numel(), targets.is_padded)

        is_matched = (ious > 0) & (ious + is_best >= min_iou)
        match_counts = sum_by_group(flat_indices.flatten(), is_matched.flatten().float(), output.logits.numel())
        quality = torch.where(is_matched & (ious + is_best >= self.threshold), ious + is_best, -torch.inf)
        if self.max_positives and self.max_positives < ious.shape[1]:
            columns = (priorities + is_best).topk(self.max_positives).indices
            prior_indices, quality = prior_indices.gather(1, columns), quality.gather(1, columns)
        face_indices = torch.arange(len(targets), device=ious.device)[:, None]
        assignment = build_assignment(output, targets, face_indices, prior_indices, quality)
        return replace(assignment, ignored=match_counts.view_as(output.logits) > 0)  # `__call__` excludes the positives


def find_overlapping_anchors(priors: PriorGrid, targets: Targets, threshold: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return the face index, prior index and IoU of all pairs that reach `threshold` or are within one cell."""
    face_indices, prior_indices, _ = priors.near(targets.centers, _compute_search_radius(priors, targets, threshold))
    ious = compute_paired_iou(targets.boxes[face_indices], priors.get_boxes(prior_indices))
    keep = ious > 0
    return face_indices[keep], prior_indices[keep], ious[keep]


def _compute_search_radius(priors: PriorGrid, targets: Targets, threshold: float) -> Tensor:
    """Return `[F, T, 2]`: the largest center offsets at which the IoU can reach `threshold`, and at least one cell."""
    sizes, types = targets.sizes[:, None], priors.anchor_types
    min_intersections = threshold / (1 + threshold) * (compute_areas(sizes)[..., None] + types.sizes**2)  # [F, T, 1]
    max_extents = torch.minimum(sizes, types.sizes)  # of an intersection
    radius = (sizes + types.sizes) / 2 - min_intersections / max_extents.flip(2) + 1e-3
    radius = torch.where(compute_areas(max_extents)[..., None] >= min_intersections * 0.999, radius, 0)
    return torch.maximum(radius, types.strides)


def _bound_candidate_count(generator: PriorGenerator, threshold: float) -> int:
    """Sum, over the anchor types, the window of the square face that has the largest `_compute_search_radius`."""
    ratio = max(threshold, 0.01) / (1 + threshold)
    face_size = max(1, 1 / (4 * ratio))  # relative to the anchor, as is the radius
    radius = (face_size + 1) / 2 - ratio * (face_size**2 + 1)
    levels = zip(generator.strides, generator.cells, strict=True)
    return sum((math.ceil(2 * max(radius * size / stride, 1)) + 1) ** 2 for stride, cell in levels for *_, size in cell)


def _match_greedily(flat_indices: Tensor, priorities: Tensor, prior_count: int, is_static: bool) -> Tensor:
    """Return the `[F, C]` mask of a greedy one-to-one matching of rows to `flat_indices`, by descending priority.

    Each iteration takes every pair that is the best remaining one for both its face and its prior, so few are needed.
    """
    remaining, columns = priorities.topk(min(GREEDY_CANDIDATE_COUNT, priorities.shape[1]))
    flat_indices, is_matched = flat_indices.gather(1, columns).flatten(), torch.zeros_like(remaining, dtype=torch.bool)
    for _ in range(STATIC_GREEDY_ITERATIONS if is_static else len(remaining)):
        is_available = remaining > -torch.inf
        if not (is_static or is_available.any()):
            break
        is_prior_best = find_group_maxima(flat_indices, remaining.flatten(), prior_count).view_as(remaining)
        is_new = is_prior_best & (is_available.cumsum(dim=1) == 1)
        is_taken = sum_by_group(flat_indices, is_new.flatten().float(), prior_count)[flat_indices] > 0
        remaining = remaining.masked_fill(is_taken.view_as(remaining) | is_new.any(dim=1, keepdim=True), -torch.inf)
        is_matched = is_matched | is_new
    return torch.zeros_like(priorities, dtype=torch.bool).scatter(1, columns, is_matched)
