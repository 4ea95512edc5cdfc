"""The end of a run: export the best weights, score them on the whole validation set, and select their threshold."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from facetrain.configuration.schema import TrainConfig
from facetrain.core.errors import FacetrainError
from facetrain.core.file_io import write_file
from facetrain.evaluation.benchmarks.base import Benchmark
from facetrain.evaluation.evaluator import EvaluationResult, evaluate_detector, format_metrics
from facetrain.export.formats.external_proposals import export_proposal_cascade
from facetrain.export.formats.onnx import export_onnx
from facetrain.export.graphs import serialize_with_spec
from facetrain.inference.backends.base import Backend
from facetrain.inference.backends.onnx import OnnxBackend
from facetrain.inference.backends.sessions import OrtSession
from facetrain.inference.cascades.serialization import write_cascade
from facetrain.loading import find_artifact
from facetrain.models.backend import TorchBackend
from facetrain.models.checkpoints import LoadedNetwork, load_weights, read_checkpoint, write_checkpoint
from facetrain.storage.model_spec import METADATA_KEY, ModelSpec
from facetrain.storage.run_directory import RunDirectory
from facetrain.training.callbacks.progress import plot_history
from facetrain.training.loggers import log_final_metrics
from facetrain.training.network.hardware import select_device

log = logging.getLogger(__name__)


class ScoredExport(NamedTuple):
    checkpoint_path: Path
    spec: ModelSpec  # with the selected threshold
    result: EvaluationResult
    write: Callable[[ModelSpec], Path]


@dataclass(frozen=True)
class CheckpointScorer:
    """Scores a run's checkpoints on the whole of `benchmark`."""

    run: RunDirectory
    config: TrainConfig
    benchmark: Benchmark
    device: str

    def evaluate_on_torch(self, path: Path) -> EvaluationResult:
        weights = load_weights(path, self.config.model)
        return self._evaluate_backend(TorchBackend(weights.network, weights.spec, self.device))

    def export_and_evaluate(self, path: Path) -> ScoredExport:
        """On a CPU, the result is the export's; on an accelerator, the checkpoint's."""
        exported, write_export = _export_weights(load_weights(path, self.config.model), self.run)
        result = self._evaluate_backend(exported) if self.device == "cpu" else self.evaluate_on_torch(path)
        return ScoredExport(path, apply_threshold(exported.spec, result), result, write_export)

    def export_better_weights(self, initial_score: float) -> ScoredExport:
        """Export the trained weights if they score above `initial_score`, and otherwise the initial weights."""
        try:
            trained = self.export_and_evaluate(self.run.best_checkpoint)
            if trained.result.score.overall > initial_score:
                return trained
        except FacetrainError:  # diverged weights cannot be exported
            if self.evaluate_on_torch(self.run.best_checkpoint).score.overall > initial_score:
                raise
        log.warning("Training did not improve on them, so they are the result; see %s", self.run.last_checkpoint)
        return self.export_and_evaluate(self.run.start_checkpoint)

    def _evaluate_backend(self, backend: Backend) -> EvaluationResult:
        return evaluate_detector(self.benchmark.create_detector(backend), self.benchmark)


def finalize_run(run: RunDirectory, config: TrainConfig, benchmark: Benchmark) -> None:
    """Finalize a network's run. An interrupted call can be repeated."""
    last_checkpoint, device = read_checkpoint(run.last_checkpoint), select_device(config.trainer.accelerator)
    plot_history(last_checkpoint["callbacks"]["progress"], run)
    log.info("Exporting %s, and scoring it on all %d validation images", run.best_checkpoint, len(benchmark.samples))
    budget_state, validation_state = last_checkpoint["budget"], last_checkpoint["callbacks"]["validation"]
    summary = {
        "steps": budget_state["step"],
        "seconds": round(budget_state["elapsed"], 1),
        "check_images": validation_state["images"],
        "check_seconds": round(validation_state["seconds"], 1),
    }
    scorer = CheckpointScorer(run, config, benchmark, device)
    if run.start_checkpoint.exists():
        initial_score = scorer.evaluate_on_torch(run.start_checkpoint).score
        log.info("The initial weights: %s", format_metrics(initial_score.metrics))
        summary["start"] = initial_score.metrics
        selected_path, spec, result, write_export = scorer.export_better_weights(initial_score.overall)
    else:
        selected_path, spec, result, write_export = scorer.export_and_evaluate(run.best_checkpoint)
    checkpoint = read_checkpoint(selected_path)
    checkpoint[METADATA_KEY]["spec"] = replace(spec, runtimes=[]).to_json()
    write_checkpoint(checkpoint, run.best_checkpoint)
    export_path = write_export(spec)
    scored_path = export_path if device == "cpu" else run.best_checkpoint
    save_result(run, result, scored_path, summary | {"threshold": spec.threshold})
    log_final_metrics(config, run, result.score.metrics, budget_state["step"])


def _export_weights(weights: LoadedNetwork, run: RunDirectory) -> tuple[Backend, Callable[[ModelSpec], Path]]:
    """Return the export on one thread, and a function that writes it into `run` with a final spec."""
    if not weights.network.is_one_graph:
        cascade = export_proposal_cascade(weights)
        return cascade, lambda spec: write_cascade(replace(cascade, spec=spec), run.path)
    graph, spec = export_onnx(weights)

    def write_graph(spec: ModelSpec) -> Path:
        write_file(run.float_model, serialize_with_spec(graph, spec))
        return run.float_model

    return OnnxBackend(OrtSession(serialize_with_spec(graph, spec), run.float_model, 1, "cpu")), write_graph


def apply_threshold(spec: ModelSpec, result: EvaluationResult) -> ModelSpec:
    """Return `spec` with the score threshold that the benchmark selected, if it selected one."""
    return spec if result.score.threshold is None else replace(spec, threshold=round(result.score.threshold, 3))


def save_result(
    run: RunDirectory, result: EvaluationResult, weights_path: Path, training_summary: dict[str, Any]
) -> None:
    """Write the metrics of `weights_path`, which marks the run as finished."""
    protocol = find_artifact(weights_path).provenance | result.protocol
    replace(result, protocol=protocol).save(run.path, training=training_summary)
    log.info("%s\nThe run is in %s", result.format_summary(), run.path)
