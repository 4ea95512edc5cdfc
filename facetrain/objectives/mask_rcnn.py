"""Mask R-CNN's loss."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from facetrain.models.roi.base import RoIOutput
from facetrain.objectives.assigners.base import Targets
from facetrain.objectives.fast_rcnn import FastRCNNLoss
from facetrain.objectives.normalization import compute_loss_normalizer


@dataclass(frozen=True)
class MaskRCNNLoss(FastRCNNLoss):
    """Adds the mean per-pixel cross-entropy of the positive proposals' masks, times `mask_weight`."""

    mask_weight: float = 1.0

    def __call__(self, rois: RoIOutput, targets: Targets) -> dict[str, Tensor]:
        logits, faces = rois.extras["mask_logits"], targets[rois.extras["mask_face_indices"]]
        masks = rasterize_masks(faces, rois.extras["mask_boxes"], logits.shape[1])
        total = F.binary_cross_entropy_with_logits(logits, masks.float(), reduction="sum")
        loss = total * compute_loss_normalizer(logits.new_tensor(logits.numel()))
        return super().__call__(rois, targets) | {"roi_mask": self.mask_weight * loss}


def rasterize_masks(faces: Targets, boxes: Tensor, size: int) -> Tensor:
    """Return `[P, size, size]`: whether the cell centers of a grid over each of `boxes [P, 4]` lie in its face.

    A face is its polygon under the even-odd rule or, without one, the ellipse inscribed in its box.
    """
    steps = (torch.arange(size, device=boxes.device) + 0.5) / size
    points = boxes[:, None, :2] + steps[:, None] * (boxes[:, None, 2:] - boxes[:, None, :2])  # [P, size, axis]
    squares = ((points - faces.centers[:, None]) / (faces.sizes[:, None] / 2)).square()
    ellipses = squares[:, :, None, 1] + squares[:, None, :, 0] <= 1
    if faces.polygons is None:
        return ellipses
    x, y = points[..., None].unbind(2)  # [P, size, 1]
    start_x, start_y = faces.polygons[:, None].unbind(3)  # [P, 1, vertices]
    end_x, end_y = faces.polygons[:, None].roll(-1, dims=2).unbind(3)
    crossings = start_x + (y - start_y) * (end_x - start_x) / (end_y - start_y)  # of each row with each edge
    crossings = crossings.where((start_y > y) != (end_y > y), torch.inf)
    polygons = torch.searchsorted(crossings.sort().values, x.mT.expand(-1, size, -1).contiguous()) % 2 == 1
    return polygons.where(faces.polygons.isfinite().all(dim=(1, 2))[:, None, None], ellipses)
