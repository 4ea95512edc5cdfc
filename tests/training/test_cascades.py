"""The detectors that are not one network."""

import json
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import pytest
from skimage import data as sample_images
from support.helpers import (
    PORTRAIT,
    PORTRAIT_FACE,
    compute_reference_iou,
    create_random_boxes,
    create_random_detections,
    read_metrics,
)

import facetrain
from facetrain.core.boxes import compute_iou
from facetrain.core.image_io import read_image, write_image
from facetrain.core.nms import apply_min_area_nms
from facetrain.core.pyramid import Pyramid
from facetrain.inference.cascades import haar, hog
from facetrain.inference.cascades.sliding_window import MIN_LOGIT, convert_to_grayscale
from facetrain.models.detectors.mtcnn import load_released_networks
from facetrain.training.cascades.viola_jones import fit_stumps, sample_features

QUICK_OVERRIDES = {
    "hog_svm": ["procedure.negatives=600", "procedure.rounds=2"],
    "viola_jones": ["procedure.negatives=600", "procedure.rounds=4", "procedure.features=300"],
}


def read_gray_portrait():
    return convert_to_grayscale(read_image(PORTRAIT))[::6, ::6].copy()


@pytest.fixture(scope="module")
def crops(tmp_path_factory):
    """The sliding-window layout, from scikit-image's sample_images. The test scenes' faces are not trained on."""
    root = tmp_path_factory.mktemp("crops")
    faces = [cv2.resize((face * 255).astype(np.uint8), (36, 36)) for face in sample_images.lfw_subset()[:100]]
    scenes = [getattr(sample_images, name)()[::2, ::2] for name in ("brick", "grass", "gravel", "coins")]
    for index, face in enumerate(faces[:88]):
        write_image(root / f"caltech_faces/Caltech_CropFaces/{index}.png", np.dstack([face] * 3))
    rows = []
    for index, scene in enumerate(scenes):
        write_image(root / f"train_non_face_scenes/{index}.png", np.dstack([scene] * 3))
        test = scene[:140, ::-1][:, :180].copy()
        for face_index, face in enumerate(faces[88 + 3 * index :][:3]):
            x, y, size = 5 + 55 * face_index, 10 + 30 * face_index, 40 + 5 * face_index
            test[y : y + size, x : x + size] = cv2.resize(face, (size, size))
            rows.append(f"scene {index}.png {x} {y} {x + size - 1} {y + size - 1}\n")
        write_image(root / f"test_scenes/test_jpg/scene {index}.png", np.dstack([test] * 3))
    (root / "test_scenes/ground_truth_bboxes.txt").write_text("".join(rows))
    return root


@pytest.mark.parametrize("seed", range(3))
def test_patches_are_what_a_warp_of_each_window_gives(seed):
    image, rng = Pyramid(read_image(PORTRAIT)), np.random.default_rng(seed)
    corner, size = rng.uniform(-30, 400, (8, 2)), rng.uniform(8, 300, (8, 1))
    for patch, (x, y), (window_size,) in zip(
        image.resample_patches(np.hstack([corner, corner + size]), 24), corner, size, strict=True
    ):
        image.warp(np.array([[1, 0, -x], [0, 1, -y]]) * 24 / window_size, expected := np.empty_like(patch), 0)
        assert np.abs(patch.astype(int) - expected).mean() < 0.5


@pytest.mark.parametrize("seed", range(3))
def test_nested_suppression_matches_a_reference(seed):
    faces, expected = create_random_detections(np.random.default_rng(seed), 60), []
    for box in faces.boxes.tolist():
        areas = [[(b[2] - b[0]) * (b[3] - b[1]) for b in (box, other)] for other in expected]
        intersections = [
            sum(pair) * (iou := compute_reference_iou(box, other)) / (1 + iou)
            for pair, other in zip(areas, expected, strict=True)
        ]
        expected += (
            [box]
            if all(intersection <= 0.4 * min(pair) for intersection, pair in zip(intersections, areas, strict=True))
            else []
        )
    assert apply_min_area_nms(faces, 0.4).boxes.tolist() == expected


