"""CVAT's shapes, COCO's ids, and labels of images with an EXIF orientation."""

import json
from itertools import product

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from support import label_files
from support.label_files import HEIGHT, WIDTH, create_images, write_flat_dataset, write_text

from facetrain import FacetrainError
from facetrain.datasets.formats.coco import Coco
from facetrain.datasets.formats.cvat import Cvat
from facetrain.datasets.formats.registry import DIRECTORY_FORMATS
from facetrain.datasets.formats.yolo import Yolo
from facetrain.datasets.validation import filter_valid_samples

IMAGES = create_images(["0.jpg", "1.jpg", "2.jpg"])
BOX = '<box label="face" xtl="10" ytl="20" xbr="50" ybr="60" group_id="1"/>'


def create_cvat_dataset(root, shapes, **options):
    label_files.write_images(root, IMAGES[:2])
    images = f'<image name="0.jpg">{shapes}</image><image name="1.jpg">{BOX}</image>'
    write_text(root / "annotations.xml", f"<annotations>{images}</annotations>")
    return Cvat(root, **options)


def compute_mask_box(mask):
    x, y, width, height = cv2.boundingRect(mask)
    return [x, y, x + width, y + height]


@pytest.mark.parametrize("rotation", [0, 30, 90, 200])
def test_cvat_ellipse_gives_the_box_of_its_drawing(rotation, tmp_path):
    shape = f'<ellipse label="face" cx="80" cy="48" rx="20" ry="35" rotation="{rotation}"/>'
    drawing = cv2.ellipse(np.zeros((10 * HEIGHT, 10 * WIDTH), np.uint8), (800, 480), (200, 350), rotation, 0, 360, 1)
    (box,) = create_cvat_dataset(tmp_path, shape).read_splits()[0][0].boxes
    np.testing.assert_allclose(box * 10, compute_mask_box(drawing), atol=2)


@pytest.mark.parametrize(
    ("rle", "expected"),
    [
        ("0, 24", [30, 40, 36, 44]),  # all of the 6 x 4 rectangle
        ("7, 2, 5, 3, 7", [31, 41, 35, 43]),  # columns 1-2 of row 1, and 2-4 of row 2
        ("11, 2, 11", [30, 41, 36, 43]),  # the end of row 1, and the start of row 2
    ],
)
def test_cvat_mask_gives_the_box_of_its_pixels(rle, expected, tmp_path):
    shape = f'<mask label="face" rle="{rle}" left="30" top="40" width="6" height="4"/>'
    assert create_cvat_dataset(tmp_path, shape).read_splits()[0][0].boxes.tolist() == [expected]


def test_cvat_cuboid_is_a_face_and_an_outline_grouped_with_its_box_is_not_another(tmp_path):
    corners = {"tl": (70, 10), "bl": (70, 40), "tr": (90, 10), "br": (90, 40)}
    coordinates = " ".join(
        f'x{name}{face}="{x + 5 * face}" y{name}{face}="{y}"' for name, (x, y) in corners.items() for face in (1, 2)
    )
    shapes = f'{BOX}<ellipse label="face" cx="30" cy="40" rx="9" ry="9" group_id="1"/><cuboid {coordinates}/>'
    assert create_cvat_dataset(tmp_path, shapes).read_splits()[0][0].boxes.tolist() == [
        [10, 20, 50, 60],
        [75, 10, 100, 40],
    ]


@pytest.mark.parametrize(
    "shape",
    [
        '<mask label="other" rle="24" left="0" top="0" width="6" height="4"/>',
        '<ellipse label="other" cx="5" cy="5" rx="4"/>',
        '<polyline label="other" points="1,1;9,9"/>',
    ],
)
def test_cvat_shape_without_a_box_is_not_learned_as_background(shape, tmp_path):
    dataset = create_cvat_dataset(tmp_path, shape)
    assert [sample.name for sample in dataset.read_splits()[0]] == ["1.jpg"]
    (problem,) = dataset.problems
    assert "annotations.xml:1" in problem


@pytest.mark.parametrize("convert", [float, lambda value: str(float(value))])
def test_coco_ids_match_by_value(convert, tmp_path):
    path = write_flat_dataset("coco", tmp_path, IMAGES) / "annotations/instances_default.json"
    content = json.loads(path.read_text())
    for entry in content["annotations"]:
        entry |= {key: convert(entry[key]) for key in ("image_id", "category_id")}
    write_text(path, json.dumps(content))
    dataset = Coco(tmp_path, classes="mask")
    assert [len(sample.boxes) for sample in dataset.read_splits()[0]] == [
        image.labels.count("mask") for image in IMAGES
    ]
    assert dataset.problems == [] and json.dumps(dataset.face_category_id) == "0"


