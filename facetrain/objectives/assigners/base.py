"""The input and output of assigners, and the batched operations that they share.

Faces are a flat list over the whole batch, so nothing loops over images or faces. Padded `Targets` have a fixed length;
a part whose class sets `has_static_shapes` accepts them, and then has no data-dependent shape or host synchronization.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from facetrain.models.constants import create_constant
from facetrain.models.detectors.dense import DenseOutput

UNKNOWN_CLASS_ID = -1


@dataclass
class Targets:
    """The F labeled faces of a batch, in the pixels of its crops."""

    boxes: Tensor  # [F, 4]
    landmarks: Tensor  # [F, 5, 2], NaN where unlabeled
    ignore: Tensor  # [F], neither positive nor negative
    image_indices: Tensor  # [F]
    confidence: Tensor  # [F], the target score: 1, or a teacher's score
    class_ids: Tensor | None = None  # [F], int64; `UNKNOWN_CLASS_ID` where unlabeled
    polygons: Tensor | None = None  # [F, vertices, 2], NaN where unlabeled
    angles: Tensor | None = None  # [F], the counterclockwise rotation of the face's crop, in degrees
    valid: Tensor | None = None  # [F], false for padding; None if the targets are not padded

    def __getitem__(self, index: Tensor) -> "Targets":
        rows = index.nonzero()[:, 0] if index.dtype == torch.bool else index
        return self.map_columns(lambda column: column.index_select(0, rows))

    def map_columns(self, function: Callable[[Tensor], Tensor]) -> "Targets":
        columns = [getattr(self, field.name) for field in fields(self)]  # torch 2.11 cannot trace `vars`
        return Targets(*[None if column is None else function(column) for column in columns])  # type: ignore[arg-type]

    def pad_rows(self, row_count: int, image_count: int = 1) -> "Targets":
        """Append padding up to `row_count` rows. It is spread over the images, which spares atomic updates."""
        padded = self.map_columns(lambda column: F.pad(column, (0, 0) * (column.ndim - 1) + (0, row_count - len(self))))
        rows = torch.arange(row_count, device=self.boxes.device)
        if padded.valid is None:
            padded.valid = rows < len(self)
        padded.image_indices = torch.where(padded.valid, padded.image_indices, rows % image_count)
        return padded.filter_rows(padded.valid)

    def filter_rows(self, keep: Tensor) -> "Targets":
        """Drop the rows without `keep` or, in padded targets, turn them into padding.

        Padding has a unit box, so that every loss is finite on it, and no landmarks, class or confidence.
        """
        if self.valid is None:
            return self[keep]
        valid = self.valid & keep
        return replace(
            self,
            boxes=torch.where(valid[:, None], self.boxes, create_constant([0, 0, 1, 1], valid.device)),
            landmarks=torch.where(valid[:, None, None], self.landmarks, torch.nan),
            ignore=self.ignore & valid,
            confidence=self.confidence * valid,
            class_ids=None if self.class_ids is None else torch.where(valid, self.class_ids, UNKNOWN_CLASS_ID),
            valid=valid,
        )

    @property
    def is_padded(self) -> bool:
        return self.valid is not None

    @property
    def row_mask(self) -> Tensor:
        """`[F]`, true for the rows that are not padding."""
        return torch.ones_like(self.ignore) if self.valid is None else self.valid

    def __len__(self) -> int:
        return len(self.boxes)

    @property
    def centers(self) -> Tensor:
        return (self.boxes[:, :2] + self.boxes[:, 2:]) / 2

    @property
    def sizes(self) -> Tensor:
        return self.boxes[:, 2:] - self.boxes[:, :2]


@dataclass(frozen=True)
class Assignment:
    """The P positive priors of a batch. Every other prior is a negative, unless it is ignored.

    If the targets are padded, so is `faces`, and the priors of its padding rows are arbitrary.
    """

    prior_indices: Tensor  # [P]
    faces: Targets  # P rows: the target of each positive
    ignored: Tensor  # [N, K]
    compensated: Tensor | None = None  # [P], positives that HAMBox added, which the loss normalizes separately

    @property
    def index(self) -> tuple[Tensor, Tensor]:
        """Indexes the positives in an `[N, K, ...]` tensor."""
        return self.faces.image_indices, self.prior_indices


class Assigner(ABC):
    """Subclasses implement `match`; this class handles the ignored regions."""

    needs_anchors = False
    has_static_shapes = False

    @abstractmethod
    def match(self, output: DenseOutput, targets: Targets) -> Assignment:
        """Assign priors to `targets`, which may be empty. A prior has at most one target."""

    @torch.no_grad()
    def __call__(self, output: DenseOutput, targets: Targets) -> Assignment:
        assignment, priors = self.match(output, targets.filter_rows(~targets.ignore)), output.priors
        radius = torch.maximum(targets.sizes[:, None], priors.anchor_types.strides) / 2
        radius = torch.where(targets.ignore[:, None, None], radius, -1)
        ignored = assignment.ignored | priors.mask_near(
            targets.centers, radius, targets.image_indices, len(output.logits)
        )
        return replace(assignment, ignored=ignored & (scatter_positives(output, assignment) == 0))


def build_assignment(
    output: DenseOutput, targets: Targets, face_indices: Tensor, prior_indices: Tensor, quality: Tensor
) -> Assignment:
    """Make the given pairs positive, except where `quality` is -inf. Of the pairs with one prior, the best is kept."""
    face_indices, prior_indices, quality = (
        face_indices.expand_as(quality).flatten(),
        prior_indices.flatten(),
        quality.flatten(),
    )
    flat_indices = flatten_prior_indices(output, targets, face_indices, prior_indices)
    keep = find_group_maxima(flat_indices, quality, output.logits.numel())
    ignored = torch.zeros_like(output.logits, dtype=torch.bool)
    if targets.is_padded:
        return Assignment(prior_indices, targets[face_indices].filter_rows(keep), ignored)
    return Assignment(prior_indices[keep], targets[face_indices[keep]], ignored)


def scatter_positives(output: DenseOutput, assignment: Assignment, values: Tensor | float = 1.0) -> Tensor:
    """Return `[N, K]` zeros, with `values [P]` at the positives."""
    flat_indices = assignment.faces.image_indices * output.logits.shape[1] + assignment.prior_indices
    values = assignment.faces.row_mask.to(output.logits.dtype) * values
    return sum_by_group(flat_indices, values, output.logits.numel()).view_as(output.logits)


def find_group_maxima(group_indices: Tensor, quality: Tensor, group_count: int) -> Tensor:
    """Return the mask of the first item with the highest `quality` in each group, unless that is -inf."""
    maxima = quality.new_full((group_count,), -torch.inf).scatter_reduce(0, group_indices, quality, "amax")
    item_count = len(quality)
    items = torch.arange(item_count, dtype=torch.int32, device=quality.device)
    tied_items = torch.where((quality == maxima[group_indices]) & (quality > -torch.inf), items, item_count)
    first_items = items.new_full((group_count,), item_count).scatter_reduce(0, group_indices, tied_items, "amin")
    return first_items[group_indices] == items


def flatten_prior_indices(output: DenseOutput, targets: Targets, face_indices: Tensor, prior_indices: Tensor) -> Tensor:
    """Return the index of each pair's prior among the `N * K` priors of the batch."""
    return targets.image_indices[face_indices] * len(output.priors) + prior_indices


