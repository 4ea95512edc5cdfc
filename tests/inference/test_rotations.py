import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.helpers import PORTRAIT, create_random_detections

import facetrain
from facetrain.core.boxes import compute_box_centers
from facetrain.inference.tta.rotation import rotate_image, transform_detections


def rotate_portrait(degrees):
    return Image.open(PORTRAIT).resize((256, 300)).rotate(degrees, Image.BILINEAR, expand=True)


def compute_angle_difference(a, b):
    return np.abs((a - b + 180) % 360 - 180)


@pytest.mark.parametrize("degrees", [0, 50, 90, 160, 180, -110])
def test_a_face_at_any_angle_is_detected_once_and_cropped_upright(degrees):
    upright = facetrain.load()(rotate_portrait(0))
    faces = facetrain.load(rotations=True)(rotate_portrait(degrees))
    assert len(faces) == 1 and compute_angle_difference(faces.angles[0], degrees) < 12
    for extract in (facetrain.align, facetrain.crop):
        actual, expected = extract(rotate_portrait(degrees), faces)[0], extract(rotate_portrait(0), upright)[0]
        assert np.corrcoef(actual.ravel(), expected.ravel())[0, 1] > 0.5


def test_a_model_without_landmarks_gives_angles_too(data):
    faces = facetrain.load(data / "peers/faceboxes/FaceBoxesProd.pth", rotations=8)(rotate_portrait(135))
    assert faces.landmarks is None and compute_angle_difference(faces.angles[0], 135) < 25


@pytest.mark.parametrize("seed", range(6))
def test_a_rotated_image_and_its_matrix_agree(seed):
    rng = np.random.default_rng(seed)
    image, (x, y) = np.zeros((61, 90, 3), np.uint8), rng.integers(5, 55, 2)
    image[y - 2 : y + 2, x - 2 : x + 2] = 255
    view, matrix = rotate_image(image, [90, -90, 180, *rng.uniform(-180, 180, 3)][seed])
    marker = facetrain.Detections(np.array([[x - 2, y - 2, x + 2, y + 2]], np.float32), np.ones(1))
    weights = view[..., 0] / view[..., 0].sum()
    center = [(weights * (axis + 0.5)).sum() for axis in np.indices(weights.shape)[::-1]]
    np.testing.assert_allclose(compute_box_centers(transform_detections(marker, matrix).boxes)[0], center, atol=0.1)


def test_angles_stay_with_their_faces():
    plain = create_random_detections(np.random.default_rng(0), 6)
    faces = facetrain.Detections(plain.boxes, plain.scores, plain.landmarks, 100 * plain.scores)
    merged = facetrain.Detections.merge([faces[3:], faces[:3]]).scale_and_translate((2, 2)).clip_to_image(150, 150)
    np.testing.assert_allclose(merged.angles, 100 * merged.scores)
    np.testing.assert_allclose(faces.flip_horizontally(100).angles, -faces.angles)


def test_the_command_records_angles_and_blurs_with_them(command, run_failing_command):
    rotate_portrait(90).save("side.png")
    command("detect", "side.png", "--blur", "--rotations", "0,90")
    (face,) = json.loads(Path("output/detect/detections.jsonl").read_text())["faces"]
    assert compute_angle_difference(face["angle"], 90) < 12
    assert "1 to 72" in run_failing_command("detect", "side.png", "--rotations", "1000")


def test_a_mask_rotates_with_its_box():
    mask = np.random.default_rng(0).random((1, 28, 28), np.float32)
    face = facetrain.Detections(np.array([[10, 20, 30, 50]], np.float32), np.ones(1), masks=mask)
    _, matrix = rotate_image(np.zeros((60, 40, 3), np.uint8), 90)
    np.testing.assert_allclose(transform_detections(face, matrix).masks[0], np.rot90(mask[0], -1), atol=1e-3)
