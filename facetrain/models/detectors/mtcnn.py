"""MTCNN's three networks, and its released weights as facenet-pytorch distributes them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from facetrain.core.errors import FacetrainError
from facetrain.inference.cascades.base import PyramidScales
from facetrain.inference.cascades.mtcnn import STAGE_NAMES, Mtcnn
from facetrain.models.backend import select_torch_device
from facetrain.models.checkpoints import read_checkpoint
from facetrain.storage.model_spec import ModelSpec

# Channels, kernel size, and the size of the pooling that follows. A dense layer is a convolution over the whole map.
LAYERS = (
    ((10, 3, 2), (16, 3, 0), (32, 3, 0)),
    ((28, 3, 3), (48, 3, 3), (64, 2, 0), (128, 3, 0)),
    ((32, 3, 3), (64, 3, 3), (64, 3, 2), (128, 2, 0), (256, 3, 0)),
)
RELEASED_SETTINGS = Mtcnn(
    [],
    PyramidScales(min_face_size=20, factor=0.709),
    (0.6, 0.7),
    ModelSpec(
        1, threshold=0.7, suppression="nested", iou=0.7, largest_face=512, origin={"model": "MTCNN, as released"}
    ),
    "torch",
    1,
)


class StageNet(nn.Module):
    """Maps uint8 RGB `[N, H, W, 3]` to the logit, box offsets and optional landmarks of each window.

    Args:
        stage: 0, 1 or 2, for the P, R or O net.
    """

    def __init__(self, stage: int, landmarks: bool) -> None:
        super().__init__()
        self.body, in_channels = nn.Sequential(), 3
        for width, kernel, pool in LAYERS[stage]:
            self.body.extend([nn.Conv2d(in_channels, width, kernel), nn.PReLU(width)])
            if pool:  # the P net's input has even dimensions, which need no rounding
                self.body.append(nn.MaxPool2d(pool, 2, ceil_mode=stage > 0))
            in_channels = width
        self.head = nn.ModuleList(nn.Conv2d(in_channels, values, 1) for values in (2, 4, 10)[: 2 + landmarks])

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        features = self.body(((images.float() - 127.5) / 128).permute(0, 3, 1, 2))
        classes, *rest = (task(features) for task in self.head)
        return classes[:, 1] - classes[:, 0], *(values.permute(0, 2, 3, 1) for values in rest)


class ScoringNet(nn.Module):
    """Wraps a trained `StageNet` to return scores in selected_device of logits."""

    def __init__(self, net: StageNet) -> None:
        super().__init__()
        self.net = net

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        logits, *rest = self.net(images)
        return logits.sigmoid(), *rest

    def predict_arrays(self, images: np.ndarray) -> list[np.ndarray]:
        with torch.inference_mode():
            return [
                output.cpu().numpy() for output in self(torch.tensor(images, device=next(self.parameters()).device))
            ]


def load_released_networks(directory: Path) -> list[StageNet]:
    """From `pnet.pt`, `rnet.pt` and `onet.pt`, whose tensors are in the order of the layers."""
    nets = [StageNet(stage, landmarks=stage == 2) for stage in range(len(STAGE_NAMES))]
    for name, net in zip(STAGE_NAMES, nets, strict=True):
        if not (path := directory / f"{name}.pt").is_file():
            raise FacetrainError(f"{path} is missing; MTCNN needs pnet.pt, rnet.pt and onet.pt in one directory")
        try:
            pairs = zip(net.state_dict().items(), read_checkpoint(path).values(), strict=True)
            net.load_state_dict({key: _reshape_to_kernel(source, target) for (key, target), source in pairs})
        except (ValueError, RuntimeError, AttributeError) as error:
            raise FacetrainError(f"{path} is not MTCNN's {name} as facenet-pytorch has it; check the path") from error
    return [net.eval() for net in nets]


def _reshape_to_kernel(source: Tensor, target: Tensor) -> Tensor:
    """Reshape a dense layer's weight, whose in_channels are ordered by column, row and channel."""
    return source.reshape(len(target), *target.shape[:0:-1]).permute(0, 3, 2, 1) if source.ndim == 2 else source


def build_torch_cascade(nets: Sequence[StageNet], like: Mtcnn, device: str, threads: int | None = None) -> Mtcnn:
    """A cascade of these nets, with the settings of `like`."""
    selected_device, thread_count = select_torch_device(device, threads)
    calls = [ScoringNet(net).to(selected_device, memory_format=torch.channels_last).predict_arrays for net in nets]  # type: ignore[call-overload]
    return Mtcnn(calls, like.scales, like.stage_thresholds, like.spec, "torch", thread_count)
