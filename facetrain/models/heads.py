"""Dense heads map each level to a dict of tensors `[N, priors, values]`, ordered by row, column and anchor.

Every head returns `logits` (one value: the log-odds of a face), `boxes` (four) and optionally `landmarks` (ten).
Other entries become `DenseOutput.extras`. The landmark parameters have "landmarks" in their names, so that weights
with and without them can initialize each other.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from facetrain.core.errors import FacetrainError
from facetrain.models.layers import YuNetUnit, build_conv

MAX_LOGIT = 30.0  # a probability of 0 or 1 in float32, and far from overflow
PRIOR_LOGIT = -math.log(99)  # an initial score of 1%, so that the negatives do not dominate the first steps


def flatten_predictions(x: Tensor, value_count: int) -> Tensor:
    """Reshape `[N, anchors * value_count, H, W]` to float32 `[N, H * W * anchors, value_count]`."""
    return x.permute(0, 2, 3, 1).reshape(x.shape[0], -1, value_count).float()


def build_predictor(in_channels: int, anchor_count: int, bias: Sequence[float], kernel_size: int = 3) -> nn.Conv2d:
    """Return a convolution whose initial output is close to `bias` for every anchor."""
    conv = build_conv(in_channels, anchor_count * len(bias), kernel_size)
    nn.init.normal_(conv.weight, std=0.01)
    conv.bias = nn.Parameter(torch.tensor(list(bias) * anchor_count, dtype=torch.float32))
    return conv


def get_initial_biases(landmarks: bool, log_scale: float = 0.0) -> dict[str, list[float]]:
    biases = {"logits": [PRIOR_LOGIT], "boxes": [0.0, 0.0, log_scale, log_scale]}
    return biases | ({"landmarks": [0.0] * 10} if landmarks else {})


class SSDHead(nn.Module):
    """One 3x3 convolution for each task on each level.

    A softmax over background and face equals the sigmoid of their difference, which is the returned logit.

    Args:
        channels: The channels of each level.
        anchor_counts: The priors per cell of each level.
        landmarks: Also predict five landmarks.
        max_in_out: PyramidBox's rule. The first level takes the maximum of three background scores, as most false
            positives are small; the others take the maximum of three face scores.
        head_anchors: Also predict the head around each face, for training only.
    """

    def __init__(
        self,
        channels: Sequence[int],
        anchor_counts: Sequence[int],
        landmarks: bool = False,
        max_in_out: bool = False,
        head_anchors: bool = False,
    ) -> None:
        super().__init__()
        score_counts = [(1, 1) if not max_in_out else (3, 1) if i == 0 else (1, 3) for i in range(len(channels))]
        self.levels: Any = nn.ModuleList()  # a ModuleDict for each level
        for width, count, (background_count, face_count) in zip(channels, anchor_counts, score_counts, strict=True):
            tasks = nn.ModuleDict()
            tasks["boxes"] = build_predictor(width, count, [0] * 4)
            tasks["logits"] = build_predictor(width, count, [0] * background_count + [PRIOR_LOGIT] * face_count)
            if landmarks:
                tasks["landmarks"] = build_predictor(width, count, [0] * 10)
                tasks["landmarks"].register_parameter("bias", None)
            if head_anchors:
                tasks["head_boxes"] = build_predictor(width, count, [0] * 4)
                tasks["head_logits"] = build_predictor(width, count, [0, PRIOR_LOGIT])
            self.levels.append(tasks)
        self.anchor_counts, self.background_counts = list(anchor_counts), [count for count, _ in score_counts]

    def forward(self, levels: list[Tensor]) -> list[dict[str, Tensor]]:
        outputs = []
        for x, tasks, anchor_count, background_count in zip(
            levels, self.levels, self.anchor_counts, self.background_counts, strict=True
        ):
            output = {
                name: flatten_predictions(conv(x), conv.out_channels // anchor_count) for name, conv in tasks.items()
            }
            output["logits"] = _compute_log_odds(output["logits"], background_count)
            if "head_logits" in output:
                output["head_logits"] = _compute_log_odds(output["head_logits"], 1)
            outputs.append(output)
        return outputs


def _compute_log_odds(scores: Tensor, background_count: int) -> Tensor:
    """Return the maximum face score minus the maximum of the first `background_count` scores."""
    if scores.shape[2] == 2:
        return scores[..., 1:] - scores[..., :1]
    return scores[..., background_count:].amax(2, keepdim=True) - scores[..., :background_count].amax(2, keepdim=True)


class PointHead(nn.Module):
    """One 1x1 convolution for each task on each level. The size offsets start at `initial_log_scale`."""

    def __init__(
        self,
        channels: Sequence[int],
        anchor_counts: Sequence[int],
        landmarks: bool = False,
        initial_log_scale: float = 0.7,
    ) -> None:
        super().__init__()
        biases = get_initial_biases(landmarks, initial_log_scale)
        self.levels: Any = nn.ModuleList(  # a ModuleDict for each level
            nn.ModuleDict({name: build_predictor(width, count, bias, kernel_size=1) for name, bias in biases.items()})
            for width, count in zip(channels, anchor_counts, strict=True)
        )
        self.value_counts = {name: len(bias) for name, bias in biases.items()}

    def forward(self, levels: list[Tensor]) -> list[dict[str, Tensor]]:
        return [
            {name: flatten_predictions(conv(x), self.value_counts[name]) for name, conv in tasks.items()}
            for x, tasks in zip(levels, self.levels, strict=True)
        ]


class RetinaHead(nn.Module):
    """One tower of `depth` 3x3 convolutions for the score and one for regression, shared by all levels."""

    def __init__(
        self, channels: Sequence[int], anchor_counts: Sequence[int], landmarks: bool = False, depth: int = 4
    ) -> None:
        super().__init__()
        if len(set(channels)) > 1 or len(set(anchor_counts)) > 1:
            raise FacetrainError("a shared head needs the same width and number of anchors on every level; add a neck")
        width, biases = channels[0], get_initial_biases(landmarks)
        self.towers = nn.ModuleList(
            nn.Sequential(*(layer for _ in range(depth) for layer in (build_conv(width, width), nn.ReLU())))
            for _ in range(2)
        )
        self.tasks = nn.ModuleDict(
            {name: build_predictor(width, anchor_counts[0], bias) for name, bias in biases.items()}
        )
        self.value_counts = {name: len(bias) for name, bias in biases.items()}

    def forward(self, levels: list[Tensor]) -> list[dict[str, Tensor]]:
        return [
            {
                name: flatten_predictions(conv(tower_outputs[int(name != "logits")]), self.value_counts[name])
                for name, conv in self.tasks.items()
            }
            for tower_outputs in [[tower(x) for tower in self.towers] for x in levels]
        ]


class YuNetHead(nn.Module):
    """`depth` units and then a linear unit for each task, on each level. The score is class times objectness."""

    def __init__(
        self, channels: Sequence[int], anchor_counts: Sequence[int], landmarks: bool = False, depth: int = 1
    ) -> None:
        super().__init__()
        self.value_counts = {"class_logits": 1, "objectness": 1, "boxes": 4} | ({"landmarks": 10} if landmarks else {})
        self.trunks = nn.ModuleList(nn.Sequential(*(YuNetUnit(c, c) for _ in range(depth))) for c in channels)
        self.levels: Any = nn.ModuleList()  # a ModuleDict for each level
        for width, anchor_count in zip(channels, anchor_counts, strict=True):
            tasks = {
                name: YuNetUnit(width, anchor_count * value_count, linear=True)
                for name, value_count in self.value_counts.items()
            }
            nn.init.constant_(tasks["objectness"].get_parameter("1.bias"), PRIOR_LOGIT)
            self.levels.append(nn.ModuleDict(tasks))

    def forward(self, levels: list[Tensor]) -> list[dict[str, Tensor]]:
        outputs = []
        for level, trunk, tasks in zip(levels, self.trunks, self.levels, strict=True):
            x = trunk(level)
            output = {name: flatten_predictions(unit(x), self.value_counts[name]) for name, unit in tasks.items()}
            # If two probabilities have inverse odds a and b, their product has inverse odds a + b + a * b.
            a, b = ((-output[name].clamp(-MAX_LOGIT, MAX_LOGIT)).exp() for name in ("class_logits", "objectness"))
            output["logits"] = -(a + b + a * b).log()
            outputs.append(output)
        return outputs


class ClassHead(nn.ModuleList):
    """One 3x3 convolution on each level, beside any dense head. Returns logits `[N, K, class_count]`."""

    def __init__(self, channels: Sequence[int], anchor_counts: Sequence[int], class_count: int) -> None:
        super().__init__(
            build_predictor(width, count, [0] * class_count)
            for width, count in zip(channels, anchor_counts, strict=True)
        )
        self.class_count = class_count

    def forward(self, levels: list[Tensor]) -> Tensor:
        logits = [flatten_predictions(conv(x), self.class_count) for conv, x in zip(self, levels, strict=True)]
        return torch.cat(logits, dim=1)
