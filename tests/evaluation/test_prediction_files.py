"""Prediction files as tools write them."""

import json
from pathlib import Path

import pytest
from PIL import Image
from support.helpers import PORTRAIT, PORTRAIT_FACE
from support.label_files import create_images, write_flat_dataset, write_layout, write_text
from support.scoring import write_coco_predictions, write_coco_set

from facetrain import FacetrainError, evaluate_model
from facetrain.core.boxes import convert_to_xywh
from facetrain.datasets.public.text_records import read_blocks
from facetrain.evaluation.benchmarks.registry import Selection, open_benchmark
from facetrain.evaluation.evaluator import evaluate_files

IMAGES = create_images(["a.jpg", "b.jpg", "c.jpg"])


def test_one_file_of_predictions_serves_each_split():
    write_layout("voc/official", Path("set"), IMAGES, IMAGES[:2])
    entries = [{"image_id": name, "bbox": [1, 1, 9, 9], "score": 1} for name in ("trainb", "trainc", "valb")]
    write_text(Path("all.json"), json.dumps(entries))
    for split, expected in (("train", [0, 1, 1]), ("val", [0, 1])):
        benchmark = open_benchmark("voc", Path("set"), True, Selection(split))
        assert list(map(len, benchmark.read_predictions(Path("all.json")).rows)) == expected


def test_float_image_id_matches_the_integer():
    benchmark = open_benchmark("coco", write_flat_dataset("coco", Path("set"), IMAGES), True)
    predictions = benchmark.read_predictions(write_coco_predictions([[1.0, 1, 1, 9, 9, 1]]))
    assert list(map(len, predictions.rows)) == [0, 1, 0]


@pytest.mark.parametrize("count", ["2", "2.0", "2.000000000000000000e+00"])
def test_row_count_may_be_written_as_a_float(count):
    write_text(Path("p.txt"), f"a\n{count}\n1 1 9 9 0.5\n2 2 9 9 0.4\nb\n0.0\n")
    assert [(block.name, len(block.lines)) for block in read_blocks(Path("p.txt"))] == [("a", 2), ("b", 0)]


@pytest.mark.parametrize("count", ["1.5", "-1", "nan", "inf", "1 1"])
def test_invalid_row_count_is_named(count):
    write_text(Path("p.txt"), f"a\n{count}\n1 1 9 9 0.5\n")
    with pytest.raises(FacetrainError, match=r"p\.txt:1"):
        read_blocks(Path("p.txt"))


def test_output_of_detect_is_scored(command):
    write_coco_set({1: [[*convert_to_xywh(PORTRAIT_FACE / 4)[0], 0, 0]]})
    Image.open(PORTRAIT).reduce(4).save("set/0.png")
    command("detect", "set/0.png", "--output", "detected", "--runtime", "onnxruntime")
    for path in ("detected", "detected/detections.jsonl"):
        assert evaluate_model(predictions=path, mode="coco", dataset_directory="set")["ap50"] == pytest.approx(1)


def score_records(records):
    write_text(Path("d.jsonl"), "\ufeff" + "\r\n\r\n".join(map(json.dumps, records)))
    return evaluate_files(
        Path("d.jsonl"), open_benchmark("voc", write_flat_dataset("voc", Path("set"), IMAGES), True, multi_class=True)
    )


def create_records(prefix):
    return [
        {
            "path": prefix + image.name,
            "faces": [{"box": box, "score": 1, "class": name} for box, _, name in image.faces()],
        }
        for image in IMAGES
    ]


@pytest.mark.parametrize("prefix", ["", "../set/images/", "/copy/images/", "D:\\set\\images\\"])
def test_record_is_found_from_any_working_directory(prefix):
    others = [{"path": "elsewhere/b.jpg", "faces": []}, {"path": "clip.mp4", "frame": 0, "faces": []}]
    score = score_records([*create_records(prefix), *others]).score
    assert score.metrics["ap"] == pytest.approx(1) and score.ap50_by_class == pytest.approx({"bare": 1, "mask": 1})


def test_failed_record_counts_as_missed_and_absent_or_damaged_record_is_named():
    records = create_records("set/images/")
    assert score_records([*records[:2], {"path": "set/images/c.jpg", "error": "damaged"}]).unreadable_images == [
        "images/c.jpg"
    ]
    with pytest.raises(FacetrainError, match=r"no records for images/c\.jpg"):
        score_records(records[:2])
    with pytest.raises(FacetrainError, match=r"d\.jsonl:1: not a record"):
        score_records([{"path": "a.jpg", "faces": [{"box": [1, 2, 3], "score": 1}]}])
