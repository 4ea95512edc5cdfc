"""Kestrel's backbone, designed for CPU latency.

Depthwise layers save arithmetic but not memory traffic, and most of a small network's traffic is at strides 2 and 4.
This one reaches stride 8 in two layers, and uses dense 3x3 convolutions, which gain the most from int8.
"""

from collections.abc import Sequence

from torch import Tensor, nn

from facetrain.models.backbones.base import SequentialBackbone
from facetrain.models.layers import PatchConv, conv_bn

PATCH_SIZE = 4


class Residual(nn.Module):
    """Two 3x3 convolutions around a shortcut."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.main = nn.Sequential(conv_bn(width, width, 3), conv_bn(width, width, 3, act=None))

    def forward(self, x: Tensor) -> Tensor:
        return self.main(x).add_(x).relu_()


class KestrelNet(SequentialBackbone):
    """A stem over 4x4 patches; then for each level a stride-2 convolution and residual blocks.

    Args:
        stem: Width of the stem.
        widths: The channels of each level, from stride 8. Multiples of 16 fill a processor's vectors.
        depths: The number of residual blocks in each level.
    """

    def __init__(self, stem: int, widths: Sequence[int], depths: Sequence[int]) -> None:
        stages = [
            nn.Sequential(conv_bn(in_channels, width, 3, 2), *(Residual(width) for _ in range(depth)))
            for in_channels, width, depth in zip([stem, *widths[:-1]], widths, depths, strict=True)
        ]
        stages[0].insert(0, nn.Sequential(PatchConv(3, stem, PATCH_SIZE), nn.ReLU(inplace=True)))
        super().__init__(stages)

    @property
    def unpadded_stem(self) -> nn.Module:
        """The layer that reads the pixels."""
        return self.get_submodule("stages.0.0.0")
