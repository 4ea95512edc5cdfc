"""Box coders convert between pixels and the offsets that a network predicts."""

import torch
from torch import Tensor, nn

MAX_LOG_SCALE = 6.0  # 400 times the prior's size: larger than any face, and far from overflow


class BoxCoder(nn.Module):
    """SSD's coding; `decode` is the inverse of `encode`.

    Priors are given as `centers [..., 2]` and `sizes [..., 1]`. For rectangles, `sizes` is `[..., 2]`.

    Args:
        center_unit: An offset of 1 moves a center or a landmark by this fraction of the prior's size.
        size_unit: An offset of 1 adds this to the logarithm of a width or height.
    """

    def __init__(self, center_unit: float = 0.1, size_unit: float = 0.2) -> None:
        super().__init__()
        self.center_unit, self.size_unit = center_unit, size_unit

    def encode(self, boxes: Tensor, centers: Tensor, sizes: Tensor) -> Tensor:
        top_left, bottom_right = boxes[..., :2], boxes[..., 2:]
        shift = ((top_left + bottom_right) / 2 - centers) / (self.center_unit * sizes)
        return torch.cat([shift, ((bottom_right - top_left) / sizes).log() / self.size_unit], dim=-1)

    def decode(self, offsets: Tensor, centers: Tensor, sizes: Tensor) -> Tensor:
        if sizes.shape[-1] == 1:
            sizes = torch.cat([sizes] * 2, dim=-1)  # ONNX Runtime is slow to broadcast over a short last axis
        box_centers = centers + offsets[..., :2] * (self.center_unit * sizes)
        half_sizes = (offsets[..., 2:] * self.size_unit).clamp(max=MAX_LOG_SCALE).exp() * (sizes / 2)
        return torch.cat([box_centers - half_sizes, box_centers + half_sizes], dim=-1)

    def encode_points(self, points: Tensor, centers: Tensor, sizes: Tensor) -> Tensor:
        """`points` is `[..., 5, 2]`."""
        return (points - centers[..., None, :]) / (self.center_unit * sizes[..., None, :])

    def decode_points(self, offsets: Tensor, centers: Tensor, sizes: Tensor) -> Tensor:
        if sizes.shape[-1] == 2:
            sizes = torch.cat([sizes] * 5, dim=-1)
        points = torch.cat([centers] * 5, dim=-1) + offsets.flatten(-2) * (self.center_unit * sizes)  # [..., 10]
        return points.unflatten(-1, (5, 2))


class CellCoder(BoxCoder):
    """YOLOv2's coding: a sigmoid keeps a box's center within its prior's cell, of `stride` pixels."""

    def __init__(self, stride: int, center_unit: float = 1.0, size_unit: float = 1.0) -> None:
        super().__init__(center_unit, size_unit)
        self.stride = stride

    def encode(self, boxes: Tensor, centers: Tensor, sizes: Tensor) -> Tensor:
        offsets = super().encode(boxes, centers, sizes)
        cell_fractions = offsets[..., :2] * (self.center_unit * sizes / self.stride) + 0.5
        return torch.cat([cell_fractions.logit(eps=0.01), offsets[..., 2:]], dim=-1)

    def decode(self, offsets: Tensor, centers: Tensor, sizes: Tensor) -> Tensor:
        shift = (offsets[..., :2].sigmoid() - 0.5) * (self.stride / (self.center_unit * sizes))
        return super().decode(torch.cat([shift, offsets[..., 2:]], dim=-1), centers, sizes)
