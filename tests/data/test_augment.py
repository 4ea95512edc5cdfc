from contextlib import closing
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import pytest
from support.batches import build_augmentation, build_sample
from support.helpers import REPO, create_random_boxes

from facetrain import FacetrainError
from facetrain.core.boxes import compute_intersections
from facetrain.core.image_io import write_image
from facetrain.core.pyramid import Pyramid
from facetrain.core.sample import Sample
from facetrain.data.blocks import BlockSchedule
from facetrain.data.cpu.annotations import concatenate_annotations, warp_annotations
from facetrain.data.cpu.color import ColorAugmentation
from facetrain.data.cpu.crop_samplers import DataAnchor, FaceWindow, SquareCrop, Window
from facetrain.data.cpu.image_cache import ImageCache
from facetrain.data.cpu.pipeline import Augmentation
from facetrain.data.cpu.source import BatchBlockDataset, CpuBatchSource
from facetrain.datasets.public.demo import Demo

LANDMARKS = np.array([[[30, 35], [50, 35], [40, 45], [np.nan, np.nan], [48, 55]]], np.float32)
SAMPLE = build_sample([20, 20, 60, 64], landmarks=LANDMARKS)
AUGMENT_NAMES = sorted(path.stem for path in (REPO / "configs" / "augment").glob("*.yaml"))


def annotate_window(sample, window, min_face_size=0, flip=False, **options):
    matrices = Window(*window).compute_matrix(100, flip)[None]
    return warp_annotations(sample, matrices, np.array([100]), min_face_size, **options)


def render_crop(augment, sample, image, crop_size, seed):
    crop, rng = np.empty((crop_size, crop_size, 3), np.uint8), np.random.default_rng(seed)
    (matrix,), annotations = augment.sample_crops(sample, image.size, np.array([crop_size]), rng)
    image.warp(matrix, crop, augment.fill)
    return crop, annotations


def test_flip_swaps_landmark_pairs_keeps_nan_and_is_its_own_inverse():
    once = annotate_window(SAMPLE, (0, 0, 100, 100), flip=True)
    assert once.boxes.tolist() == [[40, 20, 80, 64]]
    np.testing.assert_equal(once.landmarks[0], [[50, 35], [70, 35], [60, 45], [52, 55], [np.nan, np.nan]])
    twice = annotate_window(replace(SAMPLE, boxes=once.boxes, landmarks=once.landmarks), (0, 0, 100, 100), flip=True)
    np.testing.assert_equal((twice.boxes, twice.landmarks), (SAMPLE.boxes, SAMPLE.landmarks))


def test_landmark_outside_the_crop_becomes_nan():
    annotations = annotate_window(SAMPLE, (35, 0, 100, 100))
    assert np.isnan(annotations.landmarks[0, :, 0]).tolist() == [True, False, False, True, False]
    assert annotations.boxes.tolist() == [[0, 20, 25, 64]] and not annotations.ignore[0]


@pytest.mark.parametrize(
    ("window", "expected"), [((45, 0, 100, 100), [True]), ((0, 0, 1000, 1000), [True]), ((70, 0, 99, 99), [])]
)
def test_faces_mostly_outside_or_too_small_are_ignored(window, expected):
    assert annotate_window(SAMPLE, window, min_face_size=5).ignore.tolist() == expected


def test_face_over_max_face_size_is_background():
    assert [len(annotate_window(SAMPLE, (30, 30, 20, 20), max_face_size=size).boxes) for size in (200, 220)] == [0, 1]


def test_class_ids_follow_their_faces_and_default_to_unknown():
    sample = build_sample([[200, 0, 220, 20], [0, 0, 20, 20], [50, 50, 70, 70]], class_ids=np.array([4, 2, 0]))
    assert annotate_window(sample, (0, 0, 100, 100)).class_ids.tolist() == [2, 0]
    assert annotate_window(SAMPLE, (0, 0, 100, 100)).class_ids.tolist() == [-1]


def test_polygons_get_the_crops_transform_and_are_nan_for_samples_without_them():
    sample = replace(SAMPLE, polygons=np.array([[[20, 20], [60, 20], [40, 64]]], np.float32))
    parts = annotate_window(sample, (30, 0, 100, 100), flip=True), annotate_window(SAMPLE, (0, 0, 100, 100))
    expected = [[[110, 20], [70, 20], [90, 64]], np.full((3, 2), np.nan)]
    np.testing.assert_equal(concatenate_annotations(parts).polygons, np.array(expected))


@pytest.mark.parametrize("flip", [False, True])
def test_angle_is_the_counterclockwise_rotation_of_the_face(flip):
    sample = replace(SAMPLE, polygons=np.array([[[40, 60], [40, 20]]], np.float32))  # from the chin to the forehead
    annotations = warp_annotations(
        sample, Window(0, 0, 100, 100).compute_matrix(100, flip, 90)[None], np.array([100]), 0
    )
    np.testing.assert_allclose(np.diff(annotations.polygons[0], axis=0), [[-40, 0]], atol=1e-4)
    np.testing.assert_allclose(annotations.angles, [90])


