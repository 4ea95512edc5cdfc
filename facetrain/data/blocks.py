"""The schedule of crops that the CPU loader and the device path share.

Decoding a JPEG costs more than training on a small crop of it. Each visit to an image therefore yields several crops,
which are shuffled across a block of consecutive batches. A block is a function of `(seed, block_index)`.
"""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from itertools import pairwise

import numpy as np

from facetrain.core.sample import Sample
from facetrain.data.cpu.annotations import CropAnnotations, concatenate_annotations
from facetrain.data.cpu.pipeline import Augmentation

BATCHES_PER_CROP = 4  # the length of a block per crop of a visit, so that two such crops rarely share a batch


class RandomStream(IntEnum):
    EPOCH_ORDER, SLOT_ORDER, GEOMETRY, COLOR, SHARD_ORDER, RESIDENT_ORDER = range(6)


class BlockSchedule:
    """Assigns the crop slots of each block to visits, and each visit to a sample."""

    def __init__(self, samples: Sequence[Sample], augment: Augmentation, seed: int) -> None:
        self.seed, crops_per_image = seed, augment.crops_per_image
        cycle_count = 1 if crops_per_image == 1 else -(-BATCHES_PER_CROP * crops_per_image // len(augment.batches))
        self.shapes = augment.batches * cycle_count
        # One row per crop of a block: batch index, image index, left, top, crop size.
        self.slots = np.array([(i, *crop) for i, shape in enumerate(self.shapes) for crop in shape.iterate_crops()])
        self.visits_per_block = -(-len(self.slots) // crops_per_image)
        self.visit_weights = np.array([augment.compute_visit_weight(sample) for sample in samples], np.float64)
        self.epoch_length = max(1, round(self.visit_weights.cumsum()[-1]))
        self._cached_order = -1, np.zeros(0, np.intp)

    def create_rng(self, stream: RandomStream, index: int) -> np.random.Generator:
        return np.random.default_rng((self.seed, int(stream), index))

    def list_visits(self, block_index: int) -> list[tuple[int, np.ndarray]]:
        """Return `(visit_index, slot_indices)` for each visit of a block."""
        slot_order = self.create_rng(RandomStream.SLOT_ORDER, block_index).permutation(len(self.slots))
        return list(enumerate(np.array_split(slot_order, self.visits_per_block), block_index * self.visits_per_block))

    def get_sample_index(self, visit_index: int, offset: int = 0) -> int:
        """Return the sample of a visit, or the one `offset` positions later in the same epoch, cyclically."""
        epoch, position = divmod(visit_index, self.epoch_length)
        cached_epoch, order = self._cached_order
        if cached_epoch != epoch:
            rng = self.create_rng(RandomStream.EPOCH_ORDER, epoch)
            order = sample_systematically(self.visit_weights, self.epoch_length, rng)
            self._cached_order = epoch, order
        return int(order[(position + offset) % len(order)])

    def split_by_batch(self, visits: Iterable[tuple[np.ndarray, CropAnnotations]]) -> list[CropAnnotations]:
        """Regroup each visit's `(slot_indices, annotations)` by batch, in mosaic pixels.

        In the result, `crop_indices` are indices into `slots`.
        """
        merged = concatenate_annotations(part._replace(crop_indices=slots[part.crop_indices]) for slots, part in visits)
        merged = merged.select_rows(np.argsort(merged.crop_indices, kind="stable"))
        slots = self.slots[merged.crop_indices]
        origins = slots[:, 2:4].astype(np.float32)
        merged = merged._replace(
            boxes=merged.boxes + np.tile(origins, 2),
            landmarks=merged.landmarks + origins[:, None],
            polygons=merged.polygons + origins[:, None],
        )
        bounds = np.searchsorted(slots[:, 0], range(len(self.shapes) + 1))
        return [merged.select_rows(slice(start, end)) for start, end in pairwise(bounds)]

    def index_by_image(self, annotations: CropAnnotations) -> CropAnnotations:
        """Replace the slot indices of `split_by_batch` by image indices within the batch."""
        return annotations._replace(crop_indices=self.slots[annotations.crop_indices, 1])


def sample_systematically(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw `count` shuffled indices. Each occurs the floor or the ceiling of its expected number of times."""
    cumulative_weights = weights.cumsum()
    positions = (rng.permutation(count) + rng.random()) * (cumulative_weights[-1] / count)
    return np.searchsorted(cumulative_weights, positions).clip(max=len(weights) - 1)
