"""COCO's AP on users' own labels, with and without classes, against pycocotools."""

import json
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.helpers import create_random_boxes, read_metrics
from support.label_files import create_images, write_flat_dataset
from support.scoring import compute_reference_precision, write_coco_predictions, write_coco_set

import facetrain
from facetrain import FacetrainError
from facetrain.core.boxes import convert_to_xywh
from facetrain.datasets.formats.registry import DIRECTORY_FORMATS
from facetrain.evaluation.benchmarks.registry import open_benchmark
from facetrain.evaluation.evaluator import score_predictions
from facetrain.evaluation.predictions import Predictions
from facetrain.evaluation.reporting.error_analysis import ErrorAnalysis

pytestmark = pytest.mark.usefixtures("skip_plots")

IMAGES = create_images(["a.jpg", "b.jpg", "c.jpg", "d.jpg"])


def evaluate_rows(rows, **fields):
    return facetrain.evaluate_model(
        predictions=write_coco_predictions(rows, **fields), mode="coco", dataset_directory="set"
    )


def generate_crowds(seed, category_ids):
    """Return labels and prediction rows. A coarse grid and one-digit scores give ties in IoU and in score."""
    rng, labels, predictions = np.random.default_rng(seed), {}, []
    for image_id, face_count in ((10, 40), (9, 20), (200, 0), (0, 3)):
        boxes = convert_to_xywh(create_random_boxes(rng, face_count, 30, 24)).astype(float) // 2 * 2 + [0, 0, 2, 2]
        labels[image_id] = np.column_stack([boxes, rng.random(face_count) < 0.1, rng.choice(category_ids, face_count)])
        boxes = np.vstack([boxes, boxes, boxes, [[5, 5, 10, 10]]])
        boxes += 2 * rng.integers(-1, 2, boxes.shape) * (rng.random(boxes.shape) < 0.4)
        predictions.append(np.column_stack([boxes, rng.random(len(boxes)).round(1)]))
    return labels, predictions


@pytest.mark.parametrize("seed", range(6))
def test_ap_equals_that_of_pycocotools_on_the_written_predictions(seed):
    labels, rows = generate_crowds(seed, [0])
    benchmark = open_benchmark("coco", write_coco_set(labels), True)
    benchmark.write_predictions(Predictions(rows), Path("out"))
    precision = compute_reference_precision("out/predictions.json")
    expected = {"ap50": precision[0].mean(), "ap75": precision[5].mean(), "ap": precision.mean()}
    assert benchmark.score(Predictions(rows)).metrics == pytest.approx(expected, abs=1e-12) and expected["ap"] > 0.1
    assert benchmark.score(benchmark.read_predictions(Path("out"))).metrics == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("seed", range(3))
def test_ap_by_class_equals_that_of_pycocotools(seed):
    """The model's classes differ from the labels' in order and letter case, and it has one more."""
    labels, rows = generate_crowds(seed, [3, 7])
    root = write_coco_set(labels, categories={3: "Mask", 7: "bare"})
    benchmark, rng = open_benchmark("coco", root, True, multi_class=True), np.random.default_rng(seed)
    predictions = Predictions(rows, [rng.integers(0, 3, len(part)) for part in rows], ("mask", "helmet", "BARE"))
    benchmark.write_predictions(predictions, Path("out"))
    expected = dict(zip(["Mask", "bare"], compute_reference_precision("out/predictions.json")[0].mean(0), strict=True))
    score = benchmark.score(predictions)
    assert score.ap50_by_class == pytest.approx(expected, abs=1e-12) and min(expected.values()) > 0.05
    assert score.overall == score.metrics["map50"] == pytest.approx(np.mean(list(expected.values())))
    assert score.metrics["ap50"] == benchmark.score(Predictions(rows)).metrics["ap50"]

    entries = json.loads(Path("out/predictions.json").read_text())
    Path("ids.json").write_text(json.dumps([{k: v for k, v in e.items() if k != "category_name"} for e in entries]))
    for path in ("out/predictions.json", "ids.json"):
        record = facetrain.evaluate_model(predictions=path, mode="coco", dataset_directory=root)
        assert record["ap50_by_class"] == pytest.approx(expected, abs=1e-12)


def test_multi_class_model_is_scored_by_class_without_an_option(monkeypatch, command):
    write_coco_set({1: [[2, 2, 20, 20, 0, 0], [30, 30, 20, 20, 0, 1]]}, categories={0: "bare", 1: "mask"})
    boxes = np.float32([[2, 2, 22, 22], [30, 30, 50, 50]])
    detections = facetrain.Detections(boxes, np.float32([0.9, 0.8]), class_ids=np.array([1, 1]))
    backend = facetrain.load("kestrel", runtime="onnxruntime").backend
    backend.spec = replace(backend.spec, class_names=("mask", "bare"), threshold=0.5)
    monkeypatch.setattr("facetrain.loading.artifacts.ModelArtifact.open_backend", lambda *_: backend)
    monkeypatch.setattr("facetrain.inference.backend_detector.BackendDetector.detect", lambda *_: detections)
    assert "ap50 by class: bare 1.0000  mask 0.0000" in command("eval", "-e", "coco", "-d", "set", "--report").out
    record = read_metrics("output/pred")
    assert record["ap50_by_class"] == pytest.approx({"bare": 1, "mask": 0}) and record["recall_threshold"] == 0.5
    assert record["confusion_matrix"] == {"classes": ["bare", "mask"], "counts": [[1, 0, 0], [1, 0, 0], [0, 0, 0]]}
    assert "Confusion matrix" in Path("output/pred/report.html").read_text()