@pytest.mark.parametrize("name", AUGMENT_NAMES)
def test_pixels_and_boxes_get_the_same_transform(name):
    augment = build_augmentation(name, fill=0, max_face=None, max_rotation_degrees=0)
    pixels, errors = np.zeros((601, 803, 3), np.uint8), []
    pixels[200:320, 300:400] = 255
    sample, image = build_sample([300, 200, 400, 320]), Pyramid(pixels)
    for seed in range(40):
        crop, annotations = render_crop(augment, sample, image, 256, seed)
        weights, boxes = crop[..., 0] / 255, annotations.boxes
        if len(boxes) and not annotations.ignore[0]:
            centroid = [np.average(np.arange(256) + 0.5, weights=weights.sum(axis=axis)) for axis in (0, 1)]
            errors.append(centroid - boxes.reshape(2, 2).mean(axis=0))
            assert weights.sum() == pytest.approx(np.prod(boxes[0, 2:] - boxes[0, :2]), rel=0.05)
    assert len(errors) >= 20 and np.abs(errors).max() < 0.45  # resampling a sharp edge adds noise
    assert np.abs(np.mean(errors, axis=0)).max() < 0.1  # but no bias


@pytest.mark.parametrize("name", AUGMENT_NAMES)
def test_samplers_accept_no_faces_and_degenerate_images(name):
    sampler, rng = build_augmentation(name).crop, np.random.default_rng(0)
    for image_size, boxes in [((1, 1), []), ((17, 900), [0, 0, 17, 900]), ((9, 9), [1, 1, 3, 3])]:
        for _ in range(20):
            window = sampler(np.array(boxes, float).reshape(-1, 4), image_size, 128, rng)
            assert np.isfinite(window).all() and window.width > 0 and window.height > 0


def test_data_anchor_sampling_draws_the_published_sizes():
    rng, boxes = np.random.default_rng(0), np.array([[400.0, 300, 445, 345]])
    sizes = [45 * 640 / DataAnchor()(boxes, (1024, 768), 640, rng).width for _ in range(1000)]
    assert 8 <= min(sizes) < 9 and 88 < max(sizes) <= 90


@pytest.mark.parametrize("sampler", [SquareCrop(), FaceWindow(background_probability=0)])
def test_window_contains_a_whole_face(sampler):
    rng = np.random.default_rng(0)
    for _ in range(100):
        boxes = create_random_boxes(rng, 3, extent=250)
        left, top, width, height = sampler(boxes, (400, 300), 128, rng)
        margins = np.hstack([boxes[:, :2] - (left, top), (left + width, top + height) - boxes[:, 2:]])
        assert width == height and (margins >= -1e-3).all(axis=1).any()


def test_color_is_deterministic_given_the_generator():
    color = ColorAugmentation({"ColorJitter": {"p": 1.0}})
    image = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    first, second, repeated = (color(image, np.random.default_rng(seed)) for seed in (1, 2, 1))
    assert np.array_equal(first, repeated) and not np.array_equal(first, second)


@pytest.mark.parametrize("transforms", [{"HorizontalFlip": {}}, {"ColorJitter": {"brightnes": 0.1}}])
def test_color_rejects_geometric_transforms_and_unknown_arguments(transforms):
    with pytest.raises(FacetrainError, match=r"augment\.colour"):
        ColorAugmentation(transforms)


def test_batch_depends_only_on_seed_and_step(demo):
    samples = Demo(demo).read_samples("train")[:8]
    augment = build_augmentation("mosaic", batches=[{"side": 64, "images": 2, "tiles": [1, 2]}], crops_per_image=2)

    @cache
    def load_batch(step, start_step=0, seed=0, capacity_bytes=0):
        source = CpuBatchSource(BatchBlockDataset(ImageCache(samples, capacity_bytes), augment, seed, thread_count=2))
        with closing(source.iterate_batches(start_step)) as batches:
            images, annotations = next(islice(batches, step - start_step, None))
        return images.numpy().tobytes(), annotations.boxes.tobytes()

    step = len(BlockSchedule(samples, augment, 0).shapes) + 2
    assert load_batch(step) == load_batch(step, start_step=step - 1)
    assert load_batch(step) == load_batch(step, start_step=3, capacity_bytes=1e6)
    assert load_batch(step) == load_batch(step, capacity_bytes=1e9)
    assert load_batch(step) not in (load_batch(step, seed=1), load_batch(2))


