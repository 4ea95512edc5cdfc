"""Choosing between a run's initial and trained weights."""

import shutil
from pathlib import Path

import pytest
from support.training import stub_export

from facetrain.configuration.compose import compose_config
from facetrain.configuration.schema import parse_config
from facetrain.core.errors import FacetrainError
from facetrain.datasets.public.wider import WiderFace
from facetrain.evaluation.benchmarks.wider import WiderBenchmark
from facetrain.loading import find_checkpoint
from facetrain.storage.run_directory import RunDirectory
from facetrain.training import finalization


@pytest.fixture
def scorer(mini, monkeypatch):
    """Both checkpoints are the bundled kestrel, whose score is between 0 and 1."""
    stub_export(monkeypatch)
    run, wider = RunDirectory(Path()), WiderFace(mini)
    for path in (run.start_checkpoint, run.best_checkpoint):
        shutil.copy(find_checkpoint("kestrel"), path)
    config = parse_config(compose_config(["model=kestrel", "landmarks=true"]))
    return finalization.CheckpointScorer(run, config, WiderBenchmark(wider, wider.read_samples("val")[:2]), "cpu")


def test_improved_weights_are_scored_only_as_their_export(scorer, monkeypatch):
    monkeypatch.delattr(finalization, "TorchBackend")
    assert scorer.export_better_weights(0.0).checkpoint_path == scorer.run.best_checkpoint
    assert scorer.export_better_weights(1.0).checkpoint_path == scorer.run.start_checkpoint


def test_a_failed_export_is_an_error_only_if_the_weights_improved(scorer, monkeypatch):
    export_onnx, pending_errors = finalization.export_onnx, [FacetrainError("no parity")]

    def fail_then_export(weights):
        if pending_errors:
            raise pending_errors.pop()
        return export_onnx(weights)

    monkeypatch.setattr(finalization, "export_onnx", fail_then_export)
    with pytest.raises(FacetrainError, match="no parity"):
        scorer.export_better_weights(0.0)
    pending_errors.append(FacetrainError("no parity"))
    assert scorer.export_better_weights(1.0).checkpoint_path == scorer.run.start_checkpoint