@pytest.mark.parametrize("degrees", [0, 40, 100, 200, 320])
def test_a_ramp_votes_for_its_own_direction(degrees):
    y, x = np.indices((18, 18)) - 9
    ramp = (128 + 8 * (x * np.cos(np.radians(degrees)) + y * np.sin(np.radians(degrees)))).round().astype(np.uint8)
    cell = hog.compute_hog_map(ramp, 3)[3, 3]
    assert np.flatnonzero(cell).tolist() == [degrees // 20, 18 + degrees // 20 % 9]


def test_a_hog_scan_is_the_template_at_every_window():
    weights = np.random.default_rng(0).normal(0, 1, (4, 4, hog.FEATURES_PER_CELL)).astype(np.float32)
    corners, logits = hog.HogTemplate(weights, -3.0, 3).scan(read_gray_portrait())
    maps = hog.compute_hog_map(read_gray_portrait(), 3)
    cells = product(range(len(maps) - 3), range(maps.shape[1] - 3))
    all_logits = {(3 * x, 3 * y): (maps[y : y + 4, x : x + 4] * weights).sum() - 3 for y, x in cells}
    expected = {corner: logit for corner, logit in all_logits.items() if logit >= MIN_LOGIT}
    assert 0 < len(expected) < len(all_logits)
    assert dict(zip(map(tuple, corners.tolist()), logits, strict=True)) == pytest.approx(expected, abs=1e-3)


def test_a_haar_scan_is_sums_of_pixels():
    gray, rng = read_gray_portrait()[10:70, 20:70].copy(), np.random.default_rng(0)
    stages = [haar.Stage(sample_features(5, rng), np.full(5, 0.013), rng.random(5, np.float32), n) for n in (0.7, 2.0)]

    def compute_logit(window):
        result = 0
        for stage in stages:
            for (left, top, width, height, x_count, y_count), gain in zip(stage.features, stage.gains, strict=True):
                signs = np.kron(np.outer(haar.BANDS[y_count], haar.BANDS[x_count]), np.ones((height, width)))
                value = (window[top:, left:][: len(signs), : signs.shape[1]] * signs).sum()
                result += gain * (value / window.std() > 0.013)
            if result < stage.min_sum:
                return None
        return result - 2.0 + MIN_LOGIT

    all_logits = {
        (x, y): compute_logit(gray[y : y + 24, x : x + 24]) for y, x in product(range(0, 37, 2), range(0, 27, 2))
    }
    expected = {corner: logit for corner, logit in all_logits.items() if logit is not None}
    corners, logits = haar.HaarCascade(stages).scan(gray)
    assert 0 < len(expected) < len(all_logits)
    assert dict(zip(map(tuple, corners.tolist()), logits, strict=True)) == pytest.approx(expected, abs=1e-4)


def test_boosting_finds_the_features_that_decide():
    values = np.random.default_rng(0).normal(size=(3000, 20)).astype(np.float32)
    is_face = (values[:, 3] > 0.4) & (values[:, 11] < 0)
    indices, thresholds, gains = fit_stumps(values, is_face, np.zeros(len(values)), 2)
    assert indices.tolist() == [3, 11] and gains[0] > 0 > gains[1]
    assert thresholds == pytest.approx([0.4, 0], abs=0.2)


@pytest.mark.parametrize("model", QUICK_OVERRIDES)
def test_a_window_model_trains_on_crops_and_is_used_like_any_other(model, crops, command, run_failing_command):
    command("train", f"model={model}", "data=face_crops", f"data.root={crops}", *QUICK_OVERRIDES[model])
    (run,) = Path("output").iterdir()
    assert read_metrics(run)["ap"] > 0.8 and not {path.suffix for path in run.iterdir()} & {".ckpt", ".pkl", ".pt"}
    command("eval", "-e", "cmu_mit", "-d", crops, "-f", "pred")
    assert read_metrics("pred")["ap"] == pytest.approx(read_metrics(run)["ap"], abs=1e-6)
    command("detect", crops / "test_scenes/test_jpg", "-w", run, "--crop")
    assert 9 <= len(list(Path("output/detect/crops").iterdir())) <= 15
    assert facetrain.load(run)(np.zeros((1, 1, 3), np.uint8)).boxes.shape == (0, 4)
    assert "ap 0." in command("benchmark", run, "--sizes", "64", "--rounds", "1").out.replace("ap 1.", "ap 0.")
    assert "nothing to export" in run_failing_command("export")
    content = json.loads((run / "detector.json").read_text())
    (run / "detector.json").write_text(json.dumps(content | {"hog": {"weights": [1, 2]}}))
    assert "damaged" in run_failing_command("detect", PORTRAIT, "-w", run)


def test_a_stopped_run_on_full_images_resumes_to_the_same_detector(demo, command, monkeypatch):
    arguments = ["train", "model=viola_jones", *QUICK_OVERRIDES["viola_jones"], "data=demo", f"data.root={demo}"]
    arguments += ["steps=3", "train_share=0.3"]
    command(*arguments, "run_dir=uninterrupted")
    assert read_metrics("uninterrupted")["demo_ap"] > 0.3
    with monkeypatch.context() as patch:
        rounds = iter([fit_stumps])
        patch.setattr(
            "facetrain.training.cascades.viola_jones.fit_stumps", lambda *args: next(rounds, raise_interrupt)(*args)
        )
        command(*arguments, "run_dir=interrupted", status=130)
    assert "Stage 1" not in command("train", "resume=interrupted").out
    assert Path("interrupted/detector.json").read_text() == Path("uninterrupted/detector.json").read_text()


def raise_interrupt(*_):
    raise KeyboardInterrupt


def test_mtcnn_has_its_published_sizes_and_runs_as_released_and_as_exported(data, mini, command, run_failing_command):
    released = data / "peers/mtcnn"
    parameter_counts = [sum(p.numel() for p in network.parameters()) for network in load_released_networks(released)]
    assert parameter_counts == [6_632, 100_178, 389_040]
    command("export", "-w", released)
    exact, exported = (facetrain.load(weights)(PORTRAIT) for weights in (released, "mtcnn"))
    assert compute_iou(exact.boxes, PORTRAIT_FACE).item() > 0.7
    np.testing.assert_allclose(
        exact.landmarks, facetrain.load(data / "peers/yunet/yunet_n.pth")(PORTRAIT).landmarks, atol=12
    )
    np.testing.assert_allclose(exported.boxes, exact.boxes, atol=0.5)
    for shape in ((1, 1), (17, 900), (20, 21), (100, 100)):
        assert facetrain.load("mtcnn")(np.zeros((*shape, 3), np.uint8)).landmarks.shape == (0, 5, 2)
    script = f"import facetrain, sys; print(len(facetrain.load('mtcnn')({str(PORTRAIT)!r})), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1 False\n"
    shutil.copy("mtcnn/rnet.onnx", "mtcnn/onet.onnx")
    assert "onet.onnx would be replaced" in run_failing_command("export", "-w", released)
    assert "onet.onnx" in run_failing_command("detect", PORTRAIT, "-w", "mtcnn")


def test_mtcnn_trains_in_one_command(demo, command):
    overrides = "data=demo", f"data.root={demo}", "steps=300", "procedure.batches=[16,6,3]", "run_dir=run"
    command("train", "model=mtcnn", *overrides)
    assert read_metrics("run")["demo_ap"] > 0.5 and read_metrics("run")["training"]["steps"] == 300
    assert facetrain.load("run")(demo / "WIDER_val/images/demo/val_001.jpg").landmarks is None
    scenes = [read_image(path)[None] for path in sorted(demo.glob("WIDER_val/images/demo/*.jpg"))[:10]]
    first_network = facetrain.load("run").backend.networks[0]
    assert (
        np.mean([(first_network(scene)[0] >= 0.6).mean() for scene in scenes]) < 0.03
    )  # otherwise an image takes seconds


@pytest.mark.parametrize("seed", range(3))
def test_cmu_mit_scoring_matches_a_reference(seed, command):
    rng, ground_truth, predictions, lines = np.random.default_rng(seed), {}, [], []
    for index, name in enumerate(f"{letter}.jpg" for letter in "abcdef"):
        write_image(Path("set/test_jpg", name), np.zeros((8, 8, 3), np.uint8))
        ground_truth[name], boxes = (
            create_random_boxes(rng, 2 * index, 40).round().tolist(),
            create_random_boxes(rng, 15, 40).round(),
        )
        image_predictions = [(round(rng.random(), 6), name, box) for box in boxes.tolist()]
        lines += [name, "15", *(f"{x} {y} {x2 - x} {y2 - y} {score}" for score, _, (x, y, x2, y2) in image_predictions)]
        predictions += image_predictions
    rows = [
        f"{name.upper()}\t" + "\t".join(f"{v:.0f}" for v in box)
        for name, boxes in ground_truth.items()
        for box in boxes
    ]
    Path("set/ground_truth_bboxes.txt").write_text("\r\n\r\n".join(rows), encoding="utf-8-sig")
    Path("predictions.txt").write_text("\n".join(lines))
    matched_faces, is_true_positive = set(), []
    for _, name, box in sorted(predictions, reverse=True):
        overlaps = [compute_reference_iou(box, face, plus=1) for face in ground_truth[name]] or [0]
        is_true_positive.append(max(overlaps) >= 0.3 and (face := (name, np.argmax(overlaps))) not in matched_faces)
        matched_faces |= {face} if is_true_positive[-1] else set()
    precision = np.cumsum(is_true_positive) / np.arange(1, len(is_true_positive) + 1)
    expected = sum(precision[rank:].max() for rank in np.flatnonzero(is_true_positive)) / len(rows)
    assert "PARTIAL" in command("eval", "-e", "cmu_mit", "-d", "set", "--predictions", "predictions.txt").out
    assert read_metrics("output/pred")["ap"] == pytest.approx(expected) and expected > 0.02


def test_the_wrong_data_format_suggests_the_right_one(crops, demo, run_failing_command):
    assert "data=face_crops" in run_failing_command("train", "model=hog_svm", "data=voc", f"data.root={crops}")
    assert "data=wider_face" in run_failing_command("train", "model=hog_svm", "data=face_crops", f"data.root={demo}")
