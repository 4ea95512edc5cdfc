"""Serves a `BatchSource` to Lightning, as `Targets` on the training device."""

import atexit
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor

from facetrain.data.batch import BatchSource, transfer_tensor
from facetrain.data.cpu.annotations import CropAnnotations
from facetrain.objectives.assigners.base import Targets
from facetrain.training.distributed import DistributedContext
from facetrain.training.optim.schedules import Budget

Batch = tuple[Tensor, Targets]  # the images are uint8 [N, S, S, 3]


def build_targets(annotations: CropAnnotations) -> Targets:
    targets = Targets(*map(torch.from_numpy, annotations))
    return targets if annotations.polygons.shape[1] else replace(targets, polygons=None)


class FaceDataModule(LightningDataModule):
    """Serves batches from `budget.step` on, so that a resumed run continues the same stream.

    Args:
        target_capacities: The number of rows to pad the targets to, by `(image count, image size)`. A batch with more
            faces, or with another shape, is not padded.
    """

    def __init__(
        self,
        source: BatchSource,
        budget: Budget,
        context: DistributedContext,
        device: torch.device,
        target_capacities: Mapping[tuple[int, int], int],
    ) -> None:
        super().__init__()
        self.source, self.budget, self.context, self.device = source, budget, context, device
        self.target_capacities = target_capacities
        self.stream: Generator[Batch] | None = None

    def train_dataloader(self) -> Iterator[Batch]:
        self.stream = self._iterate_batches(self.budget.step)
        atexit.register(self.close)  # for a caller that does not close; it runs before multiprocessing's own handler
        return self.stream

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch  # already there

    def close(self) -> None:
        """Stop the workers. They block SIGTERM, so Python's exit handler would wait for them forever."""
        if self.stream:
            self.stream.close()
        atexit.unregister(self.close)

    def _iterate_batches(self, start_step: int) -> Generator[Batch]:
        with closing(self.source.iterate_batches(start_step, self.context.rank, self.context.world_size)) as batches:
            for images, annotations in batches:
                targets = build_targets(annotations)
                capacity = self.target_capacities.get((len(images), images.shape[1]), -1)
                if len(targets) <= capacity:  # no part with static shapes reads polygons or angles
                    targets = replace(targets, polygons=None, angles=None).pad_rows(capacity, len(images))
                targets = targets.map_columns(lambda column: transfer_tensor(column, self.device))
                yield transfer_tensor(images, self.device), targets
