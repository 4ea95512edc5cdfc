"""OverFeat (Sermanet et al., 2014): one window classifier and regressor, applied densely over an image pyramid."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_iou

from facetrain.core.errors import FacetrainError
from facetrain.models.detectors.dense import DenseDetector
from facetrain.models.detectors.downscaled_pass import CandidateTensors
from facetrain.models.heads import PointHead
from facetrain.models.layers import BatchNorm

MIN_VOTE_SCORE = 0.05
MIN_VOTE_COUNT, PRIORS_PER_VOTE = 256, 64  # the number of windows that are accumulated grows with the image
NO_SUPPORT_IOU, FULL_SUPPORT_IOU = 0.4, 0.6  # a linear ramp, as a step would amplify a runtime's rounding errors
HALF_SCORE_SUPPORT = 2.0  # the summed score that maps to 0.5


class OffsetPoolingHead(nn.Module):
    """Max pooling by `pool_size` at every offset, and a classifier and a regressor on 3x3 pooled cells.

    Interleaving the results of all offsets equals pooling with stride 1 and dilating the next convolution.
    """

    def __init__(
        self,
        channels: Sequence[int],
        anchor_counts: Sequence[int],
        width: int,
        pool_size: int = 3,
        landmarks: bool = False,
    ) -> None:
        super().__init__()
        if len(channels) != 1 or pool_size % 2 == 0:
            raise FacetrainError(f"this head needs one level and an odd pool_size, got {len(channels)} and {pool_size}")
        self.window = nn.Sequential(
            nn.MaxPool2d(pool_size, 1, pool_size // 2),
            nn.Conv2d(channels[0], width, 3, padding=pool_size, dilation=pool_size, bias=False),
            BatchNorm(width),
            nn.ReLU(),
        )
        self.predictors = PointHead([width], anchor_counts, landmarks, initial_log_scale=0.0)

    def forward(self, levels: list[Tensor]) -> list[dict[str, Tensor]]:
        return self.predictors([self.window(levels[0])])


class PyramidDetector(DenseDetector):
    """At inference, runs on `scale_count` scales that differ by `scale_factor`, and accumulates their boxes."""

    def __init__(self, scale_count: int, scale_factor: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        if scale_count < 1 or scale_factor <= 1:
            raise FacetrainError(
                f"model.scale_count must be >= 1 and scale_factor > 1, got {scale_count}, {scale_factor}"
            )
        self.scale_count, self.scale_factor = scale_count, scale_factor

    def refine_candidates(self, images: Tensor, levels: Sequence[Tensor], dense: CandidateTensors) -> CandidateTensors:
        pixels, parts = images.permute(0, 3, 1, 2).float(), [dense]
        for scale_index in range(1, self.scale_count):
            # Integer arithmetic keeps the sizes exportable. Two cells are the minimum of a dynamic dimension.
            divisor = round(100 * self.scale_factor**scale_index) * self.stride
            sizes: list[Any] = [
                self.stride * torch.sym_max(2, (100 * size + divisor // 2) // divisor) for size in images.shape[1:3]
            ]
            pixels = F.interpolate(pixels, sizes, mode="bilinear")
            candidates = self.predict_dense(pixels.permute(0, 2, 3, 1)).decode_candidates()
            scale = torch.cat([pixels.new_ones(1) * images.shape[axis] / sizes[axis - 1] for axis in (2, 1)])
            candidates["boxes"] = candidates["boxes"] * scale.repeat(2)
            if "landmarks" in candidates:
                candidates["landmarks"] = candidates["landmarks"] * scale
            parts.append(candidates)
        return accumulate_boxes({name: torch.cat([part[name] for part in parts], dim=1) for name in dense})


def accumulate_boxes(candidates: CandidateTensors) -> CandidateTensors:
    """Replace each high-scoring box by the weighted mean of those that overlap it, and its score by their sum.

    A sum s is reported as `s / (s + HALF_SCORE_SUPPORT)`, and all other boxes score 0. The copies of a merged box are
    nearly equal, so the usual NMS leaves one.
    """
    boxes, scores = candidates["boxes"], candidates["scores"]
    count = torch.sym_min(scores.shape[1], MIN_VOTE_COUNT + scores.shape[1] // PRIORS_PER_VOTE)
    votes, indices = scores.topk(count)
    votes = (votes - votes[:, -1:].clamp(min=MIN_VOTE_SCORE)).relu()  # 0 at the cutoff, so ties there have no effect
    box_indices = indices[..., None].expand(-1, -1, 4)
    top_boxes = boxes.gather(1, box_indices)
    overlaps = ((box_iou(top_boxes, top_boxes) - NO_SUPPORT_IOU) / (FULL_SUPPORT_IOU - NO_SUPPORT_IOU)).clamp(0, 1)
    weights = overlaps * votes[:, None]
    support = weights.sum(dim=2, keepdim=True)
    means = torch.where(votes[..., None] > 0, weights @ top_boxes / support.clamp(min=1e-12), top_boxes)
    merged_scores = (support / (support + HALF_SCORE_SUPPORT)).squeeze(2) * (votes > 0)
    return candidates | {
        "boxes": boxes.scatter(1, box_indices, means),
        "scores": torch.zeros_like(scores).scatter(1, indices, merged_scores),
    }
