"""The device path, run on the CPU, against the CPU loader and albumentations."""

import logging
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from support.batches import build_augmentation, build_sample
from support.helpers import create_random_boxes

from facetrain import FacetrainError
from facetrain.core.image_io import write_image
from facetrain.data.cpu.color import ColorAugmentation
from facetrain.data.cpu.image_cache import ImageCache
from facetrain.data.cpu.source import BatchBlockDataset, CpuBatchSource
from facetrain.data.device.color import list_unsupported_transforms, sample_color_matrix
from facetrain.data.device.source import DeviceBatchSource
from facetrain.data.device.transforms import apply_color_matrices

CPU = torch.device("cpu")
BATCHES = [{"side": 48, "images": 3, "tiles": [1, 2, 3]}, {"side": 32, "images": 2}]
IMAGE_COUNT = 24


def load_batches(source, count, *arguments):
    with closing(source.iterate_batches(*arguments)) as batches:
        return [(images.numpy(), annotations) for images, annotations in islice(batches, count)]


def write_random_samples(rng):
    """Smooth random images with odd, even and degenerate sizes, with zero to three faces each."""
    samples = []
    for index, (width, height) in enumerate([(1, 1), (3, 200), *rng.integers(60, 400, (5, 2)).tolist()]):
        write_image(Path(f"{index}.png"), cv2.resize(rng.integers(0, 256, (9, 9, 3), np.uint8), (width, height)))
        boxes = create_random_boxes(rng, index % 4 if index > 1 else 0, extent=20)
        landmarks = rng.uniform(0, 60, (len(boxes), 5, 2)).astype(np.float32)
        samples.append(build_sample(boxes, f"{index}.png", landmarks, class_ids=np.arange(len(boxes))))
    return samples


@pytest.fixture
def uniform_samples():
    """Image i is uniformly 10 * (i + 1) and has one face of class i, so a pixel identifies its source."""
    for index in range(IMAGE_COUNT):
        write_image(Path(f"{index}.png"), np.full((60 + index, 80, 3), 10 * (index + 1), np.uint8))
    return [build_sample([20, 20, 50, 50], f"{i}.png", class_ids=np.array([i])) for i in range(IMAGE_COUNT)]


def build_uniform_source(samples, capacity_bytes, relabel=None, **options):
    augment = build_augmentation("face_windows", batches=BATCHES, colour={}, crops_per_image=2)
    return DeviceBatchSource(ImageCache(samples, 0, relabel), augment, 0, CPU, capacity_bytes, **options)


def list_face_sources(batches):
    """Return the class of each face that is not ignored, after checking it against the pixel at its center."""
    class_ids = []
    for images, annotations in batches:
        faces = annotations.select_rows(~annotations.ignore)
        x, y = faces.boxes.reshape(-1, 2, 2).mean(axis=1).astype(int).T
        np.testing.assert_array_equal(images[faces.crop_indices, y, x, 0], 10 * (faces.class_ids + 1))
        class_ids += faces.class_ids.tolist()
    return class_ids


@pytest.mark.parametrize(
    ("seed", "name"), list(enumerate(["mosaic", "mosaic_anchors", "paddle", "data_anchor", "scaled_square"]))
)
def test_device_batches_equal_the_loaders(seed, name):
    samples = write_random_samples(np.random.default_rng(seed))
    augment = build_augmentation(name, batches=BATCHES, colour={}, crops_per_image=2, max_rotation_degrees=60)
    actual = load_batches(DeviceBatchSource(ImageCache(samples), augment, seed, CPU, 1e9), 12, 3)
    expected = load_batches(CpuBatchSource(BatchBlockDataset(ImageCache(samples, 1e9), augment, seed)), 12, 3)
    assert sum(len(annotations.boxes) for _, annotations in expected) > 20
    for (images, annotations), (expected_images, expected_annotations) in zip(actual, expected, strict=True):
        np.testing.assert_equal(annotations, expected_annotations)
        np.testing.assert_allclose(images.astype(int), expected_images, atol=1)


def test_rotating_pool_is_bounded_covers_all_images_and_resumes_exactly(uniform_samples):
    capacity_bytes, pool_sizes = 1.2e5, set()
    source = build_uniform_source(uniform_samples, capacity_bytes, thread_count=2)
    render = source.render
    source.render = lambda pixels, *arguments: pool_sizes.add(pixels.nbytes) or render(pixels, *arguments)
    batches = load_batches(source, 110)
    assert source.planner.layout.is_rotating and max(pool_sizes) <= capacity_bytes
    assert set(list_face_sources(batches)) == set(range(IMAGE_COUNT))
    np.testing.assert_equal(load_batches(build_uniform_source(uniform_samples, capacity_bytes), 20, 77), batches[77:97])


