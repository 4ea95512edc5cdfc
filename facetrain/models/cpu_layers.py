"""Standard layers that avoid torch's slow kernels when training on a CPU. Otherwise they equal torch's."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

VECTOR_LANES = 32  # bfloat16 values in an AVX-512 register
WEIGHT_ONLY = (False, True, False)  # of the gradients for input, weight and bias
MIN_PIXELS = 4096  # statistics from this many values are within 2% of the whole batch's


class Conv(nn.Conv2d):
    """A convolution whose 5x5 and strided 3x3 depthwise forms have fast gradients."""

    def forward(self, input: Tensor) -> Tensor:
        size = self.kernel_size[0]
        is_slow = self.weight.shape == (self.groups, 1, size, size) and (
            size == 5 or (size == 3 and self.stride != (1, 1))
        )
        is_plain = self.padding == (size // 2, size // 2) and self.dilation == (1, 1) and self.bias is None
        if not (self.training and input.is_cpu and is_slow and is_plain):
            return super().forward(input)
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else input.dtype
        return _Depthwise.apply(input.to(dtype), self.weight.to(dtype), self.stride)


class _Depthwise(torch.autograd.Function):
    """The same gradients as torch's, from oneDNN's fast kernels.

    Its fast weight gradient supports at most three columns, so five are computed as two overlapping sets of three.
    Its strided input gradient is slow too, so that is computed as a forward pass over the zero-dilated gradient.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: tuple[int, int]) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride = stride
        return F.conv2d(x, weight, None, stride, weight.shape[2] // 2, 1, x.shape[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        channels, margin = x.shape[1], weight.shape[2] // 2
        weight_columns = weight[..., :3].contiguous(memory_format=torch.channels_last)

        def compute_three_column_gradient(x: Tensor, padding: tuple[int, int]) -> Tensor:
            return torch.ops.aten.convolution_backward(
                grad, x, weight_columns, None, ctx.stride, padding, (1, 1), False, (0, 0), channels, WEIGHT_ONLY
            )[1]

        if margin == 1:
            grad_weight = compute_three_column_gradient(x, (1, 1))
        else:
            left, right = (compute_three_column_gradient(F.pad(x, shift), (2, 0)) for shift in ((2, 0), (0, 2)))
            grad_weight = torch.cat([left, right[..., 1:]], dim=3)
        dilated_grad = grad
        if ctx.stride != (1, 1):
            dilated_grad = torch.zeros_like(x)
            dilated_grad[:, :, :: ctx.stride[0], :: ctx.stride[1]] = grad
        return F.conv2d(dilated_grad, weight.flip(2, 3), None, 1, margin, 1, channels), grad_weight, None


class VectorizedBatchNorm(nn.BatchNorm2d):
    """Batch normalization that fills the processor's vectors on narrow maps.

    Torch's channels-last kernel is vectorized over channels, so 12 or 24 of them run mostly in its scalar tail.
    Here k adjacent pixels are viewed as k times the channels. Each of the k interleaved sets of
    pixels is then normalized by its own statistics, which on a large map are nearly equal.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and input.is_cpu and input.is_contiguous(memory_format=torch.channels_last)):
            return super().forward(input)
        batch_size, channels, height, width = input.shape
        k = math.gcd(width, VECTOR_LANES // math.gcd(channels, VECTOR_LANES))
        if (
            k == 1
            or batch_size * height * width < k * MIN_PIXELS
            or self.running_mean is None
            or self.running_var is None
        ):
            return super().forward(input)
        mean, variance = self.running_mean.repeat(k), self.running_var.repeat(k)
        rows = input.permute(0, 2, 3, 1).reshape(-1, k * channels)
        rows = F.batch_norm(
            rows, mean, variance, self.weight.repeat(k), self.bias.repeat(k), True, self.momentum or 0, self.eps
        )
        self.running_mean.copy_(mean.view(k, channels).mean(0))
        self.running_var.copy_(variance.view(k, channels).mean(0))
        return rows.view(batch_size, height, width, channels).permute(0, 3, 1, 2)
