"""Distillation from the starting weights of a fine-tuning run, on degraded copies of each batch.

A user's set rarely has small, dark or noisy faces, so its labels do not constrain the network on them. The copies do
have them. The batch itself is not distilled, so the network is free to learn the labels' own conventions.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from facetrain.models.backend import convert_to_channels_last, fuse_batch_norm
from facetrain.models.detectors.dense import DenseDetector, DenseOutput
from facetrain.models.detectors.two_stage import TwoStageDetector
from facetrain.models.roi.base import RoIOutput

DOWNSCALE_FACTORS = (2, 3)  # alternating between steps
MIN_BRIGHTNESS, MAX_NOISE_STD = 0.3, 8.0  # a factor; gray levels
ROI_BOX_WEIGHT, MIN_PROPOSAL_SIZE = 2.0, 8.0


class RetentionLoss:
    """The distance of a network's maps, scores and boxes from those of `start`, times `weight`.

    The network has the architecture of `start`, except that either may lack the other's landmarks or second stage.
    """

    def __init__(self, start: DenseDetector, weight: float) -> None:
        self.weight = weight
        self.norm_names = {name for name, layer in start.named_modules() if isinstance(layer, nn.BatchNorm2d)}
        self.start = convert_to_channels_last(fuse_batch_norm(start))

    def freeze_statistics(self, network: DenseDetector) -> None:
        """Keep the running statistics that `network` took from `start`. Layers that are new still estimate theirs."""
        for name, layer in network.named_modules():
            if name in self.norm_names:
                layer.eval()

    def move_teacher(self, device: torch.device) -> None:
        self.start.to(device)

    def __call__(self, network: DenseDetector, images: Tensor, step: int) -> Tensor:
        """Run both networks on degraded copies of `images`, uint8 `[N, S, S, 3]`, and return a scalar."""
        start = self.start
        images = degrade_images(images, DOWNSCALE_FACTORS[step % len(DOWNSCALE_FACTORS)], network.stride)
        student, teacher = network(images), start(images)
        loss = _compute_dense_loss(student, teacher)
        if (rois := student.rois) and isinstance(start, TwoStageDetector):
            loss = loss + _compute_roi_loss(rois, start.predict_rois(images, teacher.levels, rois.proposals))
        return self.weight * loss


def degrade_images(images: Tensor, downscale_factor: int, stride: int) -> Tensor:
    """Downscale uint8 `[N, S, S, 3]` to a multiple of `stride`, then darken each image and add Gaussian noise."""
    size = max(1, round(images.shape[1] / downscale_factor / stride)) * stride
    pixels = F.interpolate(images.permute(0, 3, 1, 2).float(), (size, size), mode="area").permute(0, 2, 3, 1)
    brightness = torch.empty_like(pixels[:, :1, :1, :1]).uniform_(MIN_BRIGHTNESS, 1)
    noise = torch.empty_like(brightness).uniform_(0, MAX_NOISE_STD) * torch.randn_like(pixels)
    return (pixels * brightness + noise).round().clamp(0, 255).byte().contiguous()


def _compute_dense_loss(student: DenseOutput, teacher: DenseOutput) -> Tensor:
    """Feature errors are relative to the teacher's variance, and the rest to its summed scores, to suit any model."""
    feature_errors = [
        F.mse_loss(actual.float(), expected.float()) / (expected.float().var() + 1e-6)
        for actual, expected in zip(student.levels, teacher.levels, strict=True)
    ]
    scores = teacher.logits.sigmoid()
    box_errors = (student.boxes - teacher.boxes).abs().mean(dim=2)
    prior_errors = _compute_kl_divergence(student.logits, teacher.logits) + scores * box_errors
    return torch.stack(feature_errors).mean() + prior_errors.sum() / scores.sum().clamp(min=1)


def _compute_roi_loss(student: RoIOutput, teacher: RoIOutput) -> Tensor:
    """Both are outputs for the same proposals."""
    sizes = (teacher.proposals.boxes[:, 2:] - teacher.proposals.boxes[:, :2]).mean(dim=1).clamp(min=MIN_PROPOSAL_SIZE)
    box_errors = teacher.logits.sigmoid() * (student.boxes - teacher.boxes).abs().mean(dim=1) / sizes
    return (_compute_kl_divergence(student.logits, teacher.logits) + ROI_BOX_WEIGHT * box_errors).mean()


def _compute_kl_divergence(student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """Elementwise KL(teacher || student) of two Bernoulli distributions."""
    cross_entropy, entropy = (
        F.binary_cross_entropy_with_logits(logits, teacher_logits.sigmoid(), reduction="none")
        for logits in (student_logits, teacher_logits)
    )
    return cross_entropy - entropy
