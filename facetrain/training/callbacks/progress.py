"""The progress bar, and the history of losses and validation metrics."""

import logging
import sys
from typing import Any

from lightning.pytorch import Callback, Trainer
from torch import Tensor
from tqdm import tqdm

from facetrain.evaluation.evaluator import format_metrics
from facetrain.evaluation.reporting.plots import open_chart
from facetrain.storage.run_directory import RunDirectory
from facetrain.training.optim.schedules import Budget

log = logging.getLogger(__name__)

History = dict[str, list[dict[str, float]]]  # rows by kind; each row has a "step"
LOSSES, VALIDATIONS = "losses", "checks"  # the kinds, as checkpoints and logs store them


class ProgressLogger(Callback):
    """Sends losses and validation metrics to the loggers and keeps them. The bar shows where `log.info` does."""

    def __init__(self, log_interval: int) -> None:
        self.log_interval = log_interval
        self.history: History = {LOSSES: [], VALIDATIONS: []}
        self.pending_losses: list[dict[str, Tensor]] = []
        self.bar = tqdm(disable=True)

    @property
    def state_key(self) -> str:
        return "progress"

    def state_dict(self) -> dict[str, Any]:
        return self.history

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history = state_dict

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.bar = tqdm(
            total=1.0,
            initial=pl_module.budget.progress,
            bar_format="{percentage:3.0f}%|{bar}| {remaining} left{postfix}",
            mininterval=0.5 if sys.stderr.isatty() else 30,
            maxinterval=60,
            miniters=0,
            smoothing=0,
            disable=not log.isEnabledFor(logging.INFO),
        )

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        budget, pending = pl_module.budget, self.pending_losses
        pending.append(pl_module.latest_losses)
        if budget.step % self.log_interval == 0 or budget.step == 1:
            means = {name: float(sum(losses[name] for losses in pending)) / len(pending) for name in pending[-1]}
            self._record(trainer, budget, LOSSES, means)
            self.bar.set_postfix_str(f"step {budget.step}  {format_metrics(means)}", refresh=False)
            pending.clear()
        self.bar.update(min(budget.progress, 1 - 1e-9) - self.bar.n)  # rounding must not exceed the total

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.bar.close()

    def on_exception(self, *_: Any, **__: Any) -> None:
        self.bar.close()

    def log_validation(self, trainer: Trainer, budget: Budget, metrics: dict[str, float], image_count: int) -> None:
        self._record(trainer, budget, VALIDATIONS, metrics)
        with tqdm.external_write_mode():
            log.info("Step %d, on %d validation images: %s", budget.step, image_count, format_metrics(metrics))

    def _record(self, trainer: Trainer, budget: Budget, kind: str, values: dict[str, float]) -> None:
        self.history[kind].append({"step": budget.step} | values)
        row = {f"{kind}/{name}": value for name, value in values.items()} | {"seconds": budget.elapsed}
        for logger in trainer.loggers:
            logger.log_metrics(row, budget.step)


def plot_history(history: History, run: RunDirectory) -> None:
    for rows, path, title, y_label in (
        (history[LOSSES], run.loss_plot, "Training loss", "Loss"),
        (history[VALIDATIONS], run.validation_plot, "Metrics on a validation subset", "Value"),
    ):
        with open_chart(path, title, ("Step", y_label)) as axes:
            for name in [name for name, value in rows[-1].items() if isinstance(value, float)]:
                points = [(row["step"], row[name]) for row in rows if name in row]
                axes.plot(*zip(*points, strict=True), label=name, marker="o" if len(points) < 20 else "")
            axes.set_ylim(bottom=0)
            axes.legend()
