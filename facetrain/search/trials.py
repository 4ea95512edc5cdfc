"""One trial: profile the untrained candidate, prune it if it exceeds a limit, and otherwise train it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from optuna import Trial, TrialPruned
from optuna.trial import TrialState

from facetrain.core.file_io import write_file
from facetrain.core.image_io import get_sample_image_path, read_image
from facetrain.evaluation.profiling.complexity import count_macs
from facetrain.evaluation.profiling.latency import fit_image_to_frame, measure_interleaved
from facetrain.inference.backend_detector import BackendDetector
from facetrain.loading import export_untrained_graph, open_graph_backend
from facetrain.search.spaces import SearchSpace
from facetrain.training.api import train_model

log = logging.getLogger(__name__)

TIMING_ROUND_COUNT = 15
AP_KEYS = ("ap_all", "ap50", "ap", "demo_ap")  # the first that a run's metrics have is its objective


@dataclass(frozen=True)
class CostLimits:
    """The maximum cost of a candidate on one thread, for a frame of `(height, width)`. None is unlimited."""

    frame_size: tuple[int, int] = (480, 640)
    runtime: str = "onnxruntime"
    max_milliseconds: float | None = None
    max_latency_ratio: float | None = None  # to the space's start
    max_mmacs: float | None = None

    def is_exceeded(self, milliseconds: float, latency_ratio: float, mmacs: float) -> bool:
        pairs = (milliseconds, self.max_milliseconds), (latency_ratio, self.max_latency_ratio), (mmacs, self.max_mmacs)
        return any(limit is not None and value > limit for value, limit in pairs)


@dataclass
class TrialObjective:
    """Returns a candidate's AP on images held out of the training set, and its latency in milliseconds."""

    space: SearchSpace
    limits: CostLimits
    overrides: Sequence[str]
    output_directory: Path

    def __call__(self, trial: Trial) -> tuple[float, float]:
        tokens = {name: trial.suggest_int(name, 0, len(values) - 1) for name, values in self.space.choices.items()}
        finished_trials = trial.study.get_trials(False, (TrialState.COMPLETE, TrialState.PRUNED))
        if any(finished.params == tokens for finished in finished_trials):
            raise TrialPruned
        name = f"trial_{trial.number}"
        write_file(config_path := self._get_config_path(name), self.space.format_model_yaml(tokens))
        graph = self.start_graph if tokens == self.space.start_tokens else self._export_graph(name)
        mmacs = count_macs(graph, *self.limits.frame_size) / 1e6
        latency_ratio, start_milliseconds = self._measure_latency(graph)
        if "start_ms" not in trial.study.user_attrs:
            trial.study.set_user_attr("start_ms", start_milliseconds)
        milliseconds = latency_ratio * trial.study.user_attrs["start_ms"]
        trial.set_user_attr("mmacs", round(mmacs, 1))
        choices = " ".join(f"{key}={value}" for key, value in self.space.decode_tokens(tokens).items())
        description = f"{name} ({choices}): {milliseconds:.2f} ms, {mmacs:.0f} MMACs"
        if self.limits.is_exceeded(milliseconds, latency_ratio, mmacs):
            config_path.unlink()
            log.info("%s; over a limit", description)
            raise TrialPruned
        log.info("%s", description)
        metrics = train_model(
            [*self.overrides, f"model={name}", "hold_out=true"],
            run_directory=self.output_directory / "runs" / name,
            config_directories=[self.output_directory],
        ).metrics
        return next(metrics[key] for key in AP_KEYS if key in metrics), milliseconds

    @cached_property
    def start_graph(self) -> bytes:
        write_file(self._get_config_path("start"), self.space.format_model_yaml(self.space.start_tokens))
        return self._export_graph("start")

    def _get_config_path(self, name: str) -> Path:
        return self.output_directory / "model" / f"{name}.yaml"

    def _export_graph(self, name: str) -> bytes:
        return export_untrained_graph(name, [self.output_directory], self.limits.frame_size)

    def _measure_latency(self, graph: bytes) -> tuple[float, float]:
        """Return the latency of `graph` over the start's, and the start's. Interleaving cancels other workers' load."""
        image = fit_image_to_frame(read_image(get_sample_image_path("astronaut.png")), *self.limits.frame_size)
        calls = {}
        for timed_graph in (graph, self.start_graph):
            backend = open_graph_backend(timed_graph, "a candidate", 1, "cpu", self.limits.runtime)
            calls[timed_graph] = partial(BackendDetector(backend, 1.0, "native"), image)
        milliseconds = measure_interleaved(calls, TIMING_ROUND_COUNT)
        return milliseconds[graph] / milliseconds[self.start_graph], milliseconds[self.start_graph]