def test_ranks_of_a_rotating_pool_start_on_different_images(uniform_samples):
    source = build_uniform_source(uniform_samples, 1.2e5, world_size=2)
    first, second = (set(list_face_sources(load_batches(source, 8, 0, rank, 2))) for rank in (0, 1))
    assert first and second and first.isdisjoint(second)


def test_unreadable_image_gives_no_targets_and_one_warning(uniform_samples, monkeypatch):
    warnings = []
    monkeypatch.setattr(logging.getLogger("facetrain.data.cpu.image_cache"), "warning", lambda *_: warnings.append(1))
    samples = [replace(uniform_samples[0], path=Path("missing.png"), size=(80, 60)), *uniform_samples[1:3]]
    assert set(list_face_sources(load_batches(build_uniform_source(samples, 1e9), 8))) == {1, 2}
    assert len(warnings) == 1
    with pytest.raises(FacetrainError, match="no training image can be read"):
        load_batches(build_uniform_source(samples[:1], 1e9), 1)


def test_relabeled_samples_are_used(uniform_samples):
    source = build_uniform_source(uniform_samples[:2], 1e9, lambda s, _: replace(s, confidence=np.float32([0.25])))
    ((_, annotations),) = load_batches(source, 1)
    assert set(annotations.confidence.tolist()) == {0.25}


def test_pool_smaller_than_an_image_is_rejected(uniform_samples):
    with pytest.raises(FacetrainError, match=r"loader\.pool_gb must be at least"):
        build_uniform_source(uniform_samples, 1e4)


IDENTITY_JITTER = {"brightness": [1, 1], "contrast": [1, 1], "saturation": [1, 1], "hue": [0, 0]}
BRIGHTNESS_CONTRAST = {"brightness_limit": [0.1, 0.1], "contrast_limit": [-0.2, -0.2]}


@pytest.mark.parametrize(
    ("transforms", "tolerance"),
    [
        ({"ToGray": {}}, 1),
        ({"RandomBrightnessContrast": BRIGHTNESS_CONTRAST}, 1),
        ({"RandomBrightnessContrast": BRIGHTNESS_CONTRAST | {"brightness_by_max": False}}, 1),
        ({"ColorJitter": IDENTITY_JITTER | {"brightness": [1.1, 1.1], "saturation": [0.6, 0.6]}}, 2),
        (
            {"RandomBrightnessContrast": BRIGHTNESS_CONTRAST, "ColorJitter": IDENTITY_JITTER | {"contrast": [0.5] * 2}},
            2,
        ),
    ],
)
def test_color_matrices_match_albumentations(transforms, tolerance):
    color = ColorAugmentation({name: arguments | {"p": 1.0} for name, arguments in transforms.items()})
    rng = np.random.default_rng(0)
    image = rng.integers((100, 80, 80), (160, 140, 120), (16, 16, 3), np.uint8)
    colors = torch.tensor(sample_color_matrix(color, rng)[None], dtype=torch.float32)
    actual = apply_color_matrices(torch.from_numpy(image[None]), colors)[0].numpy().astype(int)
    np.testing.assert_allclose(actual, color(image.copy(), rng), atol=tolerance)
    assert np.abs(actual - image).max() > 1.5 * tolerance


def test_hue_shift_moves_the_hsv_hue_by_the_drawn_angle():
    color = ColorAugmentation({"ColorJitter": IDENTITY_JITTER | {"hue": [0.07, 0.07], "p": 1.0}})
    pixels = np.random.default_rng(0).uniform(0.3, 0.7, (1, 100, 3)).astype(np.float32)
    shifted = pixels @ sample_color_matrix(color, np.random.default_rng(0))[:, :3].T.astype(np.float32)
    before, after = (cv2.cvtColor(values, cv2.COLOR_RGB2HSV)[0, :, 0] for values in (pixels, shifted))
    np.testing.assert_allclose((after - before) % 360, 0.07 * 360, atol=2.5)


def test_transforms_without_an_affine_form_are_listed():
    color = ColorAugmentation({"Blur": {}, "ToGray": {"method": "max"}, "ColorJitter": {}})
    assert list_unsupported_transforms(color) == ["Blur", "ToGray"]
