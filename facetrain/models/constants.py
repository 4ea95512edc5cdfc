"""Small constant tensors inside a training step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def create_constant(values: Sequence[Any], device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """Equals `torch.tensor`, which on CUDA would wait for the stream. A compiled graph holds it as a constant."""
    if device.type != "cuda" or torch.compiler.is_compiling():
        return torch.tensor(values, dtype=dtype, device=device)
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=True)
