"""Batches that are warped and color-jittered on the training device."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from facetrain.core.errors import FacetrainError
from facetrain.core.parallel import thread_map
from facetrain.core.sample import Sample
from facetrain.data.batch import AnnotatedImages, BatchSource, transfer_tensor
from facetrain.data.cpu.image_cache import ImageCache
from facetrain.data.cpu.pipeline import Augmentation
from facetrain.data.cpu.workers import load_items
from facetrain.data.device.image_pool import ImagePool
from facetrain.data.device.planning import BlockPlanner
from facetrain.data.device.transforms import RenderParameters, render_batch


class DeviceBatchSource(BatchSource):
    """Plans blocks on the host, in `worker_count` processes if that is not 0, and renders them from an `ImagePool`.

    Args:
        cache: Decodes the images. It needs no capacity.
        capacity_bytes: The limit of the pool. If the images exceed it, the batches depend on it.
        thread_count: The number of threads that decode.
        render: `render_batch`, or a compiled version of it.
    """

    def __init__(
        self,
        cache: ImageCache,
        augment: Augmentation,
        seed: int,
        device: torch.device,
        capacity_bytes: float,
        *,
        world_size: int = 1,
        worker_count: int = 0,
        thread_count: int = 1,
        render: Callable[[Tensor, RenderParameters, int, int], Tensor] = render_batch,
    ) -> None:
        self.cache, self.device, self.render = cache, device, render
        self.worker_count, self.thread_count = worker_count, thread_count

        def relabel_sample(index: int) -> Sample:
            entry = cache.get(index)
            return entry[0] if entry else cache.samples[index]

        samples = cache.samples
        if cache.relabel:  # the planner has no pixels, so it needs the final labels in advance
            samples = list(thread_map(relabel_sample, range(len(samples)), thread_count))
        self.planner = BlockPlanner(samples, augment, seed, capacity_bytes, world_size)
        self.schedule = self.planner.schedule

    def iterate_block_batches(self, block_indices: Iterable[int]) -> Generator[AnnotatedImages]:
        pool, layout = ImagePool(self.planner.layout, self.cache, self.device, self.thread_count), self.planner.layout
        with closing(pool), closing(load_items(self.planner, block_indices, self.worker_count)) as blocks:
            for block in blocks:
                pool.load_shards(block.shard_positions)
                unreadable_indices = list(self.cache.unreadable_indices)
                if len(unreadable_indices) >= sum(map(len, layout.shards)):
                    raise FacetrainError(f"no training image can be read; check {self.cache.samples[0].path.parent}")
                pool.prefetch_shards(block.next_shard_positions)
                for shape, (parameters, annotations, sample_indices) in zip(
                    self.schedule.shapes, block.batches, strict=True
                ):
                    if unreadable_indices:
                        annotations = annotations.select_rows(~np.isin(sample_indices, unreadable_indices))
                    parameters = RenderParameters(*(transfer_tensor(tensor, self.device) for tensor in parameters))
                    yield self.render(pool.pixels, parameters, shape.side, self.planner.augment.fill), annotations
