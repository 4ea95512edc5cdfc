"""Feature pyramid networks: a top-down pathway adds each coarser level to the next finer one."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from facetrain.core.errors import FacetrainError
from facetrain.models.layers import YuNetUnit, conv_bn

leaky_relu = partial(nn.LeakyReLU, 0.1)


def upsample(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2.0)


def _merge_top_down(levels: list[Tensor], projections: nn.ModuleList, units: nn.ModuleList) -> list[Tensor]:
    outputs: list[Tensor] = []
    for level, project, unit in reversed(list(zip(levels, projections, units, strict=True))):
        outputs.insert(0, unit(project(level) + upsample(outputs[0]) if outputs else project(level)))
    return outputs


class TinyFPN(nn.Module):
    """YuNet's neck: add the level above, then one unit. A level is projected only if it is not `width` wide."""

    def __init__(self, channels: Sequence[int], width: int) -> None:
        super().__init__()
        self.project = nn.ModuleList(nn.Identity() if c == width else conv_bn(c, width) for c in channels)
        self.units = nn.ModuleList(YuNetUnit(width, width) for _ in channels)
        self.channels = [width] * len(channels)

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        return _merge_top_down(levels, self.project, self.units)


class PlainFPN(nn.Module):
    """Project each level to `width`, add the level above, and apply a 3x3 convolution.

    Only the first `levels` are returned. The coarser ones only add context, and have no 3x3 convolution.
    """

    def __init__(self, channels: Sequence[int], width: int, levels: int | None = None) -> None:
        super().__init__()
        self.channels = [width] * len(channels[:levels])
        self.project = nn.ModuleList(nn.Identity() if c == width else conv_bn(c, width, act=None) for c in channels)
        self.units = nn.ModuleList(
            conv_bn(width, width, 3) if i < len(self.channels) else nn.Identity() for i in range(len(channels))
        )

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        return _merge_top_down(levels, self.project, self.units)[: len(self.channels)]


class SSH(nn.Module):
    """Context from three depths of 3x3 convolutions (Najibi et al., 2017), chained as in BlazeFace-FPN-SSH."""

    def __init__(self, width: int) -> None:
        super().__init__()
        half, quarter = width // 2, width // 4
        self.near = conv_bn(width, half, 3, act=None)
        self.middle = nn.Sequential(conv_bn(half, quarter, 3, act=leaky_relu), conv_bn(quarter, quarter, 3, act=None))
        self.far = nn.Sequential(conv_bn(quarter, quarter, 3, act=leaky_relu), conv_bn(quarter, quarter, 3, act=None))

    def forward(self, x: Tensor) -> Tensor:
        near = self.near(x)
        middle = self.middle(near)
        return torch.cat([near, middle, self.far(middle)], dim=1).relu_()


class FPNSSH(nn.Module):
    """A feature pyramid with an SSH module on each level."""

    def __init__(self, channels: Sequence[int], width: int) -> None:
        super().__init__()
        if width % 4:
            raise FacetrainError(f"model.neck.width must be a multiple of 4 for the SSH neck, got {width}")
        self.project = nn.ModuleList(conv_bn(c, width, act=leaky_relu) for c in channels)
        self.smooth = nn.ModuleList(conv_bn(width, width, 3, act=leaky_relu) for _ in channels[1:])
        self.context = nn.ModuleList(SSH(width) for _ in channels)
        self.channels = [width] * len(channels)

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        levels = [project(level) for project, level in zip(self.project, levels, strict=True)]
        for i in reversed(range(len(self.smooth))):
            levels[i] = self.smooth[i](levels[i] + upsample(levels[i + 1]))
        return [context(level) for context, level in zip(self.context, levels, strict=True)]
