"""The variants of CSV, Label Studio, LabelMe and Open Images files."""

import json

import numpy as np
import pytest
from support.label_files import (
    HEIGHT,
    WIDTH,
    create_images,
    create_label_studio_result,
    format_csv,
    write_images,
    write_text,
)

from facetrain import FacetrainError
from facetrain.core.parsing import iterate_json_items
from facetrain.datasets.formats.registry import DIRECTORY_FORMATS, detect_formats

BOX = [16, 24, 56, 72]
VIA_HEADER = ["#filename", "file_size", "region_count", "region_id", "region_shape_attributes", "region_attributes"]
RECTANGLE = create_label_studio_result("rectanglelabels", "face", x=10, y=25, width=25, height=50)


@pytest.fixture
def read_dataset(tmp_path):
    """Return a function that writes label files beside `a.jpg`, and returns the data set and its samples."""
    write_images(tmp_path, create_images(["a.jpg"]))

    def read(data, files, **options):
        for name, content in files.items():
            write_text(tmp_path / name, content if isinstance(content, str) else json.dumps(content))
        dataset = DIRECTORY_FORMATS[data](tmp_path, **options)
        return dataset, dataset.select_split("all")

    return read


@pytest.mark.parametrize(
    "text",
    [
        "image_name,width,height,x0,y0,x1,y1\na.jpg,160,96,16,24,56,72",
        "YMax,XMax,YMin,XMin,File Name\n72,56,24,16,C:\\old\\A.JPG",
        ",image_id,x1,x2,y1,y2\n0,a,16,56,24,72",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height\nf,16,24,40,48,a.jpg,160,96",
        "face,16,24,40,48,a.jpg,160,96",
        "a.jpg,16,24,56,72,face",
        "path, x, y, width, height\na.jpg, 16, 24, 40, 48",
        "image,x_center,y_center,w,h\na.jpg,0.225,0.5,0.25,0.5",
        "\ufefffilename;xmin;ymin;xmax;ymax\r\n;;;;\r\na.jpg;0,1;0,25;0,35;0,75\r\n",
        'sep=|\n"filename"|"left"|"top"|"right"|"bottom"\n"a.jpg"|"16"|"24"|"56"|"72"',
        "filename\txmin\tymin\txmax\tymax\ra.jpg\t16\t24\t56\t72\r",
        *(
            format_csv([VIA_HEADER, ["a.jpg", 9, 1, 0, json.dumps(geometry), '{"type":"face"}']])
            for geometry in (
                {"name": "rect", "x": 16, "y": 24, "width": 40, "height": 48},
                {"name": "ellipse", "cx": 36, "cy": 48, "rx": 24, "ry": 20, "theta": np.pi / 2},
                {"name": "polygon", "all_points_x": [16, 56, 30], "all_points_y": [24, 30, 72]},
            )
        ),
    ],
    ids=range(14),
)
def test_csv_variants_give_the_same_box(text, read_dataset):
    dataset, (sample,) = read_dataset("csv", {"labels.csv": text, "scores.csv": "epoch,loss\n1,2"})
    np.testing.assert_allclose(sample.boxes, [BOX], atol=1e-4)
    assert dataset.problems == [] and sample.size == (WIDTH, HEIGHT)


def test_csv_columns_that_contradict_their_names_are_read_by_position(read_dataset):
    boxes = [[x, 30, x + 20, 60] for x in range(0, 100, 4)]
    text = format_csv([["name", "x1", "x2", "y1", "y2", "classname"], *(["a.jpg", *box, "mask"] for box in boxes)])
    dataset, (sample,) = read_dataset("csv", {"train.csv": text})
    assert sample.boxes.tolist() == boxes and "contradict" in dataset.notes[0]


def test_csv_split_column_defines_the_splits(read_dataset, tmp_path):
    write_images(tmp_path, create_images(["b.jpg"]))
    dataset, _ = read_dataset("csv", {"labels.csv": "image,split,x,y,w,h\na.jpg,val,1,1,9,9\nb.jpg,train,1,1,9,9"})
    assert [[sample.name for sample in samples] for samples in dataset.read_splits()] == [["b.jpg"], ["a.jpg"]]


def test_csv_error_names_the_actual_and_the_expected_columns(read_dataset):
    with pytest.raises(FacetrainError, match=r"labels\.csv has the columns image, region.*xmin, ymin"):
        read_dataset("csv", {"labels.csv": "image,region\na.jpg,1"})


@pytest.mark.parametrize(
    "url",
    ["/data/upload/3/0a1b2c3d-a.jpg", "/data/local-files/?d=set%5Ca.jpg", "s3://bucket/%61.jpg?X-Amz-Signature=1"],
)
def test_label_studio_urls_match_the_image(url, read_dataset):
    task = {"data": {"image": url}, "annotations": [{"result": [RECTANGLE]}]}
    np.testing.assert_allclose(read_dataset("label_studio", {"export.json": [task]})[1][0].boxes, [BOX])


