"""A bounded pool of decoded image pyramids on the training device.

The images are partitioned into shards. If all shards fit, each is loaded once. Otherwise the pool holds a sliding
window of the cyclic shard sequence, and background threads decode the shards that enter it next.
"""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from facetrain.core.errors import FacetrainError
from facetrain.data.cpu.image_cache import ImageCache

MAX_SHARD_BYTES = 2**28
MIN_SLOT_COUNT = 8  # so that replacing a shard changes only a part of the pool
MAX_LEVEL_COUNT = 16


class PoolLayout:
    """Where each pyramid level is stored. It depends on the image sizes only, so workers can plan without pixels.

    A shard's position is its index in the infinite cyclic sequence of shards. Offsets are in pixels.

    Args:
        image_sizes: `[N, 2]`, width and height.
        sample_order: The samples to store, in the order in which they fill the shards.
    """

    def __init__(self, image_sizes: np.ndarray, sample_order: Sequence[int], capacity_bytes: float) -> None:
        sizes = [image_sizes]
        while len(sizes) < MAX_LEVEL_COUNT:
            sizes.append(np.rint(sizes[-1] / 2).astype(np.int64))  # OpenCV also rounds half to even
        self.level_sizes = np.stack(sizes, axis=1)  # [N, level, 2]
        self.level_counts = np.minimum(np.log2(image_sizes.min(axis=1)).astype(np.int64) + 1, MAX_LEVEL_COUNT)
        level_lengths = self.level_sizes.prod(axis=2) * (np.arange(MAX_LEVEL_COUNT) < self.level_counts[:, None])
        self.level_offsets = level_lengths.cumsum(axis=1) - level_lengths  # relative to the shard, after the loop

        lengths, capacity = level_lengths.sum(axis=1), int(capacity_bytes // 3)
        max_length, total_length = int(lengths[sample_order].max()), int(lengths[sample_order].sum())
        if max_length > capacity:
            raise FacetrainError(
                f"loader.pool_gb must be at least {3 * max_length / 1e9:.3g} to hold the largest training image, "
                f"got {capacity_bytes / 1e9:.3g}"
            )
        self.shard_length = max(max_length, min(MAX_SHARD_BYTES // 3, capacity // MIN_SLOT_COUNT, total_length))
        self.shards: list[list[int]] = []
        offset = self.shard_length
        for sample_index in sample_order:
            if offset + lengths[sample_index] > self.shard_length:
                self.shards.append([])
                offset = 0
            self.shards[-1].append(sample_index)
            self.level_offsets[sample_index] += offset
            offset += lengths[sample_index]
        self.slot_count = min(len(self.shards), capacity // self.shard_length)

    @property
    def is_rotating(self) -> bool:
        return self.slot_count < len(self.shards)

    def get_shard(self, position: int) -> list[int]:
        return self.shards[position % len(self.shards)]

    def get_slot_offset(self, position: int) -> int:
        return position % self.slot_count * self.shard_length


class ImagePool:
    """Owns `pixels`, uint8 `[P, 3]` on `device`. An image that cannot be decoded is black."""

    def __init__(self, layout: PoolLayout, cache: ImageCache, device: torch.device, thread_count: int) -> None:
        self.layout, self.cache = layout, cache
        self.pixels = torch.empty(layout.slot_count * layout.shard_length, 3, dtype=torch.uint8, device=device)
        self._resident_positions: dict[int, int] = {}  # by slot offset
        self._pending_shards: dict[int, tuple[Tensor, list[Future[None]]]] = {}  # by position
        self._executor = ThreadPoolExecutor(thread_count, "facetrain-decode")

    def prefetch_shards(self, positions: Iterable[int]) -> None:
        """Start decoding, into host memory, those of `positions` that are neither resident nor pending."""
        for position in positions:
            if not self._is_resident(position) and position not in self._pending_shards:
                buffer = torch.empty(self.layout.shard_length, 3, dtype=torch.uint8, pin_memory=self.pixels.is_cuda)
                shard = self.layout.get_shard(position)
                futures = [self._executor.submit(self._write_pyramid, index, buffer.numpy()) for index in shard]
                self._pending_shards[position] = buffer, futures

    def load_shards(self, positions: range) -> None:
        """Make `positions` resident. The copies are ordered on the current stream after the batches already issued."""
        for index, position in enumerate(positions):
            if not self._is_resident(position):
                self.prefetch_shards(positions[index : index + 2])
                buffer, futures = self._pending_shards.pop(position)
                for future in futures:
                    future.result()
                offset = self.layout.get_slot_offset(position)
                self.pixels[offset : offset + len(buffer)].copy_(buffer, non_blocking=self.pixels.is_cuda)
                self._resident_positions[offset] = position

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    def _is_resident(self, position: int) -> bool:
        return self._resident_positions.get(self.layout.get_slot_offset(position)) == position

    def _write_pyramid(self, sample_index: int, buffer: np.ndarray) -> None:
        entry = self.cache.get(sample_index)
        for level in range(self.layout.level_counts[sample_index]):
            width, height = self.layout.level_sizes[sample_index, level]
            offset = self.layout.level_offsets[sample_index, level]
            buffer[offset : offset + width * height].reshape(height, width, 3)[:] = (
                entry[1].get_level(level) if entry else 0
            )
