"""A bounded cache of decoded images. Its content affects throughput only."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from facetrain.core.errors import FacetrainError
from facetrain.core.image_io import read_image
from facetrain.core.parallel import thread_map
from facetrain.core.pyramid import Pyramid
from facetrain.core.sample import Sample
from facetrain.data.cpu.shared_store import SharedStore

log = logging.getLogger(__name__)

Relabel = Callable[[Sample, np.ndarray], Sample]
BYTES_PER_PIXEL = 4  # three channels, plus a third for the pyramid


class ImageCache:
    """Keeps the first images that it decodes, up to `capacity_bytes`. Thread-safe.

    Each image is read once per epoch, so eviction would not raise the hit rate.

    Args:
        relabel: Maps a sample and its pixels to the sample to train on. It is called once per image.
    """

    def __init__(self, samples: Sequence[Sample], capacity_bytes: float = 0, relabel: Relabel | None = None) -> None:
        self.samples, self.remaining_bytes, self.relabel = samples, capacity_bytes, relabel
        self.images: dict[int, Pyramid] = {}
        self.relabeled_samples: dict[int, Sample] = {}
        self.unreadable_indices: set[int] = set()
        self.store: SharedStore | None = None  # after `fill`, the memory behind `images`

    def get(self, index: int) -> tuple[Sample, Pyramid] | None:
        """Return None if the image cannot be decoded, and log a warning the first time."""
        image = self.images.get(index) or self._decode_image(index)
        if image is None:
            return None
        if self.relabel and index not in self.relabeled_samples:
            self.relabeled_samples[index] = self.relabel(self.samples[index], image.get_level(0))
        return self.relabeled_samples.get(index, self.samples[index]), image

    def fill(self, thread_count: int) -> None:
        """Decode all images that fit into shared memory, so that worker processes started later map one copy."""
        if self.store is None:
            self.store = SharedStore(self._take_cacheable_images(thread_count))
            self.images, self.remaining_bytes = dict(self.store.load_values()), 0

    def _take_cacheable_images(self, thread_count: int) -> Iterator[tuple[int, Pyramid]]:
        """Yield `(index, pyramid)` until the cache is full, and drop the private copy of each."""

        def take_image(index: int) -> Pyramid | None:
            self.get(index)
            if image := self.images.pop(index, None):
                image.get_level(image.select_level(math.inf))  # levels computed later would be private to each worker
            return image

        for index, image in enumerate(thread_map(take_image, range(len(self.samples)), thread_count)):
            if image:
                yield index, image
            elif index not in self.unreadable_indices:
                break

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"images": {}} if self.store else vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.store:
            self.images = dict(self.store.load_values())

    def _decode_image(self, index: int) -> Pyramid | None:
        sample = self.samples[index]
        try:
            image = Pyramid(read_image(sample.path))
            if sample.size not in (None, image.size):
                raise FacetrainError(f"{sample.path} decodes to size {image.size}, expected {sample.size}")
        except FacetrainError as error:
            if index not in self.unreadable_indices:
                self.unreadable_indices.add(index)
                log.warning("Left out of training: %s", error)
            return None
        byte_count = BYTES_PER_PIXEL * image.size[0] * image.size[1]
        if byte_count <= self.remaining_bytes:
            self.remaining_bytes -= byte_count
            self.images[index] = image
        return image
