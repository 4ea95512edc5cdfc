"""YuNet's backbone (Wu et al., 2023)."""

from collections.abc import Sequence
from itertools import pairwise

from torch import nn

from facetrain.models.backbones.base import SequentialBackbone
from facetrain.models.layers import BatchNorm, YuNetUnit


class YuNetBackbone(SequentialBackbone):
    """A stride-2 stem, then pairs of units with a pooling before each stride.

    Args:
        stem: Width of the stem.
        fine: Output width of each pair at stride 4.
        levels: Output width of the pair that makes each level, from stride 8 on.
    """

    def __init__(self, stem: int, fine: Sequence[int], levels: Sequence[int]) -> None:
        widths = [stem, *fine, *levels]
        pairs = [nn.Sequential(YuNetUnit(i, i), YuNetUnit(i, o)) for i, o in pairwise(widths)]
        stem_layers = [nn.Conv2d(3, stem, 3, 2, 1), BatchNorm(stem), nn.ReLU(), YuNetUnit(stem, stem), nn.MaxPool2d(2)]
        stages = [nn.Sequential(nn.MaxPool2d(2), pair) for pair in pairs[len(fine) :]]
        stages[0] = nn.Sequential(*stem_layers, *pairs[: len(fine)], *stages[0])
        super().__init__(stages)
