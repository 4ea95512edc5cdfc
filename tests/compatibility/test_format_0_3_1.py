"""Files that version 0.3.1 (commit 205b34e) stored remain usable.

`fixtures/0.3.1` holds small runs on the demo scenes, and the results of that commit for one scene. Never regenerate
them with a later version.
"""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import optuna
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState
from PIL import Image
from torch.optim.optimizer import register_optimizer_step_pre_hook

import facetrain
from facetrain.core.image_io import read_image

FIXTURES = Path(__file__).resolve().parent / "fixtures" / "0.3.1"
SIGTERM_STATUS = 128 + signal.SIGTERM
MODEL_FILES = [
    *(f"{run}/{name}" for run in ("one_stage", "kestrel", "faster_rcnn") for name in ("best.ckpt", "model.onnx")),
    *(f"{run}/detector.json" for run in ("mtcnn", "hog_svm", "viola_jones")),
    "interrupted/best.ckpt",
    "interrupted/last.ckpt",
]
# The stored study rejects any other bounds or overrides.
SEARCH_ARGUMENTS = [
    *("--space", "study/space.yaml", "--output", "study", "--size", "128", "--max_mmacs", "10", "--seed", "1"),
    *("data=demo", "steps=30", "validation.checks=1", "augment.batches=[{side:128,images:4}]"),
]


def read_json(path):
    return json.loads(Path(path).read_text())


def read_expected_detections(model_file):
    path = FIXTURES / model_file
    return read_json(path.with_name("detections.json"))[path.name]


def read_trials(study_directory):
    storage = JournalStorage(JournalFileBackend(str(study_directory / "study.log")))
    return optuna.load_study(study_name="search", storage=storage).trials


def interrupt_first_step():
    """Return a context manager that stops training with SIGTERM, which skips the slow ONNX export."""
    return register_optimizer_step_pre_hook(lambda *_: signal.raise_signal(signal.SIGTERM))


def copy_fixture(name):
    return shutil.copytree(FIXTURES / name, Path(name))


@pytest.fixture(scope="module")
def image(demo):
    return read_image(demo / "WIDER_val/images/demo/val_005.jpg") & 0xF0


def assert_detections_match(model_path, image, expected, pixel_tolerance=0.02, score_tolerance=1e-4):
    actual = facetrain.load(model_path, threshold=expected["threshold"], device="cpu").detect(image)
    assert len(actual) == len(expected["scores"]) >= 2
    np.testing.assert_allclose(actual.scores, expected["scores"], rtol=0, atol=score_tolerance)
    np.testing.assert_allclose(actual.boxes, expected["boxes"], rtol=0, atol=pixel_tolerance)
    if expected["landmarks"] is None:
        assert actual.landmarks is None
    else:
        np.testing.assert_allclose(actual.landmarks, expected["landmarks"], rtol=0, atol=pixel_tolerance)


@pytest.mark.parametrize("model_file", MODEL_FILES)
def test_model_file_gives_stored_detections(model_file, image):
    assert_detections_match(FIXTURES / model_file, image, read_expected_detections(model_file))


@pytest.mark.parametrize("model_file", ["kestrel/model.onnx", "mtcnn/detector.json", "interrupted/best.ckpt"])
def test_run_directory_resolves_to_model_file(model_file, image):
    assert_detections_match((FIXTURES / model_file).parent, image, read_expected_detections(model_file))


def test_interrupted_run_resumes_with_best_score_schedule_and_optimizer_state(demo, image, command):
    run_directory = copy_fixture("interrupted")
    expected = read_json(run_directory / "expected.json")
    # With blank validation images the final validation scores below `best_score`, so it replaces best.ckpt only if
    # the stored best score was lost.
    data_root = shutil.copytree(demo, Path("blank_validation"))
    for path in data_root.glob("WIDER_val/images/demo/*.jpg"):
        with Image.open(path) as scene:
            blank_image = Image.new("RGB", scene.size)
        blank_image.save(path)
    learning_rates = []

    def record_learning_rates(optimizer, *_):
        learning_rates.append(sorted({group["lr"] for group in optimizer.param_groups}))

    with register_optimizer_step_pre_hook(record_learning_rates):
        command("train", f"resume={run_directory}", f"data.root={data_root}", "trainer.accelerator=cpu")

    metrics = read_json(run_directory / "metrics.json")
    assert metrics["training"]["steps"] == expected["final_step"]
    assert metrics["training"]["check_images"] == expected["validation_image_count"]
    assert len(learning_rates) == expected["final_step"] - expected["step"]
    np.testing.assert_allclose(learning_rates, expected["learning_rates"], rtol=1e-9)
    assert metrics["demo_ap"] < expected["best_score"] / 2
    assert_detections_match(run_directory / "best.ckpt", image, read_expected_detections("interrupted/best.ckpt"))
    # The final weights depend on the restored optimizer state and on the position in the batch sequence.
    assert_detections_match(run_directory / "last.ckpt", image, expected["final_detections"], 0.05, 5e-4)


def test_compare_reads_stored_metrics_and_matches(command):
    command("compare", FIXTURES / "viola_jones", FIXTURES / "kestrel", "--output", "comparison")
    actual, expected = read_json("comparison/comparison.json"), read_json(FIXTURES / "comparison.json")
    assert actual["notes"] == []
    for actual_run, expected_run in zip(actual["runs"], expected["runs"], strict=True):
        assert (actual_run["steps"], actual_run["metrics"]) == (expected_run["steps"], expected_run["metrics"])
    # The confidence interval is computed from matches.npz.
    actual_interval, expected_interval = (table["runs"][1]["against_first"]["demo_ap"] for table in (actual, expected))
    assert actual_interval == pytest.approx(expected_interval)


def test_study_continues_and_keeps_stored_trials(demo, command):
    study_directory = copy_fixture("study")
    stored_trials = read_trials(study_directory)
    assert [trial.state for trial in stored_trials] == [TrialState.COMPLETE] * 3
    arguments = "search", *SEARCH_ARGUMENTS, f"data.root={demo}"

    pareto_table = command(*arguments, "--trials", "3").out
    assert f"{max(trial.values[0] for trial in stored_trials):.4f}" in pareto_table
    assert len(read_trials(study_directory)) == 3

    with interrupt_first_step():
        command(*arguments, "--trials", "4", status=SIGTERM_STATUS)
    *kept_trials, new_trial = read_trials(study_directory)
    assert [(trial.state, trial.params, trial.values) for trial in kept_trials] == [
        (trial.state, trial.params, trial.values) for trial in stored_trials
    ]
    assert new_trial.params not in [trial.params for trial in stored_trials]
    assert (study_directory / "runs" / "trial_3" / "last.ckpt").is_file()


def test_init_loads_all_weights_of_stored_kestrel(demo, image, command):
    recipe = "data=demo", f"data.root={demo}", "steps=10", "augment.batches=[{side:128,images:2}]"
    with interrupt_first_step():
        command("train", f"init={FIXTURES / 'kestrel'}", *recipe, "run_dir=run", status=SIGTERM_STATUS)
    assert_detections_match("run/start.ckpt", image, read_expected_detections("kestrel/best.ckpt"))