@pytest.mark.parametrize(
    ("results", "expected_box"),
    [
        # 40 x 48 pixels at (80, 24), rotated clockwise about that corner
        ([{"value": {"x": 50, "y": 25, "width": 25, "height": 50, "rotation": 90, "labels": ["a"]}}], [32, 24, 80, 64]),
        ([{"value": {"x": 22.5, "y": 50, "radiusX": 12.5, "radiusY": 25, "ellipselabels": ["a"]}}], BOX),
        ([{"value": {"points": [[10, 25], [35, 30], [20, 75]], "polygonlabels": ["a"]}}], BOX),
        (
            [
                {"id": "r", "type": "rectangle", "value": {"x": 10, "y": 25, "width": 25, "height": 50}},
                {"id": "r", "value": {"x": 10, "y": 25, "width": 25, "height": 50, "labels": ["a"]}},
                {"id": "c", "value": {"choices": ["indoors"]}},
                {"type": "relation", "from_id": "r", "to_id": "r"},
            ],
            BOX,
        ),
    ],
)
def test_label_studio_region_gives_its_bounding_box(results, expected_box, read_dataset):
    task = {"data": {"image": "a.jpg"}, "annotations": [{"result": results}]}
    _, (sample,) = read_dataset("label_studio", {"export.json": [task]}, multi_class=True)
    np.testing.assert_allclose(sample.boxes, [expected_box], atol=1e-4)
    assert sample.class_names == ("a",)


def test_label_studio_reads_the_ground_truth_and_no_skipped_task_or_prediction(read_dataset, tmp_path):
    write_images(tmp_path, create_images(["b.jpg", "c.jpg"]))
    tasks = [
        {"data": {"image": "a.jpg"}, "annotations": [{"result": [RECTANGLE], "ground_truth": True}, {"result": []}]},
        {"data": {"image": "b.jpg"}, "annotations": [{"result": [], "was_cancelled": True}]},
        {"data": {"image": "c.jpg"}, "annotations": [], "predictions": [{"result": [RECTANGLE]}]},
    ]
    dataset, (sample,) = read_dataset("label_studio", {"export.json": tasks})
    assert (sample.name, len(sample.boxes), len(dataset.problems)) == ("a.jpg", 1, 2)


@pytest.mark.parametrize(
    "shapes",
    [
        [{"shape_type": "rectangle", "points": [[16, 24], [56, 24], [56, 72], [16, 72]]}],
        [{"shape_type": "oriented_rectangle", "points": [[36, 24], [56, 48], [36, 72], [16, 48]]}],
        [
            {"points": [[16, 24], [30, 24], [30, 30]], "group_id": 0},
            {"points": [[56, 72], [40, 60], [40, 72]], "group_id": 0},
        ],
        [{"shape_type": "circle", "points": [[36, y], [36 + 12, y + 16]], "group_id": 1} for y in (44, 52)],
    ],
)
def test_labelme_shapes_of_one_object_give_one_box(shapes, read_dataset):
    content = {
        "shapes": [shape | {"label": "face", "flags": {"Ignore": True}} for shape in shapes],
        "imagePath": "a.jpg",
    }
    _, (sample,) = read_dataset("labelme", {"renamed.json": content})
    assert sample.boxes.tolist() == [BOX] and sample.ignore.tolist() == [True]


def test_open_images_defaults_to_human_faces_and_ignores_groups(read_dataset, tmp_path):
    write_images(tmp_path, create_images(["b.jpg"]))
    rows = ["a,/m/0dzct,0.1,0.35,0.25,0.75,0", "a,/m/0dzct,0,1,0,1,1", "a,/m/01g317,0,1,0,1,0", "b,/m/01g317,0,1,0,1,0"]
    files = {
        "boxes.csv": "\n".join(["ImageID,LabelName,XMin,XMax,YMin,YMax,IsGroupOf", *rows]),
        "Label/a.txt": "Human face 16 24 56 72\n",
    }
    dataset, (sample,) = read_dataset("open_images", files)
    assert sample.boxes.tolist() == [BOX, [0, 0, WIDTH, HEIGHT]] and sample.ignore.tolist() == [False, True]
    (problem,) = dataset.problems
    assert "b.jpg" in problem and detect_formats(tmp_path)[0] == "open_images"


def test_oid_toolkit_rows_of_a_repeated_download_are_read_once(read_dataset):
    _, (sample,) = read_dataset("open_images", {"Label/a.txt": "Human_face 16.0 24.0 56.0 72.0\nMan 0 0 9 9\n" * 2})
    assert sample.boxes.tolist() == [BOX]


@pytest.mark.parametrize("text", ["[]", " [ ] ", '[1, {"a": [2]}\n,"]"]\n', "[1,]", "[1 2]", "[1] 2", "[1", "[", ""])
def test_json_items_are_those_of_the_standard_parser(text, tmp_path):
    write_text(path := tmp_path / "a.json", text)
    try:
        expected = json.loads(text)
    except ValueError:
        with pytest.raises(FacetrainError, match="not valid JSON"):
            list(iterate_json_items(path))
    else:
        assert list(iterate_json_items(path)) == expected
