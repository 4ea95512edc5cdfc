"""Feature distillation: the student's feature maps predict those of a frozen teacher."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from facetrain.models.backend import convert_to_channels_last, fuse_batch_norm
from facetrain.models.detectors.dense import DenseDetector, DenseOutput


class FeatureDistillationLoss(nn.Module):
    """On each stride that both have, a 1x1 convolution maps the student's level to the teacher's.

    The teacher's channels are standardized, so that one weight suits any teacher (Cao et al., 2022).
    """

    def __init__(self, student: DenseDetector, teacher: DenseDetector, weight: float) -> None:
        super().__init__()
        self.weight = weight
        # The tuple keeps the teacher out of checkpoints and optimizers.
        self.frozen = (convert_to_channels_last(fuse_batch_norm(teacher)),)
        strides = teacher.priors.strides
        self.pairs = [
            (i, strides.index(stride)) for i, stride in enumerate(student.priors.strides) if stride in strides
        ]
        self.adapters = nn.ModuleList(nn.Conv2d(student.channels[i], teacher.channels[j], 1) for i, j in self.pairs)

    def move_teacher(self, device: torch.device) -> None:
        self.frozen[0].to(device)

    def forward(self, images: Tensor, output: DenseOutput) -> Tensor:
        teacher = self.frozen[0]
        with torch.no_grad():
            bottom, right = (-size % teacher.stride for size in images.shape[1:3])
            levels = teacher.extract_features(teacher.normalize_images(F.pad(images, (0, 0, 0, right, 0, bottom))))
        errors = []
        for (student_level, teacher_level), adapter in zip(self.pairs, self.adapters, strict=True):
            prediction = adapter(output.levels[student_level])
            target = levels[teacher_level][..., : prediction.shape[2], : prediction.shape[3]]
            errors.append(F.mse_loss(prediction, F.batch_norm(target, None, None, training=True, eps=1e-3)))
        return self.weight * torch.stack(errors).mean()
