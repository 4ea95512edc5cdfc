"""Builders for the tests of augmentation and batch sources."""

from functools import cache
from pathlib import Path

import numpy as np

from facetrain.configuration.compose import compose_config, instantiate_config
from facetrain.core.sample import Sample, create_missing_landmarks


def build_sample(boxes, path="a.png", landmarks=None, **fields):
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    landmarks = create_missing_landmarks(len(boxes)) if landmarks is None else landmarks
    return Sample(path, Path(path), boxes, landmarks, np.zeros(len(boxes), bool), **fields)


@cache
def compose_augment_node(name):
    return compose_config([f"augment={name}"])["augment"]


def build_augmentation(name, crop=None, **arguments):
    """Instantiate `augment=NAME`. `crop` is merged into its sampler's arguments; `arguments` replace its own."""
    node = compose_augment_node(name)
    return instantiate_config(node | {"crop": node["crop"] | (crop or {})} | arguments)
