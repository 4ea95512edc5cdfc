"""FaceBoxes' backbone (Zhang et al., 2017): a rapidly downsampling stem, inception blocks and extra levels."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from facetrain.core.errors import FacetrainError
from facetrain.models.backbones.base import SequentialBackbone
from facetrain.models.layers import build_downsampler, conv_bn

INCEPTION_WIDTH = 128
LEVEL_WIDTH = 256


class CReLU(nn.Module):
    """Doubles the channels: ReLU of [z, -z]. With `rectify_first`, PaddleDetection's [y, -y] of y = ReLU(z)."""

    def __init__(self, conv: nn.Module, rectify_first: bool) -> None:
        super().__init__()
        self.conv, self.rectify_first = conv, rectify_first

    def forward(self, x: Tensor) -> Tensor:
        z = self.conv(x)
        if self.rectify_first:
            z = z.relu()
        doubled = torch.cat([z, -z], dim=1)
        return doubled if self.rectify_first else doubled.relu_()


class Inception(nn.Module):
    """Four branches, each with a different receptive field."""

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        width, reduced_width = INCEPTION_WIDTH // 4, 24
        self.branches = nn.ModuleList(
            [
                conv_bn(in_channels, width),
                nn.Sequential(nn.AvgPool2d(3, 1, 1), conv_bn(in_channels, width)),
                nn.Sequential(conv_bn(in_channels, reduced_width), conv_bn(reduced_width, width, 3)),
                nn.Sequential(
                    conv_bn(in_channels, reduced_width), conv_bn(reduced_width, width, 3), conv_bn(width, width, 3)
                ),
            ]
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self.branches], dim=1)


class FaceBoxesNet(SequentialBackbone):
    """A stem from a table, the inceptions, and a downsampler for each further level.

    Args:
        stem: Rows of `layer` (conv, crelu, crelu_paddle, max_pool or avg_pool), `kernel`, `stride` and `out`.
        levels: The number of levels; each after the first has twice the stride.
        inceptions: The number of inception blocks in the first level.
    """

    def __init__(self, stem: Sequence[Mapping[str, Any]], levels: int = 3, inceptions: int = 3) -> None:
        first_stage, width = nn.Sequential(), 3
        for row in stem:
            layer, width = _build_stem_layer(width, **row)
            first_stage.append(layer)
        for _ in range(inceptions):
            first_stage.append(Inception(width))
            width = INCEPTION_WIDTH
        widths = [width] + [LEVEL_WIDTH] * (levels - 1)
        super().__init__([first_stage, *(build_downsampler(in_channels, LEVEL_WIDTH) for in_channels in widths[:-1])])


def _build_stem_layer(
    in_channels: int, layer: str, kernel: int, stride: int = 1, out: int = 0
) -> tuple[nn.Module, int]:
    """Return the layer of one row of `stem`, and its output channels."""
    match layer:
        case "conv":
            return conv_bn(in_channels, out, kernel, stride), out
        case "crelu" | "crelu_paddle":
            return CReLU(conv_bn(in_channels, out, kernel, stride, act=None), layer == "crelu_paddle"), 2 * out
        case "max_pool":
            return nn.MaxPool2d(kernel, stride, kernel // 2), in_channels
        case "avg_pool":
            return nn.AvgPool2d(kernel, stride, kernel // 2), in_channels
    raise FacetrainError(
        f"a FaceBoxes stem has no layer {layer!r}; use conv, crelu, crelu_paddle, max_pool or avg_pool"
    )
