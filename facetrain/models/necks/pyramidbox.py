"""PyramidBox's neck (Tang et al., 2018), as in its authors' release."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from facetrain.models.layers import build_conv, conv_bn


class ContextModule(nn.Module):
    """A residual bottleneck, then branches of one, two and three 3x3 convolutions; `2 * width` channels out."""

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        expanded_width, half = 4 * width, width // 2
        self.bottleneck = nn.Sequential(
            conv_bn(in_channels, width), conv_bn(width, width, 3), conv_bn(width, expanded_width, act=None)
        )
        self.shortcut = conv_bn(in_channels, expanded_width, act=None)
        self.near = build_conv(expanded_width, width)
        self.shared = nn.Sequential(build_conv(expanded_width, half), nn.ReLU())
        self.middle = build_conv(half, half)
        self.far = nn.Sequential(build_conv(half, half), nn.ReLU(), build_conv(half, half))

    def forward(self, x: Tensor) -> Tensor:
        x = (self.bottleneck(x) + self.shortcut(x)).relu_()
        shared = self.shared(x)
        return torch.cat([self.near(x), self.middle(shared), self.far(shared)], dim=1).relu_()


class L2Norm(nn.Module):
    """L2 normalization over the channels, with a learned scale for each channel."""

    def __init__(self, channels: int, length: float) -> None:
        super().__init__()
        self.length = nn.Parameter(torch.full((channels,), float(length)))

    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=1, eps=1e-6) * self.length[:, None, None].to(x.dtype)


class PyramidBoxNeck(nn.Module):
    """A low-level FPN, which starts in the middle of the backbone and multiplies, then a context module per level.

    Args:
        channels: The channels of the backbone's levels.
        width: The width of the context modules.
        lengths: The initial L2 norm of each fine level. The FPN updates these levels only.
    """

    def __init__(self, channels: Sequence[int], width: int, lengths: Sequence[float] = (10, 8, 5)) -> None:
        super().__init__()
        fine = range(min(len(lengths), len(channels) - 1))
        self.above = nn.ModuleList(nn.Sequential(build_conv(channels[i + 1], channels[i], 1), nn.ReLU()) for i in fine)
        self.beside = nn.ModuleList(nn.Sequential(build_conv(channels[i], channels[i], 1), nn.ReLU()) for i in fine)
        self.context = nn.ModuleList(
            nn.Sequential(ContextModule(c, width), L2Norm(2 * width, lengths[i]) if i in fine else nn.Identity())
            for i, c in enumerate(channels)
        )
        self.channels = [2 * width] * len(channels)

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        levels = list(levels)
        for i in reversed(range(len(self.above))):
            above = F.interpolate(self.above[i](levels[i + 1]), scale_factor=2.0, mode="bilinear")
            levels[i] = above * self.beside[i](levels[i])
        return [context(level) for context, level in zip(self.context, levels, strict=True)]
