"""`--track`: identities in videos, the search between keyframes, and the crop of each track."""

from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from support.helpers import create_random_boxes
from support.media import SMALL_PORTRAIT, load_detector, read_records, write_clip

import facetrain
from facetrain.core.boxes import compute_box_areas, compute_box_centers, compute_intersections, compute_iou
from facetrain.core.image_io import read_image
from facetrain.core.image_ops import resize_image
from facetrain.media.region_search import find_search_regions

HEAD = np.array(SMALL_PORTRAIT)[10:100, 28:104]


def render_heads(positions, width=640, height=352, head=HEAD):
    image = np.full((height, width, 3), 90, np.uint8)
    for left, top in positions:
        image[top : top + head.shape[0], left : left + head.shape[1]] = head
    return image


@pytest.mark.parametrize("seed", range(10))
def test_search_regions_are_disjoint_and_contain_every_box(seed):
    boxes = create_random_boxes(np.random.default_rng(seed), 2 * seed, extent=900, max_size=90)
    regions = find_search_regions(boxes, 1000, 1000)
    assert not any(compute_intersections(a[None], b[None]) for a, b in combinations(regions, 2))
    np.testing.assert_allclose(compute_intersections(boxes, regions).sum(axis=1), compute_box_areas(boxes), rtol=1e-4)
    assert (regions <= 1000).all() and compute_box_areas(regions).sum() <= 1e5 * len(boxes)


def test_ids_survive_a_crossing_and_a_gap(command):
    paths = [[(10 + 14 * index, 5), (330 - 14 * index, 40)] for index in range(24)]
    images = [render_heads(path[: 1 if 4 <= index < 9 else 2], 416, 144) for index, path in enumerate(paths)]
    command("detect", write_clip("a.mp4", images, audio_codec=None), "--track", "--draw")
    ids_by_head = [set(), set()]
    for index, record in enumerate(read_records()):
        for face in record["faces"] if abs(paths[index][0][0] - paths[index][1][0]) > 60 else ():
            distances = np.abs(compute_box_centers(np.array([face["box"]])) - paths[index] - (38, 45)).max(axis=1)
            assert distances.min() < 12
            ids_by_head[distances.argmin()].add(face["track_id"])
    assert sorted(map(sorted, ids_by_head)) == [[1], [2]] and len(read_records()[-1]["faces"]) == 2


def test_the_search_between_keyframes_finds_what_a_full_search_finds(monkeypatch):
    paths = [[(20 + 5 * index, 20)] + [(480, 230)] * (3 <= index < 10) for index in range(14)]
    paths[11] = [(300, 20)]  # outside the regions of both keyframes
    write_clip("a.mp4", list(map(render_heads, paths)), audio_codec=None)
    expected = [faces for _, faces in facetrain.detect_stream(load_detector(), "a.mp4", track=True, search_interval=0)]
    detect, areas = type(load_detector()).detect, []
    monkeypatch.setattr(
        type(load_detector()), "detect", lambda self, image: areas.append(image.size) or detect(self, image)
    )
    results = list(facetrain.detect_stream(load_detector(), "a.mp4", track=True))
    assert [frame.index for frame, _ in results] == list(range(14)) and results[3][0].time == pytest.approx(0.1001)
    for (_, actual), expected_faces, path in zip(results, expected, paths, strict=True):
        assert len(actual) == len(expected_faces) == len(path)
        assert compute_iou(actual.boxes, expected_faces.boxes).max(axis=1).min() > 0.9
    assert sum(areas) < 0.7 * 14 * results[0][0].size


def test_each_track_gets_one_crop_from_its_best_frame():
    heads = [resize_image(HEAD, scale) for scale in (0.8, 0.9, 1, 1.1, 1, 0.9)]
    images = [
        render_heads([(60 - head.shape[1] // 2, 60 - len(head) // 2), (200, 10)], 320, 128, head) for head in heads
    ]
    facetrain.detect_files(load_detector(), write_clip("a.mp4", images), "out", track=True, crop=True, align=True)
    faces = [face for record in read_records("out") for face in record["faces"]]
    expected = {f"{name}/a.mp4_track_{track_id}.jpg" for name in ("crops", "aligned") for track_id in (1, 2)}
    assert len(faces) == 12 and {face[key] for face in faces for key in ("crop", "aligned")} == expected
    assert {path.relative_to("out").as_posix() for path in Path("out").glob("*/*.jpg")} == expected
    faces = [face for face in faces if face["track_id"] == 1]
    best_index = np.argmax([face["score"] * (face["box"][2] - face["box"][0]) for face in faces])
    crops = [
        facetrain.crop(image, facetrain.Detections(np.array([face["box"]]), np.ones(1)))[0]
        for image, face in zip(images, faces, strict=True)
    ]
    errors = np.abs(np.array(crops, int) - read_image(Path("out/crops/a.mp4_track_1.jpg"))).mean(axis=(1, 2, 3))
    assert 0 < errors.argmin() == best_index < 5
