"""RoI extractors that pool the finest feature map. Each reports the `channels` and `size` of its output."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import ps_roi_align, roi_align, roi_pool

from facetrain.models.roi.base import RoIFeatures
from facetrain.models.roi.proposals import Proposals

SAMPLING_RATIO = 2


class RoIAlign(nn.Module):
    """Bilinear pooling to `roi_size` x `roi_size` bins (He et al., 2017)."""

    def __init__(self, channels: Sequence[int], strides: Sequence[int], roi_size: int) -> None:
        super().__init__()
        self.channels, self.size, self.spatial_scale = channels[0], roi_size, 1 / strides[0]

    def forward(self, images: Tensor, levels: Sequence[Tensor], proposals: Proposals) -> RoIFeatures:
        top_left, bottom_right = proposals.boxes[:, :2], proposals.boxes[:, 2:]
        rois = torch.cat([proposals.image_indices[:, None].float(), proposals.boxes], dim=1)
        values = self.pool_rois(levels[0].float(), rois)
        return RoIFeatures(proposals, values, (top_left + bottom_right) / 2, bottom_right - top_left)

    def pool_rois(self, level: Tensor, rois: Tensor) -> Tensor:
        """Each row of `rois [M, 5]` is an image index and a box."""
        return roi_align(level, rois, self.size, self.spatial_scale, SAMPLING_RATIO)


class RoIPool(RoIAlign):
    """Fast R-CNN's max pooling, with the box and its bins rounded to whole cells (Girshick, 2015)."""

    def pool_rois(self, level: Tensor, rois: Tensor) -> Tensor:
        return _max_pool_rois(level, rois, self.size, self.spatial_scale)


class SpatialPyramidPool(RoIAlign):
    """SPPnet's max pooling to grids of `roi_size`, 3, 2 and 1 bins, concatenated into one vector (He et al., 2014)."""

    def __init__(self, channels: Sequence[int], strides: Sequence[int], roi_size: int) -> None:
        grid_sizes = [roi_size, 3, 2, 1]
        super().__init__([channels[0] * sum(size**2 for size in grid_sizes)], strides, roi_size=1)
        self.grid_sizes = grid_sizes

    def pool_rois(self, level: Tensor, rois: Tensor) -> Tensor:
        grids = [_max_pool_rois(level, rois, size, self.spatial_scale).flatten(1) for size in self.grid_sizes]
        return torch.cat(grids, dim=1)[..., None, None]


class PositionSensitiveRoIAlign(RoIAlign):
    """R-FCN's score maps: each bin pools its own maps of a face logit and four box offsets (Dai et al., 2016)."""

    def __init__(self, channels: Sequence[int], strides: Sequence[int], roi_size: int) -> None:
        super().__init__([5], strides, roi_size)
        self.score_maps = nn.Conv2d(channels[0], self.channels * roi_size**2, 1)

    def pool_rois(self, level: Tensor, rois: Tensor) -> Tensor:
        maps = self.score_maps(level).float()
        if not torch.compiler.is_exporting():
            return ps_roi_align(maps, rois, self.size, self.spatial_scale, SAMPLING_RATIO)
        # ONNX has no position-sensitive operator: pool every map in every bin, and keep the diagonal.
        bin_count = self.size**2
        pooled = roi_align(maps, rois, self.size, self.spatial_scale, SAMPLING_RATIO, aligned=True)
        diagonal = pooled.reshape(-1, self.channels, bin_count**2)[..., :: bin_count + 1]
        return diagonal.unflatten(2, (self.size, self.size))


def _max_pool_rois(level: Tensor, rois: Tensor, size: int, spatial_scale: float) -> Tensor:
    if not torch.compiler.is_exporting():
        return roi_pool(level, rois, size, spatial_scale)
    # onnxscript's translation of `roi_pool` does not match the operator's signature.
    attributes: dict[str, Any] = {"pooled_shape": [size, size], "spatial_scale": spatial_scale}
    shape = rois.shape[0], level.shape[1], size, size
    return torch.onnx.ops.symbolic("MaxRoiPool", (level, rois), attributes, dtype=level.dtype, shape=shape)
