"""The blur shape "mask"."""

from pathlib import Path

import numpy as np
import pytest
from support.media import decode_images, write_clip

import facetrain
from facetrain.core.image_io import read_image, write_image
from facetrain.inference.backend_detector import BackendDetector
from facetrain.inference.backends.base import Candidates
from facetrain.storage.model_spec import ModelSpec

IMAGE = np.full((90, 120, 3), 200, np.uint8)
BOXES, SCORES = np.float32([[40, 20, 96, 76]]), np.ones(1, np.float32)


@pytest.mark.parametrize(("margin", "radius"), [(0, 0), (0.25, 14)])
def test_covered_pixels_are_the_mask_dilated_by_the_margin(margin, radius):
    masks = np.zeros((1, 28, 28), np.float32)
    masks[0, :10, :20] = 1  # rows 20 to 40 and columns 40 to 80 of the image
    faces = facetrain.Detections(BOXES, SCORES, masks=masks)
    is_covered = facetrain.blur(IMAGE, faces, margin, "solid", "mask")[..., 0] == 0
    assert np.flatnonzero(is_covered.any(axis=1)).tolist() == list(range(20 - radius, 40 + radius))
    assert np.flatnonzero(is_covered.any(axis=0)).tolist() == list(range(40 - radius, 80 + radius))
    assert is_covered[20:40, 40:80].all()


def test_faces_without_masks_are_refused():
    with pytest.raises(facetrain.FacetrainError, match=r"needs faces\.masks"):
        facetrain.blur(IMAGE, facetrain.Detections(BOXES, SCORES), shape="mask")


def test_an_empty_mask_covers_the_whole_box():
    faces = facetrain.Detections(BOXES, SCORES, masks=np.zeros((1, 28, 28), np.float32))
    np.testing.assert_array_equal(
        facetrain.blur(IMAGE, faces, style="solid", shape="mask"), facetrain.blur(IMAGE, faces, style="solid")
    )


class UpperMaskBackend:
    """Detects `BOXES`, with a mask on the top quarter, in the upright `IMAGE` at its own size."""

    spec, runtime, threads = ModelSpec(stride=1), "numpy", 1

    def __call__(self, images):
        masks = np.zeros((1, 1, 28, 28), np.float32)
        masks[..., :7, :] = 1
        is_upright = images.shape[1:] == IMAGE.shape and images[0, 0, 0, 0] > images[0, -1, -1, 0]
        return Candidates(BOXES[None], SCORES[None] * is_upright, masks=masks)


@pytest.mark.parametrize("track", [False, True])
def test_a_job_covers_the_masks_in_images_and_videos(track):
    image = IMAGE.copy()
    image[-8:, -8:] = 100
    write_image(Path("a.png"), image)
    write_clip(Path("a.mp4"), [image] * 3)
    options = {"blur": True, "blur_style": "solid", "blur_shape": "mask", "track": track}
    facetrain.detect_files(BackendDetector(UpperMaskBackend()), ["a.png", "a.mp4"], "out", **options)
    for blurred in (read_image(Path("out/blurred/a.png")), *decode_images("out/blurred/a.mp4")):
        assert blurred[8:46, 44:92].max() < 30 and blurred[56:80, 30:106].min() > 170


def test_a_job_refuses_a_model_without_masks_before_it_writes(run_failing_command):
    write_image(Path("a.png"), IMAGE)
    assert "use a mask_rcnn model" in run_failing_command("detect", "a.png", "--blur", "--blur_shape", "mask")
    assert not list(Path().glob("output/**/*.png"))
