"""Rotation-invariant detection with a router network (Rowley, Baluja and Kanade, 1998)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from facetrain.models.detectors.two_stage import TwoStageDetector
from facetrain.models.layers import BatchNorm, conv_bn
from facetrain.models.roi.base import RoIFeatures, RoIOutput


class RotationDetector(TwoStageDetector):
    """A two-stage detector whose RoI head also returns `angles`, in degrees counter-clockwise."""

    @property
    def output_names(self) -> tuple[str, ...]:
        return *super().output_names, "angles"


class RouterHead(nn.Module):
    """A router estimates each crop's angle, the crop is derotated, and a detector network scores it.

    The networks are trained separately, and the boxes remain the proposals.
    """

    def __init__(self, channels: int, size: int, class_count: int, width: int) -> None:
        super().__init__()
        self.router, self.detector = (_build_trunk(channels, size, width) for _ in range(2))
        self.predictors = nn.ModuleDict({"directions": nn.Linear(4 * width, 2), "logits": nn.Linear(4 * width, 1)})

    def forward(self, rois: RoIFeatures) -> RoIOutput:
        directions = self.predictors["directions"](self.router(rois.values)).float()  # cosine and sine
        angles = torch.atan2(directions[:, 1], directions[:, 0]).detach()
        logits = self.predictors["logits"](self.detector(derotate_crops(rois.values, angles))).float().squeeze(1)
        extras = {"directions": directions, "angles": angles * (180 / torch.pi)}
        return RoIOutput(rois.proposals, logits, rois.proposals.boxes, extras=extras)


def derotate_crops(crops: Tensor, angles: Tensor) -> Tensor:
    """Rotate square `crops [M, C, S, S]` clockwise by `angles [M]`, in radians, and pad with 0."""
    size = crops.shape[2]
    steps = (2 * torch.arange(size, device=crops.device) + 1) / size - 1
    x, y, cos, sin = steps, steps[:, None], angles.cos()[:, None, None], angles.sin()[:, None, None]
    return F.grid_sample(crops, torch.stack([cos * x + sin * y, cos * y - sin * x], dim=3), align_corners=False)


def _build_trunk(channels: int, size: int, width: int) -> nn.Sequential:
    return nn.Sequential(
        conv_bn(channels, width, 3, 2),
        conv_bn(width, 2 * width, 3, 2),
        conv_bn(2 * width, 2 * width, 3),
        conv_bn(2 * width, 4 * width, 3, 2),
        nn.Conv2d(4 * width, 4 * width, size // 8, bias=False),
        BatchNorm(4 * width),
        nn.ReLU(),
        nn.Flatten(),
    )
