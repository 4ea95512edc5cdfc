"""The augmentation config: the shapes of the batches, and the geometry and color of their crops."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, product
from typing import Any, NamedTuple

import numpy as np

from facetrain.core.errors import FacetrainError
from facetrain.core.sample import Sample
from facetrain.data.cpu.annotations import CropAnnotations, warp_annotations
from facetrain.data.cpu.color import ColorAugmentation
from facetrain.data.cpu.crop_samplers import CropSampler, ImageSize

MIN_SIDEWAYS_FACE_SIZE = 18  # pixels; a smaller sideways face is ignored, as it resembles background


class BatchShape(NamedTuple):
    """`images` squares of `side` pixels. Each is a mosaic of k x k crops, where k cycles through `tiles`."""

    side: int
    images: int
    tiles: Sequence[int] = (1,)

    def iterate_crops(self) -> Iterator[tuple[int, int, int, int]]:
        """Yield `(image_index, left, top, crop_size)` for each crop, in row-major order within an image."""
        for image_index, tile_count in zip(range(self.images), cycle(self.tiles)):
            crop_size = self.side // tile_count
            for top, left in product(range(0, self.side, crop_size), repeat=2):
                yield image_index, left, top, crop_size


class Augmentation:
    """Samples square crops and their annotations, for both the CPU loader and the device path.

    Args:
        crop: Draws the windows.
        batches: The `BatchShape`s that the steps cycle through.
        crops_per_image: The number of crops per visit to an image.
        colour: See `ColorAugmentation`.
        flip_probability: Probability of a horizontal flip.
        fill: The gray level outside the image.
        min_face: Faces under this size in the crop, in pixels, are ignored.
        max_face: Faces over this size are background, so that their parts become negatives.
        face_count_exponent: An image with n faces is visited `n ** face_count_exponent` times per epoch.
        max_rotation_degrees: Upper bound of the rotation angle.
        rotation_probability: Probability of a rotation.
        sideways_probability: Probability of a further rotation by 90 degrees, in either direction.
        global_batch: `images` in `batches` is the total over all processes, as in papers, and not the count of each.
    """

    def __init__(
        self,
        crop: CropSampler,
        batches: Sequence[Mapping[str, Any]],
        crops_per_image: int = 1,
        colour: Mapping[str, Mapping[str, Any]] | None = None,
        flip_probability: float = 0.5,
        fill: int = 0,
        min_face: float = 5,
        max_face: float | None = None,
        face_count_exponent: float = 0.0,
        max_rotation_degrees: float = 0.0,
        rotation_probability: float = 0.5,
        global_batch: bool = False,
        sideways_probability: float = 0.0,
    ) -> None:
        self.batches = [BatchShape(**batch) for batch in batches]
        if not self.batches or any(min(side, images, *tiles) < 1 for side, images, tiles in self.batches):
            raise FacetrainError(f"augment.batches needs side, images and tiles >= 1, got {batches}")
        if any(side % tile_count for side, _, tiles in self.batches for tile_count in tiles):
            raise FacetrainError(f"in augment.batches, each of tiles must divide side, got {batches}")
        if crops_per_image < 1:
            raise FacetrainError(f"augment.crops_per_image must be >= 1, got {crops_per_image}")
        if not 0 <= face_count_exponent <= 1:
            raise FacetrainError(f"augment.face_count_exponent must be in [0, 1], got {face_count_exponent}")
        self.crop, self.crops_per_image, self.color = crop, crops_per_image, ColorAugmentation(colour or {})
        self.flip_probability, self.fill, self.face_count_exponent = flip_probability, fill, face_count_exponent
        self.max_rotation_degrees, self.rotation_probability = max_rotation_degrees, rotation_probability
        self.sideways_probability = sideways_probability
        self.min_face_size, self.max_face_size, self.global_batch = min_face, max_face or math.inf, global_batch

    def compute_visit_weight(self, sample: Sample) -> float:
        """Return the expected number of visits to `sample` per epoch."""
        return sample.weight * max(1, len(sample.ignore) - int(sample.ignore.sum())) ** self.face_count_exponent

    def sample_crops(
        self, sample: Sample, image_size: ImageSize, crop_sizes: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, CropAnnotations]:
        """Return the affine matrices `[C, 2, 3]` from the image to crops of `crop_sizes [C]`, and their annotations."""
        boxes, matrices = sample.boxes[~sample.ignore], np.empty((len(crop_sizes), 2, 3))
        min_face_sizes = np.full(len(crop_sizes), self.min_face_size, np.float32)
        for index, crop_size in enumerate(crop_sizes.tolist()):
            window = self.crop(boxes, image_size, crop_size, rng)
            is_rotated = self.max_rotation_degrees and rng.random() < self.rotation_probability
            degrees = rng.uniform(-self.max_rotation_degrees, self.max_rotation_degrees) if is_rotated else 0
            if self.sideways_probability and rng.random() < self.sideways_probability:
                degrees += 90 if rng.random() < 0.5 else -90
                min_face_sizes[index] = max(self.min_face_size, MIN_SIDEWAYS_FACE_SIZE)
            matrices[index] = window.compute_matrix(crop_size, rng.random() < self.flip_probability, degrees)
        return matrices, warp_annotations(sample, matrices, crop_sizes, min_face_sizes, self.max_face_size)
