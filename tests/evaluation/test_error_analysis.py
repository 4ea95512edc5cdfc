"""Operating points, recall by group, the confusion matrix, landmark error and the report."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import norm
from support.helpers import read_metrics
from support.label_files import create_images, write_flat_dataset
from support.scoring import write_coco_predictions, write_coco_set

import facetrain
from facetrain import Detections, FacetrainError
from facetrain.core.sample import Sample, create_missing_landmarks
from facetrain.evaluation.metrics.intervals import compute_recall_interval
from facetrain.evaluation.metrics.landmarks import compute_landmark_metrics, explain_missing_landmark_metrics
from facetrain.evaluation.predictions import Predictions
from facetrain.evaluation.reporting.error_analysis import ErrorAnalysis

pytestmark = pytest.mark.usefixtures("skip_plots")

BOXES = np.float32([[0, 0, 10, 10], [20, 0, 30, 40], [40, 0, 50, 10], [60, 0, 70, 10], [80, 0, 99, 19]])
ROWS = np.array(
    [
        [0, 0, 10, 10, 0.9],  # face 0
        [0, 0, 10, 9, 0.8],  # a duplicate
        [20, 0, 10, 40, 0.7],  # face 1
        [82, 2, 9, 9, 0.6],  # in the ignored region
        [0, 50, 9, 9, 0.5],  # background
        [40, 0, 10, 10, 0.4],  # face 2
    ]
)


def create_sample(**fields):
    return Sample("a", Path("a"), BOXES, create_missing_landmarks(5), np.arange(5) == 4, **fields)


def summarize_groups(groups):
    return {name: (group["faces"], group["recall"]) for name, group in groups.items()}


def test_operating_point_has_the_highest_recall_at_a_precision():
    analysis = ErrorAnalysis.match([create_sample()], Predictions([ROWS]))
    assert analysis.find_precision_point(0.9) == (0.9, 1, 0.25, 0)
    assert analysis.find_precision_point(0.65) == (0.7, 2 / 3, 0.5, 1)
    assert analysis.find_precision_point(0.6) == analysis.find_best_f1_point() == (0.4, 0.6, 0.75, 2)


def test_recall_is_grouped_by_height_and_by_wider_attribute():
    sample = create_sample(attributes={"blur": np.float32([2, 0, 2, 0, 1])})
    recalls = ErrorAnalysis.match([sample], Predictions([ROWS])).compute_group_recalls(0.7, {})
    assert {attribute: summarize_groups(groups) for attribute, groups in recalls.items()} == {
        "height in pixels": {"under 16": (3, 1 / 3), "32 to 64": (1, 1)},
        "blur": {"clear": (2, 0.5), "heavy": (2, 0.5)},
    }


def test_confusion_matrix_matches_classes_by_name():
    sample = create_sample(class_ids=np.array([0, 1, 1, 2, 0]), class_names=("bare", "mask", "veil"))
    predictions = Predictions([ROWS], [np.array([2, 0, 1, 0, 2, 0])], ("Mask", "helmet", "bare"))
    matrix = ErrorAnalysis.match([sample], predictions).compute_confusion_matrix(0.45)
    assert matrix["classes"] == ["bare", "mask", "veil", "helmet"]
    assert matrix["counts"] == [[1, 0, 0, 0, 0], [0, 0, 0, 1, 1], [0, 0, 0, 0, 1], [0, 0, 0, 0, 0], [1, 1, 0, 0, 0]]


def test_recall_interval_of_independent_faces_is_wilsons():
    """Newcombe (1998) gives .2553 to .3662 for 81 of 263."""
    assert compute_recall_interval(np.arange(263) < 81, np.arange(263)) == pytest.approx((0.2553, 0.3662), abs=5e-4)


def test_recall_interval_covers_the_truth_when_faces_of_an_image_are_correlated():
    rng, image_indices = np.random.default_rng(0), np.repeat(np.arange(30), 20)
    covered_count = binomial_covered_count = 0
    for _ in range(400):
        is_detected = rng.random(600) < rng.beta(1.4, 0.6, 30)[image_indices]  # the mean is 0.7
        low, high = compute_recall_interval(is_detected, image_indices)
        covered_count += low <= 0.7 <= high
        binomial_covered_count += abs(is_detected.mean() - 0.7) <= norm.ppf(0.975) * np.sqrt(0.21 / 600)
    assert 370 <= covered_count <= 392 and binomial_covered_count < 260


def evaluate_groups(text, **arguments):
    """Of three faces in two images, the second is missed. An invalid box precedes them in the labels of `0.png`."""
    write_coco_set({0: [[1, 1, 0, 0, 0, 0], [2, 2, 20, 20, 0, 0], [30, 2, 20, 20, 0, 0]], 1: [[2, 2, 20, 20, 0, 0]]})
    Path("groups.csv").write_bytes(text.encode())
    predictions = write_coco_predictions([[0, 2, 2, 20, 20, 0.9], [0, 30, 2, 20, 20, 0.3], [1, 2, 2, 20, 20, 0.8]])
    arguments |= {"mode": "coco", "dataset_directory": "set", "recall_threshold": 0.5}
    return facetrain.evaluate_model(predictions=predictions, groups="groups.csv", **arguments)


@pytest.mark.parametrize(
    "text",
    [
        "image,face,age\n0.png,1,adult\n0.png,2,child\n1.png,0,adult\n",
        "\ufeffFace;File Name;age\r\n\r\n1;0.PNG; adult\r\n2.0;0.png;child\r\n0;D:\\set\\1.png;Adult\r\n",
        ",file,age,face\n0,images/0.png,adult,1\n1,images/0.png,child,2\n2,images/1.png,adult\n",
        "filename,xmin,ymin,xmax,ymax,age\n0.png,3,3,22,22,adult\n0.png,30,2,50,22,child\n1.png,2,2,22,22,adult\n",
    ],
    ids=["clean", "spreadsheet", "index column and short row", "boxes"],
)
def test_recall_is_grouped_by_the_labels_of_a_csv_file(text):
    recalls = evaluate_groups(text)["recall_by_group"]
    assert list(recalls) == ["height in pixels", "age"]
    assert summarize_groups(recalls["age"]) == {"adult": (2, 1), "child": (1, 0)}


def test_row_without_a_face_labels_the_whole_image():
    record = evaluate_groups("image,camera\n0.png,front\n7.png,rear\n")
    assert summarize_groups(record["recall_by_group"]["camera"]) == {"front": (2, 0.5)}
    assert "groups.csv: 1 of 2 rows match no scored face." in record["notes"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it needs `image`"),
        ("image,face\n0.png,0\n", "it needs `image`"),
        ("image,face,age\n1.png,1,adult\n", r"groups\.csv:2: face is 1, and 1\.png has 1 faces; count them from 0"),
        ("image,face,age\n1.png,left,adult\n", r"groups\.csv:2: expected a face index"),
        ("image,age\n0.png,adult\n0.png,child\n", r"groups\.csv:3: age is 'child' .* 'adult'"),
        ("image,age\n9.png,adult\n", "no row of groups.csv matches"),
    ],
)
def test_invalid_groups_file_is_named(text, message):
    with pytest.raises(FacetrainError, match=message):
        evaluate_groups(text)


def test_landmark_errors_are_normalized_by_box_and_by_eye_distance():
    points = np.tile(np.float32([[10, 10], [30, 10], [20, 20], [12, 30], [28, 30]]), (3, 1, 1))
    boxes = np.float32([[0, 0, 40, 40], [100, 0, 150, 50], [200, 0, 240, 40]])
    detections = Detections(boxes[:2], np.float32([0.9, 0.8]), points[:2] + np.float32([3, 4]))  # 5 pixels off
    points[1, 0] = np.nan
    sample = Sample("a", Path("a"), boxes, points, np.zeros(3, bool))
    expected = {"landmark_error": (5 / 40 + 5 / 50) / 2, "landmark_faces": 2, "landmark_nme": 5 / 20}
    assert compute_landmark_metrics([sample], [detections]) == pytest.approx(expected | {"landmark_nme_faces": 1})

    for faces, predicted, reason in [
        (create_sample(), detections, "labels of these images have no landmarks"),
        (sample, Detections(boxes, np.ones(3)), "predictions have no landmarks"),
        (sample.select([2]), detections, "no face with labeled landmarks was detected"),
        (sample.select([1]), detections, "two distinct labeled eyes"),
    ]:
        values = compute_landmark_metrics([faces], [predicted])
        assert reason in explain_missing_landmark_metrics([faces], values, predicted.landmarks is not None)


def test_report_is_self_contained_and_escapes_user_text(command):
    markup = '<img src=x onerror="a()">'
    images = [image._replace(name=f"{markup}{index}&.jpg") for index, image in enumerate(create_images("abc"))]
    write_flat_dataset("coco", Path("<b>set"), images)
    Path("groups.csv").write_text(f"image;<script>\n{images[1].name};<script>\n")
    box = images[1].boxes[0].tolist()
    write_coco_predictions([[1, *box[:2], box[2] - box[0], box[3] - box[1], 0.8], [0, 5, 5, 20, 20, 0.9]])
    arguments = "eval", "-e", "coco", "-d", "<b>set", "--predictions", "predictions.json", "-f", "out"
    printed = command(*arguments, "--precision", "0.5", "--groups", "groups.csv").out
    assert "For a precision of 0.5, use a threshold of 0.8." in printed and "| &lt;script>" in printed
    assert "Landmark error is not computed: the predictions have no landmarks." in printed
    page = Path("out/report.html").read_text()
    assert "&lt;img src=x" in page and "Recall by &lt;script" in page and not re.search("<img src=x|<script", page)
    sources = re.findall(r'(?:src|href)="(.{5})', page)
    assert len(sources) >= 3 and set(sources) == {"data:"}

    Path("predictions.json").write_text(json.dumps([]))
    assert "No threshold reaches" in command(*arguments, "--report").out and read_metrics("out")["ap50"] == 0
    command(*arguments)
    assert not Path("out/report.html").exists()  # it described other predictions


def test_wider_recall_is_grouped_by_its_attributes(golden, mini):
    record = facetrain.evaluate_model(predictions=golden / "wider/yunet_n", dataset_directory=mini, precision=0.9)
    recalls = record["recall_by_group"]
    assert list(recalls) == ["height in pixels", "blur", "occlusion", "pose", "illumination"]
    assert recalls["blur"]["heavy"]["high"] < recalls["blur"]["clear"]["low"]
    assert len({sum(group["faces"] for group in groups.values()) for groups in recalls.values()}) == 1
