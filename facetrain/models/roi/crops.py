"""Kestrel's RoI extractor: crops of the input pixels.

Most errors of a dense detector are background that scores like a face. Rejecting it everywhere needs a much larger
network and far more training than rejecting it in a few dozen crops that are centered and have one size.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from facetrain.core.errors import FacetrainError
from facetrain.models.constants import create_constant
from facetrain.models.roi.base import RoIFeatures
from facetrain.models.roi.proposals import Proposals

MIN_CONTRAST = 8.0  # gray levels; limits the gain of the standardization


class CropExtractor(nn.Module):
    """Resamples a square around each proposal, and standardizes it. It does not read the feature maps.

    Args:
        crop_scale: The size of the square relative to the proposal's.
        crop_size: The size in pixels to which the square is resampled; a multiple of 16.
        min_face_size: A smaller proposal is cropped as if it had this size, and so with more context.
    """

    channels = 3

    def __init__(
        self,
        channels: Sequence[int],
        strides: Sequence[int],
        crop_scale: float,
        crop_size: int = 32,
        min_face_size: float = 1.0,
    ) -> None:
        super().__init__()
        if crop_size < 16 or crop_size % 16:
            raise FacetrainError(f"model.roi_extractor.crop_size must be a positive multiple of 16, got {crop_size}")
        self.crop_scale, self.size, self.min_face_size = crop_scale, crop_size, min_face_size

    def forward(self, images: Tensor, levels: Sequence[Tensor], proposals: Proposals) -> RoIFeatures:
        centers = (proposals.boxes[:, :2] + proposals.boxes[:, 2:]) / 2
        sizes = compute_square_sizes(proposals.boxes).clamp(min=self.min_face_size)
        crops = sample_square_crops(images, proposals.image_indices, centers, sizes * self.crop_scale, self.size)
        return RoIFeatures(proposals, standardize_crops(crops), centers, sizes)


def compute_square_sizes(boxes: Tensor) -> Tensor:
    """Return `[M, 1]`: the square root of each box's area, and at least 1."""
    return ((boxes[:, 2:3] - boxes[:, :1]) * (boxes[:, 3:] - boxes[:, 1:2])).clamp(min=1).sqrt()


def sample_square_crops(
    images: Tensor, image_indices: Tensor, centers: Tensor, sizes: Tensor, crop_size: int
) -> Tensor:
    """Sample float crops `[M, 3, crop_size, crop_size]` bilinearly from uint8 `images [N, H, W, 3]`, padding with 0.

    RoiAlign and GridSample would first convert the whole batch to float; this reads only the bytes that it needs.
    `centers [M, 2]` and `sizes [M, 1]` are in pixels.
    """
    _, height, width, channel_count = images.shape
    steps = (torch.arange(crop_size, device=images.device) + 0.5) / crop_size - 0.5
    coordinates = (centers - 0.5)[..., None, None] + sizes[..., None, None] * steps  # [M, axis, 1, crop_size]
    taps = coordinates.floor() + create_constant([[0], [1]], images.device)  # [M, axis, tap, crop_size]
    max_taps = torch.stack([coordinates.new_full((1, 1), width - 1), coordinates.new_full((1, 1), height - 1)])
    clamped_taps = taps.clamp(min=0).minimum(max_taps)
    x_weights, y_weights = ((1 - (taps - coordinates).abs()) * (taps == clamped_taps)).unbind(1)
    columns, rows = clamped_taps.long().clamp(min=0).unbind(1)  # clamped again for the NaN of a diverged network
    rows = (rows + image_indices[:, None, None] * height) * (width * channel_count)
    channels = torch.arange(channel_count, device=images.device)[:, None]
    indices = rows[:, :, None, None, :, None] + (columns[:, :, None] * channel_count + channels)[:, None, :, :, None]
    weights = y_weights[:, :, None, :, None] * x_weights[:, None, :, None, :]
    values = images.flatten().gather(0, indices.flatten()).view(-1, 4, channel_count, crop_size**2).float()
    return (values * weights.view(-1, 4, 1, crop_size**2)).sum(dim=1).unflatten(2, (crop_size, crop_size))


def standardize_crops(crops: Tensor) -> Tensor:
    rows = crops.flatten(1)
    rows = rows - rows.mean(dim=1, keepdim=True)
    rows = rows * (rows.square().mean(dim=1, keepdim=True) + MIN_CONTRAST**2).rsqrt()
    return rows.view_as(crops)
