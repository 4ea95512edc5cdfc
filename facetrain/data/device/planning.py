"""The host's part of the device path: the geometry, color matrices and annotations of each batch, without pixels."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from facetrain.core.image_io import read_image_size
from facetrain.core.sample import Sample
from facetrain.data.blocks import BlockSchedule, RandomStream, sample_systematically
from facetrain.data.cpu.annotations import CropAnnotations
from facetrain.data.cpu.pipeline import Augmentation
from facetrain.data.device.color import sample_color_matrix
from facetrain.data.device.image_pool import PoolLayout
from facetrain.data.device.transforms import RenderParameters

VISITS_PER_DECODE = 8  # in a rotating pool; a GPU consumes crops faster than the CPU cores decode images
CAPACITY_SAMPLE_SIZE, CAPACITY_MARGIN, CAPACITY_MULTIPLE = 32, 1.25, 32  # batches; a factor; rows


class BatchPlan(NamedTuple):
    parameters: RenderParameters
    annotations: CropAnnotations
    sample_indices: np.ndarray  # the source of each row of `annotations`


class BlockPlan(NamedTuple):
    shard_positions: range  # the shards that must be resident
    next_shard_positions: range  # the same for this process's next block
    batches: list[BatchPlan]


class BlockPlanner(Dataset[BlockPlan]):
    """Item i is the plan of block i. If all images fit in the pool, its crops are exactly the CPU loader's."""

    def __init__(
        self, samples: Sequence[Sample], augment: Augmentation, seed: int, capacity_bytes: float, world_size: int = 1
    ) -> None:
        self.samples, self.augment, self.world_size = samples, augment, world_size
        self.schedule = BlockSchedule(samples, augment, seed)
        image_sizes = np.array([sample.size or read_image_size(sample.path) for sample in samples], np.int64)
        order = self.schedule.create_rng(RandomStream.SHARD_ORDER, 0).permutation(len(samples))
        order = order[self.schedule.visit_weights[order] > 0]
        self.layout = PoolLayout(image_sizes, order.tolist(), capacity_bytes)
        visits_per_shard = VISITS_PER_DECODE * len(order) / len(self.layout.shards)
        self.shards_per_block = min(self.schedule.visits_per_block / visits_per_shard, self.layout.slot_count / 2)

    def get_shard_positions(self, block_index: int) -> range:
        """Return the window that a block samples from. The windows of the processes are spread evenly."""
        local_index, rank = divmod(block_index, self.world_size)
        start = int(local_index * self.shards_per_block) + rank * len(self.layout.shards) // self.world_size
        start *= self.layout.is_rotating
        return range(start, start + self.layout.slot_count)

    def __getitem__(self, block_index: int) -> BlockPlan:
        schedule, positions = self.schedule, self.get_shard_positions(block_index)
        visits, annotated_visits = schedule.list_visits(block_index), []
        matrices, slot_samples = np.empty((len(schedule.slots), 2, 3)), np.empty(len(schedule.slots), np.int64)
        for (visit_index, slots), sample_index in zip(visits, self._select_samples(block_index), strict=True):
            rng = schedule.create_rng(RandomStream.GEOMETRY, visit_index)
            image_size = tuple(self.layout.level_sizes[sample_index, 0].tolist())
            sample, crop_sizes = self.samples[sample_index], schedule.slots[slots, 4]
            matrices[slots], annotations = self.augment.sample_crops(sample, image_size, crop_sizes, rng)
            slot_samples[slots] = sample_index
            annotated_visits.append((slots, annotations))
        inverse_matrices, sources = self._locate_sources(matrices, slot_samples, positions)

        rng, batches = schedule.create_rng(RandomStream.COLOR, block_index), []
        bounds = pairwise(np.searchsorted(schedule.slots[:, 0], range(len(schedule.shapes) + 1)))
        parts = zip(schedule.shapes, bounds, schedule.split_by_batch(annotated_visits), strict=True)
        for shape, (start, end), annotations in parts:
            first_crops = np.searchsorted(schedule.slots[start:end, 1], range(shape.images))
            crop_sizes = schedule.slots[start + first_crops, 4]
            mosaics = np.stack([first_crops, shape.side // crop_sizes, crop_sizes], axis=1)
            colors = np.array([sample_color_matrix(self.augment.color, rng) for _ in first_crops], np.float32)
            arrays = inverse_matrices[start:end], sources[start:end], mosaics, colors
            parameters = RenderParameters(*map(torch.from_numpy, arrays))
            sample_indices = slot_samples[annotations.crop_indices]
            batches.append(BatchPlan(parameters, schedule.index_by_image(annotations), sample_indices))
        return BlockPlan(positions, self.get_shard_positions(block_index + self.world_size), batches)

    def estimate_target_capacities(self) -> dict[tuple[int, int], int]:
        """Return a face count that few batches exceed, by `(image count, image size)`, from the first blocks."""
        capacities: dict[tuple[int, int], int] = {}
        for block_index in range(math.ceil(CAPACITY_SAMPLE_SIZE / len(self.schedule.shapes))):
            for shape, batch in zip(self.schedule.shapes, self[block_index].batches, strict=True):
                multiple_count = int(CAPACITY_MARGIN * len(batch.sample_indices) / CAPACITY_MULTIPLE) + 1
                key = shape.images, shape.side
                capacities[key] = max(capacities.get(key, 0), multiple_count * CAPACITY_MULTIPLE)
        return capacities

    def _select_samples(self, block_index: int) -> list[int]:
        """Return the sample index of each visit of a block."""
        schedule, count = self.schedule, self.schedule.visits_per_block
        if not self.layout.is_rotating:
            return [schedule.get_sample_index(block_index * count + offset) for offset in range(count)]
        resident = np.concatenate([self.layout.get_shard(p) for p in self.get_shard_positions(block_index)])
        rng = schedule.create_rng(RandomStream.RESIDENT_ORDER, block_index)
        return resident[sample_systematically(schedule.visit_weights[resident], count, rng)].tolist()

    def _locate_sources(
        self, matrices: np.ndarray, sample_indices: np.ndarray, positions: range
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `RenderParameters.matrices` and `.sources`, with the level that `Pyramid.warp` selects."""
        layout, slot_offsets = self.layout, np.zeros(len(self.samples), np.int64)
        for position in positions:
            slot_offsets[layout.get_shard(position)] = layout.get_slot_offset(position)
        linear, translation = matrices[:, :, :2], matrices[:, :, 2:]
        determinants = linear[:, 0, 0] * linear[:, 1, 1] - linear[:, 0, 1] * linear[:, 1, 0]
        levels = np.log2(np.abs(determinants) ** -0.5).astype(np.int64).clip(0, layout.level_counts[sample_indices] - 1)
        inverse = np.linalg.inv(linear) * (0.5**levels)[:, None, None]
        inverse = np.concatenate([inverse, inverse @ (0.5 - translation) - 0.5], axis=2)  # between pixel centers
        offsets = slot_offsets[sample_indices] + layout.level_offsets[sample_indices, levels]
        return inverse.astype(np.float32), np.column_stack([offsets, layout.level_sizes[sample_indices, levels]])
