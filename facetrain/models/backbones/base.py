"""The base class of the built-in backbones."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

PROBE_SIZE = 256


class SequentialBackbone(nn.Module):
    """A sequence of stages whose outputs are the levels. Their `channels` and `strides` are measured, not declared."""

    def __init__(self, stages: Sequence[nn.Module]) -> None:
        super().__init__()
        self.stages = nn.ModuleList(stages)
        self.channels, self.strides = measure_levels(self)

    def forward(self, x: Tensor) -> list[Tensor]:
        levels = []
        for stage in self.stages:
            x = stage(x)
            levels.append(x)
        return levels


def measure_levels(backbone: nn.Module) -> tuple[list[int], list[int]]:
    """Return the channels and the stride of each feature map of `backbone`."""
    with torch.no_grad():
        levels = backbone.eval()(torch.zeros(1, 3, PROBE_SIZE, PROBE_SIZE))
    backbone.train()
    return [level.shape[1] for level in levels], [PROBE_SIZE // level.shape[2] for level in levels]
