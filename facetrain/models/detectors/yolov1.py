"""YOLOv1 (Redmon et al., 2016): a fixed input size, a fixed grid and a fully connected head."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from facetrain.core.errors import FacetrainError
from facetrain.models.coders import BoxCoder
from facetrain.models.detectors.dense import DenseDetector, DenseOutput

INITIAL_SIZE_ROOT = 0.45  # boxes start at a fifth of the image


class GridCoder(BoxCoder):
    """Codes a center in cells, and a size as the square root of its fraction of the image, whose size `sizes` is."""

    def __init__(self, grid_size: int) -> None:
        super().__init__(center_unit=1 / grid_size)

    def encode(self, boxes: Tensor, centers: Tensor, sizes: Tensor) -> Tensor:
        shift = super().encode(boxes, centers, sizes)[..., :2]
        return torch.cat([shift, ((boxes[..., 2:] - boxes[..., :2]) / sizes).sqrt()], dim=-1)

    def decode(self, offsets: Tensor, centers: Tensor, sizes: Tensor) -> Tensor:
        box_centers = centers + offsets[..., :2] * (self.center_unit * sizes)
        half_sizes = offsets[..., 2:].square() * sizes / 2
        return torch.cat([box_centers - half_sizes, box_centers + half_sizes], dim=-1)


class GridHead(nn.Module):
    """Two fully connected layers from the whole feature map to all boxes. The confidence is linear, as in the paper."""

    def __init__(
        self, channels: Sequence[int], box_counts: Sequence[int], grid_size: int, width: int, landmarks: bool = False
    ) -> None:
        super().__init__()
        self.box_count = grid_size**2 * box_counts[0]
        self.hidden = nn.Linear(channels[0] * grid_size**2, width)
        biases = {"confidence": [0.0], "boxes": [0, 0, INITIAL_SIZE_ROOT, INITIAL_SIZE_ROOT]}
        self.tasks = nn.ModuleDict()
        for name, bias in (biases | ({"landmarks": [0.0] * 10} if landmarks else {})).items():
            self.tasks[name] = layer = nn.Linear(width, self.box_count * len(bias))
            nn.init.normal_(layer.weight, std=0.001)
            layer.bias = nn.Parameter(torch.tensor(bias * self.box_count))

    def forward(self, levels: list[Tensor]) -> list[dict[str, Tensor]]:
        features = F.leaky_relu(self.hidden(levels[0].flatten(1)), 0.1)
        output = {
            name: layer(features).float().unflatten(1, (self.box_count, -1)) for name, layer in self.tasks.items()
        }
        return [output | {"logits": output["confidence"].clamp(1e-6, 1 - 1e-6).logit()}]


class GridDetector(DenseDetector):
    """Pads each image to a square, and resizes it to `grid_size` cells of the only level.

    Args:
        head: Also receives `grid_size`.
        coder: Called with `grid_size`.
        arguments: Those of `DenseDetector`. The priors only count the boxes of a cell; their sizes are unused.
    """

    def __init__(
        self, grid_size: int, head: Callable[..., nn.Module], coder: Callable[[int], BoxCoder], **arguments: Any
    ) -> None:
        super().__init__(head=partial(head, grid_size=grid_size), coder=coder(grid_size), **arguments)
        if len(self.channels) != 1:
            raise FacetrainError(f"a grid detector needs exactly one level, got strides {self.priors.strides}")
        self.input_size = grid_size * self.priors.strides[0]

    def predict_dense(self, images: Tensor) -> DenseOutput:
        height, width = images.shape[1:3]
        size: Any = torch.sym_max(height, width)
        square = F.pad(images.permute(0, 3, 1, 2).float(), (0, size - width, 0, size - height))
        resized = F.interpolate(square, (self.input_size, self.input_size), mode="bilinear")
        output = super().predict_dense(resized.permute(0, 2, 3, 1))
        sizes = torch.ones_like(output.priors.sizes) * size
        centers = output.priors.centers * (sizes / self.input_size)
        return replace(output, priors=replace(output.priors, centers=centers, sizes=sizes))
