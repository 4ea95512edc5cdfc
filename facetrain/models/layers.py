"""Layers that the networks share."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from facetrain.models.cpu_layers import Conv, VectorizedBatchNorm

Activation = Callable[[], nn.Module] | None

BATCH_NORM_EPS = 1e-2


class BatchNorm(VectorizedBatchNorm):
    """Batch normalization whose `eps` is large, and is stored with the weights.

    A depthwise convolution of a dead ReLU channel has a running variance of 0, so at inference any activation that
    does reach it is amplified by `eps ** -0.5`: 316 with torch's default, and 10 with `BATCH_NORM_EPS`.
    """

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        store_eps(self)
        self.eps = BATCH_NORM_EPS


def store_eps(batch_norm: nn.BatchNorm2d) -> None:
    """Add `eps` to the state dict of `batch_norm`. Loading a state dict without it restores the current value."""
    batch_norm.register_state_dict_post_hook(_save_eps)
    batch_norm.register_load_state_dict_pre_hook(partial(_load_eps, default=batch_norm.eps))


def _save_eps(batch_norm: nn.BatchNorm2d, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    state_dict[f"{prefix}eps"] = torch.tensor(batch_norm.eps, dtype=torch.float64)


def _load_eps(batch_norm: nn.BatchNorm2d, state_dict: dict[str, Any], prefix: str, *_: Any, default: float) -> None:
    if f"{prefix}running_var" in state_dict:  # a non-strict load may omit this layer
        batch_norm.eps = float(state_dict.pop(f"{prefix}eps", default))


def conv_bn(
    in_channels: int,
    out_channels: int,
    kernel_size: int = 1,
    stride: int = 1,
    *,
    groups: int = 1,
    act: Activation = nn.ReLU,
) -> nn.Sequential:
    """A padded convolution with He initialization, batch normalization and, unless `act` is None, an activation."""
    conv = Conv(in_channels, out_channels, kernel_size, stride, kernel_size // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(conv.weight)
    return nn.Sequential(conv, BatchNorm(out_channels), *([act()] if act else []))


def build_depthwise_conv(channels: int, kernel_size: int, stride: int = 1) -> nn.Sequential:
    return conv_bn(channels, channels, kernel_size, stride, groups=channels)


def build_conv(in_channels: int, out_channels: int, kernel_size: int = 3) -> nn.Conv2d:
    """A padded convolution with a bias."""
    return nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2)


def convolve_patches(images: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Convolve `images [N, H, W, C]` with `weight [O, C, h, w]` at stride (h, w), to `[N, O, H / h, W / w]`.

    The w pixels of a patch's row are viewed as one pixel of w * C channels, which copies nothing. ONNX Runtime's
    fast int8 kernel needs a multiple of four channels.
    """
    _, channels, patch_height, patch_width = weight.shape
    batch_size, height, width, _ = images.shape
    rows = images.reshape(batch_size, height, width // patch_width, patch_width * channels).permute(0, 3, 1, 2)
    kernel = weight.permute(0, 3, 1, 2).flatten(1, 2)[..., None].contiguous()  # torch's fallback backward needs it
    return F.conv2d(rows, kernel, bias, (patch_height, 1))


class PatchConv(nn.Conv2d):
    """An unpadded convolution whose stride is its kernel size."""

    def __init__(self, in_channels: int, out_channels: int, patch_size: int) -> None:
        super().__init__(in_channels, out_channels, patch_size, patch_size)

    def forward(self, input: Tensor) -> Tensor:
        return convolve_patches(input.permute(0, 2, 3, 1), self.weight, self.bias)


class YuNetUnit(nn.Sequential):
    """A pointwise convolution followed directly by a 3x3 depthwise convolution."""

    def __init__(self, in_channels: int, out_channels: int, linear: bool = False) -> None:
        convs = [
            nn.Conv2d(in_channels, out_channels, 1),
            nn.Conv2d(out_channels, out_channels, 3, padding=1, groups=out_channels),
        ]
        for conv in convs:
            nn.init.xavier_normal_(conv.weight)
        super().__init__(*convs, *([] if linear else [BatchNorm(out_channels), nn.ReLU()]))


def build_downsampler(in_channels: int, out_channels: int) -> nn.Sequential:
    """SSD's extra layers, which add a level at twice the stride."""
    return nn.Sequential(conv_bn(in_channels, out_channels // 2), conv_bn(out_channels // 2, out_channels, 3, 2))
