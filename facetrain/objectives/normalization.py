"""Loss normalization with which several processes compute the gradient of their combined batch."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist
from torch import Tensor

_uses_local_counts = False  # a global, because Dynamo cannot trace a context variable


@contextmanager
def use_local_counts() -> Iterator[None]:
    """Make `compute_loss_normalizer` use this process's counts alone, without communication."""
    global _uses_local_counts
    previous_value, _uses_local_counts = _uses_local_counts, True
    try:
        yield
    finally:
        _uses_local_counts = previous_value


def compute_loss_normalizer(counts: Tensor) -> Tensor:
    """Return the reciprocal of `counts` summed over all processes, times the world size, by which DDP divides."""
    if _uses_local_counts or not (dist.is_available() and dist.is_initialized()):
        return 1 / counts.clamp(min=1)
    totals = counts.clone()
    dist.all_reduce(totals)
    return dist.get_world_size() / totals.clamp(min=1)