@pytest.mark.parametrize("vertex_count", [5, 200])
@pytest.mark.parametrize("data", ["coco", "yolo", "cvat", "labelme"])
def test_polygon_is_aligned_with_its_box_and_has_64_vertices(data, vertex_count, tmp_path):
    angles = np.linspace(0, 2 * np.pi, vertex_count, endpoint=False)
    polygon = np.stack([100 + 30 * np.cos(angles), 50 + 20 * np.sin(angles)], axis=1).round(2)
    label_files.write_images(tmp_path, IMAGES[:1])
    if data == "coco":
        box = {"image_id": 0, "bbox": [70, 30, 60, 40]}
        annotations = [
            box | {"segmentation": parts} for parts in ({"counts": "a"}, [[0, 0, 1, 0, 1, 1], [*polygon.flat]])
        ]
        write_text(
            tmp_path / "a.json", json.dumps({"images": [{"id": 0, "file_name": "0.jpg"}], "annotations": annotations})
        )
    elif data == "yolo":
        write_text(tmp_path / "0.txt", "0 0.2 0.4 0.2 0.4\n0 " + " ".join(map(str, (polygon / (WIDTH, HEIGHT)).flat)))
    elif data == "cvat":
        create_cvat_dataset(
            tmp_path, f'{BOX}<polygon label="face" points="{";".join(f"{x},{y}" for x, y in polygon)}"/>'
        )
    else:
        rectangle = {"label": "face", "shape_type": "rectangle", "points": [[10, 20], [50, 60]]}
        write_text(
            tmp_path / "0.json", json.dumps({"shapes": [rectangle, {"label": "face", "points": polygon.tolist()}]})
        )
    sample = DIRECTORY_FORMATS[data](tmp_path).read_splits()[0][0]
    assert sample.polygons.shape == (2, 64, 2) and np.isnan(sample.polygons[0]).all()
    (actual,) = sample.select(np.array([1])).polygons
    assert cv2.contourArea(actual) == pytest.approx(cv2.contourArea(polygon.astype(np.float32)), rel=0.01)
    assert np.abs(actual[:, None] - polygon).sum(axis=2).min(axis=1).max() < 0.01


def test_coco_face_category_is_not_roboflows_empty_supercategory(tmp_path):
    write_flat_dataset("coco", tmp_path, [image._replace(labels=["bare"] * len(image.labels)) for image in IMAGES])
    dataset = Coco(tmp_path)
    dataset.read_splits()
    assert dataset.face_category_id == label_files.CLASS_NAMES.index("bare") == 1


def write_oriented_dataset(data, root, orientation):
    """Label the stored pixels of an image that is black but for its face and its nose. Return it as displayed."""
    image = label_files.LabeledImage(
        "0.png", np.array([[20, 10, 60, 70]]), (label_files.LANDMARK_TEMPLATE * (40, 60) + (20, 10))[None], ["mask"]
    )
    write_flat_dataset(data, root, [image])
    if data == "yolo":
        label_files.write_yolo(root / "labels", [image], "pose")
    pixels, exif = np.zeros((HEIGHT, WIDTH), np.uint8), Image.Exif()
    pixels[10:70, 20:60], pixels[42:44, 39:41], exif[ExifTags.Base.Orientation] = 100, 255, orientation
    Image.fromarray(pixels).save(root / "images/0.png", exif=exif)
    return np.asarray(ImageOps.exif_transpose(Image.open(root / "images/0.png")))


@pytest.mark.parametrize(
    ("data", "orientation"), [*product(["coco", "yolo"], [1, 2, 3, 4, 5, 7, 8]), *product(DIRECTORY_FORMATS, [6])]
)
def test_stored_labels_move_with_the_pixels(data, orientation, tmp_path):
    displayed = write_oriented_dataset(data, tmp_path, orientation)
    dataset = DIRECTORY_FORMATS[data](tmp_path, label_orientation="stored")
    (sample,), problems = filter_valid_samples(dataset.read_splits()[0])
    np.testing.assert_allclose(sample.boxes, [compute_mask_box(displayed)], atol=0.01)
    assert problems == [] and "EXIF" not in str(dataset.notes)
    if data not in ("voc", "csv", "open_images"):
        np.testing.assert_allclose(
            sample.landmarks[0, 2], np.argwhere(displayed == 255).mean(axis=0)[::-1] + 0.5, 0, 0.01
        )


@pytest.mark.parametrize("suffix", [".jpg", ".tif", ".webp"])
def test_stored_labels_move_in_other_image_formats(suffix, tmp_path):
    displayed = write_oriented_dataset("yolo", tmp_path, 6)
    with Image.open(path := tmp_path / "images/0.png") as image:
        image.save(path.with_suffix(suffix), exif=image.getexif())
    path.unlink()
    (sample,), _ = filter_valid_samples(Yolo(tmp_path, label_orientation="stored").read_splits()[0])
    np.testing.assert_allclose(sample.boxes, [compute_mask_box(displayed)], atol=0.01)


@pytest.mark.parametrize(("data", "orientation"), [("yolo", 6), ("yolo", 3), ("voc", 3)])
def test_ambiguous_orientation_is_reported_until_it_is_set(data, orientation, tmp_path):
    height, width = write_oriented_dataset(data, tmp_path, orientation).shape
    expected = np.array([[20, 10, 60, 70]]) / ((WIDTH, HEIGHT) * 2) * ((width, height) * 2)
    for label_orientation in (None, "displayed"):
        dataset = DIRECTORY_FORMATS[data](tmp_path, label_orientation=label_orientation)
        np.testing.assert_allclose(dataset.read_splits()[0][0].boxes, expected, atol=0.01)
        is_reported = "EXIF" in dataset.notes[-1] and "data.label_orientation=stored" in dataset.notes[-1]
        assert is_reported == (label_orientation is None)
    with pytest.raises(FacetrainError, match="displayed or stored, got 'raw'"):
        Yolo(tmp_path, label_orientation="raw")
