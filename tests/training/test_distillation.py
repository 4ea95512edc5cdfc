"""Distillation and fine-tuning."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from support import label_files
from support.helpers import PORTRAIT, PORTRAIT_FACE, read_metrics
from support.training import stub_export

import facetrain
from facetrain.configuration.compose import compose_config, instantiate_config
from facetrain.core.boxes import compute_iou
from facetrain.core.image_io import read_image, write_image
from facetrain.core.image_ops import resize_image
from facetrain.core.sample import Sample, create_missing_landmarks
from facetrain.datasets.public.wider import WiderFace
from facetrain.evaluation.benchmarks.wider import WiderBenchmark
from facetrain.evaluation.evaluator import evaluate_detector
from facetrain.labeling.pseudo_labels import PseudoLabeler
from facetrain.loading import find_artifact, find_checkpoint
from facetrain.models.checkpoints import load_weights, read_checkpoint
from facetrain.objectives.assigners.base import Targets
from facetrain.training.config_resolution import resolve_config

QUICK_OVERRIDES = [
    "augment.batches=[{side:128,images:4,tiles:[1,2]}]",
    "augment.crops_per_image=2",
    "validation.checks=1",
]
BACKGROUND_BOX = np.array([[10, 10, 60, 60]], np.float32)


def build_sample(boxes, **fields):
    return Sample("a", PORTRAIT, boxes, create_missing_landmarks(len(boxes)), np.zeros(len(boxes), bool), **fields)


@pytest.fixture(scope="module")
def scrfd(data):
    return str(data / "peers/scrfd/scrfd_500m_kps.onnx")


@pytest.fixture
def portraits(tmp_path):
    """A VOC dataset without landmarks, of one portrait at many offsets."""
    portrait, items = resize_image(read_image(PORTRAIT), 0.16), []
    for index in range(30):
        image = np.zeros((label_files.HEIGHT, label_files.WIDTH, 3), np.uint8)
        image[:, 2 * index : 2 * index + portrait.shape[1]] = portrait
        write_image(tmp_path / "set" / f"{index}.jpg", image)
        items.append(
            label_files.LabeledImage(
                f"{index}.jpg", PORTRAIT_FACE * 0.16 + [2 * index, 0] * 2, np.zeros((1, 5, 2)), ["face"]
            )
        )
    label_files.write_voc(tmp_path / "set", items)
    return ["data=voc", f"data.root={tmp_path / 'set'}", "run_dir=run", *QUICK_OVERRIDES]


def test_a_teacher_softens_scores_moves_boxes_and_gives_landmarks(scrfd):
    image, expected = read_image(PORTRAIT), facetrain.load(scrfd)(PORTRAIT)
    sample = PseudoLabeler(scrfd, scores=0.5, boxes=0.25)(
        build_sample(np.vstack([PORTRAIT_FACE, BACKGROUND_BOX])), image
    )
    np.testing.assert_allclose(sample.confidence, [(1 + expected.scores[0]) / 2, 0.5], atol=1e-4)
    np.testing.assert_allclose(
        sample.boxes, [0.75 * PORTRAIT_FACE[0] + 0.25 * expected.boxes[0], BACKGROUND_BOX[0]], atol=0.01
    )
    np.testing.assert_allclose(sample.landmarks, [expected.landmarks[0], np.full((5, 2), np.nan)], atol=0.01)


@pytest.mark.parametrize("is_labelled", [True, False])
def test_a_face_that_only_the_teacher_detects_is_a_target_only_in_an_unlabelled_image(is_labelled, scrfd):
    sample = PseudoLabeler(scrfd)(build_sample(BACKGROUND_BOX[:0], is_labeled=is_labelled), read_image(PORTRAIT))
    assert sample.ignore.tolist() == [is_labelled] and compute_iou(sample.boxes, PORTRAIT_FACE)[0, 0] > 0.7


@pytest.mark.parametrize("loss", ["quality_focal", "softmax", "focal", "objectness"])
def test_every_class_loss_uses_the_confidence(loss):
    config = compose_config(["model=yunet", f"class_loss={loss}"])
    torch.manual_seed(0)
    network, objective = instantiate_config(config["model"]), instantiate_config(config["objective"])
    output = network(torch.randint(256, (1, 64, 64, 3), dtype=torch.uint8))
    targets = Targets(
        torch.tensor([[24.0, 24, 40, 40]]),
        torch.zeros(1, 5, 2),
        torch.tensor([False]),
        torch.tensor([0]),
        torch.ones(1),
    )
    certain_loss, uncertain_loss = (
        objective(output, replace(targets, confidence=torch.tensor([c])))["class"] for c in (1.0, 0.5)
    )
    assert uncertain_loss < certain_loss  # the network starts with low scores, which are nearer to the lower target


def test_features_are_distilled_and_the_teacher_stays_out_of_the_checkpoint(data, demo, command, skip_finalization):
    teacher = f"teacher={data}/peers/yunet/yunet_n.pth"
    command(
        "train", "model=kestrel", "data=demo", f"data.root={demo}", teacher, "steps=60", "run_dir=run", *QUICK_OVERRIDES
    )
    checkpoint = read_checkpoint(Path("run/last.ckpt"))
    errors = [row["features"] for row in checkpoint["callbacks"]["progress"]["losses"]]
    assert errors[-1] < 0.8 * errors[0]
    assert {name.split(".")[0] for name in checkpoint["state_dict"]} == {"network", "ema_network", "feature_loss"}
    assert {name.split(".")[1] for name in checkpoint["state_dict"] if name.startswith("feature_loss")} == {"adapters"}


def test_unlabelled_images_reach_training_with_the_teachers_labels(portraits, command, monkeypatch, skip_finalization):
    Path("more (é)").mkdir()
    shutil.copy(PORTRAIT, "more (é)")
    samples, original = [], PseudoLabeler.__call__
    monkeypatch.setattr(PseudoLabeler, "__call__", lambda *args: samples.append(original(*args)) or samples[-1])
    command("train", "model=kestrel", *portraits, "teacher=kestrel", "unlabelled=more (é)", "steps=10")
    extra = next(sample for sample in samples if not sample.is_labeled)
    assert compute_iou(extra.boxes[~extra.ignore], PORTRAIT_FACE).item() > 0.6


def test_init_implies_its_model_its_landmarks_and_a_lower_learning_rate(data):
    config = resolve_config(["init=kestrel"])
    assert [config[key] for key in ("name", "init", "landmarks", "init_rate")] == ["kestrel", "kestrel", True, 0.06]
    assert resolve_config(["init=kestrel", "optim.optimizer.lr=0.001", "landmarks=false"])["init_rate"] == 1
    assert resolve_config([f"init={data}/peers/yunet/yunet_s.pth"])["name"] == "yunet_s"


def test_a_kestrel_stored_with_one_stage_is_fine_tuned_as_it_is():
    checkpoint = read_checkpoint(find_checkpoint("kestrel"))
    checkpoint["facetrain"]["model"]["_target_"] = "facetrain.models.DenseDetector"
    for key in ("average_logits", "proposal_selector", "roi_extractor", "roi_head"):
        del checkpoint["facetrain"]["model"][key]
    checkpoint["state_dict"] = {
        name: value for name, value in checkpoint["state_dict"].items() if "roi_head" not in name
    }
    torch.save(checkpoint, "earlier.ckpt")
    assert resolve_config(["init=earlier.ckpt"])["name"] == "kestrel_lite"
    assert compute_iou(facetrain.load("earlier.ckpt")(PORTRAIT).boxes, PORTRAIT_FACE).item() > 0.6


def measure_hard_ap(weights, benchmark):
    detector = benchmark.create_detector(find_artifact(weights, "torch").open_backend())
    return evaluate_detector(detector, benchmark).score.metrics["hard"]


def test_fine_tuning_on_a_portrait_preserves_landmarks_and_small_faces(portraits, mini, command, monkeypatch):
    stub_export(monkeypatch)
    printed = command("train", "init=kestrel", *portraits, "steps=150").out
    assert printed.index("Step 0,") < printed.index("Step 150,") and "Classes taken as faces: face (30)" in printed
    before, after = (facetrain.load(weights, runtime="torch")("set/7.jpg") for weights in ("kestrel", "run/last.ckpt"))
    assert np.abs(after.landmarks - before.landmarks).max() < 0.08 * 33  # of the face's size
    result = read_metrics("run")
    assert result["ap50"] >= result["training"]["start"]["ap50"] and result["protocol"]["size"] == "auto"
    assert result["ap50"] == result["training"]["start"]["ap50"] == 1  # a tie keeps the initial weights
    assert load_weights(Path("run/best.ckpt")).spec.origin["steps"] == 0
    wider = WiderFace(mini)
    benchmark = WiderBenchmark(wider, wider.read_samples("val")[:8])
    # One face on a black background is an extreme set: with retention=0 the drop is 0.14.
    assert measure_hard_ap("run/last.ckpt", benchmark) > measure_hard_ap("kestrel", benchmark) - 0.07


def test_a_run_that_lowers_the_score_keeps_the_initial_weights(portraits, command):
    printed = command(
        "train", "init=kestrel", *portraits, "steps=6", "optim.optimizer.lr=0.1", "optim.schedule.warmup_steps=0"
    )
    assert (
        "did not improve" in printed.err
        and read_metrics("run")["ap50"] == read_metrics("run")["training"]["start"]["ap50"] == 1
    )
    actual, expected = (load_weights(find_checkpoint(name)).network.state_dict() for name in ("run", "kestrel"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert len(facetrain.load("run")("set/7.jpg")) == 1
