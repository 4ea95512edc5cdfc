"""The interface of a stream of training batches."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable
from contextlib import closing
from itertools import count, islice

import torch
from torch import Tensor

from facetrain.data.blocks import BlockSchedule
from facetrain.data.cpu.annotations import CropAnnotations

AnnotatedImages = tuple[Tensor, CropAnnotations]  # uint8 RGB [N, S, S, 3]; `crop_indices` index these images


class BatchSource(ABC):
    """An infinite stream in which each batch is a function of `(seed, step, rank, world_size)`."""

    schedule: BlockSchedule

    @abstractmethod
    def iterate_block_batches(self, block_indices: Iterable[int]) -> Generator[AnnotatedImages]:
        """Yield the batches of the given blocks. Closing the generator stops any workers."""

    def iterate_batches(self, start_step: int = 0, rank: int = 0, world_size: int = 1) -> Generator[AnnotatedImages]:
        """Yield the batches of process `rank` from `start_step` on. The processes take the blocks round-robin."""
        first_block, skipped_count = divmod(start_step, len(self.schedule.shapes))
        with closing(self.iterate_block_batches(count(first_block * world_size + rank, world_size))) as batches:
            yield from islice(batches, skipped_count, None)


def transfer_tensor(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to `device`. A copy to CUDA goes through pinned memory, so that the host does not wait for the stream."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
