"""Photometric augmentation. This is the only module that imports albumentations."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from facetrain.core.errors import FacetrainError, get_first_line

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # disables the version check that the import makes over the network
import albumentations


class ColorAugmentation:
    """Applies image-only transforms of albumentations, given as a mapping from class name to arguments."""

    def __init__(self, transforms: Mapping[str, Mapping[str, Any]]) -> None:
        self.transforms = {name: _build_transform(name, arguments) for name, arguments in transforms.items()}

    def __call__(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Deterministic given `rng`. Not thread-safe."""
        for transform in self.transforms.values():
            if rng.random() < transform.p:
                transform.set_random_seed(int(rng.integers(2**31)))
                image = transform(image=image, force_apply=True)["image"]
        return image


def _build_transform(name: str, arguments: Mapping[str, Any]) -> albumentations.ImageOnlyTransform:
    transform_class = getattr(albumentations, name, None)
    if not (isinstance(transform_class, type) and issubclass(transform_class, albumentations.ImageOnlyTransform)):
        raise FacetrainError(f"augment.colour.{name} is not an image-only transform of albumentations; remove it")
    try:
        return transform_class(**arguments, strict=True)
    except (ValueError, TypeError) as error:
        raise FacetrainError(f"augment.colour.{name} has an invalid argument: {get_first_line(error)}") from error
