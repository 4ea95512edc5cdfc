"""Periodic, atomic checkpoints."""

from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins import CheckpointIO

from facetrain.models.checkpoints import read_checkpoint, write_checkpoint
from facetrain.training.optim.schedules import Budget


class AtomicCheckpointIO(CheckpointIO):
    """Replaces a checkpoint atomically, and loads one without executing code."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        write_checkpoint(checkpoint, Path(path))

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return read_checkpoint(Path(path))

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink()


class PeriodicCheckpoint(Callback):
    """Writes `path` between two steps: at the start, every `interval_seconds`, and when training stops."""

    def __init__(self, path: Path, interval_seconds: float) -> None:
        self.path, self.interval_seconds, self.last_save_time = path, interval_seconds, 0.0

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._save(trainer, pl_module.budget)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        if trainer.should_stop or pl_module.budget.elapsed - self.last_save_time >= self.interval_seconds:
            self._save(trainer, pl_module.budget)

    def _save(self, trainer: Trainer, budget: Budget) -> None:
        trainer.save_checkpoint(self.path, weights_only=False)
        self.last_save_time = budget.elapsed
