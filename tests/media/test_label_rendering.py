"""`--labels`, blur styles and shapes, classes, and the contact sheet."""

import base64
import copy
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image
from support.helpers import PORTRAIT, PORTRAIT_FACE, build_covered_mask
from support.media import SMALL_PORTRAIT, decode_images, load_detector, read_records, write_clip

import facetrain
from facetrain.core.boxes import compute_iou
from facetrain.core.image_io import decode_image, read_image, write_image

GROUP = np.hstack([SMALL_PORTRAIT] * 2)
NOISE = np.random.default_rng(0).integers(1, 256, (120, 160, 3), np.uint8)
BOX = [50, 30, 100, 90]
FACE = facetrain.Detections(np.array([BOX], np.float32), np.ones(1, np.float32))


def write_records(records, path="edited.jsonl"):
    """With a byte-order mark, CRLF and blank lines."""
    Path(path).write_bytes(("\ufeff" + "\r\n\r\n".join(map(json.dumps, records))).encode())
    return path


@pytest.mark.parametrize("shape", ["box", "ellipse"])
@pytest.mark.parametrize("style", ["blur", "mosaic", "solid"])
def test_every_style_and_shape_replaces_the_whole_box(style, shape):
    actual = facetrain.blur(NOISE, FACE, style=style, shape=shape)
    is_changed, face = (actual != NOISE).any(axis=2), actual[30:90, 50:100]
    assert is_changed[30:90, 50:100].all() and face.std() < 12
    assert is_changed.sum() / (81 * 97) == pytest.approx(1 if shape == "box" else np.pi / 4, abs=0.02)
    color_count = len(np.unique(face.reshape(-1, 3), axis=0))
    assert {"solid": not face.any(), "mosaic": 4 <= color_count <= 20, "blur": color_count > 50}[style]


def test_an_edited_record_uncovers_one_face_and_covers_an_added_box(command, monkeypatch):
    write_image(Path("a.png"), GROUP)
    command("detect", "a.png", "--blur")
    (record,), expected = read_records(), read_image(Path("output/detect/blurred/a.png"))
    monkeypatch.setattr("facetrain.cli.detect.load", lambda *_, **__: pytest.fail("a detector was loaded"))
    command("detect", "a.png", "--blur", "--labels", "output/detect/detections.jsonl", "--output", "same")
    assert build_covered_mask(read_records("same")[0])[build_covered_mask(record)].all()
    assert read_records("same")[0]["faces"] == record["faces"] and len(record["faces"]) == 2

    record["faces"] = [face for face in record["faces"] if face["box"][0] > 128] + [{"box": [10, 120, 30, 140]}]
    record["blurred"] = [region for region in record["blurred"] if region[0] > 128]
    path = write_records([record], "output/detect/detections.jsonl")
    assert "delete it from both" in command("detect", "a.png", "--blur", "--labels", path).out
    actual = read_image(Path("output/detect/blurred/a.png"))
    assert (actual == GROUP)[:110, :128].all() and (actual != GROUP)[120:140, 10:30].mean() > 0.8
    assert np.abs(actual[:, 128:].astype(int) - expected[:, 128:]).mean() < 1


def test_dataset_labels_are_rendered_with_their_classes_and_an_unlabeled_image_gets_no_copy(command):
    for name in ("a", "unlabeled", "resized"):
        write_image(Path(f"images/{name}.png"), NOISE)
    coco = {
        "images": [{"id": 1, "file_name": "a.png"}, {"id": 2, "file_name": "resized.png", "width": 80, "height": 70}],
        "annotations": [
            {"id": i, "image_id": i, "category_id": 3 - i, "bbox": [50, 30, 20 + 30 * (2 - i), 60]} for i in (1, 2)
        ],
        "categories": [{"id": 1, "name": "mask"}, {"id": 2, "name": "no_mask"}],
    }
    Path("labels.json").write_text(json.dumps(coco))
    options = "--blur", "--blur_style", "solid", "--blur_shape", "ellipse", "--draw"
    printed = command("detect", "images", "--labels", "labels.json", *options, status=1)
    assert "unlabeled.png" in printed.err and "resized.png" in printed.err
    assert read_records()[0]["faces"] == [{"box": BOX, "score": 1, "class": "no_mask"}]
    (copy_path,) = Path("output/detect/blurred").iterdir()
    np.testing.assert_array_equal(read_image(copy_path), facetrain.blur(NOISE, FACE, style="solid", shape="ellipse"))
    face = replace(FACE, class_ids=np.array([1]))
    drawn = read_image(Path("output/detect/drawn/a.png"))
    assert (drawn == facetrain.draw(NOISE, face, ["mask", "no_mask"])).all()
    assert (drawn != facetrain.draw(NOISE, face))[:30].any()


