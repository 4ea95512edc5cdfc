"""YOLOv2's network (Redmon and Farhadi, 2017): Darknet, and a passthrough from the stride before the last."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from facetrain.core.errors import FacetrainError
from facetrain.models.layers import conv_bn

conv_bn_leaky = partial(conv_bn, act=partial(nn.LeakyReLU, 0.1))


class Darknet(nn.Module):
    """One level. Stages are separated by pooling, and alternate 3x3 layers with 1x1 layers of half the width.

    Args:
        widths: The channels of each stage.
        depths: The number of 3x3 layers in each stage.
        stem_stride: The stride of the first layer. Most of a narrow network's time is spent at full resolution.
        extra: The number of 3x3 layers before the passthrough is concatenated.
    """

    def __init__(self, widths: Sequence[int], depths: Sequence[int], stem_stride: int = 1, extra: int = 2) -> None:
        super().__init__()
        if len(widths) < 2:
            raise FacetrainError(f"model.backbone.widths needs at least two stages for the passthrough, got {widths}")
        stages: list[nn.Module] = []
        for in_channels, width, depth in zip([3, *widths[:-1]], widths, depths, strict=True):
            stage = (
                [nn.MaxPool2d(2), conv_bn_leaky(in_channels, width, 3)]
                if stages
                else [conv_bn_leaky(in_channels, width, 3, stem_stride)]
            )
            for _ in range(depth - 1):
                stage += [conv_bn_leaky(width, width // 2), conv_bn_leaky(width // 2, width, 3)]
            stages.append(nn.Sequential(*stage))
        last_width, passthrough_width = widths[-1], max(4, widths[-2] // 8)
        self.fine = nn.Sequential(*stages[:-1])
        self.coarse = nn.Sequential(stages[-1], *(conv_bn_leaky(last_width, last_width, 3) for _ in range(extra)))
        self.passthrough = nn.Sequential(conv_bn_leaky(widths[-2], passthrough_width), nn.PixelUnshuffle(2))
        self.join = conv_bn_leaky(last_width + 4 * passthrough_width, last_width, 3)
        self.channels, self.strides = [last_width], [stem_stride * 2 ** (len(widths) - 1)]

    def forward(self, x: Tensor) -> list[Tensor]:
        fine = self.fine(x)
        return [self.join(torch.cat([self.coarse(fine), self.passthrough(fine)], dim=1))]
