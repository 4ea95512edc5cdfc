"""Deferring SIGTERM and SIGINT to the end of a step, in all processes at once."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

from facetrain.core.errors import FacetrainError
from facetrain.training.distributed import DistributedContext
from facetrain.training.optim.schedules import Budget


class TrainingInterrupted(FacetrainError):
    """A signal stopped the run, which was saved first."""

    def __init__(self, signal_number: int, run_directory: Path) -> None:
        name = signal.Signals(signal_number).name
        super().__init__(f"stopped by {name} and saved; continue with resume={run_directory}")
        self.status = 128 + signal_number


class StopSynchronizer(Callback):
    """All-reduces the elapsed time and any received signal after each step, so every process stops at the same one.

    Attributes:
        local_signal: The number of the signal that this process received, or 0.
        global_signal: The maximum of `local_signal` over the processes, at the last synchronization.
    """

    def __init__(self, context: DistributedContext) -> None:
        self.context = context
        self.local_signal = self.global_signal = 0
        self.deferred_signals: Sequence[signal.Signals] = ()

    @contextmanager
    def defer_signals(self, run_directory: Path) -> Iterator[None]:
        """Let a step finish after SIGTERM or SIGINT, then raise `TrainingInterrupted`."""
        if threading.current_thread() is threading.main_thread():
            self.deferred_signals = signal.SIGINT, signal.SIGTERM
        previous_handlers = self._install_handlers()
        try:
            yield
        except SystemExit:  # Lightning raises it for a SIGTERM that arrives before `on_train_start`
            if not self.local_signal:
                raise
        finally:
            for signal_number, handler in previous_handlers.items():
                signal.signal(signal_number, handler)
        if signal_number := self.global_signal or self.local_signal:
            raise TrainingInterrupted(signal_number, run_directory)

    def _install_handlers(self) -> dict[int, Any]:
        def record_signal(signal_number: int, _frame: object) -> None:
            self.local_signal = signal_number

        return {number: signal.signal(number, record_signal) for number in self.deferred_signals}

    def synchronize(self, trainer: Trainer, budget: Budget) -> None:
        budget.elapsed, signal_number = self.context.all_reduce_max([budget.get_elapsed_seconds(), self.local_signal])
        self.global_signal = int(signal_number)
        trainer.should_stop |= bool(signal_number)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._install_handlers()  # replaces Lightning's handler, which would stop only one process
        self.synchronize(trainer, pl_module.budget)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        self.synchronize(trainer, pl_module.budget)
