"""Training, resuming and exporting the generic detectors. scripts/overfit.py checks that each one learns."""

import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from support.helpers import read_metrics
from support.training import assert_same_weights, call_at_step
from torch import nn
from torch.export import Dim

import facetrain
from facetrain import models
from facetrain.configuration.compose import compose_config
from facetrain.core.image_io import read_image
from facetrain.inference.backends.sessions import import_onnxruntime
from facetrain.training.config_resolution import resolve_config


def test_faster_rcnn_learns_exports_and_finds_a_crowd(demo, command):
    recipe = "steps=200", "augment.batches=[{side:128,images:6}]", "validation.checks=1"
    command("train", "model=faster_rcnn", "data=demo", f"data.root={demo}", *recipe, "run_dir=run")
    assert read_metrics("run")["demo_ap"] > 0.5
    scenes = np.stack([read_image(path)[:192, :192] for path in sorted(demo.glob("WIDER_val/images/demo/*.jpg"))[:3]])
    detector = facetrain.load("run")
    np.testing.assert_allclose(detector.backend(scenes).scores[2], detector.backend(scenes[2:]).scores[0], atol=1e-3)
    scene = max(scenes, key=lambda scene: len(detector(scene)))
    assert len(detector(np.tile(scene, (8, 8, 1)))) > max(50, 0.7 * 64 * len(detector(scene)))


@pytest.mark.parametrize("model", ["fast_rcnn", "sppnet", "rfcn", "mask_rcnn", "overfeat", "yolov1", "rowley"])
def test_a_resumed_run_repeats_exactly(model, demo, command, monkeypatch, skip_finalization):
    arguments = [f"model={model}", "data=demo", f"data.root={demo}", "steps=3", "validation.checks=1"]
    arguments += ["augment.batches=[{side:64,images:2}]", "augment.crops_per_image=1"]
    command("train", *arguments, "run_dir=uninterrupted")
    call_at_step(monkeypatch, 1, lambda: signal.raise_signal(signal.SIGTERM))
    command("train", *arguments, "run_dir=run", status=128 + signal.SIGTERM)
    command("train", "resume=run")
    assert_same_weights("run", "uninterrupted")


@pytest.mark.filterwarnings("ignore")
def test_exported_poolers_equal_torchvisions():
    class Poolers(nn.ModuleList):
        def forward(self, level, rois):
            return [pooler.pool_rois(level, rois) for pooler in self]

    torch.manual_seed(0)
    classes = models.RoIPool, models.SpatialPyramidPool, models.PositionSensitiveRoIAlign
    poolers, level = Poolers(pooler([3], [4], 4) for pooler in classes).eval(), torch.randn(2, 3, 16, 16)
    corners = torch.rand(20, 2) * 60 - 10
    rois = torch.cat([torch.randint(2, (20, 1)), corners, corners + 6 + torch.rand(20, 2) * 30], dim=1)
    program = torch.onnx.export(
        poolers, (level, rois[:5]), dynamic_shapes=(None, {0: Dim.DYNAMIC}), opset_version=18, verbose=False
    )
    session = import_onnxruntime().InferenceSession(program.model_proto.SerializeToString())
    actual = session.run(None, {"level": level.numpy(), "rois": rois.numpy()})
    torch.testing.assert_close(list(map(torch.tensor, actual)), poolers(level, rois))


def test_clustered_anchors_are_stored_and_inherited_by_init(demo, command, skip_finalization):
    command("train", "model=yolov2", "data=demo", f"data.root={demo}", "steps=1", "run_dir=run")
    sizes = yaml.safe_load(Path("run/config.yaml").read_text())["model"]["priors"]["sizes"]
    assert sizes != compose_config(["model=yolov2"])["model"]["priors"]["sizes"]
    assert resolve_config(["init=run"])["model"]["priors"]["sizes"] == sizes
