"""The base of procedures that train in stages: the budget, a checkpoint after each stage, and finalization."""

import io
import logging
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from lightning.pytorch.loggers import CSVLogger

from facetrain.configuration.compose import get_target_class
from facetrain.configuration.schema import TrainConfig
from facetrain.core.errors import FacetrainError
from facetrain.core.file_io import write_file
from facetrain.evaluation.evaluator import evaluate_detector
from facetrain.inference.cascades.base import Cascade
from facetrain.inference.cascades.serialization import write_cascade
from facetrain.storage.model_spec import ModelSpec
from facetrain.storage.run_directory import RunDirectory
from facetrain.training.distributed import DistributedContext
from facetrain.training.finalization import apply_threshold, save_result
from facetrain.training.initialization import build_model_spec
from facetrain.training.optim.schedules import Budget
from facetrain.training.splits import DatasetSplits

log = logging.getLogger(__name__)

State = dict[str, np.ndarray]  # the output of the completed stages; its keys are stored

NETWORK_ONLY_KEYS = (
    *("init", "teacher", "unlabelled", "mix", "cluster_anchors"),
    *("augment", "assigner", "class_loss", "box_loss", "optim", "model"),
)


@dataclass(frozen=True)
class StageContext:
    """The inputs of one stage."""

    index: int
    config: TrainConfig
    data: DatasetSplits
    budget: Budget
    spec: ModelSpec
    rng: np.random.Generator

    def has_elapsed(self, budget_fraction: float) -> bool:
        """Always false in a run with `steps`, which must not depend on the clock."""
        return not self.budget.steps and self.budget.get_elapsed_seconds() > budget_fraction * self.budget.seconds


class StagewiseProcedure(ABC):
    """A `Procedure` whose subclasses implement `train_stage` and `build_cascade`."""

    @abstractmethod
    def train_stage(self, stage: StageContext, state: State) -> bool:
        """Train one stage into `state`, and return whether another follows."""

    @abstractmethod
    def build_cascade(self, state: State, spec: ModelSpec) -> Cascade:
        """Return the detector that `state` describes."""

    def check(self, config: TrainConfig, context: DistributedContext, resumed: bool = False) -> None:
        Budget(config.budget, config.steps)
        build_model_spec(config, stride=1)
        if unused_keys := [key for key in NETWORK_ONLY_KEYS if getattr(config, key, None)]:
            raise FacetrainError(f"{config.name} is a cascade, and has no use for {unused_keys[0]}; omit it")
        if config.data.get("multi_class"):
            raise FacetrainError(
                f"{config.name} is a cascade, and detects one class; omit data.multi_class=true, or use model=kestrel"
            )
        if context.world_size > 1 or config.trainer.strategy == "ddp":
            raise FacetrainError(f"{config.name} trains in one process; omit the launcher and trainer=ddp")
        if not issubclass(get_target_class(config.logger), CSVLogger):
            raise FacetrainError(f"{config.name} only prints its progress; omit logger=")

    def run(self, config: TrainConfig, data: DatasetSplits, run: RunDirectory, context: DistributedContext) -> None:
        budget, state = Budget(config.budget, config.steps), _read_state(run.cascade_stages)
        budget.start_time = data.ready_time - state["elapsed"].item()
        spec = replace(build_model_spec(config, stride=1), origin=data.describe_origin(config))
        log.info("Training %s for at most %s, into %s", config.name, budget.label, run.path)
        data.write_report(run)
        while state["more"]:
            index = state["stages"].item()
            stage = StageContext(index, config, data, budget, spec, np.random.default_rng([config.seed, index]))
            has_next = self.train_stage(stage, state)
            state |= {
                "more": np.array(has_next),
                "stages": np.array(index + 1),
                "elapsed": np.array(budget.get_elapsed_seconds()),
            }
            np.savez(content := io.BytesIO(), allow_pickle=False, **state)
            write_file(run.cascade_stages, content.getvalue())

        log.info("Scoring it on all %d validation images", len(data.benchmark.samples))
        cascade = self.build_cascade(state, spec)
        result = evaluate_detector(data.benchmark.create_detector(cascade), data.benchmark)
        cascade.spec = apply_threshold(spec, result)
        summary = {
            "steps": state.get("steps", state["stages"]).item(),
            "seconds": round(state["elapsed"].item(), 1),
            "threshold": cascade.spec.threshold,
        }
        save_result(run, result, write_cascade(cascade, run.path), summary)
        run.cascade_stages.unlink()


def check_range(name: str, value: float, minimum: float, maximum: float = math.inf) -> None:
    if not minimum <= value <= maximum:
        expected = f">= {minimum}" if maximum == math.inf else f"in [{minimum}, {maximum}]"
        raise FacetrainError(f"procedure.{name} must be {expected}, got {value}")


def _read_state(path: Path) -> State:
    if not path.exists():
        return {"more": np.array(True), "stages": np.array(0), "elapsed": np.array(0.0)}
    try:
        with np.load(path, allow_pickle=False) as archive:
            return dict(archive)
    except Exception as error:  # a damaged archive can raise almost anything
        raise FacetrainError(f"{path} is damaged; delete it to restart the run") from error
