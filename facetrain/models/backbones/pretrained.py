"""Image classifiers from torchvision and timm as backbones."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from facetrain.core.errors import FacetrainError, get_first_line
from facetrain.models.backbones.base import PROBE_SIZE, SequentialBackbone, measure_levels
from facetrain.models.layers import build_downsampler, store_eps

CLASSIFIER_PARTS = {"avgpool", "fc", "classifier", "head", "heads", "aux1", "aux2", "AuxLogits"}
RANDOM_WEIGHTS_EPS = 3e-2  # see `BatchNorm`; above its value, as the gain compounds over a classifier's many layers


class LibraryBackbone(nn.Module):
    """The feature maps of a classifier at `strides`. Downsamplers add the strides beyond its last.

    Pretrained weights need the library's `eps` in batch normalization; random weights get `RANDOM_WEIGHTS_EPS`.
    """

    def __init__(self, body: nn.Module, name: str, strides: Sequence[int], pretrained: bool, extra_width: int) -> None:
        super().__init__()
        for module in body.modules():
            if isinstance(module, nn.BatchNorm2d):
                store_eps(module)
                module.eps = module.eps if pretrained else RANDOM_WEIGHTS_EPS
            elif isinstance(module, nn.Conv2d) and module.groups > 1 and not pretrained:
                nn.init.kaiming_normal_(module.weight)  # torchvision's gives outputs a variance below that `eps`
        self.body, self.extra = body, nn.ModuleList()
        channels, available_strides = measure_levels(body)
        while available_strides[-1] < max(strides):
            self.extra.append(build_downsampler(channels[-1], extra_width))
            channels, available_strides = [*channels, extra_width], [*available_strides, 2 * available_strides[-1]]
        if not set(strides) <= set(available_strides):
            raise FacetrainError(
                f"{name} has maps at strides {available_strides}, not at all of {list(strides)}; choose another"
            )
        self.level_indices = [
            max(i for i, stride in enumerate(available_strides) if stride == requested) for requested in strides
        ]
        self.channels, self.strides = [channels[i] for i in self.level_indices], list(strides)

    def forward(self, x: Tensor) -> list[Tensor]:
        levels = list(self.body(x))
        for layer in self.extra:
            levels.append(layer(levels[-1]))
        return [levels[i] for i in self.level_indices]


class TorchvisionBackbone(LibraryBackbone):
    """Any convolutional classifier of `torchvision.models`, by name."""

    def __init__(self, name: str, strides: Sequence[int], *, pretrained: bool = False, extra_width: int = 128) -> None:
        from torchvision import models

        if name not in models.list_models(models):  # its detectors would download a backbone of their own
            raise FacetrainError(f"torchvision has no classifier {name!r}; torchvision.models.list_models() names them")
        try:
            classifier = models.get_model(name, weights="DEFAULT" if pretrained else None).eval()
            stages = _group_stages(classifier, max(strides))
        except (ValueError, RuntimeError, TypeError, OSError) as error:
            raise FacetrainError(f"torchvision's {name!r} cannot be a backbone: {get_first_line(error)}") from error
        super().__init__(SequentialBackbone(stages), name, strides, pretrained, extra_width)


class TimmBackbone(LibraryBackbone):
    """Any model of timm that has `features_only` and takes images of any size, by name."""

    def __init__(self, name: str, strides: Sequence[int], *, pretrained: bool = False, extra_width: int = 128) -> None:
        try:
            import timm
        except ImportError as error:
            raise FacetrainError('timm is not installed; in a clone, run: pip install ".[timm]"') from error
        if not timm.is_model(name):  # which also keeps a checkpoint from naming a URL
            raise FacetrainError(f"timm has no model {name!r}; timm.list_models() gives the names")
        try:
            full_model: Any = timm.create_model(name, features_only=True)
            indices = [i for i, stride in enumerate(full_model.feature_info.reduction()) if stride <= max(strides)]
            body = timm.create_model(name, pretrained=pretrained, features_only=True, out_indices=indices)
            super().__init__(body, name, strides, pretrained, extra_width)
        except (AssertionError, RuntimeError, OSError) as error:
            raise FacetrainError(f"timm's {name!r} cannot be a backbone: {get_first_line(error)}") from error


def _iterate_layers(module: nn.Module) -> Iterator[nn.Module]:
    for _, child in takewhile(lambda entry: entry[0] not in CLASSIFIER_PARTS, module.named_children()):
        yield from _iterate_layers(child) if type(child) is nn.Sequential else [child]


def _group_stages(classifier: nn.Module, max_stride: int) -> list[nn.Sequential]:
    """Return a classifier's layers in declaration order, grouped by the stride of their output."""
    stages: dict[int, nn.Sequential] = {}
    x = torch.zeros(1, 3, PROBE_SIZE, PROBE_SIZE)
    for layer in _iterate_layers(classifier):
        with torch.no_grad():
            x = layer(x)
        if x.ndim != 4 or x.shape[2] != x.shape[3] or PROBE_SIZE % x.shape[2]:
            raise ValueError("its maps are not a whole fraction of the image; choose a padded convolutional network")
        if (stride := PROBE_SIZE // x.shape[2]) > max_stride:
            break
        stages.setdefault(stride, nn.Sequential()).append(layer)
    return list(stages.values())
