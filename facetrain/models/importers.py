"""Loads other projects' released weights.

Their inputs are BGR and their priors have another offset in the cell. Both differences are fused into the first and
last layers, so the result is an ordinary `DenseDetector`.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from facetrain.configuration.compose import compose_config, instantiate_config
from facetrain.core.errors import FacetrainError
from facetrain.inference.backends.third_party import YUNET_SPEC
from facetrain.models.detectors.dense import DenseDetector
from facetrain.storage.model_spec import ModelSpec

State = Mapping[str, Tensor]

FACEBOXES_SPEC = ModelSpec(128, threshold=0.5, iou=0.3, largest_face=640, origin={"model": "FaceBoxes, as released"})
FACEBOXES_MEAN = (123.0, 117.0, 104.0)
INCEPTION_LAYERS = ("1x1", "1x1_2", "3x3_reduce", "3x3", "3x3_reduce_2", "3x3_2", "3x3_3")
YUNET_TASKS = {"class_logits": "cls", "objectness": "obj", "boxes": "bbox", "landmarks": "kps"}


@torch.no_grad()
def import_released(state: State, source: object) -> tuple[DenseDetector, ModelSpec, str]:
    """Return the network, its spec and its `model=` name."""
    state = {key.removeprefix("module."): value for key, value in state.items()}
    if "bbox_head.multi_level_obj.0.conv1.weight" in state:
        model = "yunet" if "bbox_head.multi_level_share_convs.0.0.conv1.weight" in state else "yunet_s"
        return _import_yunet(state, model), YUNET_SPEC, model
    if "inception1.branch1x1.conv.weight" in state:
        return _import_faceboxes(state), FACEBOXES_SPEC, "faceboxes"
    raise FacetrainError(f"{source} is not a checkpoint of facetrain, YuNet or FaceBoxes; check the path")


def _import_yunet(state: State, model: str) -> DenseDetector:
    network = instantiate_config(compose_config([f"model={model}", "landmarks=true"])["model"])

    def list_layers(*names: str) -> list[str]:
        return [
            f"{name}.{layer}"
            for name in names
            for layer in ("conv1", "conv2", "bn")
            if f"{name}.{layer}.weight" in state
        ]

    pairs = list_layers("backbone.model0.conv2", *(f"backbone.model{i}.conv{j}" for i in range(1, 6) for j in (1, 2)))
    _load_layers(state, ["backbone.model0.conv1", "backbone.model0.bn1", *pairs], network.backbone)
    _load_layers(state, list_layers(*(f"neck.lateral_convs.{level}" for level in range(3))), network.neck)
    _load_layers(
        state, list_layers(*(f"bbox_head.multi_level_share_convs.{level}.0" for level in range(3))), network.head.trunks
    )
    for level, tasks in enumerate(network.head.levels):
        for task, source_task in YUNET_TASKS.items():
            _load_layers(state, list_layers(f"bbox_head.multi_level_{source_task}.{level}"), tasks[task])
        tasks["boxes"][1].bias[:2] -= 0.5  # their priors are at the cell's corner, ours at its center
        tasks["landmarks"][1].bias -= 0.5
    return _convert_to_rgb_input(network, mean=(0, 0, 0))


def _import_faceboxes(state: State) -> DenseDetector:
    network = instantiate_config(compose_config(["model=faceboxes"])["model"])
    inceptions = [f"inception{i}.branch{layer}" for i in (1, 2, 3) for layer in INCEPTION_LAYERS]
    blocks = ["conv1", "conv2", *inceptions, "conv3_1", "conv3_2", "conv4_1", "conv4_2"]
    _load_layers(state, [f"{block}.{layer}" for block in blocks for layer in ("conv", "bn")], network.backbone)
    _load_layers(state, [f"{task}.{level}" for level in range(3) for task in ("loc", "conf")], network.head)
    # Their denser anchors begin at the cell's corner, half a spacing before ours.
    cell, stride = network.priors.cells[0], network.priors.strides[0]
    for bias, (_, _, size) in zip(network.head.levels[0]["boxes"].bias.view(-1, 4), cell, strict=True):
        density = sum(anchor[2] == size for anchor in cell) ** 0.5
        bias[:2] -= stride / density / 2 / (network.coder.center_unit * size) if density > 1 else 0
    return _convert_to_rgb_input(network, FACEBOXES_MEAN)


def _load_layers(state: State, names: list[str], module: nn.Module) -> None:
    """Load the convolutions and batch norms of `module`, in order, from the layers `names` of `state`."""
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Conv2d | nn.BatchNorm2d)]
    for name, layer in zip(names, layers, strict=True):
        keys = layer.state_dict().keys() - {"num_batches_tracked", "eps"}
        layer.load_state_dict({key: state[f"{name}.{key}"] for key in keys})


def _convert_to_rgb_input(network: DenseDetector, mean: tuple[float, float, float]) -> DenseDetector:
    """Convert a network that was trained on BGR minus `mean` to RGB input.

    The first convolution pads with zeros, so `mean` cannot be fused into it, and is stored in the network's buffers.
    """
    first_conv = next(layer for layer in network.modules() if isinstance(layer, nn.Conv2d))
    first_conv.weight.copy_(first_conv.weight.flip(1))
    network.mean.copy_(torch.tensor(mean).view_as(network.mean))
    network.inverse_std.fill_(1)
    return network.eval()
