"""Default blurring covers faces that one upright pass misses."""

from pathlib import Path

import av
import numpy as np
import pytest
from support.helpers import PORTRAIT, PORTRAIT_FACE, build_covered_mask
from support.media import load_detector, read_records

import facetrain
from facetrain.core.image_io import read_image, write_image
from facetrain.core.image_ops import resize_image

SCALE = 0.4


def render_portrait(quarter_turns, gain):
    """The portrait, rotated and darkened, and the mask of its face."""
    image = resize_image(read_image(PORTRAIT), SCALE)[:204, :204]
    left, top, right, bottom = (PORTRAIT_FACE[0] * SCALE).astype(int)
    mask = np.zeros(image.shape[:2], bool)
    mask[top:bottom, left:right] = True
    return np.rot90((image * gain).round().astype(np.uint8), quarter_turns), np.rot90(mask, quarter_turns)


@pytest.mark.parametrize("gain", [1, 0.03])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_a_rotated_or_dark_face_is_covered(quarter_turns, gain):
    image, face_mask = render_portrait(quarter_turns, gain)
    write_image(Path("a.png"), image.copy())
    facetrain.detect_files(load_detector(), "a.png", "out", blur=True)
    (covered_mask,) = map(build_covered_mask, read_records("out"))
    assert covered_mask[face_mask].all()
    assert (read_image(Path("out/blurred/a.png")) == image)[~covered_mask].all()


def test_rotations_replace_the_four_orientations(monkeypatch):
    monkeypatch.setattr("facetrain.media.blur_search.detect_in_view", lambda *_: pytest.fail("a view was added"))
    write_image(Path("a.png"), render_portrait(0, 1)[0].copy())
    assert facetrain.detect_files(facetrain.load(rotations=1), "a.png", "out", blur=True).faces == 1


def test_blurring_reports_the_same_faces_as_detection_alone(mini):
    paths, faces = sorted(mini.glob("WIDER_val/images/*/*.jpg"))[:3], []
    for blur in (False, True):
        facetrain.detect_files(load_detector(), paths, f"out_{blur}", blur=blur)
        faces.append([[face["score"] for face in record["faces"]] for record in read_records(f"out_{blur}")])
    assert faces[0] == faces[1] and any(faces[0])


def test_a_moving_upside_down_face_is_covered_in_every_frame_after_a_cut():
    portrait, portrait_mask = render_portrait(2, 1)
    face_masks = np.zeros((26, 204, 640), bool)
    with av.open("a.mp4", "w") as file:
        stream = file.add_stream("libx264", 30, {"crf": "12"}, width=640, height=204)
        for index, face_mask in enumerate(face_masks):
            image = np.full((204, 640, 3), 220 if index < 4 else 90, np.uint8)
            if index >= 4:
                columns = np.s_[:, 16 * index : 16 * index + 204]
                image[columns], face_mask[columns] = portrait, portrait_mask
            file.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        file.mux(stream.encode(None))
    facetrain.detect_files(load_detector(), "a.mp4", "out", blur=True)
    covered_masks = np.array(list(map(build_covered_mask, read_records("out"))))
    assert covered_masks[face_masks].all() and covered_masks.mean() < 0.5
