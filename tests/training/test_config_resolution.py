"""The config values that depend on the data."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from facetrain.configuration.compose import compose_config
from facetrain.configuration.schema import parse_config
from facetrain.core.sample import Sample, create_missing_landmarks
from facetrain.training.config_resolution import copy_auto_values, resolve_auto_values


def resolve(overrides, face_sizes, has_landmarks=False):
    """Return the config before and after `resolve_auto_values`, for one image with faces of these sizes."""
    boxes = np.float32(face_sizes)[:, None] * np.float32([0, 0, 0.8, 1.25])
    sample = Sample("a", Path("a"), boxes, create_missing_landmarks(len(boxes)), np.zeros(len(boxes), bool))
    config = parse_config(compose_config(overrides.split()))
    return config, resolve_auto_values(
        config, SimpleNamespace(train=[sample], has_landmarks=has_landmarks, class_names=())
    )


@pytest.mark.parametrize(
    ("overrides", "face_size", "expected"),
    [
        ("init=kestrel", 100, 5),
        ("init=kestrel", 20, 0),
        ("init=kestrel retention=2", 20, 2),
        ("init=kestrel teacher=kestrel", 100, 0),
        ("init=kestrel experiment=kestrel_shipped", 100, 0),
        ("", 100, 0),
    ],
)
def test_retention_is_enabled_for_fine_tuning_on_few_small_faces(overrides, face_size, expected):
    assert resolve(overrides, [face_size] * 10_000)[1].retention == expected


def test_anchors_are_the_clusters_of_the_face_sizes():
    face_sizes = np.repeat([12.0, 20, 40, 80, 160], 50) * np.random.default_rng(0).uniform(0.95, 1.05, 250)
    config, resolved = resolve("model=yolov2", face_sizes)
    assert resolved.model["priors"]["sizes"] == [pytest.approx([12, 20, 40, 80, 160], rel=0.02)]
    assert copy_auto_values(config, resolved) == resolved != config


@pytest.mark.parametrize("has_landmarks", [False, True])
def test_auto_landmarks_follow_the_labels(has_landmarks):
    _, resolved = resolve("model=kestrel", [20], has_landmarks)
    assert resolved.landmarks is resolved.model["roi_head"]["landmarks"] is has_landmarks
    assert resolved.model["head"]["landmarks"] is False
