"""Building Lightning's `Trainer` from the `trainer` section."""

import logging
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from facetrain.configuration.schema import TrainerConfig
from facetrain.core.errors import FacetrainError, get_first_line
from facetrain.training.callbacks.checkpoint import AtomicCheckpointIO
from facetrain.training.distributed import DistributedContext
from facetrain.training.network.hardware import select_accelerator, select_precision


class SingleDeviceSLURMEnvironment(SLURMEnvironment):
    """Under `srun --gpus-per-task=1` each task sees only its own GPU, so it is presented as a node with one device."""

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self.global_rank()

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """Skip the comparison with SLURM's own counts of tasks and nodes."""


def build_trainer(settings: TrainerConfig, context: DistributedContext, **arguments: Any) -> Trainer:
    for library in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(library).setLevel(logging.WARNING)
    arguments = {"logger": False} | settings.to_dict() | arguments
    arguments.pop("compile", None)
    accelerator = arguments["accelerator"] = select_accelerator(settings.accelerator, context.world_size)
    if settings.precision == "auto":
        arguments["precision"] = select_precision(accelerator)
    cluster, device_count = context.cluster, context.local_world_size
    is_slurm_on_cuda = isinstance(cluster, SLURMEnvironment) and accelerator == "cuda"
    if is_slurm_on_cuda and torch.cuda.device_count() == 1 < device_count:
        cluster, device_count = SingleDeviceSLURMEnvironment(auto_requeue=False), 1
    if context.world_size > 1:
        if settings.strategy != "ddp":
            raise FacetrainError(f"{context.world_size} processes were launched; add trainer=ddp")
        arguments |= {
            # Training does not read the running statistics, and validation broadcasts the main process's.
            "strategy": DDPStrategy(forward_sync_buffers=False, gradient_as_bucket_view=True),
            "devices": device_count,
            "num_nodes": context.world_size // device_count,
        }
    elif settings.strategy == "ddp":
        raise FacetrainError("trainer=ddp needs a launcher, as in: torchrun --nproc_per_node=2 -m facetrain train ...")
    try:
        trainer = Trainer(
            max_epochs=-1,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            plugins=[AtomicCheckpointIO(), cluster],
            **arguments,
        )
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise FacetrainError(f"the trainer section is invalid: {get_first_line(error)}") from error
    if trainer.num_devices * trainer.num_nodes != context.world_size or trainer.accumulate_grad_batches > 1:
        raise FacetrainError("a process uses one device and one batch per step; for more devices, see trainer=ddp")
    return trainer