def test_the_class_names_of_a_detector_reach_the_records():
    detector = copy.copy(load_detector())
    detector.class_names = "mask", "no_mask"
    detector.detect = lambda _: replace(FACE, class_ids=np.array([1]))
    SMALL_PORTRAIT.save("a.png")
    facetrain.detect_files(detector, "a.png", "out")
    assert read_records("out")[0]["faces"] == [{"box": BOX, "score": 1, "class": "no_mask"}]


def test_a_video_is_rendered_from_records_and_a_missing_frame_leaves_no_copy():
    records = [{"path": "a.mp4", "frame": index, "faces": [{"box": BOX, "track_id": 7}][:index]} for index in range(3)]
    options = {"blur": True, "blur_style": "solid", "mute": True, "labels": write_records(records)}
    assert not facetrain.detect_files(None, write_clip("a.mp4", 3), "out", **options).failed
    assert [image[30:90, 50:100].max() < 8 for image in decode_images("out/blurred/a.mp4")] == [False, True, True]
    assert read_records("out")[2]["faces"][0]["track_id"] == 7
    with av.open("out/blurred/a.mp4") as container:
        assert not container.streams.audio
    write_records(records[:2])
    assert "frame 2 of a.mp4" in facetrain.detect_files(None, "a.mp4", "short", **options).failed["a.mp4"]
    assert not list(Path("short/blurred").iterdir())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"path": "a.png", "faces": [],}', "edited.jsonl:2 is not a valid record"),
        ('{"path": "a.png"}', "'faces' is missing"),
        ('{"path": "a.png", "faces": [{"box": [50, 50, 20, 20]}]}', "x1 < x2"),
        ('{"path": "./b.png", "faces": []}', "same path and frame"),
    ],
)
def test_an_invalid_record_is_refused_with_its_line_number(line, message, run_failing_command):
    SMALL_PORTRAIT.save("a.png")
    Path("edited.jsonl").write_text(f'{{"path": "b.png", "faces": []}}\n{line}')
    assert message in run_failing_command("detect", "a.png", "--blur", "--labels", "edited.jsonl")


def test_the_contact_sheet_shows_each_region_once_and_escapes_names():
    Image.fromarray(GROUP).save("<b>.png")
    sources = ["<b>.png", write_clip("a.mp4", 4)]
    facetrain.detect_files(load_detector(), sources, "out", blur=True, contact_sheet=True)
    page, (image_record, frame_record, *_) = Path("out/contact_sheet.html").read_text(), read_records("out")
    assert "<h2>&lt;b&gt;.png</h2>" in page
    expected = [*map(str, image_record["blurred"]), *(f"frame 0<br>{region}" for region in frame_record["blurred"])]
    assert re.findall("<figcaption>(.*?)</figcaption>", page) == expected
    thumbnails = [decode_image(base64.b64decode(content)) for content in re.findall('base64,(.*?)"', page)]
    assert sum(map(len, load_detector()(thumbnails))) >= 3


def test_a_mask_follows_its_box_when_clipped_and_mirrored():
    mask = np.zeros((1, 28, 28), np.float32)
    mask[:, :14, 7:21] = 1
    face = facetrain.Detections(np.array([[-28, 4, 28, 60]], np.float32), np.ones(1), masks=mask)
    expected = np.zeros((64, 64), bool)
    expected[4:32, :14] = True
    for faces, step in (
        (face, 1),
        (face.clip_to_image(64, 64), 1),
        (face.clip_to_image(64, 64).flip_horizontally(64), -1),
    ):
        is_tinted = facetrain.draw(np.zeros((64, 64, 3), np.uint8), faces).any(axis=2)[:, ::step]
        np.testing.assert_array_equal(is_tinted[8:56, 3:25], expected[8:56, 3:25])


@pytest.mark.parametrize("label_format", ["voc", "coco", "yolo", "cvat", "labelme"])
def test_original_images_are_rendered_from_the_labels_of_their_copies(label_format, command):
    Path("photos").mkdir()
    shutil.copy(PORTRAIT, "photos/a.jpg")
    command("label", "photos", "--format", label_format, "--output", "labeled")
    command("detect", "photos", "--blur", "--labels", "labeled")
    (record,) = read_records()
    assert compute_iou(np.array([face["box"] for face in record["faces"]]), PORTRAIT_FACE).item() > 0.6
    Path("photos/a.jpg").write_bytes(PORTRAIT.read_bytes()[:-3] + b"\0\xff\xd9")  # the same size, other content
    assert "no valid entry" in command("detect", "photos", "--blur", "--labels", "labeled", status=1).err