def test_training_validation_is_scored_by_the_classes_of_the_labels():
    root = write_coco_set({1: [[2, 2, 20, 20, 0, 0]], 2: [[2, 2, 20, 20, 0, 1]]}, categories={0: "bare", 1: "mask"})
    detections = facetrain.Detections(np.float32([[2, 2, 22, 22]]), np.float32([0.9]), class_ids=np.array([1]))
    benchmark = open_benchmark("coco", root, True, multi_class=True)
    scores = [score_predictions(benchmark, [detections], [index])[1] for index in (0, 1)]
    assert [score.ap50_by_class for score in scores] == [{"bare": 0}, {"mask": pytest.approx(1)}]


def test_classes_without_a_common_name_give_a_note():
    write_coco_set({1: [[2, 2, 20, 20, 0, 0]]})
    record = evaluate_rows([[1, 2, 2, 20, 20, 0.9]], category_name=["mask"])
    assert record["ap50"] == pytest.approx(1) and "ap50_by_class" not in record
    assert "The predicted classes (mask) do not include the labels' face." in record["notes"]


@pytest.mark.parametrize("region_count", [1, 1000])
def test_crowd_is_scored_in_full_and_in_linear_memory(region_count):
    rng, count = np.random.default_rng(0), 2000
    faces = np.column_stack([rng.integers(0, 1980, (count, 2)), np.tile([16, 16, 0, 0], (count, 1))])
    faces[:region_count, 4], faces[0, :4] = 1, (0, 0, 2000, 2000)  # the first ignored region overlaps every box
    predictions = Predictions([np.column_stack([faces[:, :4], rng.random(count)])])
    benchmark = open_benchmark("coco", write_coco_set({1: faces}, 2000), True)
    tracemalloc.start()
    ap = benchmark.score(predictions).metrics["ap"]
    ErrorAnalysis.match(benchmark.samples, predictions)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert ap == pytest.approx(1) and peak_bytes < 12e6  # one IoU matrix would take 32 MB


def test_false_positive_on_an_image_without_faces_counts():
    write_coco_set({1: [[2, 2, 20, 20, 0, 0]], 2: []})
    assert evaluate_rows([[1, 2, 2, 20, 20, 0.5], [2, 5, 5, 20, 20, 2]])["ap50"] == pytest.approx(1 / 2)


@pytest.mark.parametrize("entry", [{"image_id": 99, "bbox": [1, 1, 2, 2], "score": 1}, {"image_id": 1}, 7])
def test_invalid_entry_is_named(entry):
    Path("p.json").write_text(json.dumps([entry]))
    with pytest.raises(FacetrainError, match="entry 0"):
        open_benchmark("coco", write_coco_set({1: [[2, 2, 20, 20, 0, 0]]}), True).read_predictions(Path("p.json"))


@pytest.mark.parametrize("mode", DIRECTORY_FORMATS)
def test_written_predictions_score_as_the_model_and_unreadable_image_counts(mode, monkeypatch):
    root = write_flat_dataset(mode, Path("set"), IMAGES)
    (root / "images/c.jpg").write_bytes(b"")
    detections = facetrain.Detections(IMAGES[1].boxes.astype(np.float32), np.ones(len(IMAGES[1].boxes), np.float32))
    monkeypatch.setattr("facetrain.inference.backend_detector.BackendDetector.detect", lambda *_: detections)
    arguments = {"mode": mode, "dataset_directory": root, "runtime": "onnxruntime"}
    record = facetrain.evaluate_model("kestrel", output_directory="model", **arguments)
    assert facetrain.evaluate_model(predictions="model", **arguments)["ap"] == record["ap"] > 0
    assert record["protocol"]["size"] == "auto" and "c.jpg" in str(record["problems"])
    # Normalized boxes need the image size, and Open Images does not list the image without faces.
    assert record["images"] == {"yolo": 3, "label_studio": 3, "open_images": 2}.get(mode, 4)


def test_threshold_of_an_easy_set_is_the_center_of_the_optimal_range():
    benchmark = open_benchmark("coco", write_coco_set({1: [], 2: [[2, 2, 20, 20, 0, 0]]}), True)
    true_positive, false_positive = np.array([[2, 2, 20, 20, 0.9]]), np.array([[5, 5, 20, 20, 0.3]])
    assert benchmark.score(Predictions([np.zeros((0, 5)), true_positive])).threshold == pytest.approx(0.45, abs=0.002)
    assert benchmark.score(Predictions([false_positive, true_positive])).threshold == pytest.approx(0.6, abs=0.002)
