"""Builders and assertions for the tests of training."""

from dataclasses import replace
from pathlib import Path

import onnx
import torch
from support.helpers import REPO

from facetrain.models.checkpoints import read_checkpoint
from facetrain.training.network.module import DetectionModule

SMALL_RUN = ["model=blazeface_nas", "augment.batches=[{side:64,images:4}]", "augment.crops_per_image=2"]


def call_at_step(monkeypatch, step, action):
    """Call `action` once, during training step `step`."""
    original, pending = DetectionModule.training_step, [action]

    def training_step(self, *arguments):
        if self.budget.step == step and pending:
            pending.pop()()
        return original(self, *arguments)

    monkeypatch.setattr(DetectionModule, "training_step", training_step)


def assert_same_weights(actual_directory, expected_directory):
    for name in ("last.ckpt", "best.ckpt"):
        actual, expected = (read_checkpoint(Path(run, name)) for run in (actual_directory, expected_directory))
        torch.testing.assert_close(actual["state_dict"], expected["state_dict"], rtol=0, atol=0)


def stub_export(monkeypatch):
    """Finalize runs with the bundled kestrel's graph, for tests that do not depend on the slow ONNX export."""
    graph = onnx.load(REPO / "facetrain/weights/kestrel/model.onnx")
    monkeypatch.setattr(
        "facetrain.training.finalization.export_onnx", lambda weights: (graph, replace(weights.spec, stride=32))
    )
