"""Ending a run in the mode that inference uses.

Batch statistics cancel a large activation wherever it occurs, and with small batches a network learns to depend on
that. On running statistics the same activation grows from layer to layer: in BlazeFace, a thousandfold on a plain
background. Steps on the running statistics put that error into the loss.
"""

from typing import Any

from lightning.pytorch import Callback, Trainer
from torch import nn

from facetrain.training.distributed import DistributedContext


class BatchNormFreezer(Callback):
    """Freezes the running statistics for the last `fraction` of the budget. Scales and biases keep training."""

    def __init__(self, fraction: float, context: DistributedContext) -> None:
        self.fraction, self.context, self.is_frozen = fraction, context, False

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        if self.is_frozen or pl_module.budget.progress <= 1 - self.fraction:
            return
        self.is_frozen = True
        layers = nn.ModuleList(layer for layer in pl_module.network.modules() if isinstance(layer, nn.BatchNorm2d))
        # Each process has statistics of its own, and the checkpoint holds the main process's.
        statistics = self.context.run_on_main_process(lambda: [buffer.cpu() for buffer in layers.buffers()])
        for buffer, values in zip(layers.buffers(), statistics, strict=True):
            buffer.copy_(values)
        layers.eval()