def rank_within_groups(group_indices: Tensor, quality: Tensor) -> Tensor:
    """Return each item's rank within its group, from 0 for the highest `quality`. Ties keep their order."""
    quality_order = quality.argsort(descending=True, stable=True)
    sorted_groups, group_order = group_indices[quality_order].sort(stable=True)
    _, run_indices, lengths = sorted_groups.unique_consecutive(return_inverse=True, return_counts=True)
    ranks = torch.arange(len(group_indices), device=group_indices.device) - (lengths.cumsum(0) - lengths)[run_indices]
    return torch.empty_like(ranks).index_put_((quality_order[group_order],), ranks)


def sum_by_group(group_indices: Tensor, values: Tensor, group_count: int) -> Tensor:
    return values.new_zeros(group_count).index_add(0, group_indices, values)


def compute_paired_iou(a: Tensor, b: Tensor) -> Tensor:
    """Return the IoU of the corresponding boxes of `a [..., 4]` and `b [..., 4]`, with broadcasting."""
    (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = a.unbind(-1), b.unbind(-1)
    width = (torch.minimum(ax2, bx2) - torch.maximum(ax1, bx1)).clamp(min=0)
    intersection = width * (torch.minimum(ay2, by2) - torch.maximum(ay1, by1)).clamp(min=0)
    return intersection / ((ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - intersection).clamp(min=1e-9)


def compute_areas(sizes: Tensor) -> Tensor:
    return sizes[..., 0] * sizes[..., 1]
