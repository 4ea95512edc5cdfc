"""Batches that are warped and color-jittered on the CPU."""

from collections.abc import Generator, Iterable
from contextlib import closing
from itertools import chain

import numpy as np
import torch
from torch.utils.data import Dataset

from facetrain.core.errors import FacetrainError
from facetrain.core.parallel import get_cpu_count, thread_map
from facetrain.data.batch import AnnotatedImages, BatchSource
from facetrain.data.blocks import BlockSchedule, RandomStream
from facetrain.data.cpu.annotations import CropAnnotations
from facetrain.data.cpu.image_cache import ImageCache
from facetrain.data.cpu.pipeline import Augmentation
from facetrain.data.cpu.workers import load_items

MIN_CACHED_FRACTION = 0.9  # threads only speed up decoding; with this much cached, they would contend for the GIL


class BatchBlockDataset(Dataset[list[AnnotatedImages]]):
    """Item i is the list of batches in block i."""

    def __init__(self, cache: ImageCache, augment: Augmentation, seed: int, thread_count: int = 1) -> None:
        self.cache, self.augment, self.thread_count = cache, augment, thread_count
        self.schedule = BlockSchedule(cache.samples, augment, seed)

    def __getitem__(self, block_index: int) -> list[AnnotatedImages]:
        schedule = self.schedule
        batches = [np.empty((shape.images, shape.side, shape.side, 3), np.uint8) for shape in schedule.shapes]
        crops = [batches[batch][i, y : y + size, x : x + size] for batch, i, x, y, size in schedule.slots.tolist()]

        def render_visit(visit: tuple[int, np.ndarray]) -> tuple[np.ndarray, CropAnnotations]:
            visit_index, slot_indices = visit
            return slot_indices, self._render_crops(visit_index, [crops[slot] for slot in slot_indices])

        is_cached = len(self.cache.images) >= MIN_CACHED_FRACTION * len(self.cache.samples)
        visits = thread_map(render_visit, schedule.list_visits(block_index), 1 if is_cached else self.thread_count)
        annotations = map(schedule.index_by_image, schedule.split_by_batch(visits))
        rng = schedule.create_rng(RandomStream.COLOR, block_index)
        for image in chain.from_iterable(batches):
            image[:] = self.augment.color(image, rng)
        return list(zip(map(torch.from_numpy, batches), annotations, strict=True))

    def _render_crops(self, visit_index: int, crops: list[np.ndarray]) -> CropAnnotations:
        """Fill `crops` from the visit's image or, if that cannot be decoded, from the next readable one."""
        offsets = range(self.schedule.epoch_length)
        entries = (self.cache.get(self.schedule.get_sample_index(visit_index, offset)) for offset in offsets)
        if not (entry := next(filter(None, entries), None)):
            raise FacetrainError(f"no training image can be read; check {self.cache.samples[0].path.parent}")
        sample, image = entry
        rng = self.schedule.create_rng(RandomStream.GEOMETRY, visit_index)
        matrices, annotations = self.augment.sample_crops(sample, image.size, np.array(list(map(len, crops))), rng)
        for matrix, crop in zip(matrices, crops, strict=True):
            image.warp(matrix, crop, self.augment.fill)
        return annotations


class CpuBatchSource(BatchSource):
    """Renders blocks in `worker_count` processes or, if that is 0, in the calling process."""

    def __init__(self, blocks: BatchBlockDataset, worker_count: int = 0) -> None:
        self.blocks, self.schedule, self.worker_count = blocks, blocks.schedule, worker_count

    def iterate_block_batches(self, block_indices: Iterable[int]) -> Generator[AnnotatedImages]:
        if self.worker_count:
            self.blocks.cache.fill(get_cpu_count())
        with closing(load_items(self.blocks, block_indices, self.worker_count)) as blocks:
            yield from chain.from_iterable(blocks)
