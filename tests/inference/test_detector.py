import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image
from support.helpers import PORTRAIT, PORTRAIT_FACE, read_directory_contents, read_metrics

import facetrain
from facetrain import FacetrainError
from facetrain.core.boxes import compute_box_centers, compute_iou
from facetrain.core.image_io import read_image
from facetrain.inference.tiling import split_into_tiles
from facetrain.inference.tta.multi_scale import plan_passes


@pytest.fixture(scope="module")
def yunet(data):
    return data / "peers" / "yunet" / "yunet_n_dynamic.onnx"


@pytest.fixture(scope="module")
def detector(yunet):
    return facetrain.load(yunet)


@pytest.mark.parametrize("scale", [0.15, 0.5, 1, 2, 5, 8])
def test_one_face_at_any_scale(scale, detector):
    faces = detector(
        cv2.resize(
            read_image(PORTRAIT),
            None,
            fx=scale,
            fy=scale,
            interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC,
        )
    )
    assert len(faces) == 1 and compute_iou(faces.boxes, PORTRAIT_FACE * scale)[0, 0] >= 0.5


def test_a_4k_crowd_has_no_limit_and_no_duplicates_at_tile_borders(detector):
    tile = cv2.resize(read_image(PORTRAIT), (77, 90), interpolation=cv2.INTER_AREA)
    faces = detector(np.tile(tile, (24, 50, 1)))
    assert len(faces) == len(np.unique(compute_box_centers(faces.boxes) // (77, 90), axis=0)) == 1200


@pytest.mark.parametrize("length", [1, 2048, 2049, 3000, 3584, 9000])
def test_tiles_own_every_coordinate_once(length):
    coordinates = np.arange(length) + 0.5
    owner_counts = sum(
        (span.pixels.start + span.low <= coordinates) & (coordinates < span.pixels.start + span.high)
        for span in split_into_tiles(length, 2048, 256)
    )
    assert (owner_counts == 1).all() and max(span.pixels.stop for span in split_into_tiles(length, 2048, 256)) >= length


def test_one_detector_accepts_images_of_any_size(trained_run_directory):
    detector = facetrain.load(trained_run_directory)
    for shape in [(1, 1), (17, 900), (641, 481), (1100, 1650), (1, 1)]:
        assert detector(np.zeros((*shape, 3), np.uint8)).boxes.shape == (0, 4)


def test_a_list_gives_a_list_in_order_and_an_empty_result_has_the_usual_shapes(yunet):
    portrait = read_image(PORTRAIT)
    first, empty, last = facetrain.load(yunet, threads=1)(
        [PORTRAIT, np.zeros((90, 70, 3), np.uint8), Image.fromarray(portrait[50:])]
    )
    assert (empty.boxes.shape, empty.scores.shape, empty.landmarks.shape) == ((0, 4), (0,), (0, 5, 2))
    assert {array.dtype for faces in (first, empty) for array in (faces.boxes, faces.scores, faces.landmarks)} == {
        np.dtype("float32")
    }
    np.testing.assert_allclose(last.boxes + np.array([0, 50, 0, 50]), first.boxes, atol=15)


def test_a_search_below_the_threshold_adds_faces_and_moves_no_box():
    detector = facetrain.load("blazeface", size="native")  # with weighted NMS over many candidates for each face
    expected, searched = (each(PORTRAIT) for each in (detector, detector.at_threshold(0.02)))
    assert len(searched) > len(expected) == 1
    np.testing.assert_array_equal(searched.boxes[:1], expected.boxes)
    assert not np.allclose(
        facetrain.load("blazeface", size="native", threshold=0.02)(PORTRAIT).boxes[:1], expected.boxes
    )


def test_a_face_cut_by_the_border_is_clipped(detector):
    (box,) = detector(read_image(PORTRAIT)[130:, 195:]).boxes
    assert box.min() == 0 and (box[2:] > 100).all()


@pytest.mark.parametrize("size", ["native", 320, "0.5x", "1.5X"])
def test_boxes_are_in_source_pixels_at_every_size(size, yunet):
    assert compute_iou(facetrain.load(yunet, size=size)(PORTRAIT).boxes, PORTRAIT_FACE)[0, 0] > 0.7


def test_one_pass_over_too_many_pixels_is_refused(yunet):
    with pytest.raises(FacetrainError, match="64 megapixels"):
        facetrain.load(yunet, size="100x")(PORTRAIT)


def test_the_published_multi_scale_schedule():
    assert [scale_pass.scale for scale_pass in plan_passes(768, 1024)] == [1, 1, 0.5, 1.47, 0.25, 0.75, 1.25]
    assert [scale_pass.scale for scale_pass in plan_passes(300, 300)][2:6] == [0.5, 2, 4, 4.75]


def test_multi_scale_scoring(trained_run_directory, demo, command, tmp_path):
    label_path = Path(shutil.copytree(demo, tmp_path / "subset"), "wider_face_split", "wider_face_val_bbx_gt.txt")
    label_path.write_text(label_path.read_text().partition("demo/val_003")[0])
    command("eval", "-w", trained_run_directory, "-d", "subset", "--multi_scale")
    assert read_metrics("output/pred")["demo_ap"] > 0.6 and read_metrics("output/pred")["protocol"]["flip"]


def test_detect_processes_readable_files_reports_the_rest_and_preserves_its_input(yunet, command, tmp_path):
    for directory in ("in/a", "in/b"):
        Path(directory).mkdir(parents=True)
        shutil.copyfile(PORTRAIT, f"{directory}/Same.JPG")
    Path("in/a/empty.jpg").touch()
    before = read_directory_contents(tmp_path / "in")
    for _ in range(2):
        printed = command(
            "detect", "in/a", "in/b", "-w", yunet, "--draw", "--output", "in/a", "--max_faces", "1", status=1
        )
    first, unreadable, second = map(json.loads, Path("in/a/detections.jsonl").read_text().splitlines())
    assert "empty.jpg" in printed.err and "error" in unreadable and first["faces"] == second["faces"]
    assert sorted(path.name for path in Path("in/a/drawn").iterdir()) == ["Same-2.JPG", "Same.JPG"]
    assert before.items() <= read_directory_contents(tmp_path / "in").items()
    x1, y1, x2, _ = map(round, first["faces"][0]["box"])
    red, green, _ = read_image(Path("in/a/drawn/Same.JPG"))[y1, (x1 + x2) // 2]
    assert green > 180 and red < 90


def test_a_grayscale_only_format_is_drawn_as_a_png(yunet, command):
    Image.open(PORTRAIT).convert("L").save("gray.pgm")
    command("detect", "gray.pgm", "-w", yunet, "--draw")
    assert read_image(Path("output/detect/drawn/gray.pgm.png")).shape == (600, 512, 3)
