"""`facetrain label`, and reading its result back."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image
from pycocotools.coco import COCO
from support.helpers import PORTRAIT, PORTRAIT_FACE, compute_reference_iou, read_directory_contents

from facetrain import FacetrainError, load
from facetrain.core.detections import Detections
from facetrain.core.image_io import read_image
from facetrain.datasets.formats.registry import DIRECTORY_FORMATS, detect_formats
from facetrain.datasets.writers import LABEL_WRITERS
from facetrain.labeling import auto_label, label_images

CLASS_NAMES = ("no mask: <é&>", "mask")
BOXES = np.array([[2.25, 3.5, 20, 24], [22, 4, 38.75, 28], [1, 1, 9, 9]], np.float32)
LANDMARKS = BOXES[:, None, :2] + np.array([[2, 2], [6, 2], [4, 4], [3, 6], [5, 6.5]], np.float32)


class FixedDetector:
    """Detects `BOXES`, with the scores that an image's first pixel gives in percent."""

    threshold, workers, class_names = 0.5, 2, CLASS_NAMES

    def at_threshold(self, threshold):
        assert threshold == 0.25
        detector = FixedDetector()
        detector.threshold = threshold
        return detector

    def detect(self, image):
        faces = Detections(BOXES, image[0, 0] / np.float32(100), LANDMARKS, class_ids=np.array([1, 0, 0]))
        return faces[faces.scores >= self.threshold]


@pytest.fixture
def fixed_detector(monkeypatch):
    monkeypatch.setattr(auto_label, "load", lambda *_, **__: FixedDetector())


def write_input(name, scores=(90, 80, 30)):
    (path := Path("input", name)).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (40, 30), scores).save(path)


@pytest.mark.parametrize("label_format", LABEL_WRITERS)
def test_labels_read_back_unchanged(label_format, fixed_detector):
    for name in ("a.png", "A.bmp", "more/a.png", "more/images/a.png", "=é <&> 1.2.png", "classes.png"):
        write_input(name)
    write_input("empty.png", (0, 0, 0))
    label_images("input", "output", label_format)
    root = Path("output").rename("moved")
    shutil.rmtree("input")
    assert detect_formats(root)[0] == label_format and "Model-labelled" in (root / "README.txt").read_text()
    dataset = DIRECTORY_FORMATS[label_format](root, multi_class=True)
    samples, val = dataset.read_splits()
    assert (len(samples), val, dataset.problems) == (7, None, [])
    for sample in samples:
        count = 0 if sample.path.name == "empty.png" else 2
        np.testing.assert_allclose(sample.boxes, BOXES[:count], atol=0.01)
        np.testing.assert_allclose(
            sample.landmarks, LANDMARKS[:count] * (np.nan if label_format == "voc" else 1), atol=0.01
        )
        assert [sample.class_names[class_id] for class_id in sample.class_ids] == [*CLASS_NAMES[::-1]][:count]


def test_pycocotools_reads_the_coco_file(fixed_detector):
    write_input("a.png")
    label_images("input", "output", "coco")
    coco = COCO("output/annotations/instances_default.json")
    (image,), (first, second) = coco.imgs.values(), coco.anns.values()
    assert Path("output/images", image["file_name"]).read_bytes() == Path("input/a.png").read_bytes()
    assert first["bbox"] == [2.25, 3.5, 17.75, 20.5] and coco.cats[first["category_id"]]["name"] == "mask"
    assert second["keypoints"][:6] == [24, 6, 2, 28, 6, 2]


def test_yolo_rows_without_landmarks_have_five_fields(fixed_detector, command):
    write_input("a.png", (90, 0, 0))
    command("label", "input", "--output", "output", "--format", "yolo", "--no_landmarks")
    assert Path("output/labels/a.txt").read_text() == "1 0.278125 0.458333 0.443750 0.683333\n"
    assert "kpt_shape" not in Path("output/data.yaml").read_text()


def test_review_list_starts_with_scores_near_the_threshold(fixed_detector, command):
    for name, scores in {"certain": (100, 95, 0), "empty": (0, 0, 0), "uncertain": (100, 55, 45)}.items():
        write_input(f"{name}.png", scores)
    printed = command("label", "input", "--output", "output").out
    assert list(csv.reader(Path("output/review.csv").read_text().splitlines()))[1:] == [
        ["images/uncertain.png", "2", "1", "1.7"],
        ["images/empty.png", "0", "0", "1.0"],
        ["images/certain.png", "2", "0", "0.1"],
    ]
    assert "Model-labelled" in printed and printed.index("/uncertain.png") < printed.index("/certain.png")


def test_existing_labels_are_never_replaced_or_labeled_again(fixed_detector, run_failing_command):
    write_input("a.png")
    label_images("input", "input/first", "yolo")
    Path("input/first/labels/a.txt").write_text("edited")
    before = read_directory_contents(Path("input"))
    assert "never replaced" in run_failing_command("label", "input", "--output", "input/first")
    assert read_directory_contents(Path("input")) == before
    assert [entry.image for entry in label_images("input", "second").review] == ["images/a.png"]


def test_unreadable_image_is_reported_and_skipped(fixed_detector, command):
    write_input("a.png")
    Path("input/b.jpg").write_text("not an image")
    with pytest.raises(FacetrainError, match=r"no image could be read.*b\.jpg"):
        label_images("input/b.jpg", "output")
    assert not Path("output").exists()
    assert "b.jpg" in command("label", "input", "--output", "output", status=1).err
    assert [path.name for path in Path("output/images").iterdir()] == ["a.png"]


def test_rotated_photograph_is_saved_upright_with_the_bundled_models_face():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    with Image.open(PORTRAIT) as image:
        image.transpose(Image.Transpose.ROTATE_90).save("portrait.jpg", exif=exif)
    label_images("portrait.jpg", "output", "labelme", "kestrel")
    with Image.open("output/images/portrait.jpg") as image:
        assert image.size == read_image(PORTRAIT).shape[1::-1] and not image.getexif()
    rectangle, *points = json.loads(Path("output/images/portrait.json").read_text())["shapes"]
    box = np.ravel(rectangle["points"])
    assert len(points) == 5 and compute_reference_iou(box, PORTRAIT_FACE[0]) > 0.7
    np.testing.assert_allclose([box], load("kestrel")("output/images/portrait.jpg").boxes, atol=0.5)
