import shutil
import subprocess
import sys

import numpy as np
import pytest
from support.helpers import compute_reference_iou, create_random_boxes, read_metrics, write_wider

from facetrain import evaluate_model
from facetrain.core.boxes import convert_from_xywh, convert_to_xywh
from facetrain.datasets.public.wider_subsets import GroundTruth
from facetrain.evaluation.metrics.average_precision import compute_wider_curves

GOLDEN = {"yunet_n": [0.892322, 0.883238, 0.810693], "retinaface_mnet025": [0.906958, 0.881579, 0.738286]}
FACES = {
    "e/a.jpg": ["10 10 20 20 0 0 0 0 0 0", "50 10 20 20 0 0 0 1 0 0"],
    "e/b.jpg": ["5 5 30 30 0 0 0 0 0 0"],
    "e/c.jpg": [],
}
FACE_A, FACE_B, INVALID_FACE, BACKGROUND = "10 10 20 20", "5 5 30 30", "50 10 20 20", "60 40 9 9"


@pytest.mark.parametrize(("name", "directory"), [("yunet_n", "."), ("retinaface_mnet025", "eval_tools/ground_truth")])
def test_golden_predictions_get_the_official_ap(name, directory, golden):
    root = golden / "labels" / "wider_face" / directory
    result = evaluate_model(predictions=golden / "wider" / name, dataset_directory=root)
    assert [result[subset] for subset in ("easy", "medium", "hard")] == pytest.approx(GOLDEN[name], abs=1e-5)
    assert (result["images"], result["partial"]) == (3226, False)


def test_subset_is_marked_partial_and_scored_without_torch(golden, mini, tmp_path):
    arguments = ["eval", "--predictions", golden / "wider" / "yunet_n", "-d", mini]
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "facetrain", *arguments], capture_output=True, text=True
    )
    assert "PARTIAL WIDER FACE: 100 of 3226 images" in process.stdout
    assert " torch" not in process.stderr and " hydra" not in process.stderr
    assert read_metrics("output/pred")["partial"] and read_metrics("output/pred")["easy"] > 0.8
    assert {"curves.png", "pr_easy.csv", "pr_medium.csv", "pr_hard.csv"} < {
        p.name for p in tmp_path.glob("output/pred/*")
    }


def compute_reference_ap(predictions, truths):
    """The official steps, one prediction and one threshold at a time."""
    scores = np.concatenate(predictions)[:, 4]
    events = []
    for rows, truth in zip(predictions, truths, strict=True):
        matched_faces = set()
        for row in sorted(rows.tolist(), key=lambda row: -row[4]):
            ious = [
                compute_reference_iou(convert_from_xywh(np.array([row]))[0], box, plus=1) for box in truth.boxes
            ] or [0]
            face, score = int(np.argmax(ious)), (row[4] - scores.min()) / np.ptp(scores)
            if ious[face] < 0.5:
                events.append((score, False))
            elif truth.counted[0, face]:
                events.append((score, face not in matched_faces))
                matched_faces.add(face)
    flags_by_threshold = [[is_true for score, is_true in events if score >= 1 - step / 1000] for step in range(1, 1001)]
    recall = [0] + [sum(flags) / sum(truth.counted.sum() for truth in truths) for flags in flags_by_threshold]
    precision = [sum(flags) / max(len(flags), 1) for flags in flags_by_threshold]
    return sum((recall[i + 1] - recall[i]) * max(precision[i:]) for i in range(1000))


@pytest.mark.parametrize("seed", range(5))
def test_ap_matches_a_slow_reference(seed):
    rng = np.random.default_rng(seed)
    truths = [
        GroundTruth(create_random_boxes(rng, n).astype(float), rng.random((1, n)) < 0.7) for n in rng.integers(0, 8, 10)
    ]
    predictions = []
    for truth in truths:
        boxes = np.vstack([truth.boxes, truth.boxes, create_random_boxes(rng, 3)])
        predictions.append(
            np.column_stack([convert_to_xywh(boxes + rng.normal(0, 2, boxes.shape)), rng.random(len(boxes)).round(1)])
        )
    assert compute_wider_curves(predictions, truths)[0][0].ap == pytest.approx(
        compute_reference_ap(predictions, truths), abs=1e-12
    )


@pytest.fixture
def compute_ap(tmp_path):
    """AP over all faces, for rows given by image."""
    root = write_wider(tmp_path / "set", val=FACES)

    def evaluate_rows(**rows):
        (tmp_path / "pred" / "e").mkdir(parents=True, exist_ok=True)
        for stem in "abc":
            lines = [stem, str(len(rows.get(stem, []))), *rows.get(stem, [])]
            (tmp_path / "pred" / "e" / f"{stem}.txt").write_text("\n".join(lines) + "\n")
        return evaluate_model(predictions="pred", dataset_directory=root)["ap_all"]

    return evaluate_rows


def test_order_and_trailing_spaces_do_not_matter(compute_ap):
    expected = pytest.approx(0.5 + 0.5 * 2 / 3)
    assert compute_ap(a=[f"{FACE_A} .9", f"{FACE_A} .5"], b=[f"{FACE_B} .1"]) == expected
    assert compute_ap(a=[f"{FACE_A} .5 ", f"{FACE_A} .9 "], b=[f"{FACE_B} .1 "]) == expected


def test_equal_scores_and_empty_files_are_scored(compute_ap):
    assert compute_ap(a=[f"{FACE_A} .7"], b=[f"{FACE_B} .7"]) == 1
    assert compute_ap() == 0


def test_prediction_on_an_invalid_face_is_ignored(compute_ap):
    assert compute_ap(a=[f"{INVALID_FACE} .9", f"{FACE_A} .5"], b=[f"{FACE_B} .1"]) == 1


def test_false_positive_on_an_image_without_faces_counts(compute_ap):
    assert compute_ap(a=[f"{FACE_A} .5"], b=[f"{FACE_B} .1"], c=[f"{BACKGROUND} .9"]) == pytest.approx(2 / 3)


def test_missing_and_invalid_files_are_named(compute_ap, run_failing_command, tmp_path):
    compute_ap()
    (tmp_path / "pred/e/a.txt").write_text("a\n1\n1 2 nan 4 .5\n")
    assert "a.txt:3" in run_failing_command("eval", "--predictions", "pred", "-d", "set")
    (tmp_path / "pred/e/a.txt").write_text("")
    (tmp_path / "pred/e/b.txt").unlink()
    assert "b.txt is missing" in run_failing_command("eval", "--predictions", "pred", "-d", "set")


def test_damaged_mat_file_is_named(mini, golden, run_failing_command, tmp_path):
    shutil.copytree(mini / "eval_tools" / "ground_truth", tmp_path / "truth", copy_function=shutil.copyfile)
    (tmp_path / "truth" / "wider_hard_val.mat").write_text("<html>Not matched_faces</html>")
    assert "wider_hard_val.mat" in run_failing_command(
        "eval", "--predictions", golden / "wider" / "yunet_n", "-d", "truth"
    )
