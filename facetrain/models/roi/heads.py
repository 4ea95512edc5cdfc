"""RoI heads map `RoIFeatures` to an `RoIOutput`.

Each is built from the extractor's `channels` and `size`, and the model's `class_count`.
"""

from collections.abc import Sequence

import torch
from torch import nn

from facetrain.core.errors import FacetrainError
from facetrain.models.coders import BoxCoder
from facetrain.models.layers import BatchNorm, conv_bn
from facetrain.models.roi.base import RoIFeatures, RoIOutput, decode_rois
from facetrain.models.roi.crops import compute_square_sizes

TYPICAL_FACE_SIZE, MAX_EMBEDDED_FACE_SIZE = 24.0, 64.0  # pixels; crops of larger faces are equally sharp


class CropHead(nn.Module):
    """Kestrel's head: a small convolutional network for pixel crops.

    Args:
        widths: The channels at strides 2, 4 and 8 of a crop, and of the last layer.
        landmarks: Also predict five landmarks.
    """

    def __init__(
        self, channels: int, size: int, class_count: int, widths: Sequence[int], landmarks: bool = False
    ) -> None:
        super().__init__()
        width_2, width_4, width_8, feature_count = widths
        self.body = nn.Sequential(
            conv_bn(channels, width_2, 3, 2),
            conv_bn(width_2, width_4, 3, 2),
            conv_bn(width_4, width_4, 3),
            conv_bn(width_4, width_8, 3, 2),
            conv_bn(width_8, width_8, 3),
            conv_bn(width_8, width_8, 3, 2),
            nn.Conv2d(width_8, feature_count, size // 16, bias=False),
            BatchNorm(feature_count),
        )
        self.size_embedding = nn.Parameter(torch.zeros(feature_count))  # a crop does not show its magnification
        value_counts = {"logits": 1, "boxes": 4} | ({"landmarks": 10} if landmarks else {})
        self.predictors = _build_predictors(feature_count, value_counts, class_count)
        self.coder = BoxCoder(center_unit=0.2, size_unit=0.2)

    def forward(self, rois: RoIFeatures) -> RoIOutput:
        face_sizes = compute_square_sizes(rois.proposals.boxes).clamp(max=MAX_EMBEDDED_FACE_SIZE)
        features = self.body(rois.values).flatten(1)
        features = (features + self.size_embedding * (face_sizes / TYPICAL_FACE_SIZE).log()).relu()
        return decode_rois(rois, {name: layer(features) for name, layer in self.predictors.items()}, self.coder)


class MLPHead(nn.Module):
    """The R-CNN head: two fully connected layers of `width` units, a two-way softmax and a box regressor.

    The layers have the shapes of torchvision's `TwoMLPHead` and `FastRCNNPredictor`, so the regressor has four unused
    outputs for the background class.

    Args:
        landmarks: Also predict five landmarks.
        svd_rank: If set, inference uses the truncated SVD of both layers at this rank (Girshick, 2015).
    """

    def __init__(
        self,
        channels: int,
        size: int,
        class_count: int,
        width: int,
        landmarks: bool = False,
        svd_rank: int | None = None,
    ) -> None:
        super().__init__()
        if svd_rank is not None and not 1 <= svd_rank <= width:
            raise FacetrainError(f"model.roi_head.svd_rank must be in [1, {width}], got {svd_rank}")
        self.svd_rank = svd_rank
        self.fc6: nn.Module
        self.fc7: nn.Module
        self.fc6, self.fc7 = nn.Linear(channels * size**2, width), nn.Linear(width, width)
        self.classifier, self.regressor = nn.Linear(width, 2), nn.Linear(width, 8)
        self.predictors = _build_predictors(width, {"landmarks": 10} if landmarks else {}, class_count)
        self.coder = BoxCoder()

    def forward(self, rois: RoIFeatures) -> RoIOutput:
        features = self.fc7(self.fc6(rois.values.flatten(1)).relu()).relu()
        logits = self.classifier(features).float()
        predictions = {"logits": logits[:, 1:] - logits[:, :1], "boxes": self.regressor(features)[:, 4:]}
        predictions |= {name: layer(features) for name, layer in self.predictors.items()}
        return decode_rois(rois, predictions, self.coder)

    def compress_for_inference(self) -> None:
        if self.svd_rank and isinstance(self.fc6, nn.Linear) and isinstance(self.fc7, nn.Linear):
            self.fc6, self.fc7 = (_factorize_linear(layer, self.svd_rank) for layer in (self.fc6, self.fc7))


class VotingHead(nn.Module):
    """R-FCN's head, which has no layers: it averages the bins of a face logit and of four box offsets."""

    def __init__(self, channels: int, size: int, class_count: int) -> None:
        super().__init__()
        if channels != 5:
            raise FacetrainError(f"the voting head needs 5 channels, got {channels}; use PositionSensitiveRoIAlign")
        self.coder = BoxCoder()

    def forward(self, rois: RoIFeatures) -> RoIOutput:
        votes = rois.values.mean(dim=(2, 3))
        return decode_rois(rois, {"logits": votes[:, :1], "boxes": votes[:, 1:]}, self.coder)


@torch.no_grad()
def _factorize_linear(layer: nn.Linear, rank: int) -> nn.Sequential:
    """Return two layers whose product is the best approximation of `layer` at `rank`."""
    left, singular_values, right = torch.linalg.svd(layer.weight, full_matrices=False)
    first, second = nn.Linear(layer.in_features, rank, bias=False), nn.Linear(rank, layer.out_features)
    first.weight = nn.Parameter(singular_values[:rank, None] * right[:rank])
    second.weight, second.bias = nn.Parameter(left[:, :rank].contiguous()), layer.bias
    return nn.Sequential(first, second).requires_grad_(False)


def _build_predictors(feature_count: int, value_counts: dict[str, int], class_count: int) -> nn.ModuleDict:
    value_counts = value_counts | ({"class_id_logits": class_count} if class_count > 1 else {})
    predictors = nn.ModuleDict({name: nn.Linear(feature_count, count) for name, count in value_counts.items()})
    for parameter in predictors.parameters():
        nn.init.normal_(parameter, std=0.01)
    return predictors
