"""BlazeFace's backbone (Bazarevsky et al., 2019), with the blocks that PaddleDetection's editions use."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from facetrain.models.backbones.base import SequentialBackbone
from facetrain.models.layers import build_depthwise_conv, conv_bn


class BlazeBlock(nn.Module):
    """A main path and a shortcut, which is pooled and projected if the shapes differ."""

    def __init__(
        self, main: Sequence[nn.Module], in_channels: int, out_channels: int, stride: int, project: bool
    ) -> None:
        super().__init__()
        self.main = nn.Sequential(*main)
        self.shortcut = nn.Sequential()
        if stride > 1:
            self.shortcut.append(nn.MaxPool2d(stride))
        if project or in_channels != out_channels:
            self.shortcut.append(conv_bn(in_channels, out_channels))

    def forward(self, x: Tensor) -> Tensor:
        return (self.main(x) + self.shortcut(x)).relu_()


class BlazeNet(SequentialBackbone):
    """A stride-2 stem and one list of blocks for each level.

    Args:
        stem: Width of the stem.
        stages: Each block has `out`, and optionally `stride`. With `mid`, its inner width, it is a double block.
        stem_kernel: Size of the stem's kernel.
        lite: Single blocks use one 3x3 kernel for the 5x5, and end in an activation.
        dense_middle: A double block's second 5x5 is dense, as in the first editions, and not depthwise.
        hard_swish: Use it for the ReLU in the middle of a double block.
        pairs: Each 5x5 becomes two depthwise 3x3, of which the second has the stride.
    """

    def __init__(
        self,
        stem: int,
        stages: Sequence[Sequence[Mapping[str, int]]],
        stem_kernel: int = 3,
        lite: bool = False,
        dense_middle: bool = True,
        hard_swish: bool = False,
        pairs: bool = False,
    ) -> None:
        def build_5x5_conv(width: int, stride: int = 1, groups: int = 1) -> nn.Sequential:
            if pairs:
                return nn.Sequential(build_depthwise_conv(width, 3), build_depthwise_conv(width, 3, stride))
            return conv_bn(width, width, 5, stride, groups=groups)

        def build_block(in_channels: int, out: int, stride: int = 1, mid: int | None = None) -> BlazeBlock:
            main = [
                build_depthwise_conv(in_channels, 3, stride)
                if lite
                else build_5x5_conv(in_channels, stride, groups=in_channels)
            ]
            if mid is None:
                main.append(conv_bn(in_channels, out, act=nn.ReLU if lite else None))
            else:
                main.append(conv_bn(in_channels, mid, act=nn.Hardswish if hard_swish else nn.ReLU))
                main += [build_5x5_conv(mid, groups=1 if dense_middle else mid), conv_bn(mid, out)]
            return BlazeBlock(main, in_channels, out, stride, project=stride > 1 and not lite)

        levels, width = [nn.Sequential() for _ in stages], stem
        levels[0].append(conv_bn(3, stem, stem_kernel, 2))
        for level, rows in zip(levels, stages, strict=True):
            for row in rows:
                level.append(build_block(width, **row))
                width = row["out"]
        super().__init__(levels)
