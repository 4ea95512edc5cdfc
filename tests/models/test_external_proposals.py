"""`model.proposer.weights`: every kind of detector as the source of Fast R-CNN's proposals."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support.helpers import REPO, read_metrics

import facetrain
from facetrain.configuration.compose import compose_config, instantiate_config
from facetrain.core.image_io import get_sample_image_path, read_image
from facetrain.loading import find_checkpoint
from facetrain.models.checkpoints import EMA_PREFIX, describe_model, load_weights, write_checkpoint
from facetrain.objectives.assigners.base import Targets
from facetrain.objectives.retention import RetentionLoss
from facetrain.storage.model_spec import ModelSpec

PORTRAIT = np.ascontiguousarray(read_image(get_sample_image_path("astronaut.png"))[:256, 96:352])
FIXTURES = REPO / "tests/compatibility/fixtures/0.3.1"


def build_network(weights):
    config = compose_config(["model=fast_rcnn", f"model.proposer.weights={weights}"])
    return instantiate_config(config["model"]), config


def reload_network(network, config):
    state = {EMA_PREFIX + key: tensor for key, tensor in network.state_dict().items()}
    description = describe_model(config["model"] | network.embedded_config, ModelSpec(32))
    write_checkpoint({"state_dict": state} | description, Path("best.ckpt"))
    return load_weights(Path("best.ckpt")).network


def test_the_first_stage_of_a_checkpoint_is_frozen_and_embedded():
    source_path = Path(shutil.copy(find_checkpoint("kestrel"), "proposals, 1.ckpt"))
    (network, config), images = build_network(source_path), torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8)
    zero = torch.zeros(1)
    targets = Targets(
        torch.tensor([[8.0, 8, 40, 40]]), torch.full((1, 5, 2), torch.nan), zero > 0, zero.long(), zero + 1
    )
    output = network.train()(images, targets)
    sum(instantiate_config(config["objective"])(output, targets).values()).backward()
    for name, parameter in network.named_parameters():
        assert (parameter.grad is None) == name.startswith("proposer."), name
    torch.testing.assert_close(output.logits, load_weights(source_path).network(images).logits, rtol=0, atol=1e-3)

    source_path.unlink()
    assert network.is_one_graph
    torch.testing.assert_close(
        reload_network(network, config).predict_candidates(images), network.eval().predict_candidates(images)
    )
    with pytest.raises(facetrain.FacetrainError, match="does not exist"):
        instantiate_config(config["model"])


@pytest.mark.parametrize("name", ["mtcnn", "kestrel/model.onnx"])
def test_the_proposals_are_the_detections_of_the_loaded_detector(name):
    network, config = build_network(FIXTURES / name)
    expected = facetrain.load(FIXTURES / name, threshold=0.02, size="native", runtime="onnxruntime")
    expected = expected.detect_unclipped(PORTRAIT)
    actual = reload_network(network, config)(torch.tensor(PORTRAIT)[None]).decode_candidates()
    assert len(expected) and not actual["scores"][0, len(expected) :].any()
    np.testing.assert_allclose(actual["boxes"][0, : len(expected)], expected.boxes, atol=1e-3)
    np.testing.assert_allclose(actual["scores"][0, : len(expected)], expected.scores, atol=1e-5)


@pytest.mark.parametrize("model", ["kestrel", "hog_svm"])
def test_a_model_without_a_proposer_refuses_its_weights(model):
    with pytest.raises(facetrain.FacetrainError, match=r"cannot set model\.proposer\.weights"):
        compose_config([f"model={model}", "model.proposer.weights=blazeface"])


def test_padded_proposals_give_a_finite_retention_loss():
    network, _ = build_network(FIXTURES / "kestrel/model.onnx")
    loss = RetentionLoss(network, 1)(network.train(), torch.tensor(np.stack([PORTRAIT] * 2)), 0)
    assert loss.isfinite()


def test_a_run_with_an_onnx_proposer_is_stored_as_a_cascade(demo, command, run_failing_command):
    shutil.copy(REPO / "facetrain/weights/kestrel/model_int8.onnx", "proposer.onnx")
    recipe = "steps=2", "augment.batches=[{side:64,images:2}]", "validation.checks=1", "run_dir=run"
    command("train", "model=sppnet", "model.proposer.weights=proposer.onnx", "data=demo", f"data.root={demo}", *recipe)
    Path("proposer.onnx").unlink()
    assert read_metrics("run")["protocol"]["weights"].endswith("detector.json")
    command("export", "-w", "run", "--output", "exported")
    expected = facetrain.load("run", threshold=0.02, runtime="torch")(PORTRAIT)
    for directory in ("run", "exported"):
        detector = facetrain.load(directory, threshold=0.02)
        assert detector.protocol["runtime"] == "onnxruntime" and len(expected)
        np.testing.assert_allclose(detector(PORTRAIT).boxes, expected.boxes, atol=0.1)
    assert "omit all options" in run_failing_command("export", "-w", "run", "--nms")
    Path("exported/proposer.model.onnx").write_bytes(b"")
    with pytest.raises(facetrain.FacetrainError, match="copy the whole directory"):
        facetrain.load("exported")