def test_mosaic_boxes_cover_their_faces():
    pixels = np.zeros((300, 400, 3), np.uint8)
    pixels[100:160, 200:250] = 255
    write_image(Path("a.png"), pixels)
    augment = build_augmentation("mosaic", colour={}, max_rotation_degrees=0, crops_per_image=2)
    blocks = BatchBlockDataset(ImageCache([build_sample([200, 100, 250, 160])], 1e9), augment, 0)
    for images, annotations in blocks[0][:3]:
        mask, boxes = np.zeros(images.shape[:3], bool), annotations.boxes.round().astype(int)
        for image_index, (x1, y1, x2, y2) in zip(annotations.crop_indices, boxes, strict=True):
            mask[image_index, y1:y2, x1:x2] = True
        is_white = images[..., 0].numpy() > 127
        assert len(boxes) > 30 and (mask & is_white).sum() > 0.97 * (mask | is_white).sum()


def test_cache_stays_within_its_capacity(demo):
    image_cache = ImageCache(Demo(demo).read_samples("train"), capacity_bytes=2e6)
    for index in range(40):
        image_cache.get(index)[1].get_level(4)
    byte_count = sum(level.nbytes for image in image_cache.images.values() for level in image.levels.values())
    assert 1.5e6 < byte_count <= 2e6


def test_visit_counts_follow_sample_weights_and_face_counts():
    crowd = replace(SAMPLE, ignore=np.zeros(9, bool))
    samples = [SAMPLE, crowd, replace(SAMPLE, weight=0.25), replace(SAMPLE, weight=0)]
    schedule = BlockSchedule(samples, build_augmentation("mosaic", face_count_exponent=0.5), 0)
    counts = np.bincount([schedule.get_sample_index(visit_index) for visit_index in range(1600)], minlength=4)
    np.testing.assert_allclose(counts / counts[0], [1, 3, 0.25, 0], atol=0.08)


@pytest.mark.parametrize("seed", range(8))
def test_rotated_crop_matches_its_box_and_landmarks(seed):
    pixels = cv2.ellipse(np.zeros((200, 200, 3), np.uint8), ((99.5, 99.5), (40, 64), 0), (255, 0, 0), -1)
    pixels[88:92, 88:92, 1] = 255
    sample = build_sample([80, 68, 120, 132], landmarks=np.array([[[90, 90]] * 5], np.float32))
    augment = Augmentation(
        lambda *_: Window(40, 50, 110, 110), [{"side": 1, "images": 1}], max_rotation_degrees=90, rotation_probability=1
    )
    crop, annotations = render_crop(augment, sample, Pyramid(pixels), 110, seed)
    x, y, width, height = cv2.boundingRect((crop[..., 0] > 127).astype(np.uint8))
    np.testing.assert_allclose(annotations.boxes[0], [x, y, x + width, y + height], atol=1.5)
    expected_landmark = np.argwhere(crop[..., 1] > 127).mean(0)[::-1] + 0.5
    np.testing.assert_allclose(annotations.landmarks[0, 2], expected_landmark, atol=0.5)


def test_close_up_shows_part_of_a_face_and_has_no_annotation():
    augment = build_augmentation("mosaic", crop={"close_up_probability": 1, "native_scale_probability": 0})
    pixels = np.zeros((600, 600, 3), np.uint8)
    pixels[200:400, 200:400] = 255
    for seed in range(20):
        crop, annotations = render_crop(augment, build_sample([200, 200, 400, 400]), Pyramid(pixels), 96, seed)
        assert len(annotations.boxes) == 0 and crop.mean() > 200


def test_a_truncating_window_keeps_half_to_three_quarters_of_the_face():
    rng, box = np.random.default_rng(0), np.float32([[200, 200, 260, 280]])
    sampler, sides = FaceWindow(max_face_ratio=0.5, background_probability=0, truncation_probability=1), set()
    for _ in range(100):
        left, top, width, height = sampler(box, (500, 500), 128, rng)
        window = np.float32([[left, top, left + width, top + height]])
        assert 0.499 <= compute_intersections(window, box)[0, 0] / (60 * 80) <= 0.751
        sides.add(int(np.argmax((window - box) * [1, 1, -1, -1])))
    assert sides == {0, 1, 2, 3}


def test_sideways_crops_turn_both_ways_and_ignore_small_faces():
    boxes = np.float32([[10, 10, 40, 50], [60, 60, 72, 74]])
    sample = Sample("a", Path("a.png"), boxes, np.full((2, 5, 2), np.nan, np.float32), np.zeros(2, bool))
    augmentation = Augmentation(
        lambda *_: Window(0, 0, 100, 100), [{"side": 100, "images": 1}], sideways_probability=0.5
    )
    _, faces = augmentation.sample_crops(sample, (100, 100), np.full(40, 100), np.random.default_rng(0))
    angles = faces.angles[::2].round()
    assert set(angles.tolist()) == {-90, 0, 90}
    np.testing.assert_allclose(faces.boxes[::2, 2] - faces.boxes[::2, 0], np.where(angles, 40, 30), atol=1e-3)
    assert not faces.ignore[::2].any() and faces.ignore[1::2].tolist() == (angles != 0).tolist()
